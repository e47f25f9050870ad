"""Checks of the fused head against fp64. Like `triton_cases.py`, they run on a GPU or in Triton's interpreter."""

import os

import pytest
import torch

from lit_rlhf.models.fused_head import FusedHead
from lit_rlhf.models.head import Distribution, LogitRule, chunked_statistics

HEAD_DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
HEAD_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
RULES = [LogitRule(), LogitRule(0.5, None, 0.7), LogitRule(0.7, 5.0, 1.3)]
WIDE = 9001  # The kernels read this many logits in three blocks.


def in_fp64(logits, targets, rule):
    """Return the targets' log-probs and the entropy, (2, rows), with plain PyTorch."""
    logits = logits * rule.scale
    if rule.soft_cap:
        logits = rule.soft_cap * torch.tanh(logits / rule.soft_cap)
    logprobs = (logits / rule.temperature).log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs.clamp(min=-1e6)).sum(-1)
    return torch.stack([logprobs[range(len(targets)), targets], entropy])


def by_kernels(logits, targets, rule, d_outputs):
    """Return the log-probs and the entropy, and the logits' gradient, which is computed in two slabs."""
    from lit_rlhf.kernels.triton_head import Softmax, statistics, to_gradient_

    logits, targets, d_outputs = (tensor.to(HEAD_DEVICE) for tensor in (logits, targets, d_outputs))
    softmax = Softmax(*torch.empty(4, len(logits), device=HEAD_DEVICE))
    statistics(logits, targets, rule, softmax)
    slabs = [slab.contiguous() for slab in logits.tensor_split([4800], dim=1)]
    for first_token, slab in zip((0, 4800), slabs, strict=True):
        to_gradient_(slab, first_token, targets, rule, softmax, *d_outputs * rule.scale / rule.temperature)
    return torch.stack(softmax[:2]).cpu(), torch.cat(slabs, 1).cpu()


def wide_logits(rows):
    return 3 * torch.randn(rows, WIDE, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("dtype", HEAD_DTYPES, ids=str)
def test_the_heads_kernels_are_right_to_one_rounding(dtype, rule):
    logits = wide_logits(5)
    logits[0] += torch.linspace(-9, 9, WIDE)  # The largest logit rises from block to block.
    logits[1] -= 300
    logits[2, :4500] = -torch.inf  # This is more than a block.
    logits[3, 4799] = 22
    logits = logits.to(dtype)
    targets = torch.tensor([0, WIDE - 1, 4800, 4799, 4096])
    d_outputs = 1024 * torch.tensor([[1.0, -2, 0.5, 1, 0], [0.5, 0, -1, 2, 1]])  # This includes a loss scale.
    exact = logits.double().requires_grad_()
    expected = in_fp64(exact, targets, rule)
    (expected_gradient,) = torch.autograd.grad(expected, exact, d_outputs.double())

    outputs, gradient = by_kernels(logits, targets, rule, d_outputs)
    torch.testing.assert_close(outputs.double(), expected, atol=3e-6, rtol=1e-6)
    rounding = max(torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(gradient.double(), expected_gradient, atol=1024 * 5e-7, rtol=rounding)


def test_a_loss_scale_saves_the_heads_small_gradients_in_fp16_and_an_overflow_shows():
    logits = wide_logits(2).half()
    targets = torch.tensor([5, 6])
    _, gradient = by_kernels(logits, targets, LogitRule(), torch.tensor([[2.0**15, 2.0**17], [0, 0]]))
    probs = logits[0].double().softmax(-1)
    is_small = (probs > 2e-9) & (probs < 2e-8)  # fp16 rounds these to 0.
    assert is_small.sum() > 100
    torch.testing.assert_close(gradient[0, is_small].double(), -(2**15) * probs[is_small], atol=0, rtol=1e-3)
    assert gradient[1, 6] == torch.inf


@pytest.mark.parametrize("rule", RULES[1:], ids=str)
@pytest.mark.parametrize("dtype", HEAD_DTYPES, ids=str)
def test_the_heads_kernels_hide_no_nan(dtype, rule):
    logits = wide_logits(4).to(dtype)
    logits[0, 5000] = torch.nan
    logits[1, 7] = torch.inf  # A soft cap makes this finite.
    outputs, gradient = by_kernels(logits, torch.tensor([1, 1, WIDE, 1]), rule, torch.ones(2, 4))
    assert outputs[0].isnan().tolist() == [True, not rule.soft_cap, True, False]
    assert outputs[1].isnan().tolist() == [True, not rule.soft_cap, False, False]
    assert gradient[0].isnan().all()
    assert gradient[1].isnan().all() == (not rule.soft_cap)
    assert gradient[3].isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "rule", "trains", "rows", "by_slabs"),
    [
        (torch.float32, RULES[2], True, 3, False),
        (torch.bfloat16, RULES[1], True, 3, True),
        (torch.bfloat16, RULES[0], False, 3, False),
        (torch.float16, RULES[2], True, 3, True),
        (torch.float16, RULES[1], True, 7, False),
    ],
)
def test_the_fused_head_gives_autograds_results(dtype, rule, trains, rows, by_slabs):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randint(-4, 5, shape, generator=generator) / 4 for shape in [(7, 8), (45, 8), (45,)]]
    tensors[2][9] = -torch.inf  # The bias forbids a token. No dtype rounds the other logits.
    targets = torch.tensor([0, 44, 15, 16, 31, 32, 16])
    d_outputs = torch.randn(2, 7, generator=generator)
    exact = [tensor.double().requires_grad_() for tensor in tensors]
    expected = in_fp64(exact[0] @ exact[1].T + exact[2], targets, rule)
    expected_gradients = torch.autograd.grad(expected, exact, d_outputs.double())

    inputs, weight, bias = (tensor.to(HEAD_DEVICE) for tensor in tensors)
    leaves = [inputs, weight, bias] if trains else [inputs]
    for leaf in leaves:
        leaf.requires_grad_()
    budget = 2 * rows * 45 * dtype.itemsize
    with torch.autocast(HEAD_DEVICE, dtype, enabled=dtype != torch.float32):
        distribution = Distribution(inputs, weight, bias, rule)
        logprobs, entropy, kl = chunked_statistics(
            distribution, targets.to(HEAD_DEVICE), None, budget, fused=FusedHead.apply
        )
    assert bool(logprobs.grad_fn.slabs) == by_slabs
    assert sum(logits.nbytes for logits in logprobs.grad_fn.kept.values()) == (0 if by_slabs else budget / 2)
    outputs = torch.stack([logprobs, entropy])
    torch.testing.assert_close(outputs.cpu().double(), expected, atol=3e-6, rtol=0)
    assert not kl.any()
    for _ in range(2):  # The second pass must not take the first one's gradient for kept logits.
        gradients = torch.autograd.grad(outputs, leaves, d_outputs.to(HEAD_DEVICE), retain_graph=True)
        for actual, wanted in zip(gradients, expected_gradients, strict=False):
            assert (actual.cpu() - wanted).abs().max() < max(2 * torch.finfo(dtype).eps, 3e-6) * wanted.abs().max()
