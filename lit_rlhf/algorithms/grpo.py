"""Group Relative Policy Optimization (Shao et al. 2024), and the variants that change its advantage or objective."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.on_policy import OnPolicyModule
from lit_rlhf.algorithms.regularization import Clipping, Estimator
from lit_rlhf.core.errors import require, require_choice, require_number
from lit_rlhf.core.options import passed_on, with_options
from lit_rlhf.environments.tools import EnvironmentSpec, ToolsSpec
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.functional.sequences import Aggregation
from lit_rlhf.models.loading import TokenizerSource
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.processor import Vision
from lit_rlhf.modules.optimization import Decay
from lit_rlhf.rewards.scorer import RewardSpec
from lit_rlhf.types import Sampler, Sampling, SamplingChanges

# From the round, its scores (N,) and its rewards (T,), both net of any KL in the reward, to advantages (T,).
_ADVANTAGES: dict[str, Callable[[Experience, Tensor, Tensor], Tensor]] = {
    "grpo": lambda x, scores, _: x.per_token(F.group_advantages(scores, x.groups)),
    "dr_grpo": lambda x, scores, _: x.per_token(F.group_advantages(scores, x.groups, scale=False)),
    "batch_scaled": lambda x, scores, _: x.per_token(F.batch_scaled_advantages(scores, x.groups)),
    "rloo": lambda x, scores, _: x.per_token(scores - F.leave_one_out_mean(scores, x.groups)),
    "reinforce++": lambda x, _, rewards: F.whiten(F.discounted_returns(rewards, x.lengths, mask=x.mask), x.mask),
}

# From the bounds, a micro-batch, and its current and old log-probs, to token losses and where they were clipped.
_OBJECTIVES: dict[str, Callable[[Clipping, Batch, Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "ppo": lambda bounds, b, new, old: bounds.loss(new - old, b.advantages),
    "gspo": lambda bounds, b, new, old: bounds.loss(F.sequence_log_ratio(new - old, b.lengths, b.mask), b.advantages),
    "cispo": lambda bounds, b, new, old: F.cispo_loss(
        new, old, b.advantages, clip=bounds.clip, clip_high=bounds.clip_high
    ),
}


@with_options
class GRPO(OnPolicyModule):
    """Each completion is compared with the others of its prompt, so there is no critic.

    Args:
        advantage: grpo standardises scores within a group, dr_grpo only centres them, rloo subtracts the mean of the
            others, and reinforce++ whitens the return over the whole round. batch_scaled centres them in the group, and
            divides by the round's deviation. gdpo standardises each reward by itself, before they are summed.
        objective: ppo clips each token's ratio, gspo each completion's, and cispo clips a weight without gradient. sapo
            lets the gradient fade as the ratio leaves 1.
        clip: How far the ratio may fall below 1, and rise above it unless `clip_high` is set.
        clip_high: How far the ratio may rise above 1.
        dual_clip: Bounds the loss of a negative advantage at this many times its size.
        ratio_cap: Bounds the ratio before anything else.
        sapo_tau_positive: How fast sapo's gradient fades where the advantage is positive.
        sapo_tau_negative: The same where it is negative.
        top_entropy_quantile: Only this share of a round's tokens, those of the highest entropy, get a policy loss.
        off_policy_threshold: A completion with a negative advantage gets no policy loss while the policy finds its
            tokens less likely than the sampler did, by this many nats on average.
    """

    def __init__(
        self,
        policy: str | nn.Module,
        reward: RewardSpec | None = None,
        *,
        kl_coef: float = 0.04,
        advantage: Literal["grpo", "dr_grpo", "rloo", "reinforce++", "batch_scaled", "gdpo"] = "grpo",
        objective: Literal["ppo", "gspo", "cispo", "sapo"] = "ppo",
        clip: float = 0.2,
        clip_high: float | None = None,
        dual_clip: float | None = None,
        ratio_cap: float | None = None,
        sapo_tau_positive: float = 1.0,
        sapo_tau_negative: float = 1.05,
        top_entropy_quantile: float = 1.0,
        off_policy_threshold: float | None = None,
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
        super().__init__(**passed_on(OnPolicyModule, locals()))
        require_choice("advantage", advantage, [*_ADVANTAGES, "gdpo"])
        require_choice("objective", objective, [*_OBJECTIVES, "sapo"])
        require(
            self.group_size > 1 or advantage == "reinforce++",
            "`group_size` must be at least 2: GRPO compares the completions of one prompt with each other.",
        )
        require(
            objective != "cispo" or not (dual_clip or ratio_cap),
            "With `objective: cispo`, bound the ratio by `clip_high`.",
        )
        if objective == "sapo":
            require(clip == 0.2 and not (clip_high or dual_clip or ratio_cap), "`objective: sapo` clips nothing.")
        else:
            require(
                (sapo_tau_positive, sapo_tau_negative) == (1.0, 1.05), "The `sapo_` options need `objective: sapo`."
            )
        require(
            advantage != "gdpo" or not (self.kl.in_reward or reward_clip or normalize_rewards or missing_eos_penalty),
            "`advantage: gdpo` reads each reward's own score, so nothing may change their total: leave out "
            "`kl_in: reward`, `reward_clip`, `normalize_rewards` and `missing_eos_penalty`.",
        )
        require_number("sapo_tau_positive", sapo_tau_positive, positive=True)
        require_number("sapo_tau_negative", sapo_tau_negative, positive=True)
        require_number("top_entropy_quantile", top_entropy_quantile, positive=True, at_most=1)
        require_number("off_policy_threshold", off_policy_threshold or 0.0)
        self.advantage, self.objective = advantage, objective
        self.sapo_tau_positive, self.sapo_tau_negative = sapo_tau_positive, sapo_tau_negative
        self.top_entropy_quantile, self.off_policy_threshold = top_entropy_quantile, off_policy_threshold
        self.clipping = Clipping(clip, clip_high, dual_clip, ratio_cap)

    def prepare(self, experience: Experience) -> Experience:
        advantages, taught = self._advantages(experience), experience.mask
        if self.top_entropy_quantile < 1:  # of the round, since micro-batches would each have another
            entropy = self.measure(experience, lambda batch: {"entropy": self.policy(batch).entropy}).entropy
            taught = F.highest_share(entropy, taught, self.top_entropy_quantile)
        experience = experience.replace(advantages=advantages.where(taught, 0))
        if self.kl.in_loss or self.entropy_coef or self.router_aux_loss_coef or self._is_extended():
            return experience
        moves = F.sequence_sum((experience.advantages != 0).long(), experience.lengths) > 0
        return experience.replace(forwarded=moves)

    def _advantages(self, experience: Experience) -> Tensor:
        scores = experience.scores
        if self.advantage == "gdpo":
            weights = torch.tensor([reward.weight for reward in self.scorer.by_name.values()])
            terms = experience.terms.where(~scores.isnan()[:, None], torch.nan)
            return experience.per_token(F.decoupled_advantages(terms, weights, experience.groups))
        if experience.kl is not None:
            scores = scores - self.kl_coef * F.sequence_sum(experience.kl, experience.lengths)
        return _ADVANTAGES[self.advantage](experience, scores, self.shaped_rewards(experience))

    def _is_extended(self) -> bool:
        """A subclass's loss may have a gradient where the advantage is 0."""
        return any(
            getattr(type(self), name) is not getattr(GRPO, name) for name in ("prepare", "training_step", "regularizer")
        )

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        output, old_logprobs = self.evaluate(batch)
        policy_loss = self._policy_loss(batch, output.logprobs, old_logprobs) * self.sampler_weights(
            batch, old_logprobs
        )
        if self.off_policy_threshold is not None:
            policy_loss = policy_loss.masked_fill(self._is_off_policy(batch, output.logprobs, old_logprobs), 0)
        self.track("loss/policy", policy_loss, batch.mask)
        return batch.reduce(policy_loss + self.regularizer(batch, output, old_logprobs))

    def _policy_loss(self, batch: Batch, logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        if self.objective == "sapo":
            taus = {"tau_positive": self.sapo_tau_positive, "tau_negative": self.sapo_tau_negative}
            return F.sapo_loss(logprobs - old_logprobs, batch.advantages, **taus)
        loss, clipped = _OBJECTIVES[self.objective](self.clipping, batch, logprobs, old_logprobs)
        self.track("policy/clip_fraction", clipped, batch.mask)
        return loss

    def _is_off_policy(self, batch: Batch, logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        sampled = old_logprobs if batch.sampler_logprobs is None else batch.sampler_logprobs
        threshold = self.off_policy_threshold or 0.0
        masked = F.off_policy(logprobs - sampled, batch.advantages, batch.lengths, batch.mask, threshold=threshold)
        self.track("policy/off_policy_fraction", masked, batch.mask)
        return masked
