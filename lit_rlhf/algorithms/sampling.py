"""A module that writes and is scored: rollouts, validation, prediction and `generate`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from lit_rlhf.algorithms.base import PolicyModule
from lit_rlhf.callbacks.observer import observers
from lit_rlhf.data.experience import PromptBatch
from lit_rlhf.data.prompt_module import PromptDataModule
from lit_rlhf.data.steps import planned_steps
from lit_rlhf.errors import as_settings, require, require_count
from lit_rlhf.generation.sampler import LocalSampler, PolicyView, sampling_model
from lit_rlhf.metrics import pass_metrics, sample_metrics
from lit_rlhf.models.loading import stop_ids
from lit_rlhf.models.sources import vocabulary_size
from lit_rlhf.rewards.scorer import RewardSpec, Scorer
from lit_rlhf.rollout.collector import Rollout, TrainerState, roll_out
from lit_rlhf.seeds import derive_seed
from lit_rlhf.strategies.zero import settle, zero_stage
from lit_rlhf.types import Prompt, Sample, Sampler, Sampling


class SamplingModule(PolicyModule):
    """A policy with a reward.

    Args:
        policy: A hub id, a folder, a LoRA adapter's folder, or a module, which is then trained in place.
        reward: A function, its import path, a `Reward`, or a list of those, whose weighted scores are summed.
        group_size: Completions sampled for each prompt.
        sampling: How training samples are drawn.
        val_sampling: How validation, test, prediction and `generate` draw; it may be greedy. By default, `sampling`.
        val_group_size: Completions for each held-out prompt, and the largest k of pass@k.
        pass_score: The lowest total reward that counts as a pass.
        best_of: `predict` keeps the best of this many completions, by reward.
        sampler: Replaces the built-in sampler.
        cache_tokens: Most tokens whose keys and values the built-in sampler holds at once.
        lockstep: Under ZeRO-3, sample from the shards. It is slower, and for a model too large for one device.
    """

    def __init__(
        self,
        policy: str | nn.Module,
        reward: RewardSpec,
        *,
        group_size: int = 8,
        sampling: Sampling | None = None,
        val_sampling: Sampling | None = None,
        val_group_size: int = 1,
        pass_score: float = 1.0,
        best_of: int = 1,
        sampler: Sampler | None = None,
        cache_tokens: int = 65536,
        lockstep: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, **kwargs)
        counts = {"group_size": group_size, "val_group_size": val_group_size, "best_of": best_of}
        for name, count in {**counts, "cache_tokens": cache_tokens}.items():
            require_count(name, count)
        self.sampling = as_settings("sampling", sampling or Sampling(), Sampling)
        self.val_sampling = as_settings("val_sampling", val_sampling or self.sampling, Sampling)
        require(
            self.sampling.temperature > 0,
            "`sampling.temperature` must be above 0: greedy samples give no gradient. `val_sampling` may be greedy.",
        )
        require(
            sampler is None or hasattr(sampler, "sample"),
            "`sampler` needs a `sample(policy, requests, sampling)` method.",
        )
        self.scorer = Scorer(reward)
        self.sampler: Sampler = sampler or LocalSampler(cache_tokens, self.pace.tick)
        self.group_size, self.val_group_size, self.best_of = group_size, val_group_size, best_of
        self.pass_score, self.lockstep = pass_score, lockstep
        self.pace.on_progress = self._show_progress

    def build_networks(self) -> None:
        super().build_networks()
        self.policy.temperature = self.sampling.temperature

    @property
    def prompt_room(self) -> int | None:
        """The longest prompt that every network can still complete."""
        return self._room(max(self.sampling.max_new_tokens, self.val_sampling.max_new_tokens))

    def _room(self, new_tokens: int) -> int | None:
        self.build()
        context = min((net.context_length for net in self.networks().values() if net.context_length), default=None)
        require(
            context is None or new_tokens < context,
            f"`max_new_tokens` is {new_tokens}, which leaves no room for a prompt in the model's context of {context}.",
        )
        return None if context is None else context - new_tokens

    def attach(self) -> None:
        require(not self.lockstep or zero_stage(self.trainer) == 3, "`lockstep` is for DeepSpeed ZeRO-3 only.")
        super().attach()
        self.scorer.setup(self.trainer.strategy.root_device)

    def detach(self) -> None:
        super().detach()
        self.scorer.close()

    def choose_paths(self) -> None:
        if self._paths_chosen:
            return
        super().choose_paths()
        if isinstance(self.sampler, LocalSampler):
            ranks = replace(self.pace.ranks, device=self.device)
            settle(self._trainer)
            with sampling_model(self.policy.model, gather=not self.lockstep) as model:
                self.sampler.choose_loop(model, self.probe_batch().prompts, ranks, try_engine=self.policy.fast)

    def _show_progress(self, finished: int, total: int) -> None:
        if self._trainer is not None and self._trainer.state.status == "running":
            for observer in observers(self._trainer):
                observer.on_sampling_progress(self._trainer, self, finished, total)

    @contextmanager
    def lend_policy(self) -> Iterator[PolicyView]:
        settle(self._trainer)
        with sampling_model(self.policy.model, gather=not self.lockstep) as model, self.autocast():
            yield PolicyView(model, self.tokenizer, stop_ids(self.policy.model, self.tokenizer))

    def roll_out(
        self,
        prompts: Sequence[Prompt],
        *,
        key: tuple[int | str, ...],
        held_out: bool = False,
        first: int = 0,
        group_size: int | None = None,
        sampling: Sampling | None = None,
        scored: bool = True,
    ) -> Rollout:
        """Sample and score a group for each prompt. During a run, every rank must call it with the same prompts.

        The random numbers follow from the seed, `key`, the prompt's slot counted from `first`, and the sample's index.
        """
        self.choose_paths()
        size = group_size or (self.val_group_size if held_out else self.group_size)
        highest, known = max(max(prompt.ids) for prompt in prompts), vocabulary_size(self.policy.model)
        require(
            not known or highest < known, f"`tokenizer` gave the id {highest}, but `policy` has only {known} tokens."
        )
        return roll_out(
            self.lend_policy(),
            prompts,
            [
                [derive_seed(self.seed, *key, first + slot, index) for index in range(size)]
                for slot in range(len(prompts))
            ],
            sampler=self.sampler,
            sampling=sampling or (self.val_sampling if held_out else self.sampling),
            scorer=self.scorer if scored else None,
            pace=self.pace,
            trainer_state=self._trainer_state(),
        )

    def _trainer_state(self) -> TrainerState:
        trainer: Any = self._trainer
        if trainer is None:
            return TrainerState()
        planned = planned_steps(trainer) or 0
        return TrainerState(
            trainer.global_step, planned, trainer.current_epoch, trainer.is_global_zero, not trainer.local_rank
        )

    def validation_step(self, batch: PromptBatch, batch_idx: int) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: PromptBatch, batch_idx: int) -> None:
        self._evaluate(batch, "test")

    def _evaluate(self, batch: PromptBatch, stage: str) -> None:
        rollout = self.roll_out(batch.prompts, key=(stage,), first=batch.start, held_out=True)
        passes = pass_metrics(rollout.groups, self.pass_score)
        for name, values in {**rollout.reward_metrics, **sample_metrics(rollout.groups), **passes}.items():
            self.track(f"{stage}/{name}", values)
        if not self.trainer.sanity_checking:
            for observer in observers(self.trainer):
                observer.on_samples(self.trainer, self, stage, rollout.groups)

    def predict_step(self, batch: PromptBatch, batch_idx: int) -> list[dict[str, Any]]:
        best = self._best(batch.prompts, self.best_of, key=("generate", 0), first=batch.start, scored=True)
        for observer in observers(self.trainer):
            observer.on_samples(self.trainer, self, "predict", [[sample] for sample in best])
        return [{"prompt": s.prompt.content, "completion": s.text, "reward": s.score.total} for s in best]

    def generate(
        self, prompts: Sequence[Any], best_of: int = 1, *, sampling: Sampling | None = None, seed: int = 0
    ) -> list[str]:
        """One completion for each prompt, formatted as the training prompts were.

        Args:
            prompts: Strings, lists of messages, or rows whose other columns reach the reward.
            best_of: Sample this many, and keep the one with the highest reward.
            sampling: Replaces `val_sampling`.
            seed: Another one gives other samples.
        """
        require_count("best_of", best_of)
        room = self._room(sampling.max_new_tokens) if sampling else self.prompt_room
        rendered = PromptDataModule(**self.prompt_format).render(prompts, self.tokenizer, room=room)
        if not rendered:
            return []
        running = self._trainer is not None and self._trainer.state.status == "running"
        with self.pace.alone():  # users call this on one rank
            if not running:
                self.to(self.device)  # the networks may have loaded after the module was moved
            if best_of > 1:
                self.scorer.setup(self.device)
            try:
                best = self._best(rendered, best_of, key=("generate", seed), sampling=sampling, scored=best_of > 1)
            finally:
                if not running:
                    self.scorer.close()
        return [sample.text for sample in best]

    def _best(
        self, prompts: list[Prompt], count: int, *, sampling: Sampling | None = None, **options: Any
    ) -> list[Sample]:
        sampling = sampling or self.val_sampling
        if count > 1 and sampling.temperature == 0:  # greedy candidates would all be the same
            sampling = replace(sampling, temperature=self.sampling.temperature)
        groups = self.roll_out(prompts, group_size=count, sampling=sampling, **options).groups
        return [max(group, key=lambda s: -math.inf if s.score.total is None else s.score.total) for group in groups]
