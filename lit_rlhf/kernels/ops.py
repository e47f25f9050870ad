"""The CPU kernels as functions of tensors, with the gradients of those that training passes through."""

import ctypes
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_rlhf._patches import torch as onednn
from lit_rlhf.kernels import build

FEWEST_OUTPUTS = 8  # of `linear`

_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}
_SIGNATURES = {  # after the count of threads: pointers, whole numbers, floats
    "linear": "ppppiii",
    "transpose": "ppii",
    "attend": "pppppppppiiiiiiiiiiff",
    "attend_packed": "ppppppiiiiiif",
    "attend_packed_backward": "ppppppppppiiiiiiiif",
    "gelu": "ppi",
    "gelu_backward": "pppi",
    "rms_norm": "pppiif",
    "rms_norm_backward": "pppppiiif",
    "draw": "ppppiif",
    "statistics": "ppppii",
    "statistics_backward": "ppppii",
}
_TAPE: ContextVar[list[Callable[[], object]] | None] = ContextVar("tape", default=None)


def available(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    return plain and tensor.is_cpu and tensor.dtype == torch.float32 and build.library() is not None


@functools.cache
def _kernel(library: ctypes.CDLL, name: str) -> Any:
    kernel = getattr(library, name)
    kernel.argtypes, kernel.restype = [_TYPES[kind] for kind in "i" + _SIGNATURES[name]], None
    return kernel


def call(name: str, tensors: Sequence[Tensor | None], *numbers: float) -> None:
    pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    bound = functools.partial(_kernel(build.library(), name), torch.get_num_threads(), *pointers, *numbers)
    if (tape := _TAPE.get()) is not None:
        vars(bound)["tensors"] = tensors  # keeps the pointers valid
        tape.append(bound)
    bound()


@contextmanager
def recording(tape: list[Callable[[], object]]) -> Iterator[None]:
    """Each kernel that runs meanwhile is added to `tape`, as a call that repeats it on the same memory."""
    token = _TAPE.set(tape)
    try:
        yield
    finally:
        _TAPE.reset(token)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for few rows."""
    outputs, width = weight.shape
    *rows, found = inputs.shape
    if found != width or inputs.dtype != torch.float32:
        raise ValueError(f"A layer of {width} fp32 inputs got {found} of {inputs.dtype}.")
    result = inputs.new_empty((*rows, outputs))
    call("linear", (inputs.contiguous(), weight, bias, result), inputs.numel() // width, width, outputs)
    return result


def transpose(matrix: Tensor) -> Tensor:
    """`matrix.T.contiguous()`, which torch runs on one thread."""
    result = matrix.new_empty(matrix.T.shape)
    call("transpose", (matrix.contiguous(), result), *matrix.shape)
    return result


class PageTable(NamedTuple):
    """Where each of R rows has its keys and values. The rows of a group are neighbours."""

    rows: Tensor  # (4 or more, R): prompt length, own tokens in the cache, place in the group, and the group's size
    pages: Tensor  # (R, columns): the prompt's, and from column `prompt_pages` on the row's own
    prompt_pages: int
    page_tokens: int


AttentionSettings = tuple[float, int | None, float | None, bool, Tensor | None]


def attend(
    new: tuple[Tensor, Tensor, Tensor], cache: Sequence[Tensor], table: PageTable, settings: AttentionSettings
) -> Tensor:
    """One token's query, key and value, (R, heads, 1, D) each, to (R, 1, heads, D). Stores the key and value.

    `cache` has keys and values of shape (heads, slots, D). `settings` are the scale, the window, the soft cap, whether
    windows are chunks, and each head's sink.
    """
    query, key, value = (tensor.contiguous() for tensor in new)
    (rows, queries, _, width), (heads, slots, _) = query.shape, cache[0].shape
    scale, window, soft_cap, chunked, sinks = settings
    output = query.new_empty(rows, 1, queries, width)
    sizes = (rows, heads, queries // heads, width, slots, table.pages.shape[1], table.prompt_pages, table.page_tokens)
    tensors = (query, key, value, *cache, table.rows, table.pages, sinks, output)
    call("attend", tensors, *sizes, window or 0, chunked, scale, soft_cap or 0)
    return output


def draw(logits: Tensor, uniforms: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs, (R,) each, by inverse CDF from softmax(scale * logits)."""
    tokens, logprobs = logits.new_empty(len(logits), dtype=torch.long), logits.new_empty(len(logits))
    call("draw", (logits.contiguous(), uniforms.float().contiguous(), tokens, logprobs), *logits.shape, scale)
    return tokens, logprobs


def statistics(logits: Tensor, targets: Tensor, logprobs: Tensor, entropy: Tensor) -> None:
    """Fills in the targets' log-probs and the entropy, (T,) each."""
    call("statistics", (logits, _checked(targets, logits), logprobs, entropy), *logits.shape)


def statistics_backward_(logits: Tensor, targets: Tensor, d_logprobs: Tensor, d_entropy: Tensor) -> None:
    """Overwrites the logits with their gradient."""
    tensors = (logits, _checked(targets, logits), d_logprobs.contiguous(), d_entropy.contiguous())
    call("statistics_backward", tensors, *logits.shape)


def _checked(targets: Tensor, logits: Tensor) -> Tensor:
    if ((targets < 0) | (targets >= logits.shape[1])).any():
        raise IndexError(f"A token id lies outside the model's vocabulary of {logits.shape[1]}.")
    return targets.long().contiguous()


_MAX_BLOCK_WIDTH = 32  # floats that a kernel adds to a gradient at once
_MAX_COPIES = 8  # of the keys' gradient, one for each thread that works on a head
_NORM_PARTS = 32


class Context(Protocol):
    """autograd's `ctx`, whose own class declares few of its attributes."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    numbers: tuple[float, ...]  # ours: what the backward kernel takes after its tensors

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


class GELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        output = inputs.new_empty(inputs.shape)
        call("gelu", (inputs.contiguous(), output), inputs.numel())
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, d_output: Tensor) -> Tensor:
        (inputs,) = ctx.saved_tensors
        d_inputs = inputs.new_empty(inputs.shape)
        call("gelu_backward", (inputs.contiguous(), d_output.contiguous(), d_inputs), inputs.numel())
        return d_inputs


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.numbers = (epsilon,)
        return rms_norm(inputs, weight, epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, d_output: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        width = inputs.shape[-1]
        d_inputs, d_weight = inputs.new_empty(inputs.shape), inputs.new_zeros(_NORM_PARTS, width)
        if weight.shape != (width,):
            raise RuntimeError("A norm's weight was not gathered for the backward pass.")
        tensors = (inputs.contiguous(), weight.contiguous(), d_output.contiguous(), d_inputs, d_weight)
        call("rms_norm_backward", tensors, inputs.numel() // width, width, _NORM_PARTS, *ctx.numbers)
        return d_inputs, d_weight.sum(0), None


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Without gradients. `weight` has the size of the last dimension."""
    output, width = inputs.new_empty(inputs.shape), inputs.shape[-1]
    call("rms_norm", (inputs.contiguous(), weight.contiguous(), output), inputs.numel() // width, width, epsilon)
    return output


class PackedAttention(torch.autograd.Function):
    """Takes contiguous queries (S, heads, D), keys and values (key heads, S, D), and (runs, 4) bounds: each run's start
    and stop, and its prefix's. The runs cover the row. `sinks` are (heads,). Returns (S, heads, D).
    """

    @staticmethod
    def forward(
        ctx: Context,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        runs: Tensor,
        window: int,
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        (tokens, queries, width), heads = query.shape, len(key)
        output, log_totals = torch.empty_like(query), query.new_empty(tokens, queries)
        ctx.numbers = (len(runs), tokens, heads, queries // heads, width, window, scale)
        call("attend_packed", (query, key, value, runs, output, log_totals), *ctx.numbers)
        sunk = None  # (S, heads) the weight that the sink takes
        if sinks is not None:  # with the whole softmax's output and denominator, the backward kernel holds as it is
            output *= (log_totals - sinks).sigmoid()[..., None]
            sunk, log_totals = (sinks - log_totals).sigmoid(), log_totals.logaddexp(sinks)
        ctx.save_for_backward(query, key, value, runs, output, log_totals, sunk)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, d_output: Tensor) -> Any:
        *saved, sunk = (tensor if tensor is None else tensor.contiguous() for tensor in ctx.saved_tensors)
        (heads, tokens, width), threads = saved[1].shape, torch.get_num_threads()
        parts = min(threads // math.gcd(threads, heads), _MAX_COPIES)
        padded = math.ceil(width / _MAX_BLOCK_WIDTH) * _MAX_BLOCK_WIDTH
        d_query, d_pair = torch.empty_like(saved[0]), d_output.new_zeros(2, parts, heads, tokens, padded)
        tensors = (*saved, d_output.contiguous(), d_query, *d_pair)
        *sizes, scale = ctx.numbers
        call("attend_packed_backward", tensors, *sizes, parts, padded, scale)
        d_key, d_value = (d_pair.sum(1) if parts > 1 else d_pair[:, 0])[..., :width]
        d_sinks = None if sunk is None else -(sunk * (saved[4] * d_output).sum(-1)).sum(0)
        return d_query, d_key, d_value, None, None, None, d_sinks


FEWEST_WEIGHTS = 2**16
_FEWEST_ROWS = 16


@functools.cache
def prefers_onednn() -> bool:
    """By the processor and not by a timing, so that a machine always rounds the same way."""
    name = getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name", "")
    return (
        "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    )


def is_onednn_faster(inputs: Tensor, weight: Tensor) -> bool:
    if not (available(inputs) and available(weight) and prefers_onednn()) or torch.is_autocast_enabled("cpu"):
        return False
    return weight.numel() >= FEWEST_WEIGHTS and inputs.numel() >= _FEWEST_ROWS * inputs.shape[-1]


def large_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool = False) -> Tensor:
    """`F.linear`. A `transposed` weight is (inputs, outputs), as GPT-2 keeps it."""
    if is_onednn_faster(inputs, weight):
        return _Linear.apply(inputs, weight, bias, transposed)
    return F.linear(inputs, weight.T if transposed else weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        # The parameter itself and not a view, which ZeRO-3 would not fill again. A frozen one needs no inputs.
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.numbers = (transposed,)
        return onednn.linear(inputs, weight.T if transposed else weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, d_output: Tensor) -> Any:
        (inputs, weight), (transposed,) = ctx.saved_tensors, ctx.numbers
        d_inputs = d_weight = None
        d_rows = d_output.reshape(-1, d_output.shape[-1]).contiguous()
        if ctx.needs_input_grad[0]:
            d_inputs = onednn.linear(d_rows, weight if transposed else weight.T, None).view(*d_output.shape[:-1], -1)
        if ctx.needs_input_grad[1]:
            rows = inputs.reshape(len(d_rows), -1).contiguous()
            d_weight = onednn.linear(rows.T, d_rows.T, None) if transposed else onednn.linear(d_rows.T, rows.T, None)
        return d_inputs, d_weight, d_rows.sum(0) if ctx.needs_input_grad[2] else None, None
