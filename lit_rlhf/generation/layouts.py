"""How attention and recurrent layers use the engine's cache, in each of its three kinds of forward pass.

`Prefill` reads new prompts, `Extend` reads replies, and `Decode` reads one token of each sequence. The model calls a
layout's `attend` once for each attention layer, and its `run_recurrent` once for each recurrent layer, in order.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate, count, groupby, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from lit_rlhf.distributed.ranks import send
from lit_rlhf.experience import joined_lists, joined_ranges
from lit_rlhf.generation.cache import KVCache, States
from lit_rlhf.generation.sequence import Sequence
from lit_rlhf.kernels import ops
from lit_rlhf.kernels.ops import PageTable
from lit_rlhf.models import varlen
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.packing import Block, Packing
from lit_rlhf.models.parts import LayerSettings, RecurrentForward, State
from lit_rlhf.models.splicing import Splice, Stretch

Kernel = Callable[[tuple[Tensor, Tensor, Tensor], list[Tensor], PageTable, LayerSettings], Tensor]

# A decode step describes each row by its prompt's length, its cached tokens, its place in its group, the size of that
# group, and the group's index. `PageTable.rows` holds these numbers.
_ROW_FIELDS = 5
_GROUP_SIZE_FIELD = 3

# The variable-length kernel reads a copy of its sequences' keys and values, and the cache leaves little memory for it.
_MAX_COPIED_KEYS = 2**15


class Prefill:
    """A pass over the prompts of these sequences, in one packed row.

    Attributes:
        layers: The number of query heads and the settings of each layer that has attended so far.
    """

    def __init__(self, cache: KVCache, batch: list[Sequence], packing: Packing) -> None:
        self._cache = cache
        self._batch = batch
        self._packing = packing
        slots = [cache.slots(sequence.prompt_pages, len(sequence.prompt)) for sequence in batch]
        self._slots = send(np.concatenate(slots), packing.ids.device)
        self.layers: list[tuple[int, LayerSettings]] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        """Store the prompts' keys and values, and attend within each prompt."""
        self._cache.write(len(self.layers), self._slots, (key[0], value[0]))
        self.layers.append((query.shape[1], layer))
        return self._packing.attend(query, key, value, layer)

    def run_recurrent(self, recurrent_layer: RecurrentForward, hidden: Tensor) -> Tensor:
        """Run a recurrent layer over each prompt, and keep the state in which the prompt leaves it."""
        outputs = []
        lengths = [len(sequence.prompt) for sequence in self._batch]
        for rows, inputs in _batches_of_equal_length(hidden, lengths):
            state: State = {}
            outputs.append(recurrent_layer(inputs, state).flatten(0, 1))
            for row, sequence in enumerate(self._batch[rows]):
                sequence.prompt_states.append({name: tensor[row : row + 1] for name, tensor in state.items()})
        return torch.cat(outputs)[None]


class Extend:
    """A pass over all the tokens of these sequences that are not cached yet, in one packed row."""

    def __init__(
        self, cache: KVCache, states: States, batch: list[Sequence], encode: Encode | None, device: torch.device
    ) -> None:
        self._cache = cache
        self._states = states
        self._attention_layers = count()
        self._recurrent_layers = count()
        states.arrange(batch, len(batch))

        self.lengths = [len(sequence.ids) - sequence.cached for sequence in batch]
        self._blocks: list[Block] = []
        self._token_ranges: list[range] = []  # Each sequence's new tokens lie in this range of the packed row.
        stretches = []
        positions = []
        slots = []
        for sequence, (start, stop) in zip(batch, pairwise([0, *accumulate(self.lengths)]), strict=True):
            first_position = len(sequence.prompt) + sequence.cached
            token_range = range(start, stop)
            self._blocks.append(Block(1, len(token_range), first_position))
            self._token_ranges.append(token_range)
            stretches.append(Stretch(token_range, first_position, sequence.images))
            positions.append(range(first_position, first_position + len(token_range)))
            slots.append(cache.sequence_slots(sequence, len(sequence.ids)))

        self._slots = send(np.concatenate(slots), device).split([len(row) for row in slots])
        new_slots = [row[-length:] for row, length in zip(slots, self.lengths, strict=True)]
        self._new_slots = send(np.concatenate(new_slots), device)
        self.positions = send(joined_ranges(positions)[None], device)
        self.splice: Splice | None = None
        if encode is not None:
            self.splice = Splice(stretches, self.positions.shape, encode, device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        """Store the new keys and values, and attend over all that the cache holds of each sequence."""
        keys, values = self._cache.write(next(self._attention_layers), self._new_slots, (key[0], value[0]))
        image_spans = self.splice.blocks(layer) if self.splice else []  # An image's tokens may attend both ways.
        if varlen.VERIFIED_DEVICES and varlen.applies(query, value, layer) and not image_spans:
            calls = self._varlen_calls
            return torch.cat([call.attend(query[:, :, new], keys[None], values[None], layer) for new, call in calls], 1)

        queries_by_row = query[0].transpose(0, 1).split(self.lengths)
        outputs = []
        rows = zip(self._blocks, queries_by_row, self._slots, self._token_ranges, strict=True)
        for block, queries, slots, tokens in rows:
            bidirectional = tuple(
                range(span.start - tokens.start, span.stop - tokens.start)
                for span in image_spans
                if span.start in tokens
            )
            row_keys = keys[:, slots].transpose(0, 1)
            row_values = values[:, slots].transpose(0, 1)
            outputs.append(block.attend(queries, row_keys, row_values, layer, bidirectional))
        return torch.cat(outputs)[None]

    @cached_property
    def _varlen_calls(self) -> list[tuple[slice, varlen.VarlenAttention]]:
        """The calls of the variable-length kernel in each layer, each with its part of the packed row."""
        key_lengths = [len(slots) for slots in self._slots]
        calls = []
        for rows in _slices_within(key_lengths, _MAX_COPIED_KEYS):
            ranges = self._token_ranges[rows]
            slots = torch.cat(self._slots[rows])
            call = varlen.VarlenAttention(self.lengths[rows], key_lengths[rows], slots, slots.device)
            calls.append((slice(ranges[0].start, ranges[-1].stop), call))
        return calls

    def run_recurrent(self, recurrent_layer: RecurrentForward, hidden: Tensor) -> Tensor:
        """Run a recurrent layer over the new tokens, from each sequence's stored state."""
        layer = next(self._recurrent_layers)
        outputs = []
        for rows, inputs in _batches_of_equal_length(hidden, self.lengths):
            outputs.append(recurrent_layer(inputs, self._states.of(layer, rows)).flatten(0, 1))
        return torch.cat(outputs)[None]


def _slices_within(sizes: list[int], limit: int) -> Iterator[slice]:
    """Cut a list into few slices whose sizes add up to at most `limit`. A larger entry gets a slice to itself."""
    start = 0
    total = 0
    for index, size in enumerate(sizes):
        if total and total + size > limit:
            yield slice(start, index)
            start = index
            total = 0
        total += size
    yield slice(start, len(sizes))


def _batches_of_equal_length(packed: Tensor, lengths: list[int]) -> Iterator[tuple[slice, Tensor]]:
    """Cut a packed row (1, S, H) into batches (n, length, H) of neighbours, and yield each with its sequences' indices.

    Sequences of different lengths cannot share a batch, because padding would enter their recurrent states.
    """
    first_row = 0
    first_token = 0
    for length, members in groupby(lengths):
        rows = len(list(members))
        tokens = packed[0, first_token : first_token + rows * length]
        yield slice(first_row, first_row + rows), tokens.unflatten(0, (rows, length))
        first_row += rows
        first_token += rows * length


def kernel_for(cache: KVCache, *, triton: bool) -> Kernel | None:
    """Return the kernel for decode attention over this cache, or None if torch's operations must do it."""
    if any(keys.shape != values.shape for keys, values in cache.layers):
        return None
    if triton:
        from lit_rlhf.kernels import triton_attention

        return triton_attention.attend
    if all(ops.available(keys) for keys, _ in cache.layers):
        return ops.attend
    return None


class DecodeShape(NamedTuple):
    """The sizes of a decode step's tensors, which may be larger than its sequences need."""

    rows: int
    groups: int
    group_size: int
    prompt_pages: int
    own_pages: int  # These hold a row's completion, which it shares with no other row.

    @classmethod
    def of(cls, batch: list[Sequence]) -> Self:
        """Return the smallest shape that holds the batch."""
        group_sizes = [len(rows) for rows in _rows_by_group(batch)]
        prompt_pages = max(len(sequence.prompt_pages) for sequence in batch)
        own_pages = max(len(sequence.pages) for sequence in batch)
        return cls(len(batch), len(group_sizes), max(group_sizes), prompt_pages, own_pages)


def _rows_by_group(batch: list[Sequence]) -> list[list[int]]:
    """Return the row indices of each group. The rows of a group are neighbours, and share their prompt's pages."""
    return [list(rows) for _, rows in groupby(range(len(batch)), lambda row: batch[row].prompt_pages[0])]


class Decode:
    """A pass over one new token for each of R sequences in G groups. A group's sequences are side by side.

    Rows beyond `batch` are padding, and attend only to themselves.
    """

    def __init__(
        self,
        cache: KVCache,
        states: States,
        batch: list[Sequence],
        shape: DecodeShape,
        kernel: Kernel | None,
        device: torch.device,
    ) -> None:
        self.states = states
        self.shape = shape
        self._cache = cache
        self._kernel = kernel
        states.arrange(batch, shape.rows)
        self._capacity = (cache.pages, states.slots)  # When these change, the tensors move to new addresses.

        numbers, sizes = _describe_batch(batch, shape)
        self._numbers = send(numbers, device)
        fields, pages, members, shifts = self._numbers.split(sizes)
        self._table = PageTable(
            fields.view(_ROW_FIELDS, -1), pages.view(shape.rows, -1), shape.prompt_pages, cache.page_tokens
        )
        self._prompt_lengths, self._cached_lengths, self._place_in_group, _, self._group = self._table.rows
        self._members = members.view(shape.groups, -1)
        self._shifts = shifts[:, None]

    def has_the_sizes_of(self, other: Self) -> bool:
        """Return whether a CUDA graph that was captured on this layout can run the other one."""
        return self.shape == other.shape and self._capacity == other._capacity

    def copy_(self, other: Self) -> None:
        """Describe the other layout's batch from now on, in the same memory."""
        self._numbers.copy_(other._numbers)

    def begin(self) -> Tensor:
        """Start a pass through the layers, and return the position of each row's token, (R, 1)."""
        self._attention_layers = count()
        self._recurrent_layers = count()
        self._positions = (self._prompt_lengths + self._cached_lengths)[:, None]
        if self._kernel is None:
            self._find_slots()
        return self._positions + self._shifts

    def advance(self, rows: int) -> None:
        """Move the first `rows` rows on to their next token."""
        self._cached_lengths[:rows].add_(1)

    def run_recurrent(self, recurrent_layer: RecurrentForward, hidden: Tensor) -> Tensor:
        """Advance a recurrent layer's states by one token."""
        return recurrent_layer(hidden, self.states.of(next(self._recurrent_layers), slice(self.shape.rows)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        """Store each row's new key and value, and attend over its prompt and its completion."""
        index = next(self._attention_layers)
        if self._kernel is not None:
            cached = self._cache.layers[index]
            if key.shape == (self.shape.rows, len(cached[0]), 1, query.shape[3]):
                return self._kernel((query, key, value), cached, self._table, layer)
            self._find_slots()  # The kernel does not suit this layer, and `begin` has skipped this.
        return self._attend_with_torch(index, query, key, value, layer)

    def _attend_with_torch(self, index: int, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        cached = self._cache.write(index, self._new_slots, [new[:, :, 0].transpose(0, 1) for new in (key, value)])
        prompt_keys, prompt_values = (tensor[:, self._prompt_slots] for tensor in cached)  # (h, G, tokens, D)
        keys, values = (tensor[:, self._own_slots] for tensor in cached)  # (h, R, tokens, D)

        # Scores reach thousands in some models, where bf16 would round them by several nats.
        with torch.autocast(query.device.type, enabled=False):
            query = rearrange(query.float(), "r (h q) 1 d -> h r q d", h=key.shape[1])  # q queries share a key head.
            scores = torch.cat([self._group_matmul(query, prompt_keys.float().mT), query @ keys.float().mT], -1)
        scores = scores.mul_(layer.scale)
        if layer.soft_cap:
            scores = scores.div_(layer.soft_cap).tanh_().mul_(layer.soft_cap)
        weights = scores.masked_fill_(self._hidden_keys(layer), -torch.inf).softmax(-1)
        if layer.sinks is not None:
            weights *= (scores.logsumexp(-1) - layer.sinks.view(len(scores), 1, -1)).sigmoid()[..., None]
        weights = weights.to(value.dtype)

        prompt_tokens = prompt_keys.shape[2]
        output = self._group_matmul(weights[..., :prompt_tokens], prompt_values)
        output.add_(weights[..., prompt_tokens:] @ values)
        return rearrange(output, "h r q d -> r 1 (h q) d")

    def _find_slots(self) -> None:
        """Work out which slots torch's attention reads and writes, and how far each key lies behind its query."""
        table = self._table
        leaders = self._members[:, 0]
        prompt_pages = table.pages[leaders, : table.prompt_pages]
        own_pages = table.pages[:, table.prompt_pages :]
        prompt_places, self._prompt_slots = self._slots_up_to(prompt_pages, self._prompt_lengths[leaders] - 1)
        own_places, self._own_slots = self._slots_up_to(own_pages, self._cached_lengths)
        self._new_slots = self._own_slots[:, -1]

        # A negative distance marks a key that the row must not see.
        is_past_prompt = prompt_places >= self._prompt_lengths[:, None]
        prompt_distances = (self._positions - prompt_places).masked_fill(is_past_prompt, -1)
        own_distances = self._cached_lengths[:, None] - own_places
        self._distances = torch.cat([prompt_distances, own_distances], 1)[:, None]
        self._masks: dict[tuple[int | None, bool], Tensor] = {}

    def _slots_up_to(self, pages: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        """Return the index of every token that a row of `pages` has room for, and each row's slots for these.

        Past its `last` token, a row reads that token again, because 0 times an unwritten slot could be NaN.
        """
        size = self._table.page_tokens
        places = torch.arange(pages.shape[1] * size, device=pages.device)
        clamped = torch.minimum(places, last[:, None])
        return places, pages.gather(1, clamped // size) * size + clamped % size

    def _hidden_keys(self, layer: LayerSettings) -> Tensor:
        """Return the mask of the keys that each row must not see. Layers with the same window share it."""
        window = (layer.window, layer.chunked)
        if window not in self._masks:
            self._masks[window] = layer.hides(self._distances, self._positions[:, None])
        return self._masks[window]

    def _group_matmul(self, rows: Tensor, shared: Tensor) -> Tensor:
        """Multiply each row of (h, R, q, a) by its group's matrix in (h, G, a, b), which is read once per group."""
        result = rows[:, self._members].flatten(2, 3) @ shared
        return result.unflatten(2, (-1, rows.shape[2]))[:, self._group, self._place_in_group]


def _describe_batch(batch: list[Sequence], shape: DecodeShape) -> tuple[np.ndarray, list[int]]:
    """Return four tables in one flat array, so that one copy takes them to the device, and the size of each table.

    They hold the fields of each row, the pages of each row, the rows of each group, and each row's position shift.
    """
    columns = shape.prompt_pages + shape.own_pages
    sizes = [_ROW_FIELDS * shape.rows, shape.rows * columns, shape.groups * shape.group_size, shape.rows]
    numbers = np.zeros(sum(sizes), np.int64)
    fields, pages, members, shifts = np.split(numbers, np.cumsum(sizes[:3]))
    fields = fields.reshape(_ROW_FIELDS, -1)
    pages = pages.reshape(-1, columns)
    members = members.reshape(shape.groups, -1)

    fields[_GROUP_SIZE_FIELD] = 1  # Each padding row is a group of its own.
    shifts[: len(batch)] = [sequence.shift for sequence in batch]
    rows = np.arange(len(batch))
    group_sizes = np.array([len(group) for group in _rows_by_group(batch)])
    groups = np.arange(len(group_sizes)).repeat(group_sizes)
    first_rows = group_sizes.cumsum() - group_sizes
    places = rows - first_rows[groups]
    members[groups, places] = rows
    prompt_lengths = [len(sequence.prompt) for sequence in batch]
    cached_lengths = [sequence.cached for sequence in batch]
    fields[:, : len(batch)] = (prompt_lengths, cached_lengths, places, group_sizes[groups], groups)
    for first, size in zip(first_rows.tolist(), group_sizes.tolist(), strict=True):
        prompt_pages = batch[first].prompt_pages
        pages[first : first + size, : len(prompt_pages)] = prompt_pages
    own_pages = [sequence.pages for sequence in batch]
    has_page = np.arange(shape.own_pages) < np.array([len(row) for row in own_pages])[:, None]
    pages[: len(batch), shape.prompt_pages :][has_page] = joined_lists(own_pages, np.int64)
    return numbers, sizes
