"""A vision-language model's own processor: which tokens stand for an image, and what its tower is given.

A chat template writes one placeholder for an image. The processor expands it into many tokens. Those that take the
image's features are its slots.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
import transformers
from torch import Tensor, nn

from lit_rlhf._patches.transformers import quietly, without_video
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.images import LazyImage, Placed, PlacedImage
from lit_rlhf.core.text import decode, encode
from lit_rlhf.models.loading import hub_options, loading
from lit_rlhf.models.parts import towers
from lit_rlhf.types import Tokenizer

# An image's tokens follow from its size alone. So we find them on a blank image, with the options that cost the least.
_CHEAPEST_OPTIONS = {"resample": PIL.Image.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}
_MAX_CACHED_SIZES = 4096
_TEXT_AROUND_IMAGES = "a"


@dataclass(frozen=True, kw_only=True)
class Vision:
    """How a vision-language model takes images.

    Args:
        train: Train the vision tower and its projector too; with `lora`, through adapters.
        processor: A hub id, a folder or a processor. By default, the policy's.
        processor_kwargs: Passed to the processor's `from_pretrained`, such as do_image_splitting or size. An export
            keeps them.
        columns: The data's columns that hold images for the policy, in order. By default, `image` and `images`.
        fetch_urls: Download the images that rows name by http or https.
        image_roots: Folders from which a data file's rows may take images, beside that file's own folder.
    """

    train: bool = False
    processor: str | transformers.ProcessorMixin | None = None
    processor_kwargs: dict[str, Any] | None = None
    columns: list[str] | None = None
    fetch_urls: bool = False
    image_roots: list[str] | None = None

    def __post_init__(self) -> None:
        require(
            not (self.processor_kwargs and isinstance(self.processor, transformers.ProcessorMixin)),
            "`vision.processor_kwargs` are for loading a processor, and `vision.processor` is loaded already.",
        )


class Expansion(NamedTuple):
    """What an image's placeholder expands into."""

    text: str  # the text that replaces the placeholder
    slots: int  # how many of its tokens take the image's features


def takes_images(model: nn.Module) -> bool:
    return bool(towers(model)) and getattr(model.config, "image_token_id", None) is not None


class Processor:
    """Holds a model's stock processor, which loads when the first image comes. So a run on text needs none.

    Attributes:
        source: A hub id, a folder, or the loaded processor that the user gave.
        slot_id: The token that takes an image's features.
        refusal: Why this run cannot take images, or "" if it can.
        has_read: Whether an image has come.
    """

    def __init__(
        self, model: Any, source: object, tokenizer: Tokenizer, vision: Vision, model_kwargs: Mapping[str, Any]
    ) -> None:
        self.source: Any = vision.processor or _default_source(model, source)
        self.vision = vision
        self.tokenizer = tokenizer
        self.model_kwargs = model_kwargs
        self.slot_id = model.config.image_token_id
        self.refusal = ""
        self.has_read = False
        self._config_class = type(model.config)
        self._expansions: dict[tuple[int, int], Expansion] = {}  # by the image's size
        if not getattr(tokenizer, "chat_template", True):  # older models keep the template only with their processor
            with suppress(UsageError):
                tokenizer.chat_template = self.stock.chat_template  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        """Leave the stock processor out, because pickle may be unable to name its class. It loads again on demand."""
        return {name: value for name, value in vars(self).items() if name != "stock"}

    @cached_property
    def stock(self) -> Any:
        """The processor from transformers."""
        if isinstance(self.source, transformers.ProcessorMixin):
            return self.source
        require(self.source, "`policy` is a module that was not loaded from anywhere, so pass `vision.processor` too.")
        settings = self.vision.processor_kwargs or {}
        with loading("vision.processor", self.source):
            family_class = transformers.PROCESSOR_MAPPING.get(self._config_class, None)
            processor_class = without_video(family_class) or transformers.AutoProcessor
            options = hub_options(self.model_kwargs) | settings
            stock = processor_class.from_pretrained(os.fspath(self.source), **options)
        require(
            hasattr(stock, "image_token"),
            f"`vision.processor`: {self.source} holds no processor for text with images.",
        )
        known = {*stock.image_processor.valid_kwargs.__annotations__, *vars(stock.image_processor), *vars(stock)}
        for name in settings:
            require(name in known, f"`vision.processor_kwargs`: {type(stock).__name__} has no setting {name!r}.")
        return stock

    @property
    def placeholder(self) -> str:
        """The token that a chat template writes for an image."""
        return str(self.stock.image_token)

    @cached_property
    def spelling(self) -> str:
        """The placeholder with the markers that the model's own template puts around it, for use in any other text."""
        if not self.stock.chat_template:
            return self.placeholder
        content = [{"type": "text", "text": "QZX"}, {"type": "image"}, {"type": "text", "text": "XZQ"}]
        rendered = self.stock.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        between_texts = rendered.partition("QZX")[2].partition("XZQ")[0]
        if between_texts.count(self.placeholder) != 1:
            return self.placeholder
        return between_texts

    def admit(self, image: LazyImage) -> None:
        """Note that an image has come, or raise a `UsageError` if this run cannot take it."""
        require(not self.refusal, self.refusal)
        self.expansion(image)
        self.has_read = True

    def expansion(self, image: LazyImage) -> Expansion:
        """Return what the placeholder expands into for an image of this size."""
        if image.size in self._expansions:
            return self._expansions[image.size]
        if len(self._expansions) >= _MAX_CACHED_SIZES:
            self._expansions.clear()
        blank = PIL.Image.new("RGB", image.size)
        ids = self._call_stock(self.placeholder, [blank], **_CHEAPEST_OPTIONS)["input_ids"][0].tolist()
        text = decode(self.tokenizer, ids, keep_special=True)
        require(
            self.slot_id in ids and encode(self.tokenizer, text) == ids,
            "`tokenizer` does not have the tokens that the model's processor writes for an image.",
        )
        expansion = Expansion(text, ids.count(self.slot_id))
        self._expansions[image.size] = expansion
        return expansion

    def place(self, ids: Sequence[int], images: Sequence[LazyImage]) -> Placed:
        """Return where the images stand in the ids of a text that holds their expansions."""
        slots = [index for index, token in enumerate(ids) if token == self.slot_id]
        counts = [self.expansion(image).slots for image in images]
        require(len(slots) == sum(counts), "the text spells a token that the model keeps for images. Take it out.")
        placed = []
        first = 0
        for image, count in zip(images, counts, strict=True):
            last = first + count - 1
            placed.append(PlacedImage(image, slots[first], slots[last] + 1))
            first += count
        return tuple(placed)

    def inputs(self, images: Sequence[LazyImage], around: str = _TEXT_AROUND_IMAGES) -> dict[str, Tensor]:
        """Return the model's inputs for one text, in which `around` stands before, between and after the images."""
        text = around + (self.placeholder + around) * len(images)
        return dict(self._call_stock(text, [image.open() for image in images]))

    def _call_stock(self, text: str, images: list[PIL.Image.Image], **options: object) -> Mapping[str, Tensor]:
        try:
            with quietly():
                options |= {"return_tensors": "pt", "add_special_tokens": False}
                return self.stock(text=[text], images=[images], **options)
        except UsageError:
            raise
        except ValueError as error:
            width, height = images[0].size
            raise UsageError(f"the model's processor refuses an image of {width} x {height}: {error}") from error

    @cached_property
    def probe_image(self) -> LazyImage:
        """The image of the start-up checks.

        It is wide, so that few tiles cover it, and its rows and columns cannot be mistaken for each other.
        """
        red = PIL.Image.linear_gradient("L")
        green = PIL.Image.radial_gradient("L")
        blue = red.rotate(90)
        return LazyImage.of(PIL.Image.merge("RGB", [red, green, blue]).resize((256, 64)))


def _default_source(model: Any, policy_source: object) -> object:
    """Return where the policy's processor is. An adapter's folder may have one of its own, in place of its base's."""
    if isinstance(policy_source, str | os.PathLike) and any(Path(policy_source).glob("*processor_config.json")):
        return policy_source
    return model.name_or_path
