"""Two ranks with fused layers give the run of one process without them. Triton's interpreter runs the kernels."""

from unittest.mock import patch

import pytest
import torch

from lit_rlhf.kernels import triton_layers
from lit_rlhf.models import networks
from lit_rlhf.models.attention import fuse_layers_on
from lit_rlhf.models.checks import verify_fast_path
from lit_rlhf.models.fused_check import fused_layer_mismatch
from tests.distributed.common import assert_same_run, on_one_process, options
from tests.processes.jobs import largest_difference, train
from tests.processes.launch import launch_shared


def verify_and_fuse(network, *arguments, **settings):
    verify_fast_path(network, *arguments, **settings)
    assert fused_layer_mismatch(network.model, torch.device("cpu")) is None
    fuse_layers_on(torch.device("cpu"), network.model)


def train_with_fused_layers(*arguments, **settings):
    lengths = set()

    def rotate(heads, *others, stock=triton_layers.rotate):
        if torch.is_grad_enabled():
            lengths.add(heads.shape[1])
        return stock(heads, *others)

    with (
        patch.object(networks, "verify_fast_path", verify_and_fuse),
        patch.object(triton_layers, "rotate", rotate),
        patch("lit_rlhf.generation.builtin.graph_backend_for", lambda model: None),  # A trace misses Triton's launches.
    ):
        result = train(*arguments, **settings)
    assert len(lengths) > 1  # The start-up check has one length, so the updates were fused too.
    return result


@pytest.mark.parametrize(("strategy", "setting"), [("zero3", "grpo lora"), ("fsdp2", "ppo")])
def test_two_ranks_give_the_completions_and_weights_of_one(base, strategy, setting):
    found = launch_shared(train_with_fused_layers, base, strategy, **options(base, setting))
    assert found["fast"] == (True, True)
    assert_same_run(found, on_one_process(base, setting), base)


def test_a_4_bit_base_gives_the_same_run(base):
    settings = options(base, "grpo lora", quantization="nf4")
    fused = train_with_fused_layers(base, **settings)
    unfused = train(base, **settings)
    assert fused["rounds"] == unfused["rounds"]
    assert largest_difference(fused, unfused) < 1e-5
