"""Skips work that has the same result in each of a thousand tiny runs."""

import functools
import gc

from lightning.fabric.utilities import registry


def take():
    gc.set_threshold(20_000)  # at 700 new objects, most collections find nothing
    registry.entry_points = functools.cache(registry.entry_points)  # each Trainer reads every package's metadata
