"""The KV cache: one pool of pages, from which prompts and completions take what they need."""

from collections.abc import Sequence

from torch import Tensor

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

    def slots(self, pages: Sequence[int], start: int, stop: int) -> list[int]:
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

    def write(self, layer: int, slots: Tensor, new: Sequence[Tensor]) -> list[Tensor]:
        """Stores keys and values of shape (heads, tokens, D). Returns the layer's tensors."""
        if layer == len(self.layers):  # only a forward pass shows a layer's sizes
            self.layers.append([self._empty(tokens) for tokens in new])
        for cached, tokens in zip(self.layers[layer], new, strict=True):
            cached[:, slots] = tokens
        return self.layers[layer]
