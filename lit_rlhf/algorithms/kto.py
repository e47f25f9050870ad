"""Kahneman-Tversky Optimization (Ethayarajh et al. 2024)."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.offline import TextModule, split_key
from lit_rlhf.core.errors import require_number
from lit_rlhf.core.images import moved
from lit_rlhf.core.options import passed_on, with_options
from lit_rlhf.data.offline import Example
from lit_rlhf.distributed.strategy import finish_prefetch
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.models.loading import TokenizerSource
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.processor import Vision
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.modules.measuring import measure
from lit_rlhf.modules.optimization import Decay
from lit_rlhf.reading.examples import Rated


@with_options
class KTO(TextModule):
    """Learns from single replies that are labelled desirable or not. It reads a pair as one of each.

    Args:
        reference: What the log-ratio is taken against. By default, the policy as it starts.
        beta: Scales the implied rewards. With a larger one, a reply stops teaching sooner.
        desirable_weight: Weight of a desirable reply's loss. Raise it if those are the rarer kind.
        undesirable_weight: Weight of an undesirable reply's loss.
        router_aux_loss_coef: For a mixture of experts, the weight of the loss that evens out their load.
    """

    reference: Any

    def __init__(
        self,
        policy: str | nn.Module,
        *,
        reference: str | nn.Module | None = None,
        beta: float = 0.1,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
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
        lr: float | None = None,
        weight_decay: float = 0.0,
        optimizer: OptimizerCallable | None = None,
        lr_multipliers: dict[str, float] | None = None,
        warmup_steps: int = 0,
        lr_decay: Decay = "constant",
        lr_scheduler: LRSchedulerCallable | None = None,
    ) -> None:
        super().__init__(**passed_on(PolicyModule, locals()))
        require_number("beta", beta, positive=True)
        require_number("desirable_weight", desirable_weight)
        require_number("undesirable_weight", undesirable_weight)
        require_number("router_aux_loss_coef", router_aux_loss_coef)
        self.desirable_weight, self.undesirable_weight = desirable_weight, undesirable_weight
        self.beta, self.router_aux_loss_coef = beta, router_aux_loss_coef
        self._reference_source = [reference]  # in a list, a module is no submodule

    def build_networks(self) -> None:
        super().build_networks()
        self.reference = self.networks.load_reference(*self._reference_source)

    def make_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        return [_example(each) for each in self.reader(settings).rated(data, stage)]

    def prepare_step(self, step: Experience) -> Experience:
        """The reference point is taken over the whole step, so that micro-batches and devices do not change it."""

        def passes(batch: Batch) -> dict[str, Tensor]:
            return {"log_ratios": self.policy(batch).logprobs - self.reference(batch).logprobs}

        point = torch.zeros(len(step))
        if len(step) > 1:
            finish_prefetch(self.trainer)
            mismatched = measure(self, _mismatched(step, self.networks.context_length), passes)
            point += (mismatched.log_ratios[mismatched.mask].sum() / len(step)).clamp(min=0)
        return step.replace(reference_point=point)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        reference_logprobs = self.reference(batch).logprobs
        logprobs, auxiliary = self._policy_pass(batch)
        log_ratios = F.sequence_sum((logprobs - reference_logprobs).where(batch.mask, 0), batch.lengths)  # (N,)
        losses = F.kto_loss(log_ratios, batch.labels, batch.reference_point, beta=self.beta)
        losses = losses * torch.where(batch.labels, self.desirable_weight, self.undesirable_weight)
        metrics = {
            "reward/chosen": (self.beta * log_ratios).where(batch.labels, torch.nan),
            "reward/rejected": (self.beta * log_ratios).where(~batch.labels, torch.nan),
            "kl/reference_point": batch.reference_point,
        }
        return self.reduce_examples(batch, losses, metrics) + auxiliary


def _example(rated: Rated) -> Example:
    fields = {"labels": [rated.desirable], **({} if all(rated.mask) else {"mask": rated.mask})}
    return Example(
        [rated.prompt_ids], [[rated.ids]], split_key(rated.prompt), fields, rated.is_chat, images=(rated.images,)
    )


def _mismatched(step: Experience, context: int | None) -> Experience:
    """Each prompt with the next example's reply, or as much of it as fits."""
    replies, masks = (each.split(step.lengths.tolist()) for each in (step.ids, step.mask))
    kept = [((row + 1) % len(step), context and context - len(prompt)) for row, prompt in enumerate(step.prompts)]
    images = []
    for row, (other, _) in enumerate(kept):
        own, theirs = len(step.prompts[row]), len(step.prompts[other])
        replied = moved((each for each in step.images_of(other) if each.start >= theirs), own - theirs)
        images.append((*(each for each in step.images_of(row) if each.start < own), *replied))
    mismatched = Experience.from_ids(step.prompts, [[replies[row][:room].tolist()] for row, room in kept], images)
    return mismatched.replace(mask=torch.cat([masks[row][:room] for row, room in kept]))
