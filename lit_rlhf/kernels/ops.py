"""The CPU kernels as functions of tensors, with gradients for those that training passes through."""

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

from lit_rlhf._patches import torch as torch_patches
from lit_rlhf.kernels import build

FEWEST_OUTPUTS = 8  # `linear` needs a layer with at least this many outputs.
FEWEST_WEIGHTS = 2**16  # oneDNN is only faster for a matmul with at least this many weights...
_FEWEST_ROWS = 16  # ...and this many rows.
_MAX_BLOCK_WIDTH = 32  # The attention kernel adds up to this many floats to a gradient at once.
_MAX_COPIES = 8  # Each thread that works on an attention head gets its own copy of the keys' gradient, up to this many.
_NORM_PARTS = 32  # The gradient of a norm's weight is summed in this many parts.

# The arguments of each kernel, after the number of threads: "p" is a pointer, "i" an integer and "f" a float.
_SIGNATURES = {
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
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}
_TRACED_CALLS: ContextVar[list[Callable[[], object]] | None] = ContextVar("traced_calls", default=None)

# The scale, the window, the soft cap, whether windows are chunks, and the sink of each head.
AttentionSettings = tuple[float, int | None, float | None, bool, Tensor | None]


def available(tensor: Tensor) -> bool:
    """Return whether the kernels can take this tensor. The first call for a suitable tensor builds them."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    return is_plain and tensor.is_cpu and tensor.dtype == torch.float32 and build.library() is not None


def call(name: str, tensors: Sequence[Tensor | None], *numbers: float) -> None:
    """Run a kernel on the memory of these tensors. None becomes a null pointer."""
    pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    bound = functools.partial(_kernel(build.library(), name), torch.get_num_threads(), *pointers, *numbers)
    traced_calls = _TRACED_CALLS.get()
    if traced_calls is not None:
        vars(bound)["tensors"] = tensors  # This keeps the pointers valid for as long as the call exists.
        traced_calls.append(bound)
    bound()


@functools.cache
def _kernel(library: ctypes.CDLL, name: str) -> Any:
    kernel = getattr(library, name)
    kernel.argtypes = [_C_TYPES[letter] for letter in "i" + _SIGNATURES[name]]
    kernel.restype = None
    return kernel


@contextmanager
def tracing(calls: list[Callable[[], object]]) -> Iterator[None]:
    """For each kernel that runs within the block, append to `calls` a call that repeats it on the same memory."""
    token = _TRACED_CALLS.set(calls)
    try:
        yield
    finally:
        _TRACED_CALLS.reset(token)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` with a kernel that is fast for few rows. It has no gradient."""
    outputs, width = weight.shape
    *rows, input_width = inputs.shape
    if input_width != width or inputs.dtype != torch.float32:
        raise ValueError(f"A layer of {width} fp32 inputs got {input_width} of {inputs.dtype}.")
    result = inputs.new_empty((*rows, outputs))
    call("linear", (inputs.contiguous(), weight, bias, result), inputs.numel() // width, width, outputs)
    return result


def transpose(matrix: Tensor) -> Tensor:
    """Return `matrix.T.contiguous()`, which torch would compute on only one thread."""
    result = matrix.new_empty(matrix.T.shape)
    call("transpose", (matrix.contiguous(), result), *matrix.shape)
    return result


class PageTable(NamedTuple):
    """Where each of R rows has its keys and values in the KV cache. The rows of a group are neighbours.

    Attributes:
        rows: (4 or more, R). For each row, its prompt's length, its cached completion tokens, its place in its group,
            and the size of that group.
        pages: (R, columns). The pages of the row's prompt, and then those of its completion.
        prompt_pages: The column of `pages` at which the completion's pages start.
        page_tokens: The size of a page.
    """

    rows: Tensor
    pages: Tensor
    prompt_pages: int
    page_tokens: int


def attend(
    new: tuple[Tensor, Tensor, Tensor], cache: Sequence[Tensor], table: PageTable, settings: AttentionSettings
) -> Tensor:
    """Store one new token's key and value for each row, and return its attention output, (R, 1, heads, D).

    `new` holds the token's query, key and value, (R, heads, 1, D) each. `cache` holds keys and values of shape
    (heads, slots, D).
    """
    query, key, value = (tensor.contiguous() for tensor in new)
    rows, query_heads, _, width = query.shape
    key_heads, slots, _ = cache[0].shape
    scale, window, soft_cap, chunked, sinks = settings
    output = query.new_empty(rows, 1, query_heads, width)
    tensors = (query, key, value, *cache, table.rows, table.pages, sinks, output)
    sizes = (rows, key_heads, query_heads // key_heads, width, slots)
    paging = (table.pages.shape[1], table.prompt_pages, table.page_tokens)
    call("attend", tensors, *sizes, *paging, window or 0, chunked, scale, soft_cap or 0)
    return output


def draw(logits: Tensor, uniforms: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Draw tokens by inverse CDF from softmax(scale * logits). Return them and their log-probs, (R,) each."""
    tokens = logits.new_empty(len(logits), dtype=torch.long)
    logprobs = logits.new_empty(len(logits))
    call("draw", (logits.contiguous(), uniforms.float().contiguous(), tokens, logprobs), *logits.shape, scale)
    return tokens, logprobs


def statistics(logits: Tensor, targets: Tensor, logprobs: Tensor, entropy: Tensor) -> None:
    """Fill in the targets' `logprobs` and the `entropy`, (T,) each."""
    call("statistics", (logits, _checked_targets(targets, logits), logprobs, entropy), *logits.shape)


def statistics_backward_(logits: Tensor, targets: Tensor, d_logprobs: Tensor, d_entropy: Tensor) -> None:
    """Overwrite the logits with their gradient."""
    tensors = (logits, _checked_targets(targets, logits), d_logprobs.contiguous(), d_entropy.contiguous())
    call("statistics_backward", tensors, *logits.shape)


def _checked_targets(targets: Tensor, logits: Tensor) -> Tensor:
    """Return the targets as a kernel takes them. A kernel does not check its bounds, so this does."""
    if ((targets < 0) | (targets >= logits.shape[1])).any():
        raise IndexError(f"A token id lies outside the model's vocabulary of {logits.shape[1]}.")
    return targets.long().contiguous()


class Context(Protocol):
    """The type of autograd's `ctx`, whose own class declares few of its attributes."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    numbers: tuple[float, ...]  # We add this one, for the arguments that a backward kernel takes after its tensors.

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


class GELU(torch.autograd.Function):
    """GELU in its tanh form."""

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


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Compute an RMS norm over the last dimension, whose size `weight` has. It has no gradient."""
    width = inputs.shape[-1]
    output = inputs.new_empty(inputs.shape)
    call("rms_norm", (inputs.contiguous(), weight.contiguous(), output), inputs.numel() // width, width, epsilon)
    return output


class RMSNorm(torch.autograd.Function):
    """`rms_norm` with a gradient."""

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
        if weight.shape != (width,):
            raise RuntimeError("A norm's weight was not gathered for the backward pass.")
        d_inputs = inputs.new_empty(inputs.shape)
        d_weight = inputs.new_zeros(_NORM_PARTS, width)
        tensors = (inputs.contiguous(), weight.contiguous(), d_output.contiguous(), d_inputs, d_weight)
        call("rms_norm_backward", tensors, inputs.numel() // width, width, _NORM_PARTS, *ctx.numbers)
        return d_inputs, d_weight.sum(0), None


class PackedAttention(torch.autograd.Function):
    """Attention over a packed row of S tokens, in which each run of tokens sees a prefix, and itself causally.

    It takes contiguous queries (S, heads, D), and keys and values (key heads, S, D). `runs`, of shape (runs, 4), holds
    each run's start and stop, the number of the run that it branches off or else -1, and the place before which it
    does. The runs cover the row. `sinks` has the shape (heads,). The output has the shape (S, heads, D).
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
        tokens, query_heads, width = query.shape
        key_heads = len(key)
        output = torch.empty_like(query)
        log_totals = query.new_empty(tokens, query_heads)  # The log of each softmax's denominator.
        ctx.numbers = (len(runs), tokens, key_heads, query_heads // key_heads, width, window, scale)
        call("attend_packed", (query, key, value, runs, output, log_totals), *ctx.numbers)
        sink_weights = None
        if sinks is not None:
            # Once the output and the denominator include the sink, the backward kernel needs no case for it.
            output *= (log_totals - sinks).sigmoid()[..., None]
            sink_weights = (sinks - log_totals).sigmoid()
            log_totals = log_totals.logaddexp(sinks)
        ctx.save_for_backward(query, key, value, runs, output, log_totals, sink_weights)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, d_output: Tensor) -> Any:
        *saved, sink_weights = ctx.saved_tensors
        query, key, value, runs, output, log_totals = (tensor.contiguous() for tensor in saved)
        key_heads, tokens, width = key.shape
        threads = torch.get_num_threads()
        copies = min(threads // math.gcd(threads, key_heads), _MAX_COPIES)
        padded_width = math.ceil(width / _MAX_BLOCK_WIDTH) * _MAX_BLOCK_WIDTH
        d_query = torch.empty_like(query)
        d_key_value = d_output.new_zeros(2, copies, key_heads, tokens, padded_width)
        tensors = (query, key, value, runs, output, log_totals, d_output.contiguous(), d_query, *d_key_value)
        *sizes, scale = ctx.numbers
        call("attend_packed_backward", tensors, *sizes, copies, padded_width, scale)

        summed = d_key_value.sum(1) if copies > 1 else d_key_value[:, 0]
        d_key, d_value = summed[..., :width]
        d_sinks = None
        if sink_weights is not None:
            d_sinks = -(sink_weights * (output * d_output).sum(-1)).sum(0)
        return d_query, d_key, d_value, None, None, None, d_sinks


def large_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool = False) -> Tensor:
    """Compute `F.linear`, with oneDNN where that is faster. A `transposed` weight is (inputs, outputs), as in GPT-2."""
    if is_onednn_faster(inputs, weight):
        return _Linear.apply(inputs, weight, bias, transposed)
    if transposed:
        weight = weight.T
    return F.linear(inputs, weight, bias)


def is_onednn_faster(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether oneDNN can do this matmul, and does it faster than torch's default library."""
    if not (available(inputs) and available(weight) and prefers_onednn()) or torch.is_autocast_enabled("cpu"):
        return False
    return weight.numel() >= FEWEST_WEIGHTS and inputs.numel() >= _FEWEST_ROWS * inputs.shape[-1]


@functools.cache
def prefers_onednn() -> bool:
    """Return whether oneDNN suits this processor. No timing decides it, so a machine always rounds the same way."""
    if not hasattr(torch.cpu, "get_capabilities"):
        return False
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


class _Linear(torch.autograd.Function):
    """A linear layer whose matmuls, forward and backward, run in oneDNN."""

    @staticmethod
    def forward(ctx: Context, inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        # Save the parameter itself, because ZeRO-3 would not refill a view of it. A frozen weight needs no inputs.
        weight_trains = ctx.needs_input_grad[1]
        ctx.save_for_backward(inputs if weight_trains else None, weight)
        ctx.numbers = (transposed,)
        if transposed:
            weight = weight.T
        return torch_patches.linear(inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, d_output: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        (transposed,) = ctx.numbers
        d_rows = d_output.reshape(-1, d_output.shape[-1]).contiguous()
        d_inputs = d_weight = d_bias = None
        if ctx.needs_input_grad[0]:
            inputs_by_outputs = weight if transposed else weight.T
            d_inputs = torch_patches.linear(d_rows, inputs_by_outputs, None).view(*d_output.shape[:-1], -1)
        if ctx.needs_input_grad[1]:
            rows = inputs.reshape(len(d_rows), -1).contiguous()
            if transposed:
                d_weight = torch_patches.linear(rows.T, d_rows.T, None)
            else:
                d_weight = torch_patches.linear(d_rows.T, rows.T, None)
        if ctx.needs_input_grad[2]:
            d_bias = d_rows.sum(0)
        return d_inputs, d_weight, d_bias, None
