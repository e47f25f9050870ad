"""The rounds that have been begun and are not yet trained on."""

from collections import deque
from collections.abc import Iterable
from itertools import takewhile

from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.rollout.pending import PendingRound
from lit_rlhf.rollout.round import Round


class RoundsAhead:
    """In the order in which they are due. Finishing one is a collective."""

    def __init__(self, rounds: Iterable[Round] = ()) -> None:
        self._rounds: deque[PendingRound | Round] = deque(rounds)

    def __len__(self) -> int:
        return len(self._rounds)

    def append(self, pending: PendingRound) -> None:
        self._rounds.append(pending)

    def prompts_taken(self) -> int:
        return sum(len(each.sampled) if isinstance(each, Round) else each.prompts_taken() for each in self._rounds)

    def due(self) -> Round:
        """It stays until `release`, so that an interrupt cannot lose it."""
        return self._result(0)

    def release(self) -> None:
        if self._rounds:
            self._rounds.popleft()

    def ready(self) -> list[Round]:
        """Those that need no wait, and no collective."""
        return list(takewhile(lambda each: isinstance(each, Round), self._rounds))  # type: ignore[arg-type]

    def finish(self) -> None:
        """All of them, or those before one that fails. That one raises its error when it is due."""
        try:
            for place in range(len(self._rounds)):
                self._result(place)
        except Exception as error:  # every rank has it
            rank_zero_warn(f"A round that was sampled ahead is not finished, and no checkpoint holds it: {error}")

    def drop_unfinished(self) -> None:
        self._rounds = deque(self.ready())

    def _result(self, place: int) -> Round:
        each = self._rounds[place]
        self._rounds[place] = finished = each if isinstance(each, Round) else each.result()
        return finished
