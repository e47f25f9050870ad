"""Direct Preference Optimization (Rafailov et al. 2023), and the variants that change its loss."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor, nn

from lit_rlhf.algorithms.offline import TextModule, split_key
from lit_rlhf.algorithms.options import PairLossOptions, ReferenceOptions, TextOptions
from lit_rlhf.algorithms.preferences import PreferenceLoss, pair_metrics
from lit_rlhf.core.options import option_group, options_of, read_only, with_options
from lit_rlhf.data.base import Example
from lit_rlhf.experience import Batch
from lit_rlhf.reading.examples import Pair


@option_group
class DPOOptions(PairLossOptions, TextOptions, ReferenceOptions, total=False):
    """The options of `DPO`."""


@with_options
class DPO(TextModule):
    """Fits preferences with the reward that the policy implies: `beta` times its log-ratio to a reference."""

    reference: Any

    beta = read_only("_pair_loss.beta")
    label_smoothing = read_only("_pair_loss.label_smoothing")
    sft_coef = read_only("_pair_loss.sft_coef")

    def __init__(self, policy: str | nn.Module, **given: Unpack[DPOOptions]) -> None:
        options = DPOOptions(**given)
        super().__init__(policy, **options_of(TextModule, options))
        self._pair_loss = PreferenceLoss(**options_of(PreferenceLoss, options), defaults=self._defaults)
        if options["reference"] is not None:
            self._pair_loss.require_use_of_reference()
        self._reference_source = [options["reference"]]  # The list keeps a module from becoming a submodule.

    def build_networks(self) -> None:
        super().build_networks()
        if self._pair_loss.needs_reference:
            (source,) = self._reference_source
            self.reference = self.networks.load_reference(source)
        else:
            self.reference = None

    def make_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        return [_to_example(pair) for pair in self.reader(settings).pairs(data, stage)]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        reference_logprobs = None
        if self.reference:
            reference_logprobs = self.reference(batch).logprobs
        logprobs, auxiliary_loss = self._policy_pass(batch)
        losses, rewards = self._pair_loss(batch, logprobs, reference_logprobs)
        if type(self).preference_loss is not TextModule.preference_loss:  # A subclass has a loss of its own.
            return self.preference_loss(batch, rewards) + auxiliary_loss
        return self.reduce_examples(batch, losses, pair_metrics(batch, rewards)) + auxiliary_loss


def _to_example(pair: Pair) -> Example:
    fields = {}
    if pair.masks:
        fields["mask"] = [*pair.masks[0], *pair.masks[1]]
    replies = [pair.chosen_ids, pair.rejected_ids]
    return Example([pair.prompt_ids], [replies], split_key(pair.prompt), fields, pair.is_chat, images=pair.images)
