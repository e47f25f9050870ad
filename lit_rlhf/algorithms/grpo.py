"""Group Relative Policy Optimization (Shao et al. 2024), and the variants that change its advantage or objective."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Unpack, get_args

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.on_policy import OnPolicyModule
from lit_rlhf.algorithms.options import ClipOptions, OnPolicyOptions
from lit_rlhf.algorithms.regularization import Clipping
from lit_rlhf.core.defaults import GRPO_KL_COEF
from lit_rlhf.core.errors import UsageError, require, require_choice, require_number
from lit_rlhf.core.options import option_group, options_of, with_options
from lit_rlhf.data.selection import PromptSelection
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.rewards.scorer import RewardSpec

Advantage = Literal["grpo", "dr_grpo", "rloo", "reinforce++", "batch_scaled", "gdpo"]
Objective = Literal["ppo", "gspo", "cispo", "sapo"]


@option_group
class GRPOOptions(ClipOptions, OnPolicyOptions, total=False):
    """The options that `GRPO` shares with other algorithms."""


@with_options
class GRPO(OnPolicyModule):
    """Each completion is compared with the others of its prompt, so there is no critic.

    KL options:
        kl_coef: Weight of the KL term. At 0, no reference is loaded. The default is 0.04, or 0 if every reward is a
            built-in rule, such as `MathReward` or `CodeReward`, and no other option asks for a KL term.

    Loss options:
        advantage: grpo standardises scores within a group, dr_grpo only centres them, rloo subtracts the mean of the
            others, and reinforce++ whitens the return over the whole round. batch_scaled centres them in the group, and
            divides by the round's deviation. gdpo standardises each reward by itself, before they are summed.
        objective: ppo clips each token's ratio, gspo each completion's, and cispo clips a weight without gradient. sapo
            lets the gradient fade as the ratio leaves 1.
        sapo_tau_positive: How fast sapo's gradient fades where the advantage is positive.
        sapo_tau_negative: How fast sapo's gradient fades where the advantage is negative.
        top_entropy_quantile: Only this share of a round's tokens, those of the highest entropy, get a policy loss.
        off_policy_threshold: A completion with a negative advantage gets no policy loss while the policy finds its
            tokens less likely than the sampler did, by this many nats on average.
    """

    allows_shortcuts = True
    has_token_losses = True

    def __init__(
        self,
        policy: str | nn.Module,
        reward: RewardSpec | None = None,
        *,
        kl_coef: float | None = None,
        advantage: Advantage = "grpo",
        objective: Objective = "ppo",
        sapo_tau_positive: float = 1.0,
        sapo_tau_negative: float = 1.05,
        top_entropy_quantile: float = 1.0,
        off_policy_threshold: float | None = None,
        **given: Unpack[GRPOOptions],
    ) -> None:
        options = GRPOOptions(**given)
        coef = GRPO_KL_COEF if kl_coef is None else kl_coef
        super().__init__(policy, reward, kl_coef=coef, **options_of(OnPolicyModule, options))
        self._rewards_decide_kl = kl_coef is None and not _asks_for_kl(options)
        self._has_rule_based_kl_coef = self._rewards_decide_kl and self.scorer.is_rule_based
        if self._has_rule_based_kl_coef:
            self.kl = replace(self.kl, coef=self._defaults.rule_based_kl_coef)
        self.advantage = advantage
        self.objective = objective
        self.sapo_tau_positive = sapo_tau_positive
        self.sapo_tau_negative = sapo_tau_negative
        self.top_entropy_quantile = top_entropy_quantile
        self.off_policy_threshold = off_policy_threshold
        self._check_advantage(options)
        self._check_objective(options)
        self.clipping = Clipping(**options_of(Clipping, options))

    def restore_defaults(self, saved: Mapping[str, Any]) -> None:
        super().restore_defaults(saved)
        coef = self._defaults.rule_based_kl_coef
        if not self._has_rule_based_kl_coef or coef == self.kl.initial_coef:
            return
        if not self._built:
            self.kl = replace(self.kl, coef=coef)
        elif self.attached_trainer and self.trainer.state.fn == "fit":
            raise UsageError(
                f"The checkpoint's run began with a default `kl_coef` of {coef}, and this module has already loaded "
                f"its models for {self.kl.initial_coef}. Give it `kl_coef={coef}`."
            )
        else:  # Only the weights are loaded. A run that starts from them is new, and saves the value that it uses.
            self._defaults.rule_based_kl_coef = self.kl.initial_coef

    @property
    def default_prompt_selection(self) -> PromptSelection:
        """Prompts are skipped by default only if a group with equal scores gives advantages of 0."""
        has_other_signal = self.advantage == "reinforce++" or self.kl.in_reward or self.shaper.missing_eos_penalty
        if self._defaults.adaptive_selection and self.allows_shortcuts and not has_other_signal:
            return "adaptive"
        return "uniform"

    def attach(self) -> None:
        super().attach()
        if self._rewards_decide_kl and self.trainer.state.fn == "fit":
            rank_zero_info(f"KL: `kl_coef` defaults to {self.kl.initial_coef:g}, {self._reason_for_kl_coef()}.")

    def _reason_for_kl_coef(self) -> str:
        if not self.scorer.is_rule_based:
            return "because a reward may be a learned model. If the rewards only check answers, 0 is faster"
        if self.kl.initial_coef:
            return "as it did when this run began"
        return "because every reward is a built-in rule"

    def prepare(self, experience: Experience) -> Experience:
        advantages = self._advantages(experience)
        has_policy_loss = experience.mask
        if self.top_entropy_quantile < 1:  # The quantile is the round's, since each micro-batch would have another.
            measured = self.measure(experience, lambda batch: {"entropy": self.policy(batch).entropy})
            has_policy_loss = F.highest_share(measured.entropy, experience.mask, self.top_entropy_quantile)
        experience = experience.replace(advantages=advantages.where(has_policy_loss, 0))

        has_other_losses = self.kl.in_loss or self.entropy_coef or self.router_aux_loss_coef
        if has_other_losses or not self.allows_shortcuts:
            return experience
        # A completion whose advantages are all 0, as in a zero-variance group, needs no forward pass.
        has_gradient = F.sequence_sum((experience.advantages != 0).long(), experience.lengths) > 0
        return experience.replace(forwarded=has_gradient)

    def _pools_tokens(self) -> bool:
        return super()._pools_tokens() or self.objective == "gspo" or self.off_policy_threshold is not None

    def _advantages(self, experience: Experience) -> Tensor:
        """Return the round's (T,) advantages, net of any KL in the reward."""
        if self.advantage == "reinforce++":
            previous = experience.previous_tokens()
            rewards = self.shaped_rewards(experience, previous)
            returns = F.discounted_returns(rewards, experience.lengths, mask=experience.mask, previous=previous)
            return F.whiten(returns, experience.mask, roles=experience.token_roles())

        groups = experience.groups
        scores = experience.scores
        if experience.kl is not None:
            scores = scores - self.kl_coef * F.sequence_sum(experience.kl, experience.lengths)
        match self.advantage:
            case "grpo":
                advantages = F.group_advantages(scores, groups)
            case "dr_grpo":
                advantages = F.group_advantages(scores, groups, scale=False)
            case "batch_scaled":
                advantages = F.batch_scaled_advantages(scores, groups, roles=experience.roles)
            case "rloo":
                advantages = scores - F.leave_one_out_mean(scores, groups)
            case "gdpo":
                weights = torch.ones(experience.terms.shape[1])  # An agent's scores by role may be a further term.
                for column, reward in enumerate(self.scorer.by_name.values()):
                    weights[column] = reward.weight
                terms = experience.terms.where(~scores.isnan()[:, None], torch.nan)
                advantages = F.decoupled_advantages(terms, weights, groups)
        return experience.per_token(advantages)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        output, old_logprobs = self.evaluate(batch)
        policy_loss = self._policy_loss(batch, output.logprobs, old_logprobs)
        policy_loss = policy_loss * self.sampler_weights(batch, old_logprobs)
        if self.off_policy_threshold is not None:
            policy_loss = policy_loss.masked_fill(self._is_off_policy(batch, output.logprobs, old_logprobs), 0)
        self.track("loss/policy", policy_loss, batch.mask)
        return batch.reduce(policy_loss + self.regularizer(batch, output, old_logprobs))

    def _policy_loss(self, batch: Batch, logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        """Return the (T,) loss of the `objective`, and log how often it was clipped."""
        match self.objective:
            case "ppo":
                loss, clipped = self.clipping.loss(logprobs - old_logprobs, batch.advantages)
            case "gspo":
                log_ratio = F.sequence_log_ratio(logprobs - old_logprobs, batch.lengths, batch.mask)
                loss, clipped = self.clipping.loss(log_ratio, batch.advantages)
            case "cispo":
                loss, clipped = F.cispo_loss(
                    logprobs, old_logprobs, batch.advantages, clip=self.clipping.clip, clip_high=self.clipping.clip_high
                )
            case "sapo":
                return F.sapo_loss(
                    logprobs - old_logprobs,
                    batch.advantages,
                    tau_positive=self.sapo_tau_positive,
                    tau_negative=self.sapo_tau_negative,
                )
        self.track("policy/clip_fraction", clipped, batch.mask)
        return loss

    def _is_off_policy(self, batch: Batch, logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        """Return the (T,) mask of the tokens that `off_policy_threshold` leaves out, and log their share."""
        sampler_logprobs = batch.sampler_logprobs
        if sampler_logprobs is None:
            sampler_logprobs = old_logprobs
        threshold = self.off_policy_threshold or 0.0
        log_ratio = logprobs - sampler_logprobs
        is_off_policy = F.off_policy(log_ratio, batch.advantages, batch.lengths, batch.mask, threshold=threshold)
        self.track("policy/off_policy_fraction", is_off_policy, batch.mask)
        return is_off_policy

    def _check_advantage(self, options: GRPOOptions) -> None:
        require_choice("advantage", self.advantage, get_args(Advantage))
        require(
            self.group_size > 1 or self.advantage == "reinforce++",
            "`group_size` must be at least 2: GRPO compares the completions of one prompt with each other.",
        )
        shapes_scores = options["reward_clip"] or options["normalize_rewards"] or options["missing_eos_penalty"]
        require(
            self.advantage != "gdpo" or not (self.kl.in_reward or shapes_scores),
            "`advantage: gdpo` reads each reward's own score, so nothing may change their total: leave out "
            "`kl_in: reward`, `reward_clip`, `normalize_rewards` and `missing_eos_penalty`.",
        )

    def _check_objective(self, options: GRPOOptions) -> None:
        require_choice("objective", self.objective, get_args(Objective))
        bounds_ratio = options["dual_clip"] or options["ratio_cap"]
        if self.objective == "cispo":
            require(not bounds_ratio, "With `objective: cispo`, bound the ratio by `clip_high`.")
        if self.objective == "sapo":
            sets_clipping = options["clip"] != 0.2 or options["clip_high"] or bounds_ratio
            require(not sets_clipping, "`objective: sapo` clips nothing.")
        else:
            has_default_taus = self.sapo_tau_positive == 1.0 and self.sapo_tau_negative == 1.05
            require(has_default_taus, "The `sapo_` options need `objective: sapo`.")
        require_number("sapo_tau_positive", self.sapo_tau_positive, positive=True)
        require_number("sapo_tau_negative", self.sapo_tau_negative, positive=True)
        require_number("top_entropy_quantile", self.top_entropy_quantile, positive=True, at_most=1)
        require_number("off_policy_threshold", self.off_policy_threshold or 0.0)


def _asks_for_kl(options: GRPOOptions) -> bool:
    """Return whether an option is set that has no effect without a KL term."""
    declared = inspect.signature(GRPO).parameters
    names = ("reference", "reference_refresh", "kl_target", "kl_clamp", "kl_estimator", "kl_in", "kl_to")
    return any(options[name] != declared[name].default for name in names)  # type: ignore[literal-required]
