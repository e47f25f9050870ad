"""Runs to compare across strategies, and the comparison with one process."""

import functools

import pytest
import transformers

from tests.processes.jobs import LORA, largest_difference, train
from tests.runs import sgd

STRATEGIES = ["ddp", "zero1", "zero2", "zero3", "fsdp2"]
SETTINGS = {
    "grpo": ("grpo", {"kl_coef": 0.1}),
    "ppo": ("ppo", {"entropy_coef": 0.01, "value_init": "orthogonal", "gradient_checkpointing": True}),
    "grpo lora": ("grpo", {"kl_coef": 0.1, "lora": LORA, "gradient_checkpointing": True, "reference_refresh": 1}),
    "ppo lora critic": ("ppo", {"lora": LORA, "critic": "base", "value_init": "orthogonal"}),
    "grpo full kl": ("grpo", {"kl_coef": 0.1, "kl_estimator": "full", "reference_refresh": 1}),
    "ppo fallback": ("ppo", {"fast_path": False, "critic": "base", "value_init": "orthogonal"}),
}


def options(base, setting, **more):
    """Return the arguments of `train` for one of the `SETTINGS`."""
    algorithm, module = SETTINGS[setting]
    module = {key: base if value == "base" else value for key, value in module.items()}
    return {"algorithm": algorithm, "module": {"optimizer": sgd, **module, **more}}


@functools.cache
def on_one_process(base, setting):
    return train(base, **options(base, setting))


def assert_same_run(found, expected, base):
    assert found["rounds"] == expected["rounds"]
    assert largest_difference(found, expected) < 1e-5
    start = transformers.AutoModelForCausalLM.from_pretrained(base).state_dict()
    moved = [
        (expected["weights"][n] - start.get(n.removeprefix("policy.model."), 0)).abs().max()
        for n in expected["trained"]
    ]
    assert min(moved) > 1e-6 and max(moved) > 1e-3  # So a gradient of half the size would show.
    for name in ("reward/mean", "kl/reference", "policy/entropy", "loss/total", "optimizer/grad_norm"):
        assert found["metrics"][-1][name] == pytest.approx(expected["metrics"][-1][name], rel=1e-3, abs=1e-5), name
