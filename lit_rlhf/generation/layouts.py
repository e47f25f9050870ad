"""Attention over the KV cache, for each kind of forward pass that the engine makes."""

from itertools import count
from typing import NamedTuple, Self

import torch
from einops import rearrange
from torch import Tensor

from lit_rlhf.generation.cache import KVCache
from lit_rlhf.kernels import ops
from lit_rlhf.models.attention import LayerSettings
from lit_rlhf.models.packing import Block, Packing


class Row(NamedTuple):
    """Where a sequence's new tokens go, and what they attend to."""

    prompt_slot: int
    prompt_length: int
    offset: int  # of the first new token, counted from the end of the prompt
    slot: int


class DecodeShape(NamedTuple):
    """The sizes of a decode step's tensors, which may be larger than its sequences need."""

    rows: int
    groups: int
    group_size: int
    prompt_width: int
    completion_width: int


class Prefill:
    """New prompts in one packed row. Their keys and values go to the slots from `first_slot` on."""

    def __init__(self, prompts: KVCache, completions: KVCache, packing: Packing, first_slot: int) -> None:
        self._prompts, self._completions, self._packing = prompts, completions, packing
        self._slots = (packing.positions[0] == 0).cumsum(0) + (first_slot - 1)
        self._layers = count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        index, new = next(self._layers), [x[0].transpose(0, 1) for x in (key, value)]
        self._prompts.allocate(index, new)
        self._completions.allocate(index, new)
        self._prompts.write(index, self._slots, self._packing.positions[0], new)
        return self._packing.attend(query, key, value, layer)


class Extend:
    """Several new tokens for each of some cached sequences, in one packed row."""

    def __init__(
        self, prompts: KVCache, completions: KVCache, rows: list[Row], lengths: list[int], device: torch.device
    ) -> None:
        self._prompts, self._completions, self._rows, self._lengths = prompts, completions, rows, lengths
        pairs = list(zip(rows, lengths, strict=True))
        self._blocks = [Block(1, length, row.prompt_length + row.offset) for row, length in pairs]
        table = [(row.slot, row.offset + at, row.prompt_length) for row, length in pairs for at in range(length)]
        self._slots, self._offsets, prompt_lengths = torch.tensor(table, device=device).T
        self.positions = (prompt_lengths + self._offsets)[None]
        self._layers = count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        index, outputs = next(self._layers), []
        query, *new = (x[0].transpose(0, 1) for x in (query, key, value))
        cached = self._completions.write(index, self._slots, self._offsets, new)
        for row, block, queries in zip(self._rows, self._blocks, query.split(self._lengths), strict=True):
            prompt = (x[row.prompt_slot, :, : row.prompt_length] for x in self._prompts.layers[index])
            completion = (x[row.slot, :, : row.offset + len(queries)] for x in cached)
            keys, values = (torch.cat(parts, 1).transpose(0, 1) for parts in zip(prompt, completion, strict=True))
            outputs.append(block.attend(queries, keys, values, layer))
        return torch.cat(outputs)[None]


class Decode:
    """One new token for each of R sequences, which belong to G groups. Row i writes to slot i.

    Rows beyond `rows` are padding: their slots must be free, and nothing reads their results.
    """

    def __init__(
        self, prompts: KVCache, completions: KVCache, rows: list[Row], shape: DecodeShape, device: torch.device
    ) -> None:
        self._prompts, self._completions, self.shape = prompts, completions, shape
        self.signature = (shape, prompts.version, completions.version)  # a recording holds the cache's addresses
        members: list[list[int]] = [[] for _ in range(shape.groups)]
        table = []
        for row in rows:
            table.append((*row, len(members[row.prompt_slot])))
            members[row.prompt_slot].append(row.slot)
        table += [(rows[0].prompt_slot, rows[0].prompt_length, 0, slot, 0) for slot in range(len(rows), shape.rows)]
        self._members = torch.tensor([m + [0] * (shape.group_size - len(m)) for m in members], device=device)
        self._table = torch.tensor([*zip(*table, strict=True)], device=device)  # (5, R)
        self._prompt_slots, self._prompt_lengths, self._offsets, self._slots, self._within_group = self._table

    def copy_(self, other: Self) -> None:
        self._members.copy_(other._members)
        self._table.copy_(other._table)

    def begin(self) -> Tensor:
        """Start a pass through the layers. Returns the positions, (R, 1)."""
        self._layers = count()
        self._biases: dict[int | None, Tensor] = {}
        self._positions = (self._prompt_lengths + self._offsets)[:, None]
        return self._positions

    def advance(self, rows: int) -> None:
        """Moves the first `rows` on to their next token."""
        self._offsets[:rows].add_(1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        index, shape, width = next(self._layers), self.shape, self.shape.prompt_width
        prompts = self._prompts.layers[index]
        if ops.available(query) and key.shape == value.shape == (shape.rows, key.shape[1], 1, query.shape[3]):
            return ops.attend((query, key, value), prompts, self._completions.layers[index], self._table, layer)
        cached = self._completions.write(index, self._slots, self._offsets, [key[:, :, 0], value[:, :, 0]])
        keys, values = (x[: shape.rows, :, : shape.completion_width] for x in cached)
        prompt_keys, prompt_values = (x[: shape.groups, :, :width] for x in prompts)

        query = rearrange(query * layer.scale, "r (h q) 1 d -> r h q d", h=key.shape[1])  # q queries share a key head
        scores = torch.cat([self._group_matmul(query, prompt_keys.mT), query @ keys.mT], -1).float()  # (R, h, q, keys)
        if layer.soft_cap:
            scores = scores.div_(layer.soft_cap).tanh_().mul_(layer.soft_cap)
        weights = scores.add_(self._bias(layer.window)).softmax(-1).to(value.dtype)
        output = self._group_matmul(weights[..., :width], prompt_values).add_(weights[..., width:] @ values)
        return rearrange(output, "r h q d -> r 1 (h q) d")

    def _group_matmul(self, rows: Tensor, shared: Tensor) -> Tensor:
        """(R, h, q, a) times (G, h, a, b) of each row's group, which is read once for the whole group."""
        result = rearrange(rows[self._members], "g n h q a -> g h (n q) a") @ shared
        return result.unflatten(2, (-1, rows.shape[2]))[self._prompt_slots, :, self._within_group]

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            widths, lengths = (self.shape.prompt_width, self.shape.completion_width), self._prompt_lengths[:, None]
            in_prompt, in_completion = (torch.arange(width, device=lengths.device) for width in widths)
            # How far back each key lies; negative where the cache holds none of this row's.
            behind_prompt = (self._positions - in_prompt).masked_fill(in_prompt >= lengths, -1)
            behind = torch.cat([behind_prompt, self._offsets[:, None] - in_completion], 1)[:, None, None]
            hidden = (behind < 0) | (behind >= window) if window else behind < 0
            self._biases[window] = torch.zeros(hidden.shape, device=lengths.device).masked_fill_(hidden, -torch.inf)
        return self._biases[window]
