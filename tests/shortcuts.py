"""Skips work of other libraries that has the same result in each of a thousand tiny runs."""

import functools
import gc

import torch
from lightning.fabric.utilities import registry
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from transformers.utils import chat_template_utils

_move_logged_metric = _ResultMetric.to


def take():
    gc.set_threshold(20_000)  # At the default of 700 new objects, most collections find nothing.
    registry.entry_points = functools.cache(registry.entry_points)  # Each Trainer reads every package's metadata.

    # Tests go through more chat templates than transformers' cache holds, so each would be compiled every time.
    compile_template = chat_template_utils._compile_jinja_template.__wrapped__
    chat_template_utils._compile_jinja_template = functools.cache(compile_template)

    _ResultMetric.to = move_logged_metric_if_there_is_a_gpu


def move_logged_metric_if_there_is_a_gpu(metric, *arguments, **options):
    """Lightning searches every logged metric for tensors at each step, to move them from the CPU to the CPU."""
    if torch.cuda.is_available():
        return _move_logged_metric(metric, *arguments, **options)
    return metric
