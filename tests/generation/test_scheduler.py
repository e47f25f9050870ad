"""Pages are taken as completions grow, and come back when they end or are preempted."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_rlhf import Request, Sampling
from lit_rlhf.generation import cache as memory
from lit_rlhf.generation.fallback import LOOPS
from lit_rlhf.generation.scheduler import Scheduler
from lit_rlhf.generation.sequence import Sequences
from tests.generation.test_engine import assert_same_episodes, model_and_episodes, sample
from tests.generation.test_turns import start
from tests.reading.common import seeded


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_short_completions_all_run_at_once_in_a_cache_too_small_for_their_limit():
    engine = start(sampling=Sampling(max_new_tokens=200), stops=frozenset(), cache_tokens=300)
    group = engine.add(Request(prompt_ids=[3, 4, 5], seeds=list(range(12))))
    for _ in range(9):
        engine.step()
    assert {len(sequence.ids) for sequence in group} == {9}
    assert engine.cache.pages - engine.cache.free_pages == 1 + 12 * 2


@pytest.mark.usefixtures("with_and_without_kernels")
def test_a_preempted_sequence_goes_on_as_if_nothing_had_happened(monkeypatch):
    preempted, deactivate = [], Scheduler._deactivate
    monkeypatch.setattr(Scheduler, "_deactivate", lambda own, s: (preempted.append(s.status), deactivate(own, s)))
    model, requests = model_and_episodes("qwen2")[0], [Request(prompt_ids=[3, 4, 5], seeds=list(range(5)))]
    options = {"requests": requests, "sampling": Sampling(max_new_tokens=30), "stop_ids": ()}
    assert_same_episodes(
        sample(model, cache_tokens=70, steps_per_read=3, **options), sample(model, LOOPS[0], **options)
    )
    assert "running" in preempted


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 6)), min_size=1, max_size=6),
    st.integers(1, 200),
    st.randoms(),
)
def test_no_page_is_held_twice_or_lost_and_every_sequence_ends(groups, cache_tokens, chance):
    sequences, scheduler = Sequences(Sampling(max_new_tokens=40), stop_ids=frozenset([0])), Scheduler(cache_tokens, 40)
    started = [sequences.start(Request(prompt_ids=[1] * length, seeds=[0] * size)) for length, size in groups]
    everyone, steps = [sequence for group in started for sequence in group], 0
    for group in started:
        scheduler.add(group)
    while scheduler.ready or any(s.status == "paused" for s in everyone):
        batch = scheduler.unread() or [s for group in scheduler.admit() for s in group]
        batch = batch or scheduler.make_room(scheduler.decodable(), 1)
        assert all(len(s.pages) * 4 >= len(s.ids) for s in batch)
        held = [page for s in everyone for page in s.pages] + [page for g in started for page in g[0].prompt_pages]
        assert sorted(held + scheduler.cache._free) == list(range(1, scheduler.cache.pages + 1))
        tokens = torch.tensor([int(chance.random() < 0.9) for _ in batch])[:, None]
        sequences.append(batch, tokens, tokens)
        for sequence in (s for s in everyone if s.status == "paused" and (not batch or chance.random() < 0.3)):
            if sequence.room > 10 and len(sequence.replies) < 2:
                sequences.append_reply(sequence, [1] * chance.randrange(10))
            else:
                sequence.status = "released"
        assert (steps := steps + 1) < 100 * len(everyone)
    assert {s.status for s in everyone} == {"released"} and scheduler.cache.free_pages == scheduler.cache.pages


@pytest.mark.parametrize(("free", "least", "most"), [(50e9, 512 * 2348, 50e9 / 28672), (2e9, 20_000, 1e9 / 28672)])
def test_on_a_gpu_the_cache_is_sized_from_free_memory(monkeypatch, free, least, most):
    """Qwen2.5-1.5B has 28,672 bytes per token, and a round of 512 rows up to 2,348 tokens each."""
    monkeypatch.setattr(memory, "is_cuda", lambda device: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free - 1e9, 80e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 11e9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 10e9)
    tokens = [memory.cache_tokens_for(torch.device("cpu"), 28672, 512 * 151936, triton=each) for each in (True, False)]
    assert least < tokens[0] < most and tokens[1] < tokens[0] / 2
