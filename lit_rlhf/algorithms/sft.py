"""Supervised fine-tuning on demonstrations, the first stage of Ouyang et al. 2022."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.offline import TextModule
from lit_rlhf.core.errors import require, require_number
from lit_rlhf.core.options import passed_on, with_options
from lit_rlhf.data.offline import Example
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.models.loading import TokenizerSource
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.processor import Vision
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.modules.optimization import Decay
from lit_rlhf.reading.examples import Demonstration


@with_options
class SFT(TextModule):
    """Cross-entropy on the assistant's turns and their stop tokens, as a mean over those tokens of a step.

    Args:
        router_aux_loss_coef: For a mixture of experts, the weight of the loss that evens out their load.
    """

    default_lr = 2e-5

    def __init__(
        self,
        policy: str | nn.Module,
        *,
        lr: float | None = None,
        router_aux_loss_coef: float = 0.0,
        tokenizer: TokenizerSource | None = None,
        model_kwargs: dict[str, Any] | None = None,
        lora: LoRA | None = None,
        quantization: Quantization | None = None,
        vision: Vision | None = None,
        micro_batch_tokens: int | None = None,
        gradient_checkpointing: bool = False,
        fast_path: bool = True,
        head_bytes: int = 2**30,
        seed: int | None = None,
        weight_decay: float = 0.0,
        optimizer: OptimizerCallable | None = None,
        lr_multipliers: dict[str, float] | None = None,
        warmup_steps: int = 0,
        lr_decay: Decay = "constant",
        lr_scheduler: LRSchedulerCallable | None = None,
    ) -> None:
        super().__init__(**passed_on(PolicyModule, locals()))
        require_number("router_aux_loss_coef", router_aux_loss_coef)
        self.router_aux_loss_coef = router_aux_loss_coef

    def make_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        return [_example(each) for each in self.reader(settings).demonstrations(data, stage)]

    def loss_weights(self, step: Experience) -> Tensor:
        return F.loss_weights(step.mask, step.lengths, "token")

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        logprobs, auxiliary = self._policy_pass(batch)
        self.track("loss/mean", -logprobs, batch.mask)
        return batch.reduce(-logprobs) + auxiliary


def _example(demonstration: Demonstration) -> Example:
    """Everything from the first reply on is the completion, in which the user's later turns are masked."""
    ids, mask = demonstration.ids, demonstration.mask
    require(any(mask[1:]), f"A demonstration has no token to learn after its first; its ids are {ids}.")
    start = mask.index(True, 1)
    family: object = ids if start == 1 else ids[:start]  # a bare text has no prompt
    images = demonstration.images
    family = (family, images[0].image.digest) if images else family
    return Example(
        [ids[:start]], [[ids[start:]]], family, {"mask": mask[start:]}, demonstration.is_chat, images=(images,)
    )
