"""The rounds that have been begun and not yet trained on, and how a checkpoint holds them.

A round that has been scored is stored with its scores. One that a stop has cut off is stored as a recording of its
turns. After the resume it is played again with those turns, and then scored.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from lit_rlhf.generation.backends import Recording
from lit_rlhf.rollout import stored
from lit_rlhf.rollout.local import LocalRollout
from lit_rlhf.rollout.round import Round, TrainerState
from lit_rlhf.types import Prompt


@dataclass(frozen=True, kw_only=True)
class RoundRequest:
    """What the next rounds of a run are to be.

    Attributes:
        take_prompts: Returns so many prompts (its second argument) from a cursor on (its first).
    """

    take_prompts: Callable[[int, int], Sequence[Prompt]]
    prompts_per_round: int
    seed: int
    rounds_ahead: int = 0
    state: TrainerState = field(default_factory=TrainerState)


@dataclass(eq=False, kw_only=True)
class QueuedRound:
    """A round that has been begun and not yet trained on. Every rank has it, in the same state.

    Attributes:
        cursor: The prompt cursor after the prompts that it has taken so far.
        delivery: The sync of the weights that sample it, if that goes on beside training.
        waves: This rank's part of each of its rollouts. It has one, unless it is large or `refill_tries` adds more.
        started_waves: The same, with those of a rollout that was interrupted before its last wave.
        reward_state: This rank's state of the rewards once they had scored it.
        recording: Its turns, which a checkpoint holds in place of its scores.
        was_cut_off: Whether the run was stopped before it had been scored.
        is_replayed: Whether its turns come from its recording, and not from the sampler.
    """

    request: RoundRequest
    number: int
    cursor: int
    tries: int = 0
    delivery: Future | None = None
    waves: list[LocalRollout] = field(default_factory=list)
    started_waves: list[LocalRollout] = field(default_factory=list)
    result: Round | None = None
    reward_state: dict[str, Any] | None = None
    error: Exception | None = None
    recording: Recording | None = None
    was_cut_off: bool = False
    is_replayed: bool = False

    @property
    def is_scored(self) -> bool:
        """Whether it has scores that can be trusted. A signal may also have killed a reward's processes."""
        return self.result is not None and not self.was_cut_off


def storable(queue: Sequence[QueuedRound]) -> list[QueuedRound]:
    """Return the rounds that a checkpoint can hold, without their work in flight. None may follow one that is lost."""
    kept = []
    for queued in takewhile(lambda each: each.is_scored or each.recording is not None, queue):
        request = replace(queued.request, take_prompts=_no_prompts, rounds_ahead=0)
        if queued.is_scored:
            kept.append(QueuedRound(request=request, number=queued.number, cursor=queued.cursor, result=queued.result))
        else:
            kept.append(_recorded(request, queued.number, queued.recording))
    return kept


def dump_queue(queue: Sequence[QueuedRound]) -> dict[str, Any]:
    scored = []
    unscored = []
    for queued in storable(queue):
        request = queued.request
        if queued.result is not None:
            scored.append((stored.dump_round(queued.result), queued.cursor))
            continue
        unscored.append(
            {
                "turns": stored.dump_recording(queued.recording or {}),
                "prompts_per_round": request.prompts_per_round,
                "seed": request.seed,
                "global_step": request.state.global_step,
                "epoch": request.state.epoch,
            }
        )
    return {"ahead": scored, "unscored": unscored}


def load_queue(state: Mapping[str, Any], reward_names: Sequence[str]) -> list[QueuedRound]:
    queue: list[QueuedRound] = []
    for text, cursor in state["ahead"]:
        result = stored.load_round(text, reward_names)
        request = RoundRequest(take_prompts=_no_prompts, prompts_per_round=len(result.groups), seed=0)
        queue.append(QueuedRound(request=request, number=state["rounds"] + len(queue), cursor=cursor, result=result))
    for entry in state["unscored"]:
        request = RoundRequest(
            take_prompts=_no_prompts,
            prompts_per_round=entry["prompts_per_round"],
            seed=entry["seed"],
            state=TrainerState(global_step=entry["global_step"], epoch=entry["epoch"]),
        )
        queue.append(_recorded(request, state["rounds"] + len(queue), stored.load_recording(entry["turns"])))
    return queue


def _recorded(request: RoundRequest, number: int, recording: Recording | None) -> QueuedRound:
    """Return a round that is still to be played again. Its cursor is set then."""
    return QueuedRound(request=request, number=number, cursor=0, recording=recording, is_replayed=True)


def _no_prompts(cursor: int, count: int) -> list[Prompt]:
    return []
