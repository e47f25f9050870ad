"""What keeps a policy's update in bounds: ratio clipping, the KL penalty, limits on a step and the router's loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from lit_rlhf.core.errors import require, require_choice, require_count, require_number
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import Batch
from lit_rlhf.functional import adapt_kl_coef, clipped_policy_loss, kl_abs, kl_k1, kl_k2, kl_k3
from lit_rlhf.models.policy import Policy, PolicyOutput, RoutedOutput
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.runtime.protocols import Veto


@dataclass(frozen=True)
class Clipping:
    clip: float
    clip_high: float | None
    dual_clip: float | None
    ratio_cap: float | None

    def __post_init__(self) -> None:
        for name, bound in vars(self).items():
            if bound is not None or name == "clip":
                require_number(name, bound, positive=True)
                require(name.startswith("clip") or bound > 1, f"`{name}` bounds a ratio, so it must be above 1.")

    def loss(self, log_ratio: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
        return clipped_policy_loss(log_ratio, advantages, **vars(self))


Estimator = Literal["k1", "k2", "k3", "abs", "full"]
_ESTIMATES = {"k1": kl_k1, "k2": kl_k2, "k3": kl_k3, "abs": kl_abs}


@dataclass
class KLPenalty:
    """Each field is the module's setting of the same name after `kl_`."""

    coef: float
    estimator: Estimator
    place: str  # `kl_in`
    anchor: str  # `kl_to`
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
            not (self.coef and self.anchor == "sampler" and self.place == "reward"),
            "KL to the sampling policy is 0 when rewards are computed: with `kl_to: sampler`, set `kl_in: loss`.",
        )
        self.initial_coef = self.coef
        self._last_round: tuple[float, int] | None = None  # its KL, and its completions

    @property
    def in_loss(self) -> bool:
        return self.coef > 0 and self.place == "loss"

    @property
    def in_reward(self) -> bool:
        return self.coef > 0 and self.place == "reward"

    @property
    def is_full(self) -> bool:
        return self.estimator == "full"

    @property
    def needs_model(self) -> bool:
        """One-sample estimates to the sampling policy need only the old log-probs."""
        return self.coef > 0 and (self.anchor == "reference" or self.is_full)

    def estimate(self, logprobs: Tensor, anchor_logprobs: Tensor | None, full: Tensor | None) -> Tensor:
        kl: Any = full if self.is_full else _ESTIMATES[self.estimator](logprobs, anchor_logprobs)  # type: ignore[arg-type]
        return kl if self.clamp is None else kl.clamp(-self.clamp, self.clamp)

    def begin_round(self, kl: float, completions: int) -> None:
        """A round keeps one coefficient, which answers to the round before it."""
        if self.target is not None and self._last_round is not None:
            seen, count = self._last_round
            self.coef = adapt_kl_coef(self.coef, seen, target=self.target, completions=count, horizon=self.horizon)
        self._last_round = (kl, completions)

    def state_dict(self) -> dict[str, Any]:
        return {"coef": self.coef, "initial_coef": self.initial_coef, "last_round": self._last_round}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["initial_coef"] == self.initial_coef:  # a new `kl_coef` wins over where the old one had moved
            self.coef, self._last_round = state["coef"], state["last_round"]


@dataclass
class StepLimits:
    early_stop_kl: float | None
    max_ratio: float | None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None:
                require_number(name, limit, positive=True)
        self.reset()

    def reset(self) -> None:
        self._sums: Tensor | None = None  # of the step so far: ratio, KL to the old policy, tokens

    def add(self, ratio: Tensor, kl: Tensor, mask: Tensor) -> None:
        sums = torch.stack([ratio, kl, torch.ones_like(ratio)]).where(mask, 0).sum(1)
        self._sums = sums if self._sums is None else self._sums + sums

    def veto(self, ranks: Ranks) -> Veto:
        sums, self._sums = self._sums, None
        if sums is None or not (self.early_stop_kl or self.max_ratio):
            return False
        totals = ranks.sum(sums)
        ratio, kl, _ = (totals / totals[2].clamp(min=1)).tolist()
        if self.early_stop_kl and kl > self.early_stop_kl:
            return "round"
        return bool(self.max_ratio and ratio > self.max_ratio)


def require_routers(policy: Policy, coefficient: float) -> None:
    require(
        policy.has_experts or not coefficient,
        f"`router_aux_loss_coef` is for a mixture of experts, but {type(policy.model).__name__} has no router.",
    )


def track_routing(module: PolicyModule, batch: Batch, output: PolicyOutput) -> None:
    if isinstance(output, RoutedOutput) and module.attached_trainer and module.trainer.training:
        module.track("loss/router_aux", output.routing.balance_loss, batch.mask)
        module.meters[True].count_routed(output.routing.counts)


def router_loss(output: PolicyOutput, coefficient: float) -> Tensor | float:
    """(T,)."""
    return coefficient * output.routing.balance_loss if coefficient and isinstance(output, RoutedOutput) else 0.0
