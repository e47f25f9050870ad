"""The base of PPO, GRPO and users' own algorithms: from scored samples to experience that a loss can use."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Protocol, get_args

import torch
from lightning.pytorch import Callback
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.regularization import (
    Clipping,
    Estimator,
    KLPenalty,
    StepLimits,
    require_routers,
    router_loss,
    track_routing,
)
from lit_rlhf.callbacks.health import HealthCheck
from lit_rlhf.callbacks.progress import SamplingProgress
from lit_rlhf.callbacks.rollout import RolloutCallback
from lit_rlhf.callbacks.sample_logger import SampleLogger
from lit_rlhf.core.errors import require, require_choice, require_count, require_number
from lit_rlhf.core.options import OptionOf, passed_on, with_options
from lit_rlhf.distributed.strategy import finish_prefetch
from lit_rlhf.environments.tools import EnvironmentSpec, ToolsSpec
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.functional.losses import MAX_LOG_RATIO
from lit_rlhf.functional.sequences import Aggregation
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.models.head import Compared
from lit_rlhf.models.loading import TokenizerSource
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.policy import PolicyOutput
from lit_rlhf.models.processor import Vision
from lit_rlhf.modules.measuring import Passes, measure
from lit_rlhf.modules.optimization import Decay
from lit_rlhf.modules.sampling import SamplingModule
from lit_rlhf.rewards.scorer import RewardSpec
from lit_rlhf.rewards.shaping import ScoreShaper
from lit_rlhf.rollout.round import Group, Round
from lit_rlhf.runtime.protocols import Veto
from lit_rlhf.types import Sampler, Sampling, SamplingChanges

_CAP_WHEN_STALE = 2.0


class Schedule(Protocol):
    """How a round will be trained on."""

    rounds: int  # before this one

    def steps_per_epoch(self) -> int: ...


@with_options
class OnPolicyModule(SamplingModule):
    """An algorithm subclasses this with `prepare` and `training_step`.

    Args:
        reference: What KL is measured against. By default, the policy as it starts.
        reference_refresh: Set the reference to the policy every this many rounds.
        kl_coef: Weight of the KL term. At 0, no reference is loaded.
        kl_estimator: k1 is the log-ratio, k2 half its square, k3 the unbiased estimate that is never negative, abs its
            size, and full the exact KL over the vocabulary.
        kl_in: Whether KL is added to the loss or taken from each token's reward.
        kl_to: Whether KL is to the reference, or to the policy that sampled the round.
        kl_target: Adapt `kl_coef` toward this many nats per completion.
        kl_horizon: Completions over which the adapted coefficient moves by up to 20%.
        kl_clamp: Bounds each token's KL term to plus and minus this.
        entropy_coef: Weight of the entropy bonus.
        router_aux_loss_coef: For a mixture of experts, the weight of the loss that evens out their load.
        aggregation: How token losses are averaged: over all tokens of the step; over each completion and then over
            completions; or summed, over completions times `max_new_tokens`.
        reward_clip: Bounds scores to plus and minus this.
        normalize_rewards: Standardise scores by their running mean and deviation.
        missing_eos_penalty: Taken from the score of a completion that ran out of tokens.
        mask_truncated: Leave completions that ran out of tokens out of the loss.
        importance_cap: Weight tokens by learner over sampler probability, up to this much. A round that was
            sampled ahead is always weighted, by default up to 2.
        early_stop_kl: Skip the rest of a round from the step whose mean KL per token to the old policy exceeds this.
        max_ratio: Skip a step whose mean probability ratio to the old policy exceeds this.
    """

    reference: Any
    early_stop_kl, max_ratio = OptionOf("_step_limits"), OptionOf("_step_limits")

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
        reference: str | nn.Module | None = None,
        reference_refresh: int | None = None,
        kl_coef: float = 0.0,
        kl_estimator: Estimator = "k3",
        kl_in: Literal["loss", "reward"] = "loss",
        kl_to: Literal["reference", "sampler"] = "reference",
        kl_target: float | None = None,
        kl_horizon: int = 10000,
        kl_clamp: float | None = None,
        entropy_coef: float = 0.0,
        router_aux_loss_coef: float = 0.0,
        aggregation: Aggregation = "token",
        reward_clip: float | None = None,
        normalize_rewards: bool = False,
        missing_eos_penalty: float = 0.0,
        mask_truncated: bool = False,
        importance_cap: float | None = None,
        early_stop_kl: float | None = None,
        max_ratio: float | None = None,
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
        super().__init__(**passed_on(SamplingModule, locals()))
        require_number("entropy_coef", entropy_coef)
        require_number("router_aux_loss_coef", router_aux_loss_coef)
        require_choice("aggregation", aggregation, get_args(Aggregation))
        for name, limit in {"reward_clip": reward_clip, "importance_cap": importance_cap}.items():
            if limit is not None:
                require_number(name, limit, positive=True)
        if reference_refresh is not None:
            require_count("reference_refresh", reference_refresh)
        self.kl = KLPenalty(kl_coef, kl_estimator, kl_in, kl_to, kl_target, kl_horizon, kl_clamp)
        require(kl_to == "reference" or reference is None, "`reference` has no use with `kl_to: sampler`.")
        if self.kl.in_reward and self.sampling.narrows and not self.kl.is_full:
            rank_zero_warn(
                "With `top_k`, `top_p` or `min_p`, samples are not quite the policy's, so the KL in the reward is "
                "biased and can be exploited. Watch `kl/reference`, or set `kl_estimator: full`."
            )
        self.reference_refresh = 1 if kl_to == "sampler" else reference_refresh
        self._reference_source = [reference]  # in a list, a module is no submodule
        self.shaper = ScoreShaper(
            clip=reward_clip, normalize=normalize_rewards, missing_eos_penalty=missing_eos_penalty
        )
        self.entropy_coef, self.aggregation, self.mask_truncated = entropy_coef, aggregation, mask_truncated
        self.importance_cap, self._step_limits = importance_cap, StepLimits(early_stop_kl, max_ratio)
        self.router_aux_loss_coef = router_aux_loss_coef

    @property
    def kl_coef(self) -> float:
        return self.kl.coef

    @kl_coef.setter
    def kl_coef(self, value: float) -> None:
        require(not value or self.kl.initial_coef, "There is no reference: start with a `kl_coef` above 0.")
        self.kl.coef = value

    @property
    def needs_reference(self) -> bool:
        return self.kl.needs_model

    def build_networks(self) -> None:
        super().build_networks()
        require_routers(self.policy, self.router_aux_loss_coef)
        needed, refreshed = self.needs_reference, bool(self.reference_refresh)
        self.reference = self.networks.load_reference(*self._reference_source, refreshed=refreshed) if needed else None

    def attach(self) -> None:
        super().attach()
        self._step_limits.reset()

    def default_callbacks(self) -> list[type[Callback]]:
        runtime, *others = super().default_callbacks()  # the plan comes before what the others print
        return [runtime, RolloutCallback, *others, SamplingProgress, SampleLogger, HealthCheck]

    def select_completions(self, experience: Experience) -> Experience:
        """Those of a scored round to train on. No network has read any of them yet."""
        return experience

    def prepare(self, experience: Experience) -> Experience:
        """Add what `training_step` needs, such as `advantages`. It gets the whole round, on the host."""
        return experience

    @torch.no_grad()
    def make_experience(self, groups: list[Group], schedule: Schedule) -> Experience:
        """From a `Round`, or from groups that the current weights sampled, to all that the loss needs."""
        experience = Experience.from_samples(groups)
        experience.policy_version = groups.version if isinstance(groups, Round) else self.global_step
        experience.is_stale = experience.policy_version != self.global_step
        scores = self.shaper(experience.scores, experience.truncated)
        counted = ~(scores.isnan() & self.needs_reward) & ~(experience.truncated & self.mask_truncated)
        experience = experience.replace(scores=scores, mask=experience.mask & experience.per_token(counted))
        experience = self.select_completions(experience)
        number = schedule.rounds
        if self.reference and self.reference_refresh and number and number % self.reference_refresh == 0:
            finish_prefetch(self.trainer)
            self.reference.refresh(self.policy)
        experience = self._with_logprobs(experience, several_steps=schedule.steps_per_epoch() > 1)
        prepared = self.prepare(experience.replace(forwarded=torch.ones(len(experience), dtype=torch.bool)))
        require(
            isinstance(prepared, Experience), "`prepare` must return the experience: `return experience.replace(...)`."
        )
        for field, name in (("advantages", "advantage"), ("returns", "return")):
            if (values := vars(prepared).get(field)) is not None and len(values) == len(prepared.mask):
                self.track(f"{name}/mean", values, prepared.mask)
                self.track(f"{name}/std", values[prepared.mask].std(correction=0) if prepared.mask.any() else torch.nan)
        return prepared.finite_where_masked()

    def _with_logprobs(self, experience: Experience, *, several_steps: bool) -> Experience:
        """Each pass is made only if its result could differ from what is at hand."""
        sampled, kl = experience.sampler_logprobs, self.kl
        require(
            sampled is not None or not self.importance_cap, "`importance_cap` needs a `sampler` that gives `logprobs`."
        )
        stale = experience.is_stale
        require(sampled is not None or not stale, "A round from earlier weights needs the `sampler`'s `logprobs`.")
        full_precision = self.trainer.precision == "32-true" and all(
            p.dtype == torch.float32 for p in self.policy.parameters()
        )
        # With turns, the sampler's rounding may depend on which tool answered first, and the weights must not.
        exact = full_precision and isinstance(self.sampler, LocalSampler) and not (self.tasks or stale)
        full_in_reward = kl.in_reward and kl.is_full
        needs_old = several_steps or kl.in_reward or bool((self.tasks or stale) and kl.target)
        needs_old = needs_old or (stale and self._is_extended())
        recompute = sampled is None or full_in_reward or (not exact and needs_old)
        use_reference = self.reference is not None and kl.anchor == "reference"

        def passes(batch: Batch) -> dict[str, Tensor]:
            found = {"reference_logprobs": self.reference(batch).logprobs} if use_reference else {}
            if recompute:
                output = self.policy(batch, kl_to=self.reference.distribution(batch) if full_in_reward else None)
                found |= {"old_logprobs": output.logprobs, "kl": output.kl}
            return found

        experience = experience.replace(old_logprobs=None if stale else sampled)
        experience = self.measure(experience, passes) if recompute or use_reference else experience
        old, reference = experience.old_logprobs, experience.reference_logprobs
        if reference is not None and old is not None:
            nats = _nats_to_reference(experience, old)
            kl.begin_round(float(nats.nanmean()), int(nats.isfinite().sum()))
            self.track("kl/reference", nats)
        if kl.coef:
            self.track("kl/coef", kl.coef)
        penalty = kl.estimate(old, reference, experience.kl).where(experience.chosen, 0) if kl.in_reward else None
        return experience.replace(kl=penalty)

    def _is_extended(self) -> bool:
        """Whether code that is not ours may read any field of the experience."""
        return True

    def measure(self, experience: Experience, passes: Passes) -> Experience:
        """Run networks over the whole round, in micro-batches shared among the ranks, and add their (T,) results."""
        return measure(self, experience, passes)

    def shaped_rewards(self, experience: Experience) -> Tensor:
        """(T,): per-token rewards where they fell, the rest of the score on the last token, less any KL penalty."""
        rest = experience.scores.nan_to_num(0) - F.sequence_sum(experience.token_rewards, experience.lengths)
        rewards = experience.token_rewards.index_add(0, F.last_tokens(experience.lengths), rest)
        return rewards if experience.kl is None else rewards - self.kl.coef * experience.kl

    def loss_weights(self, step: Experience) -> Tensor:
        """(T,): each token's share of one optimizer step's loss."""
        return F.loss_weights(step.mask, step.lengths, self.aggregation, self.sampling.token_limit)

    def compared_distribution(self, batch: Batch) -> Compared:
        """What `evaluate` measures its output's `kl` against."""
        return self.reference.distribution(batch) if self.kl.in_loss and self.kl.is_full else None

    def evaluate(self, batch: Batch) -> tuple[PolicyOutput, Tensor]:
        """The policy's pass and the old log-probs, with the standard diagnostics and guards."""
        output = self.policy.routed(batch, kl_to=self.compared_distribution(batch))
        track_routing(self, batch, output)
        current = output.logprobs.detach()
        old = current if batch.is_only_step else batch.old_logprobs
        if batch.old_logprobs is None and batch.reference_logprobs is not None and not batch.filler:
            self.track("kl/reference", _nats_to_reference(batch, old))  # a stale round's only pass is this one
        ratio, drift = (current - old).clamp(max=MAX_LOG_RATIO).exp(), F.kl_k3(old, current)
        self._step_limits.add(ratio, drift, batch.mask)
        self.track("policy/entropy", output.entropy, batch.mask)
        self.track("policy/ratio", ratio, batch.mask)
        self.track("kl/old_policy", drift, batch.mask)
        if batch.sampler_logprobs is not None and not batch.policy_lag:
            self.track("policy/sampler_gap", (current - batch.sampler_logprobs).abs(), batch.mask)
        return output, old

    def sampler_weights(self, batch: Batch, old_logprobs: Tensor) -> Tensor | float:
        """What the policy loss is multiplied by, to correct for a sampler that differs from the learner."""
        cap = self.importance_cap or (_CAP_WHEN_STALE if batch.is_stale else None)
        if not cap or batch.sampler_logprobs is None:
            return 1.0
        weights = F.importance_weights(old_logprobs, batch.sampler_logprobs, cap=cap)
        self.track("importance/mean", weights, batch.mask)
        self.track("importance/spread", (weights - 1).abs(), batch.mask)
        self.track("importance/capped", old_logprobs - batch.sampler_logprobs > math.log(cap), batch.mask)
        return weights

    def _clipped_loss(self, batch: Batch, logprobs: Tensor, old_logprobs: Tensor, clipping: Clipping) -> Tensor:
        """(T,): PPO's policy loss on `batch.advantages`, weighted for the sampler, and logged."""
        loss, clipped = clipping.loss(logprobs - old_logprobs, batch.advantages)
        loss = loss * self.sampler_weights(batch, old_logprobs)
        self.track("loss/policy", loss, batch.mask)
        self.track("policy/clip_fraction", clipped, batch.mask)
        return loss

    def regularizer(self, batch: Batch, output: PolicyOutput, old_logprobs: Tensor) -> Tensor | float:
        """(T,): any KL and auxiliary router loss, less any entropy bonus."""
        loss = router_loss(output, self.router_aux_loss_coef)
        if self.entropy_coef:
            loss = loss - self.entropy_coef * output.entropy
        if self.kl.in_loss:
            anchor = batch.reference_logprobs if self.kl.anchor == "reference" else old_logprobs
            require(anchor is not None, "This round was sampled without a reference: change `kl_coef` between rounds.")
            loss = loss + self.kl.coef * self.kl.estimate(output.logprobs, anchor, output.kl)
        return loss

    def vetoes_step(self) -> Veto:
        return self._step_limits.veto(self.heartbeat.ranks)

    def run_state(self) -> dict[str, Any]:
        """Plain values that a resumed run needs. A subclass adds its own."""
        return super().run_state() | {"kl": self.kl.state_dict(), "scores": self.shaper.state_dict()}

    def load_run_state(self, state: Mapping[str, Any]) -> None:
        """Takes up what `run_state` returned."""
        super().load_run_state(state)
        self.kl.load_state_dict(state["kl"])
        self.shaper.load_state_dict(state["scores"])


def _nats_to_reference(experience: Experience, logprobs: Tensor) -> Tensor:
    """(N,), with NaN for an episode whose environment failed."""
    assert experience.reference_logprobs is not None
    chosen, lengths = experience.chosen, experience.lengths
    by_token = F.kl_k1(logprobs, experience.reference_logprobs)
    if experience.is_stale and experience.sampler_logprobs is not None:  # without the weights it reads far too low
        by_token = by_token * (logprobs - experience.sampler_logprobs).clamp(max=MAX_LOG_RATIO).exp()
    nats = F.sequence_sum(by_token.where(chosen, 0), lengths)
    return nats.where(F.sequence_sum(chosen.long(), lengths) > 0, torch.nan)
