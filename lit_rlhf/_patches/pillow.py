"""Pillow's copy-on-write images, which it makes for its own use only."""

import PIL.Image


def copy_on_write(image: PIL.Image.Image) -> PIL.Image.Image:
    """Return an image that shares its pixels with this one until something draws on it."""
    shared = image._new(image.im)
    shared.readonly = 1
    return shared
