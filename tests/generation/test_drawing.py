"""Tokens are drawn by inverse CDF, with top-k, top-p and min-p."""

import pytest
import torch
import transformers

from lit_rlhf import Sampling
from lit_rlhf.generation.sequence import draw, draw_fused

PROBS = torch.tensor([0.1, 0.4, 0.0, 0.3, 0.15, 0.05])
EVEN = (torch.arange(1000) + 0.5) / 1000


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, PROBS.tolist()),
        ({"temperature": 0.5}, (PROBS**2).tolist()),
        ({"top_k": 2}, [0, 4, 0, 3, 0, 0]),
        ({"top_k": 100}, PROBS.tolist()),
        ({"top_p": 0.8}, [0, 4, 0, 3, 1.5, 0]),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 4, 0, 3, 0, 0]),
        ({"min_p": 0.2}, [1, 4, 0, 3, 1.5, 0]),
        ({"temperature": 0}, [0, 1, 0, 0, 0, 0]),
    ],
    ids=str,
)
@pytest.mark.parametrize("draw", [draw, draw_fused])
def test_even_uniforms_give_each_token_its_share(draw, settings, shares):
    sampling = Sampling(**settings)
    tokens, logprobs = draw(PROBS.log().repeat(1000, 1), EVEN, sampling)
    expected_counts = [1000 * share / sum(shares) for share in shares]
    assert tokens.bincount(minlength=6).tolist() == pytest.approx(expected_counts, abs=1)
    # Top-k, top-p and min-p leave the log-probs alone.
    all_logprobs = (PROBS.log() / (sampling.temperature or 1)).log_softmax(-1)
    torch.testing.assert_close(logprobs, all_logprobs[tokens])


@pytest.mark.parametrize("draw", [draw, draw_fused])
def test_the_extreme_uniforms_never_draw_an_impossible_token(draw):
    logits = torch.tensor([0.0, 0.3, 0.7, 0.0]).log().repeat(2, 1)
    assert draw(logits, torch.tensor([0.0, 1 - 2**-24]), Sampling())[0].tolist() == [1, 2]


def test_top_p_keeps_what_transformers_keeps_even_among_many_tokens():
    logits = torch.randn(1, 600, generator=torch.Generator().manual_seed(0)) / 4
    kept = transformers.TopPLogitsWarper(0.7)(None, logits)[0].isfinite().nonzero()[:, 0]
    assert len(kept) > 256
    assert torch.equal(draw(logits.repeat(1000, 1), EVEN, Sampling(top_p=0.7))[0].unique(), kept)


def test_drawing_leaves_the_logits_alone():
    logits = PROBS.log().repeat(1000, 1)
    draw(logits, EVEN, Sampling(top_k=2))
    assert torch.equal(logits, PROBS.log().repeat(1000, 1))
