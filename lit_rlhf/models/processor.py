"""A vision-language model's own processor: which tokens stand for an image, and what its tower is given."""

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

from lit_rlhf._patches.transformers import without_video
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.images import LazyImage, Placed, PlacedImage
from lit_rlhf.core.text import decode, encode
from lit_rlhf.models.loading import hub_options, loading, quietly
from lit_rlhf.models.parts import towers
from lit_rlhf.types import Tokenizer

# An image's tokens follow from its size, so they are found on a blank one, with the least work.
_CHEAPLY = {"resample": PIL.Image.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}
_MOST_SIZES = 4096
_AROUND = "a"


@dataclass(frozen=True, kw_only=True)
class Vision:
    """How a vision-language model takes images.

    Args:
        train: Train the vision tower and its projector too; with `lora`, through adapters.
        processor: A hub id, a folder or a processor. By default, the policy's.
        processor_kwargs: For the processor's `from_pretrained`, such as do_image_splitting or size. An export keeps
            them.
        columns: Those of the data that hold images for the policy, in order. By default, `image` and `images`.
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
    text: str  # that takes the place of an image's placeholder
    slots: int  # how many of its tokens take the image's features


def can_see(model: nn.Module) -> bool:
    return bool(towers(model)) and getattr(model.config, "image_token_id", None) is not None


class Processor:
    """It loads when the first image comes, so a run on text needs none.

    Attributes:
        slot_id: The token that takes an image's features.
        refusal: Why this run cannot take images, if it cannot.
        has_read: Whether an image has come.
    """

    def __init__(
        self, model: Any, source: object, tokenizer: Tokenizer, vision: Vision, model_kwargs: Mapping[str, Any]
    ) -> None:
        is_own = isinstance(source, str | os.PathLike) and any(Path(source).glob("*processor_config.json"))
        self.source: Any = vision.processor or (source if is_own else model.name_or_path)  # an adapter's has its own
        self.vision, self.tokenizer, self.model_kwargs = vision, tokenizer, model_kwargs
        self._config_class, self.slot_id = type(model.config), model.config.image_token_id
        self.refusal, self.has_read = "", False
        self._expansions: dict[tuple[int, int], Expansion] = {}
        if not getattr(tokenizer, "chat_template", True):  # older models keep it with their processor alone
            with suppress(UsageError):
                tokenizer.chat_template = self.stock.chat_template  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "stock"}  # its class may have no name

    @cached_property
    def stock(self) -> Any:
        if isinstance(self.source, transformers.ProcessorMixin):
            return self.source
        require(self.source, "`policy` is a module that was not loaded from anywhere, so pass `vision.processor` too.")
        settings = self.vision.processor_kwargs or {}
        with loading("vision.processor", self.source):
            kind = without_video(transformers.PROCESSOR_MAPPING.get(self._config_class, None))
            options = hub_options(self.model_kwargs) | settings
            stock = (kind or transformers.AutoProcessor).from_pretrained(os.fspath(self.source), **options)
        require(hasattr(stock, "image_token"), f"`vision.processor`: {self.source} holds none for text with images.")
        known = {*stock.image_processor.valid_kwargs.__annotations__, *vars(stock.image_processor), *vars(stock)}
        for name in settings:
            require(name in known, f"`vision.processor_kwargs`: {type(stock).__name__} has no setting {name!r}.")
        return stock

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return str(self.stock.image_token)

    @cached_property
    def spelling(self) -> str:
        """The placeholder with what the model's own template puts around it, for any other text."""
        parts = [{"type": "text", "text": "QZX"}, {"type": "image"}, {"type": "text", "text": "XZQ"}]
        asked = [{"role": "user", "content": parts}]
        rendered = self.stock.apply_chat_template(asked, tokenize=False) if self.stock.chat_template else ""
        between = rendered.partition("QZX")[2].partition("XZQ")[0]
        return between if between.count(self.placeholder) == 1 else self.placeholder

    def admit(self, image: LazyImage) -> None:
        """Raises unless this run can take the image."""
        require(not self.refusal, self.refusal)
        self.expansion(image)
        self.has_read = True

    def expansion(self, image: LazyImage) -> Expansion:
        if image.size not in self._expansions:
            if len(self._expansions) >= _MOST_SIZES:
                self._expansions.clear()
            blank = PIL.Image.new("RGB", image.size)
            ids = self._call(self.placeholder, [blank], **_CHEAPLY)["input_ids"][0].tolist()
            text = decode(self.tokenizer, ids, keep_special=True)
            require(
                self.slot_id in ids and encode(self.tokenizer, text) == ids,
                "`tokenizer` does not have the tokens that the model's processor writes for an image.",
            )
            self._expansions[image.size] = Expansion(text, ids.count(self.slot_id))
        return self._expansions[image.size]

    def place(self, ids: Sequence[int], images: Sequence[LazyImage]) -> Placed:
        """Where the images stand in the ids of a text that holds their expansions."""
        slots = [at for at, token in enumerate(ids) if token == self.slot_id]
        counts = [self.expansion(image).slots for image in images]
        require(len(slots) == sum(counts), "the text spells a token that the model keeps for images. Take it out.")
        placed, done = [], 0
        for image, count in zip(images, counts, strict=True):
            placed.append(PlacedImage(image, slots[done], slots[done + count - 1] + 1))
            done += count
        return tuple(placed)

    def inputs(self, images: Sequence[LazyImage], around: str = _AROUND) -> dict[str, Tensor]:
        """The model's inputs for one text, in which `around` stands before, between and after the images."""
        text = around + (self.placeholder + around) * len(images)
        return dict(self._call(text, [image.open() for image in images]))

    def _call(self, text: str, images: list[PIL.Image.Image], **options: object) -> Mapping[str, Tensor]:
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
        """Wide, so that few tiles cover it, and its rows and columns cannot be mistaken for each other."""
        shades = PIL.Image.linear_gradient("L"), PIL.Image.radial_gradient("L")
        return LazyImage.of(PIL.Image.merge("RGB", [*shades, shades[0].rotate(90)]).resize((256, 64)))
