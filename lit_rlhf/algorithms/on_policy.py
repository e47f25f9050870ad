"""`OnPolicyModule`, the base of PPO, GRPO and users' own algorithms.

It turns a round of scored samples into an `Experience`, and has the parts that every `training_step` is made of.
"""

import math
from collections.abc import Mapping
from typing import Any, Unpack, get_args

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.options import OnPolicyOptions
from lit_rlhf.algorithms.regularization import (
    Clipping,
    KLPenalty,
    ScoreShaper,
    StepLimits,
    require_routers,
    router_loss,
    track_routing,
)
from lit_rlhf.callbacks.health import HealthCheck
from lit_rlhf.callbacks.intervals import IntervalReport
from lit_rlhf.callbacks.progress import RunProgress, SamplingProgress
from lit_rlhf.callbacks.rollout import RolloutCallback
from lit_rlhf.callbacks.round_log import RoundLog
from lit_rlhf.callbacks.runtime import Runtime
from lit_rlhf.callbacks.sample_logger import SampleLogger
from lit_rlhf.core.errors import require, require_choice, require_count, require_number
from lit_rlhf.core.options import options_of, read_only, with_options
from lit_rlhf.distributed.strategy import finish_prefetch
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.functional.losses import MAX_LOG_RATIO, Aggregation
from lit_rlhf.models.head import Compared
from lit_rlhf.models.layers import computes_in_fp32
from lit_rlhf.models.policy import PolicyOutput
from lit_rlhf.modules.base import Veto
from lit_rlhf.modules.sampling import LossSettings, SamplingModule
from lit_rlhf.rewards.scorer import RewardSpec
from lit_rlhf.rollout.round import Round

_IMPORTANCE_CAP_WHEN_STALE = 2.0


@with_options
class OnPolicyModule(SamplingModule):
    """The base of algorithms that train on their own samples. A subclass writes `prepare` and `training_step`.

    KL options:
        kl_coef: Weight of the KL term. At 0, no reference is loaded.
    """

    reference: Any
    # This allows two savings: completions whose advantages are all 0 skip the forward pass, and an asynchronous round
    # skips the extra pass for `old_logprobs`. In GRPO, it also makes adaptive prompt selection the default.
    # A subclass does not inherit it, since its loss may need what is skipped.
    allows_shortcuts = False
    # Whether no token's loss depends on other tokens of its completion. An agent's episode that is too large for one
    # micro-batch can then go to several. A subclass does not inherit this either.
    has_token_losses = False

    early_stop_kl = read_only("_step_limits.early_stop_kl")
    max_ratio = read_only("_step_limits.max_ratio")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.allows_shortcuts = vars(cls).get("allows_shortcuts", False)
        cls.has_token_losses = vars(cls).get("has_token_losses", False)

    def __init__(
        self,
        policy: str | nn.Module,
        reward: RewardSpec | None = None,
        *,
        kl_coef: float = 0.0,
        **given: Unpack[OnPolicyOptions],
    ) -> None:
        options = OnPolicyOptions(**given)
        super().__init__(policy, reward, **options_of(SamplingModule, options))
        _check_options(options)
        self.entropy_coef = options["entropy_coef"]
        self.router_aux_loss_coef = options["router_aux_loss_coef"]
        self.aggregation = options["aggregation"]
        self.mask_truncated = options["mask_truncated"]
        self.importance_cap = options["importance_cap"]
        self._set_up_kl(kl_coef, options)
        self.shaper = ScoreShaper(
            clip=options["reward_clip"],
            normalize=options["normalize_rewards"],
            missing_eos_penalty=options["missing_eos_penalty"],
        )
        self._step_limits = StepLimits(options["early_stop_kl"], options["max_ratio"])

    def _set_up_kl(self, kl_coef: float, options: OnPolicyOptions) -> None:
        self.kl = KLPenalty(
            coef=kl_coef,
            estimator=options["kl_estimator"],
            place=options["kl_in"],
            anchor=options["kl_to"],
            target=options["kl_target"],
            horizon=options["kl_horizon"],
            clamp=options["kl_clamp"],
        )
        self._reference_source = [options["reference"]]  # The list keeps a module from becoming a submodule.
        self.reference_refresh = options["reference_refresh"]
        if self.kl.anchor == "sampler":
            require(options["reference"] is None, "`reference` has no use with `kl_to: sampler`.")
            self.reference_refresh = 1
        if self.kl.in_reward and self.sampling.excludes_tokens and not self.kl.is_full:
            rank_zero_warn(
                "With `top_k`, `top_p` or `min_p`, samples are not quite the policy's, so the KL in the reward is "
                "biased and can be exploited. Watch `kl/reference`, or set `kl_estimator: full`."
            )

    @property
    def kl_coef(self) -> float:
        """The current weight of the KL term, which `kl_target` may have adapted."""
        return self.kl.coef

    @kl_coef.setter
    def kl_coef(self, value: float) -> None:
        require(not value or self.kl.initial_coef, "There is no reference: start with a `kl_coef` above 0.")
        self.kl.coef = value

    def loss_settings(self) -> LossSettings:
        return LossSettings(
            kl_coef=self.kl_coef,
            importance_cap=self.importance_cap,
            reference_refresh=self.reference_refresh,
            punishes_truncation=bool(self.mask_truncated or self.shaper.missing_eos_penalty),
        )

    # Set-up

    @property
    def needs_reference(self) -> bool:
        return self.kl.needs_model

    def build_networks(self) -> None:
        super().build_networks()
        require_routers(self.policy, self.router_aux_loss_coef)
        if self.needs_reference:
            (source,) = self._reference_source
            self.reference = self.networks.load_reference(source, refreshed=bool(self.reference_refresh))
        else:
            self.reference = None

    def default_callbacks(self) -> list[type[Callback]]:
        # `RolloutCallback` prints the run's plan, which comes before what the others print.
        callbacks = [Runtime, RolloutCallback, RunProgress, SamplingProgress, SampleLogger, RoundLog, HealthCheck]
        if self.attached_trainer and self.trainer.state.fn == "test":
            callbacks.append(IntervalReport)
        return callbacks

    def attach(self) -> None:
        super().attach()
        self._step_limits.reset()

    # Once in each round: from samples to experience

    @torch.no_grad()
    def make_experience(self, collected: Round, *, number: int, steps: int) -> Experience:
        experience = Experience.from_samples(collected.groups)
        self.check_recorded_experts(experience)
        experience.policy_version = collected.version
        experience.is_stale = experience.policy_version != self.global_step
        if experience.contexts:
            experience.is_divisible = self.divides_episodes
            actions = F.sequence_sum(experience.chosen.long(), experience.lengths)
            experience.actions_per_completion = float(actions.sum() / actions.count_nonzero().clamp(min=1))
        experience = self._shape_scores(experience)
        experience = self.select_completions(experience)

        self._refresh_reference_if_due(number)
        experience = self._add_logprobs(experience, several_steps=steps > 1)
        experience = self._add_kl(experience)

        experience = experience.replace(forwarded=torch.ones(len(experience), dtype=torch.bool))
        prepared = self.prepare(experience)
        require(
            isinstance(prepared, Experience), "`prepare` must return the experience: `return experience.replace(...)`."
        )
        self._track_mean_and_std("advantage", vars(prepared).get("advantages"), prepared.mask)
        self._track_mean_and_std("return", vars(prepared).get("returns"), prepared.mask)
        return prepared.finite_where_masked()

    @property
    def divides_episodes(self) -> bool:
        return self.has_token_losses and not self._pools_tokens()

    def _pools_tokens(self) -> bool:
        """Return whether an option makes a token's loss depend on the other tokens of its completion."""
        return bool(self.router_aux_loss_coef)

    def _shape_scores(self, experience: Experience) -> Experience:
        """Clip, normalise and penalise the scores, and mask the completions that the loss leaves out."""
        scores = self.shaper(experience.scores, experience.truncated)
        in_loss = torch.ones(len(experience), dtype=torch.bool)
        if self.needs_reward:
            in_loss &= ~scores.isnan()
        if self.mask_truncated:
            in_loss &= ~experience.truncated
        return experience.replace(scores=scores, mask=experience.mask & experience.per_token(in_loss))

    def select_completions(self, experience: Experience) -> Experience:
        """Return the completions of a scored round to train on. No network has read any of them yet."""
        return experience

    def _refresh_reference_if_due(self, earlier_rounds: int) -> None:
        if not (self.reference and self.reference_refresh):
            return
        if earlier_rounds > 0 and earlier_rounds % self.reference_refresh == 0:
            finish_prefetch(self.trainer)
            self.reference.refresh(self.policy)

    def _add_logprobs(self, experience: Experience, *, several_steps: bool) -> Experience:
        """Add `old_logprobs` and `reference_logprobs`. The policy runs only if the sampler's log-probs will not do."""
        if experience.sampler_logprobs is None:
            require(not self.importance_cap, "`importance_cap` needs a `sampler` that gives `logprobs`.")
            require(not experience.is_stale, "A round from earlier weights needs the `sampler`'s `logprobs`.")
        runs_policy = self._must_compute_old_logprobs(experience, several_steps=several_steps)
        runs_reference = self.reference is not None and self.kl.anchor == "reference"

        def passes(batch: Batch) -> dict[str, Tensor]:
            results = {}
            if runs_reference:
                results["reference_logprobs"] = self.reference(batch).logprobs
            if runs_policy:
                compared = None
                if self.kl.in_reward and self.kl.is_full:
                    compared = self.reference.distribution(batch)
                output = self.policy(batch, kl_to=compared)
                results["old_logprobs"] = output.logprobs
                results["kl"] = output.kl
            return results

        if experience.is_stale:
            experience = experience.replace(old_logprobs=None)
        else:
            experience = experience.replace(old_logprobs=experience.sampler_logprobs)
        if runs_policy or runs_reference:
            return self.measure(experience, passes)
        return experience

    def _must_compute_old_logprobs(self, experience: Experience, *, several_steps: bool) -> bool:
        """Return whether the policy must make a pass over the round before it is trained on."""
        if experience.sampler_logprobs is None or (self.kl.in_reward and self.kl.is_full):
            return True
        if self._are_sampler_logprobs_exact(experience):
            return False
        if several_steps or self.kl.in_reward:
            return True
        # The round has one step, whose own forward pass gives the old log-probs. A pass before it is needed only by
        # `kl_target`, which adapts before the step, and by a subclass whose `prepare` may read `old_logprobs`.
        if self.kl.target and (self.tasks or experience.is_stale):
            return True
        return experience.is_stale and not self.allows_shortcuts

    def _are_sampler_logprobs_exact(self, experience: Experience) -> bool:
        """Return whether the sampler's log-probs are what the policy would compute now."""
        if experience.is_stale or not self.collector.backends.builtin:
            return False
        if self.tasks:  # The sampler's rounding may depend on which tool answered first, and the weights must not.
            return False
        if self.trainer.precision != "32-true":
            return False
        return computes_in_fp32(self.policy)

    def _add_kl(self, experience: Experience) -> Experience:
        """Log the round's KL, adapt the coefficient, and set `kl` to the estimate that goes into the reward."""
        old_logprobs = experience.old_logprobs
        if experience.reference_logprobs is not None and old_logprobs is not None:
            nats = _nats_to_reference(experience, old_logprobs)
            self.kl.begin_round(float(nats.nanmean()), int(nats.isfinite().sum()))
            self.track("kl/reference", nats)
        if self.kl.coef:
            self.track("kl/coef", self.kl.coef)
        if not self.kl.in_reward:
            return experience.replace(kl=None)
        estimate = self.kl.estimate(old_logprobs, experience.reference_logprobs, experience.kl)
        return experience.replace(kl=estimate.where(experience.chosen, 0))

    def prepare(self, experience: Experience) -> Experience:
        """Add what `training_step` needs, such as `advantages`. It gets the whole round, on the host."""
        return experience

    def shaped_rewards(self, experience: Experience, previous: Tensor | None = None) -> Tensor:
        """Return (T,) rewards: per-token rewards in place, the rest of each score on its last token, less any KL.

        They add up to the score over each completion. With `experience.previous_tokens()` as `previous`, they do so
        along each branch of an agent's episode instead, as a return needs.
        """
        scores = experience.scores.nan_to_num(0)
        if previous is None:
            ends = F.last_tokens(experience.lengths)
            remainder = scores - F.sequence_sum(experience.token_rewards, experience.lengths)
        else:
            ends = F.branch_ends(previous)
            remainder = (experience.per_token(scores) - F.sums_along_branches(experience.token_rewards, previous))[ends]
        rewards = experience.token_rewards.index_add(0, ends, remainder)
        if experience.kl is None:
            return rewards
        return rewards - self.kl.coef * experience.kl

    def _track_mean_and_std(self, name: str, values: Tensor | None, mask: Tensor) -> None:
        """Log statistics of a field that `prepare` may have added, if it has a value for each token."""
        if values is None or len(values) != len(mask):
            return
        self.track(f"{name}/mean", values, mask)
        if mask.any():
            self.track(f"{name}/std", values[mask].std(correction=0))
        else:
            self.track(f"{name}/std", torch.nan)

    def loss_weights(self, step: Experience) -> Tensor:
        """Return each token's share of one optimizer step's loss, with shape (T,)."""
        return F.loss_weights(step.mask, step.lengths, self.aggregation, self.sampling.token_limit)

    # For each micro-batch: the parts of `training_step`

    def evaluate(self, batch: Batch) -> tuple[PolicyOutput, Tensor]:
        """Run the policy, and return its output and the old log-probs.

        This also logs the standard diagnostics, and feeds the limits `early_stop_kl` and `max_ratio`.
        """
        output = self.policy.routed(batch, kl_to=self.compared_distribution(batch))
        track_routing(self, batch, output)
        logprobs = output.logprobs.detach()
        old_logprobs = logprobs if batch.is_only_step else batch.old_logprobs
        if batch.old_logprobs is None and batch.reference_logprobs is not None and not batch.filler:
            # This is the policy's only pass over a stale round, so `make_experience` could not log the KL.
            self._track_kl_in_batch(batch, old_logprobs)
        ratio = (logprobs - old_logprobs).clamp(max=MAX_LOG_RATIO).exp()
        kl_to_old_policy = F.kl_k3(old_logprobs, logprobs)
        self._step_limits.add(ratio, kl_to_old_policy, batch.mask)
        self.track("policy/entropy", output.entropy, batch.mask)
        self.track("policy/ratio", ratio, batch.mask)
        self.track("kl/old_policy", kl_to_old_policy, batch.mask)
        if batch.sampler_logprobs is not None and not batch.policy_lag:
            self.track("policy/sampler_gap", (logprobs - batch.sampler_logprobs).abs(), batch.mask)
        return output, old_logprobs

    def _track_kl_in_batch(self, batch: Batch, logprobs: Tensor) -> None:
        if batch.is_divisible:  # A row may be part of a completion, so the mean is taken over tokens, and scaled.
            self.track("kl/reference", _token_kl(batch, logprobs) * batch.actions_per_completion, batch.chosen)
        else:
            self.track("kl/reference", _nats_to_reference(batch, logprobs))

    def compared_distribution(self, batch: Batch) -> Compared:
        """Return the distribution that `evaluate` measures its output's `kl` against, or None."""
        if self.kl.in_loss and self.kl.is_full:
            return self.reference.distribution(batch)
        return None

    def sampler_weights(self, batch: Batch, old_logprobs: Tensor) -> Tensor | float:
        """Return the (T,) importance weights that correct the policy loss for a sampler that differs, or else 1."""
        cap = self.importance_cap
        if not cap and batch.is_stale:
            cap = _IMPORTANCE_CAP_WHEN_STALE
        if not cap or batch.sampler_logprobs is None:
            return 1.0
        weights = F.importance_weights(old_logprobs, batch.sampler_logprobs, cap=cap)
        self.track("importance/mean", weights, batch.mask)
        self.track("importance/spread", (weights - 1).abs(), batch.mask)
        self.track("importance/capped", old_logprobs - batch.sampler_logprobs > math.log(cap), batch.mask)
        return weights

    def _clipped_loss(self, batch: Batch, logprobs: Tensor, old_logprobs: Tensor, clipping: Clipping) -> Tensor:
        """Log and return PPO's (T,) policy loss on `batch.advantages`, with importance weights."""
        loss, clipped = clipping.loss(logprobs - old_logprobs, batch.advantages)
        loss = loss * self.sampler_weights(batch, old_logprobs)
        self.track("loss/policy", loss, batch.mask)
        self.track("policy/clip_fraction", clipped, batch.mask)
        return loss

    def regularizer(self, batch: Batch, output: PolicyOutput, old_logprobs: Tensor) -> Tensor | float:
        """Return the (T,) sum of any KL loss and auxiliary router loss, less any entropy bonus."""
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

    # Checkpoints

    def run_state(self) -> dict[str, Any]:
        """Return the plain values that a resumed run needs. A subclass adds its own."""
        return super().run_state() | {"kl": self.kl.state_dict(), "scores": self.shaper.state_dict()}

    def load_run_state(self, state: Mapping[str, Any]) -> None:
        """Restore what `run_state` returned."""
        super().load_run_state(state)
        self.kl.load_state_dict(state["kl"])
        self.shaper.load_state_dict(state["scores"])


def _check_options(options: OnPolicyOptions) -> None:
    require_number("entropy_coef", options["entropy_coef"])
    require_number("router_aux_loss_coef", options["router_aux_loss_coef"])
    require_choice("aggregation", options["aggregation"], get_args(Aggregation))
    if options["reward_clip"] is not None:
        require_number("reward_clip", options["reward_clip"], positive=True)
    if options["importance_cap"] is not None:
        require_number("importance_cap", options["importance_cap"], positive=True)
    if options["reference_refresh"] is not None:
        require_count("reference_refresh", options["reference_refresh"])


def _token_kl(experience: Experience, logprobs: Tensor) -> Tensor:
    """Return each token's estimate of the KL to the reference, with shape (T,)."""
    assert experience.reference_logprobs is not None
    token_kl = F.kl_k1(logprobs, experience.reference_logprobs)
    if experience.is_stale and experience.sampler_logprobs is not None:
        # Without importance weights, the estimate on samples of earlier weights is far too low.
        token_kl = token_kl * (logprobs - experience.sampler_logprobs).clamp(max=MAX_LOG_RATIO).exp()
    return token_kl


def _nats_to_reference(experience: Experience, logprobs: Tensor) -> Tensor:
    """Return each completion's KL to the reference, with shape (N,). It is NaN after an environment error."""
    action_mask = experience.chosen
    nats = F.sequence_sum(_token_kl(experience, logprobs).where(action_mask, 0), experience.lengths)
    has_actions = F.sequence_sum(action_mask.long(), experience.lengths) > 0
    return nats.where(has_actions, torch.nan)
