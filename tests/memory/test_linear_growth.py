"""Twice as long a sequence takes at most twice the memory, in every kind of pass.

The models are so narrow that one number for each pair of tokens would be their largest tensor.
"""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from lit_rlhf import Experience, Sampling
from lit_rlhf.generation.checks import sample_with_replies
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.sequence import Sequences
from lit_rlhf.kernels import ops
from lit_rlhf.models import packing as packing_module
from lit_rlhf.models import padded
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.parts import LayerSettings
from lit_rlhf.models.policy import Policy
from lit_rlhf.rewards import RewardModel, classifier
from lit_rlhf.types import Request
from tests.families import FAMILIES, make_family
from tests.memory.counting import TensorBytes
from tests.tiny import make_model, make_tokenizer

TOKENS = 256
SIZES = {"max_position_embeddings": 8 * TOKENS, "vocab_size": 16}
# Without its GPU kernel, Mamba 2 holds a number for each pair of chunks. Real chunks have 128 or 256 tokens.
REAL_CHUNKS = {"falcon_h1": {"mamba_chunk_size": 32}}


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    """Make sequences of a few hundred tokens count as long."""
    monkeypatch.setattr(packing_module, "_MAX_SCORES", 2**10)
    monkeypatch.setattr(packing_module, "_MIN_TILE_QUERIES", 32)
    monkeypatch.setattr(padded, "_LONGEST_MASKED_ROW", TOKENS // 2)
    monkeypatch.setattr(classifier, "MAX_BATCH_TOKENS", TOKENS)


def make(family):
    if family in FAMILIES:
        return make_family(family, **SIZES, **REAL_CHUNKS.get(family, {}))
    return make_model(family, **SIZES)


def ids(count):
    return [3 + index % 13 for index in range(count)]


def assert_linear(run):
    counts = []
    for tokens in (TOKENS, 2 * TOKENS):
        with TensorBytes() as memory:
            run(tokens)
        counts.append(memory)
    short, long = counts
    assert long.largest < 2.2 * short.largest
    assert short.peak < long.peak < 2.2 * short.peak


def update(policy):
    """Return a function that trains on a prompt with two completions of different lengths."""

    def run(tokens):
        policy.zero_grad()
        with policy.checkpointing(TOKENS // 2):
            policy(Experience.from_ids([ids(tokens)], [[ids(tokens), ids(tokens - 9)]])).logprobs.sum().backward()

    return run


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "family",
    ["llama", "gemma2", "gpt_oss", "llama4_text", "qwen3_next", "falcon_h1"],
    ids=["plain", "soft cap and window", "sinks", "chunks", "delta rule", "mamba 2"],
)
def test_an_update_on_the_fast_path(family, monkeypatch):
    monkeypatch.setattr(ops, "available", lambda tensor: False)  # Our CPU kernel would hide what it allocates.
    policy = Policy(make(family))
    policy.fast = True
    assert_linear(update(policy))


def test_attention_among_the_tokens_of_many_images():
    def run(tokens):
        packing = Packing(Experience.from_ids([ids(tokens)], [[[0]]]), torch.device("cpu"))
        images = [range(start, start + 12) for start in range(0, tokens, 16)]
        packing.splice = SimpleNamespace(blocks=lambda layer: images)
        inputs = torch.ones(3, 1, 1, tokens, 8, requires_grad=True)
        packing.attend(*inputs, LayerSettings(1.0, None, None)).sum().backward()

    assert_linear(run)


def test_an_update_on_the_fallback_with_padding():
    assert_linear(update(Policy(make("llama"))))


def test_long_padded_rows_give_the_logprobs_that_they_give_with_a_mask(monkeypatch):
    policy = Policy(make("gpt2"))
    batch = Experience.from_ids([ids(5), ids(TOKENS)], [[ids(7)], [ids(3), ids(20)]])
    without_mask = policy(batch).logprobs
    monkeypatch.setattr(padded, "_LONGEST_MASKED_ROW", 10 * TOKENS)
    torch.testing.assert_close(without_mask, policy(batch).logprobs)


def test_the_head_holds_no_more_logits_for_a_longer_sequence():
    policy = Policy(make_model(vocab_size=4096, max_position_embeddings=8 * TOKENS), head_bytes=2**21)
    policy.fast = True
    with TensorBytes() as memory:
        update(policy)(TOKENS)
    assert memory.largest < policy.head_bytes < TOKENS * 4096 * 4


def test_a_reward_models_pass_over_texts_of_different_lengths():
    model = make_model(kind=AutoModelForSequenceClassification, num_labels=1, max_position_embeddings=8 * TOKENS)
    reward = RewardModel(model, tokenizer=make_tokenizer(), template="{response}")
    assert_linear(lambda tokens: reward(prompts=[""] * 3, completions=["a" * (tokens - less) for less in range(3)]))


@pytest.mark.lengthy
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "qwen3_next"])
def test_the_samplers_prefill_of_a_prompt_and_of_a_reply(family, monkeypatch):
    monkeypatch.setattr(ops, "available", lambda tensor: False)
    model = make(family).eval()

    @torch.no_grad()
    def run(tokens):
        sequences = Sequences(Sampling(max_new_tokens=tokens + 4), stop_ids=frozenset(range(16)))
        engine = Engine(model, sequences, cache_tokens=1)
        sample_with_replies(engine, [Request(prompt_ids=ids(tokens), seeds=[0])], reply=ids(tokens))
        assert len(sequences.episodes()[0].ids) == tokens + 2

    assert_linear(run)
