"""What keeps a policy's update in bounds: ratio clipping, the KL penalty, limits on steps and scaled scores."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from lit_rlhf.core.errors import require, require_choice, require_count, require_number
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import Batch
from lit_rlhf.functional import adapt_kl_coef, clipped_policy_loss, kl_abs, kl_k1, kl_k2, kl_k3
from lit_rlhf.models.policy import Policy, PolicyOutput
from lit_rlhf.modules.base import PolicyModule, Veto

Estimator = Literal["k1", "k2", "k3", "abs", "full"]

_ONE_SAMPLE_ESTIMATORS = {"k1": kl_k1, "k2": kl_k2, "k3": kl_k3, "abs": kl_abs}
_OUTLIER_GAP = 100  # An outlier is over this many times as far from the centre as any nearer score.
_OUTLIER_SCORE = 10.0  # An outlier is normalised to this many standard deviations.


@dataclass(frozen=True)
class Clipping:
    """The bounds on the probability ratio in PPO's loss. Each field is the module's option of the same name."""

    clip: float
    clip_high: float | None
    dual_clip: float | None
    ratio_cap: float | None

    def __post_init__(self) -> None:
        require_number("clip", self.clip, positive=True)
        if self.clip_high is not None:
            require_number("clip_high", self.clip_high, positive=True)
        for name, bound in (("dual_clip", self.dual_clip), ("ratio_cap", self.ratio_cap)):
            if bound is not None:
                require_number(name, bound, positive=True)
                require(bound > 1, f"`{name}` bounds a ratio, so it must be above 1.")

    def loss(self, log_ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's loss, and whether it was clipped."""
        return clipped_policy_loss(log_ratio, advantages, **vars(self))


@dataclass
class KLPenalty:
    """The KL term and its adaptive coefficient. Each field is the module's option of the same name after `kl_`."""

    coef: float
    estimator: Estimator
    place: str  # the option `kl_in`
    anchor: str  # the option `kl_to`
    target: float | None
    horizon: int
    clamp: float | None

    def __post_init__(self) -> None:
        require_number("kl_coef", self.coef)
        require_choice("kl_estimator", self.estimator, get_args(Estimator))
        require_choice("kl_in", self.place, ("loss", "reward"))
        require_choice("kl_to", self.anchor, ("reference", "sampler"))
        require_count("kl_horizon", self.horizon)
        if self.clamp is not None:
            require_number("kl_clamp", self.clamp, positive=True)
        if self.target is not None:
            require_number("kl_target", self.target, positive=True)
            require(
                self.coef and self.anchor == "reference",
                "`kl_target` needs a `kl_coef` above 0, and `kl_to: reference`.",
            )
        require(
            not (self.in_reward and self.anchor == "sampler"),
            "KL to the sampling policy is 0 when rewards are computed: with `kl_to: sampler`, set `kl_in: loss`.",
        )
        self.initial_coef = self.coef
        self._last_round: tuple[float, int] | None = None  # its mean KL, and its number of completions

    @property
    def in_loss(self) -> bool:
        return self.coef > 0 and self.place == "loss"

    @property
    def in_reward(self) -> bool:
        return self.coef > 0 and self.place == "reward"

    @property
    def is_full(self) -> bool:
        """Whether the KL is exact, over the whole vocabulary."""
        return self.estimator == "full"

    @property
    def needs_model(self) -> bool:
        """Whether a reference must be loaded. A one-sample estimate to the sampling policy needs only old log-probs."""
        return self.coef > 0 and (self.anchor == "reference" or self.is_full)

    def estimate(self, logprobs: Tensor, anchor_logprobs: Tensor | None, full_kl: Tensor | None) -> Tensor:
        """Return each token's KL term. The estimator "full" reads `full_kl`, and the others `anchor_logprobs`."""
        if self.is_full:
            assert full_kl is not None
            kl = full_kl
        else:
            assert anchor_logprobs is not None
            kl = _ONE_SAMPLE_ESTIMATORS[self.estimator](logprobs, anchor_logprobs)
        if self.clamp is None:
            return kl
        return kl.clamp(-self.clamp, self.clamp)

    def begin_round(self, kl: float, completions: int) -> None:
        """Adapt the coefficient to the previous round's KL, and record this round's. It then holds for the round."""
        if self.target is not None and self._last_round is not None:
            last_kl, last_completions = self._last_round
            self.coef = adapt_kl_coef(
                self.coef, last_kl, target=self.target, completions=last_completions, horizon=self.horizon
            )
        self._last_round = (kl, completions)

    def state_dict(self) -> dict[str, Any]:
        return {"coef": self.coef, "initial_coef": self.initial_coef, "last_round": self._last_round}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the adapted coefficient, unless the resumed run was given another `kl_coef`."""
        if state["initial_coef"] == self.initial_coef:
            self.coef = state["coef"]
            self._last_round = state["last_round"]


@dataclass
class StepLimits:
    """Drops optimizer steps once the policy has moved too far. Each field is the module's option of the same name."""

    early_stop_kl: float | None
    max_ratio: float | None

    def __post_init__(self) -> None:
        if self.early_stop_kl is not None:
            require_number("early_stop_kl", self.early_stop_kl, positive=True)
        if self.max_ratio is not None:
            require_number("max_ratio", self.max_ratio, positive=True)
        self._sums: Tensor | None = None  # over the step so far: the ratio, the KL to the old policy, and the tokens

    def reset(self) -> None:
        self._sums = None

    def add(self, ratio: Tensor, kl: Tensor, mask: Tensor) -> None:
        """Count a micro-batch's (T,) ratios and KL estimates toward the current step."""
        sums = torch.stack([ratio, kl, torch.ones_like(ratio)]).where(mask, 0).sum(1)
        if self._sums is None:
            self._sums = sums
        else:
            self._sums = self._sums + sums

    def veto(self, ranks: Ranks) -> Veto:
        """End the step, and return whether its means over all ranks exceed a limit."""
        sums = self._sums
        self.reset()
        if sums is None or not (self.early_stop_kl or self.max_ratio):
            return False
        totals = ranks.sum(sums)
        num_tokens = totals[2].clamp(min=1)
        mean_ratio, mean_kl, _ = (totals / num_tokens).tolist()
        if self.early_stop_kl and mean_kl > self.early_stop_kl:
            return "round"
        return bool(self.max_ratio and mean_ratio > self.max_ratio)


def require_routers(policy: Policy, coefficient: float) -> None:
    """Refuse a router loss for a policy that is no mixture of experts."""
    require(
        policy.has_experts or not coefficient,
        f"`router_aux_loss_coef` is for a mixture of experts, but {type(policy.model).__name__} has no router.",
    )


def track_routing(module: PolicyModule, batch: Batch, output: PolicyOutput) -> None:
    """In training, log the load-balancing loss of a mixture of experts and count the tokens that each expert got."""
    if output.routing is not None and module.attached_trainer and module.trainer.training:
        module.track("loss/router_aux", output.routing.balance_loss, batch.mask)
        module.meters[True].count_routed(output.routing.counts)


def router_loss(output: PolicyOutput, coefficient: float) -> Tensor | float:
    """Return the weighted (T,) load-balancing loss of a mixture of experts, or 0 if there is none."""
    if coefficient and output.routing is not None:
        return coefficient * output.routing.balance_loss
    return 0.0


class ScoreShaper:
    """Normalises, then clips, then penalises truncation. Unscored completions stay NaN and count for nothing.

    Args:
        clip: Scores are kept within plus and minus this.
        normalize: Subtract the mean and divide by the standard deviation of all scores so far, this round's included.
        missing_eos_penalty: This is subtracted from the score of a completion that ran out of tokens.
    """

    def __init__(self, *, clip: float | None = None, normalize: bool = False, missing_eos_penalty: float = 0.0) -> None:
        if clip is not None:
            require_number("clip", clip, positive=True)
        require_number("missing_eos_penalty", missing_eos_penalty)
        self.clip = clip
        self.normalize = normalize
        self.missing_eos_penalty = missing_eos_penalty
        self._count = 0
        self._mean = 0.0
        self._squares = 0.0  # This is the sum of the squared distances from the mean.

    def __call__(self, totals: Tensor, truncated: Tensor) -> Tensor:
        """Return the shaped scores. With `normalize`, this also updates the running statistics."""
        scores = totals
        if self.normalize:
            scores = self._normalized(scores)
        if self.clip is not None:
            scores = scores.clamp(-self.clip, self.clip)
        return scores - self.missing_eos_penalty * truncated.to(scores)

    def state_dict(self) -> dict[str, float]:
        return {"count": self._count, "mean": self._mean, "squares": self._squares}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._count = int(state["count"])
        self._mean = state["mean"]
        self._squares = state["squares"]

    @property
    def _std(self) -> float:
        return math.sqrt(self._squares / max(self._count, 1))

    def _normalized(self, totals: Tensor) -> Tensor:
        """Add the scores to the running statistics, and return them normalised.

        Outliers stay out of the statistics, where one of them would flatten every later score.
        """
        scored = totals[~totals.isnan()].tolist()
        outliers = self._outliers(scored)
        self._update_statistics([score for score in scored if score not in outliers])
        # While all scores are equal, centring leaves only rounding errors, which must not be magnified.
        is_varied = self._std > 1e-6 * abs(self._mean)
        scores = (totals - self._mean) / self._std if is_varied else totals * 0
        for outlier in outliers:
            scores[totals == outlier] = math.copysign(_OUTLIER_SCORE, outlier - self._mean)
        return scores

    def _outliers(self, scores: list[float]) -> set[float]:
        """Return the scores that a wide gap separates from all the others, unless they are most of the round."""
        if not scores:
            return set()
        centre = self._mean
        if self._count == 0:  # There is no mean yet, so take the score of median size.
            centre = sorted(scores, key=abs)[(len(scores) - 1) // 2]
        by_distance = sorted(scores, key=lambda score: abs(score - centre))
        max_outliers = max(1, len(scores) // 2)
        spread = max(1.0, abs(centre), self._std)
        for index, score in enumerate(by_distance):
            distance = abs(score - centre)
            if len(scores) - index <= max_outliers and distance > _OUTLIER_GAP * spread:
                return set(by_distance[index:])
            spread = max(spread, distance)
        return set()

    def _update_statistics(self, scores: list[float]) -> None:
        """Update the running mean and variance by Welford's algorithm."""
        for score in scores:
            self._count += 1
            distance = score - self._mean
            self._mean += distance / self._count
            self._squares += distance * (score - self._mean)
