"""The language model as the algorithms see it: a function from a batch to log-probs, entropy and KL."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_rlhf.distributed.context_parallel import join_parts, own_part
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.strategy import is_sharded
from lit_rlhf.experience import Experience
from lit_rlhf.models import lora
from lit_rlhf.models.experts import RouterChoice, Routing, routing_of, watching_routers
from lit_rlhf.models.head import (
    Compared,
    Distribution,
    LogitRule,
    Target,
    as_target,
    chunked_statistics,
    dense_statistics,
    in_working_dtype,
    through_head,
)
from lit_rlhf.models.network import Network, packed_hidden
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.padded import Padded, logits_and_hidden
from lit_rlhf.models.routing import RoutedModel, Routers, packed_experts, padded_experts
from lit_rlhf.models.split_packing import SplitPacking

# What a pass returns. The first two are a `PolicyOutput`, and the next two a `Distribution`.
_Result = Literal["statistics", "routed statistics", "distribution", "copied distribution", "hidden"]


class PolicyOutput(NamedTuple):
    """Position t describes completion token t, under softmax(logits / temperature). All but `hidden` are fp32."""

    logprobs: Tensor  # (T,)
    entropy: Tensor  # (T,)
    kl: Tensor  # (T,) the divergence from the distribution `kl_to` over the whole vocabulary, or 0 without one
    hidden: Tensor | None  # (T, H) the state before each token, or None if a user's module does not return it
    routing: Routing | None = None  # only `Policy.routed` sets it, and only for a mixture of experts


class Policy(Network):
    """A causal language model. Calling it on a batch returns the statistics of the completions' tokens.

    Args:
        model: A transformers model, or a module that maps ids to logits.
        temperature: The sampling temperature. Log-probs are those of the distribution that was sampled from.
        head_bytes: The most memory that the logits may take on the fast path.
        gradient_checkpointing: Recompute each layer in backward, to save memory.

    Attributes:
        routers: The layers that replay a batch's recorded `experts`. A start-up check sets it, for the trained policy.
    """

    routers: Routers | None = None

    def __init__(
        self,
        model: nn.Module,
        *,
        temperature: float = 1.0,
        head_bytes: int = 2**30,
        gradient_checkpointing: bool = False,
    ) -> None:
        super().__init__(model, gradient_checkpointing=gradient_checkpointing)
        self.temperature = temperature
        self.head_bytes = head_bytes

    def __call__(
        self, batch: Experience, *, kl_to: Compared = None, adapter: str | None = lora.TRAINED
    ) -> PolicyOutput:
        """Return the statistics of a batch. `adapter` names the LoRA adapter to apply, and None is the bare base."""
        return super().__call__(batch, "statistics", kl_to, adapter)

    def routed(self, batch: Experience, *, kl_to: Compared = None) -> PolicyOutput:
        """Return the statistics of a batch, with their `routing` if the model is a mixture of experts."""
        if not self.has_experts:
            return self(batch, kl_to=kl_to)
        return super().__call__(batch, "routed statistics", kl_to)

    def distribution(self, batch: Experience, *, adapter: str | None = lora.TRAINED) -> Distribution:
        """Return the whole next-token distribution without gradients, to serve as another policy's `kl_to`."""
        result: _Result = "distribution"
        if is_sharded(self):
            result = "copied distribution"  # the head's gathered weight is freed after the pass
        with torch.no_grad():
            return super().__call__(batch, result, None, adapter)

    def hidden(self, batch: Experience) -> Tensor | None:
        """Return only `PolicyOutput.hidden`. The fast path then skips the head."""
        return super().__call__(batch, "hidden")

    def logprobs_by(self, model: nn.Module, batch: Experience) -> Tensor:
        """Return the log-probs of a batch by a `sampling_model`. If that is gathered, this makes no collective."""
        return self._run(model, self.prepare_inputs(model, batch), batch, "statistics", None).logprobs

    def probe(self, batch: Experience, packing: Packing | None = None) -> Tensor:
        return super().__call__(batch, "statistics", packing=packing).logprobs

    def forward(
        self,
        batch: Experience,
        result: _Result,
        kl_to: Compared = None,
        adapter: str | None = lora.TRAINED,
        packing: Packing | None = None,
    ) -> Any:
        """Run a pass. All the methods above come through here, because this is where sharding strategies hook in."""
        model = self.noiseless_model()
        if adapter != lora.TRAINED:
            model = lora.with_adapter(model, adapter)
        inputs = self.prepare_inputs(model, batch, packing)
        if self.routers and batch.experts is not None and adapter == lora.TRAINED:
            experts = packed_experts(batch, inputs) if isinstance(inputs, Packing) else padded_experts(batch)
            if isinstance(inputs, SplitPacking):
                experts = own_part(experts, inputs.ranks)
            model = RoutedModel(model, self.routers, experts).model
        if result != "routed statistics":
            return self._run(model, inputs, batch, result, kl_to)

        with watching_routers(model) as (watched, choices):
            output = self._run(watched, inputs, batch, "statistics", kl_to)
        if isinstance(inputs, SplitPacking):
            choices = [_of_whole_row(choice, inputs) for choice in choices]
        predictors = inputs.predictors if isinstance(inputs, Packing) else inputs.predicts.flatten().nonzero()[:, 0]
        return output._replace(routing=routing_of(choices, predictors, batch))

    def _run(self, model: Any, inputs: Packing | Padded, batch: Experience, result: _Result, kl_to: Compared) -> Any:
        if isinstance(inputs, Packing):
            return self._run_fast_path(model, inputs, batch, result, kl_to)
        return self._run_fallback(model, inputs, batch, result, kl_to)

    def _run_fast_path(
        self, model: PreTrainedModel, packing: Packing, batch: Experience, result: _Result, kl_to: Compared
    ) -> Any:
        """Run the trunk on one packed row, and then the head in chunks."""
        hidden = packed_hidden(model, packing)
        if result == "hidden":
            return hidden
        head = model.get_output_embeddings()
        rule = LogitRule.of(model.config, self.temperature)

        def statistics(inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            distribution = Distribution(inputs, head.weight, head.bias, rule)
            if isinstance(packing, SplitPacking):
                return _split_statistics(distribution, batch.ids, kl_to, self.head_bytes, packing.ranks)
            return chunked_statistics(distribution, batch.ids, kl_to, self.head_bytes)

        def detached_distribution(inputs: Tensor) -> Distribution:
            copy = result == "copied distribution"
            weight = head.weight.detach().to(copy=copy)
            bias = None if head.bias is None else head.bias.detach().to(copy=copy)
            return in_working_dtype(Distribution(inputs, weight, bias, rule))

        if result == "statistics":
            logprobs, entropy, kl = through_head(head, hidden, statistics)
            return PolicyOutput(logprobs, entropy, kl, hidden)
        return through_head(head, hidden, detached_distribution)

    def _run_fallback(self, model: nn.Module, rows: Padded, batch: Experience, result: _Result, kl_to: Compared) -> Any:
        """Run the model's standard forward pass on padded rows, which makes all the logits at once."""
        logits, hidden = logits_and_hidden(model, rows)
        if result == "hidden":
            return hidden
        if result == "statistics":
            logprobs, entropy, kl = dense_statistics(logits / self.temperature, batch.ids, kl_to)
            return PolicyOutput(logprobs, entropy, kl, hidden)
        return Distribution(logits, None, None, LogitRule(temperature=self.temperature))


def _split_statistics(
    distribution: Distribution, targets: Tensor, compared: Compared, budget: int, ranks: Ranks
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the results of `chunked_statistics`, of which each rank computes an equal part."""
    other, beta = as_target(compared)
    if other is not None:
        other = other._replace(inputs=own_part(other.inputs, ranks))
    distribution = distribution._replace(inputs=own_part(distribution.inputs, ranks))
    parts = chunked_statistics(distribution, own_part(targets, ranks), Target(other, beta), budget)
    # FSDP2 hooks on to what the policy returns, and loses the hook of a view that is changed in place.
    logprobs, entropy, kl = (join_parts(part, len(targets), ranks).clone() for part in parts)
    return logprobs, entropy, kl


def _of_whole_row(choice: RouterChoice, packing: SplitPacking) -> RouterChoice:
    """Return a router's choices for the tokens of all ranks, from those for this rank's tokens."""
    return RouterChoice._make(join_parts(part, packing.length, packing.ranks) for part in choice)
