"""Plays a rank's episodes: the sampler goes on with some while the others wait for their tools."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from lit_rlhf.core.concurrency import in_thread
from lit_rlhf.core.errors import require
from lit_rlhf.distributed.ranks import SECONDS_BETWEEN_WAITS
from lit_rlhf.environments.randomness import seeded_globals
from lit_rlhf.environments.session import Fault
from lit_rlhf.environments.threads import TimedOut
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.resubmit import Resubmitter
from lit_rlhf.rollout.play import Answer, Play
from lit_rlhf.types import Request

T = TypeVar("T")


class Episodes:
    """Call `open`, `play` and `finish`, and `close` in any case. `on_wait` is called while nothing can run."""

    def __init__(self, groups: Sequence[Sequence[Play]], on_wait: Callable[[], None]) -> None:
        self._groups, self._on_wait = groups, on_wait
        self.plays = [play for group in groups for play in group]

    @property
    def instances(self) -> list[object]:
        """Each episode's environment, or None."""
        return [play.session.instance for play in self.plays]

    def close(self) -> None:
        wait([in_thread(play.session.close) for play in self.plays if play.session.task.factory])

    def open(self) -> None:
        by_task: dict[int, list[Play]] = {}
        for play in (play for play in self.plays if play.session.task.factory):
            by_task.setdefault(id(play.session.task), []).append(play)
        futures: dict[Play, Future[str]] = {}
        for plays in by_task.values():
            futures |= self._open_in_turn(plays, needs_globals=not plays[0].session.task.takes_seed)
        others = [play for plays in by_task.values() for play in plays if play not in futures]
        if others:
            with seeded_globals(others[0].task_seed) as were_used:
                futures |= {play: in_thread(play.open) for play in others}
                self._wait_for(futures.values())
                have_raced = were_used()
            if have_raced:  # their tasks may depend on which of them drew first
                wait([in_thread(play.start_over) for play in others])
                for play in others:
                    futures |= self._open_in_turn([play], needs_globals=True)
        made = [id(instance) for instance in self.instances if instance is not None]
        require(len(set(made)) == len(made), "`environment_factory` must make a new instance each time it is called.")
        for play in self.plays:
            with _faults_end(play):
                play.begin(futures[play].result() if play in futures else "")

    def _open_in_turn(self, plays: list[Play], *, needs_globals: bool) -> dict[Play, Future[str]]:
        """One at a time, with the global generators seeded, until a `reset` shows that it needs only its `seed`."""
        futures = {}
        for play in plays:
            with seeded_globals(play.task_seed) as were_used:
                futures[play] = in_thread(play.open)
                self._wait_for([futures[play]])
                needs_globals = needs_globals or were_used()
            fault = futures[play].exception()
            if isinstance(fault.__cause__, TimedOut) if fault else not needs_globals:  # if all hang, then together
                break
        return futures

    def play(self, engine: Engine | Resubmitter, stop_ids: frozenset[int], *, in_order: bool) -> None:
        """`in_order` takes the replies to a turn all at once, so that no batch depends on which tool was quicker."""
        by_sequence = self._add_to(engine)
        paused: dict[Future[Answer], Any] = {}
        while (ready := engine.ready) or paused:
            if ready:
                paused |= {in_thread(by_sequence[each].end_turn(stop_ids)): each for each in engine.step()}
            else:
                self._wait_for(paused, every=in_order)
            for future in [] if ready and in_order else [future for future in paused if future.done()]:
                sequence, bridge = paused.pop(future), None
                with _faults_end(by_sequence[sequence]):
                    bridge = by_sequence[sequence].bridge_to(future.result())
                engine.release(sequence) if bridge is None else engine.extend(sequence, bridge.ids, bridge.images)

    def _add_to(self, engine: Engine | Resubmitter) -> dict[Any, Play]:
        for group in self._groups:
            alike: dict[tuple, list[Play]] = {}  # a group shares its prompt, unless the resets differed
            for play in (play for play in group if not play.ended):
                alike.setdefault((tuple(play.prompt.ids), play.prompt.images), []).append(play)
            for (ids, images), plays in alike.items():
                sequences = engine.add(
                    Request(prompt_ids=list(ids), seeds=[play.seed for play in plays], images=images)
                )
                for index, play in enumerate(plays):
                    play.sequence = sequences[index]
        return {play.sequence: play for play in self.plays if play.sequence}

    def finish(self) -> None:
        scored = [play for play in self.plays if play.ended != "fault" and hasattr(play.session.instance, "get_reward")]
        futures = {play: in_thread(play.session.final_reward) for play in scored}
        self._wait_for(futures.values())
        for play, future in futures.items():
            with _faults_end(play):
                play.add_final_reward(future.result())

    def _wait_for(self, futures: Iterable[Future[T]], *, every: bool = True) -> None:
        pending = set(futures)
        while pending:
            done, pending = wait(pending, SECONDS_BETWEEN_WAITS, FIRST_COMPLETED)
            self._on_wait()
            if done and not every:
                return


@contextmanager
def _faults_end(play: Play) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        play.fail(fault)
