"""The kernels on tensors. They take contiguous ones, for which `available` holds, and record no gradients."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
