"""Supervised fine-tuning on demonstrations, the first stage of Ouyang et al. 2022."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lit_rlhf import functional as F
from lit_rlhf.algorithms.offline import TextModule
from lit_rlhf.core.errors import require
from lit_rlhf.core.options import with_options
from lit_rlhf.data.base import Example
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.reading.examples import Demonstration


@with_options
class SFT(TextModule):
    """Cross-entropy on the assistant's turns and their stop tokens, as a mean over those tokens of a step."""

    default_lr = 2e-5

    def make_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        return [_to_example(demonstration) for demonstration in self.reader(settings).demonstrations(data, stage)]

    def loss_weights(self, step: Experience) -> Tensor:
        return F.loss_weights(step.mask, step.lengths, "token")

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        logprobs, auxiliary_loss = self._policy_pass(batch)
        self.track("loss/mean", -logprobs, batch.mask)
        return batch.reduce(-logprobs) + auxiliary_loss


def _to_example(demonstration: Demonstration) -> Example:
    """Return an example whose completion is everything from the first reply on. The user's later turns are masked."""
    ids = demonstration.ids
    mask = demonstration.mask
    images = demonstration.images
    require(any(mask[1:]), f"A demonstration has no token to learn after its first; its ids are {ids}.")
    start = mask.index(True, 1)

    # Examples with the same split key fall on one side of a validation split.
    split_key: object = ids[:start]
    if start == 1:  # A bare text has no prompt.
        split_key = ids
    if images:
        split_key = (split_key, images[0].image.digest)
    fields = {"mask": mask[start:]}
    return Example([ids[:start]], [[ids[start:]]], split_key, fields, demonstration.is_chat, images=(images,))
