"""One family of each kind on two ranks, against one process."""

import functools

import pytest
import torch

from lit_rlhf import LoRA
from tests.checkpoints.common import logits
from tests.families import load_as_named, save_family, tensor_names
from tests.processes.jobs import largest_difference, train
from tests.processes.launch import launch_shared

pytestmark = pytest.mark.slow

SGD = functools.partial(torch.optim.SGD, lr=0.02)
RUNS = {
    "gemma3": ("ppo", {"value_init": "orthogonal"}),
    "qwen3_5_moe": ("grpo", {"lora": LoRA(r=2), "router_aux_loss_coef": 0.1}),
    "falcon_h1": ("grpo", {"gradient_checkpointing": True}),
    "rwkv": ("ppo", {"lora": LoRA(r=2)}),
    "gpt_oss": ("grpo", {"router_aux_loss_coef": 0.1, "gradient_checkpointing": True}),
}


def assert_same_on_two_ranks(folder, family, strategy, **more):
    base = save_family(folder / "base", family)
    algorithm, module = RUNS.get(family, ("grpo", {}))
    options = {"algorithm": algorithm, "module": {"optimizer": SGD, **module, **more}}
    found = launch_shared(train, base, strategy, export=folder / "two", **options)
    options["module"].pop("lockstep", None)
    expected = train(base, export=folder / "one", **options)
    assert found["fast"] == (True, True)
    assert found["rounds"] == expected["rounds"]
    assert largest_difference(found, expected) < 1e-5
    for name in {"optimizer/grad_norm", "loss/router_aux", "experts/max_load"} & expected["metrics"][-1].keys():
        assert found["metrics"][-1][name] == pytest.approx(expected["metrics"][-1][name], rel=1e-3), name
    assert tensor_names(folder / "two") == tensor_names(base)
    start, one, two = (logits(load_as_named(folder / name)) for name in ("base", "one", "two"))
    assert (two - one).abs().max() < 1e-4
    assert (one - start).abs().max() > 1e-2


@pytest.mark.parametrize("family", RUNS)
@pytest.mark.parametrize("strategy", ["zero3", "fsdp2"])
def test_sharded_weights_give_the_run_and_the_export_of_one_process(family, strategy, tmp_path):
    assert_same_on_two_ranks(tmp_path, family, strategy)


@pytest.mark.parametrize("family", ["mistral3", "gemma3n_text"])
def test_zero3_takes_parts_that_are_imported_as_they_load_and_weights_that_are_read_in_passing(family, tmp_path):
    assert_same_on_two_ranks(tmp_path, family, "zero3")


def test_a_hybrid_samples_from_the_shards(tmp_path):
    assert_same_on_two_ranks(tmp_path, "falcon_h1", "zero3", lockstep=True)


def test_ddp_does_not_wait_for_a_towers_gradients(tmp_path):
    assert_same_on_two_ranks(tmp_path, "gemma3", "ddp")


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_qlora_runs_where_each_rank_holds_the_whole_base(strategy, tmp_path):
    assert_same_on_two_ranks(tmp_path, "qwen3_5_moe", strategy, quantization="nf4")
