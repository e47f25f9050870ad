"""What users write their programs and configs against. After adding to it, run `python -m tests.test_surface`."""

import re
from pathlib import Path

from tests.surface import metric_names, surface

PINNED = Path(__file__).with_name("surface.txt")


def test_the_public_surface_is_as_pinned():
    pinned = set(PINNED.read_text().splitlines())
    current = set(surface())
    assert sorted(pinned - current) == [], "gone or changed, which breaks users' programs"
    assert sorted(current - pinned) == [], "new: if it is meant to stay for good, run `python -m tests.test_surface`"


def test_the_manual_explains_every_metric():
    explained = set(re.findall(r"`(.+?)`", (PINNED.parents[1] / "docs" / "metrics.md").read_text("utf-8")))
    names = {re.sub(r"@\d+", "@k", name) for names in metric_names().values() for name in names}
    assert {name for name in names if not {name, name.removeprefix("val/")} & explained} == set()


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
