"""Decides which sequences run next, and which pages of the KV cache they hold."""

from collections import deque
from collections.abc import Callable
from itertools import chain

from lit_rlhf.generation.cache import KVCache
from lit_rlhf.generation.sequence import Sequence

MAX_ROWS = 512  # This bounds the (rows, vocabulary) logits of one step.
PREFILL_TOKENS = 4096  # A prefill takes no further prompt or reply once it has this many tokens.
_MIN_CLAIM_TOKENS = 256
_ROWS_PER_SPARE = 16  # Prompts are read in advance for one spare sequence per this many rows, so prefills are seldom.
_RUNNING_PREEMPTION_COST = 4  # Preempting a running sequence also stalls it, so it counts as this many times as long.


class Scheduler:
    """Admits groups of sequences to the KV cache, and preempts sequences when its pages run out.

    Only an active sequence may hold pages of its own. Each one claims room for twice its length, and another becomes
    active when its claim fits too. Most sequences stop long before `max_new_tokens`, so reserving that much would leave
    the cache mostly empty. If the pages do run out, a sequence is preempted: it frees its pages, and its completion is
    later recomputed in one prefill.

    Attributes:
        fills_gradually: Whether its sequences arrive one by one, so that later steps have more and larger groups.
    """

    fills_gradually = False

    def __init__(self, cache_tokens: int, max_new_tokens: int, max_rows: int = MAX_ROWS) -> None:
        self.cache = KVCache()
        self._max_new_tokens = max_new_tokens
        self._max_rows = max_rows
        self._max_pages = cache_tokens // self.cache.page_tokens - 1  # Page 0 is for padding.
        self._full_completion_pages = self.cache.pages_for(max_new_tokens)
        self._waiting: deque[list[Sequence]] = deque()
        self._admitted: list[list[Sequence]] = []  # The prompts of these groups are in the cache.
        self._active: set[Sequence] = set()
        self._is_planned = True

    def add(self, group: list[Sequence]) -> None:
        """Queue a group of sequences that share a prompt."""
        self._waiting.append(group)
        self._is_planned = False

    @property
    def ready(self) -> bool:
        """Whether a sequence can run, or a waiting group can be admitted."""
        self._free_released()
        return bool(self._runnable()) or self._count_admissible() > 0

    def uncached(self) -> list[Sequence]:
        """Return the next sequences that need a prefill: of a reply, or after a preemption of the whole completion."""
        self._free_released()
        self._activate()
        batch = []
        tokens = 0
        for sequence in self._runnable():
            uncached_tokens = len(sequence.ids) - sequence.cached
            if uncached_tokens > 1 and sequence in self._active and tokens < PREFILL_TOKENS:
                batch.append(sequence)
                tokens += uncached_tokens
        return self.make_room(batch[: self._max_rows], 1)

    def admit(self) -> list[list[Sequence]]:
        """Give pages to the prompts of the next waiting groups, and return those groups."""
        groups = [self._waiting.popleft() for _ in range(self._count_admissible())]
        for group in groups:
            group[0].prompt_pages += self.cache.take(self._prompt_pages(group))  # The whole group shares this list.
            self._admitted.append(list(group))
        return groups

    def decodable(self) -> list[Sequence]:
        """Return the sequences for the next decode step, with the members of each group side by side."""
        batch = [
            sequence
            for sequence in self._runnable()
            if sequence in self._active and sequence.length == sequence.cached + 1 and sequence.room
        ]
        return batch[: self._max_rows]

    def make_room(self, batch: list[Sequence], steps: int) -> list[Sequence]:
        """Give each sequence the pages to draw `steps` tokens. Return those that were not preempted to make room."""
        pages_for = self.cache.pages_for
        missing = {sequence: pages_for(sequence.length - 1 + steps) - len(sequence.pages) for sequence in batch}
        while sum(count for count in missing.values() if count > 0) > self.cache.free_pages:
            preempted = self._cheapest_to_preempt()
            self._deactivate(preempted)
            missing.pop(preempted, None)
        for sequence, count in missing.items():
            if count > 0:
                sequence.pages += self.cache.take(count)
        return list(missing)

    def _cheapest_to_preempt(self) -> Sequence:
        """Return the active sequence that is the cheapest to recompute. The last one that can run is always spared."""
        active = [sequence for sequence in chain.from_iterable(self._admitted) if sequence in self._active]
        paused = [sequence for sequence in active if sequence.status == "paused"]
        if paused and len(active) - len(paused) <= 1:
            return min(paused, key=_preemption_cost)
        return min(active, key=_preemption_cost)

    def _runnable(self) -> list[Sequence]:
        admitted = chain.from_iterable(self._admitted)
        return [sequence for sequence in admitted if sequence.status in ("running", "extended")]

    def _deactivate(self, sequence: Sequence) -> None:
        self._active.discard(sequence)
        self.cache.give_back(sequence.pages)
        sequence.cached = 0
        sequence.unread = 0

    def _free_released(self) -> None:
        """Free the pages of released sequences, and the prompt of each group that has no sequence left."""
        for group in self._admitted:
            released = [sequence for sequence in group if sequence.status == "released"]
            for sequence in released:
                self._deactivate(sequence)
                group.remove(sequence)
                if not group:
                    self.cache.give_back(sequence.prompt_pages)
                    sequence.prompt_states.clear()
        self._admitted = [group for group in self._admitted if group]

    def _activate(self) -> None:
        """Activate runnable sequences while their claims fit. If nothing else can run, the first need not fit."""
        runnable = self._runnable()
        inactive = [sequence for sequence in runnable if sequence not in self._active]
        if not inactive:
            return
        spare_pages = self._unclaimed_pages()
        is_idle = len(inactive) == len(runnable)
        for sequence in inactive:
            spare_pages -= self._claim(sequence)
            is_full = spare_pages < 0 or len(self._active) >= self._max_rows
            if is_full and not is_idle:
                break
            self._active.add(sequence)
            is_idle = False

    def _count_admissible(self) -> int:
        """Return how many waiting groups the next prefill can take. The last may have room for only one sequence."""
        if not self._waiting or not self._active.issuperset(self._runnable()):
            return 0
        self._plan()
        if len(self._active) >= self._max_rows:
            return 0
        most_rows = self._max_rows + self._max_rows // _ROWS_PER_SPARE
        spare_pages = self._unclaimed_pages()
        # Prompts are never preempted, so together they must leave room for one full completion.
        pages_for_prompts = self.cache.pages - self._full_completion_pages - self._admitted_prompt_pages()
        rows = len(self._active)
        tokens = 0
        for count, group in enumerate(self._waiting):
            spare_pages -= self._prompt_pages(group)
            pages_for_prompts -= self._prompt_pages(group)
            claim = self._claim(group[0])
            if spare_pages < claim or pages_for_prompts < 0 or rows >= most_rows or tokens >= PREFILL_TOKENS:
                return count
            spare_pages -= len(group) * claim
            rows += len(group)
            tokens += len(group[0].prompt)
        return len(self._waiting)

    def _plan(self) -> None:
        """Put the longest prompts first, and size the cache. It exceeds its budget only if one sequence needs that."""
        if self._is_planned:
            return
        self._is_planned = True
        self._waiting = deque(sorted(self._waiting, key=lambda group: -len(group[0].prompt)))

        groups = [*self._admitted, *self._waiting]
        prompt_pages = [self._prompt_pages(group) for group in groups]
        rows = min(sum(map(len, groups)), self._max_rows)
        useful_pages = sum(prompt_pages) + rows * self._full_completion_pages
        min_pages = max(prompt_pages) + self._full_completion_pages
        wanted_pages = max(min_pages, min(useful_pages, self._max_pages))
        if wanted_pages > self.cache.pages:
            doubled_pages = min(2 * self.cache.pages, self._max_pages)
            self.cache.grow(max(wanted_pages, doubled_pages))

    def _prompt_pages(self, group: list[Sequence]) -> int:
        return self.cache.pages_for(len(group[0].prompt))

    def _admitted_prompt_pages(self) -> int:
        return sum(map(self._prompt_pages, self._admitted))

    def _claim(self, sequence: Sequence) -> int:
        """Return the number of pages that are set aside for an active sequence."""
        tokens = min(self._max_new_tokens, max(2 * len(sequence.ids), _MIN_CLAIM_TOKENS))
        return max(self.cache.pages_for(tokens), len(sequence.pages))

    def _unclaimed_pages(self) -> int:
        return self.cache.pages - self._admitted_prompt_pages() - sum(map(self._claim, self._active))


MakeScheduler = Callable[[int, int, int], Scheduler]  # It takes the arguments of `Scheduler`.


def _preemption_cost(sequence: Sequence) -> int:
    if sequence.status == "paused":
        return sequence.length
    return _RUNNING_PREEMPTION_COST * sequence.length
