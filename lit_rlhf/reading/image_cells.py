"""Reads one image from any of the forms in which files, data sets and message parts give it."""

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

IMAGE_PARTS = ("image", "image_url", "input_image", "image_pil")  # These types of message parts are images.
# A dict holds its image under one of these keys, which are in order of preference.
_BASE64_KEYS = ("base64", "data")
_IMAGE_KEYS = ("bytes", "image", "image_url", "image_pil", "url", "path", "source", "value")
_DESCRIPTIVE_KEYS = ("type", "index", "detail", "media_type", "mime_type", "cache_control", "id")
_FETCH_SECONDS = 30


def image_source(value: object, folder: Path, *, fetch: bool) -> ImageSource:
    """Return the PIL image, bytes or absolute path that a cell or a message part gives.

    A relative path starts from `folder`. An http(s) URL is downloaded if `fetch` is set, and refused otherwise.
    """
    if isinstance(value, Mapping):
        image = image_in(value)
        if image is not None:
            return image_source(image, folder, fetch=fetch)
    if isinstance(value, PIL.Image.Image):
        return value
    if isinstance(value, bytes):
        require(len(value) <= MAX_BYTES, f"an image has over {MAX_BYTES:,} bytes.")
        return value
    if isinstance(value, np.ndarray) and _is_pixel_array(value):
        return PIL.Image.fromarray(value)
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"an image must be a PIL image, a path, a URL or a file's bytes, not {value!r:.60}.")
    return _source_at(os.fspath(value).strip(), folder, fetch=fetch)


def image_in(value: Mapping) -> object:
    """Return the image inside a message part, or inside a cell such as Hugging Face's.

    The result is None if the dict only stands for an image that is given elsewhere.
    """
    encoded = next((value[key] for key in _BASE64_KEYS if value.get(key)), None)
    if isinstance(encoded, str):
        if encoded.startswith("data:"):
            return encoded
        return f"data:;base64,{encoded}"
    return next((value[key] for key in _IMAGE_KEYS if value.get(key) is not None), None)


def require_no_settings(value: object, ignore: Collection[str]) -> None:
    """Refuse an image that has settings of its own, such as `max_pixels`, because they would not be applied."""
    if not isinstance(value, Mapping) or image_in(value) is None:
        return
    known = (*_IMAGE_KEYS, *_BASE64_KEYS, *_DESCRIPTIVE_KEYS, *ignore)
    settings = [key for key, item in value.items() if item is not None and key not in known]
    require(
        not settings,
        f"an image has {listing(settings)}, which is not applied to single images. Set it for all of them in "
        "`vision.processor_kwargs`, and add its name to `ignore`.",
    )
    require_no_settings(image_in(value), ignore)


def holds_pixels(value: object) -> bool:
    """Return whether the value contains an image itself, as opposed to naming a file or a URL."""
    if isinstance(value, Mapping):
        return holds_pixels(image_in(value))
    return isinstance(value, bytes | PIL.Image.Image | np.ndarray) or str(value).startswith("data:")


def _is_pixel_array(array: np.ndarray) -> bool:
    """Return whether the array is a grey, RGB or RGBA image with one byte for each channel."""
    return array.dtype == np.uint8 and array.ndim > 1 and array.shape[2:] in ((), (3,), (4,))


def _source_at(address: str, folder: Path, *, fetch: bool) -> ImageSource:
    """Return the bytes of a data URL or an http(s) URL, or the absolute path of a file."""
    scheme = ""
    if ":" in address[:8]:
        scheme = address[:8].partition(":")[0].lower()
    if scheme == "data":
        return _decode_data_url(address)
    if scheme in ("http", "https"):
        require(fetch, f"the image {address[:200]} is on the network. To download it, set `vision.fetch_urls`.")
        return _download(address)
    if scheme == "file":
        return (folder / urllib.request.url2pathname(urlparse(address).path)).absolute()
    return (folder / os.path.expanduser(address)).absolute()


def _decode_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    require(header.lower().endswith(";base64"), f"an image's data URL must be in base64; it starts {url[:40]!r}.")
    try:
        return base64.b64decode(data + "==")
    except (binascii.Error, ValueError) as error:
        raise UsageError(f"an image's data URL is damaged: {error}.") from None


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=_FETCH_SECONDS) as response:
            data = response.read(MAX_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise UsageError(f"the image {url[:200]} cannot be downloaded: {error}.") from None
    require(len(data) <= MAX_BYTES, f"the image {url[:200]} has over {MAX_BYTES:,} bytes.")
    return data
