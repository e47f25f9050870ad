"""Skips work that has the same result in each of a thousand tiny runs."""

import functools
import gc

from lightning.fabric.utilities import registry
from transformers.utils import chat_template_utils


def take():
    gc.set_threshold(20_000)  # at 700 new objects, most collections find nothing
    registry.entry_points = functools.cache(registry.entry_points)  # each Trainer reads every package's metadata
    # Tests go through more chat templates than transformers' cache holds, so each would be compiled every time.
    compile_template = chat_template_utils._compile_jinja_template.__wrapped__
    chat_template_utils._compile_jinja_template = functools.cache(compile_template)
