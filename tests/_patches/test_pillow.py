import PIL.Image
import PIL.ImageDraw
import pytest

from lit_rlhf._patches.pillow import copy_on_write

CHANGES = {
    "draw": lambda image: PIL.ImageDraw.Draw(image).rectangle([0, 0, 3, 3], fill="red"),
    "paste": lambda image: image.paste("red", (0, 0, 2, 2)),
    "putpixel": lambda image: image.putpixel((0, 0), (255, 0, 0)),
    "putalpha": lambda image: image.putalpha(7),
    "thumbnail": lambda image: image.thumbnail((2, 2)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_copy_shares_its_pixels_until_it_is_changed(change):
    original = PIL.Image.new("RGB", (4, 4), "blue")
    copy = copy_on_write(original)
    assert copy.im is original.im
    change(copy)
    assert copy != original and original == PIL.Image.new("RGB", (4, 4), "blue")
