"""What the engine remembers of its sequences, in a paged KV cache and in recurrent states, and how much fits."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

import torch
from torch import Tensor

from lit_rlhf.distributed.hardware import is_cuda, total_bytes
from lit_rlhf.generation.sequence import Sequence
from lit_rlhf.models.parts import State

PAGE_TOKENS = 32


class KVCache:
    """For each layer, keys and values of shape (heads, slots, D). Page p is the slots from `p * page_tokens` on.

    Page 0 is never handed out: padding writes there. A slot that was never written holds garbage, NaN included.
    """

    def __init__(self) -> None:
        self.layers: list[list[Tensor]] = []
        self.page_tokens = PAGE_TOKENS
        self.pages = 0  # not counting page 0
        self._free: list[int] = []

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def bytes_per_token(self) -> int:
        return sum(cached[:, 0].nbytes for layer in self.layers for cached in layer)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        """Empties the list. The last to come back are taken first, so a CPU touches little of a large pool."""
        self._free += reversed(pages)
        pages.clear()

    def slots(self, pages: list[int], start: int, stop: int) -> list[int]:
        return [pages[at // self.page_tokens] * self.page_tokens + at % self.page_tokens for at in range(start, stop)]

    def grow(self, pages: int) -> None:
        self._free[:0] = range(pages, self.pages, -1)
        self.pages = pages
        for layer in self.layers:
            for index, old in enumerate(layer):
                layer[index] = self._empty(old)
                layer[index][:, : old.shape[1]] = old

    def _empty(self, like: Tensor) -> Tensor:
        return like.new_empty(like.shape[0], (self.pages + 1) * self.page_tokens, like.shape[2])

    def write(self, layer: int, slots: Tensor, new: Iterable[Tensor]) -> list[Tensor]:
        """Stores keys and values of shape (heads, tokens, D). Returns the layer's tensors."""
        if layer == len(self.layers):  # only a forward pass shows a layer's sizes
            self.layers.append([self._empty(tokens) for tokens in new])
        for cached, tokens in zip(self.layers[layer], new, strict=True):
            cached[:, slots] = tokens
        return self.layers[layer]


_GROWTH = 1.25  # growing costs a copy and a new recording of each step


class States:
    """For each recurrent layer, tensors with one slot per sequence.

    A pass works in place on the first slots, so that it copies no state and a recorded step finds them where they were.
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
        return {name: tensor[slots] for name, tensor in self._layers[layer].items()}

    def arrange(self, batch: list[Sequence], rows: int) -> None:
        """Gives `batch` the first slots, and empties the rest of `rows`. One with nothing cached gets its prompt's."""
        if not batch[0].prompt_states:
            return
        held = {s: slot for slot, s in enumerate(self._owners) if s and s.cached and s.status != "released"}
        wanted = {s: slot for slot, s in enumerate(batch)}
        others = [s for s in held if s not in wanted]
        self._grow(rows + len(others), like=batch[0].prompt_states)
        wanted |= {s: held[s] for s in others if held[s] >= rows}
        free = iter(sorted(set(range(rows, self.slots)) - set(wanted.values())))
        wanted |= {s: next(free) for s in others if held[s] < rows}
        if moves := [(held[s], slot) for s, slot in wanted.items() if held.get(s, slot) != slot]:
            sources, targets = torch.tensor(moves, device=next(self._tensors()).device).T
            for tensor in self._tensors():
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))
        self._start([s for s in batch if s not in held], wanted)
        owners = {slot: s for s, slot in wanted.items()}
        self._owners = [owners.get(slot) for slot in range(self.slots)]

    def rewinding(self, rows: int) -> Callable[[], None]:
        """A function that puts the first `rows` slots back as they are now."""
        saved = [(tensor[:rows], tensor[:rows].clone()) for tensor in self._tensors()]

        def rewind() -> None:
            for tensor, before in saved:
                tensor.copy_(before)

        return rewind

    def _start(self, new: list[Sequence], slots: dict[Sequence, int]) -> None:
        """Neighbours of one group get their prompt's states in one copy."""
        for _, members in groupby(enumerate(new), lambda pair: (id(pair[1].prompt_states), slots[pair[1]] - pair[0])):
            alike = [sequence for _, sequence in members]
            for layer, state in zip(self._layers, alike[0].prompt_states, strict=True):
                for name, tensor in state.items():
                    layer[name][slots[alike[0]] : slots[alike[-1]] + 1] = tensor

    def _grow(self, slots: int, like: list[State]) -> None:
        if slots <= self.slots:
            return
        extra = max(slots, int(_GROWTH * self.slots)) - self.slots
        self._layers = self._layers or [{name: tensor[:0] for name, tensor in state.items()} for state in like]
        for layer in self._layers:
            for name, tensor in layer.items():
                layer[name] = torch.cat([tensor, tensor.new_zeros(extra, *tensor.shape[1:])])
        self._owners += [None] * extra

    def _tensors(self) -> Iterator[Tensor]:
        return (tensor for layer in self._layers for tensor in layer.values())


DEFAULT_CACHE_TOKENS = 65536
_CACHE_SHARE = 0.85  # of free memory; the rest is for prefills, graphs and the allocator's gaps
_SHARE_WITHOUT_KERNEL = 0.3  # torch's attention copies a layer's keys and values, padded to the longest row
LOGIT_COPIES = 6  # of fp32, while tokens are drawn without a kernel
_STATE_COPIES = 3  # a sequence's own, at most one more for its prompt, and one while a step is recorded


def rows_for(device: torch.device, bytes_per_state: int, most: int) -> int:
    """How many sequences of a recurrent model may be under way: a power of 2, so that it seldom changes."""
    if not bytes_per_state:
        return most
    room = _free_bytes(device) / 2 if is_cuda(device) else total_bytes(device) / 4
    return min(most, 1 << max(0, int(room / _STATE_COPIES / bytes_per_state).bit_length() - 1))


def cache_tokens_for(
    device: torch.device, bytes_per_token: int, logits: int, *, triton: bool, state_bytes: int = 0
) -> int:
    """What fits on a GPU beside a step's `logits` and states. A CPU's memory is shared, and more gains it little."""
    if state_bytes and not bytes_per_token:  # a model without attention, whose pages hold nothing
        return sys.maxsize
    if not is_cuda(device) or not bytes_per_token:
        return DEFAULT_CACHE_TOKENS
    free = _free_bytes(device) - _STATE_COPIES * state_bytes
    share = _CACHE_SHARE if triton else _SHARE_WITHOUT_KERNEL
    tokens = max(1, int(share * max(free / 2, free - 4 * LOGIT_COPIES * logits) / bytes_per_token))
    step = 1 << max(0, tokens.bit_length() - 4)  # coarse, so that a little more or less memory changes no batch
    return tokens // step * step


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
