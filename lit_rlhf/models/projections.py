"""Runs the linear layers that read the same input as one operation on a GPU, together with their LoRA adapters.

Stock code casts the input once for each layer, and takes a pass over memory to scale an adapter's output, to add it, to
add up the input's gradients and to cast a weight's gradient. Here the matmuls do those things as they write their
results. A name such as `d_inputs` is the gradient of the loss with respect to `inputs`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_rlhf._patches.peft import is_adapter_layer
from lit_rlhf._patches.torch import runs_only_its_class
from lit_rlhf.models.layers import Linear16Bit
from lit_rlhf.models.lora import adds_only_low_rank


class _Weights(NamedTuple):
    """The tensors of a linear layer, or their gradients. `down` and `up` are an adapter's A and B."""

    weight: Any
    bias: Any
    down: Any = None
    up: Any = None


_FIELDS = len(_Weights._fields)


class _Projection(NamedTuple):
    """A linear layer, and the scale of its adapter's output if it has one."""

    weights: _Weights
    scale: float = 0.0


def matmul_dtype(inputs: Tensor) -> torch.dtype:
    """Return the dtype in which a linear layer would multiply these inputs."""
    if torch.is_autocast_enabled(inputs.device.type):
        return torch.get_autocast_dtype(inputs.device.type)
    return inputs.dtype


def project(inputs: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Return each layer's output for (B, S, H) inputs. A layer with hooks, or of another kind, is simply called."""
    projections = {}
    for layer in layers:
        projection = _projection_of(layer)
        # A 16-bit layer in an fp32 pass casts its weight again in backward, where this would keep the copy.
        if projection is not None and projection.weights.weight.itemsize >= matmul_dtype(inputs).itemsize:
            projections[layer] = projection
    outputs: dict[nn.Module, Tensor] = {}
    if projections:
        outputs = dict(zip(projections, _project_together(inputs, list(projections.values())), strict=True))
    return [outputs[layer] if layer in outputs else layer(inputs) for layer in layers]


def can_project(layer: nn.Module) -> bool:
    """Return whether `project` computes this layer's output itself."""
    return _projection_of(layer) is not None


def _projection_of(layer: Any) -> _Projection | None:
    """Return what a layer computes, or None if calling it might do more than that."""
    if _is_bare_linear(layer):
        return _Projection(_Weights(layer.weight, layer.bias))
    if not (is_adapter_layer(layer) and adds_only_low_rank(layer) and runs_only_its_class(layer)):
        return None
    base = layer.base_layer
    if not _is_bare_linear(base) or len(layer.active_adapters) != 1:
        return None
    (name,) = layer.active_adapters
    if layer.disable_adapters or name not in layer.lora_A:
        return _Projection(_Weights(base.weight, base.bias))
    down = layer.lora_A[name]
    up = layer.lora_B[name]
    dropout = layer.lora_dropout[name]
    drops_inputs = dropout.training and getattr(dropout, "p", 0)
    if drops_inputs or not (_is_bare_linear(down) and _is_bare_linear(up) and runs_only_its_class(dropout)):
        return None
    return _Projection(_Weights(base.weight, base.bias, down.weight, up.weight), float(layer.scaling[name]))


def _is_bare_linear(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, Linear16Bit) and runs_only_its_class(layer)


def _project_together(inputs: Tensor, projections: list[_Projection]) -> list[Tensor]:
    dtype = matmul_dtype(inputs)
    rows = inputs.flatten(0, -2).to(dtype)
    is_decode_step = inputs.shape[-2] == 1 and not torch.is_grad_enabled()
    with torch.no_grad():
        cast = [_Projection(_cast(weights, dtype), scale) for weights, scale in projections]
        adapted = [weights for weights, _ in cast if weights.down is not None]
        downs = None
        low_rank = None
        if adapted and not (is_decode_step and _suit_the_decode_kernel(adapted)):
            downs = _side_by_side([weights.down for weights in adapted], dim=0)
            low_rank = rows @ downs.T

    parameters = [tensor for weights, _ in projections for tensor in weights]
    outputs = _Outputs.apply(rows, (cast, downs, low_rank), *parameters)
    with torch.no_grad():
        _write_outputs(outputs, rows, cast, low_rank)
    return [output.unflatten(0, inputs.shape[:-1]) for output in outputs]


def _cast(weights: _Weights, dtype: torch.dtype) -> _Weights:
    return _Weights._make(None if tensor is None else tensor.to(dtype) for tensor in weights)


def _side_by_side(tensors: list[Tensor], dim: int) -> Tensor:
    """Concatenate tensors, without copying one that is alone."""
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat(tensors, dim)


def _suit_the_decode_kernel(adapted: list[_Weights]) -> bool:
    from lit_rlhf.kernels.triton_layers import MAX_ADAPTER_RANK, MOST_ADAPTERS

    are_small = all(len(weights.down) <= MAX_ADAPTER_RANK and weights.down.itemsize == 2 for weights in adapted)
    return are_small and len(adapted) <= MOST_ADAPTERS


def _write_outputs(outputs: Sequence[Tensor], rows: Tensor, cast: list[_Projection], low_rank: Tensor | None) -> None:
    """Compute the layers' outputs. `low_rank` holds all adapters' projections down, except in a decode step."""
    adapters = []
    for output, ((weight, bias, down, up), scale) in zip(outputs, cast, strict=True):
        if bias is None:
            torch.mm(rows, weight.T, out=output)
        else:
            torch.addmm(bias, rows, weight.T, out=output)
        if down is not None:
            adapters.append((output, down.contiguous(), up.contiguous(), scale))

    if low_rank is not None:
        parts = low_rank.split([len(down) for _, down, _, _ in adapters], dim=1)
        for (output, _, up, scale), part in zip(adapters, parts, strict=True):
            output.addmm_(part, up.T, alpha=scale)
    elif adapters:
        from lit_rlhf.kernels.triton_layers import add_adapters_

        add_adapters_(rows.contiguous(), adapters)


class _Outputs(torch.autograd.Function):
    """Returns the layers' outputs unwritten, and computes their gradients.

    The caller writes the outputs. Gradient checkpointing stops recomputing a layer once the last tensor has been saved,
    so in this order it skips the last matmul, whose result backward does not need.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, prepared: tuple, *parameters: Tensor | None) -> tuple[Tensor, ...]:
        cast, downs, low_rank = prepared
        ctx.scales = [scale for _, scale in cast]
        ctx.dtypes = [None if parameter is None else parameter.dtype for parameter in parameters]
        trains = any(ctx.needs_input_grad[2:])
        matrices = [matrix for weights, _ in cast for matrix in (weights.weight, weights.up)]
        ctx.save_for_backward(rows if trains else None, downs, low_rank, *matrices)
        return tuple(rows.new_empty(len(rows), len(weights.weight)) for weights, _ in cast)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        rows, downs, low_rank, *matrices = ctx.saved_tensors
        weights = matrices[0::2]
        ups = matrices[1::2]
        is_needed = _by_layer(ctx.needs_input_grad[2:])
        dtypes = _by_layer(ctx.dtypes)
        gradients: list[dict[str, Tensor]] = [{} for _ in d_outputs]
        for index, d_output in enumerate(d_outputs):
            if is_needed[index].weight:
                gradients[index]["weight"] = _matmul(d_output.T, rows, dtypes[index].weight)
            if is_needed[index].bias:
                gradients[index]["bias"] = d_output.sum(0, dtype=dtypes[index].bias)

        terms = list(zip(d_outputs, weights, strict=True))  # The inputs' gradient is the sum of these products.
        adapted = [index for index, up in enumerate(ups) if up is not None]
        if adapted:
            ranks = [ups[index].shape[1] for index in adapted]
            d_parts = [(d_outputs[index] @ ups[index]).mul_(ctx.scales[index]) for index in adapted]
            d_low_rank = _side_by_side(d_parts, dim=1)
            terms.insert(0, (d_low_rank, downs))  # A small term would be rounded away if it were added last.
            if any(is_needed[index].down or is_needed[index].up for index in adapted):
                dtype = dtypes[adapted[0]].down
                d_downs = _matmul(d_low_rank.T, rows, dtype).split(ranks)
                for index, d_down, part in zip(adapted, d_downs, low_rank.split(ranks, dim=1), strict=True):
                    gradients[index]["down"] = d_down
                    gradients[index]["up"] = _matmul(d_outputs[index].T, part, dtype).mul_(ctx.scales[index])

        d_rows = None
        if ctx.needs_input_grad[0]:
            d_rows = torch.mm(*terms[0])
            for left, right in terms[1:]:
                d_rows.addmm_(left, right)
        return d_rows, None, *(layer.get(name) for layer in gradients for name in _Weights._fields)


def _by_layer(values: Sequence[object]) -> list[_Weights]:
    """Group values, one for each of `_Outputs`' parameters, by their layer."""
    return [_Weights._make(values[start : start + _FIELDS]) for start in range(0, len(values), _FIELDS)]


def _matmul(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `left @ right`. For an fp32 weight's gradient, cuBLAS writes its fp32 sums without rounding them."""
    if dtype == torch.float32 and left.dtype != dtype:
        return torch.mm(left, right, out_dtype=dtype)
    return left @ right
