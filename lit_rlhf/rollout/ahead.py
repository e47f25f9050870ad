"""The rounds that have been begun and are not yet trained on."""

from collections import deque
from collections.abc import Iterable

from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.rollout.pending import PendingRound
from lit_rlhf.rollout.round import Round


class RoundsAhead:
    """In the order in which they are due. Every method may make a collective."""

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
        return _result(self._rounds[0])

    def release(self) -> None:
        if self._rounds:
            self._rounds.popleft()

    def finished(self) -> list[Round]:
        """All of them, or those before one that fails. That one raises its error when it is due."""
        found = []
        try:
            for each in self._rounds:
                found.append(_result(each))
        except Exception as error:  # every rank has it
            rank_zero_warn(f"A round that was sampled ahead is not finished, and no checkpoint holds it: {error}")
        return found

    def drop_failed(self) -> None:
        self._rounds = deque(self.finished())


def _result(rollout: PendingRound | Round) -> Round:
    return rollout if isinstance(rollout, Round) else rollout.result()
