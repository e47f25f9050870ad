"""Pages are taken as completions grow, and come back when they end or are preempted."""

from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_rlhf import Request, Sampling
from lit_rlhf.generation import cache
from lit_rlhf.generation.fallback import LOOPS
from lit_rlhf.generation.scheduler import Scheduler
from lit_rlhf.generation.sequence import Sequences
from tests.generation.common import (
    assert_same_episodes,
    make_engine,
    model_and_episodes,
    sample,
)
from tests.reading.common import seeded

pytestmark = pytest.mark.usefixtures("without_gradients")


def test_short_completions_all_run_at_once_in_a_cache_too_small_for_their_limit():
    engine = make_engine(sampling=Sampling(max_new_tokens=200), stops=frozenset(), cache_tokens=300)
    group = engine.add(Request(prompt_ids=[3, 4, 5], seeds=list(range(12))))
    for _ in range(9):
        engine.step()
    assert {len(sequence.ids) for sequence in group} == {9}
    assert engine.cache.pages - engine.cache.free_pages == 1 + 12 * 2


@pytest.mark.usefixtures("with_and_without_kernels")
def test_a_preempted_sequence_goes_on_as_if_nothing_had_happened(monkeypatch):
    preempted = []
    deactivate = Scheduler._deactivate

    def watched(self, sequence):
        preempted.append(sequence.status)
        deactivate(self, sequence)

    monkeypatch.setattr(Scheduler, "_deactivate", watched)
    model = model_and_episodes("qwen2")[0]
    requests = [Request(prompt_ids=[3, 4, 5], seeds=list(range(5)))]
    options = {"requests": requests, "sampling": Sampling(max_new_tokens=30), "stop_ids": ()}
    assert_same_episodes(
        sample(model, cache_tokens=70, steps_per_read=3, **options), sample(model, LOOPS[0], **options)
    )
    assert "running" in preempted


def next_batch(scheduler):
    """Choose the sequences that run next, as the engine does."""
    batch = scheduler.uncached()
    if not batch:
        batch = list(chain.from_iterable(scheduler.admit()))
    if not batch:
        batch = scheduler.make_room(scheduler.decodable(), 1)
    return batch


def held_pages(groups):
    pages = []
    for group in groups:
        pages += group[0].prompt_pages
        for sequence in group:
            pages += sequence.pages
    return pages


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 6)), min_size=1, max_size=6),
    st.integers(1, 200),
    st.randoms(),
)
def test_no_page_is_held_twice_or_lost_and_every_sequence_ends(shapes, cache_tokens, chance):
    sequences = Sequences(Sampling(max_new_tokens=40), stop_ids=frozenset([0]))
    scheduler = Scheduler(cache_tokens, 40)
    groups = [sequences.start(Request(prompt_ids=[1] * length, seeds=[0] * size)) for length, size in shapes]
    everyone = list(chain.from_iterable(groups))
    for group in groups:
        scheduler.add(group)

    steps = 0
    while scheduler.ready or any(sequence.status == "paused" for sequence in everyone):
        batch = next_batch(scheduler)
        assert all(len(sequence.pages) * 4 >= len(sequence.ids) for sequence in batch)
        assert sorted(held_pages(groups) + scheduler.cache._free) == list(range(1, scheduler.cache.pages + 1))
        tokens = torch.tensor([int(chance.random() < 0.9) for _ in batch])[:, None]
        sequences.append(batch, tokens, tokens)
        for sequence in everyone:
            is_answered = sequence.status == "paused" and (not batch or chance.random() < 0.3)
            if is_answered and sequence.room > 10 and len(sequence.replies) < 2:
                sequences.append_reply(sequence, [1] * chance.randrange(10))
            elif is_answered:
                sequence.status = "released"
        steps += 1
        assert steps < 100 * len(everyone)
    assert {sequence.status for sequence in everyone} == {"released"}
    assert scheduler.cache.free_pages == scheduler.cache.pages


@pytest.mark.parametrize(("free", "least", "most"), [(50e9, 512 * 2348, 50e9 / 28672), (2e9, 20_000, 1e9 / 28672)])
def test_on_a_gpu_the_cache_is_sized_from_free_memory(monkeypatch, free, least, most):
    """Qwen2.5-1.5B has 28,672 bytes per token, and a round of 512 rows up to 2,348 tokens each."""
    monkeypatch.setattr(cache, "is_cuda", lambda device: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free - 1e9, 80e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 11e9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 10e9)
    with_triton = cache.cache_tokens_for(torch.device("cpu"), 28672, 512 * 151936, triton=True)
    without_triton = cache.cache_tokens_for(torch.device("cpu"), 28672, 512 * 151936, triton=False)
    assert least < with_triton < most
    assert without_triton < with_triton / 2


def scheduler_with_a_full_cache(lengths_and_statuses):
    """Return a scheduler whose pages are all taken by sequences of these lengths, and the sequences."""
    scheduler = Scheduler(10_000, 400)
    request = Request(prompt_ids=[1], seeds=[0] * len(lengths_and_statuses))
    group = Sequences(Sampling(max_new_tokens=400)).start(request)
    scheduler.add(group)
    scheduler.admit()
    for sequence, (length, _) in zip(group, lengths_and_statuses, strict=True):
        sequence.ids = [1] * length
        sequence.status = "running"
    scheduler.uncached()
    for sequence, (length, status) in zip(group, lengths_and_statuses, strict=True):
        sequence.cached = length - 1
        sequence.status = status
    scheduler.cache.take(scheduler.cache.free_pages)
    return scheduler, group


@pytest.mark.parametrize(
    ("lengths_and_statuses", "preempted"),
    [
        ([(40, "running"), (12, "running"), (20, "paused"), (32, "paused")], 2),
        ([(40, "running"), (12, "running"), (300, "paused")], 1),
        ([(12, "running"), (300, "paused")], 1),
    ],
    ids=["a paused one", "not a far longer paused one", "never the last that can run"],
)
def test_which_sequence_is_preempted(lengths_and_statuses, preempted):
    scheduler, group = scheduler_with_a_full_cache(lengths_and_statuses)
    scheduler.make_room(group[:1], 2)
    assert [index for index, sequence in enumerate(group) if not sequence.pages] == [preempted]


def test_a_full_batch_is_refilled_by_few_prefills(monkeypatch):
    engine = make_engine(sampling=Sampling(max_new_tokens=30), stops=frozenset([5]), max_rows=64)
    sizes = []
    prefill = engine._prefill_prompts
    monkeypatch.setattr(engine, "_prefill_prompts", lambda groups: sizes.append(len(groups)) or prefill(groups))
    engine.finish([Request(prompt_ids=[3, 4], seeds=[seed]) for seed in range(100)])
    *all_but_the_last, _ = sizes
    assert min(all_but_the_last) > 64 // 16
