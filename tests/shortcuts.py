"""Work that Lightning repeats with the same result in each of a thousand tiny runs."""

import functools

from lightning.fabric.utilities import registry


def take():
    registry.entry_points = functools.cache(registry.entry_points)  # each Trainer reads every package's metadata
