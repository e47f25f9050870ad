"""Helpers for the tests of the built-in sampler."""

import functools
import random

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lit_rlhf import Request, Sampling
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.fallback import LOOPS, run_loop
from lit_rlhf.generation.graphs import CudaGraphs, TracedSteps
from lit_rlhf.generation.sequence import Sequences
from tests.models.common import SCALED_HEADS, eager, with_biases
from tests.tiny import EOS, LETTERS, make_model, make_tokenizer

aten = torch.ops.aten

TOKENIZER = make_tokenizer(LETTERS)
TEMPERATURE = 0.9
SAMPLING = Sampling(max_new_tokens=12, temperature=TEMPERATURE)
REQUESTS = [
    Request(
        prompt_ids=[3 + (5 * position + group) % 13 for position in range(length)],
        seeds=[10 * group + member for member in range(size)],
    )
    for group, (length, size) in enumerate([(4, 3), (11, 4), (1, 2), (4, 1), (8, 3)])
]

# These settings are for episodes of several turns.
STOPS = frozenset([EOS, 5, 9])
LONG = Sampling(max_new_tokens=48, temperature=TEMPERATURE)
TURNS = 3


@functools.cache
def model_and_episodes(family):
    """Return a tiny model, and what it samples for `REQUESTS` without any cache."""
    model = eager(with_biases(make_model(family, vocab_size=16, **SCALED_HEADS.get(family, {}))))
    return model, sample(model, LOOPS[-1])


def with_large_scores(**options):
    """Return a model in which, as in Qwen2, large biases give every score of a query a common part of thousands."""
    model = make_model(
        "qwen2", vocab_size=16, hidden_size=64, num_attention_heads=2, rope_parameters={"rope_theta": 1e9}, **options
    )
    for name, parameter in model.named_parameters():
        if name.endswith(("q_proj.bias", "k_proj.bias")):
            parameter.data[15::16] = 80.0  # These features rotate most slowly.
    return model


def sample(model, loop=None, *, requests=REQUESTS, sampling=SAMPLING, stop_ids=(EOS,), cache_tokens=65536, **options):
    """Sample one turn with a fallback `loop`, or else with the engine."""
    sequences = Sequences(sampling, TOKENIZER, frozenset(stop_ids))
    if loop is None:
        Engine(model, sequences, cache_tokens=cache_tokens, **options).finish(requests)
    else:
        queued = []
        for request in requests:
            queued += sequences.start(request)
        run_loop(model, sequences, queued, loop, cache_tokens=cache_tokens)
    return sequences.episodes()


def make_engine(model=None, sampling=LONG, stops=STOPS, cache_tokens=65536, **options):
    sequences = Sequences(sampling, TOKENIZER, stops)
    return Engine(model or model_and_episodes("llama")[0], sequences, cache_tokens=cache_tokens, **options)


def tokens_in_cache(engine):
    return engine.cache.layers[0][0].shape[1]


def reply_to(ids):
    """Return a reply that may be empty, may be longer than a window of 6, and may hold stop tokens."""
    length = (3 * sum(ids) + len(ids)) % 11
    return [(sum(ids) + 7 * position) % 16 for position in range(length)]


def run_episodes(engine, requests=REQUESTS, *, eagerness=1.0, seed=0, add_late=False, after_step=lambda: None):
    """Sample up to `TURNS` turns. After each step, each paused sequence is answered with probability `eagerness`."""
    chance = random.Random(seed)
    unsent = list(requests)
    paused = []
    started = []
    while unsent or paused or engine.ready:
        while unsent and not (add_late and chance.random() < 0.7):
            started += engine.add(unsent.pop(0))
        if engine.ready:
            paused += engine.step()
            after_step()
        chance.shuffle(paused)
        answered = [sequence for sequence in paused if chance.random() < eagerness]
        for sequence in answered:
            paused.remove(sequence)
            reply = reply_to(sequence.ids)
            if len(sequence.replies) < TURNS - 1 and len(reply) < sequence.room:
                engine.extend(sequence, reply)
            else:
                engine.release(sequence)
    assert {sequence.status for sequence in started} == {"released"}
    return [sequence.episode() for sequence in started]


def prompts_and_seeds(requests):
    rows = []
    for request in requests:
        rows += [(request.prompt_ids, seed) for seed in request.seeds]
    return rows


def stock_logprobs(model, prompt, ids):
    """Return the log-probs of the whole vocabulary at each of `ids`, from one standard forward pass."""
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)


def inverse_cdf(logprobs, seed):
    """Return the token that the seed draws at each position."""
    uniforms = torch.from_numpy(np.random.default_rng(seed).random(len(logprobs), dtype=np.float32))
    return (logprobs.exp().cumsum(-1) <= uniforms[:, None]).sum(-1).tolist()


def expected_episode(drawn, room):
    """Return the ids and the action mask of an episode whose policy draws `drawn[position]` at each position."""
    ids = []
    action_mask = []
    turns = 1
    while len(ids) < room:
        ids.append(drawn[len(ids)])
        action_mask.append(True)
        if ids[-1] in STOPS:
            reply = reply_to(ids)
            if turns == TURNS or len(ids) + len(reply) >= room:
                break
            ids += reply
            action_mask += [False] * len(reply)
            turns += 1
    return ids, action_mask


def assert_the_stock_model_agrees(model, episodes, requests=REQUESTS, room=LONG.max_new_tokens):
    """Rebuild each episode from one forward pass of the stock model over its joined ids, and compare."""
    for (prompt, seed), episode in zip(prompts_and_seeds(requests), episodes, strict=True):
        logprobs = stock_logprobs(model, prompt, episode.ids)
        ids, action_mask = expected_episode(inverse_cdf(logprobs, seed), room)
        assert episode.ids == ids
        assert (episode.chosen or [True] * len(ids)) == action_mask
        assert episode.truncated == (ids[-1] not in STOPS)
        expected = logprobs[range(len(ids)), ids] * torch.tensor(action_mask)
        assert episode.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


def assert_same_episodes(episodes, expected):
    for one, other in zip(episodes, expected, strict=True):
        assert (one.ids, one.chosen, one.truncated) == (other.ids, other.chosen, other.truncated)
        assert one.logprobs == pytest.approx(other.logprobs, abs=2e-5)


class HostTraffic(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU, or copy to it."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        reads = (aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select)
        if operation.overloadpacket in (*reads, aten.lift_fresh):
            self.count += 1
        return operation(*args, **kwargs or {})


class Counting(TracedSteps):
    """Traces steps, and counts how often."""

    captures = 0

    def capture(self, run, restore):
        self.captures += 1
        return super().capture(run, restore)


class LikeCuda(Counting):
    """Pads as CUDA graphs do, and fails on a step that a CUDA graph could not hold."""

    padded = CudaGraphs(torch.device("cpu")).padded

    def capture(self, run, restore):
        with HostTraffic() as traffic:
            run()
        assert traffic.count == 0
        return super().capture(run, restore)


class Refusing(TracedSteps):
    """Fails every capture."""

    def capture(self, run, restore):
        raise RuntimeError("operation not permitted when stream is capturing")
