"""Attention over several sequences in one call to FlashAttention's variable-length kernel, on a GPU and in 16 bits."""

import inspect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from lit_rlhf.experience import joined_ranges
from lit_rlhf.models.parts import LayerSettings

DTYPES = (torch.bfloat16, torch.float16)
VERIFIED_DEVICES: set[torch.device] = set()  # the devices on which the start-up check has verified the kernel

_SUPPORTS_GQA = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_MAX_HEAD_DIM = 128  # only some GPUs can run backward on wider heads
_NO_WINDOW = -1


class Run(NamedTuple):
    """Consecutive tokens of a packed row, which also see a prefix that lies elsewhere in it.

    Attributes:
        tokens: Their places in the row.
        prefix: The places of the tokens before them in their sequence. Each range is the start of another run.
        position: The number of those tokens.
    """

    tokens: range
    prefix: tuple[range, ...] = ()
    position: int = 0


def applies(query: Tensor, value: Tensor, layer: LayerSettings) -> bool:
    """Return whether the kernel is verified on this device, and supports these inputs and this layer."""
    width = query.shape[-1]
    is_supported_width = width == value.shape[-1] and width % 8 == 0 and width <= _MAX_HEAD_DIM
    is_plain_layer = not (layer.soft_cap or layer.chunked) and layer.sinks is None
    return query.device in VERIFIED_DEVICES and query.dtype in DTYPES and is_supported_width and is_plain_layer


class VarlenAttention:
    """Gives the kernel several sequences. A sequence's queries belong to the last of its keys.

    Args:
        query_lengths: The number of queries of each sequence. They lie one after another.
        key_lengths: The number of keys of each sequence.
        key_indices: Where these keys lie, in a packed row or in the KV cache.
    """

    def __init__(
        self, query_lengths: list[int], key_lengths: list[int], key_indices: np.ndarray | Tensor, device: torch.device
    ) -> None:
        self._key_indices = torch.as_tensor(key_indices, device=device)
        self._query_starts = torch.tensor([0, *accumulate(query_lengths)], dtype=torch.int32, device=device)
        self._key_starts = torch.tensor([0, *accumulate(key_lengths)], dtype=torch.int32, device=device)
        self._max_queries = max(query_lengths)
        self._max_keys = max(key_lengths)

    @classmethod
    def over_runs(cls, runs: Sequence[Run], device: torch.device) -> Self:
        """Make each run of a packed row one sequence, whose keys are its prefix's and then its own."""
        query_lengths = [len(run.tokens) for run in runs]
        key_lengths = [run.position + len(run.tokens) for run in runs]
        key_indices = joined_ranges([part for run in runs for part in (*run.prefix, run.tokens)])
        return cls(query_lengths, key_lengths, key_indices, device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        """Return the attention output (1, S, heads, D) for inputs of shape (1, heads, tokens, D)."""
        query = query.squeeze(0).transpose(0, 1)  # (S, heads, D)
        key = key.squeeze(0).transpose(0, 1).index_select(0, self._key_indices)
        value = value.squeeze(0).transpose(0, 1).index_select(0, self._key_indices)
        # The kernel aligns a sequence's last query with its last key, and counts the window back from there.
        keys_behind = layer.window - 1 if layer.window else _NO_WINDOW
        options: dict[str, Any] = {"scale": layer.scale, "window_size": (keys_behind, 0)}
        if _SUPPORTS_GQA:
            options["enable_gqa"] = True
        else:
            key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
            value = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
        sequences = (self._query_starts, self._key_starts, self._max_queries, self._max_keys)
        output: Any = varlen.varlen_attn(query.contiguous(), key, value, *sequences, **options)
        return output.unsqueeze(0)
