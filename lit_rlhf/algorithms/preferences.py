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
_LENGTH_NORMALIZED = ("simpo", "orpo")
_WITH_SFT: tuple[PairLoss, ...] = ("cpo", "orpo")  # Their papers add the chosen reply's cross-entropy.


class PreferenceLoss:
    """A weighted mix of losses on pairs. Each argument but `defaults` is `DPO`'s option of the same name."""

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
        self.mix = _parse_mix(loss)
        require_number("beta", self.beta, positive=True)
        require_number("label_smoothing", label_smoothing)
        require(label_smoothing < 0.5, "`label_smoothing` must be below 0.5, at which a label says nothing.")
        require_number("sft_coef", sft_coef or 0.0)
        require_number("simpo_gamma", simpo_gamma)

    @property
    def beta(self) -> float:
        """The `beta` of the first loss in the mix."""
        return self._beta_of(next(iter(self.mix)))

    def _beta_of(self, name: PairLoss) -> float:
        if self._given_beta is not None:
            return self._given_beta
        if name == "simpo":
            return self._defaults.simpo_beta
        return DEFAULT_BETA

    @property
    def needs_reference(self) -> bool:
        return not self.mix.keys() <= _REFERENCE_FREE

    def require_use_of_reference(self) -> None:
        """Refuse the options of a reference model if no loss in the mix reads one."""
        require(self.needs_reference, f"`loss: {self.loss}` has no use for a reference.")

    def __call__(self, batch: Batch, logprobs: Tensor, reference_logprobs: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each pair's loss, and the (N,) rewards that the policy implies under the first loss of the mix."""
        rewards = {name: self._implied_rewards(name, batch, logprobs, reference_logprobs) for name in self.mix}
        weighted_losses = []
        for name, weight in self.mix.items():
            chosen, rejected = split_pairs(batch, rewards[name])
            weighted_losses.append(weight * self._pair_losses(name, chosen, rejected))
        losses = sum(weighted_losses)

        sft_coef = self.sft_coef
        if sft_coef is None:
            sft_coef = sum(self.mix.get(name, 0.0) for name in _WITH_SFT)
        chosen_cross_entropy, _ = split_pairs(batch, F.sequence_mean(-logprobs, batch.lengths, batch.mask))
        return losses + sft_coef * chosen_cross_entropy, next(iter(rewards.values()))

    def _implied_rewards(
        self, name: PairLoss, batch: Batch, logprobs: Tensor, reference_logprobs: Tensor | None
    ) -> Tensor:
        """Return the (N,) rewards that one loss reads from the policy's log-probs."""
        beta = self._beta_of(name)
        token_rewards = logprobs
        if reference_logprobs is not None and name not in _REFERENCE_FREE:
            token_rewards = logprobs - reference_logprobs
        if not self.length_normalized and name not in _LENGTH_NORMALIZED:
            return beta * F.sequence_sum(token_rewards.where(batch.mask, 0), batch.lengths)
        means = F.sequence_mean(token_rewards, batch.lengths, batch.mask)
        if name == "orpo":
            return beta * F.log_odds(means)
        return beta * means

    def _pair_losses(self, name: PairLoss, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Return one loss for each pair, from the implied rewards of its two replies."""
        beta = self._beta_of(name)
        margins = chosen - rejected
        smoothed = partial(F.smoothed, label_smoothing=self.label_smoothing)
        match name:
            case "hinge":
                return smoothed(F.hinge_loss, margins)
            case "ipo":
                return smoothed(partial(F.ipo_loss, beta=beta), margins)
            case "bco_pair":
                return smoothed(F.sigmoid_loss, chosen) + smoothed(F.sigmoid_loss, -rejected)
            case "simpo":
                return smoothed(F.sigmoid_loss, margins - self.simpo_gamma)
            case "orpo":  # Its `beta` weighs the term, and is no part of the odds.
                return beta * smoothed(F.sigmoid_loss, margins / beta)
        return smoothed(F.sigmoid_loss, margins)


def _parse_mix(loss: PairLoss | Mapping[PairLoss, float]) -> dict[PairLoss, float]:
    """Return the weight of each loss that the option `loss` names."""
    require(isinstance(loss, str | Mapping), "`loss` takes a name, or a dict with a weight for each of several.")
    mix = dict(loss) if isinstance(loss, Mapping) else {loss: 1.0}
    for name, weight in mix.items():
        require_choice("loss", name, get_args(PairLoss))
        require_number(f"loss.{name}", weight)
    require(any(mix.values()), "`loss` is empty, or has only weights of 0.")
    return mix


def split_pairs(batch: Batch, values: Tensor) -> tuple[Tensor, Tensor]:
    """Split (N,) values into those of the chosen replies and those of the rejected ones, which alternate."""
    if batch.filler:  # It has one row, which stands for both replies.
        chosen, rejected = values.expand(2, 1)
    else:
        chosen, rejected = values.view(-1, 2).T
    return chosen, rejected


def pair_metrics(batch: Batch, rewards: Tensor, prefix: str = "reward") -> dict[str, Tensor]:
    """Return each pair's rewards, margin and accuracy. A tie counts as wrong, and so does NaN."""
    chosen, rejected = split_pairs(batch, rewards)
    metrics = {"chosen": chosen, "rejected": rejected, "margin": chosen - rejected, "accuracy": chosen > rejected}
    return {f"{prefix}/{name}": values for name, values in metrics.items()}


def reduce_examples(module: PolicyModule, batch: Batch, losses: Tensor, metrics: Mapping[str, Tensor]) -> Tensor:
    """Reduce one loss per example to the scalar that `training_step` returns, and log it with the `metrics`."""
    example_weights = F.sequence_sum(batch.weights, batch.lengths).view(len(losses), -1).sum(1)
    in_loss = example_weights > 0
    for name, values in {"loss/mean": losses, **metrics}.items():
        module.track(name, values, in_loss)
    return (torch.where(in_loss, losses, 0) * example_weights).sum()
