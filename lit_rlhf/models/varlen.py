"""A whole packed row in one call to FlashAttention's variable-length kernel, which needs a GPU and 16-bit floats."""

import inspect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen

from lit_rlhf.models.attention import LayerSettings

DTYPES = (torch.bfloat16, torch.float16)
PROVEN: set[torch.device] = set()  # where the set-up proof has passed

_SUPPORTS_GQA = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_MAX_HEAD_DIM = 128  # backward takes wider ones on some GPUs only


def applies(query: Tensor, value: Tensor, layer: LayerSettings) -> bool:
    width = query.shape[-1]
    fits = width == value.shape[-1] and width % 8 == 0 and width <= _MAX_HEAD_DIM
    is_plain = not (layer.soft_cap or layer.chunked) and layer.sinks is None
    return query.device in PROVEN and query.dtype in DTYPES and fits and is_plain


class Varlen:
    """Each run of the row is a sequence, whose keys are its prefix's and then its own."""

    def __init__(self, runs: Sequence[tuple[range, range]], device: torch.device) -> None:
        self._keys = torch.tensor([index for tokens, prefix in runs for index in (*prefix, *tokens)], device=device)
        lengths = [len(tokens) for tokens, _ in runs], [len(prefix) + len(tokens) for tokens, prefix in runs]
        self._starts = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device) for each in lengths]
        self._longest = [max(each) for each in lengths]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))  # (S, heads, D)
        key, value = key.index_select(0, self._keys), value.index_select(0, self._keys)
        if not _SUPPORTS_GQA:
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        options: dict[str, Any] = {"enable_gqa": True} if _SUPPORTS_GQA else {}
        options["window_size"] = (layer.window - 1 if layer.window else -1, 0)  # back from a run's own end
        sequences: list[Any] = [*self._starts, *self._longest]
        output: Any = varlen.varlen_attn(query.contiguous(), key, value, *sequences, scale=layer.scale, **options)
        return output.unsqueeze(0)
