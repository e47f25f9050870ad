"""The KV cache. The engine has two: one with a slot per prompt, and one with a slot per sequence."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_GROWTH = 32  # tokens


class KVCache:
    """For each layer, keys and values of shape (slots, heads, width, D)."""

    def __init__(self) -> None:
        self.layers: list[list[Tensor]] = []
        self.slots = self.width = 0
        self.version = 0  # changes whenever the tensors are replaced

    def allocate(self, layer: int, like: list[Tensor]) -> None:
        """Only a forward pass shows a layer's sizes. `like` are its keys and values, (tokens, heads, D)."""
        if layer == len(self.layers):
            self.layers.append([new.new_zeros(self.slots, new.shape[1], self.width, new.shape[2]) for new in like])

    def resize(self, slots: int, width: int) -> None:
        """Keeps what lies within both the old size and the new."""
        if (slots, width) != (self.slots, self.width):
            padding = (0, 0, 0, width - self.width, 0, 0, 0, slots - self.slots)
            for layer in self.layers:
                layer[:] = [F.pad(cached, padding).contiguous() for cached in layer]
            self.slots, self.width, self.version = slots, width, self.version + 1

    def reserve(self, width: int, limit: int) -> None:
        if width > self.width:
            self.resize(self.slots, min(max(width, self.width * 5 // 4) + _MIN_GROWTH, limit))

    def write(self, layer: int, slots: Tensor, offsets: Tensor, new: list[Tensor]) -> list[Tensor]:
        """Stores keys and values of shape (tokens, heads, D). Returns the layer's tensors."""
        for cached, tokens in zip(self.layers[layer], new, strict=True):
            cached[slots, :, offsets] = tokens
        return self.layers[layer]

    def reorder(self, order: list[int]) -> None:
        """Slot i gets what slot `order[i]` held."""
        if moves := [(slot, source) for slot, source in enumerate(order) if slot != source]:
            to, source = torch.tensor([*zip(*moves, strict=True)], device=self.layers[0][0].device)
            for keys, values in self.layers:
                keys[to], values[to] = keys[source], values[source]
