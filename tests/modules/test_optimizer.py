"""Learning rates, gradient clipping and schedules."""

import math

import lightning as L
import pytest
import torch
import transformers

from lit_rlhf import PPO, UsageError
from tests.algorithms.common import Witness
from tests.runs import fit, make_data, make_module, sgd
from tests.tiny import make_model


def one_step(settings, **trainer):
    """Return each trained parameter's raw gradient, and how far SGD lowered it."""
    critic = make_model(vocab_size=16, seed=1)
    module = make_module(PPO, critic=critic, value_init="orthogonal", optimizer=sgd, **settings)
    witness = Witness()
    gradient = fit(module, callbacks=[witness], **trainer).gradients[0]
    return gradient, {name: witness.start[name] - module.get_parameter(name).detach() for name in gradient}


def norm(tensors, prefix):
    return float(torch.cat([tensor.flatten() for name, tensor in tensors.items() if name.startswith(prefix)]).norm())


def test_multipliers_and_the_critics_rate_scale_their_own_parameters():
    gradient, fall = one_step({"critic_lr": 0.5, "lr_multipliers": {"layers.0.mlp": 3.0, "mlp": 0.0}})
    for name in gradient:
        rate = 0.5 if name.startswith("critic.") else 0.1
        if "layers.0.mlp" in name:
            rate *= 3.0
        elif "mlp" in name:
            rate = 0.0
        torch.testing.assert_close(fall[name], rate * gradient[name], rtol=0, atol=2e-7)


def test_the_trainers_limit_clips_policy_and_critic_as_one():
    gradient, fall = one_step({}, gradient_clip_val=0.05)
    for prefix in ("policy.", "critic."):
        assert norm(fall, prefix) == pytest.approx(0.1 * 0.05 * norm(gradient, prefix) / norm(gradient, ""), rel=1e-3)


@pytest.mark.parametrize("policy_limit", [None, 0.05])
def test_the_critic_can_be_clipped_by_itself(policy_limit):
    gradient, fall = one_step({"critic_grad_clip": 0.02}, gradient_clip_val=policy_limit)
    assert norm(fall, "critic.") == pytest.approx(0.1 * 0.02, rel=1e-3)
    assert norm(fall, "policy.") == pytest.approx(0.1 * (policy_limit or norm(gradient, "policy.")), rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"warmup_steps": 2}, [0, 0.5, 1, 1, 1, 1]),
        ({"warmup_steps": 2, "lr_decay": "linear"}, [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ({"lr_decay": "cosine"}, [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]),
        ({"warmup_steps": 0.2}, [0, 0.5, 1, 1, 1, 1]),  # A share of the steps is rounded up.
        ({"warmup_steps": 2, "lr_decay": "linear", "min_lr_ratio": 0.2}, [0, 0.5, 1, 0.8, 0.6, 0.4]),
        ({"lr_scheduler": lambda o: torch.optim.lr_scheduler.StepLR(o, 2, 0.5)}, [1, 1, 0.5, 0.5, 0.25, 0.25]),
    ],
)
def test_schedules_count_optimizer_steps(settings, shares):
    rates = []

    class Rates(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            rates.append([group["lr"] for group in optimizer.param_groups])

    module = make_module(PPO, lr=0.01, critic_lr=0.03, kl_coef=0.0, **settings)
    fit(module, make_data(updates_per_round=3), callbacks=[Rates()], max_epochs=2, accumulate_grad_batches=2)
    assert rates == [pytest.approx([0.01 * share, 0.03 * share]) for share in shares]


@pytest.mark.parametrize(
    ("settings", "name", "extras"),
    [
        ({}, "constant_with_warmup", {}),
        ({"lr_decay": "linear"}, "linear", {}),
        ({"lr_decay": "cosine"}, "cosine", {}),
        ({"lr_decay": "cosine", "min_lr_ratio": 0.1}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
    ],
)
def test_schedules_equal_those_of_transformers_bit_for_bit(settings, name, extras):
    module = make_module(warmup_steps=0.3, **settings)
    fit(module, make_data(updates_per_round=3), max_steps=11)
    (ours,) = module.lr_schedulers().lr_lambdas
    (theirs,) = transformers.get_scheduler(name, sgd(module.parameters()), 4, 11, extras).lr_lambdas
    assert [ours(step) for step in range(12)] == [theirs(step) for step in range(12)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"warmup_steps": 2.5}, "`warmup_steps` must be a whole number"),
        ({"warmup_steps": -0.1}, "`warmup_steps` must be a number of at least 0"),
        ({"warmup_steps": 0.1}, "A fraction as `warmup_steps` needs"),
        ({"lr_scheduler": "cosine_with_min_lr"}, "'cosine_with_min_lr' cannot be imported"),
        ({"min_lr_ratio": 0.1}, "`min_lr_ratio` needs an `lr_decay`"),
        ({"min_lr_ratio": 2, "lr_decay": "cosine"}, "at most 1"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        fit(make_module(**settings), max_epochs=-1)


def test_decay_needs_a_run_that_ends():
    with pytest.raises(UsageError, match="`lr_decay` needs"):
        fit(make_module(lr_decay="linear"), max_epochs=-1)
