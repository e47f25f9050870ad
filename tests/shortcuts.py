"""Skips work that has the same result in each of a thousand tiny runs. Tests in a new interpreter do all of it."""

import functools
import gc

import torch
from lightning.fabric.utilities import registry
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric


def take():
    gc.set_threshold(20_000)  # at 700 new objects, most collections find nothing
    registry.entry_points = functools.cache(registry.entry_points)  # each Trainer reads every package's metadata
    if torch.accelerator.current_accelerator() is None:  # each `log` searches its metric for tensors to move
        _ResultMetric.to = lambda self, *args, **kwargs: self
