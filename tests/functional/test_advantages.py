"""Compares baselines and advantages with values worked out by hand."""

import math

import pytest
import torch
from torch import tensor

from lit_rlhf import functional as F

NAN = math.nan


def one_group(size):
    return torch.zeros(size, dtype=torch.long)


def test_grpo_divides_by_each_groups_sample_deviation():
    # Both groups have the mean 2, and their standard deviations are 1 and sqrt(8).
    scores = tensor([1.0, 0.0, 2.0, 4.0, 3.0])
    groups = tensor([7, 2, 7, 2, 7])
    expected = [-1 / 1.000001, -2 / (8**0.5 + 1e-6), 0, 2 / (8**0.5 + 1e-6), 1 / 1.000001]
    assert F.group_advantages(scores, groups).tolist() == pytest.approx(expected, abs=1e-7)


def test_dr_grpo_only_centres():
    scores = tensor([1.0, 2.0, 6.0, 0.0, 1.0])
    groups = tensor([0, 0, 0, 1, 1])
    assert F.group_mean(scores, groups).tolist() == [3, 3, 3, 0.5, 0.5]
    assert F.group_advantages(scores, groups, scale=False).tolist() == [-2, -1, 3, -0.5, 0.5]


def test_rloo_takes_the_mean_of_the_others():
    scores = tensor([1.0, 2.0, 6.0, 0.0, 1.0])
    groups = tensor([0, 0, 0, 1, 1])
    assert F.leave_one_out_mean(scores, groups).tolist() == [4, 3.5, 1.5, 1, 0]


@pytest.mark.parametrize("score", [0.1, 0.2, 0.35, 1000.1])
@pytest.mark.parametrize("size", [1, 3, 7, 8])
def test_equal_scores_give_exactly_zero(score, size):
    scores = torch.full((size,), score)
    groups = one_group(size)
    assert F.tied(scores, groups).all()
    assert not F.group_advantages(scores, groups).any()
    assert not F.group_advantages(scores, groups, scale=False).any()
    assert not (scores - F.leave_one_out_mean(scores, groups)).any()
    assert not F.whiten(scores).any()


@pytest.mark.parametrize(("seven", "one"), [(0.0, 1.0), (1000.1, 1000.1001), (0.35, 0.3500001), (0.0, 1e30)])
def test_seven_against_one_stays_within_the_root_of_the_group_size(seven, one):
    advantages = F.group_advantages(tensor([seven] * 7 + [one]), one_group(8))
    assert 0 < advantages[-1] <= math.sqrt(8)
    assert float(advantages.sum()) == pytest.approx(0, abs=1e-5)


def test_an_unscored_row_is_left_out_of_every_statistic():
    scores = tensor([1.0, NAN, 3.0])
    groups = one_group(3)
    assert F.group_mean(scores, groups).tolist() == [2, 2, 2]
    assert F.group_advantages(scores, groups).tolist() == pytest.approx([-(0.5**0.5), 0, 0.5**0.5], abs=1e-6)
    assert F.leave_one_out_mean(scores, groups)[[0, 2]].tolist() == [3, 1]


def test_a_group_needs_two_different_scores_to_teach_anything():
    scores = tensor([NAN, 5.0, NAN, NAN, 0.5, 0.5, 0.0, 1.0])
    groups = tensor([0, 0, 1, 1, 2, 2, 3, 3])
    assert F.tied(scores, groups).tolist() == [True] * 6 + [False] * 2
    assert F.group_advantages(scores, groups, scale=False).tolist() == [0] * 6 + [-0.5, 0.5]


def test_whitening_counts_the_mask_only():
    assert F.whiten(tensor([1.0, 3.0, 5.0])).tolist() == [-1, 0, 1]
    assert F.whiten(tensor([1.0, NAN, 3.0, 1e6, 5.0]), tensor([1, 0, 1, 0, 1]).bool()).tolist() == [-1, 0, 0, 0, 1]


def test_gae_of_two_completions():
    rewards = tensor([0.0, 1.0, 2.0, 5.0])
    values = tensor([1.0, 2.0, 4.0, 3.0])
    # The first has the errors 0 + 1 - 1, 1 + 2 - 2 and 2 - 4, and must not see the second's value.
    advantages, returns = F.gae(rewards, values, tensor([3, 1]), gamma=0.5, lam=0.5)
    assert advantages.tolist() == [0 + 0.25 * 0.5, 1 + 0.25 * -2, -2, 2]
    assert returns.tolist() == [1.125, 2.5, 2, 5]


def test_without_discount_every_return_is_the_score():
    rewards = tensor([0.0, 0.0, 2.0, 0.0, -1.0])
    values = tensor([0.5, -3.0, 7.0, 1.0, 0.25])
    assert F.gae(rewards, values, tensor([3, 2]), gamma=1, lam=1)[1].tolist() == [2, 2, 2, -1, -1]


@pytest.mark.parametrize("junk", [1e6, NAN])
def test_gae_steps_over_masked_values(junk):
    rewards = tensor([1.0, 0.5, 2.0, 1.0, 7.0])
    values = tensor([1.0, junk, 4.0, junk, junk])
    mask = tensor([True, False, True, False, False])
    advantages, returns = F.gae(rewards, values, tensor([4, 1]), gamma=0.5, lam=0.5, mask=mask)
    assert advantages.tolist() == [(1.5 + 2 - 1) + 0.25 * -1, 0, 3 - 4, 0, 0]
    assert returns.isfinite().all()


def test_discounted_returns_stop_at_each_completions_end():
    rewards = tensor([1.0, 2.0, 4.0, 8.0, 16.0])
    assert F.discounted_returns(rewards, tensor([3, 2]), gamma=0.5).tolist() == [3, 4, 4, 16, 16]
    assert F.discounted_returns(rewards, tensor([3, 2])).tolist() == [7, 6, 4, 24, 16]
