"""Compares the preference losses with values worked out by hand."""

import math

import pytest
import torch

from lit_rlhf import functional as F

LN3 = math.log(3)  # Its sigmoid is 3/4.


def test_the_losses_of_a_margin():
    margins = torch.tensor([0.0, LN3, -LN3])
    assert F.sigmoid_loss(margins).tolist() == pytest.approx([math.log(2), math.log(4 / 3), math.log(4)])
    assert F.hinge_loss(margins).tolist() == pytest.approx([1, 0, 1 + LN3])
    assert F.ipo_loss(0.25 * torch.tensor([0.0, 2, 5]), beta=0.25).tolist() == [4, 0, 9]  # The gap's target is 2.
    assert F.smoothed(F.hinge_loss, torch.tensor([2.0]), 0.25).tolist() == [0.25 * 3]


def test_log_odds_stay_finite_with_their_gradient_at_certainty():
    logprobs = torch.tensor([0.75, 0.5, 1.0, 1e-30]).log().requires_grad_()
    odds = F.log_odds(logprobs)
    assert odds[:2].tolist() == pytest.approx([LN3, 0], abs=1e-6)
    assert odds.isfinite().all() and torch.autograd.grad(odds.sum(), logprobs)[0].isfinite().all()


def test_kto_values_a_gain_over_the_reference_point():
    log_ratios = torch.tensor([1 + 2 * LN3] * 2 + [1.0])
    desirable = torch.tensor([True, False, True])
    assert F.kto_loss(log_ratios, desirable, 1.0, beta=0.5).tolist() == pytest.approx([1 / 4, 3 / 4, 1 / 2])


def test_best_and_worst_skip_the_unscored_and_take_the_first_of_equals():
    scores = torch.tensor([torch.nan, -1, -3, -1, torch.nan, torch.nan, 2, 5])
    assert F.best_and_worst(scores, torch.tensor([0, 0, 0, 0, 1, 1, 2, 2])).tolist() == [[1, 2], [4, 4], [7, 6]]
