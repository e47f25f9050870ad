"""This rank's part of a rollout: it opens the environments, runs the episodes, scores them and cleans up.

Each phase is a coroutine on the event loop, and none makes a collective. So a phase can go on while the Trainer trains.
"""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from lit_rlhf.core.concurrency import CallingThread, Thread, call, run_together, start, until_done
from lit_rlhf.core.errors import memory_advice
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.distributed.ranks import Heartbeat
from lit_rlhf.environments.session import ToolRunner
from lit_rlhf.environments.tools import Tasks
from lit_rlhf.generation.backends import Backend, Recording
from lit_rlhf.generation.sequence import LiveSequence
from lit_rlhf.models.networks import Networks
from lit_rlhf.rewards.scorer import Metrics, Scorer
from lit_rlhf.rollout.agent import AgentRollout, AgentRunner
from lit_rlhf.rollout.episode import EpisodeRunner, MultiTurnRunner
from lit_rlhf.rollout.resets import reset_environments
from lit_rlhf.rollout.round import Key, Round, TrainerState
from lit_rlhf.types import Prompt, Sample, Sampling, Score


@dataclass(frozen=True, kw_only=True)
class RolloutRequest:
    """What all ranks are to sample together: a group of episodes for each prompt.

    Attributes:
        key: With `first` plus a prompt's place, and an episode's index in its group, it gives that episode's seed.
        is_asynchronous: Whether training goes on while it is scored, and perhaps while it is sampled.
        logprobs_reach_the_loss: Whether the loss reads the sampler's log-probs, down to their rounding.
        from_reference: Whether the reference samples, in the policy's place.
        recording: The turns of an earlier run, which are handed out again in place of sampling.
        delivery: The weight sync that must have ended before sampling begins.
    """

    prompts: Sequence[Prompt]
    key: Key
    first: int = 0
    group_size: int
    sampling: Sampling
    state: TrainerState
    is_scored: bool = True
    is_for_training: bool = False
    is_asynchronous: bool = False
    logprobs_reach_the_loss: bool = False
    from_reference: bool = False
    recording: Recording | None = None
    delivery: Future | None = None


class LocalRollout:
    """The episodes that one rank runs for a `RolloutRequest`. The prompts are dealt to the data-parallel ranks in turn.

    Call `start_opening`, `start_sampling` and `start_scoring` in this order, or `cancel` at any time.

    Attributes:
        trainer_thread: Whoever waits for a phase does so here, since the phase may hand it work.
        opened, sampled, scored, closed: The future of each phase, once that phase has been started.
        reward_state_before: The rewards' state just before they began to score.
        reward_state_after: Their state when they had finished.
        result: The groups of all ranks, once the collector has gathered them.
    """

    def __init__(
        self, rollout: RolloutRequest, heartbeat: Heartbeat, networks: Networks, tasks: Tasks, tool_runner: ToolRunner
    ) -> None:
        self.rollout = rollout
        self.trainer_thread = CallingThread(heartbeat.user_code)
        self._tokenizer = networks.tokenizer
        self._tasks = tasks
        self._tool_runner = tool_runner
        ranks = heartbeat.ranks
        self._agents: AgentRollout | None = None
        if tasks.agent is not None:
            self._agents = AgentRollout(tasks, networks, rollout.sampling.token_limit, heartbeat.ranks.device)
        self.runners: list[EpisodeRunner | AgentRunner] = []
        for place in range(ranks.rank, len(rollout.prompts), ranks.size):
            self.runners += self._group_of(place)
        self._multi_turn = [runner for runner in self.runners if isinstance(runner, MultiTurnRunner)]

        self.opened: Future | None = None
        self.sampled: Future | None = None
        self.scored: Future | None = None
        self.closed: Future | None = None
        self.samples: list[Sample] = []
        self.reward_metrics: Metrics = {}
        self.reward_state_before: dict[str, Any] | None = None
        self.reward_state_after: dict[str, Any] = {}
        self.result: Round | None = None
        self.seconds = {"sample": 0.0, "reward": 0.0}
        self.finished_episodes = 0
        self.idle_since: float | None = None  # The time at which its background work ended, for `time/sampler_wait`.
        self._started = time.perf_counter()

    def _group_of(self, place: int) -> Sequence[EpisodeRunner | AgentRunner]:
        rollout = self.rollout
        key = (*rollout.key, rollout.first + place)
        seeds = [derive_seed(*key, index) for index in range(rollout.group_size)]
        task_seed = derive_seed(*key, "environment") % 2**31  # Any library takes a seed of this size.
        if self._agents is not None:
            return self._agents.add_group(rollout.prompts[place], seeds, task_seed)
        runners: list[EpisodeRunner] = []
        for seed in seeds:
            sequence = LiveSequence(
                rollout.prompts[place],
                seed=seed,
                group=seeds[0],
                room=rollout.sampling.token_limit,
                is_single_turn=not self._tasks,
            )
            if self._tasks:
                runners.append(MultiTurnRunner(sequence, self._tasks, self._tool_runner, task_seed=task_seed))
            else:
                runners.append(EpisodeRunner(sequence, self._tokenizer))
        return runners

    def start_opening(self) -> Future:
        self.opened = start(self._open())
        return self.opened

    def start_sampling(self, backend: Backend, after: "LocalRollout | None") -> Future:
        self.sampled = start(self._sample(backend, after.sampled if after else None))
        return self.sampled

    def start_scoring(self, scorer: Scorer | None, thread: Thread, after: "LocalRollout | None") -> None:
        """Score the episodes once they are sampled, and close their environments after that."""
        self.scored = start(self._score(scorer, thread, after.scored if after else None))
        self.closed = start(self._close())

    def cancel(self) -> Future:
        """End whatever is running, without waiting for it. Return the future of the clean-up."""
        for phase in (self.opened, self.sampled, self.scored):
            if phase is not None:
                phase.cancel()
        self.closed = self.closed or start(self._close())
        return self.closed

    async def _open(self) -> None:
        await self._tool_runner.start_workers(len(self._multi_turn))
        if self._tasks.has_environment:
            await reset_environments(self._multi_turn)
        for runner in self._multi_turn:
            runner.begin()

    async def _sample(self, backend: Backend, earlier_sampling: Future | None) -> None:
        if earlier_sampling is not None and not earlier_sampling.done():  # A sampler works on one rollout at a time.
            await until_done(earlier_sampling)
            self._started = time.perf_counter()
        await self._wait_for_weights()
        if self._agents is not None:
            await self._agents.run(backend, self._count_episode)
        else:
            await self._take_turns(backend)
        self.samples = [runner.sample() for runner in self.runners]
        self.seconds["sample"] = time.perf_counter() - self._started
        if not backend.blocks_training:
            self.idle_since = time.perf_counter()

    async def _wait_for_weights(self) -> None:
        delivery = self.rollout.delivery
        if delivery is not None:
            waiting_since = time.perf_counter()
            await until_done(delivery)
            delivery.result()
            self._started += time.perf_counter() - waiting_since  # That time is not sampling's.

    async def _take_turns(self, backend: Backend) -> None:
        runners = [runner for runner in self.runners if isinstance(runner, EpisodeRunner) and not runner.has_failed]

        async def run_episode(runner: EpisodeRunner) -> None:
            await runner.run(backend)
            self._count_episode()

        serving = backend.serve([runner.sequence for runner in runners])
        await run_together([serving, *map(run_episode, runners)])

    def _count_episode(self) -> None:
        self.finished_episodes += 1

    async def _score(self, scorer: Scorer | None, thread: Thread, earlier_scoring: Future | None) -> None:
        assert self.sampled is not None
        await until_done(self.sampled)
        await until_done(earlier_scoring)  # A reward works on one rollout at a time.
        self.sampled.result()
        if scorer is not None and self.samples:
            started = time.perf_counter()
            self.reward_state_before = await call(scorer.state_dict, thread=thread)
            with memory_advice("while scoring: lower the reward model's `batch_size`, or set its `dtype`."):
                await self._add_scores(scorer, thread)
            self.seconds["reward"] = time.perf_counter() - started
        if scorer is not None and scorer.has_state:
            self.reward_state_after = await call(scorer.state_dict, thread=thread)
        self.idle_since = self.idle_since or time.perf_counter()

    async def _add_scores(self, scorer: Scorer, thread: Thread) -> None:
        """Give each sample its score. No reward sees an episode whose environment failed."""
        indices = [index for index, runner in enumerate(self.runners) if not runner.has_failed]
        scores, self.reward_metrics = await scorer.score(
            [self.samples[index] for index in indices],
            tokenizer=self._tokenizer,
            seeds=[derive_seed(self.runners[index].seed, "reward") for index in indices],
            trainer_state=self.rollout.state,
            thread=thread,
            groups=[index // self.rollout.group_size for index in indices],
            contexts=[runner.context_for_rewards() for runner in self._multi_turn if not runner.has_failed],
            more_columns=self._agents.columns_for_rewards(scorer) if self._agents else None,
        )
        score_by_index = dict(zip(indices, scores, strict=True))
        no_score = Score(terms=dict.fromkeys(scorer.names))
        for index, sample in enumerate(self.samples):
            self.samples[index] = replace(sample, score=score_by_index.get(index, no_score))
        if self._agents is not None:
            self.samples = self._agents.with_reported_scores(self.samples, scorer)

    async def _close(self) -> None:
        await until_done(self.scored)
        await run_together(runner.session.close() for runner in self._multi_turn)

    def recording(self) -> Recording | None:
        """Return every turn that was sampled, or None unless sampling has finished without an error."""
        if not self.samples and self.runners:
            return None
        turns: Recording = {}
        for runner in self.runners:
            turns |= runner.recording()
        return turns
