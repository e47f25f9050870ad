"""The rounds that have been begun and are not yet trained on."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.rollout.pending import PendingRound
from lit_rlhf.rollout.round import Round


class Finished(NamedTuple):
    rollout: Round
    cursor: int  # in the prompts, after this round's


class _InFlight(NamedTuple):
    pending: PendingRound
    cursor: Callable[[], int]  # refills still move it


class RoundsAhead:
    """In the order in which they are due. Finishing one is a collective."""

    def __init__(self, rounds: Iterable[Finished] = ()) -> None:
        self._rounds: deque[Finished | _InFlight] = deque(rounds)

    def __len__(self) -> int:
        return len(self._rounds)

    def append(self, pending: PendingRound, cursor: Callable[[], int]) -> None:
        self._rounds.append(_InFlight(pending, cursor))

    def last_cursor(self) -> int:
        """With refills, that is known only when the last round is finished."""
        last = self._rounds[-1]
        if isinstance(last, _InFlight) and not last.pending.refill_tries:
            return last.cursor()
        return self._finished(-1).cursor

    def due(self) -> Finished:
        """It stays until `release`, so that an interrupt cannot lose it."""
        return self._finished(0)

    def release(self) -> None:
        if self._rounds:
            self._rounds.popleft()

    def ready(self) -> list[Finished]:
        """Those before the first that is in flight."""
        found = []
        for each in self._rounds:
            if isinstance(each, _InFlight):
                break
            found.append(each)
        return found

    def finish(self) -> None:
        """All of them, or those before one that fails. That one raises its error when it is due."""
        try:
            for place in range(len(self._rounds)):
                self._finished(place)
        except Exception as error:  # every rank has it
            rank_zero_warn(f"A round that was sampled ahead is not finished, and no checkpoint holds it: {error}")

    def drop_unfinished(self) -> None:
        self._rounds = deque(self.ready())

    def _finished(self, place: int) -> Finished:
        each = self._rounds[place]
        if isinstance(each, _InFlight):
            self._rounds[place] = each = Finished(each.pending.result(), each.cursor())
        return each
