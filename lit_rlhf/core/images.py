"""Images as the package passes them around: identified by a digest, and decoded only when their pixels are needed."""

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
_THUMBNAIL_SIZE = (512, 512)
_MAX_SIZE_FOR_SERVERS = (2048, 2048)
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # These EXIF orientations swap width and height.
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
    """An image that is decoded each time its pixels are needed. Two images are equal if their contents are.

    Attributes:
        digest: A hash of the contents.
        size: The width and height of the upright image.
        source: A file, its bytes or a Pillow image, or a function that returns one of these.
    """

    digest: str
    size: tuple[int, int] = field(compare=False)
    source: ImageSource | Callable[[], ImageSource] = field(compare=False, repr=False)

    @classmethod
    def of(cls, source: ImageSource) -> Self:
        """Check that the source can be decoded, and return an image that keeps none of the decoded pixels."""
        content = _read(source) if isinstance(source, Path) else source
        with _decoding(content, source) as image:
            width, height = image.size
            if isinstance(content, bytes):
                image.draft(None, (1, 1))  # A JPEG is then read to its end, but at an eighth of its size.
            image.load()
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            if not isinstance(content, bytes):
                content = repr(image.size).encode() + _upright_rgb(image).tobytes()
        if orientation in _SIDEWAYS_ORIENTATIONS:
            return cls(_digest(content), (height, width), source)
        return cls(_digest(content), (width, height), source)

    def open(self) -> PIL.Image.Image:
        """Return a new Pillow image that is in RGB, upright, and white where the source is transparent."""
        content = self.content()
        with _decoding(content, content) as image:
            return _upright_rgb(image)

    def thumbnail(self) -> PIL.Image.Image:
        """Return a small copy of the image, to show in a table or on a page."""
        image = self.open()
        image.thumbnail(_THUMBNAIL_SIZE)
        return image

    def content(self) -> bytes | PIL.Image.Image:
        """Return the encoded bytes, or the Pillow image that the user gave. A file that has changed is refused."""
        source = self._resolved_source()
        if not isinstance(source, Path):
            return source
        data = _read(source)
        require(_digest(data) == self.digest, f"The image {source} has changed since its row was read.")
        return data

    def encoded(self) -> bytes:
        """Return the bytes of an image file. Encoded bytes stay as they are, and a Pillow image is saved as PNG."""
        content = self.content()
        if isinstance(content, bytes):
            return content
        file = io.BytesIO()
        self.open().save(file, "PNG", compress_level=1)
        return file.getvalue()

    def data_url(self) -> str:
        """Return the image as a `data:` URL."""
        content = self.encoded()
        with _decoding(content, content) as image:
            mime_type = image.get_format_mimetype()  # type: ignore[attr-defined]
        return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"

    def upright_data_url(self) -> str:
        """Return a PNG data URL for another model's server, which may not know the format or apply the orientation."""
        image = self.open()
        image.thumbnail(_MAX_SIZE_FOR_SERVERS)
        return LazyImage(self.digest, image.size, image).data_url()

    def _resolved_source(self) -> ImageSource:
        if callable(self.source):
            return self.source()
        return self.source

    def __reduce__(self) -> tuple:
        return type(self), (self.digest, self.size, self._resolved_source())


@dataclass(frozen=True)
class PlacedImage:
    """An image in a sequence of tokens. The tokens in `range(start, stop)` take its features."""

    image: LazyImage
    start: int
    stop: int


Placed = tuple[PlacedImage, ...]


def moved(images: Iterable[PlacedImage], tokens: int) -> Placed:
    """Return the images with their positions shifted by this many tokens."""
    return tuple(PlacedImage(placed.image, placed.start + tokens, placed.stop + tokens) for placed in images)


def renewed(images: Iterable[PlacedImage]) -> Placed:
    """Return fresh copies of the images.

    An image's features are cached for as long as its object lives, so each round takes objects of its own.
    """
    return tuple(replace(placed, image=replace(placed.image)) for placed in images)


def dump_images(images: Iterable[PlacedImage]) -> list[dict[str, Any]]:
    """Return the images as plain values for a checkpoint. They can be loaded without the original files."""
    stored = []
    for placed in images:
        image = placed.image
        width, height = image.size
        stored.append(
            {"image": [image.digest, width, height, image.data_url()], "start": placed.start, "stop": placed.stop}
        )
    return stored


def load_images(stored: Iterable[Mapping[str, Any]]) -> Placed:
    """Return the images that `dump_images` stored."""
    images = []
    for entry in stored:
        digest, width, height, url = entry["image"]
        content = base64.b64decode(url.partition(",")[2])
        images.append(PlacedImage(LazyImage(digest, (width, height), content), entry["start"], entry["stop"]))
    return tuple(images)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read(path: Path) -> bytes:
    """Return the bytes of an image file. The caller puts the row's location before an error's message."""
    try:
        require(path.is_file(), f"there is no image file {path}. If its column holds no images, add that to `ignore`.")
        require(path.stat().st_size <= MAX_BYTES, f"the image {path} has over {MAX_BYTES:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"the image {str(path)[:200]} cannot be read: {error.strerror}.") from None


@contextmanager
def _decoding(content: bytes | PIL.Image.Image, source: ImageSource) -> Iterator[PIL.Image.Image]:
    """Open an image for the block, and turn Pillow's errors into a `UsageError` that names the source."""
    name = f"the image {source}" if isinstance(source, Path) else "an image"
    too_large = f"{name} has over {MAX_PIXELS:,} pixels. Scale it down."
    try:
        image = _as_pillow_image(content)
        pixels = image.width * image.height
        require(pixels <= MAX_PIXELS, too_large)
        require(pixels > 0, f"{name} is empty.")
        require(image.mode not in ("I", "F"), f"{name} has 32-bit pixels of an unknown range. Save it in 8 or 16 bits.")
        yield image
    except UsageError:
        raise
    except PIL.Image.DecompressionBombError:
        raise UsageError(too_large) from None
    except PIL.UnidentifiedImageError:
        raise UsageError(f"{name} is damaged, or is none of {', '.join(_FORMATS)}.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # Pillow's decoders raise all of these.
        raise UsageError(f"{name} is damaged: {error}.") from None


def _as_pillow_image(content: bytes | PIL.Image.Image) -> PIL.Image.Image:
    if isinstance(content, bytes):
        return PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
    return content


def _upright_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """Return an RGB copy of the image, with its EXIF orientation applied and white behind any transparency."""
    image.load()
    # Pillow's `exif_transpose` also rewrites the other EXIF fields, and fails on one of an unexpected type.
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if orientation in _TO_UPRIGHT:
        image = image.transpose(_TO_UPRIGHT[orientation])
    if image.mode.startswith("I;16"):  # `convert` would clip 16-bit values at 255.
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()  # Otherwise an image processor would apply the orientation a second time.
    return image
