"""The elementwise work of a decoder layer on a GPU: RMSNorm, the residual add, rotary embeddings and SwiGLU.

Each function is one launch in forward and one in backward. It computes in fp32, whatever dtypes it reads and writes.
Tile sizes follow from the widths alone, so a row's result depends neither on a timing nor on the other rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lit_rlhf.kernels.ops import Context

_TILE = 2048  # A program handles this many numbers at a time, or one row if that is longer.
_BACKWARD_PROGRAMS = 1024  # Each of them writes one partial sum of a norm's weight gradient.
_ADAPTER_ROWS = 16
_ADAPTER_COLUMNS = 128
_ADAPTER_PROGRAMS = 128  # This many programs fill a GPU. With fewer, an adapter's outputs are split among more.
MOST_ADAPTERS = 3
MAX_ADAPTER_RANK = 64


class Norm(NamedTuple):
    """The parameters of an RMSNorm."""

    weight: Tensor
    epsilon: float


def add_and_normalize(residual: Tensor, update: Tensor | None, norm: Norm, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return `residual + update` in the residual's dtype, and its RMSNorm in `dtype`.

    Without an `update`, the first result equals `residual`. Go on with it all the same, because backward then adds the
    gradients of both results in one launch.
    """
    if update is not None:
        update = update.contiguous()
    return _Normalize.apply(residual.contiguous(), update, norm.weight, None, None, norm.epsilon, dtype)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, norm: Norm | None) -> Tensor:
    """Apply an optional RMSNorm and then Llama's rotary embedding to (B, S, heads, D). The angles are (B, S, D)."""
    weight, epsilon = norm or (None, 0.0)
    cos = cos.expand_as(heads[:, :, 0]).contiguous()
    sin = sin.expand_as(heads[:, :, 0]).contiguous()
    _, rotated = _Normalize.apply(heads.contiguous(), None, weight, cos, sin, epsilon, heads.dtype)
    return rotated


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`. Backward computes the SiLU again, so it is not kept."""
    return _SwiGLU.apply(gate.contiguous(), up.contiguous())


def add_adapters_(inputs: Tensor, adapters: Sequence[tuple[Tensor, Tensor, Tensor, float]]) -> None:
    """Add the outputs of LoRA adapters with the same few rows of inputs, in one launch and without gradients.

    Each adapter is `(outputs, down, up, scale)`, and does `outputs += scale * (inputs @ down.T) @ up.T`. All tensors
    are contiguous and have 16 bits.
    """
    rows, width = inputs.shape
    arguments: list[Any] = []
    sizes = {}
    for index in range(MOST_ADAPTERS):
        adapter = adapters[min(index, len(adapters) - 1)]  # No program reads the arguments of a missing adapter.
        arguments += adapter
        sizes[f"COLUMNS_{index}"], sizes[f"RANK_{index}"] = adapter[2].shape
    row_tiles = triton.cdiv(rows, _ADAPTER_ROWS)
    column_tiles = triton.cdiv(max(len(up) for _, _, up, _ in adapters), _ADAPTER_COLUMNS)
    splits = min(column_tiles, triton.cdiv(_ADAPTER_PROGRAMS, row_tiles))
    block_rank = triton.next_power_of_2(max(16, *(len(down) for _, down, _, _ in adapters)))
    tiles = {"TILE_ROWS": _ADAPTER_ROWS, "BLOCK": _ADAPTER_COLUMNS, "BLOCK_RANK": block_rank, "num_warps": 8}
    with torch.cuda.device_of(inputs):
        _add_adapters[row_tiles, splits, len(adapters)](inputs, *arguments, rows, WIDTH=width, **sizes, **tiles)


def _row_tiles(inputs: Tensor, cos: Tensor | None) -> tuple[int, int, dict[str, int]]:
    """Return the number of rows, the number of tiles, and the constants of a launch that normalises or rotates."""
    width = inputs.shape[-1]
    rows = inputs.numel() // width
    block = triton.next_power_of_2(width)
    tile_rows = max(1, _TILE // block)
    heads = 1
    if cos is not None:
        heads = inputs.shape[-2]
    warps = min(16, tile_rows * block // 256)
    constants = {"HEADS": heads, "WIDTH": width, "TILE_ROWS": tile_rows, "BLOCK": block, "num_warps": warps}
    return rows, triton.cdiv(rows, tile_rows), constants


class _Normalize(torch.autograd.Function):
    """Adds an update, normalises the sum and rotates the result. A step whose tensors are None is left out."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        update: Tensor | None,
        weight: Tensor | None,
        cos: Tensor | None,
        sin: Tensor | None,
        epsilon: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        rows, tiles, constants = _row_tiles(inputs, cos)
        outputs = torch.empty_like(inputs, dtype=dtype)
        new_sums = None
        ctx.update_dtype = None
        if update is not None:
            new_sums = torch.empty_like(inputs)
            ctx.update_dtype = update.dtype
        with torch.cuda.device_of(inputs):
            _normalize[(tiles,)](inputs, update, weight, cos, sin, new_sums, outputs, rows, epsilon, **constants)
        sums = inputs if new_sums is None else new_sums
        ctx.save_for_backward(None if weight is None else sums, weight, cos, sin)  # A rotation alone needs no input.
        ctx.set_materialize_grads(False)
        ctx.epsilon = epsilon
        ctx.input_dtype = inputs.dtype
        return sums, outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_sums: Tensor | None, d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_outputs is None:
            d_update = None if ctx.update_dtype is None else d_sums
            return d_sums, d_update, None, None, None, None, None
        sums, weight, cos, sin = ctx.saved_tensors
        d_outputs = d_outputs.contiguous()
        if d_sums is not None:
            d_sums = d_sums.contiguous()
        rows, tiles, constants = _row_tiles(d_outputs, cos)

        d_inputs = torch.empty_like(d_outputs, dtype=ctx.input_dtype)
        d_update = None
        if ctx.update_dtype is not None:
            d_update = torch.empty_like(d_outputs, dtype=ctx.update_dtype)
        programs = tiles
        d_weights = None
        if ctx.needs_input_grad[2]:
            programs = min(tiles, _BACKWARD_PROGRAMS)
            d_weights = d_outputs.new_empty((programs, len(weight)), dtype=torch.float32)
        read = (d_outputs, d_sums, sums, weight, cos, sin)
        with torch.cuda.device_of(d_outputs):
            _normalize_backward[(programs,)](*read, d_inputs, d_update, d_weights, rows, ctx.epsilon, **constants)
        d_weight = None if d_weights is None else d_weights.sum(0)
        return d_inputs, d_update, d_weight, None, None, None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, gate: Tensor, up: Tensor) -> Tensor:
        outputs = torch.empty_like(gate)
        _launch_over(_swiglu, gate, up, outputs)
        ctx.save_for_backward(gate, up)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, d_outputs: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate = torch.empty_like(gate)
        d_up = torch.empty_like(up)
        _launch_over(_swiglu_backward, gate, up, d_outputs.contiguous(), d_gate, d_up)
        return d_gate, d_up


def _launch_over(kernel: triton.JITFunction, *tensors: Tensor) -> None:
    """Launch a kernel over all the numbers of tensors that have one shape."""
    count = tensors[0].numel()
    width = tensors[0].shape[-1]
    with torch.cuda.device_of(tensors[0]):
        kernel[(triton.cdiv(count, _TILE),)](*tensors, count // width, WIDTH=width, BLOCK=_TILE, num_warps=8)


@triton.jit
def _read(pointers: tl.tensor, is_inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, is_inside, 0.0).to(tl.float32)


@triton.jit
def _rounded(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Round fp32 values as if they were stored at the pointer `like`, and read again."""
    return values.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def _inverse_rms(values: tl.tensor, epsilon: tl.float32, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]


@triton.jit(do_not_specialize=["rows"])
def _normalize(
    inputs: tl.tensor,
    updates: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    sums: tl.tensor,
    outputs: tl.tensor,
    rows: tl.int64,
    epsilon: tl.float32,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Do the forward pass of `_Normalize` for one tile of rows. HEADS rows in turn share their angles."""
    row = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    is_inside = (row < rows) & (column < WIDTH)
    place = row * WIDTH + column

    values = _read(inputs + place, is_inside)
    if updates is not None:
        values = _rounded(values + _read(updates + place, is_inside), sums)
        tl.store(sums + place, values, is_inside)
    if weight is not None:
        scale = _inverse_rms(values, epsilon, WIDTH)
        values = _rounded(values * scale * _read(weight + column, column < WIDTH), outputs)
    if cos is not None:
        # Each feature turns together with its partner in the other half of the row.
        partner = (column + WIDTH // 2) % WIDTH
        partners = _read(inputs + row * WIDTH + partner, is_inside)
        if weight is not None:
            partners = _rounded(partners * scale * _read(weight + partner, column < WIDTH), outputs)
        partners = tl.where(column < WIDTH // 2, -partners, partners)
        angle = row // HEADS * WIDTH + column
        values = values * _read(cos + angle, is_inside) + partners * _read(sin + angle, is_inside)
    tl.store(outputs + place, values, is_inside)


@triton.jit(do_not_specialize=["rows"])
def _normalize_backward(
    d_outputs: tl.tensor,
    d_sums: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    d_inputs: tl.tensor,
    d_updates: tl.tensor,
    d_weights: tl.tensor,
    rows: tl.int64,
    epsilon: tl.float32,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Do the backward pass for this program's tiles, and write their part of the weight's gradient."""
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    d_weight = tl.zeros([TILE_ROWS, BLOCK], tl.float32)
    for first_row in range(program * TILE_ROWS, rows, tl.num_programs(0) * TILE_ROWS):
        row = (first_row + tl.arange(0, TILE_ROWS).to(tl.int64))[:, None]
        is_inside = (row < rows) & (column < WIDTH)
        place = row * WIDTH + column

        gradient = _read(d_outputs + place, is_inside)
        if cos is not None:
            partner = (column + WIDTH // 2) % WIDTH
            angles = row // HEADS * WIDTH
            partners = _read(d_outputs + row * WIDTH + partner, is_inside) * _read(sin + angles + partner, is_inside)
            partners = tl.where(column < WIDTH // 2, partners, -partners)
            gradient = gradient * _read(cos + angles + column, is_inside) + partners
        if weight is not None:
            values = _read(sums + place, is_inside)
            scale = tl.where(row < rows, _inverse_rms(values, epsilon, WIDTH), 0.0)
            normalized = values * scale
            d_weight += gradient * normalized
            gradient *= _read(weight + column, column < WIDTH)
            gradient = scale * (gradient - normalized * (tl.sum(gradient * normalized, 1) / WIDTH)[:, None])
        if d_sums is not None:
            gradient += _read(d_sums + place, is_inside)
        tl.store(d_inputs + place, gradient, is_inside)
        if d_updates is not None:
            tl.store(d_updates + place, gradient, is_inside)
    if d_weights is not None:
        tl.store(d_weights + program * WIDTH + column, tl.sum(d_weight, 0)[None, :], column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _swiglu(
    gates: tl.tensor, ups: tl.tensor, outputs: tl.tensor, rows: tl.int64, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_inside = place < rows * WIDTH
    gate = _read(gates + place, is_inside)
    tl.store(outputs + place, gate * tl.sigmoid(gate) * _read(ups + place, is_inside), is_inside)


@triton.jit(do_not_specialize=["rows"])
def _swiglu_backward(
    gates: tl.tensor,
    ups: tl.tensor,
    d_outputs: tl.tensor,
    d_gates: tl.tensor,
    d_ups: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_inside = place < rows * WIDTH
    gate = _read(gates + place, is_inside)
    gradient = _read(d_outputs + place, is_inside)
    sigmoid = tl.sigmoid(gate)
    slope = sigmoid * (1 + gate * (1 - sigmoid))
    tl.store(d_gates + place, gradient * slope * _read(ups + place, is_inside), is_inside)
    tl.store(d_ups + place, gradient * gate * sigmoid, is_inside)


@triton.jit(do_not_specialize=["rows"])
def _add_adapters(
    inputs: tl.tensor,
    outputs_0: tl.tensor,
    down_0: tl.tensor,
    up_0: tl.tensor,
    scale_0: tl.float32,
    outputs_1: tl.tensor,
    down_1: tl.tensor,
    up_1: tl.tensor,
    scale_1: tl.float32,
    outputs_2: tl.tensor,
    down_2: tl.tensor,
    up_2: tl.tensor,
    scale_2: tl.float32,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    COLUMNS_0: tl.constexpr,
    RANK_0: tl.constexpr,
    COLUMNS_1: tl.constexpr,
    RANK_1: tl.constexpr,
    COLUMNS_2: tl.constexpr,
    RANK_2: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """Add the output of the adapter that the program's third index selects."""
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    if tl.program_id(2) == 0:
        _add_adapter(inputs, outputs_0, down_0, up_0, scale_0, row, rows, WIDTH, COLUMNS_0, RANK_0, BLOCK, BLOCK_RANK)
    elif tl.program_id(2) == 1:
        _add_adapter(inputs, outputs_1, down_1, up_1, scale_1, row, rows, WIDTH, COLUMNS_1, RANK_1, BLOCK, BLOCK_RANK)
    else:
        _add_adapter(inputs, outputs_2, down_2, up_2, scale_2, row, rows, WIDTH, COLUMNS_2, RANK_2, BLOCK, BLOCK_RANK)


@triton.jit
def _add_adapter(
    inputs: tl.tensor,
    outputs: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    scale: tl.float32,
    row: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """Add one adapter's output to a tile of rows, in this program's share of the columns.

    It rounds where the learner's two matmuls do: after the projection down, and after the sum.
    """
    rank = tl.arange(0, BLOCK_RANK)[:, None]
    low_rank = tl.zeros([row.shape[0], BLOCK_RANK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        feature = (start + tl.arange(0, BLOCK))[None, :]
        values = tl.load(inputs + row * WIDTH + feature, (row < rows) & (feature < WIDTH), 0.0)
        weights = tl.load(down + rank * WIDTH + feature, (rank < RANK) & (feature < WIDTH), 0.0)
        low_rank = tl.dot(values, tl.trans(weights), low_rank)
    rounded = low_rank.to(inputs.dtype.element_ty)

    for tile in range(tl.program_id(1), tl.cdiv(COLUMNS, BLOCK), tl.num_programs(1)):
        column = (tile * BLOCK + tl.arange(0, BLOCK))[None, :]
        weights = tl.load(up + column * RANK + rank, (rank < RANK) & (column < COLUMNS), 0.0)
        is_inside = (row < rows) & (column < COLUMNS)
        place = outputs + row * COLUMNS + column
        tl.store(place, _read(place, is_inside) + scale * tl.dot(rounded, weights), is_inside)
