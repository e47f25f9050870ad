"""Direct Preference Optimization (Rafailov et al. 2023), and the variants that change its loss."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn

from lit_rlhf.algorithms.offline import TextModule, split_key
from lit_rlhf.algorithms.preferences import PairLoss, PreferenceLoss, pair_metrics
from lit_rlhf.core.errors import require_number
from lit_rlhf.core.options import OptionOf, passed_on, with_options
from lit_rlhf.data.offline import Example
from lit_rlhf.experience import Batch
from lit_rlhf.models.loading import TokenizerSource
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.models.processor import Vision
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.modules.optimization import Decay
from lit_rlhf.reading.examples import Pair


@with_options
class DPO(TextModule):
    """Fits preferences with the reward that the policy implies: `beta` times its log-ratio to a reference.

    Args:
        reference: What the log-ratio is taken against. By default, the policy as it starts.
        loss: sigmoid is DPO's, hinge stops at a margin of 1, ipo is a squared error, and bco_pair holds each reply
            against 0. cpo, simpo and orpo need no reference: they compare the replies' log-probs, their means, or the
            odds of those. A dict of weights mixes several.
        beta: Scales the implied rewards. A larger one keeps the policy closer to the reference. In orpo, it is the
            weight of the odds' term. By default it is 2 for simpo and 0.1 for the other losses, as in their papers.
        label_smoothing: The probability that a pair is the wrong way round.
        sft_coef: Weight of the chosen reply's mean cross-entropy. By default 1 for cpo and orpo, and otherwise 0.
        length_normalized: Take each reply's mean log-ratio in place of its sum.
        simpo_gamma: The margin that simpo asks for.
        router_aux_loss_coef: For a mixture of experts, the weight of the loss that evens out their load.
    """

    reference: Any
    beta, label_smoothing, sft_coef = OptionOf("_pairs"), OptionOf("_pairs"), OptionOf("_pairs")

    def __init__(
        self,
        policy: str | nn.Module,
        *,
        reference: str | nn.Module | None = None,
        loss: PairLoss | dict[PairLoss, float] = "sigmoid",
        beta: float | None = None,
        label_smoothing: float = 0.0,
        sft_coef: float | None = None,
        length_normalized: bool = False,
        simpo_gamma: float = 0.5,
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
        self._pairs = PreferenceLoss(
            loss, beta, label_smoothing, sft_coef, length_normalized, simpo_gamma, self._defaults
        )
        self._pairs.require_use_of(reference)
        require_number("router_aux_loss_coef", router_aux_loss_coef)
        self.router_aux_loss_coef = router_aux_loss_coef
        self._reference_source = [reference]  # in a list, a module is no submodule

    def build_networks(self) -> None:
        super().build_networks()
        self.reference = self.networks.load_reference(*self._reference_source) if self._pairs.needs_reference else None

    def make_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        return [_example(pair) for pair in self.reader(settings).pairs(data, stage)]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        reference_logprobs = self.reference(batch).logprobs if self.reference else None
        logprobs, auxiliary = self._policy_pass(batch)
        losses, rewards = self._pairs(batch, logprobs, reference_logprobs)
        if type(self).preference_loss is not TextModule.preference_loss:  # a subclass has a loss of its own
            return self.preference_loss(batch, rewards) + auxiliary
        return self.reduce_examples(batch, losses, pair_metrics(batch, rewards)) + auxiliary


def _example(pair: Pair) -> Example:
    fields = {"mask": [*pair.masks[0], *pair.masks[1]]} if pair.masks else {}
    replies = [pair.chosen_ids, pair.rejected_ids]
    return Example([pair.prompt_ids], [replies], split_key(pair.prompt), fields, pair.is_chat, images=pair.images)
