"""oneDNN in MKL's place, here on any processor and for any size."""

from unittest.mock import patch

import pytest
import torch

from lit_rlhf import GRPO, LoRA
from lit_rlhf._patches import torch as onednn
from lit_rlhf.kernels import ops
from tests.algorithms.common import check_against_plain
from tests.processes.jobs import largest_difference, train
from tests.processes.launch import launch_shared
from tests.runs import sgd
from tests.tiny import make_model

pytestmark = [
    pytest.mark.usefixtures("kernels"),
    pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN"),
]


def everywhere():
    return patch.multiple(ops, prefers_onednn=lambda: True, FEWEST_WEIGHTS=1, _FEWEST_ROWS=1)


@pytest.mark.parametrize("transposed", [False, True])
def test_values_and_gradients_equal_those_in_fp64(transposed):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 19, 70), (70, 33) if transposed else (33, 70), (33,), (2, 19, 33)]
    *tensors, d_output = (torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes)
    inputs, weight, bias = exact = [each.detach().double().requires_grad_() for each in tensors]
    expected = inputs @ (weight if transposed else weight.T) + bias
    with everywhere():
        found = ops.large_linear(*tensors, transposed=transposed)
    assert type(found.grad_fn).__name__ == "_LinearBackward"
    ours, theirs = (
        torch.autograd.grad(found, tensors, d_output),
        torch.autograd.grad(expected, exact, d_output.double()),
    )
    torch.testing.assert_close([found, *ours], [expected, *theirs], check_dtype=False, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gpt2", {"gradient_checkpointing": True})])
def test_a_run_gives_the_plain_gradient(family, options):
    with everywhere(), patch.object(onednn, "linear", wraps=onednn.linear) as linear:
        module, *_ = check_against_plain(GRPO, make_model(family, vocab_size=16), extra=options)
    assert module.policy.fast and linear.call_count > 100


def train_on_it(*arguments, **options):
    with everywhere():
        return train(*arguments, **options)


def test_an_adapter_trains_as_without_it(base):
    module = {"optimizer": sgd, "lora": LoRA(r=2)}
    found = train_on_it(base, module=module)
    assert found["fast"] == (True, True) and largest_difference(found, train(base, module=module)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_sharded_weights_train_as_without_it(base, strategy):
    found = launch_shared(train_on_it, base, strategy, module={"optimizer": sgd})
    assert found["fast"] == (True, True) and largest_difference(found, train(base, module={"optimizer": sgd})) < 1e-5
