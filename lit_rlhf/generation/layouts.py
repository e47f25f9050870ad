"""Attention and recurrent layers over the engine's cache, for a prefill and for a decode step."""

from collections.abc import Callable, Iterator
from itertools import accumulate, count, groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from lit_rlhf.generation.cache import KVCache, States
from lit_rlhf.generation.sequence import Sequence
from lit_rlhf.kernels import ops
from lit_rlhf.kernels.ops import PageTable
from lit_rlhf.models.attention import LayerSettings
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.packing import Block, Packing
from lit_rlhf.models.parts import Mixer, State
from lit_rlhf.models.splicing import Splice, Stretch


class Prefill:
    """The prompts of these sequences, in one packed row."""

    def __init__(self, cache: KVCache, batch: list[Sequence], packing: Packing) -> None:
        self._cache, self._batch, self._packing = cache, batch, packing
        slots = [slot for s in batch for slot in cache.slots(s.prompt_pages, 0, len(s.prompt))]
        self._slots = torch.tensor(slots, device=packing.ids.device)
        self.layers: list[tuple[int, LayerSettings]] = []  # of those that have attended, with their query heads

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        self._cache.write(len(self.layers), self._slots, (key[0], value[0]))
        self.layers.append((query.shape[1], layer))
        return self._packing.attend(query, key, value, layer)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        outputs = []
        for rows, inputs in _of_equal_length(hidden, [len(s.prompt) for s in self._batch]):
            state: State = {}
            outputs.append(mixer(inputs, state).flatten(0, 1))
            for row, sequence in enumerate(self._batch[rows]):
                sequence.prompt_states.append({name: tensor[row : row + 1] for name, tensor in state.items()})
        return torch.cat(outputs)[None]


class Extend:
    """All that is not yet cached of each of these sequences, in one packed row."""

    def __init__(
        self, cache: KVCache, states: States, batch: list[Sequence], encode: Encode | None, device: torch.device
    ) -> None:
        self._cache, self._states = cache, states
        states.arrange(batch, len(batch))
        self.lengths = [len(s.ids) - s.cached for s in batch]
        self._blocks = [Block(1, len(s.ids) - s.cached, len(s.prompt) + s.cached) for s in batch]
        seen = [cache.slots(s.prompt_pages, 0, len(s.prompt)) + cache.slots(s.pages, 0, len(s.ids)) for s in batch]
        self._seen = torch.tensor([slot for slots in seen for slot in slots], device=device).split([*map(len, seen)])
        self._new = torch.cat([slots[-length:] for slots, length in zip(self._seen, self.lengths, strict=True)])
        positions = [len(s.prompt) + at for s in batch for at in range(s.cached, len(s.ids))]
        self.positions = torch.tensor([positions], device=device)
        self._layers, self._mixers = count(), count()
        self._tokens = [range(end - n, end) for n, end in zip(self.lengths, accumulate(self.lengths), strict=True)]
        stretches = [
            Stretch(own, len(s.prompt) + s.cached, s.images) for own, s in zip(self._tokens, batch, strict=True)
        ]
        self.splice = None if encode is None else Splice(stretches, self.positions.shape, encode, device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        keys, values = self._cache.write(next(self._layers), self._new, (key[0], value[0]))
        rows = zip(self._blocks, query[0].transpose(0, 1).split(self.lengths), self._seen, self._tokens, strict=True)
        spans, outputs = self.splice.blocks(layer) if self.splice else [], []
        for block, queries, slots, own in rows:
            both_ways = tuple(range(s.start - own.start, s.stop - own.start) for s in spans if s.start in own)
            seen_keys, seen_values = (each[:, slots].transpose(0, 1) for each in (keys, values))
            outputs.append(block.attend(queries, seen_keys, seen_values, layer, both_ways))
        return torch.cat(outputs)[None]

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        layer, batches = next(self._mixers), _of_equal_length(hidden, self.lengths)
        return torch.cat([mixer(inputs, self._states.of(layer, rows)).flatten(0, 1) for rows, inputs in batches])[None]


def _of_equal_length(row: Tensor, lengths: list[int]) -> Iterator[tuple[slice, Tensor]]:
    """Cuts (1, S, H) into batches of neighbours, (n, length, H). Padding would enter their states."""
    first = start = 0
    for length, alike in groupby(lengths):
        size = len(list(alike))
        yield slice(first, first + size), row[0, start : start + size * length].unflatten(0, (size, length))
        first, start = first + size, start + size * length


Kernel = Callable[[tuple[Tensor, Tensor, Tensor], list[Tensor], PageTable, LayerSettings], Tensor]


def kernel_for(cache: KVCache, *, triton: bool) -> Kernel | None:
    if any(keys.shape != values.shape for keys, values in cache.layers):
        return None
    if triton:
        from lit_rlhf.kernels import triton_attention

        return triton_attention.attend
    return ops.attend if all(ops.available(keys) for keys, _ in cache.layers) else None


class DecodeShape(NamedTuple):
    """The sizes of a decode step's tensors, which may be larger than its sequences need."""

    rows: int
    groups: int
    group_size: int
    prompt_pages: int
    own_pages: int

    @classmethod
    def of(cls, batch: list[Sequence]) -> Self:
        sizes = [len(group) for group in _groups(batch)]
        pages = max(len(s.prompt_pages) for s in batch), max(len(s.pages) for s in batch)
        return cls(len(batch), len(sizes), max(sizes), *pages)


def _groups(batch: list[Sequence]) -> list[list[int]]:
    return [list(rows) for _, rows in groupby(range(len(batch)), lambda row: batch[row].prompt_pages[0])]


class Decode:
    """R sequences of G groups, each group's side by side. Rows beyond `batch` are padding, and see only themselves."""

    def __init__(
        self,
        cache: KVCache,
        states: States,
        batch: list[Sequence],
        shape: DecodeShape,
        kernel: Kernel | None,
        device: torch.device,
    ) -> None:
        self._cache, self.states, self.shape, self._kernel = cache, states, shape, kernel
        states.arrange(batch, shape.rows)
        self._capacity = cache.pages, states.slots  # when these change, so do the addresses
        columns = shape.prompt_pages + shape.own_pages
        sizes = [5 * shape.rows, shape.rows * columns, shape.groups * shape.group_size, shape.rows]
        numbers = np.zeros(sum(sizes), np.int64)  # one array, so that one copy takes it to the device
        rows, pages, members, shifts = np.split(numbers, np.cumsum(sizes[:3]))
        rows, pages, members = rows.reshape(5, -1), pages.reshape(-1, columns), members.reshape(shape.groups, -1)
        rows[3], shifts[: len(batch)] = 1, [s.shift for s in batch]
        for index, group in enumerate(_groups(batch)):
            members[index, : len(group)] = group
            for member, row in enumerate(group):
                s = batch[row]
                rows[:, row] = len(s.prompt), s.cached, member, len(group), index
                pages[row, : len(s.prompt_pages)] = s.prompt_pages
                pages[row, shape.prompt_pages : shape.prompt_pages + len(s.pages)] = s.pages
        self._numbers = torch.from_numpy(numbers).to(device)
        on_device = self._numbers.split(sizes)
        self._table = PageTable(
            on_device[0].view(rows.shape), on_device[1].view(pages.shape), shape.prompt_pages, cache.page_tokens
        )
        self._prompt_lengths, self._offsets, self._within_group, _, self._group = self._table.rows
        self._members, self._shifts = on_device[2].view(members.shape), on_device[3][:, None]

    def has_the_sizes_of(self, other: Self) -> bool:
        return (self.shape, self._capacity) == (other.shape, other._capacity)

    def copy_(self, other: Self) -> None:
        self._numbers.copy_(other._numbers)

    def begin(self) -> Tensor:
        """Start a pass through the layers. Returns the positions, (R, 1)."""
        self._layers, self._mixers = count(), count()
        self._positions = (self._prompt_lengths + self._offsets)[:, None]
        if self._kernel is None:
            self._find_slots()
        return self._positions + self._shifts

    def advance(self, rows: int) -> None:
        """Moves the first `rows` on to their next token."""
        self._offsets[:rows].add_(1)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        return mixer(hidden, self.states.of(next(self._mixers), slice(self.shape.rows)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        index = next(self._layers)
        if self._kernel and key.shape == (self.shape.rows, len(self._cache.layers[index][0]), 1, query.shape[3]):
            return self._kernel((query, key, value), self._cache.layers[index], self._table, layer)
        if self._kernel:
            self._find_slots()
        cached = self._cache.write(index, self._new_slots, [new[:, :, 0].transpose(0, 1) for new in (key, value)])
        prompt_keys, prompt_values = (each[:, self._prompt_slots] for each in cached)  # (h, G, width, D)
        keys, values = (each[:, self._own_slots] for each in cached)  # (h, R, width, D)

        # Scores reach thousands in some models, where bf16 would round them by several nats.
        with torch.autocast(query.device.type, enabled=False):
            query = rearrange(query.float(), "r (h q) 1 d -> h r q d", h=key.shape[1])  # q queries share a key head
            scores = torch.cat([self._group_matmul(query, prompt_keys.float().mT), query @ keys.float().mT], -1)
        scores = scores.mul_(layer.scale)
        if layer.soft_cap:
            scores = scores.div_(layer.soft_cap).tanh_().mul_(layer.soft_cap)
        weights = scores.masked_fill_(self._hidden(layer), -torch.inf).softmax(-1)
        if layer.sinks is not None:
            weights *= (scores.logsumexp(-1) - layer.sinks.view(len(scores), 1, -1)).sigmoid()[..., None]
        weights = weights.to(value.dtype)
        width = prompt_keys.shape[2]
        output = self._group_matmul(weights[..., :width], prompt_values).add_(weights[..., width:] @ values)
        return rearrange(output, "h r q d -> r 1 (h q) d")

    def _find_slots(self) -> None:
        """Past its end, a row reads its last token again: 0 times an unwritten slot could be NaN."""
        table, leaders = self._table, self._members[:, 0]

        def slots(pages: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
            places = torch.arange(pages.shape[1] * table.page_tokens, device=pages.device)
            held = torch.minimum(places, last[:, None])
            return places, pages.gather(1, held // table.page_tokens) * table.page_tokens + held % table.page_tokens

        prompts, own = table.pages[leaders, : table.prompt_pages], table.pages[:, table.prompt_pages :]
        in_prompt, self._prompt_slots = slots(prompts, self._prompt_lengths[leaders] - 1)
        in_own, self._own_slots = slots(own, self._offsets)
        self._new_slots = self._own_slots[:, -1]
        # How far back each key lies; negative where it is not the row's to see.
        behind_prompt = (self._positions - in_prompt).masked_fill(in_prompt >= self._prompt_lengths[:, None], -1)
        self._behind = torch.cat([behind_prompt, self._offsets[:, None] - in_own], 1)[:, None]
        self._masks: dict[tuple[int | None, bool], Tensor] = {}

    def _hidden(self, layer: LayerSettings) -> Tensor:
        if (kind := (layer.window, layer.chunked)) not in self._masks:
            self._masks[kind] = layer.hides(self._behind, self._positions[:, None])
        return self._masks[kind]

    def _group_matmul(self, rows: Tensor, shared: Tensor) -> Tensor:
        """(h, R, q, a) times (h, G, a, b) of each row's group, which is read once for the whole group."""
        result = rows[:, self._members].flatten(2, 3) @ shared
        return result.unflatten(2, (-1, rows.shape[2]))[:, self._group, self._within_group]
