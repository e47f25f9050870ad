"""One image, in the forms that files, data sets and message parts give it."""

import base64
import binascii
import os
import urllib.request
from collections.abc import Collection, Mapping
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
import PIL.Image

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.images import MAX_BYTES, ImageSource
from lit_rlhf.formats.rows import listing

IMAGE_PARTS = ("image", "image_url", "input_image", "image_pil")
_HOLDERS = ("bytes", "image", "image_url", "image_pil", "url", "path", "source", "value")  # in order of preference
_ENCODED = ("base64", "data")
_DESCRIPTIVE = ("type", "index", "detail", "media_type", "mime_type", "cache_control", "id")
_FETCH_SECONDS = 30


def held_in(value: Mapping) -> object:
    """The image of a message's part, or of a cell such as Hugging Face's; None if it only stands for one."""
    if (encoded := next(filter(None, map(value.get, _ENCODED)), None)) and isinstance(encoded, str):
        return encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
    return next((value[key] for key in _HOLDERS if value.get(key) is not None), None)


def require_no_settings(value: object, ignore: Collection[str]) -> None:
    """Refuse an image that asks for its own treatment, such as `max_pixels`, which it would not get."""
    if not isinstance(value, Mapping) or held_in(value) is None:
        return
    known = (*_HOLDERS, *_ENCODED, *_DESCRIPTIVE, *ignore)
    settings = [key for key, item in value.items() if item is not None and key not in known]
    require(
        not settings,
        f"an image has {listing(settings)}, which is not applied to single images. Set it for all of them in "
        "`vision.processor_kwargs`, and add its name to `ignore`.",
    )
    require_no_settings(held_in(value), ignore)


def holds_pixels(value: object) -> bool:
    """As opposed to naming a file or a URL."""
    if isinstance(value, Mapping):
        return holds_pixels(held_in(value))
    return isinstance(value, bytes | PIL.Image.Image | np.ndarray) or str(value).startswith("data:")


def image_source(value: object, folder: Path, *, fetch: bool) -> ImageSource:
    """A relative path starts from `folder`."""
    if isinstance(value, Mapping) and (held := held_in(value)) is not None:
        return image_source(held, folder, fetch=fetch)
    if isinstance(value, bytes | PIL.Image.Image):
        require(not isinstance(value, bytes) or len(value) <= MAX_BYTES, f"an image has over {MAX_BYTES:,} bytes.")
        return value
    if (
        isinstance(value, np.ndarray)
        and value.dtype == np.uint8
        and value.ndim > 1
        and value.shape[2:] in ((), (3,), (4,))
    ):
        return PIL.Image.fromarray(value)
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"an image must be a PIL image, a path, a URL or a file's bytes, not {value!r:.60}.")
    text = os.fspath(value).strip()
    scheme = text[:8].partition(":")[0].lower() if ":" in text[:8] else ""
    if scheme == "data":
        return _decoded(text)
    if scheme in ("http", "https"):
        require(fetch, f"the image {text[:200]} is on the network. To download it, set `vision.fetch_urls`.")
        return _fetched(text)
    path = urllib.request.url2pathname(urlparse(text).path) if scheme == "file" else os.path.expanduser(text)
    return (folder / path).absolute()


def _decoded(url: str) -> bytes:
    header, _, data = url.partition(",")
    require(header.lower().endswith(";base64"), f"an image's data URL must be in base64; it starts {url[:40]!r}.")
    try:
        return base64.b64decode(data + "==")
    except (binascii.Error, ValueError) as error:
        raise UsageError(f"an image's data URL is damaged: {error}.") from None


def _fetched(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=_FETCH_SECONDS) as response:
            data = response.read(MAX_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise UsageError(f"the image {url[:200]} cannot be downloaded: {error}.") from None
    require(len(data) <= MAX_BYTES, f"the image {url[:200]} has over {MAX_BYTES:,} bytes.")
    return data
