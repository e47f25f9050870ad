"""Runs a model's MLPs on one tile of tokens at a time, so that their wide activations never exist for a whole sequence.

In a mixture of experts, only the experts work in tiles. The router still sees all tokens in one call, so routing replay
and the auxiliary loss need not know of tiles.

The tiles lie inside one call of the module, and so inside the hooks by which ZeRO-3 and FSDP2 gather its weights. Each
weight gets one gradient, which is summed over the tiles in fp32. So ranks with different numbers of tiles make the same
collectives. A name such as `d_output` is the gradient of the loss with respect to `output`.
"""

import inspect
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_rlhf._patches.torch import Module, replica, runs_only_its_class, subclass, temporary_copies, view
from lit_rlhf._patches.transformers import experts_implementation
from lit_rlhf.models.fused_layers import fused_forward
from lit_rlhf.models.parts import expert_blocks, routers, towers, with_submodules

_TOKEN_DIM = -2  # Hidden states are (rows, tokens, H), and what the experts get is (tokens, H) or (tokens, k).


def tileable_mlps(model: nn.Module) -> list[nn.Module]:
    """Return the text model's dense MLPs, shared experts and routed experts. Each treats every token by itself."""
    if not isinstance(model, PreTrainedModel):
        return []
    blocks = expert_blocks(model).values()
    all_experts = [block.experts for block in blocks]
    # Llama 4's experts have their own interface: they get a copy of all tokens for each expert, one after another.
    mlps = [experts for experts in all_experts if any(map(experts_implementation, experts.modules()))]
    excluded = with_submodules([*towers(model).values(), *all_experts, *routers(model)]) | set(blocks)
    for module in model.modules():
        module_class: type = module.__class__
        if module not in excluded and _is_dense_mlp(module_class) and excluded.isdisjoint(module.modules()):
            mlps.append(module)
            excluded.update(module.modules())
    return mlps


@lru_cache(maxsize=256)
def _is_dense_mlp(module_class: type[nn.Module]) -> bool:
    """Return whether this is what transformers calls an MLP, and takes nothing but the hidden states."""
    if not (module_class.__name__.endswith("MLP") and module_class.__module__.startswith("transformers")):
        return False
    return len(inspect.signature(module_class.forward).parameters) == 2


@torch.compiler.disable
def with_tiles(model: Module, tile_tokens: int, *, fused: bool) -> Module:
    """Return a view of the model whose MLPs take at most `tile_tokens` tokens at a time.

    An MLP stays whole if a module inside it has a hook, which would be called for each tile.

    Args:
        fused: Whether to use the stand-ins of `fused_layers.py` for each tile.
    """
    changes: dict[nn.Module, dict[str, object]] = {}
    for mlp in tileable_mlps(model):
        if all(map(runs_only_its_class, with_submodules(mlp.children()))):
            forward = (fused and fused_forward(mlp)) or type(mlp).forward
            tiled_class = subclass(mlp, forward=_forward_in_tiles, untiled_forward=forward)
            changes[mlp] = {"__class__": tiled_class, "tile_tokens": tile_tokens}
    return view(model, changes.get)


@torch.compiler.disable  # The number of tiles differs from row to row.
def _forward_in_tiles(mlp: Any, *inputs: Tensor, **keywords: object) -> Tensor:
    if keywords or any(tensor.shape[:-1] != inputs[0].shape[:-1] for tensor in inputs):
        return mlp.untiled_forward(*inputs, **keywords)
    tiles = _Tiles(mlp, inputs)
    output = _UnwrittenOutput.apply(tiles, *inputs, *tiles.weights)
    with torch.no_grad():
        for tile in tiles.slices:
            output[..., tile, :] = tiles.run(mlp, [tensor[..., tile, :] for tensor in inputs])
    return output


class _Tiles:
    """One call of an MLP. It holds no activations, so that gradient checkpointing can free them.

    Attributes:
        weights: The MLP's parameters that train.
        slices: The tokens of each tile. Their sizes are nearly equal, because a short last one makes a slow matmul.
    """

    def __init__(self, mlp: Any, inputs: Sequence[Tensor]) -> None:
        self.mlp = mlp
        self.weights = [weight for weight in mlp.parameters() if weight.requires_grad]
        hidden = inputs[0]
        length = hidden.shape[_TOKEN_DIM]
        rows = math.prod(hidden.shape[:_TOKEN_DIM])
        count = math.ceil(length / max(1, mlp.tile_tokens // rows))
        self.slices = [slice(*ends) for ends in pairwise(length * index // count for index in range(count + 1))]
        self._device_type = hidden.device.type
        self._is_autocast = torch.is_autocast_enabled(self._device_type)
        self._autocast_dtype = torch.get_autocast_dtype(self._device_type)

    def run(self, mlp: Any, inputs: Sequence[Tensor]) -> Tensor:
        """Return the output of the MLP, or of a copy of it, for one tile."""
        with self._autocast():
            return mlp.untiled_forward(*inputs)

    def _autocast(self) -> AbstractContextManager:
        """Return the forward pass's autocast. Its cache would keep a 16-bit copy of every layer's weights."""
        return torch.autocast(self._device_type, self._autocast_dtype, self._is_autocast, cache_enabled=False)


class _UnwrittenOutput(torch.autograd.Function):
    """Returns room for an MLP's output, and computes the gradients by running the MLP again, tile by tile.

    The caller writes the output. Gradient checkpointing stops recomputing a layer once the last tensor has been saved,
    so in this order it skips an MLP that ends its layer, and tiles cost no third forward pass.
    """

    @staticmethod
    def forward(ctx: Any, tiles: _Tiles, *inputs_and_weights: Tensor) -> Tensor:
        inputs = inputs_and_weights[: len(inputs_and_weights) - len(tiles.weights)]
        ctx.tiles = tiles
        ctx.save_for_backward(*inputs)
        like = tiles.run(tiles.mlp, [tensor[..., :2, :] for tensor in inputs])  # This gives the width and the dtype.
        return like.new_empty(*inputs[0].shape[:-1], like.shape[-1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        tiles: _Tiles = ctx.tiles
        inputs = ctx.saved_tensors
        needed = [index for index in range(len(inputs)) if ctx.needs_input_grad[1 + index]]
        d_inputs = {index: torch.zeros_like(inputs[index]) for index in needed}
        # A weight's hooks must see its whole gradient once, so each tile's part goes to an alias of the weight.
        aliases = {weight: nn.Parameter(weight.detach()) for weight in tiles.weights}
        d_weights = [torch.zeros_like(alias, dtype=_sum_dtype(alias)) for alias in aliases.values()]

        with temporary_copies(), torch.enable_grad():
            mlp = replica(tiles.mlp, lambda weight: aliases.get(weight, weight), keep_hooks=False)
            for tile in tiles.slices:
                parts = [tensor[..., tile, :].detach() for tensor in inputs]
                sources = [*(parts[index].requires_grad_() for index in needed), *aliases.values()]
                totals = [*(d_inputs[index][..., tile, :] for index in needed), *d_weights]
                _add_gradients_(totals, tiles.run(mlp, parts), sources, d_output[..., tile, :])
        return None, *map(d_inputs.get, range(len(inputs))), *d_weights


def _sum_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype in which a weight's gradient is summed. Autograd casts the sum to the weight's own."""
    return torch.promote_types(weight.dtype, torch.float32)


def _add_gradients_(totals: list[Tensor], output: Tensor, sources: list[Tensor], d_output: Tensor) -> None:
    """Add the gradient of each source to its total."""
    gradients = torch.autograd.grad(output, sources, d_output, allow_unused=True)
    for total, gradient in zip(totals, gradients, strict=True):
        if gradient is not None:
            total += gradient
