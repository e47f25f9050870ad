"""A module with a collector: validation, prediction and `generate`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import nn

from lit_rlhf.callbacks.observer import observers
from lit_rlhf.callbacks.protocols import on_policy
from lit_rlhf.callbacks.sample_logger import as_example
from lit_rlhf.chat.conversation import Conversation, reply_of
from lit_rlhf.checkpoints.format import own_part
from lit_rlhf.core.errors import as_settings, require, require_count
from lit_rlhf.core.options import OptionOf, options_of, passed_on, with_options
from lit_rlhf.data.experience import ExperienceDataModule, PromptBatch
from lit_rlhf.data.prompts import PromptDataModule
from lit_rlhf.data.steps import Workload, trainer_state
from lit_rlhf.distributed.hardware import Hardware
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.strategy import finish_prefetch, zero_stage
from lit_rlhf.environments.tools import EnvironmentSpec, Tasks, ToolsSpec
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.generation.vllm.requests import require_supported
from lit_rlhf.generation.vllm.sampler import VLLMSampler
from lit_rlhf.memory.job import Job
from lit_rlhf.memory.shapes import ModelShape
from lit_rlhf.metrics import Values, by_source, pass_metrics, sample_metrics
from lit_rlhf.models.loading import TokenizerSource
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.processor import Vision
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.modules.optimization import Decay
from lit_rlhf.rewards.passing import Passing
from lit_rlhf.rewards.scorer import RewardSpec, Scorer
from lit_rlhf.rollout.collector import Collector
from lit_rlhf.rollout.round import Group, Key, Round, require_played
from lit_rlhf.types import Prompt, Sample, Sampler, Sampling, SamplingChanges, changed_sampling


@with_options
class SamplingModule(PolicyModule):
    """A policy with a reward.

    Args:
        reward: A function, its import path, a `Reward`, or a list of those, whose weighted scores are summed.
            An environment that scores is one more, and may be the only one.
        group_size: Completions sampled for each prompt.
        sampling: How training samples are drawn.
        val_sampling: How validation, test, prediction and `generate` draw; it may be greedy. In a config or a dict,
            what is left out follows `sampling`.
        val_group_size: Completions for each held-out prompt, and the largest k of pass@k.
        pass_score: The lowest score that counts as a pass.
        pass_reward: The reward that decides a pass: its name, or its place from 0 among those with a weight. By
            default, the only one that does not judge form, such as format or length.
        best_of: `predict` keeps the best of this many completions, by reward.
        sampler: Replaces the built-in sampler, as a `VLLMSampler` does.
        cache_tokens: Most tokens whose keys and values the built-in sampler holds at once. By default, what fits
            in a GPU's free memory. On a CPU it is 65,536, or less if the host's total memory calls for that.
        lockstep: Under ZeRO-3, sample from the shards. It is slower, and for a model too large for one device.
        refill_tries: Replace groups whose scores tie with fresh prompts, up to this many times per round.
        tie_reward: The reward on which ties are judged, by name or place. By default, the total.
        tools: Functions that the policy may call, or their import paths; or such a list for each task, by name.
        environment_factory: Makes each episode's `Environment`, or its instance of a class in TRL's style; or one
            factory for each task, by name. A row names its task in an `environment` column.
        max_turns: Most turns of the policy in an episode. Calls in the last one do not run. `max_new_tokens` bounds
            the whole episode in any case.
        tool_timeout: Seconds allowed for a call of a tool, or of an environment's method.
        max_reply_chars: A longer reply of a tool or an environment is cut, and says so. So is one that would leave
            less than a quarter of the episode's remaining tokens for the answer.
    """

    completions_together = 1  # how many consecutive completions the loss needs in one micro-batch
    needs_reward = True  # whether only a completion with a score can teach
    sampling, group_size, refill_tries = OptionOf("collector"), OptionOf("collector"), OptionOf("collector")
    scorer, sampler, lockstep = OptionOf("collector"), OptionOf("collector"), OptionOf("collector")
    tie_reward, tasks = OptionOf("collector"), OptionOf("collector")
    max_turns, tool_timeout, max_reply_chars = OptionOf("tasks"), OptionOf("tasks"), OptionOf("tasks")

    def __init__(
        self,
        policy: str | nn.Module,
        reward: RewardSpec | None = None,
        *,
        group_size: int = 8,
        sampling: Sampling | None = None,
        val_sampling: SamplingChanges | Sampling | None = None,
        val_group_size: int = 1,
        pass_score: float = 1.0,
        pass_reward: int | str | None = None,
        best_of: int = 1,
        sampler: Sampler | None = None,
        cache_tokens: int | None = None,
        lockstep: bool = False,
        refill_tries: int = 0,
        tie_reward: int | str | None = None,
        tools: ToolsSpec | None = None,
        environment_factory: EnvironmentSpec | None = None,
        max_turns: int | None = None,
        tool_timeout: float | None = 60.0,
        max_reply_chars: int = 10_000,
        tokenizer: TokenizerSource | None = None,
        model_kwargs: dict[str, Any] | None = None,
        lora: LoRA | None = None,
        quantization: Quantization | None = None,
        vision: Vision | None = None,
        micro_batch_tokens: int | None = None,
        gradient_checkpointing: bool = False,
        fast_path: bool = True,
        head_bytes: int = 2**30,
        seed: int | None = None,
        lr: float | None = None,
        weight_decay: float = 0.0,
        optimizer: OptimizerCallable | None = None,
        lr_multipliers: dict[str, float] | None = None,
        warmup_steps: int = 0,
        lr_decay: Decay = "constant",
        lr_scheduler: LRSchedulerCallable | None = None,
    ) -> None:
        super().__init__(**passed_on(PolicyModule, locals()))
        require_count("val_group_size", val_group_size)
        require_count("best_of", best_of)
        sampling = as_settings("sampling", sampling or Sampling(), Sampling)
        require(
            sampling.temperature > 0,
            "`sampling.temperature` must be above 0: greedy samples give no gradient. `val_sampling` may be greedy.",
        )
        self._val_sampling = changed_sampling("val_sampling", sampling, val_sampling)
        for each in (sampling, self._val_sampling) if isinstance(sampler, VLLMSampler) else ():
            require_supported(each)
        self.val_group_size, self.pass_score, self.best_of = val_group_size, pass_score, best_of
        self.heartbeat.on_progress = self._show_progress
        tasks = Tasks(**options_of(Tasks, locals()))
        self.collector = Collector(
            self.networks,
            Scorer(reward, environment_scores=tasks.scores, optional=bool(tasks) or not self.needs_reward),
            sampling=sampling,
            group_size=group_size,
            refill_tries=refill_tries,
            tie_reward=tie_reward,
            sampler=sampler,
            cache_tokens=cache_tokens,
            lockstep=lockstep,
            tasks=tasks,
            heartbeat=self.heartbeat,
            context=self._between_steps,
            defaults=self._defaults,
        )
        require(
            self.scorer.names or (best_of == 1 and not refill_tries), "`best_of` and `refill_tries` need a `reward`."
        )
        self.pass_reward, self.passing = pass_reward, Passing(self.scorer, pass_reward)

    @property
    def val_sampling(self) -> Sampling:
        return self.collector.with_token_limit(self._val_sampling)

    @val_sampling.setter
    def val_sampling(self, sampling: Sampling) -> None:
        self._val_sampling = sampling

    def build_networks(self) -> None:
        super().build_networks()
        self.policy.temperature = self.sampling.temperature
        if self.networks.processor:
            self.networks.processor.refusal = self.collector.image_refusal

    @property
    def expects_images(self) -> bool:
        return bool(self.tasks)

    @property
    def tool_schemas(self) -> list[dict]:
        tasks = self.tasks.by_name.values()
        return list({name: tool.schema for task in tasks for name, tool in task.tools.items()}.values())

    def sources(self) -> list[object]:
        return [*super().sources(), *self.scorer.sources()]

    def prompt_room(self, sampling: Sampling | None = None) -> int | None:
        """The longest prompt that every network can still complete."""
        self.build()
        both = [sampling] if sampling else [self.sampling, self.val_sampling]
        return self.networks.prompt_room(max(self.collector.with_token_limit(each).token_limit for each in both))

    def describe_job(self, hardware: Hardware, workload: Workload) -> Job:
        return replace(
            super().describe_job(hardware, workload),
            reward_models=tuple(ModelShape.of(model) for model in self.scorer.model_outlines()),
            samples_locally=not hasattr(self.sampler, "update_weights"),
            cache_tokens=getattr(self.sampler, "cache_tokens", None),
            lockstep=self.lockstep,
        )

    def plan_memory(self, workload: Workload) -> None:
        super().plan_memory(workload)
        if self.memory_plan and isinstance(self.sampler, LocalSampler):
            self.sampler.host_cache_tokens = self.memory_plan.host_cache_limit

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

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        states = self.heartbeat.ranks.gather(self.scorer.state_dict())  # each rank scores its own samples
        own_part(checkpoint)["rewards"] = {"code": self.scorer.describe(), "states": states}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if states := own_part(checkpoint)["rewards"].get("states"):
            self.scorer.load_state_dict(states[self.heartbeat.ranks.rank % len(states)])

    def detach(self) -> None:
        self.collector.close()
        super().detach()

    def _run_start_up_checks(self, ranks: Ranks) -> None:
        super()._run_start_up_checks(ranks)
        self.collector.verify_fast_paths(ranks)

    def _between_steps(self) -> AbstractContextManager:
        finish_prefetch(self.attached_trainer)
        return self.autocast()

    def _show_progress(self, finished: int, total: int) -> None:
        for observer in observers(self.trainer) if self._is_running else ():
            observer.on_sampling_progress(self.trainer, on_policy(self), finished, total)

    def roll_out(self, prompts: Sequence[Prompt], *, key: Key, held_out: bool = False, **options: Any) -> Round:
        """`Collector.roll_out` under this run's seed. `held_out` means `val_sampling` and `val_group_size`."""
        self.verify_fast_paths()
        defaults: dict[str, Any] = (
            {"sampling": self.val_sampling, "group_size": self.val_group_size} if held_out else {}
        )
        state = trainer_state(self.attached_trainer)
        return self.collector.roll_out(prompts, key=(self.seed, *key), state=state, **defaults | options)

    def validation_step(self, batch: PromptBatch, batch_idx: int) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: PromptBatch, batch_idx: int) -> None:
        self._evaluate(batch, "test")

    def _evaluate(self, batch: PromptBatch, stage: str) -> None:
        with self._keeping_the_rewards_state():
            rollout = self.roll_out(batch.prompts, key=(stage,), first=batch.start, held_out=True)
        if self.trainer.state.fn != "fit":  # a run goes on until a round of its own fails
            require_played(rollout)
        for name, logged in rollout.reward_metrics.items():
            self.track(f"{stage}/{name}", logged)
        for prefix, groups in {stage: rollout, **{f"{stage}/{k}": v for k, v in by_source(rollout).items()}}.items():
            for name, values in (self.held_out_metrics(groups) | self.measured_metrics(groups)).items():
                self.track(f"{prefix}/{name}", values)
        if not self.trainer.sanity_checking:
            for observer in observers(self.trainer):
                observer.on_samples(self.trainer, on_policy(self), stage, rollout)

    @contextmanager
    def _keeping_the_rewards_state(self) -> Iterator[None]:
        """Keep held-out samples from changing the scores of later rounds, since a resume may skip a validation."""
        data = getattr(self.trainer, "datamodule", None)
        if self.trainer.state.fn != "fit" or not isinstance(data, ExperienceDataModule) or not self.scorer.state_dict():
            yield
            return
        data.finish_rounds_ahead()  # what they add to the state stays
        state = self.scorer.state_dict()
        try:
            yield
        finally:
            self.scorer.load_state_dict(state)

    def held_out_metrics(self, groups: Sequence[Group]) -> dict[str, Values]:
        tests = self.passing.tests(self.pass_score) if self.scorer.names else {}
        return sample_metrics(groups, self.tie_reward, has_rewards=bool(self.scorer.names)) | pass_metrics(
            groups, tests
        )

    def measured_metrics(self, groups: Sequence[Group]) -> dict[str, Values]:
        """Held-out metrics that take a pass of this module's networks. Every rank calls it with the same groups."""
        return {}

    def predict_step(self, batch: PromptBatch, batch_idx: int) -> list[dict[str, Any]]:
        best = self._best(batch.prompts, self.best_of, key=("generate", 0), first=batch.start, scored=True)
        for observer in observers(self.trainer):
            observer.on_samples(self.trainer, on_policy(self), "predict", [[sample] for sample in best])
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
        """One completion for each prompt, formatted as the training prompts were. Of an episode, its last turn.

        Args:
            prompts: Strings, lists of messages, or rows whose other columns reach the reward.
            best_of: Sample this many, and keep the one with the highest reward.
            sampling: Replaces `val_sampling`.
            seed: Another one gives other samples.
            transcripts: Return each as a list of messages: the prompt's, and then every turn and reply.
        """
        require(
            not self.tasks.is_calling,
            "`generate` was called inside this module's own tool or environment, where it would start that environment "
            "again. For an opponent or a simulated user, load another model.",
        )
        require_count("best_of", best_of)
        require(best_of == 1 or self.scorer.names, "`best_of` needs a `reward`.")
        sampling = sampling and changed_sampling("sampling", self.val_sampling, sampling)
        room = self.prompt_room(sampling)
        data, processor = PromptDataModule(**self.prompt_format), self.networks.processor
        rendered = data.render(prompts, self.tokenizer, room=room, tasks=self.tasks, processor=processor)
        if not rendered:
            return []
        running = self._is_running
        with self.heartbeat.no_sync():  # users call this on one rank
            if not running:
                self.to(self.device)  # the networks may have loaded after the module was moved
            if best_of > 1:
                self.scorer.setup(self.device)
            try:
                best = self._best(rendered, best_of, key=("generate", seed), sampling=sampling, scored=best_of > 1)
            finally:
                if not running:
                    self.collector.close()
        if transcripts:
            return [
                [*Conversation.of(each.prompt.content), *(each.turns.messages if each.turns else reply_of(each.text))]
                for each in best
            ]
        return [sample.text for sample in best]

    def _best(
        self,
        prompts: list[Prompt],
        count: int,
        *,
        key: Key,
        scored: bool,
        first: int = 0,
        sampling: Sampling | None = None,
    ) -> list[Sample]:
        sampling = sampling or self.val_sampling
        if count > 1 and sampling.temperature == 0:  # greedy candidates would all be the same
            sampling = replace(sampling, temperature=self.sampling.temperature)
        groups = self.roll_out(prompts, key=key, first=first, group_size=count, sampling=sampling, scored=scored)
        require_played(groups)
        return [
            max(g, key=lambda s: (not s.fault, -math.inf if s.score.total is None else s.score.total)) for g in groups
        ]
