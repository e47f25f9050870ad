"""Variable-length attention. On a CPU, a loop with FlashAttention's conventions stands in for its kernel."""

import functools
import inspect
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen as torch_varlen

from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.models import varlen
from lit_rlhf.models.checks import choose_attention
from lit_rlhf.models.policy import Policy
from tests.algorithms.common import assert_same_tensors
from tests.models.common import awkward_batch, gradients, proven
from tests.tiny import make_model

CPU, REAL = torch.device("cpu"), inspect.signature(torch_varlen.varlen_attn)


def stand_in(*arguments, from_the_end=True, **options):
    given = REAL.bind(*arguments, **options).arguments
    (left, right), outputs = given["window_size"], []
    starts = given["cu_seq_q"], given["cu_seq_k"]
    assert [(s.dtype, s.diff().max()) for s in starts] == [(torch.int32, given[n]) for n in ("max_q", "max_k")]
    for queries, keys in zip(*(pairwise(each.tolist()) for each in starts), strict=True):
        q = given["query"][slice(*queries)].transpose(0, 1)
        k, v = (given[name][slice(*keys)].transpose(0, 1) for name in ("key", "value"))
        behind = torch.arange(q.shape[1])[:, None] + (k.shape[1] - q.shape[1]) * from_the_end - torch.arange(k.shape[1])
        mask = (behind >= -right) & ((behind <= left) | (left < 0))
        grouped = given.get("enable_gqa", False)
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=given["scale"], enable_gqa=grouped))
    return torch.cat(outputs, 1).transpose(0, 1)


@pytest.fixture(autouse=True)
def nothing_proven(monkeypatch, no_kernels):
    monkeypatch.setattr(varlen, "PROVEN", set())


@pytest.mark.parametrize(
    ("kernel", "passes"),
    [(stand_in, True), (functools.partial(stand_in, from_the_end=False), False), (torch_varlen.varlen_attn, False)],
    ids=["right", "misaligned", "missing"],
)
def test_it_is_used_only_after_its_proof(monkeypatch, kernel, passes):
    monkeypatch.setattr(torch_varlen, "varlen_attn", kernel)
    with torch.inference_mode():  # as in `Trainer.validate`
        choose_attention(CPU, Ranks())
    assert passes == (CPU in varlen.PROVEN)


@pytest.mark.parametrize("grouped", {False, varlen._SUPPORTS_GQA})
@pytest.mark.parametrize(("family", "calls"), [("gpt2", 2), ("qwen2", 2), ("gemma2", 0)])
def test_it_gives_the_log_probs_and_gradients_of_the_padded_calls(monkeypatch, family, calls, grouped):
    policy, batch, made = proven(Policy(make_model(family))), awkward_batch(), []
    expected = policy(batch).logprobs
    monkeypatch.setattr(torch_varlen, "varlen_attn", lambda *a, **options: made.append(1) or stand_in(*a, **options))
    monkeypatch.setattr(varlen, "DTYPES", [torch.float32])
    monkeypatch.setattr(varlen, "_SUPPORTS_GQA", grouped)
    varlen.PROVEN.add(CPU)
    found = policy(batch).logprobs
    assert len(made) == calls  # it has no soft cap
    torch.testing.assert_close(found, expected)
    assert_same_tensors(gradients(found.sum(), policy), gradients(expected.sum(), policy), tolerance=1e-5)
