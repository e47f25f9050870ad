"""The language model, as the algorithms see it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_rlhf.distributed.sharding import is_sharded
from lit_rlhf.experience import Experience
from lit_rlhf.models import lora
from lit_rlhf.models.experts import Routing, routing_of, watching_routers
from lit_rlhf.models.head import (
    Compared,
    Distribution,
    LogitRule,
    chunked_statistics,
    dense_statistics,
    in_working_dtype,
    through_head,
)
from lit_rlhf.models.network import Network, packed_hidden
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.padded import Padded, logits_and_hidden


class PolicyOutput(NamedTuple):
    """Position t describes completion token t, under softmax(logits / temperature). All but `hidden` are fp32."""

    logprobs: Tensor  # (T,)
    entropy: Tensor  # (T,)
    kl: Tensor  # (T,) over the whole vocabulary, the divergence from the distribution `kl_to`; 0 without one
    hidden: Tensor | None  # (T, H) before the token was chosen; None if a user's module does not show it


class RoutedOutput(PolicyOutput):
    """That of a mixture of experts. It unpacks into the same four values."""

    routing: Routing


class Policy(Network):
    def __init__(
        self,
        model: nn.Module,
        *,
        temperature: float = 1.0,
        head_bytes: int = 2**30,
        gradient_checkpointing: bool = False,
    ) -> None:
        super().__init__(model, gradient_checkpointing=gradient_checkpointing)
        self.temperature, self.head_bytes = temperature, head_bytes

    def __call__(
        self, batch: Experience, *, kl_to: Compared = None, adapter: str | None = lora.TRAINED
    ) -> PolicyOutput:
        """`adapter` names the LoRA adapter that this pass applies; None is the bare base."""
        return super().__call__(batch, "statistics", kl_to, adapter)

    def routed(self, batch: Experience, *, kl_to: Compared = None) -> PolicyOutput:
        """The same pass. For a mixture of experts, it gives a `RoutedOutput`."""
        if not self.has_experts:
            return self(batch, kl_to=kl_to)
        statistics, routing = super().__call__(batch, "routed statistics", kl_to)
        output = RoutedOutput(*statistics)
        output.routing = routing
        return output

    def distribution(self, batch: Experience, *, adapter: str | None = lora.TRAINED) -> Distribution:
        """The whole next-token distribution, without gradients, as another policy's `kl_to`."""
        copy_head = is_sharded(self)  # a gathered weight is freed after the pass
        with torch.no_grad():
            return super().__call__(batch, "copied distribution" if copy_head else "distribution", None, adapter)

    def hidden(self, batch: Experience) -> Tensor | None:
        """`PolicyOutput.hidden` alone, which spares the fast path its head."""
        return super().__call__(batch, "hidden")

    def probe(self, batch: Experience, packing: Packing | None = None) -> Tensor:
        return super().__call__(batch, "statistics", packing=packing).logprobs

    def forward(
        self,
        batch: Experience,
        wanted: str,
        kl_to: Compared = None,
        adapter: str | None = lora.TRAINED,
        packing: Packing | None = None,
    ) -> Any:
        """Every pass goes through here, where sharding strategies hook in."""
        model = self.noiseless_model()
        if adapter != lora.TRAINED:
            model = lora.with_adapter(model, adapter)
        rows = self.lay_out(model, batch, packing)
        if wanted != "routed statistics":
            return self._pass(model, rows, batch, wanted, kl_to)
        with watching_routers(model) as (watched, choices):
            output = self._pass(watched, rows, batch, "statistics", kl_to)
        predictors = rows.predictors if isinstance(rows, Packing) else rows.predicts.flatten().nonzero()[:, 0]
        return output, routing_of(choices, predictors, batch)

    def _pass(self, model: Any, rows: Packing | Padded, batch: Experience, wanted: str, kl_to: Compared) -> Any:
        if isinstance(rows, Packing):
            return self._chunked_head(model, packed_hidden(model, rows), batch, wanted, kl_to)
        return self._dense_head(*logits_and_hidden(model, rows), batch, wanted, kl_to)

    def _chunked_head(
        self, model: PreTrainedModel, hidden: Tensor, batch: Experience, wanted: str, kl_to: Compared
    ) -> Any:
        if wanted == "hidden":
            return hidden
        head, rule = model.get_output_embeddings(), LogitRule.of(model.config, self.temperature)

        def compute(inputs: Tensor) -> Any:
            if wanted == "statistics":
                distribution = Distribution(inputs, head.weight, head.bias, rule)
                return chunked_statistics(distribution, batch.ids, kl_to, self.head_bytes)
            copy = wanted == "copied distribution"
            weight, bias = (x if x is None else x.detach().to(copy=copy) for x in (head.weight, head.bias))
            return in_working_dtype(Distribution(inputs, weight, bias, rule))

        result = through_head(head, hidden, compute)
        return PolicyOutput._make([*result, hidden]) if wanted == "statistics" else result

    def _dense_head(
        self, logits: Tensor, hidden: Tensor | None, batch: Experience, wanted: str, kl_to: Compared
    ) -> Any:
        if wanted == "statistics":
            return PolicyOutput(*dense_statistics(logits / self.temperature, batch.ids, kl_to), hidden)
        return (
            hidden if wanted == "hidden" else Distribution(logits, None, None, LogitRule(temperature=self.temperature))
        )
