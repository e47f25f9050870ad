"""The bounds on the probability ratio, which PPO and GRPO share."""

from dataclasses import dataclass

from torch import Tensor

from lit_rlhf.errors import require, require_number
from lit_rlhf.functional import clipped_policy_loss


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
