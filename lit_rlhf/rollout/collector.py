"""The `Collector` turns prompts into scored rounds. It owns the queue of rounds, the prompt cursor and the weight sync.

Every rank calls it alike, on the Trainer's thread. `next_round` fills the queue up to `rounds_ahead + 1` rounds, and
finishes the first. With `rounds_ahead=0` the queue is thus empty between rounds, and the code is the same.

The common path is short:

1. `_begin_round` syncs the weights, takes prompts and starts their rollout. The queue gains a `QueuedRound`.
   With vLLM, a sync only copies the weights here. The rollout waits for their delivery, and so does the next update.
2. `_finish_round` waits until that rollout is scored, and gathers its groups from all ranks.
3. `advance` takes the round off the queue, once the data module has it. After an error, `roll_back` is called instead.

A first reading can skip the section on stops and checkpoints. It makes sure that the rounds in the queue survive a
resume: a periodic save waits for their scores, and a save after a signal stores their sampled turns without scores.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain, takewhile
from typing import Any

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rlhf.agents.outcome import Reports, no_reports, with_stopped_episodes_scored
from lit_rlhf.core.defaults import Defaults, default_agent_tokens, default_max_new_tokens
from lit_rlhf.core.errors import require, require_count
from lit_rlhf.distributed.ranks import Heartbeat, Interrupted
from lit_rlhf.environments.tools import Tasks
from lit_rlhf.generation.backends import Backends
from lit_rlhf.generation.weight_sync import WeightSync
from lit_rlhf.models.networks import Networks
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.rollout.dispatch import Dispatcher, RecordingDiverged
from lit_rlhf.rollout.local import LocalRollout, RolloutRequest
from lit_rlhf.rollout.queue import QueuedRound, RoundRequest, dump_queue, load_queue, storable
from lit_rlhf.rollout.round import (
    Group,
    Key,
    Round,
    TrainerState,
    best_groups,
    count_with_variance,
    joined,
    require_a_whole_episode,
)
from lit_rlhf.types import Prompt, Sampler, Sampling

_BEFORE_TRAINING = TrainerState()


class Collector:
    """Samples and scores rounds. It knows no Trainer and no module.

    The `networks` must have been loaded before it samples. The options are those of the modules, and these:

    Args:
        tasks: The tools and environments. With them, the prompts must come from a data module that has them too.
        heartbeat: Connects the ranks. By default there is one.
        context: Is entered around every use of the models, for autocast and the like.
        defaults: Those of the run, which give the default `max_new_tokens`.

    Attributes:
        rounds: The rounds that have been handed over for training.
        cursor: The prompts that those rounds took.
    """

    def __init__(
        self,
        networks: Networks,
        scorer: Scorer | None,
        *,
        sampling: Sampling,
        group_size: int,
        refill_tries: int = 0,
        tie_reward: int | str | None = None,
        sampler: Sampler | None = None,
        cache_tokens: int | None = None,
        lockstep: bool = False,
        tasks: Tasks | None = None,
        heartbeat: Heartbeat | None = None,
        context: Callable[[], AbstractContextManager] = nullcontext,
        defaults: Defaults | None = None,
    ) -> None:
        require_count("group_size", group_size)
        if cache_tokens is not None:
            require_count("cache_tokens", cache_tokens)
        require_count("refill_tries", refill_tries, minimum=0)
        require(not refill_tries or group_size > 1, "`refill_tries` needs a `group_size` of at least 2.")
        self.networks = networks
        self.scorer = scorer or Scorer(None, optional=True)
        self.tasks = Tasks() if tasks is None else tasks
        self.heartbeat = heartbeat or Heartbeat()
        self.backends = Backends(
            networks, self.heartbeat, context, sampler=sampler, cache_tokens=cache_tokens, lockstep=lockstep
        )
        self.sampling = sampling
        self.group_size = group_size
        self.refill_tries = refill_tries
        self.tie_reward = self.scorer.name_of(tie_reward, "tie_reward")
        self._defaults = defaults or Defaults()
        self._weight_sync = WeightSync(networks, self.heartbeat, context)
        self._dispatcher = Dispatcher(networks, self.backends, self.tasks, self.scorer, self.heartbeat)

        self.rounds = 0
        self.cursor = 0
        self.agent_reports = no_reports()
        self._queue: list[QueuedRound] = []
        self._new_rounds: list[QueuedRound] = []  # They were begun since the last `advance`.
        self._rolled_back: list[QueuedRound] = []
        self._due_groups: list[Group] = []  # They are those of the round that `next_round` has returned.
        self._is_training = False
        self._is_stopped = False
        self._needs_logprobs = False
        self._sync_metrics: dict[str, float] = {}
        self._has_warned = False

    # Rounds for training.

    def begin_run(self, *, needs_logprobs: bool) -> None:
        """Prepare for a `fit`. `needs_logprobs` says whether its loss will read the sampler's log-probs."""
        self._is_training = True
        self._is_stopped = False
        self._needs_logprobs = needs_logprobs

    def restart(self, *, rounds: int = 0, cursor: int = 0) -> None:
        """Empty the queue, and go on from this place in the run."""
        self._queue = []
        self._new_rounds = []
        self.rounds = rounds
        self.cursor = cursor

    def next_round(self, request: RoundRequest) -> Round:
        """Return the round that is due. Call `advance` when training has taken it over, and else `roll_back`."""
        self._rolled_back = []
        self.score_recorded_rounds(request)
        if self.rounds and len(self._queue) < request.rounds_ahead:
            rank_zero_info(
                f"{len(self._queue)} round(s) had been sampled in advance, and `rounds_ahead` is {request.rounds_ahead}"
                ". The others are sampled by the weights as they are now, and so have less lag."
            )
        while len(self._queue) <= request.rounds_ahead:
            self._begin_round(request)
        queued = self._queue[0]
        due, self.agent_reports = self._with_missing_reports(self._finish_round(queued))
        if queued.delivery is not None:
            self._sync_metrics |= queued.delivery.result()
        self._due_groups = due.sampled
        return due

    @property
    def due_round(self) -> QueuedRound | None:
        """The first round of the queue. Between `next_round` and `advance`, it is the one that was returned."""
        return next(iter(self._queue), None)

    def advance(self) -> list[Group]:
        """Note that training has taken over the round that `next_round` returned. Return a group for each prompt."""
        groups = []
        if self._queue:
            self.cursor = self._queue.pop(0).cursor
            groups = self._due_groups
        self._due_groups = []
        self.rounds += 1
        self._new_rounds = []
        return groups

    def roll_back(self) -> None:
        """Drop the rounds that were begun since the last `advance`.

        Nothing is lost: no optimizer step has been taken since, so a resume samples the same rounds again.
        """
        self._rolled_back = self._new_rounds
        self._new_rounds = []
        self._queue = [queued for queued in self._queue if queued not in self._rolled_back]
        for queued in self._rolled_back:
            queued.was_cut_off = True
            for local in queued.started_waves:
                local.cancel()

    def wait_for_delivery(self) -> None:
        """Wait until the sampler has the newest round's weights, before an update changes them. It is a collective.

        If their delivery has failed, the run thus stops while it still has those weights, and can resume exactly.
        """
        delivery = self._queue[-1].delivery if self._queue else None
        if delivery is not None:
            self._weight_sync.wait_for_delivery()
            delivery.result()

    def begin_lost_rounds(self, request: RoundRequest) -> None:
        """Begin the rounds that a checkpoint lacks. The weights must not have changed since the last `advance`."""
        try:
            while len(self._queue) < request.rounds_ahead:
                self._begin_round(request)
        except BaseException:
            self.roll_back()
            raise
        self._new_rounds = []

    def _begin_round(self, request: RoundRequest) -> None:
        cursor = self.cursor
        if self._queue:
            if self.refill_tries:  # The number of prompts that a round takes is known only when it is finished.
                self._finish_round(self._queue[-1])
            cursor = self._queue[-1].cursor
        queued = QueuedRound(request=request, number=self.rounds + len(self._queue), cursor=cursor)
        queued.delivery = self._sync_weights(request.state)
        self._queue.append(queued)
        self._new_rounds.append(queued)
        self._start_try(queued, request.prompts_per_round)
        if self.refill_tries and not self.backends.samples_from_its_copy:  # Refills need the weights as they are now.
            self._finish_round(queued)

    def _start_try(self, queued: QueuedRound, count: int) -> None:
        request = queued.request
        rollout = RolloutRequest(
            prompts=request.take_prompts(queued.cursor, count),
            key=(request.seed, "round", queued.number, queued.tries),
            group_size=self.group_size,
            sampling=self.sampling,
            state=request.state,
            is_for_training=True,
            is_asynchronous=request.rounds_ahead > 0,
            logprobs_reach_the_loss=self._needs_logprobs,
            recording=queued.recording if queued.is_replayed else None,
            delivery=queued.delivery,
        )
        waves = []
        for wave in self._dispatcher.start(rollout):
            waves.append(wave)
            queued.started_waves.append(wave)
        queued.waves += waves
        queued.cursor += count
        queued.tries += 1

    def _finish_round(self, queued: QueuedRound) -> Round:
        """Return a round's result. If it has failed, raise its error again. An interrupted call can be repeated."""
        if queued.error is not None:
            raise queued.error
        if queued.result is None:
            try:
                queued.result = self._gather_and_refill(queued)
            except Exception as error:
                queued.error = error
                raise
            queued.reward_state = queued.waves[-1].reward_state_after
        return queued.result

    def _gather_and_refill(self, queued: QueuedRound) -> Round:
        """Gather a round, and sample fresh prompts in place of its zero-variance groups, up to `refill_tries` times."""
        size = queued.request.prompts_per_round
        while True:
            sampled = joined([self._dispatcher.gather(local) for local in queued.waves])
            missing = 0
            if self.refill_tries:
                missing = size - count_with_variance(sampled, self.tie_reward)
            if not missing or queued.tries > self.refill_tries:
                break
            self._start_try(queued, missing)

        require_a_whole_episode(sampled.groups)
        if missing and not self._has_warned:
            self._has_warned = True
            rank_zero_warn(
                f"After {self.refill_tries} `refill_tries`, only {size - missing} of {size} groups have scores that "
                "differ; zero-variance groups fill the round. Check the reward, or raise `group_size` or "
                "`refill_tries`."
            )
        if self.refill_tries:
            return best_groups(sampled, size, self.tie_reward)
        return sampled

    def _with_missing_reports(self, round_: Round) -> tuple[Round, Reports]:
        """Return the round with scores for an agent's stopped episodes, and all that the agent has reported by now."""
        if self.tasks.agent is None:
            return round_, self.agent_reports
        sampled, reports = with_stopped_episodes_scored(round_.sampled, self.scorer, self.agent_reports)
        scored = {id(group): new for group, new in zip(round_.sampled, sampled, strict=True)}
        return replace(round_, groups=[scored[id(group)] for group in round_.groups], sampled=sampled), reports

    def _sync_weights(self, state: TrainerState) -> Future | None:
        """Send the weights to a sampler that keeps a copy. Return the part of the sync that sampling must wait for."""
        if not self.backends.samples_from_its_copy:
            return None

        def finish_with_the_old_weights() -> None:
            self._dispatcher.wait_for_background(lambda local: local.sampled)
            if self.refill_tries:
                for queued in self._queue:
                    if queued.waves:
                        self._finish_round(queued)

        self._sync_metrics |= self._weight_sync.send_if_changed(
            self.backends.sampler,
            self.sampling,
            version=state.global_step,
            needs_logprobs=self._needs_logprobs,
            before=finish_with_the_old_weights,
        )
        return self._weight_sync.delivery

    # Samples outside training, as for validation and `generate`.

    def roll_out(
        self,
        prompts: Sequence[Prompt],
        *,
        key: Key,
        first: int = 0,
        group_size: int | None = None,
        sampling: Sampling | None = None,
        scored: bool = True,
        from_reference: bool = False,
        bounds_stopped: bool = True,
        state: TrainerState = _BEFORE_TRAINING,
    ) -> Round:
        """Return a group for each prompt, sampled by the present weights. The queue and the cursor stay as they are.

        Args:
            key: With `first` plus a prompt's place, and an episode's index in its group, it gives that episode's seed.
            from_reference: Sample the reference, if there is one, in place of the policy.
            bounds_stopped: Bound the scores of an agent's stopped episodes. Otherwise the caller must do that.
        """
        rollout = RolloutRequest(
            prompts=prompts,
            key=key,
            first=first,
            group_size=group_size or self.group_size,
            sampling=self.with_token_limit(sampling or self.sampling),
            state=state,
            is_scored=scored,
            from_reference=from_reference and self.networks.reference is not None,
        )
        # No sampler or reward is called twice at once.
        self._dispatcher.wait_for_background(lambda local: local.scored)
        if not rollout.from_reference:
            rollout = replace(rollout, delivery=self._sync_weights(state))
        reward_state = self.scorer.state_dict()
        waves: list[LocalRollout] = []
        try:
            for wave in self._dispatcher.start(rollout):
                waves.append(wave)
            result = joined([self._dispatcher.gather(local) for local in waves])
            if bounds_stopped:
                result, _ = self._with_missing_reports(result)
            return result
        finally:
            for local in waves:
                local.cancel()
            if self._is_training:  # A resume may skip a validation, so that must not change later rounds' scores.
                self.scorer.load_state_dict(reward_state)

    def opened(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Return the prompts with what their environments add, on one process. Nothing is sampled."""
        if not self.tasks.has_environment:
            return list(prompts)
        rollout = RolloutRequest(
            prompts=prompts, key=("opened",), group_size=1, sampling=self.sampling, state=TrainerState()
        )
        return self._dispatcher.opened_prompts(rollout)

    # Stops and checkpoints.

    def finish_rounds(self) -> None:
        """Finish the rounds in flight, so that a checkpoint can hold them. A signal ends the wait as `stop` would."""
        if self._is_stopped:
            return
        try:
            for queued in self._queue:
                if queued.waves:
                    self._finish_round(queued)
        except Interrupted:  # The next heartbeat raises it again.
            self.stop()
        except Exception as error:  # Every rank has it, and raises it when its round is due.
            rank_zero_warn(f"An asynchronous round has failed, and no checkpoint holds it: {error}")

    def stop(self) -> bool:
        """Wait for nothing from now on. A checkpoint then holds the unscored rounds as recordings of their turns.

        It is a collective. It returns True if a round is still being sampled, so that a checkpoint would lack it.
        The caller then saves, calls `finish_sampling`, and saves again.
        """
        self._is_stopped = True
        is_incomplete = False
        for queued in self._queue:
            if queued.is_scored or queued.is_replayed or not queued.waves:
                continue
            queued.was_cut_off = True
            recordings = self.heartbeat.ranks.gather([local.recording() for local in queued.waves])
            parts = list(chain.from_iterable(recordings))
            is_sampled = all(part is not None for part in parts)
            if is_sampled:
                queued.recording = {digest: turn for part in parts for digest, turn in (part or {}).items()}
            may_refill = self.refill_tries and queued.result is None
            if queued.error is None and (may_refill or not is_sampled):
                is_incomplete = True
        return is_incomplete

    def finish_sampling(self) -> None:
        """After `stop`, wait until the rounds in flight have all their turns, whatever signals come."""
        with self.heartbeat.holding_signals():
            try:
                self._dispatcher.wait_for_background(lambda local: local.sampled)
                for queued in self._queue:
                    if self.refill_tries and queued.was_cut_off:  # These scores only decide which prompts are sampled.
                        self._finish_round(queued)
            except Exception as error:
                rank_zero_warn(f"An asynchronous round has failed, and no checkpoint holds it: {error}")
        self.stop()

    def score_recorded_rounds(self, request: RoundRequest) -> None:
        """Play the rounds that were saved unscored again, with their recorded turns, and score them."""
        cursor = self.cursor
        for place, queued in enumerate(self._queue):
            if queued.is_scored and queued.reward_state is None:  # It comes from a checkpoint, as that state does.
                queued.reward_state = self.scorer.state_dict()
            if queued.is_replayed and not queued.waves:
                saved = queued.request
                state = replace(request.state, global_step=saved.state.global_step, epoch=saved.state.epoch)
                queued.request = replace(saved, take_prompts=request.take_prompts, state=state)
                queued.cursor = cursor
                try:
                    self._start_try(queued, saved.prompts_per_round)
                    self._finish_round(queued)
                except RecordingDiverged:
                    rank_zero_info(
                        "A round that was saved unscored is left out: its episodes now go another way than they did."
                    )
                    self.scorer.load_state_dict(self.reward_state())
                    del self._queue[place:]
                    return
            cursor = queued.cursor

    def scored_rounds(self) -> list[QueuedRound]:
        """Return the rounds at the head of the queue that have their scores."""
        return list(takewhile(lambda queued: queued.is_scored, self._queue))

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the run, with the queued rounds. It is a collective."""
        self.finish_rounds()
        return {"rounds": self.rounds, "cursor": self.cursor, **dump_queue(self._queue)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.restart(rounds=state["rounds"], cursor=state["cursor"])
        self._queue = load_queue(state, self.scorer.names)

    def reward_state(self) -> dict[str, Any]:
        """Return this rank's state of the rewards, as it was before any scoring that a checkpoint leaves out."""
        unscored = [queued for queued in (*self._queue, *self._rolled_back) if not queued.is_scored]
        for local in chain.from_iterable(queued.started_waves for queued in unscored):
            if local.reward_state_before is not None:
                return local.reward_state_before
        return self.scorer.state_dict()

    def close(self) -> None:
        """End the work in flight, the workers and the sampler's connections. The next use starts new ones."""
        reward_state = self.reward_state()
        self._dispatcher.close()
        if self._rolled_back or not all(queued.is_scored for queued in self._queue):
            self.scorer.load_state_dict(reward_state)
        self._queue = storable(self._queue)
        self._new_rounds = []
        self._rolled_back = []
        self._is_training = False
        self._needs_logprobs = False
        self._weight_sync.forget()
        self.backends.close()
        self.scorer.close()

    # Settings and metrics.

    @property
    def sampling(self) -> Sampling:
        """How training samples are drawn."""
        return self.with_token_limit(self._sampling)

    @sampling.setter
    def sampling(self, sampling: Sampling) -> None:
        self._sampling = sampling

    def with_token_limit(self, sampling: Sampling) -> Sampling:
        """Fill in an unset `max_new_tokens`: with that of training, or once the models are loaded, with the default."""
        if sampling.max_new_tokens is not None:
            return sampling
        limit = self._defaults.max_new_tokens or self._sampling.max_new_tokens
        if limit is None and self.networks.policy is not None:
            limit = default_max_new_tokens(self.networks.context_length, has_turns=bool(self.tasks))
            if self.tasks.agent is not None:
                limit = default_agent_tokens(self.networks.context_length)
        return replace(sampling, max_new_tokens=limit)

    def prompt_room(self, new_tokens: int) -> int | None:
        """Return the length of the longest prompt. An agent's has no limit, since the policy need not read it whole."""
        if self.tasks.agent is not None:
            return None
        return self.networks.prompt_room(new_tokens)

    def take_metrics(self) -> dict[str, float]:
        """Return the metrics of the weight syncs and the waits since the last call, which belong to no one round."""
        metrics = self._sync_metrics | self._dispatcher.metrics
        self._sync_metrics.clear()
        self._dispatcher.metrics.clear()
        return metrics
