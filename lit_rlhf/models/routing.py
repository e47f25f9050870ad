"""Routing replay, also known as R3: a mixture of experts trains each token on the experts that sampled it.

Where two experts nearly tie, rounding decides between them, and a sampler does not round as the learner does. So the
sampler records its choices, and the learner repeats them.

Routers differ in how they score and weigh their experts, but nearly all choose them with `topk`. We take over that one
call. The router's own code then computes the gate weights from its live scores, and so they keep their gradient.

Recorded experts are integers of shape (positions, layers, k), where `UNKNOWN_EXPERT` leaves the choice to the router.
"""

import base64
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from lit_rlhf._patches.torch import Module, view
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.experience import Experience
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.parts import expert_blocks
from lit_rlhf.types import UNKNOWN_EXPERT

Choose = Callable[[Tensor, int, bool], Tensor]  # From scores (positions, choices), k and `sorted`, to the k indices.


@dataclass(frozen=True)
class Routers:
    """The layers of a model whose choices can be recorded and replayed.

    Attributes:
        blocks: The name of each module that holds a router and its experts.
        decoder_layers: The number of layers in the model, with the dense ones.
        experts: The number of experts in a layer.
        top_k: How many of them a token visits.
    """

    blocks: tuple[str, ...]
    decoder_layers: int
    experts: int
    top_k: int

    @property
    def dtype(self) -> np.dtype:
        """The smallest dtype that holds every expert's index, and `UNKNOWN_EXPERT`."""
        return np.min_scalar_type(-self.experts)

    def empty(self, positions: int) -> np.ndarray:
        """Return room for the experts of so many positions."""
        return np.empty((positions, len(self.blocks), self.top_k), self.dtype)

    def checked(self, experts: np.ndarray, source: str) -> np.ndarray:
        """Return the experts that another sampler has reported, in our dtype and without any dense layers."""
        experts = np.asarray(experts)
        shapes = {(len(self.blocks), self.top_k), (self.decoder_layers, self.top_k)}
        require(
            experts.shape[1:] in shapes and experts.dtype.kind in "iu",
            f"{source} gave `experts` of shape {experts.shape} and dtype {experts.dtype}. The policy needs integers of "
            f"shape (positions, {len(self.blocks)}, {self.top_k}).",
        )
        if experts.shape[1] != len(self.blocks):
            experts = experts[:, [_layer_number(name) for name in self.blocks]]
        require(
            ((experts >= UNKNOWN_EXPERT) & (experts < self.experts)).all(),
            f"{source} gave `experts` that the policy does not have: it has {self.experts} in a layer.",
        )
        repeats_an_expert = (experts[..., 1:] == experts[..., :1]) & (experts[..., :1] != UNKNOWN_EXPERT)
        require(not repeats_an_expert.any(), f"{source} gave `experts` that name one expert twice for a token.")
        return experts.astype(self.dtype)


def _layer_number(block_name: str) -> int:
    """Return 3 for a name such as "model.layers.3.mlp"."""
    return next(int(part) for part in block_name.split(".") if part.isdigit())


def find_routers(network: Any, batch: Experience) -> Routers:
    """Watch a network's pass over the batch, and return its routers. Raise a `UsageError` if they cannot be replayed.

    A layer that calls no `topk` is left out. DeepSeek V4's first layers, for one, look their experts up by token id.
    """
    blocks = expert_blocks(network.model)
    if not blocks:
        raise UsageError("`torch.compile(model)` hides its routers, so call the model's own `compile()` instead")
    calls: dict[str, list[tuple[int, int]]] = {name: [] for name in blocks}

    def note(name: str, scores: Tensor, k: int, is_sorted: bool) -> Tensor:
        calls[name].append((scores.shape[1], k))
        return scores.topk(k, sorted=is_sorted).indices

    with torch.no_grad():
        _with_choosers(network, {block: partial(note, name) for name, block in blocks.items()}).probe(batch)
    calls = {name: sizes for name, sizes in calls.items() if sizes}
    if not calls:
        raise UsageError("its routers do not choose their experts with `topk`")
    experts, top_k = next(iter(calls.values()))[-1]  # An earlier call chooses among groups of experts.
    if any(sizes.count((experts, top_k)) != 1 for sizes in calls.values()):
        raise UsageError("its layers do not each choose once among the same number of experts")
    return Routers(tuple(calls), network.model.config.get_text_config().num_hidden_layers, experts, top_k)


class RoutedModel:
    """A view of a model whose routers repeat the choices that they are given, and report those that they made.

    Backward recomputes a layer through the same view, so gradient checkpointing repeats the choices too.

    Attributes:
        model: The view.
    """

    def __init__(self, model: nn.Module, routers: Routers, replayed: Tensor | None = None) -> None:
        self._choices = _Choices(routers, replayed)
        choosers = {}
        for layer, name in enumerate(routers.blocks):
            choosers[model.get_submodule(name)] = partial(self._choices.choose, layer)
        self.model: Any = _with_choosers(model, choosers)

    def replay(self, experts: Tensor | None) -> None:
        """Set the experts of the next passes. With None, every router chooses freely."""
        self._choices.replayed = experts

    def take_chosen(self) -> Tensor:
        """Return the experts of the pass that has just ended."""
        chosen = self._choices.by_layer
        return torch.stack([chosen.pop(layer) for layer in sorted(chosen)], 1)


class _Choices:
    """What the routers of one view are to choose, and have chosen. It holds no module, so it makes no cycle."""

    def __init__(self, routers: Routers, replayed: Tensor | None) -> None:
        self._routers = routers
        self.replayed = replayed
        self.by_layer: dict[int, Tensor] = {}

    def choose(self, layer: int, scores: Tensor, k: int, is_sorted: bool) -> Tensor:
        chooses_experts = (scores.shape[1], k) == (self._routers.experts, self._routers.top_k)
        if self.replayed is None:
            indices = scores.topk(k, sorted=is_sorted).indices
        elif len(self.replayed) != len(scores):
            raise ValueError(f"a router saw {len(scores)} positions in a pass over {len(self.replayed)}")
        elif chooses_experts:
            replayed = self.replayed[:, layer].long()
            is_known = (replayed != UNKNOWN_EXPERT).all(1, keepdim=True)
            indices = torch.where(is_known, replayed, scores.topk(k, sorted=is_sorted).indices)
        else:
            indices = self._choose_groups(layer, scores, k, self.replayed)
        if chooses_experts:
            self.by_layer[layer] = indices
        return indices

    def _choose_groups(self, layer: int, scores: Tensor, k: int, replayed: Tensor) -> Tensor:
        """Prefer the groups of the replayed experts. DeepSeek V2 gives the experts of other groups a weight of 0."""
        groups = torch.arange(scores.shape[1], device=scores.device)
        experts_per_group = self._routers.experts // len(groups)
        replayed_groups = replayed[:, layer].long() // experts_per_group  # An unknown expert is in no group.
        is_needed = (replayed_groups[:, :, None] == groups).any(1)
        return scores.masked_fill(is_needed, torch.inf).topk(k).indices


def _with_choosers(root: Module, choosers: Mapping[nn.Module, Choose]) -> Module:
    """Return a view in which each of these blocks leaves its calls of `topk` to its chooser."""

    def changes(module: nn.Module) -> dict[str, object] | None:
        if module not in choosers:
            return None
        block_class: type = module.__class__
        return {"__class__": _choosing_class(block_class), "lit_rlhf_choose": choosers[module]}

    return view(root, changes)


@lru_cache(maxsize=64)
def _choosing_class(block_class: type[nn.Module]) -> type[nn.Module]:
    @torch.compiler.disable  # The replayed experts differ from pass to pass.
    def forward(self: Any, *args: object, **kwargs: object) -> object:
        with _TopKBy(self.lit_rlhf_choose):
            return block_class.forward(self, *args, **kwargs)

    return type(block_class.__name__, (block_class,), {"forward": forward, "__module__": block_class.__module__})


class _TopKBy(TorchFunctionMode):
    """Within this context, a `topk` over the rows of a matrix returns the entries that `choose` picks."""

    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self._choose = choose

    def __torch_function__(self, function: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if function in (torch.topk, Tensor.topk):
            return self._topk(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))

    def _topk(self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> object:
        if input.ndim != 2 or dim not in (1, -1) or not largest:
            return torch.topk(input, k, dim, largest, sorted)
        indices = self._choose(input.detach(), k, sorted)
        return torch.return_types.topk((input.gather(1, indices), indices))


def experts_as_text(experts: np.ndarray) -> str:
    """Return recorded experts as the base64 of an .npy file, which is also how vLLM sends them."""
    file = io.BytesIO()
    np.save(file, experts, allow_pickle=False)
    return base64.b64encode(file.getvalue()).decode("ascii")


def experts_from_text(text: str) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)


def packed_experts(batch: Experience, packing: Packing) -> Tensor:
    """Return the recorded experts of a batch, in the order of its packed row."""
    if packing.tree_experts is not None:
        return packing.tree_experts
    prompts, completions = _experts_by_sequence(batch)
    groups = batch.groups.tolist()
    pieces = []
    for group, rows in groupby(range(len(batch)), key=lambda row: groups[row]):
        pieces.append(prompts[group])
        pieces += [completions[row] for row in rows]
    return torch.cat(pieces)


def padded_experts(batch: Experience) -> Tensor:
    """Return the recorded experts of a batch, in the order of the rows that `pad` makes of it, one after another."""
    batch = batch.by_sequence()
    prompts, completions = _experts_by_sequence(batch)
    rows = [torch.cat([prompts[group], own]) for group, own in zip(batch.groups.tolist(), completions, strict=True)]
    return pad_sequence(rows, batch_first=True, padding_value=UNKNOWN_EXPERT).flatten(0, 1)


def _experts_by_sequence(batch: Experience) -> tuple[dict[int, Tensor], list[Tensor]]:
    """Return the experts of the batch's prompts by group, and those of each completion without its last token."""
    assert batch.experts is not None
    prompts = {group: batch.prompt_experts[group].to(batch.experts.device) for group in set(batch.groups.tolist())}
    return prompts, [experts[:-1] for experts in batch.experts.split(batch.lengths.tolist())]
