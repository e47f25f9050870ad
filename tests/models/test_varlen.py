"""Variable-length attention. On a CPU, a loop with FlashAttention's conventions stands in for its kernel."""

import functools
import inspect
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen as torch_varlen

from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.models import varlen
from lit_rlhf.models.checks import verify_varlen_attention
from lit_rlhf.models.policy import Policy
from tests.algorithms.common import assert_same_tensors
from tests.models.common import awkward_batch, gradients, verified
from tests.tiny import make_model

CPU = torch.device("cpu")
REAL_SIGNATURE = inspect.signature(torch_varlen.varlen_attn)


def stand_in(*arguments, from_the_end=True, **options):
    """Compute what `varlen_attn` does. Without `from_the_end`, queries are wrongly aligned with the first keys."""
    given = REAL_SIGNATURE.bind(*arguments, **options).arguments
    for starts, longest in ((given["cu_seq_q"], given["max_q"]), (given["cu_seq_k"], given["max_k"])):
        assert starts.dtype == torch.int32
        assert starts.diff().max() == longest
    left, right = given["window_size"]
    query_bounds = pairwise(given["cu_seq_q"].tolist())
    key_bounds = pairwise(given["cu_seq_k"].tolist())
    outputs = []
    for queries, keys in zip(query_bounds, key_bounds, strict=True):
        q = given["query"][slice(*queries)].transpose(0, 1)
        k = given["key"][slice(*keys)].transpose(0, 1)
        v = given["value"][slice(*keys)].transpose(0, 1)
        behind = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
        if from_the_end:
            behind += k.shape[1] - q.shape[1]
        mask = (behind >= -right) & ((behind <= left) | (left < 0))
        grouped = given.get("enable_gqa", False)
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=given["scale"], enable_gqa=grouped))
    return torch.cat(outputs, 1).transpose(0, 1)


def short_sighted(*arguments, **options):
    """Compute attention that is right only for contexts of up to 128 tokens."""
    left, right = options["window_size"]
    return stand_in(*arguments, **options | {"window_size": (127 if left < 0 else left, right)})


@pytest.fixture(autouse=True)
def nothing_verified(monkeypatch, no_kernels):
    monkeypatch.setattr(varlen, "VERIFIED_DEVICES", set())


@pytest.mark.parametrize(
    ("kernel", "passes"),
    [
        (stand_in, True),
        (functools.partial(stand_in, from_the_end=False), False),
        (torch_varlen.varlen_attn, False),
        (short_sighted, False),
    ],
    ids=["right", "misaligned", "missing", "short-sighted"],
)
def test_it_is_used_only_after_its_start_up_check(monkeypatch, kernel, passes):
    monkeypatch.setattr(torch_varlen, "varlen_attn", kernel)
    with torch.inference_mode():  # as in `Trainer.validate`
        verify_varlen_attention(CPU, Ranks())
    assert passes == (CPU in varlen.VERIFIED_DEVICES)


@pytest.mark.parametrize("grouped", {False, varlen._SUPPORTS_GQA})
@pytest.mark.parametrize(("family", "calls"), [("gpt2", 2), ("qwen2", 2), ("gemma2", 0)])
def test_it_gives_the_log_probs_and_gradients_of_the_padded_calls(monkeypatch, family, calls, grouped):
    policy = verified(Policy(make_model(family)))
    batch = awkward_batch()
    expected = policy(batch).logprobs
    kernel = Mock(side_effect=stand_in)
    monkeypatch.setattr(torch_varlen, "varlen_attn", kernel)
    monkeypatch.setattr(varlen, "DTYPES", [torch.float32])
    monkeypatch.setattr(varlen, "_SUPPORTS_GQA", grouped)
    varlen.VERIFIED_DEVICES.add(CPU)
    actual = policy(batch).logprobs
    assert kernel.call_count == calls  # Gemma 2 needs a soft cap, which the kernel lacks
    torch.testing.assert_close(actual, expected)
    assert_same_tensors(gradients(actual.sum(), policy), gradients(expected.sum(), policy), tolerance=1e-5)
