"""Direct Preference Optimization (Rafailov et al. 2023)."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lit_rlhf import functional as F
from lit_rlhf.algorithms.build_reference import build_reference
from lit_rlhf.algorithms.offline import OfflineModule, family_of
from lit_rlhf.data.offline import Example
from lit_rlhf.errors import require_number
from lit_rlhf.experience import Batch


class DPO(OfflineModule):
    """Fits preferences with the reward that the policy implies: `beta` times its log-ratio to a reference.

    Args:
        policy: A hub id, a folder, a LoRA adapter's folder, or a module, which is then trained in place.
        reference: What the log-ratio is taken against. By default, the policy as it starts.
        beta: The weight of the implied KL penalty. A larger one keeps the policy closer to the reference.
    """

    reference: Any

    def __init__(
        self, policy: str | nn.Module, *, reference: str | nn.Module | None = None, beta: float = 0.1, **kwargs: Any
    ) -> None:
        super().__init__(policy, **kwargs)
        require_number("beta", beta, positive=True)
        self._sources["reference"] = reference
        self.beta = beta

    def build_networks(self) -> None:
        super().build_networks()
        build_reference(self, self._sources["reference"], refreshed=False)

    def make_examples(self, data: Any, stage: str, settings: Mapping[str, Any]) -> list[Example]:
        pairs = self.reader(settings).pairs(data, stage)
        return [Example([p.prompt_ids], [[p.chosen_ids, p.rejected_ids]], family_of(p.prompt)) for p in pairs]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        reference_logprobs = self.reference(batch).logprobs
        log_ratios = F.sequence_sum(self.policy(batch).logprobs - reference_logprobs, batch.lengths)  # (N,)
        return self.preference_loss(batch, self.beta * log_ratios)
