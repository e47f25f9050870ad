"""Images as they pass between the parts: known by a digest, and decoded only when their pixels are needed."""

import base64
import hashlib
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import PIL.Image
from PIL import ExifTags

from lit_rlhf.core.errors import UsageError, require

MAX_PIXELS = 64_000_000
MAX_BYTES = 128_000_000
_SHOWN_PIXELS = 512
_SENT_PIXELS = 2048
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_SIDEWAYS = (5, 6, 7, 8)  # of EXIF's orientations
_TO_UPRIGHT = {
    2: PIL.Image.Transpose.FLIP_LEFT_RIGHT,
    3: PIL.Image.Transpose.ROTATE_180,
    4: PIL.Image.Transpose.FLIP_TOP_BOTTOM,
    5: PIL.Image.Transpose.TRANSPOSE,
    6: PIL.Image.Transpose.ROTATE_270,
    7: PIL.Image.Transpose.TRANSVERSE,
    8: PIL.Image.Transpose.ROTATE_90,
}

ImageSource = Path | bytes | PIL.Image.Image


@dataclass(frozen=True)
class LazyImage:
    """Two are equal if their contents are."""

    digest: str
    size: tuple[int, int] = field(compare=False)  # width and height, once it is upright
    source: ImageSource | Callable[[], ImageSource] = field(compare=False, repr=False)

    @classmethod
    def of(cls, source: ImageSource) -> Self:
        """Checks that it can be decoded, and keeps no pixels."""
        data = _read(source) if isinstance(source, Path) else source
        with _decoding(data, source) as image:
            width, height = image.size
            if isinstance(data, bytes):
                image.draft(None, (1, 1))  # a JPEG is then read to its end at an eighth of its size
            image.load()
            turn = image.getexif().get(ExifTags.Base.Orientation)
            content = data if isinstance(data, bytes) else repr(image.size).encode() + _upright_rgb(image).tobytes()
        return cls(_digest(content), (height, width) if turn in _SIDEWAYS else (width, height), source)

    def open(self) -> PIL.Image.Image:
        """A new one in RGB, upright, and white where it was transparent."""
        content = self.content()
        with _decoding(content, content) as image:
            return _upright_rgb(image)

    def thumbnail(self) -> PIL.Image.Image:
        """For a table or a page."""
        (image := self.open()).thumbnail((_SHOWN_PIXELS, _SHOWN_PIXELS))
        return image

    def content(self) -> bytes | PIL.Image.Image:
        source = self.source() if callable(self.source) else self.source
        if not isinstance(source, Path):
            return source
        data = _read(source)
        require(_digest(data) == self.digest, f"The image {source} has changed since its row was read.")
        return data

    def data_url(self) -> str:
        content = self.content()
        if not isinstance(content, bytes):
            self.open().save(file := io.BytesIO(), "PNG", compress_level=1)
            content = file.getvalue()
        with _decoding(content, content) as image:
            return f"data:{image.get_format_mimetype()};base64,{base64.b64encode(content).decode()}"  # type: ignore[attr-defined]

    def upright_data_url(self) -> str:
        """Return it for another model's server, which may not know its format or apply its orientation."""
        image = self.open()
        image.thumbnail((_SENT_PIXELS, _SENT_PIXELS))
        return LazyImage(self.digest, image.size, image).data_url()

    def __reduce__(self) -> tuple:
        return type(self), (self.digest, self.size, self.source() if callable(self.source) else self.source)


@dataclass(frozen=True)
class PlacedImage:
    """An image in a sequence of tokens, from the first that takes its features up to, and without, `stop`."""

    image: LazyImage
    start: int
    stop: int


Placed = tuple[PlacedImage, ...]


def moved(images: Iterable[PlacedImage], tokens: int) -> Placed:
    return tuple(PlacedImage(each.image, each.start + tokens, each.stop + tokens) for each in images)


def renewed(images: Iterable[PlacedImage]) -> Placed:
    """Equal ones. An image's features are kept for as long as its object, so a round takes objects of its own."""
    return tuple(replace(each, image=replace(each.image)) for each in images)


def dump_images(images: Iterable[PlacedImage]) -> list[dict[str, Any]]:
    """As plain values that need no file, for a checkpoint."""
    return [{**vars(each), "image": [each.image.digest, *each.image.size, each.image.data_url()]} for each in images]


def load_images(stored: Iterable[Mapping[str, Any]]) -> Placed:
    def image(digest: str, width: int, height: int, url: str) -> LazyImage:
        return LazyImage(digest, (width, height), base64.b64decode(url.partition(",")[2]))

    return tuple(PlacedImage(image(*each["image"]), each["start"], each["stop"]) for each in stored)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read(path: Path) -> bytes:
    try:
        require(path.is_file(), f"there is no image file {path}. If its column holds no images, add that to `ignore`.")
        require(path.stat().st_size <= MAX_BYTES, f"the image {path} has over {MAX_BYTES:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"the image {str(path)[:200]} cannot be read: {error.strerror}.") from None


@contextmanager
def _decoding(content: bytes | PIL.Image.Image, source: ImageSource) -> Iterator[PIL.Image.Image]:
    name = f"the image {source}" if isinstance(source, Path) else "an image"
    too_large = f"{name} has over {MAX_PIXELS:,} pixels. Scale it down."
    try:
        image = PIL.Image.open(io.BytesIO(content), formats=_FORMATS) if isinstance(content, bytes) else content
        require(image.width * image.height <= MAX_PIXELS, too_large)
        require(image.width * image.height, f"{name} is empty.")
        require(image.mode not in ("I", "F"), f"{name} has 32-bit pixels of an unknown range. Save it in 8 or 16 bits.")
        yield image
    except UsageError:
        raise
    except PIL.Image.DecompressionBombError:
        raise UsageError(too_large) from None
    except PIL.UnidentifiedImageError:
        raise UsageError(f"{name} is damaged, or is none of {', '.join(_FORMATS)}.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # Pillow's decoders raise all of these
        raise UsageError(f"{name} is damaged: {error}.") from None


def _upright_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow's `exif_transpose` writes the other EXIF fields again, and fails on one of an unexpected type."""
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if orientation in _TO_UPRIGHT:
        image = image.transpose(_TO_UPRIGHT[orientation])
    if image.mode.startswith("I;16"):  # `convert` would clip it at 255
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # or an image processor would apply the orientation a second time
    return image
