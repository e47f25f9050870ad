"""Kahneman-Tversky Optimization (Ethayarajh et al. 2024)."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.offline import TextModule, split_key
from lit_rlhf.algorithms.options import ReferenceOptions, TextOptions
from lit_rlhf.core.errors import require_number
from lit_rlhf.core.images import Placed, moved
from lit_rlhf.core.options import option_group, options_of, with_options
from lit_rlhf.data.base import Example
from lit_rlhf.distributed.strategy import finish_prefetch
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.reading.examples import Rated


@option_group
class KTOOptions(TextOptions, ReferenceOptions, total=False):
    """The options that `KTO` shares with other algorithms."""


@with_options
class KTO(TextModule):
    """Learns from single replies that are labelled desirable or not. It reads a pair as one of each.

    Loss options:
        beta: Scales the implied rewards. With a larger one, a reply stops teaching sooner.
        desirable_weight: Weight of a desirable reply's loss. Raise it if those are the rarer kind.
        undesirable_weight: Weight of an undesirable reply's loss.
    """

    reference: Any

    def __init__(
        self,
        policy: str | nn.Module,
        *,
        beta: float = 0.1,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        **given: Unpack[KTOOptions],
    ) -> None:
        options = KTOOptions(**given)
        super().__init__(policy, **options_of(TextModule, options))
        require_number("beta", beta, positive=True)
        require_number("desirable_weight", desirable_weight)
        require_number("undesirable_weight", undesirable_weight)
        self.beta = beta
        self.desirable_weight = desirable_weight
        self.undesirable_weight = undesirable_weight
        self._reference_source = [options["reference"]]  # The list keeps a module from becoming a submodule.

    def build_networks(self) -> None:
        super().build_networks()
        (source,) = self._reference_source
        self.reference = self.networks.load_reference(source)

    def make_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        return [_to_example(rated) for rated in self.reader(settings).rated(data, stage)]

    def prepare_step(self, step: Experience) -> Experience:
        """Add the reference point, which estimates the policy's KL from prompts paired with other examples' replies.

        It is taken over the whole step, so that micro-batches and devices do not change it.
        """

        def passes(batch: Batch) -> dict[str, Tensor]:
            return {"log_ratios": self.policy(batch).logprobs - self.reference(batch).logprobs}

        reference_point = torch.zeros(len(step))
        if len(step) > 1:
            finish_prefetch(self.trainer)
            mismatched = self.measure(_mismatch_replies(step, self.networks.context_length), passes)
            mean_log_ratio = mismatched.log_ratios[mismatched.mask].sum() / len(step)
            reference_point += mean_log_ratio.clamp(min=0)
        return step.replace(reference_point=reference_point)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        reference_logprobs = self.reference(batch).logprobs
        logprobs, auxiliary_loss = self._policy_pass(batch)
        log_ratios = F.sequence_sum((logprobs - reference_logprobs).where(batch.mask, 0), batch.lengths)  # (N,)
        losses = F.kto_loss(log_ratios, batch.labels, batch.reference_point, beta=self.beta)
        losses = losses * torch.where(batch.labels, self.desirable_weight, self.undesirable_weight)
        rewards = self.beta * log_ratios
        metrics = {
            "reward/chosen": rewards.where(batch.labels, torch.nan),
            "reward/rejected": rewards.where(~batch.labels, torch.nan),
            "kl/reference_point": batch.reference_point,
        }
        return self.reduce_examples(batch, losses, metrics) + auxiliary_loss


def _to_example(rated: Rated) -> Example:
    fields = {"labels": [rated.desirable]}
    if not all(rated.mask):
        fields["mask"] = rated.mask
    key = split_key(rated.prompt)
    return Example([rated.prompt_ids], [[rated.ids]], key, fields, rated.is_chat, images=(rated.images,))


def _mismatch_replies(step: Experience, context_length: int | None) -> Experience:
    """Pair each prompt with the next example's reply, or with as much of it as fits the context."""
    replies = step.ids.split(step.lengths.tolist())
    reply_masks = step.mask.split(step.lengths.tolist())
    completions = []
    masks = []
    images = []
    for row, prompt in enumerate(step.prompts):
        reply_row = (row + 1) % len(step)
        room = None
        if context_length is not None:
            room = context_length - len(prompt)
        completions.append([replies[reply_row][:room].tolist()])
        masks.append(reply_masks[reply_row][:room])
        images.append(_mismatched_images(step, row, reply_row))
    return Experience.from_ids(step.prompts, completions, images).replace(mask=torch.cat(masks))


def _mismatched_images(step: Experience, prompt_row: int, reply_row: int) -> Placed:
    """Return the images of one example's prompt and of another's reply, at their places in the joined sequence."""
    prompt_length = len(step.prompts[prompt_row])
    reply_start = len(step.prompts[reply_row])
    in_prompt = [image for image in step.images_of(prompt_row) if image.start < prompt_length]
    in_reply = [image for image in step.images_of(reply_row) if image.start >= reply_start]
    return (*in_prompt, *moved(in_reply, prompt_length - reply_start))
