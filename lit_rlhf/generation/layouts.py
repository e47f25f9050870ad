"""Attention over the KV cache, for the forward passes that read many tokens of a sequence."""

from itertools import count

import torch
from torch import Tensor

from lit_rlhf.generation.cache import KVCache
from lit_rlhf.generation.sequence import Sequence
from lit_rlhf.models.attention import LayerSettings
from lit_rlhf.models.packing import Block, Packing


class Prefill:
    """The prompts of these sequences, in one packed row."""

    def __init__(self, cache: KVCache, batch: list[Sequence], packing: Packing) -> None:
        self._cache, self._packing = cache, packing
        slots = [slot for s in batch for slot in cache.slots(s.prompt_pages, 0, len(s.prompt))]
        self._slots = torch.tensor(slots, device=packing.ids.device)
        self.layers: list[tuple[int, LayerSettings]] = []  # of those that have attended, with their query heads

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        self._cache.write(len(self.layers), self._slots, (key[0], value[0]))
        self.layers.append((query.shape[1], layer))
        return self._packing.attend(query, key, value, layer)


class Extend:
    """All that is not yet cached of each of these sequences, in one packed row."""

    def __init__(self, cache: KVCache, batch: list[Sequence], device: torch.device) -> None:
        self._cache = cache
        self.lengths = [len(s.ids) - s.cached for s in batch]
        self._blocks = [Block(1, len(s.ids) - s.cached, len(s.prompt) + s.cached) for s in batch]
        seen = [cache.slots(s.prompt_pages, 0, len(s.prompt)) + cache.slots(s.pages, 0, len(s.ids)) for s in batch]
        self._seen = torch.tensor([slot for slots in seen for slot in slots], device=device).split([*map(len, seen)])
        self._new = torch.cat([slots[-length:] for slots, length in zip(self._seen, self.lengths, strict=True)])
        positions = [len(s.prompt) + at for s in batch for at in range(s.cached, len(s.ids))]
        self.positions = torch.tensor([positions], device=device)
        self._layers = count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        keys, values = self._cache.write(next(self._layers), self._new, (key[0], value[0]))
        rows = zip(self._blocks, query[0].transpose(0, 1).split(self.lengths), self._seen, strict=True)
        outputs = [
            block.attend(queries, keys[:, slots].transpose(0, 1), values[:, slots].transpose(0, 1), layer)
            for block, queries, slots in rows
        ]
        return torch.cat(outputs)[None]
