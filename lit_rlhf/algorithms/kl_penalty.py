"""How strongly the policy is held to its reference, and by which estimate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from torch import Tensor

from lit_rlhf.errors import require, require_choice, require_count, require_number
from lit_rlhf.functional import adapt_kl_coef, kl_abs, kl_k1, kl_k2, kl_k3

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
