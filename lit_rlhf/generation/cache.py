"""What the engine keeps of its sequences, in a paged KV cache and in recurrent states, and how much of it fits."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby

import numpy as np
import torch
from torch import Tensor

from lit_rlhf.distributed.hardware import is_cuda, total_bytes
from lit_rlhf.distributed.ranks import send
from lit_rlhf.generation.sequence import Sequence
from lit_rlhf.models.parts import State

PAGE_TOKENS = 32
DEFAULT_CACHE_TOKENS = 65536
LOGIT_COPIES = 6  # Drawing tokens without a kernel holds this many fp32 copies of the logits.

_CACHE_SHARE = 0.85  # The rest of the free memory is for prefills, CUDA graphs and the allocator's gaps.
_SHARE_WITHOUT_KERNEL = 0.3  # torch's attention copies a layer's keys and values, padded to the longest row.
_STATE_COPIES = 3  # A sequence has its own state, at most one for its prompt, and one while a graph is captured.
_STATE_GROWTH = 1.25  # The states grow by at least this factor, because growing costs a copy and new CUDA graphs.


class KVCache:
    """For each layer, keys and values of shape (heads, slots, D). Page p starts at slot `p * page_tokens`.

    Page 0 is never handed out, because padding rows write there. A slot that was never written holds garbage, which
    may be NaN.
    """

    def __init__(self) -> None:
        self.layers: list[list[Tensor]] = []
        self.page_tokens = PAGE_TOKENS
        self.pages = 0  # This does not count page 0.
        self._free: list[int] = []

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def bytes_per_token(self) -> int:
        return sum(cached[:, 0].nbytes for cached in chain.from_iterable(self.layers))

    def pages_for(self, tokens: int) -> int:
        """Return the number of pages that these tokens need."""
        return (tokens + self.page_tokens - 1) // self.page_tokens

    def take(self, count: int) -> list[int]:
        """Return `count` free pages, which now belong to the caller."""
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        """Free these pages, and empty the list. They are reused first, so a CPU touches little of a large cache."""
        self._free += reversed(pages)
        pages.clear()

    def slots(self, pages: list[int], tokens: int) -> np.ndarray:
        """Return the slots of the first `tokens` tokens that these pages hold."""
        page_starts = np.array(pages, np.int64) * self.page_tokens
        return (page_starts[:, None] + np.arange(self.page_tokens)).ravel()[:tokens]

    def sequence_slots(self, sequence: Sequence, tokens: int) -> np.ndarray:
        """Return the slots of a sequence's prompt, followed by those of its first `tokens` completion tokens."""
        prompt_slots = self.slots(sequence.prompt_pages, len(sequence.prompt))
        return np.concatenate([prompt_slots, self.slots(sequence.pages, tokens)])

    def grow(self, pages: int) -> None:
        """Enlarge the cache to `pages` pages, and keep its contents. The new pages are the last to be handed out."""
        self._free[:0] = range(pages, self.pages, -1)
        self.pages = pages
        for layer in self.layers:
            for index, old in enumerate(layer):
                layer[index] = self._allocate(like=old)
                layer[index][:, : old.shape[1]] = old

    def write(self, layer: int, slots: Tensor, new: Iterable[Tensor]) -> list[Tensor]:
        """Store new keys and values of shape (heads, tokens, D), and return the layer's whole cache."""
        if layer == len(self.layers):  # Only a forward pass shows a layer's sizes, so the first write allocates.
            self.layers.append([self._allocate(like=tensor) for tensor in new])
        for cached, tensor in zip(self.layers[layer], new, strict=True):
            cached[:, slots] = tensor
        return self.layers[layer]

    def copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Copy the keys and values of these slots to those, in every layer."""
        if not self.layers or not len(sources):
            return
        from_slots, to_slots = send(np.stack([sources, targets]), self.layers[0][0].device)
        for cached in chain.from_iterable(self.layers):
            cached[:, to_slots] = cached[:, from_slots]

    def _allocate(self, like: Tensor) -> Tensor:
        return like.new_empty(like.shape[0], (self.pages + 1) * self.page_tokens, like.shape[2])


class States:
    """For each recurrent layer, state tensors with one slot per sequence.

    A forward pass works in place on the first slots. So it copies no state, and a CUDA graph finds the states at the
    addresses that it captured.
    """

    def __init__(self) -> None:
        self._layers: list[State] = []
        self._owners: list[Sequence | None] = []

    @property
    def slots(self) -> int:
        return len(self._owners)

    @property
    def bytes_per_sequence(self) -> int:
        return sum(tensor[0].nbytes for tensor in self._tensors())

    def of(self, layer: int, slots: slice) -> State:
        """Return views of these slots of one layer's state."""
        return {name: tensor[slots] for name, tensor in self._layers[layer].items()}

    def arrange(self, batch: list[Sequence], rows: int) -> None:
        """Move the states of `batch` to the first slots, and all other states out of the first `rows` slots.

        A sequence that has nothing cached starts from the state of its prompt.
        """
        if not batch[0].prompt_states:
            return
        old_slots = self._occupied_slots()
        new_slots = {sequence: slot for slot, sequence in enumerate(batch)}
        others = [sequence for sequence in old_slots if sequence not in new_slots]
        self._grow(rows + len(others), like=batch[0].prompt_states)

        # The other sequences stay where they are, unless the pass would overwrite them.
        new_slots |= {sequence: old_slots[sequence] for sequence in others if old_slots[sequence] >= rows}
        free_slots = iter(sorted(set(range(rows, self.slots)) - set(new_slots.values())))
        for sequence in others:
            if old_slots[sequence] < rows:
                new_slots[sequence] = next(free_slots)

        self._move(old_slots, new_slots)
        self._copy_from_prompts([sequence for sequence in batch if sequence not in old_slots], new_slots)
        self._owners = [None] * self.slots
        for sequence, slot in new_slots.items():
            self._owners[slot] = sequence

    def snapshot(self, rows: int) -> Callable[[], None]:
        """Return a function that restores the first `rows` slots to what they hold now."""
        saved = [(tensor[:rows], tensor[:rows].clone()) for tensor in self._tensors()]

        def restore() -> None:
            for tensor, before in saved:
                tensor.copy_(before)

        return restore

    def _occupied_slots(self) -> dict[Sequence, int]:
        """Return the slot of each sequence whose state is still valid and needed."""
        return {
            sequence: slot
            for slot, sequence in enumerate(self._owners)
            if sequence is not None and sequence.cached and sequence.status != "released"
        }

    def _move(self, old_slots: dict[Sequence, int], new_slots: dict[Sequence, int]) -> None:
        moves = [(slot, new_slots[sequence]) for sequence, slot in old_slots.items() if slot != new_slots[sequence]]
        if not moves:
            return
        sources, targets = send(np.array(moves, np.int64), next(self._tensors()).device).T
        for tensor in self._tensors():
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def _copy_from_prompts(self, sequences: list[Sequence], slots: dict[Sequence, int]) -> None:
        """Give each sequence the state of its prompt. Members of one group in adjacent slots take a single copy."""

        def run_key(numbered: tuple[int, Sequence]) -> tuple[int, int]:
            index, sequence = numbered
            return id(sequence.prompt_states), slots[sequence] - index

        for _, members in groupby(enumerate(sequences), run_key):
            run = [sequence for _, sequence in members]
            run_slots = slice(slots[run[0]], slots[run[-1]] + 1)
            for layer, state in zip(self._layers, run[0].prompt_states, strict=True):
                for name, tensor in state.items():
                    layer[name][run_slots] = tensor

    def _grow(self, slots: int, like: list[State]) -> None:
        if slots <= self.slots:
            return
        extra = max(slots, int(_STATE_GROWTH * self.slots)) - self.slots
        if not self._layers:
            for state in like:
                self._layers.append({name: tensor[:0] for name, tensor in state.items()})
        for layer in self._layers:
            for name, tensor in layer.items():
                layer[name] = torch.cat([tensor, tensor.new_zeros(extra, *tensor.shape[1:])])
        self._owners += [None] * extra

    def _tensors(self) -> Iterator[Tensor]:
        for layer in self._layers:
            yield from layer.values()


def rows_for(device: torch.device, bytes_per_state: int, max_rows: int) -> int:
    """Return how many sequences of a recurrent model may run at once. It is a power of two, so it seldom changes."""
    if not bytes_per_state:
        return max_rows
    room = _free_bytes(device) / 2 if is_cuda(device) else total_bytes(device) / 4
    fitting = max(1, int(room / _STATE_COPIES / bytes_per_state))
    power_of_two = 1 << (fitting.bit_length() - 1)
    return min(max_rows, power_of_two)


def cache_tokens_for(
    device: torch.device,
    bytes_per_token: int,
    logits: int,
    *,
    triton: bool,
    state_bytes: int = 0,
    prefill_bytes: float = 0,
) -> int:
    """Return how many tokens of KV cache fit on a GPU, beside the states, a long prefill and one step's `logits`.

    A CPU gets a fixed size, because its memory is shared and a larger cache gains it little.
    """
    if state_bytes and not bytes_per_token:  # The model has no attention, so its pages hold nothing.
        return sys.maxsize
    if not is_cuda(device) or not bytes_per_token:
        return DEFAULT_CACHE_TOKENS
    free = _free_bytes(device) - _STATE_COPIES * state_bytes - prefill_bytes
    room = max(free / 2, free - 4 * LOGIT_COPIES * logits)
    share = _CACHE_SHARE if triton else _SHARE_WITHOUT_KERNEL
    tokens = max(1, int(share * room / bytes_per_token))
    # Keep four leading bits, so that a little more or less free memory changes no batch.
    step = 1 << max(0, tokens.bit_length() - 4)
    return tokens // step * step


def _free_bytes(device: torch.device) -> int:
    """Return a GPU's free memory, including what torch's allocator has reserved and does not use."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
