"""Decides which sequences run next, and which slots of the KV cache they hold."""

from collections import deque
from typing import NamedTuple, TypeVar

from lit_rlhf.generation.cache import KVCache
from lit_rlhf.generation.sequence import Sequence

MAX_ROWS = 512  # bounds the (rows, vocabulary) logits of one step
_PREFILL_TOKENS = 4096  # a prefill takes no further prompt or reply once it has this many

T = TypeVar("T")


class _Capacity(NamedTuple):
    sequences: int
    groups: int
    group_size: int
    prompt_length: int


class Scheduler:
    """A sequence keeps its slot until it is released, so one that is extended never has to wait."""

    def __init__(self, cache_tokens: int, max_new_tokens: int) -> None:
        self._cache_tokens, self._max_new_tokens = cache_tokens, max_new_tokens
        self._capacity: _Capacity | None = None
        self.prompts, self.completions = KVCache(), KVCache()
        self.waiting: deque[list[Sequence]] = deque()
        self.groups: list[list[Sequence]] = []  # by slot of `prompts`
        self.sequences: list[Sequence] = []  # by slot of `completions`
        self.group_size = 0  # at least that of any group with a slot

    def add(self, group: list[Sequence]) -> None:
        self.waiting.append(group)
        self._capacity = None

    @property
    def ready(self) -> bool:
        return any(s.status in ("running", "extended") for s in self.sequences) or self._admissible() > 0

    def free_released(self) -> None:
        held = [sequence.status != "released" for sequence in self.sequences]
        if not all(held):
            self.sequences = _move_to_front(self.sequences, held, self.completions, drop_others=True)
            held = [any(sequence.status != "released" for sequence in group) for group in self.groups]
            self.groups = _move_to_front(self.groups, held, self.prompts, drop_others=True)

    def extended(self) -> list[Sequence]:
        """The sequences whose replies the next prefill reads."""
        batch, tokens = [], 0
        for sequence in self.sequences:
            if sequence.status == "extended" and tokens < _PREFILL_TOKENS:
                batch.append(sequence)
                tokens += len(sequence.ids) - sequence.cached
        return batch

    def admit(self) -> list[list[Sequence]]:
        """Gives the next free slots to waiting groups, and returns those."""
        admitted = [self.waiting.popleft() for _ in range(self._admissible())]
        if admitted and (capacity := self._capacity):  # what the caches hold is now within it, so they may shrink too
            self.completions.resize(capacity.sequences, self.completions.width)
            self.prompts.resize(capacity.groups, capacity.prompt_length)
            self.group_size = capacity.group_size
            self.groups += admitted
            self.sequences += [sequence for group in admitted for sequence in group]
        return admitted

    def running(self) -> list[Sequence]:
        """Puts the running sequences in the first slots, where a decode step wants them."""
        running = [sequence.status == "running" for sequence in self.sequences]
        if not all(running):
            self.sequences = _move_to_front(self.sequences, running, self.completions, drop_others=False)
        return self.sequences[: sum(running)]

    def _admissible(self) -> int:
        """How many of the waiting groups the next prefill can take."""
        if not self.waiting:
            return 0
        held = [live for group in self.groups if (live := [s for s in group if s.status != "released"])]
        capacity = self._capacity = self._capacity or self._plan(held)
        count, rows, tokens = 0, sum(map(len, held)), 0
        for group in self.waiting:
            rows += len(group)
            if rows > capacity.sequences or len(held) + count >= capacity.groups or tokens >= _PREFILL_TOKENS:
                break
            count, tokens = count + 1, tokens + len(group[0].prompt)
        return count

    def _plan(self, held: list[list[Sequence]]) -> _Capacity:
        """Shares `cache_tokens` between the two caches, orders the queue and splits groups too large to run at once."""
        waiting = sorted(self.waiting, key=lambda group: -len(group[0].prompt))  # similar lengths run together
        groups, new = held + waiting, self._max_new_tokens
        longest, size, total = max(len(g[0].prompt) for g in groups), max(map(len, groups)), sum(map(len, groups))
        fits = len(groups) * longest + total * new <= self._cache_tokens
        # Stragglers keep their prompts, so there is room for twice the prompts that full groups would need.
        rows = min(total if fits else max(1, int(self._cache_tokens / (new + 2 * longest / size))), total, MAX_ROWS)
        self.waiting = deque(group[start : start + rows] for group in waiting for start in range(0, len(group), rows))
        return _Capacity(rows, min(len(held) + len(self.waiting), max(1, 2 * rows // size)), min(size, rows), longest)


def _move_to_front(by_slot: list[T], wanted: list[bool], cache: KVCache, *, drop_others: bool) -> list[T]:
    """Swaps as few slots as it can. Returns what each slot then holds."""
    count, order = sum(wanted), list(range(len(wanted)))
    gaps = [slot for slot in order[:count] if not wanted[slot]]
    for gap, slot in zip(gaps, [slot for slot in order[count:] if wanted[slot]], strict=True):
        order[gap], order[slot] = slot, gap
    order = order[:count] if drop_others else order
    cache.reorder(order)
    return [by_slot[slot] for slot in order]
