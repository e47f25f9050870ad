"""Keeps the memory of a prefix tree in proportion to its tokens, however many branches it has.

Except in the CPU kernel, each run gets its own copy of its prefix: of the keys and values in an attention layer, and of
the input in a recurrent one. Forty retries would make forty copies of their context in every layer, and keep them all
for backward. So the runs go through a layer in parts, and backward makes a part's copies again when it needs them.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lit_rlhf.core.prefix_tree import Path
from lit_rlhf.models.parts import LayerSettings, RecurrentForward
from lit_rlhf.models.varlen import Run

Compute = Callable[..., Tensor]  # It returns the outputs (1, tokens, ...) of one part's runs.


def parts_of(runs: list[Run], limit: int) -> list[list[Run]]:
    """Cut the runs into consecutive parts, each of which has at most `limit` tokens with the prefixes of its runs."""
    parts: list[list[Run]] = []
    room = 0
    for run in runs:
        tokens = run.position + len(run.tokens)
        if tokens > room:
            parts.append([])
            room = limit
        parts[-1].append(run)
        room -= tokens
    return parts


class InParts:
    """Computes a layer for one part of the runs at a time. `prepare` returns the function that does so for a part."""

    def __init__(self, parts: list[list[Run]], prepare: Callable[[list[Run]], Compute]) -> None:
        self._sizes = [part[-1].tokens.stop - part[0].tokens.start for part in parts]
        self._functions = [prepare(part) for part in parts]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        """Return the attention output (1, S, heads, D) for inputs of shape (1, heads, S, D)."""
        parts = zip(self._functions, query.split(self._sizes, dim=2), strict=True)
        return torch.cat([recomputed(attend, queries, key, value, layer) for attend, queries in parts], dim=1)

    def run(self, recurrent_layer: RecurrentForward, hidden: Tensor) -> Tensor:
        """Return a recurrent layer's output for the row's hidden states (1, S, H)."""
        return torch.cat([recomputed(run, recurrent_layer, hidden) for run in self._functions], dim=1)


def recomputed(function: Compute, *inputs: object) -> Tensor:
    """Call a function, and keep only its inputs for backward."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    # ZeRO-3 empties frozen weights after use, and the determinism check would take that for a changed shape.
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False, determinism_check="none")


def last_places(path: Path, count: int) -> Path:
    """Return the places of a path's last `count` tokens."""
    places = []
    for part in reversed(path):
        if count <= 0:
            break
        places.append(part[-count:])
        count -= len(part)
    return places[::-1]
