"""Compares losses and their gradients with values worked out by hand."""

import math

import pytest
import torch
from torch import tensor

from lit_rlhf import functional as F


def logs(*numbers):
    return tensor(numbers).log().requires_grad_()


def gradient(loss, inputs):
    return torch.autograd.grad(loss.sum(), inputs)[0].tolist()


def test_ppo_clips_only_where_the_move_was_rewarded():
    log_ratio = logs(0.5, 1.1, 1.5, 0.5, 0.9, 1.5)
    advantages = tensor([2.0, 2.0, 2.0, -2.0, -2.0, -2.0])
    loss, clipped = F.clipped_policy_loss(log_ratio, advantages, clip=0.2)
    assert loss.tolist() == pytest.approx([-1, -2.2, -2.4, 1.6, 1.8, 3])
    assert gradient(loss, log_ratio) == pytest.approx([-1, -2.2, 0, 0, 1.8, 3])
    assert clipped.tolist() == [False, False, True, True, False, False]


def test_at_ratio_one_the_gradient_is_reinforces():
    log_ratio = logs(1.0, 1.0)
    assert gradient(F.clipped_policy_loss(log_ratio, tensor([3.0, -2.0]))[0], log_ratio) == [-3, 2]


def test_dapo_raises_the_upper_bound_alone():
    loss, _ = F.clipped_policy_loss(logs(1.25, 1.5, 0.75), tensor([1.0, 1.0, -1.0]), clip=0.2, clip_high=0.28)
    assert loss.tolist() == pytest.approx([-1.25, -1.28, 0.8])


def test_dual_clip_bounds_negative_advantages_alone():
    log_ratio = logs(2.0, 5.0, 5.0)
    loss, clipped = F.clipped_policy_loss(log_ratio, tensor([-2.0, -2.0, 2.0]), dual_clip=3.0)
    assert loss.tolist() == pytest.approx([4, 6, -2.4])
    assert gradient(loss, log_ratio) == pytest.approx([4, 0, 0])
    assert clipped.tolist() == [False, True, True]


def test_the_ratio_cap_comes_first():
    log_ratio = logs(2.0, 50.0)
    loss, _ = F.clipped_policy_loss(log_ratio, tensor([-1.0, -1.0]), ratio_cap=10.0)
    assert loss.tolist() == pytest.approx([2, 10])
    assert gradient(loss, log_ratio) == pytest.approx([2, 0])


def test_gspo_takes_the_geometric_mean_of_a_completions_ratios():
    log_ratio = logs(2.0, 9.0, 8.0, 0.5)
    lengths = tensor([3, 1])
    mask = tensor([True, False, True, True])
    shared = F.sequence_log_ratio(log_ratio, lengths, mask)
    assert shared.exp().tolist() == pytest.approx([4, 4, 4, 0.5])
    loss = F.clipped_policy_loss(shared, tensor([-1.0, -1.0, -1.0, 3.0]))[0] * F.loss_weights(mask, lengths, "sequence")
    assert loss.sum().item() == pytest.approx((4 - 1.5) / 2)
    # Each token's gradient is -advantage * ratio / length / completions.
    assert gradient(loss, log_ratio) == pytest.approx([1, 0, 1, -0.75])


def test_cispo_clips_the_weight_and_keeps_every_gradient():
    logprobs = logs(0.8, 0.3, 0.1)
    old = tensor([0.2, 0.2, 0.5]).log()
    loss, clipped = F.cispo_loss(logprobs, old, tensor([1.0, -2.0, 1.0]), clip_high=1.0)
    assert loss.tolist() == pytest.approx([-2 * math.log(0.8), 3 * math.log(0.3), -0.2 * math.log(0.1)])
    assert gradient(loss, logprobs) == pytest.approx([-2, 3, -0.2])
    assert clipped.tolist() == [True, False, False]


def test_importance_weights_are_capped_constants():
    weights = F.importance_weights(logs(0.1, 0.3, 0.9), tensor([0.2, 0.2, 0.2]).log(), cap=2.0)
    assert weights.tolist() == pytest.approx([0.5, 1.5, 2])
    assert not weights.requires_grad


def test_the_value_loss_takes_the_worse_of_the_unclipped_and_the_clipped_value():
    values = tensor([0.1, 1.0, -1.0], requires_grad=True)
    old = torch.zeros(3)
    returns = torch.full((3,), 2.0)
    loss, clipped = F.value_loss(values, old, returns, clip=0.5)
    assert loss.tolist() == pytest.approx([1.9**2 / 2, 1.5**2 / 2, 4.5])
    assert gradient(loss, values) == pytest.approx([-1.9, 0, -3])
    assert clipped.tolist() == [False, True, False]
    assert F.value_loss(values, old, returns, clip=None)[0].tolist() == pytest.approx([1.9**2 / 2, 0.5, 4.5])


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("token", [1 / 3, 0, 1 / 3, 0, 1 / 3]),
        ("sequence", [1 / 4, 0, 1 / 4, 0, 1 / 2]),
        ("constant", [1 / 20, 0, 1 / 20, 0, 1 / 20]),
    ],
)
def test_loss_weights_leave_masked_completions_out_of_the_denominator(aggregation, expected):
    mask = tensor([True, False, True, False, True])
    lengths = tensor([3, 1, 1])
    assert F.loss_weights(mask, lengths, aggregation, max_length=10).tolist() == pytest.approx(expected)
    assert not F.loss_weights(mask & False, lengths, aggregation).any()


def test_sums_and_means_by_completion():
    values = tensor([1.0, math.nan, 3.0, 4.0, 5.0])
    lengths = tensor([3, 1, 1])
    assert F.sequence_sum(values.nan_to_num(2), lengths).tolist() == [6, 4, 5]
    assert F.sequence_mean(values, lengths, tensor([True, False, True, False, True])).tolist() == [2, 0, 5]
    assert F.last_tokens(lengths).tolist() == [2, 3, 4]


def test_explained_variance():
    returns = tensor([1.0, 2.0, 3.0])
    assert F.explained_variance(returns + 5, returns) == pytest.approx(1)
    assert F.explained_variance(returns / 2, returns) == pytest.approx(0.75)
    assert F.explained_variance(torch.zeros(3), returns) == pytest.approx(0)
    assert math.isnan(F.explained_variance(returns[:1], returns[:1]))


def test_pass_at_k():
    assert [F.pass_at_k(4, 2, k) for k in (1, 2, 3)] == pytest.approx([1 / 2, 5 / 6, 1])
    assert F.pass_at_k(4, 0, 4) == 0
