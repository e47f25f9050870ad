"""Puts encoded images into one pass, at the places that the data gave them.

The multimodal model gets no pixels, so it does not count placeholders. One that the policy sampled is then a token like
any other.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_rlhf._patches.torch import Module, subclass, view
from lit_rlhf.core.errors import require
from lit_rlhf.core.images import LazyImage, Placed
from lit_rlhf.models.encoding import DEEP_FEATURES, DEEP_MASK, SPLICE, Encode, EncodedImage
from lit_rlhf.models.parts import LayerSettings, text_model


class Stretch(NamedTuple):
    """Consecutive tokens of one sequence, in a pass."""

    tokens: range  # their indices in the flattened input
    first: int  # the index of the first of them in its own sequence
    images: Placed  # those of the whole sequence


class _ImageInPass(NamedTuple):
    """An image that lies within a stretch, or earlier in the same sequence."""

    encoded: EncodedImage
    span: range  # its indices in the flattened input, which mean nothing for an earlier image
    stretch: range  # the stretch's indices in the flattened input

    @property
    def is_in_stretch(self) -> bool:
        return self.span.start >= self.stretch.start


class Splice:
    """The images of one pass, whose input has this `shape` and is made of these `stretches`.

    An image within a stretch gives its features to its slots. An image before a stretch only moves its positions.
    """

    def __init__(self, stretches: Sequence[Stretch], shape: torch.Size, encode: Encode, device: torch.device) -> None:
        self._shape = shape
        self._encoded = encode(_distinct_images(stretches))
        example = next(iter(self._encoded.values()))  # for what all images of a model have in common
        self._token_types = example.token_types
        self._bidirectional_in = example.bidirectional_in

        images = list(self._locate_images(stretches))
        # In a pass without images, these empty tensors give a tower that trains its gradient of 0.
        slots = [example.slots[:0]]
        features = [example.features[:, :0]]
        for image in images:
            if image.is_in_stretch:
                slots.append(image.encoded.slots + image.span.start)
                features.append(image.encoded.features)
        all_slots = torch.cat(slots)
        self._slots = all_slots.to(device)
        self._features = torch.cat(features, 1).to(device)

        self._position_offsets = None
        if example.positions is not None:
            offsets = _position_offsets(images, axes=len(example.positions), length=shape.numel())
            self._position_offsets = offsets.view(-1, *shape).to(device)
        self._bidirectional_spans = []
        if self._bidirectional_in:
            self._bidirectional_spans = _consecutive_ranges(all_slots.tolist())

    def _locate_images(self, stretches: Sequence[Stretch]) -> Iterator[_ImageInPass]:
        """Yield, for each stretch, the images of its sequence that end before the stretch does."""
        for tokens, first, images in stretches:
            for placed in images:
                if placed.stop > first + len(tokens):
                    continue
                encoded = self._encoded[placed.image]
                offset = tokens.start - first
                span = range(placed.start + offset, placed.stop + offset)
                require(
                    int(encoded.slots[-1]) + 1 == len(span),
                    "An image takes another number of tokens than when its round was sampled. Resume with the "
                    "checkpoint's `vision`.",
                )
                yield _ImageInPass(encoded, span, tokens)

    def keep_only(self, tokens: Tensor) -> None:
        """Reduce the pass to these tokens of a packed row. An image may lie among them only in part."""
        slot_numbers = torch.full((self._shape.numel(),), -1, device=tokens.device)
        slot_numbers[self._slots] = torch.arange(len(self._slots), device=tokens.device)
        slot_numbers = slot_numbers[tokens]
        self._shape = torch.Size((1, len(tokens)))
        self._slots = (slot_numbers >= 0).nonzero()[:, 0]
        self._features = self._features[:, slot_numbers[self._slots]]
        if self._position_offsets is not None:
            self._position_offsets = self._position_offsets[:, :, tokens]

    def into(self, model: Module) -> Module:
        """Return a view of a multimodal model whose text model is given these images."""
        text = text_model(model)
        return view(model, {text: {"__class__": subclass(text, forward=_spliced_forward), SPLICE: self}}.get)

    def added_to(self, text: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords for a call of the text model, with the images' features added to `inputs`."""
        embeddings = inputs.get("inputs_embeds")
        if embeddings is None:
            embeddings = text.get_input_embeddings()(inputs["input_ids"])
        image_embeddings, *deep_features = self._features.to(embeddings.dtype)
        spliced = embeddings.flatten(0, 1).index_copy(0, self._slots, image_embeddings).view_as(embeddings)
        keywords = inputs | {"input_ids": None, "inputs_embeds": spliced}
        if deep_features:
            keywords[DEEP_FEATURES] = deep_features
            keywords[DEEP_MASK] = self._slot_mask()
        return keywords

    def keywords(self) -> dict[str, Tensor]:
        """Return what a multimodal model needs to build its own masks. Each row must begin a sequence."""
        keywords = dict.fromkeys(self._token_types, self._slot_mask().long())
        if self._position_offsets is not None:
            keywords["position_ids"] = self.positions(torch.arange(self._shape[1], device=self._slots.device))
        return keywords

    def positions(self, places: Tensor) -> Tensor:
        """Return the position ids of the pass's tokens, given the index of each in its own sequence."""
        if self._position_offsets is None:
            return places
        return places + self._position_offsets

    def shift(self, images: Placed) -> int:
        """Return what to add to the index of a token after these images, to get its position id."""
        return sum(self._encoded[placed.image].shift for placed in images)

    def blocks(self, layer: LayerSettings) -> list[range]:
        """Return the spans of the flattened input whose tokens all see each other in this layer."""
        if bool(layer.window) in self._bidirectional_in:
            return self._bidirectional_spans
        return []

    def _slot_mask(self) -> Tensor:
        """Return a tensor of the input's shape that is True at the slots."""
        mask = torch.zeros(self._shape.numel(), dtype=torch.bool, device=self._slots.device)
        return mask.index_fill(0, self._slots, True).view(self._shape)


def _distinct_images(stretches: Sequence[Stretch]) -> list[LazyImage]:
    """Return each image once, in the order of its first appearance."""
    images: list[LazyImage] = []
    for stretch in stretches:
        images.extend(placed.image for placed in stretch.images)
    return list(dict.fromkeys(images))


def _position_offsets(images: list[_ImageInPass], axes: int, length: int) -> Tensor:
    """Return (axes, length): what to add to each token's index in its sequence, to get its position on each axis."""
    offsets = torch.zeros(axes, length, dtype=torch.long)
    for image in images:
        encoded, span, stretch = image
        assert encoded.positions is not None
        if image.is_in_stretch:
            offsets[:, span.start : span.stop] += encoded.positions[:, :-1] - torch.arange(len(span))
        offsets[:, max(span.stop, stretch.start) : stretch.stop] += encoded.shift
    return offsets


def _consecutive_ranges(numbers: list[int]) -> list[range]:
    """Group numbers into ranges, so that [3, 4, 5, 9] gives [range(3, 6), range(9, 10)]."""
    ranges: list[range] = []
    for number in numbers:
        if ranges and ranges[-1].stop == number:
            ranges[-1] = range(ranges[-1].start, number + 1)
        else:
            ranges.append(range(number, number + 1))
    return ranges


def _spliced_forward(text: Any, **inputs: object) -> object:
    """Call a text model's own `forward`, with the images of its view added to the inputs."""
    classes = type(text).__mro__
    stock_class: Any = next(base for base in classes if vars(base).get("forward") not in (None, _spliced_forward))
    return stock_class.forward(text, **vars(text)[SPLICE].added_to(text, inputs))
