"""Decides which sequences run next, and which pages of the KV cache they hold."""

from collections import deque

from lit_rlhf.generation.cache import KVCache
from lit_rlhf.generation.sequence import Sequence

MAX_ROWS = 512  # bounds the (rows, vocabulary) logits of one step
PREFILL_TOKENS = 4096  # a prefill takes no further prompt or reply once it has this many
_LEAST_CLAIM = 256  # tokens


class Scheduler:
    """A sequence becomes active when the cache could hold every active one at twice its length.

    Most stop long before `max_new_tokens`, so reserving that much would leave the cache mostly empty. If pages do run
    out, a sequence is preempted: it gives its own back, and later reads its completion again in one prefill.
    """

    def __init__(self, cache_tokens: int, max_new_tokens: int, max_rows: int = MAX_ROWS) -> None:
        self.cache, self._max_new_tokens, self._max_rows = KVCache(), max_new_tokens, max_rows
        self._most_pages = cache_tokens // self.cache.page_tokens - 1
        self._whole_completion = self.cache.pages_for(max_new_tokens)
        self._waiting: deque[list[Sequence]] = deque()
        self._groups: list[list[Sequence]] = []  # whose prompts are in the cache
        self._active: set[Sequence] = set()  # that may hold pages of their own
        self._is_planned = True

    def add(self, group: list[Sequence]) -> None:
        self._waiting.append(group)
        self._is_planned = False

    @property
    def ready(self) -> bool:
        self._free_released()
        return bool(self._runnable()) or self._admissible() > 0

    def unread(self) -> list[Sequence]:
        """The sequences whose replies, or after a preemption whose whole completions, the next prefill reads."""
        self._free_released()
        self._activate()
        batch, tokens = [], 0
        for sequence in self._runnable():
            if sequence in self._active and len(sequence.ids) > sequence.cached + 1 and tokens < PREFILL_TOKENS:
                batch.append(sequence)
                tokens += len(sequence.ids) - sequence.cached
        return self.make_room(batch[: self._max_rows], 1)

    def admit(self) -> list[list[Sequence]]:
        """Gives pages to the prompts of the next waiting groups, and returns those."""
        admitted = [self._waiting.popleft() for _ in range(self._admissible())]
        for group in admitted:
            group[0].prompt_pages += self.cache.take(self._prompt_pages(group))  # the group shares this list
            self._groups.append(list(group))
        return admitted

    def decodable(self) -> list[Sequence]:
        """A group's sequences are neighbours."""
        return [s for s in self._runnable() if s in self._active and len(s.ids) == s.cached + 1][: self._max_rows]

    def make_room(self, batch: list[Sequence], steps: int) -> list[Sequence]:
        """Gives each the pages for drawing `steps` tokens. Returns those that were not preempted for it."""
        missing = {s: self.cache.pages_for(len(s.ids) - 1 + steps) - len(s.pages) for s in batch}
        while sum(count for count in missing.values() if count > 0) > self.cache.free_pages:
            active = (s for group in self._groups for s in group if s in self._active)
            preempted = min(active, key=lambda s: (s.status != "paused", len(s.ids)))  # the cheapest to read again
            self._deactivate(preempted)
            missing.pop(preempted, None)
        for sequence, count in missing.items():
            if count > 0:
                sequence.pages += self.cache.take(count)
        return list(missing)

    def _runnable(self) -> list[Sequence]:
        return [s for group in self._groups for s in group if s.status in ("running", "extended")]

    def _deactivate(self, sequence: Sequence) -> None:
        self._active.discard(sequence)
        self.cache.give_back(sequence.pages)
        sequence.cached = 0

    def _free_released(self) -> None:
        for group in self._groups:
            for sequence in [sequence for sequence in group if sequence.status == "released"]:
                self._deactivate(sequence)
                group.remove(sequence)
                if not group:
                    self.cache.give_back(sequence.prompt_pages)
                    sequence.prompt_states.clear()
        self._groups = [group for group in self._groups if group]

    def _activate(self) -> None:
        runnable = self._runnable()
        if inactive := [sequence for sequence in runnable if sequence not in self._active]:
            spare, is_idle = self._unclaimed_pages(), len(inactive) == len(runnable)
            for sequence in inactive:
                spare -= self._claim(sequence)
                if not is_idle and (spare < 0 or len(self._active) >= self._max_rows):
                    break
                self._active.add(sequence)
                is_idle = False

    def _admissible(self) -> int:
        """How many of the waiting groups the next prefill can take. The last may only have room to begin."""
        if not self._waiting or not self._active.issuperset(self._runnable()):
            return 0
        self._plan()
        spare, rows, tokens = self._unclaimed_pages(), len(self._active), 0
        for_prompts = self.cache.pages - self._whole_completion - sum(map(self._prompt_pages, self._groups))
        for count, group in enumerate(self._waiting):
            spare, for_prompts = spare - self._prompt_pages(group), for_prompts - self._prompt_pages(group)
            if spare < self._claim(group[0]) or for_prompts < 0 or rows >= self._max_rows or tokens >= PREFILL_TOKENS:
                return count
            spare -= len(group) * self._claim(group[0])
            rows, tokens = rows + len(group), tokens + len(group[0].prompt)
        return len(self._waiting)

    def _plan(self) -> None:
        """Orders the queue, and sizes the cache: within its budget, unless one sequence alone needs more."""
        if self._is_planned:
            return
        self._waiting, self._is_planned = deque(sorted(self._waiting, key=lambda group: -len(group[0].prompt))), True
        groups, cache = [*self._groups, *self._waiting], self.cache
        rows = min(sum(map(len, groups)), self._max_rows)
        useful = sum(map(self._prompt_pages, groups)) + rows * self._whole_completion
        least = max(map(self._prompt_pages, groups)) + self._whole_completion
        if max(least, min(useful, self._most_pages)) > cache.pages:
            cache.grow(max(least, min(max(useful, 2 * cache.pages), self._most_pages)))

    def _prompt_pages(self, group: list[Sequence]) -> int:
        return self.cache.pages_for(len(group[0].prompt))

    def _claim(self, sequence: Sequence) -> int:
        tokens = min(self._max_new_tokens, max(2 * len(sequence.ids), _LEAST_CLAIM))
        return max(self.cache.pages_for(tokens), len(sequence.pages))

    def _unclaimed_pages(self) -> int:
        return self.cache.pages - sum(map(self._prompt_pages, self._groups)) - sum(map(self._claim, self._active))
