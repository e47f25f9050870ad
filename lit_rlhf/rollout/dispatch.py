"""Runs a rollout on all ranks: it starts each rank's part, waits for its phases, and gathers the groups.

This code runs on the Trainer's thread, and makes the collectives that the phases in `local.py` must not make.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from itertools import chain

from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.core.concurrency import PoolThread
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.images import renewed
from lit_rlhf.core.text import printable
from lit_rlhf.distributed.ranks import Heartbeat
from lit_rlhf.environments.session import ToolRunner
from lit_rlhf.environments.tools import Tasks
from lit_rlhf.generation.backends import Backends, RecordedBackend, SamplingJob
from lit_rlhf.models.networks import Networks
from lit_rlhf.reading.formatting import TaskPrompt
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.rollout.agent import require_calls
from lit_rlhf.rollout.episode import EpisodeRunner
from lit_rlhf.rollout.local import LocalRollout, RolloutRequest
from lit_rlhf.rollout.round import Group, Round, gather_groups
from lit_rlhf.types import Prompt

MOST_OPEN_ENVIRONMENTS = 256  # On each rank. A larger rollout runs in waves of whole groups.
_SECONDS_TO_CLOSE = 60.0


class RecordingDiverged(Exception):
    """A round that was played again has asked for a turn that its recording does not hold."""


class Dispatcher:
    """`start` a rollout, and `gather` each of its waves, at once or after some training.

    Attributes:
        metrics: How long training has waited for asynchronous rollouts, and how long they have waited for training.
    """

    def __init__(
        self, networks: Networks, backends: Backends, tasks: Tasks, scorer: Scorer, heartbeat: Heartbeat
    ) -> None:
        self.metrics: dict[str, float] = defaultdict(float)
        self._networks = networks
        self._backends = backends
        self._tasks = tasks
        self._scorer = scorer
        self._heartbeat = heartbeat
        self._open_rollouts: list[LocalRollout] = []
        self._latest_asynchronous: LocalRollout | None = None
        self._tool_runner: ToolRunner | None = None
        self._threads: dict[str, PoolThread] = {}
        self._has_warned = False

    def start(self, rollout: RolloutRequest) -> Iterator[LocalRollout]:
        """Start a rollout, and yield this rank's part of each of its waves. After the last, the weights may change.

        A wave is as many groups as may have their environments open at once. Most rollouts are a single wave.
        Rewards may read the environments, so each wave is scored and closed before the next is opened.
        """
        require(rollout.prompts, "There are no prompts to sample from.")
        wave_size = len(rollout.prompts)
        if self._tasks.has_environment:
            groups_per_rank = max(1, MOST_OPEN_ENVIRONMENTS // rollout.group_size)
            wave_size = groups_per_rank * self._heartbeat.ranks.size
            # Wait for earlier environments to close. That bounds how many are open, and keeps their code from drawing
            # global random numbers while a new `reset` has seeded those.
            self.wait_for_background(lambda local: local.closed)
        wave = None
        for offset in range(0, len(rollout.prompts), wave_size):
            if wave is not None:
                self.gather(wave)
            prompts = self._checked(rollout.prompts[offset : offset + wave_size])
            wave = self._start_wave(replace(rollout, prompts=prompts, first=rollout.first + offset))
            yield wave

    def _start_wave(self, rollout: RolloutRequest) -> LocalRollout:
        """Open, sample and score. This waits only for the phases that training must not overlap."""
        local = self._local_part(rollout)
        earlier = self._latest_asynchronous
        try:
            if self._tasks:
                self._wait_together(local, local.start_opening())
            with self._backends.open(self._sampling_job(local)) as backend:
                sampled = local.start_sampling(backend, after=earlier)
                if backend.blocks_training:
                    local.trainer_thread.wait_for(sampled, lambda: self._report_progress(local))
                    sampled.result()
            if self._tasks.steps_use_global_generators:
                self._wait_together(local, sampled)
            if isinstance(backend, RecordedBackend) and self._heartbeat.ranks.max(backend.has_diverged)[0]:
                raise RecordingDiverged
        except BaseException:
            local.cancel()
            raise

        scorer = self._scorer if rollout.is_scored else None
        if rollout.is_asynchronous:
            self._note_idle_time(earlier)
            self._latest_asynchronous = local
            local.start_scoring(scorer, self._thread("rewards"), after=earlier)
        else:
            local.start_scoring(scorer, local.trainer_thread, after=None)
        return local

    def gather(self, local: LocalRollout) -> Round:
        """Wait until every rank has scored its part, and return all their groups."""
        if local.result is not None:
            return local.result
        assert local.scored is not None and local.closed is not None
        self._wait_together(local, local.scored, local.closed)
        self._open_rollouts.remove(local)
        rollout = local.rollout
        ranks = self._heartbeat.ranks
        groups, metrics = gather_groups(ranks, rollout.prompts, rollout.group_size, local.samples, local.reward_metrics)
        version = rollout.state.global_step
        if self._tasks.agent is None:
            self._warn_of_environment_errors(groups)
        elif version == 0:
            require_calls(groups)
        local.result = Round(
            groups=groups, version=version, sampled=groups, reward_metrics=metrics, seconds=local.seconds
        )
        return local.result

    def opened_prompts(self, rollout: RolloutRequest) -> list[Prompt]:
        """Return this rank's prompts with what their environments add. Nothing is sampled."""
        local = self._local_part(rollout)
        try:
            local.start_opening().result()
        finally:
            self.close()
        for runner in local.runners:
            if runner.has_failed:
                raise UsageError(f"The environment failed: {printable(runner.sample().fault)}")
        return [runner.sequence.prompt for runner in local.runners if isinstance(runner, EpisodeRunner)]

    def close(self) -> None:
        """Cancel the rollouts in flight, give their environments time to close, and end the tools' workers."""
        clean_ups = [local.cancel() for local in self._open_rollouts]
        self._open_rollouts = []
        self._latest_asynchronous = None
        wait(clean_ups, timeout=self._tasks.tool_timeout or _SECONDS_TO_CLOSE)
        while self._threads:
            self._threads.popitem()[1].give_back()
        if self._tool_runner is not None:
            self._tool_runner.close()
            self._tool_runner = None

    def _wait_together(self, local: LocalRollout, *phases: Future, raises: bool = True) -> None:
        """Wait for phases of a rollout, and then for the other ranks. Any rank's signal or error ends the wait."""
        started = time.perf_counter()
        with self._heartbeat.join():
            for phase in phases:
                local.trainer_thread.wait_for(phase, lambda: self._report_progress(local))
                if raises:
                    phase.result()
        if local.rollout.is_asynchronous and local.scored is not None:
            self.metrics["time/learner_wait"] += time.perf_counter() - started

    def wait_for_background(self, phase_of: Callable[[LocalRollout], Future | None]) -> None:
        """Wait for a phase of every asynchronous rollout. An error in one is raised only when its round is due."""
        latest = self._latest_asynchronous  # Each waits for the one before it.
        phase = latest and phase_of(latest)
        if latest and phase:
            self._wait_together(latest, phase, raises=False)

    def _report_progress(self, local: LocalRollout) -> None:
        if local.sampled is None or local.sampled.done():
            self._heartbeat.on_wait()
        else:
            self._heartbeat.on_wait(local.finished_episodes, len(local.runners))

    def _local_part(self, rollout: RolloutRequest) -> LocalRollout:
        self._tool_runner = self._tool_runner or ToolRunner(self._tasks)
        local = LocalRollout(rollout, self._heartbeat, self._networks, self._tasks, self._tool_runner)
        self._open_rollouts.append(local)
        return local

    def _sampling_job(self, local: LocalRollout) -> SamplingJob:
        rollout = local.rollout
        end_of_turn: frozenset[int] = frozenset()
        if isinstance(rollout.prompts[0], TaskPrompt):
            end_of_turn = rollout.prompts[0].turn_format.stop_ids
        return SamplingJob(
            prompts=rollout.prompts,
            sampling=rollout.sampling,
            has_turns=bool(self._tasks),
            has_agents=self._tasks.agent is not None,
            end_of_turn=end_of_turn,
            trainer_thread=local.trainer_thread,
            background_thread=self._thread("sampler") if rollout.is_asynchronous else None,
            is_for_training=rollout.is_for_training,
            logprobs_reach_the_loss=rollout.logprobs_reach_the_loss,
            from_reference=rollout.from_reference,
            recording=rollout.recording,
        )

    def _checked(self, prompts: Sequence[Prompt]) -> Sequence[Prompt]:
        """Refuse prompts that the sampler cannot take. Return them with fresh images, to be encoded anew."""
        self._networks.require_known(max(max(prompt.ids) for prompt in prompts))
        if not any(prompt.images for prompt in prompts):
            return prompts
        require(not self._backends.image_refusal, self._backends.image_refusal)
        return [replace(prompt, images=renewed(prompt.images)) for prompt in prompts]

    def _thread(self, purpose: str) -> PoolThread:
        """Return a thread that stays the same for a whole run, since users' objects may be bound to it."""
        if purpose not in self._threads:
            self._threads[purpose] = PoolThread.take()
        return self._threads[purpose]

    def _note_idle_time(self, earlier: LocalRollout | None) -> None:
        idle_seconds = 0.0
        if earlier is not None and earlier.idle_since is not None:
            idle_seconds = time.perf_counter() - earlier.idle_since
        self.metrics["time/sampler_wait"] += idle_seconds

    def _warn_of_environment_errors(self, groups: list[Group]) -> None:
        for sample in chain.from_iterable(groups):
            if sample.fault and not self._has_warned:
                self._has_warned = True
                rank_zero_warn(
                    "An episode gets no score, and further environment errors are only counted. Its cause: "
                    + printable(sample.fault)
                )
