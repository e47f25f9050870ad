"""Direct Preference Optimization (Rafailov et al. 2023)."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.balancing import require_routers, router_loss, track_routing
from lit_rlhf.algorithms.base import PolicyModule
from lit_rlhf.algorithms.offline import family_of
from lit_rlhf.algorithms.optimization import Decay
from lit_rlhf.algorithms.text import TextModule
from lit_rlhf.data.offline import Example
from lit_rlhf.errors import require_number
from lit_rlhf.experience import Batch
from lit_rlhf.models.loading import TokenizerSource
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.nf4 import Quantization
from lit_rlhf.options import passed_on, with_options
from lit_rlhf.reading.examples import Pair


@with_options
class DPO(TextModule):
    """Fits preferences with the reward that the policy implies: `beta` times its log-ratio to a reference.

    Args:
        reference: What the log-ratio is taken against. By default, the policy as it starts.
        beta: The weight of the implied KL penalty. A larger one keeps the policy closer to the reference.
        router_aux_loss_coef: For a mixture of experts, the weight of the loss that evens out their load.
    """

    reference: Any

    def __init__(
        self,
        policy: str | nn.Module,
        *,
        reference: str | nn.Module | None = None,
        beta: float = 0.1,
        router_aux_loss_coef: float = 0.0,
        tokenizer: TokenizerSource | None = None,
        model_kwargs: dict[str, Any] | None = None,
        lora: LoRA | None = None,
        quantization: Quantization | None = None,
        gradient_checkpointing: bool = False,
        fast_path: bool = True,
        head_bytes: int = 2**30,
        seed: int | None = None,
        lr: float = 1e-6,
        weight_decay: float = 0.0,
        optimizer: OptimizerCallable | None = None,
        lr_multipliers: dict[str, float] | None = None,
        warmup_steps: int = 0,
        lr_decay: Decay = "constant",
        lr_scheduler: LRSchedulerCallable | None = None,
    ) -> None:
        super().__init__(**passed_on(PolicyModule, locals()))
        require_number("beta", beta, positive=True)
        require_number("router_aux_loss_coef", router_aux_loss_coef)
        self.router_aux_loss_coef = router_aux_loss_coef
        self._reference_source, self.beta = [reference], beta  # in a list, a module is no submodule

    def build_networks(self) -> None:
        super().build_networks()
        require_routers(self.policy, self.router_aux_loss_coef)
        self.reference = self.networks.load_reference(*self._reference_source)

    def make_examples(self, data: object, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        return [_example(pair) for pair in self.reader(settings).pairs(data, stage)]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        reference_logprobs = self.reference(batch).logprobs
        output = self.policy.routed(batch)
        track_routing(self, batch, output)
        log_ratios = F.sequence_sum((output.logprobs - reference_logprobs) * batch.mask, batch.lengths)  # (N,)
        auxiliary = (batch.weights * router_loss(output, self.router_aux_loss_coef)).sum()
        return self.preference_loss(batch, self.beta * log_ratios) + auxiliary


def _example(pair: Pair) -> Example:
    fields = {"mask": [*pair.masks[0], *pair.masks[1]]} if pair.masks else {}
    replies = [pair.chosen_ids, pair.rejected_ids]
    return Example([pair.prompt_ids], [replies], family_of(pair.prompt), fields, pair.is_chat)
