"""Puts encoded images into one pass, at the places that the data gave them.

The wrapper gets no pixels, and so counts no placeholders: one that the policy sampled is a token like any other.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_rlhf._patches.torch import Module, subclass, view
from lit_rlhf.core.errors import require
from lit_rlhf.core.images import Placed
from lit_rlhf.models.attention import LayerSettings
from lit_rlhf.models.encoding import DEEP_FEATURES, DEEP_MASK, SPLICE, Encode
from lit_rlhf.models.parts import text_model

_OTHER_PROCESSOR = (
    "An image takes another number of tokens than when its round was sampled. Resume with the checkpoint's `vision`."
)


class Stretch(NamedTuple):
    """Consecutive tokens of one sequence, in a pass."""

    tokens: range  # in the flattened input
    first: int  # where they start in their sequence
    images: Placed  # of the whole sequence


class Splice:
    """The images of an input of this `shape`. Those before a stretch only move its positions."""

    def __init__(self, stretches: Sequence[Stretch], shape: torch.Size, encode: Encode, device: torch.device) -> None:
        self._encoded = encode(list(dict.fromkeys(each.image for stretch in stretches for each in stretch.images)))
        some, self._shape = next(iter(self._encoded.values())), shape
        self._types, self._both_ways = some.token_types, some.both_ways
        offsets = None if some.positions is None else torch.zeros(len(some.positions), shape.numel(), dtype=torch.long)
        slots, features = [some.slots[:0]], [some.features[:, :0]]  # a stand-in gives its tower a gradient of 0
        for tokens, first, images in stretches:
            for placed in (each for each in images if each.stop <= first + len(tokens)):
                encoded, start = self._encoded[placed.image], tokens.start + placed.start - first
                stop = start + placed.stop - placed.start
                require(int(encoded.slots[-1]) + 1 == stop - start, _OTHER_PROCESSOR)
                if placed.start >= first:
                    slots.append(encoded.slots + start)
                    features.append(encoded.features)
                if offsets is not None and encoded.positions is not None:
                    if placed.start >= first:
                        offsets[:, start:stop] += encoded.positions[:, :-1] - torch.arange(stop - start)
                    offsets[:, max(stop, tokens.start) : tokens.stop] += encoded.shift
        self._slots = torch.cat(slots)
        self._index, self._features = self._slots.to(device), torch.cat(features, 1).to(device)
        self._offsets = None if offsets is None else offsets.view(-1, *shape).to(device)
        self._blocks = list(_consecutive(self._slots.tolist())) if self._both_ways else []

    def shift(self, images: Placed) -> int:
        """From the place of a token after these images, to its position."""
        return sum(self._encoded[each.image].shift for each in images)

    def positions(self, places: Tensor) -> Tensor:
        return places if self._offsets is None else places + self._offsets

    def blocks(self, layer: LayerSettings) -> list[range]:
        """The runs of the flattened input whose tokens all see each other in this layer."""
        return self._blocks if bool(layer.window) in self._both_ways else []

    def keywords(self) -> dict[str, Tensor]:
        """For a wrapper that builds its own masks, on rows that each begin a sequence."""
        found = dict.fromkeys(self._types, self._mask().long())
        if self._offsets is not None:
            found["position_ids"] = self.positions(torch.arange(self._shape[1], device=self._index.device))
        return found

    def into(self, model: Module) -> Module:
        text = text_model(model)
        return view(model, {text: {"__class__": subclass(text, forward=_spliced_forward), SPLICE: self}}.get)

    def added_to(self, text: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        """The keywords for the text model."""
        embeddings = inputs.get("inputs_embeds")
        embeddings = text.get_input_embeddings()(inputs["input_ids"]) if embeddings is None else embeddings
        own, *deep = self._features.to(embeddings.dtype)
        spliced = embeddings.flatten(0, 1).index_copy(0, self._index, own).view_as(embeddings)
        more = {DEEP_FEATURES: deep, DEEP_MASK: self._mask()} if deep else {}
        return inputs | {"input_ids": None, "inputs_embeds": spliced, **more}

    def _mask(self) -> Tensor:
        blank = torch.zeros(self._shape.numel(), dtype=torch.bool, device=self._index.device)
        return blank.index_fill(0, self._index, True).view(self._shape)


def _consecutive(numbers: list[int]) -> Iterator[range]:
    for _, members in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in members]
        yield range(run[0], run[-1] + 1)


def _spliced_forward(text: Any, **inputs: object) -> object:
    stock: Any = next(kind for kind in type(text).__mro__ if vars(kind).get("forward") not in (None, _spliced_forward))
    return stock.forward(text, **vars(text)[SPLICE].added_to(text, inputs))
