"""Checks of the Triton kernels. They run on a GPU, or in Triton's interpreter, which needs a process of its own."""

import os

import pytest
import torch

from lit_rlhf import Sampling
from lit_rlhf.generation.sequence import draw
from tests.kernels.paged import assert_attends_like_sdpa

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
HALF_DTYPE = torch.float16 if IS_INTERPRETED else torch.bfloat16  # The interpreter's bf16 matmul gives garbage.
FEW = [(70, [0, 33, 5]), (3, [16]), (0, [0])]


def assert_attends(*settings, **options):
    from lit_rlhf.kernels.triton_attention import attend

    assert_attends_like_sdpa(attend, *settings, device=DEVICE, **options)


@pytest.mark.parametrize(("window", "cap"), [(None, None), (20, None), (None, 1.5), (1, 30.0)])
def test_attention_with_windows_and_soft_caps(window, cap):
    assert_attends(torch.float32, 4, 2, 24, window, cap, tolerance=1e-5, groups=FEW)


@pytest.mark.parametrize(
    ("window", "chunked", "has_sinks"), [(None, False, True), (20, False, True), (24, True, False)]
)
def test_attention_with_sinks_and_chunks(window, chunked, has_sinks):
    assert_attends(
        torch.float32, 4, 2, 24, window, None, tolerance=1e-5, groups=FEW, chunked=chunked, has_sinks=has_sinks
    )


@pytest.mark.parametrize("window", [None, 225])
@pytest.mark.parametrize("tiles", ["_WITH_TENSOR_CORES", "_WITHOUT_TENSOR_CORES"])
def test_attention_of_a_group_larger_than_one_tile(monkeypatch, window, tiles):
    from lit_rlhf.kernels import triton_attention

    monkeypatch.setattr(triton_attention, "_tiles_for", lambda query: getattr(triton_attention, tiles))
    assert_attends(torch.float32, 7, 1, 16, window, None, tolerance=1e-5)


@pytest.mark.parametrize("window", [None, 400])
def test_attention_splits_long_contexts(window):
    assert_attends(torch.float32, 1, 1, 16, window, None, tolerance=1e-5, groups=[(700, [600, 2]), (5, [257])])


def test_attention_in_16_bits_does_not_round_its_scores():
    assert_attends(
        HALF_DTYPE, 2, 1, 128, None, None, tolerance=2 * torch.finfo(HALF_DTYPE).eps, groups=FEW, common=200.0
    )


@pytest.mark.parametrize("vocabulary", [6, 4500])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "min_p": 0.05},
        {"top_k": 3},
        {"top_p": 0.8},
        {"top_k": 50, "top_p": 0.9},
        {"top_p": 0.01},
    ],
    ids=str,
)
def test_the_draw_is_torchs(settings, vocabulary):
    from lit_rlhf.kernels import triton_draw

    # The rounding makes some of the logits tie.
    logits = 3 * torch.randn(4, vocabulary, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    logits[:, [0, -1]] = -torch.inf
    uniforms = torch.tensor([0.0, 0.37, 0.71, 0.99])
    sampling = Sampling(**settings)
    tokens, logprobs = triton_draw.draw(logits.to(DEVICE), uniforms.to(DEVICE), sampling)
    expected = draw(logits, uniforms, sampling)
    assert tokens.tolist() == expected[0].tolist()
    torch.testing.assert_close(logprobs.cpu(), expected[1])


def test_the_draw_stays_on_possible_tokens_at_the_last_uniform_and_does_not_hide_nan():
    from lit_rlhf.kernels import triton_draw

    logits = torch.tensor([[0.0, 0.3, 0.7, 0.0], [0.5, torch.nan, 0.5, 0]]).log().to(DEVICE)
    tokens, logprobs = triton_draw.draw(logits, torch.full((2,), 1 - 2**-24, device=DEVICE), Sampling())
    assert tokens[0] == 2 and 0 <= tokens[1] < 4 and logprobs[1].isnan()
