"""Mixtures of experts: what their routers chose in a pass, and the dtype in which their stacked weights compute."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_rlhf._patches.torch import Module, view, with_parameters
from lit_rlhf.experience import Experience
from lit_rlhf.functional.statistics import balance_loss
from lit_rlhf.models.parts import routers, stacked_experts


class Routing(NamedTuple):
    """How the routers treated the positions that predict a batch's completion tokens."""

    counts: Tensor  # (layers, experts) how many tokens of the batch's mask each expert got
    balance_loss: Tensor  # (T,) the load-balancing loss, averaged over the layers


class RouterChoice(NamedTuple):
    """What one router chose for each position of a pass."""

    scores: Tensor  # (positions, experts) logits, or in Gemma 4 probabilities
    experts: Tensor  # (positions, k) the indices of the chosen experts


@contextmanager
def watching_routers(model: Module) -> Iterator[tuple[Module, list[RouterChoice]]]:
    """Yield a view of the model, and a list to which the view's routers add their choices.

    Nothing is added after the block ends, so a layer that backward recomputes is not counted twice.
    """
    watched = view(model, {router: {} for router in routers(model)}.get)
    choices: list[RouterChoice] = []
    is_watching = True

    def record(router: nn.Module, inputs: object, output: Any) -> None:
        if is_watching:
            choices.append(_read_choice(output, _top_k(router, model)))

    for router in routers(watched):
        router.register_forward_hook(record)
    try:
        yield watched, choices
    finally:
        is_watching = False


def _top_k(router: nn.Module, model: Any) -> int:
    config = model.config.get_text_config()
    in_config = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", 1)
    return getattr(router, "top_k", None) or in_config


def active_expert_weights(model: nn.Module) -> int:
    """Return how many weights of stacked experts one token uses in a layer, at most."""
    largest_expert = 0
    for experts in stacked_experts(model):
        unpackers = vars(experts).get("unpack", {})  # of the weights that are stored in 4 bits
        size = 0
        for name, weight in experts.named_parameters(recurse=False):
            shape = unpackers[name].scales.shape if name in unpackers else weight.shape
            size += math.prod(shape[1:])
        largest_expert = max(largest_expert, size)
    return largest_expert * max((_top_k(router, model) for router in routers(model)), default=1)


def _read_choice(output: Tensor | tuple, top_k: int) -> RouterChoice:
    """Find the scores and the chosen experts in a router's output.

    Every router returns its logits. Most also return the weights and indices of their choice, in no fixed order.
    """
    if not isinstance(output, tuple):
        output = (output,)
    tensors = [tensor.flatten(0, -2) for tensor in output if tensor is not None]
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    indices = [tensor for tensor in tensors if not tensor.is_floating_point()]
    if indices:
        widest = max(floats, key=lambda tensor: tensor.shape[1])
        return RouterChoice(widest, indices[0])
    logits = floats[-1]
    return RouterChoice(logits, logits.detach().topk(top_k).indices)


def routing_of(choices: list[RouterChoice], predictors: Tensor, batch: Experience) -> Routing:
    """Summarise the routers' choices at `predictors`, the (T,) positions that predict the completions' tokens."""
    counts = []
    losses = []
    for scores, experts in choices:
        scores = scores.index_select(0, predictors).float()
        are_probabilities = (scores >= 0).all() & ((scores.sum(1) - 1).abs() < 1e-2).all()
        probabilities = scores.where(are_probabilities, scores.softmax(1))
        is_chosen = torch.zeros_like(scores).scatter_(1, experts.index_select(0, predictors), 1)
        counts.append((is_chosen * batch.mask[:, None]).sum(0))
        losses.append(balance_loss(probabilities, is_chosen, batch.lengths, batch.mask))
    return Routing(torch.stack(counts), torch.stack(losses).mean(0))


def with_fixed_routing(root: Module, model: nn.Module) -> Module:
    """Return a view of `root` in which the routers of `model` see zeros, so that rounding cannot change a choice."""
    changes: dict[nn.Module, dict[str, object]] = {router: {} for router in routers(model)}
    fixed = view(root, changes.get)
    for original, copy in zip(root.modules(), fixed.modules(), strict=True):
        if original in changes:
            copy.register_forward_pre_hook(_zero_first_input)
    return fixed


def _zero_first_input(router: nn.Module, inputs: tuple) -> tuple:
    return torch.zeros_like(inputs[0]), *inputs[1:]


def with_routers_in_eval_mode(model: Module) -> Module:
    """Return a view whose routers add no noise. Phi's jitter cannot be set to 0, because eval mode uses it too."""
    return view(model, {router: {"training": False} for router in routers(model)}.get)


def with_cast_experts(model: Module) -> Module:
    """Return a view whose experts follow autocast. By itself, autocast ignores the grouped matmul that they use."""
    changes = {experts: {"__class__": casting_class(experts)} for experts in stacked_experts(model)}
    return view(model, changes.get)


def casting_class(experts: nn.Module) -> type[nn.Module]:
    """Return a class for stacked experts that casts their weights in each call, however the weights are stored.

    It computes in autocast's dtype, or without autocast in the dtype of its input.
    """
    experts_class: type = experts.__class__
    if hasattr(experts_class, "stock_class"):
        return experts_class  # it casts already
    return _casting_subclass(experts_class)


@lru_cache(maxsize=64)
def _casting_subclass(stock_class: type[nn.Module]) -> type[nn.Module]:
    def cast_and_run(self: nn.Module, hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor:
        device_type = hidden_states.device.type
        dtype = hidden_states.dtype
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
        unpackers = vars(self).get("unpack", {})  # of the weights that are stored in 4 bits
        weights = {}
        for name, weight in self.named_parameters(recurse=False):
            if name in unpackers:
                weight = unpackers[name](weight)
            weights[name] = weight.to(dtype)
        return stock_class.forward(with_parameters(self, weights), hidden_states, *args, **kwargs)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if "unpack" in vars(self) and torch.is_grad_enabled():
            # Without checkpointing, autograd would keep every layer's unpacked weights until backward.
            return checkpoint(cast_and_run, self, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
        return cast_and_run(self, *args, **kwargs)

    attributes = {"forward": forward, "stock_class": stock_class, "__module__": stock_class.__module__}
    return type(stock_class.__name__, (stock_class,), attributes)
