"""Keys and values while sampling: a prompt's once for its group, and each completion's own."""

import copy
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple, Self

import torch
from einops import rearrange
from torch import Tensor

from lit_rlhf.kernels import ops
from lit_rlhf.models.attention import LayerSettings
from lit_rlhf.models.packing import Packing

_BLOCK = 32  # tokens by which a store grows, at least


class Store:
    """For each layer, keys and values of shape (slots, heads, tokens, D). The slots in use are the first ones."""

    def __init__(self, slots: int, max_tokens: int) -> None:
        self.slots, self.max_tokens = slots, max_tokens
        self._tensors: list[Tensor] = []  # keys and values alternate

    def reserve(self, layer: int, like: Sequence[Tensor], width: int) -> list[Tensor]:
        """The layer's tensors, with room for `width` tokens a slot. `like` are (any, heads, ..., D)."""
        for index, fresh in enumerate(like, 2 * layer):
            if index == len(self._tensors):
                self._tensors.append(fresh.new_zeros(self.slots, fresh.shape[1], 0, fresh.shape[-1]))
            held = self._tensors[index]
            if held.shape[2] < width:
                wider = min(max(width, held.shape[2] * 5 // 4) + _BLOCK, self.max_tokens)
                self._tensors[index] = torch.nn.functional.pad(held, (0, 0, 0, wider - held.shape[2]))
        return self.layer(layer)

    def reserve_like(self, other: "Store", width: int) -> None:
        for layer in range(len(other._tensors) // 2):
            self.reserve(layer, other.layer(layer), width)

    def write(self, layer: int, slots: Tensor, places: Tensor, new: tuple[Tensor, Tensor], width: int) -> list[Tensor]:
        """Put (tokens, heads, D) keys and values in their places, all below `width`. Returns the layer's tensors."""
        for held, fresh in zip(self.reserve(layer, new, width), new, strict=True):
            held[slots, :, places] = fresh
        return self.layer(layer)

    def layer(self, layer: int) -> list[Tensor]:
        return self._tensors[2 * layer : 2 * layer + 2]

    def keep(self, alive: Sequence[bool]) -> list[int]:
        """Close the gaps by moving the last slots into them. Returns the old number of each slot still in use."""
        order = list(range(sum(alive)))
        gaps = [slot for slot in order if not alive[slot]]
        movers = [slot for slot in range(len(order), len(alive)) if alive[slot]]
        for gap, mover in zip(gaps, movers, strict=True):
            order[gap] = mover
        if gaps and self._tensors:
            to, source = torch.tensor([gaps, movers], device=self._tensors[0].device)
            for held in self._tensors:
                held[to] = held[source]
        return order


class Prefill:
    """The layout of new prompts in one packed row, which leaves their keys and values in the store."""

    def __init__(self, packing: Packing, store: Store, first_slot: int, width: int) -> None:
        self._packing, self._store, self._width = packing, store, width
        self._places = packing.positions[0]
        self._slots = (self._places == 0).cumsum(0) + (first_slot - 1)
        self._layers = count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        new = (key[0].transpose(0, 1), value[0].transpose(0, 1))
        self._store.write(next(self._layers), self._slots, self._places, new, self._width)
        return self._packing.attend(query, key, value, layer)


class Seat(NamedTuple):
    """Where one running completion stands."""

    group: int  # the slot of its prompt
    prompt_length: int
    place: int  # of its newest token, among its own


class Shape(NamedTuple):
    """The sizes of a decode step's tensors, which may be larger than its completions need."""

    rows: int
    groups: int
    group_size: int
    prompt_width: int
    own_width: int


class Decode:
    """The layout of one new token for each of R completions, which belong to G groups.

    Rows beyond the seats are padding: they write to slots that are not in use, and nothing reads their results.
    """

    def __init__(self, prompts: Store, own: Store, seats: list[Seat], shape: Shape, device: torch.device) -> None:
        self._prompts, self._own, self.shape = prompts, own, shape
        members: list[list[int]] = [[] for _ in range(shape.groups)]
        by_row = []
        for row, seat in enumerate(seats):
            by_row.append((*seat, row, len(members[seat.group])))
            members[seat.group].append(row)
        by_row += [(*seats[0]._replace(place=0), row, 0) for row in range(len(seats), shape.rows)]
        self._members = torch.tensor([rows + [0] * (shape.group_size - len(rows)) for rows in members], device=device)
        self._set_table(torch.tensor([*zip(*by_row, strict=True)], device=device))

    def _set_table(self, table: Tensor) -> None:
        self._table = table  # (5, R)
        self._groups, self._prompt_lengths, self._places, self._rows, self._within_group = table

    def clone(self) -> Self:
        twin = copy.copy(self)
        twin._members = self._members.clone()
        twin._set_table(self._table.clone())
        return twin

    def copy_(self, other: Self) -> None:
        self._members.copy_(other._members)
        self._table.copy_(other._table)

    def begin(self) -> Tensor:
        """Start a pass through the layers. Returns the positions, (R, 1)."""
        self._layers = count()
        self._biases: dict[int | None, Tensor] = {}
        self._positions = (self._prompt_lengths + self._places)[:, None]
        return self._positions

    def advance(self) -> None:
        """To the next token of the same completions."""
        self._places += 1

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        index, width, own_width = next(self._layers), self.shape.prompt_width, self.shape.own_width
        if ops.available(query) and key.shape == value.shape == (self.shape.rows, key.shape[1], 1, query.shape[3]):
            stored = self._prompts.layer(index), self._own.reserve(index, (key, value), own_width)
            return ops.attend((query, key, value), *stored, self._table, layer)
        own = self._own.write(index, self._rows, self._places, (key[:, :, 0], value[:, :, 0]), own_width)
        own_keys, own_values = (held[: len(query), :, :own_width] for held in own)
        keys, values = (held[: self.shape.groups, :, :width] for held in self._prompts.layer(index))

        query = rearrange(query * layer.scale, "r (h q) 1 d -> r h q d", h=key.shape[1])  # q queries share a key head
        scores = torch.cat([self._times_prompt(query, keys.mT), query @ own_keys.mT], -1).float()  # (R, h, q, keys)
        if layer.soft_cap:
            scores = scores.div_(layer.soft_cap).tanh_().mul_(layer.soft_cap)
        weights = scores.add_(self._bias(layer.window)).softmax(-1).to(value.dtype)
        output = self._times_prompt(weights[..., :width], values).add_(weights[..., width:] @ own_values)
        return rearrange(output, "r h q d -> r 1 (h q) d")

    def _times_prompt(self, rows: Tensor, shared: Tensor) -> Tensor:
        """(R, h, q, a) times each row's own group's (G, h, a, b), which is read once for the whole group."""
        product = rearrange(rows[self._members], "g n h q a -> g h (n q) a") @ shared
        return product.unflatten(2, (-1, rows.shape[2]))[self._groups, :, self._within_group]

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            widths, lengths = (self.shape.prompt_width, self.shape.own_width), self._prompt_lengths[:, None]
            in_prompt, in_own = (torch.arange(width, device=lengths.device) for width in widths)
            # How far back each key lies; negative for a place that holds none of this row's.
            behind_prompt = (self._positions - in_prompt).masked_fill(in_prompt >= lengths, -1)
            behind = torch.cat([behind_prompt, self._places[:, None] - in_own], 1)[:, None, None]
            hidden = (behind < 0) | (behind >= window) if window else behind < 0
            self._biases[window] = torch.zeros(hidden.shape, device=lengths.device).masked_fill_(hidden, -torch.inf)
        return self._biases[window]
