"""A step of many micro-batches, on two ranks under each strategy."""

import pytest
import torch

from lit_rlhf import GRPO
from tests.distributed.common import STRATEGIES, assert_same_run, on_one_process, options
from tests.processes.jobs import set_up, train
from tests.processes.launch import launch_shared
from tests.runs import full_tensor

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("setting", "tokens", "accumulate"),
    [("grpo", 9, 1), ("ppo lora critic", 6, 2)],  # In the first, only some steps exceed the budget.
)
@pytest.mark.parametrize("strategy", [*STRATEGIES, "stock zero2+offload", "stock zero3+offload"])
def test_a_small_budget_on_two_ranks_gives_the_run_of_one(base, strategy, setting, tokens, accumulate):
    settings = options(base, setting, micro_batch_tokens=tokens)
    found = launch_shared(train, base, strategy, accumulate_grad_batches=accumulate, **settings)
    assert_same_run(found, on_one_process(base, setting), base)


class OneLargeGradient(GRPO):
    """Its first micro-batch gives each weight of the last norm a gradient of 1, and every later one 1/1024."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.sizes = []

    def on_train_start(self):
        self.policy.model.model.norm.weight.register_hook(self.replace_gradient)

    def replace_gradient(self, gradient):
        self.sizes.append(1 / 1024 if self.sizes else 1.0)
        return torch.full_like(gradient, self.sizes[-1])


def fall_of_the_norm(base, strategy):
    module = {"optimizer": torch.optim.SGD, "lr": 1.0, "micro_batch_tokens": 1, "group_size": 16}
    trainer, model, data, _ = set_up(
        base,
        strategy,
        OneLargeGradient,
        module=module,
        data={"updates_per_round": 1},
        precision="bf16-mixed",
        max_epochs=1,
        accumulate_grad_batches=1,
    )
    trainer.fit(model, datamodule=data)
    return 1 - float(full_tensor(model.policy.model.model.norm.weight)[0]), model.sizes


STOCK_ZERO = ["stock zero1", "stock zero2", "stock zero3"]


@pytest.mark.parametrize("strategy", ["ddp", *STOCK_ZERO, *(f"{name}+offload" for name in STOCK_ZERO)])
def test_gradients_are_summed_in_fp32(base, strategy):
    """bf16 has 8 bits, so a sum in it would stay at 1."""
    fall, sizes = launch_shared(fall_of_the_norm, base, strategy)
    assert len(sizes) == 24
    assert fall == pytest.approx(sum(sizes), abs=1e-4)
