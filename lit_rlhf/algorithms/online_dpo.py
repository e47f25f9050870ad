"""DPO on pairs of the policy's own samples (Guo et al. 2024)."""

from typing import Unpack

import torch
from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.on_policy import OnPolicyModule
from lit_rlhf.algorithms.options import OnlineOptions, OnlineReferenceOptions, PairLossOptions
from lit_rlhf.algorithms.preferences import PreferenceLoss, pair_metrics, reduce_examples
from lit_rlhf.core.errors import require
from lit_rlhf.core.options import option_group, options_of, read_only, with_options
from lit_rlhf.datamodules.experience import experience_data
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.rewards.scorer import RewardSpec


@option_group
class OnlineDPOOptions(PairLossOptions, OnlineOptions, OnlineReferenceOptions, total=False):
    """The options that `OnlineDPO` shares with other algorithms. It has no KL penalty, and only ranks scores."""


@with_options
class OnlineDPO(OnPolicyModule):
    """The best completion of each group is preferred to the worst. A zero-variance group gives no pair.

    Loss options:
        mask_truncated: Make no pair of a completion that ran out of tokens.
    """

    completions_together = 2
    allows_shortcuts = True

    beta = read_only("_pair_loss.beta")
    label_smoothing = read_only("_pair_loss.label_smoothing")
    sft_coef = read_only("_pair_loss.sft_coef")

    def __init__(
        self,
        policy: str | nn.Module,
        reward: RewardSpec | None = None,
        *,
        group_size: int = 2,
        **given: Unpack[OnlineDPOOptions],
    ) -> None:
        options = OnlineDPOOptions(**given)
        super().__init__(policy, reward, group_size=group_size, **options_of(OnPolicyModule, options))
        require(group_size > 1, "`group_size` must be at least 2: a pair is two completions of one prompt.")
        self._pair_loss = PreferenceLoss(**options_of(PreferenceLoss, options), defaults=self._defaults)
        if options["reference"] is not None or options["reference_refresh"] is not None:
            self._pair_loss.require_use_of_reference()

    @property
    def needs_reference(self) -> bool:
        return self._pair_loss.needs_reference

    def attach(self) -> None:
        super().attach()
        if self.trainer.state.fn != "fit":
            return
        data = experience_data(self.trainer)
        if hasattr(data, "updates_per_round"):
            require(
                data.updates_per_round <= data.prompts_per_round,
                "`updates_per_round` cannot exceed `prompts_per_round`, since each prompt gives one pair.",
            )

    def select_completions(self, experience: Experience) -> Experience:
        """Return each group's best and worst completion, in that order. Those of a zero-variance group are masked."""
        scores = experience.scores.where(_has_tokens_in_loss(experience), torch.nan)
        rows = F.best_and_worst(scores, experience.groups).flatten()
        pairs = experience.select(rows)
        pairs.together = self.completions_together
        has_preference = ~F.tied(scores, experience.groups)[rows]
        return pairs.replace(mask=pairs.mask & pairs.per_token(has_preference))

    def prepare(self, experience: Experience) -> Experience:
        if not self.allows_shortcuts:
            return experience
        return experience.replace(forwarded=_has_tokens_in_loss(experience))

    def loss_weights(self, step: Experience) -> Tensor:
        return F.loss_weights(step.mask, step.lengths, "sequence")

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        output, old_logprobs = self.evaluate(batch)
        losses, rewards = self._pair_loss(batch, output.logprobs, batch.reference_logprobs)
        loss = reduce_examples(self, batch, losses, pair_metrics(batch, rewards, "pair"))
        return loss + (batch.weights * self.regularizer(batch, output, old_logprobs)).sum()


def _has_tokens_in_loss(experience: Experience) -> Tensor:
    """Return for each completion whether any of its tokens is unmasked, with shape (N,)."""
    return F.sequence_sum(experience.mask.long(), experience.lengths) > 0
