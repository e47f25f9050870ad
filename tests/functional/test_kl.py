"""The KL estimators, and what extreme ratios do to every exponential."""

import math

import pytest
import torch
from torch import tensor

from lit_rlhf import functional as F

LN2 = math.log(2)
POLICY = tensor([0.4, 0.25, 0.2, 0.1, 0.05])
REFERENCE = tensor([0.1, 0.1, 0.2, 0.35, 0.25])


@pytest.mark.parametrize(
    ("estimator", "values", "slopes"),
    [
        (F.kl_k1, [LN2, -2 * LN2], [1, 1]),
        (F.kl_abs, [LN2, 2 * LN2], [1, -1]),
        (F.kl_k2, [LN2**2 / 2, 2 * LN2**2], [LN2, -2 * LN2]),
        (F.kl_k3, [0.5 - 1 + LN2, 4 - 1 - 2 * LN2], [0.5, -3]),
    ],
)
def test_estimators_by_hand(estimator, values, slopes):
    logprobs = tensor([0.5, 0.1]).log().requires_grad_()
    kl = estimator(logprobs, tensor([0.25, 0.4]).log())
    kl.sum().backward()
    assert kl.tolist() == pytest.approx(values)
    assert logprobs.grad.tolist() == pytest.approx(slopes)


@pytest.mark.parametrize("estimator", [F.kl_k1, F.kl_k3])
def test_k1_and_k3_average_to_the_exact_kl(estimator):
    exact = sum(p * math.log(p / q) for p, q in zip(POLICY.tolist(), REFERENCE.tolist(), strict=True))
    assert float(POLICY @ estimator(POLICY.log(), REFERENCE.log())) == pytest.approx(exact)


def test_the_slope_of_k3_is_bounded_and_its_value_is_not():
    gaps = [-12.0, 1.0, 3.9, 4.1, 12.0]  # Each is the reference's log-prob minus the policy's.
    logprobs = tensor([-15.0] * 5, requires_grad=True)
    kl = F.kl_k3(logprobs, tensor(gaps) - 15)
    kl.sum().backward()
    assert kl.tolist() == pytest.approx([math.exp(gap) - 1 - gap for gap in gaps], rel=1e-5)
    assert logprobs.grad.tolist() == pytest.approx([1 - math.exp(min(gap, 4)) for gap in gaps], rel=1e-5)


def test_abs_does_not_push_on_rounding_noise():
    logprobs = tensor([1e-6, -1e-6, 1e-3], requires_grad=True)
    F.kl_abs(logprobs, torch.zeros(3)).sum().backward()
    assert logprobs.grad.tolist() == [0, 0, 1]


def test_k3_is_never_negative():
    sizes = torch.logspace(-12, 2.5, 2000)
    assert (F.kl_k3(torch.cat([sizes, -sizes]), torch.zeros(4000)) >= 0).all()


LOSSES = {
    "k2": lambda x, advantages: F.kl_k2(x, torch.zeros_like(x)),
    "k3": lambda x, advantages: F.kl_k3(x, torch.zeros_like(x)),
    "ppo": lambda x, advantages: F.clipped_policy_loss(x, advantages)[0],
    "dual clip": lambda x, advantages: F.clipped_policy_loss(x, advantages, dual_clip=3.0)[0],
    "cispo": lambda x, advantages: F.cispo_loss(x, torch.zeros_like(x), advantages)[0],
    "importance": lambda x, advantages: x * F.importance_weights(x, torch.zeros_like(x), cap=2.0),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_log_ratios_of_200_stay_finite_whether_live_or_masked(loss, dtype):
    log_ratio = tensor([200.0, 200.0, -200.0, -200.0] * 2, dtype=dtype, requires_grad=True)
    mask = torch.arange(8) < 4
    total = (LOSSES[loss](log_ratio, tensor([1.0, -1.0] * 4)) * F.loss_weights(mask, tensor([8]))).sum()
    total.backward()
    assert total.isfinite() and total.dtype == torch.float32
    assert log_ratio.grad.isfinite().all() and not log_ratio.grad[~mask].any()


@pytest.mark.parametrize(("kl", "expected"), [(6.0, 0.2), (6.6, 0.202), (60.0, 0.204), (0.0, 0.196)])
def test_the_adaptive_coefficient_moves_by_the_clipped_error(kl, expected):
    assert F.adapt_kl_coef(0.2, kl, target=6.0, completions=100, horizon=1000) == pytest.approx(expected)


def test_a_round_longer_than_the_horizon_cannot_make_the_coefficient_negative():
    assert F.adapt_kl_coef(0.2, 0.0, target=6.0, completions=1000, horizon=10) == pytest.approx(0.16)
