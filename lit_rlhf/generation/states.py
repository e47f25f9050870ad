"""The states of recurrent layers, for the sequences that the engine has under way."""

from collections.abc import Callable, Iterator
from itertools import groupby

import torch
from torch import Tensor

from lit_rlhf.generation.sequence import Sequence
from lit_rlhf.models.mixers import State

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
