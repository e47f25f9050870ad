"""The loss of preference pairs, which DPO, its online form and reward modelling share."""

from collections.abc import Mapping
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor

from lit_rlhf import functional as F
from lit_rlhf.core.defaults import DEFAULT_BETA, Defaults
from lit_rlhf.core.errors import require, require_choice, require_number
from lit_rlhf.experience import Batch
from lit_rlhf.modules.base import PolicyModule

PairLoss = Literal["sigmoid", "ipo", "hinge", "bco_pair", "cpo", "simpo", "orpo"]
_REFERENCE_FREE = {"cpo", "simpo", "orpo"}
_WITH_SFT = ("cpo", "orpo")  # whose papers add the chosen reply's cross-entropy


class PreferenceLoss:
    """Each argument but the last is `DPO`'s setting of the same name."""

    def __init__(
        self,
        loss: PairLoss | Mapping[PairLoss, float],
        beta: float | None,
        label_smoothing: float,
        sft_coef: float | None,
        length_normalized: bool,
        simpo_gamma: float,
        defaults: Defaults,
    ) -> None:
        self.loss = loss
        self.label_smoothing = label_smoothing
        self.sft_coef = sft_coef
        self.length_normalized = length_normalized
        self.simpo_gamma = simpo_gamma
        self._given_beta = beta
        self._defaults = defaults
        require(
            isinstance(self.loss, str | Mapping), "`loss` takes a name, or a dict with a weight for each of several."
        )
        self.mix: dict[str, float] = {**self.loss} if isinstance(self.loss, Mapping) else {self.loss: 1.0}  # type: ignore[dict-item]
        for name, weight in self.mix.items():
            require_choice("loss", name, get_args(PairLoss))
            require_number(f"loss.{name}", weight)
        require(any(self.mix.values()), "`loss` is empty, or has only weights of 0.")
        require_number("beta", self.beta, positive=True)
        require_number("label_smoothing", self.label_smoothing)
        require(self.label_smoothing < 0.5, "`label_smoothing` must be below 0.5, at which a label says nothing.")
        require_number("sft_coef", self.sft_coef or 0.0)
        require_number("simpo_gamma", self.simpo_gamma)

    @property
    def beta(self) -> float:
        """The `beta` of the first loss in the mix."""
        return self._beta_of(next(iter(self.mix)))

    @beta.setter
    def beta(self, value: float | None) -> None:
        self._given_beta = value

    def _beta_of(self, name: str) -> float:
        if self._given_beta is not None:
            return self._given_beta
        return self._defaults.simpo_beta if name == "simpo" else DEFAULT_BETA

    @property
    def needs_reference(self) -> bool:
        return not self.mix.keys() <= _REFERENCE_FREE

    def require_use_of(self, reference: object) -> None:
        require(self.needs_reference or reference is None, f"`loss: {self.loss}` has no use for a reference.")

    def __call__(self, batch: Batch, logprobs: Tensor, reference_logprobs: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each pair's loss, and the (N,) rewards that the policy implies under the first loss of the mix."""
        rewards = {name: self._rewards(name, batch, logprobs, reference_logprobs) for name in self.mix}
        losses = sum(weight * self._loss(name, *sides(batch, rewards[name])) for name, weight in self.mix.items())
        sft_coef = sum(self.mix.get(name, 0.0) for name in _WITH_SFT) if self.sft_coef is None else self.sft_coef
        cross_entropy, _ = sides(batch, F.sequence_mean(-logprobs, batch.lengths, batch.mask))
        return losses + sft_coef * cross_entropy, next(iter(rewards.values()))

    def _rewards(self, name: str, batch: Batch, logprobs: Tensor, reference_logprobs: Tensor | None) -> Tensor:
        beta = self._beta_of(name)
        by_token = logprobs if reference_logprobs is None or name in _REFERENCE_FREE else logprobs - reference_logprobs
        if not self.length_normalized and name not in ("simpo", "orpo"):
            return beta * F.sequence_sum(by_token.where(batch.mask, 0), batch.lengths)
        means = F.sequence_mean(by_token, batch.lengths, batch.mask)
        return beta * (F.log_odds(means) if name == "orpo" else means)

    def _loss(self, name: str, chosen: Tensor, rejected: Tensor) -> Tensor:
        beta = self._beta_of(name)
        margins, smoothed = chosen - rejected, partial(F.smoothed, label_smoothing=self.label_smoothing)
        match name:
            case "hinge":
                return smoothed(F.hinge_loss, margins)
            case "ipo":
                return smoothed(partial(F.ipo_loss, beta=beta), margins)
            case "bco_pair":
                return smoothed(F.sigmoid_loss, chosen) + smoothed(F.sigmoid_loss, -rejected)
            case "simpo":
                return smoothed(F.sigmoid_loss, margins - self.simpo_gamma)
            case "orpo":  # its `beta` weighs the term, and is no part of the odds
                return beta * smoothed(F.sigmoid_loss, margins / beta)
        return smoothed(F.sigmoid_loss, margins)


def sides(batch: Batch, values: Tensor) -> tuple[Tensor, Tensor]:
    """(N,) to the chosen replies' and the rejected ones'."""
    chosen, rejected = values.expand(2, 1) if batch.filler else values.view(-1, 2).T
    return chosen, rejected


def pair_metrics(batch: Batch, rewards: Tensor, prefix: str = "reward") -> dict[str, Tensor]:
    """A tie loses, and so does NaN."""
    chosen, rejected = sides(batch, rewards)
    metrics = {"chosen": chosen, "rejected": rejected, "margin": chosen - rejected, "accuracy": chosen > rejected}
    return {f"{prefix}/{name}": values for name, values in metrics.items()}


def reduce_examples(module: PolicyModule, batch: Batch, losses: Tensor, metrics: Mapping[str, Tensor]) -> Tensor:
    """From one loss per example to the scalar that `training_step` returns. Logs it, and the `metrics` too."""
    shares = F.sequence_sum(batch.weights, batch.lengths).view(len(losses), -1).sum(1)
    for name, values in {"loss/mean": losses, **metrics}.items():
        module.track(name, values, shares > 0)
    return (torch.where(shares > 0, losses, 0) * shares).sum()
