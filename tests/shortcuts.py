"""Work that Lightning repeats with the same result in each of a thousand tiny runs: a tenth of their time."""

import functools

import torch
from lightning.fabric.utilities import registry
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric


def take():
    registry.entry_points = functools.cache(registry.entry_points)  # each Trainer reads every package's metadata
    if torch.accelerator.current_accelerator() is None:  # each `log` searches its metric for tensors to move
        _ResultMetric.to = lambda self, *args, **kwargs: self
