"""Supervised fine-tuning on demonstrations, the first stage of Ouyang et al. 2022."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.offline import OfflineModule
from lit_rlhf.data.offline import Example
from lit_rlhf.errors import require
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.reading.examples import Demonstration


class SFT(OfflineModule):
    """Cross-entropy on the assistant's turns and their stop tokens, as a mean over those tokens of a step.

    Args:
        policy: A hub id, a folder, a LoRA adapter's folder, or a module, which is then trained in place.
        lr: Learning rate of the default AdamW.
    """

    def __init__(self, policy: str | nn.Module, *, lr: float = 2e-5, **kwargs: Any) -> None:
        super().__init__(policy, lr=lr, **kwargs)

    def make_examples(self, data: Any, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        return [_example(each) for each in self.reader(settings).demonstrations(data, stage)]

    def loss_weights(self, step: Experience) -> Tensor:
        return F.loss_weights(step.mask, step.lengths, "token")

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        losses = -self.policy(batch).logprobs
        self.track("loss/mean", losses, batch.mask)
        return batch.reduce(losses)


def _example(demonstration: Demonstration) -> Example:
    """Everything from the first reply on is the completion, in which the user's later turns are masked."""
    ids, mask = demonstration.ids, demonstration.mask
    require(any(mask[1:]), f"A demonstration has no token to learn after its first; its ids are {ids}.")
    start = mask.index(True, 1)
    is_bare_text = start == 1
    return Example([ids[:start]], [[ids[start:]]], ids if is_bare_text else ids[:start], {"mask": mask[start:]})
