"""Turns for a sampler that keeps no cache: a later turn is a request whose prompt is the episode so far."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue

from lit_rlhf.core.errors import require
from lit_rlhf.core.images import Placed, moved
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.generation.sequence import LaterTurn
from lit_rlhf.types import Episode, Request, Sampling

_SECONDS_PER_STEP = 0.01


@dataclass(eq=False)
class Resubmitted:
    """An episode, with what the rollout reads of the engine's `Sequence`."""

    prompt: list[int]
    seed: int
    room: int
    so_far: Episode
    prompt_images: Placed

    @property
    def ids(self) -> list[int]:
        return self.so_far.ids

    @property
    def stopped(self) -> bool:
        return not self.so_far.truncated

    def episode(self) -> Episode:
        return self.so_far

    def append(self, more: Episode) -> None:
        old, self.room = self.so_far, self.room - len(more.ids)
        self.so_far = Episode(
            ids=[*old.ids, *more.ids],
            truncated=more.truncated,
            logprobs=None if old.logprobs is None or more.logprobs is None else [*old.logprobs, *more.logprobs],
            chosen=[*(old.chosen or ()), *(more.chosen or [True] * len(more.ids))],
            images=old.images + moved(more.images, len(old.ids)),
        )


class Resubmitter:
    """The engine's interface, over any `sample`. Each request asks for just the tokens that its episode has left."""

    def __init__(self, sample: Callable[[list[Request], Sampling], list[Episode]], sampling: Sampling) -> None:
        self._sample, self._sampling = sample, sampling
        self._waiting: dict[int, list[tuple[Request, list[Resubmitted]]]] = {}  # by the tokens left

    @property
    def ready(self) -> bool:
        return bool(self._waiting)

    def add(self, request: Request) -> list[Resubmitted]:
        room = self._sampling.token_limit
        group = [
            Resubmitted(request.prompt_ids, seed, room, Episode(ids=[], logprobs=[]), request.images)
            for seed in request.seeds
        ]
        self._ask(request, group)
        return list(group)

    def step(self) -> list[Resubmitted]:
        room = max(self._waiting)  # those behind go first, and may catch up with others
        requests, groups = zip(*self._waiting.pop(room), strict=True)
        batch = [sequence for group in groups for sequence in group]
        turns = self._sample(list(requests), replace(self._sampling, max_new_tokens=room))
        for sequence, turn in zip(batch, turns, strict=True):
            require(len(turn.ids) <= room, f"`sampler` returned {len(turn.ids)} tokens where {room} were asked for.")
            sequence.append(turn)
        return batch

    def extend(self, sequence: Resubmitted, ids: list[int], images: Placed = ()) -> None:
        sequence.append(Episode(ids=ids, logprobs=[0.0] * len(ids), chosen=[False] * len(ids), images=images))
        position = len(sequence.ids)
        request = LaterTurn(
            prompt_ids=[*sequence.prompt, *sequence.ids],
            seeds=[derive_seed(sequence.seed, position)],
            images=sequence.prompt_images + moved(sequence.so_far.images, len(sequence.prompt)),
            first_seed=sequence.seed,
            position=position,
        )
        self._ask(request, [sequence])

    def release(self, sequence: Resubmitted) -> None:
        """There is nothing to free."""

    def _ask(self, request: Request, group: list[Resubmitted]) -> None:
        self._waiting.setdefault(group[0].room, []).append((request, group))


class Submitter(Resubmitter):
    """For a sampler that takes requests while it works on others, so that no episode waits for another."""

    def __init__(
        self,
        submit: Callable[[Request, Sampling], list[Future[Episode]]],
        sampling: Sampling,
        on_step: Callable[[int, int], None],
    ) -> None:
        self._submit, self._sampling, self._on_step = submit, sampling, on_step
        self._asked: dict[Future[Episode], Resubmitted] = {}
        self._answered = SimpleQueue[Future[Episode]]()
        self._all: set[Resubmitted] = set()

    @property
    def ready(self) -> bool:
        return bool(self._asked)

    def step(self) -> list[Resubmitted]:
        """It soon returns, with or without a turn, because a tool may have answered."""
        self._on_step(len(self._all) - len(self._asked), len(self._all))
        batch: list[Resubmitted] = []
        with contextlib.suppress(Empty):
            while future := self._answered.get(block=not batch, timeout=_SECONDS_PER_STEP):
                batch.append(self._asked.pop(future))
                batch[-1].append(future.result())
        return batch

    def _ask(self, request: Request, group: list[Resubmitted]) -> None:
        futures = self._submit(request, replace(self._sampling, max_new_tokens=group[0].room))
        self._asked |= zip(futures, group, strict=True)
        self._all.update(group)
        for future in futures:
            future.add_done_callback(self._answered.put)
