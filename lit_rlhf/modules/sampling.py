"""`SamplingModule`, a policy with a collector and rewards. It validates, tests, predicts and generates."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Unpack, cast
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lit_rlhf._patches.torch import uncompiled
from lit_rlhf.agents.outcome import with_held_out_scores
from lit_rlhf.chat.conversation import Conversation, as_example, reply_of
from lit_rlhf.checkpoints.format import lit_rlhf_part
from lit_rlhf.core.concurrency import is_holding_up_the_loop
from lit_rlhf.core.errors import as_settings, require, require_count
from lit_rlhf.core.options import options_of, read_only, with_options
from lit_rlhf.data.prompts import PromptBatch, PromptDataModule
from lit_rlhf.data.selection import PromptSelection
from lit_rlhf.data.steps import Workload, trainer_state
from lit_rlhf.distributed.hardware import Hardware
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.strategy import finish_prefetch, zero_stage
from lit_rlhf.environments.tools import Tasks
from lit_rlhf.experience import Experience
from lit_rlhf.memory.footprint import long_prefill
from lit_rlhf.memory.job import Job
from lit_rlhf.memory.shapes import ModelShape
from lit_rlhf.metrics import Values, by_source, pass_metrics, sample_metrics
from lit_rlhf.models.layers import working_dtypes
from lit_rlhf.models.parts import routers
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.modules.options import SamplingModuleOptions
from lit_rlhf.rewards.passing import PassCriteria
from lit_rlhf.rewards.scorer import RewardSpec, Scorer
from lit_rlhf.rollout.collector import Collector
from lit_rlhf.rollout.round import Group, Key, Round, require_a_whole_episode
from lit_rlhf.types import Message, Prompt, Sample, Sampling, changed_sampling

# A module generates for one caller at a time, though the environments of many episodes may use it as their opponent.
# The locks are kept here, because a module that held one could not be pickled.
_GENERATE_LOCKS: "WeakKeyDictionary[SamplingModule, threading.RLock]" = WeakKeyDictionary()


class LossSettings(NamedTuple):
    """The options of an algorithm's loss that callbacks and the data module act on."""

    kl_coef: float = 0.0
    importance_cap: float | None = None
    reference_refresh: int | None = None
    punishes_truncation: bool = False  # whether a truncated completion is penalised or left out


class SampleObserver(Callback):
    """The base of callbacks that want to see what the model writes."""

    def on_sampling_progress(self, trainer: Trainer, module: "SamplingModule", finished: int, total: int) -> None:
        """Is called about twice per second while this rank samples its `total` completions."""

    def on_samples(self, trainer: Trainer, module: "SamplingModule", stage: str, groups: list[list[Sample]]) -> None:
        """Is called on every rank, with all ranks' scored samples. `stage` is "train", "val", "test" or "predict"."""


@with_options
class SamplingModule(PolicyModule):
    """A policy with a reward.

    Rewards options:
        reward: A function, its import path, a `Reward`, or a list of those, whose weighted scores are summed.
            An environment that scores is one more, and may be the only one.
    """

    completions_together = 1  # how many consecutive completions the loss needs in one micro-batch
    needs_reward = True  # whether the loss can learn only from a completion that has a score

    sampling = read_only("collector.sampling")
    group_size = read_only("collector.group_size")
    refill_tries = read_only("collector.refill_tries")
    tie_reward = read_only("collector.tie_reward")
    scorer = read_only("collector.scorer")
    sampler = read_only("collector.backends.sampler")
    lockstep = read_only("collector.backends.lockstep")
    tasks = read_only("collector.tasks")
    agent = read_only("tasks.agent")
    max_turns = read_only("tasks.max_turns")
    tool_timeout = read_only("tasks.tool_timeout")
    tool_workers = read_only("tasks.tool_workers")
    max_reply_chars = read_only("tasks.max_reply_chars")

    def __init__(
        self, policy: str | nn.Module, reward: RewardSpec | None = None, **given: Unpack[SamplingModuleOptions]
    ) -> None:
        options = SamplingModuleOptions(**given)
        super().__init__(policy, **options_of(PolicyModule, options))
        require_count("val_group_size", options["val_group_size"])
        require_count("best_of", options["best_of"])
        self.val_group_size = options["val_group_size"]
        self.best_of = options["best_of"]
        self.pass_score = options["pass_score"]
        self.pass_reward = options["pass_reward"]
        self.routing_replay = options["routing_replay"]
        require(
            self.routing_replay in (None, True, False),
            f"`routing_replay` is {self.routing_replay!r}; set it to true or false, or leave it out.",
        )

        sampling = as_settings("sampling", options["sampling"] or Sampling(), Sampling)
        require(
            sampling.temperature > 0,
            "`sampling.temperature` must be above 0: greedy samples give no gradient. `val_sampling` may be greedy.",
        )
        self._val_sampling = changed_sampling("val_sampling", sampling, options["val_sampling"])

        self.heartbeat.on_progress = self._show_progress
        self.collector = self._build_collector(reward, sampling, options)
        self.collector.backends.require_supported(sampling)
        self.collector.backends.require_supported(self._val_sampling)
        compares_scores = self.best_of > 1 or self.refill_tries
        require(self.scorer.names or not compares_scores, "`best_of` and `refill_tries` need a `reward`.")
        self.passing = PassCriteria(self.scorer, self.pass_reward)
        self.is_solved = self.passing.test(self.pass_score)
        self._held_out_batches: list[list[Group]] = []

    def _build_collector(
        self, reward: RewardSpec | None, sampling: Sampling, options: SamplingModuleOptions
    ) -> Collector:
        tasks = Tasks(**options_of(Tasks, options))
        scorer = Scorer(
            reward,
            environment_scores=tasks.scores,
            agent_may_score=tasks.agent is not None and self.needs_reward,
            optional=bool(tasks) or not self.needs_reward,
        )
        require(
            tasks.agent is None or not scorer.is_taken("token_offsets"),
            "A reward takes `token_offsets`, but an agent's completion is not the text of one reply.",
        )
        return Collector(
            self.networks,
            scorer,
            sampling=sampling,
            group_size=options["group_size"],
            refill_tries=options["refill_tries"],
            tie_reward=options["tie_reward"],
            sampler=options["sampler"],
            cache_tokens=options["cache_tokens"],
            lockstep=options["lockstep"],
            tasks=tasks,
            heartbeat=self.heartbeat,
            context=self._between_steps,
            defaults=self._defaults,
        )

    @property
    def val_sampling(self) -> Sampling:
        """How held-out prompts are sampled. An unset `max_new_tokens` is filled in once the models are loaded."""
        return self.collector.with_token_limit(self._val_sampling)

    # Set-up and teardown

    def build_networks(self) -> None:
        super().build_networks()
        self.policy.temperature = self.sampling.temperature
        require(
            self._has_routers or not self.routing_replay,
            f"`routing_replay` needs a mixture of experts, and {type(self.policy.model).__name__} has no router.",
        )
        if self.networks.processor:
            self.networks.processor.refusal = self.collector.backends.image_refusal

    def check_strategy(self) -> None:
        require(not self.lockstep or zero_stage(self.trainer) == 3, "`lockstep` is for DeepSpeed ZeRO-3 only.")
        super().check_strategy()

    def attach(self) -> None:
        require(
            self.scorer.names or not self.needs_reward or self.trainer.state.fn == "predict",
            "Give a `reward`, or an `environment_factory` whose environment scores.",
        )
        super().attach()
        self.scorer.setup(self.trainer.strategy.root_device)
        self.scorer.fix_date(self.date)

    def prompt_room(self, sampling: Sampling | None = None) -> int | None:
        """Return the length of the longest prompt that every network can still complete.

        Without `sampling`, that leaves room for both training and held-out completions.
        """
        self.build()
        if sampling:
            new_tokens = self.collector.with_token_limit(sampling).token_limit
        else:
            new_tokens = max(self.sampling.token_limit, self.val_sampling.token_limit)
        return self.collector.prompt_room(new_tokens)

    def describe_job(self, hardware: Hardware, workload: Workload) -> Job:
        return replace(
            super().describe_job(hardware, workload),
            reward_models=tuple(ModelShape.of(model) for model in self.scorer.model_outlines()),
            samples_locally=not self.collector.backends.keeps_a_copy,
            cache_tokens=getattr(self.sampler, "cache_tokens", None),
            lockstep=self.lockstep,
        )

    def plan_memory(self, workload: Workload) -> None:
        super().plan_memory(workload)
        builtin = self.collector.backends.builtin
        if self.memory_plan and builtin:
            builtin.host_cache_tokens = self.memory_plan.host_cache_limit
            builtin.prefill_bytes = long_prefill(self.memory_plan.job)

    @property
    def expects_images(self) -> bool:
        """Whether the run has tools or environments, whose replies may hold images."""
        return bool(self.tasks)

    @property
    def expects_branches(self) -> bool:
        return self.tasks.agent is not None

    def _run_start_up_checks(self, ranks: Ranks) -> None:
        super()._run_start_up_checks(ranks)
        self.collector.backends.verify_fast_paths(ranks)
        self.policy.routers = None
        if self._has_routers and self._wants_routing_replay():
            reason = self.collector.backends.verify_routing_replay(ranks)
            require(not (reason and self.routing_replay), f"`routing_replay` cannot be used with this model: {reason}.")
            if reason:
                rank_zero_warn(f"The policy trains without routing replay, because {reason}.")

    @property
    def _has_routers(self) -> bool:
        return bool(routers(uncompiled(self.policy.model)))

    def _wants_routing_replay(self) -> bool:
        if self.routing_replay is not None:
            return self.routing_replay
        if not self._defaults.routing_replay:
            return False
        return self._computes_in_16_bits or not self.collector.backends.builtin

    @property
    def _computes_in_16_bits(self) -> bool:
        with self.autocast():
            return any(dtype in (torch.bfloat16, torch.float16) for dtype in working_dtypes(self.policy.model))

    def check_recorded_experts(self, experience: Experience) -> None:
        """Tell the user if a `sampler` reports no experts, though the learner needs them."""
        if self.policy.routers is None or experience.experts is not None or self.collector.backends.builtin:
            return
        problem = (
            f"`sampler` ({type(self.sampler).__name__}) does not report the experts that it chose, so they cannot be "
            "replayed. Start a vLLM server with --enable-return-routed-experts, or fill in `Episode.experts` in a "
            "sampler of your own. To train without replay, set `routing_replay` to false."
        )
        require(not self.routing_replay, problem)
        if self._computes_in_16_bits:
            rank_zero_warn(problem)

    def detach(self) -> None:
        self.collector.close()
        super().detach()

    # What an algorithm that trains on its samples adds

    def make_experience(self, collected: Round, *, number: int, steps: int) -> Experience:
        """Return all that the loss needs for round `number` of the run, which is trained in so many `steps`."""
        raise NotImplementedError

    @property
    def divides_episodes(self) -> bool:
        """Whether the branches of an agent's episode may go to different micro-batches."""
        return False

    def loss_settings(self) -> LossSettings:
        return LossSettings()

    def solving_criteria(self) -> dict[str, Any]:
        """Describe all that decides whether a completion has solved its prompt."""
        return self.scorer.describe() | {"pass_score": float(self.pass_score), "pass_reward": self.pass_reward}

    @property
    def default_prompt_selection(self) -> PromptSelection:
        """The selection that a data module uses unless it sets `prompt_selection`."""
        return "uniform"

    # Rollouts

    def roll_out(self, prompts: Sequence[Prompt], *, key: Key, held_out: bool = False, **options: Any) -> Round:
        """Call `Collector.roll_out` under this run's seed. `held_out` selects `val_sampling` and `val_group_size`."""
        self.verify_fast_paths()
        if held_out:
            options.setdefault("sampling", self.val_sampling)
            options.setdefault("group_size", self.val_group_size)
        state = trainer_state(self.attached_trainer)
        return self.collector.roll_out(prompts, key=(self.seed, *key), state=state, **options)

    def _between_steps(self) -> AbstractContextManager:
        """Return the context in which the collector uses the models, outside the Trainer's steps."""
        finish_prefetch(self.attached_trainer)
        return self.autocast()

    def _show_progress(self, finished: int, total: int) -> None:
        if not self._is_running:
            return
        for observer in observers(self.trainer):
            observer.on_sampling_progress(self.trainer, self, finished, total)

    # Validation and test

    def validation_step(self, batch: PromptBatch, batch_idx: int) -> None:
        trainer = self.trainer
        counts = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._evaluate(batch, "val", is_last=batch_idx + 1 == sum(counts))

    def test_step(self, batch: PromptBatch, batch_idx: int) -> None:
        self._evaluate(batch, "test", is_last=batch_idx + 1 == sum(self.trainer.num_test_batches))

    def _evaluate(self, batch: PromptBatch, stage: str, *, is_last: bool) -> None:
        """Sample and score held-out prompts, and log their metrics, both overall and for each source."""
        rollout = self.roll_out(batch.prompts, key=(stage,), first=batch.start, held_out=True, bounds_stopped=False)
        if self.trainer.state.fn != "fit":  # A `fit` goes on until one of its training rounds fails.
            require_a_whole_episode(rollout.groups)
        for name, logged in rollout.reward_metrics.items():
            self.track(f"{stage}/{name}", logged)
        if self.agent is None:
            self._report_held_out(stage, rollout.groups)
            return
        # The score of an agent's stopped episode depends on the answers in all batches, however many there are.
        if batch.start == 0:
            self._held_out_batches = []
        self._held_out_batches.append(rollout.groups)
        if is_last:
            batches = with_held_out_scores(self._held_out_batches, self.scorer, self.collector.agent_reports)
            self._held_out_batches = []
            for groups in batches:
                self._report_held_out(stage, groups)

    def _report_held_out(self, stage: str, groups: list[Group]) -> None:
        self._track_held_out(stage, groups)
        for source, own_groups in by_source(groups).items():
            self._track_held_out(f"{stage}/{source}", own_groups)
        if not self.trainer.sanity_checking:
            for observer in observers(self.trainer):
                observer.on_samples(self.trainer, self, stage, groups)

    def _track_held_out(self, prefix: str, groups: Sequence[Group]) -> None:
        metrics = self.held_out_metrics(groups) | self.measured_metrics(groups)
        for name, values in metrics.items():
            self.track(f"{prefix}/{name}", values)

    def held_out_metrics(self, groups: Sequence[Group]) -> dict[str, Values]:
        """Return the metrics that follow from the samples alone, such as the mean reward and pass@k."""
        has_rewards = bool(self.scorer.names)
        pass_tests = self.passing.tests(self.pass_score) if has_rewards else {}
        return sample_metrics(groups, self.tie_reward, has_rewards=has_rewards) | pass_metrics(groups, pass_tests)

    def measured_metrics(self, groups: Sequence[Group]) -> dict[str, Values]:
        """Return the held-out metrics that need a forward pass. Every rank calls this with the same groups."""
        return {}

    # Prediction and `generate`

    def predict_step(self, batch: PromptBatch, batch_idx: int) -> list[dict[str, Any]]:
        best = self._best_samples(batch.prompts, self.best_of, key=("generate", 0), first=batch.start, scored=True)
        for observer in observers(self.trainer):
            observer.on_samples(self.trainer, self, "predict", [[sample] for sample in best])
        return [as_example(sample) for sample in best]

    def generate(
        self,
        prompts: Sequence[object],
        best_of: int = 1,
        *,
        sampling: Sampling | None = None,
        seed: int = 0,
        transcripts: bool = False,
    ) -> list[Any]:
        """Return one completion for each prompt, or an episode's last turn. Prompts are formatted as in training.

        Args:
            prompts: Strings, lists of messages, or rows whose other columns reach the reward.
            best_of: Sample this many, and keep the one with the highest reward.
            sampling: Replaces `val_sampling`.
            seed: Another seed gives other samples.
            transcripts: Return each as a list of messages: the prompt's, and then every turn and reply. With an
                agent, they are the messages of all its branches, and each has the number of its `branch`.
        """
        require(
            not self.tasks.is_calling,
            "`generate` was called inside this module's own tool or environment, or inside its agent, where it would "
            "start that again. For an opponent or a simulated user, load another model.",
        )
        require_count("best_of", best_of)
        require(best_of == 1 or self.scorer.names, "`best_of` needs a `reward`.")
        with self._generating():
            if sampling:
                sampling = changed_sampling("sampling", self.val_sampling, sampling)
            room = self.prompt_room(sampling)
            data = PromptDataModule(**self.prompt_format)
            rendered = data.render(
                prompts, self.tokenizer, room=room, tasks=self.tasks, processor=self.networks.processor
            )
            if not rendered:
                return []
            best = self._generate_on_this_rank(rendered, best_of, sampling, seed)
        if transcripts:
            return [_transcript(sample) for sample in best]
        return [sample.text for sample in best]

    @contextmanager
    def _generating(self) -> Iterator[None]:
        """Wait until no other thread is in `generate`. Async code must not wait, since that thread needs the loop."""
        lock = _GENERATE_LOCKS.setdefault(self, threading.RLock())
        require(
            lock.acquire(blocking=not is_holding_up_the_loop()),
            "`generate` was called from async code while another thread was using this module. Call it as "
            "`await asyncio.to_thread(module.generate, prompts)`.",
        )
        try:
            yield
        finally:
            lock.release()

    def _generate_on_this_rank(
        self, prompts: list[Prompt], best_of: int, sampling: Sampling | None, seed: int
    ) -> list[Sample]:
        """Sample without waiting for the other ranks, since users call `generate` on one of them."""
        is_running = self._is_running
        scored = best_of > 1
        with self.heartbeat.no_sync():
            if not is_running:
                self.to(self.device)  # The networks may have loaded after the module was moved.
            if scored:
                self.scorer.setup(self.device)
            try:
                return self._best_samples(prompts, best_of, key=("generate", seed), sampling=sampling, scored=scored)
            finally:
                if not is_running:
                    self.collector.close()

    def _best_samples(
        self,
        prompts: list[Prompt],
        count: int,
        *,
        key: Key,
        scored: bool,
        first: int = 0,
        sampling: Sampling | None = None,
    ) -> list[Sample]:
        """Sample `count` completions of each prompt, and return the best one of each."""
        sampling = sampling or self.val_sampling
        if count > 1 and sampling.temperature == 0:  # Greedy candidates would all be the same.
            sampling = replace(sampling, temperature=self.sampling.temperature)
        groups = self.roll_out(prompts, key=key, first=first, group_size=count, sampling=sampling, scored=scored).groups
        require_a_whole_episode(groups)
        return [max(group, key=_merit) for group in groups]

    # Checkpoints

    def sources(self) -> list[object]:
        return [*super().sources(), *self.scorer.sources()]

    @property
    def tool_schemas(self) -> list[dict]:
        schemas = {}
        for task in self.tasks.by_name.values():
            for name, tool in task.tools.items():
                schemas[name] = tool.schema
        return list(schemas.values())

    def run_state(self) -> dict[str, Any]:
        """Return the plain values that a resumed run needs. A subclass adds its own."""
        state = super().run_state()
        if self.agent is not None:
            state["agent_reports"] = self.collector.agent_reports
        return state

    def load_run_state(self, state: Mapping[str, Any]) -> None:
        """Restore what `run_state` returned."""
        super().load_run_state(state)
        self.collector.agent_reports |= state.get("agent_reports", {})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        states = self.heartbeat.ranks.gather(self.collector.reward_state())  # Each rank scores its own samples.
        lit_rlhf_part(checkpoint)["rewards"] = {"code": self.scorer.describe(), "states": states}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        states = lit_rlhf_part(checkpoint)["rewards"].get("states")
        if states:
            self.scorer.load_state_dict(states[self.heartbeat.ranks.rank % len(states)])


def sampling_module(module: LightningModule) -> SamplingModule:
    """Return the module that Lightning gives to a callback's hook, with the type that it has in an on-policy run."""
    return cast(SamplingModule, module)


def observers(trainer: Trainer) -> list[SampleObserver]:
    return [callback for callback in trainer.callbacks if isinstance(callback, SampleObserver)]  # type: ignore[attr-defined]


def _merit(sample: Sample) -> tuple[bool, float]:
    """Return a key that ranks samples by score. Unscored ones rank lower, and those with an environment error last."""
    return not sample.fault, sample.score.rank_key


def _transcript(sample: Sample) -> list[Message]:
    """Return the messages of a sample's prompt, followed by all its turns and replies.

    For an agent, return the messages of one branch after another, each with its branch's number.
    """
    if sample.branches is not None:
        messages = []
        for number, branch in enumerate(sample.branches):
            messages += [message | {"branch": number} for message in branch["messages"]]
        return messages
    prompt_messages = Conversation.of(sample.prompt.content)
    if sample.turns:
        return [*prompt_messages, *sample.turns.messages]
    return [*prompt_messages, *reply_of(sample.text)]
