"""Mixtures of experts: what their routers chose in a pass, and the dtype in which their stacked weights compute."""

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
    """Of the positions that predict a batch's completion tokens."""

    counts: Tensor  # (layers, experts) the tokens in the batch's mask that each expert got
    balance_loss: Tensor  # (T,) the mean over the layers


class Choice(NamedTuple):
    """One router's, for each position of a pass."""

    scores: Tensor  # (positions, experts) logits, or in Gemma 4 probabilities
    experts: Tensor  # (positions, k)


@contextmanager
def watching_routers(model: Module) -> Iterator[tuple[Module, list[Choice]]]:
    """A view of the model, and a list that its routers add to. A layer that backward computes again adds nothing."""
    watched, choices = view(model, {router: {} for router in routers(model)}.get), list[Choice]()
    config = model.config.get_text_config()  # type: ignore[operator, union-attr]

    def note(router: nn.Module, inputs: object, output: Any) -> None:
        if is_watching:
            choices.append(_choice(output, getattr(router, "top_k", None) or getattr(config, "num_experts_per_tok", 1)))

    for router in routers(watched):
        router.register_forward_hook(note)
    is_watching = True
    try:
        yield watched, choices
    finally:
        is_watching = False


def _choice(output: Tensor | tuple, top_k: int) -> Choice:
    """A router returns its logits, most with the weights and indices of its choice, and in no fixed order."""
    tensors = [each.flatten(0, -2) for each in (output if isinstance(output, tuple) else [output]) if each is not None]
    floats = [each for each in tensors if each.is_floating_point()]
    if indices := [each for each in tensors if not each.is_floating_point()]:
        return Choice(max(floats, key=lambda each: each.shape[1]), indices[0])
    return Choice(floats[-1], floats[-1].detach().topk(top_k).indices)


def routing_of(choices: list[Choice], predictors: Tensor, batch: Experience) -> Routing:
    """`predictors` are the (T,) positions of the pass that predict the completions' tokens."""
    counts, losses = [], []
    for scores, experts in choices:
        scores = scores.index_select(0, predictors).float()
        are_probabilities = (scores >= 0).all() & ((scores.sum(1) - 1).abs() < 1e-2).all()
        chosen = torch.zeros_like(scores).scatter_(1, experts.index_select(0, predictors), 1)
        counts.append((chosen * batch.mask[:, None]).sum(0))
        losses.append(
            balance_loss(scores.where(are_probabilities, scores.softmax(1)), chosen, batch.lengths, batch.mask)
        )
    return Routing(torch.stack(counts), torch.stack(losses).mean(0))


def with_fixed_routing(root: Module, model: nn.Module) -> Module:
    """A view of `root` in which the routers of `model` see zeros, so that no rounding can change their choice."""
    copied: dict[nn.Module, dict[str, object]] = {router: {} for router in routers(model)}
    pinned = view(root, copied.get)
    for original, copy in zip(root.modules(), pinned.modules(), strict=True):
        if original in copied:
            copy.register_forward_pre_hook(lambda _, inputs: (torch.zeros_like(inputs[0]), *inputs[1:]))
    return pinned


def with_steady_routers(model: Module) -> Module:
    """A view with its routers in eval mode. Phi's jitter cannot be set to 0, since eval mode uses it too."""
    return view(model, {router: {"training": False} for router in routers(model)}.get)


def with_cast_experts(model: Module) -> Module:
    """A view whose experts follow autocast, which passes over the grouped matmul that they use."""
    changes = {experts: {"__class__": casting_class(experts)} for experts in stacked_experts(model)}
    return view(model, changes.get)


def casting_class(experts: nn.Module) -> type[nn.Module]:
    """Experts that compute in autocast's dtype or else their input's, however their weights are stored."""
    kind: type = experts.__class__
    return kind if hasattr(kind, "stock_class") else _casting_class(kind)


@lru_cache(maxsize=64)
def _casting_class(kind: type[nn.Module]) -> type[nn.Module]:
    def run(self: nn.Module, hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor:
        device, packed = hidden_states.device.type, vars(self).get("unpack", {})
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden_states.dtype
        weights = {name: packed[name](p) if name in packed else p for name, p in self.named_parameters(recurse=False)}
        cast = with_parameters(self, {name: weight.to(dtype) for name, weight in weights.items()})
        return kind.forward(cast, hidden_states, *args, **kwargs)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if "unpack" in vars(self) and torch.is_grad_enabled():  # or backward would keep every layer's unpacked weights
            return checkpoint(run, self, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
        return run(self, *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward, "stock_class": kind, "__module__": kind.__module__})
