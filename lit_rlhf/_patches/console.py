"""The log filters and warning filters that keep the command's output to what its user can act on."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# By logger: Lightning's advertisements, and what DeepSpeed says when transformers imports it to save a model.
NOISE = {"lightning.pytorch.utilities.rank_zero": "Tip:", "DeepSpeed": "Setting accelerator to CPU"}


def _is_not_noise(record: logging.LogRecord) -> bool:
    return not any(phrase in record.getMessage() for phrase in NOISE.values())


@contextmanager
def quiet_console() -> Iterator[None]:
    """Drops the noise and prints each warning as one line. Warning filters that are set inside end with it."""
    format_warning = warnings.formatwarning
    for name in NOISE:
        logging.getLogger(name).addFilter(_is_not_noise)
    warnings.formatwarning = lambda message, *where, **more: f"Warning: {message}\n"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`")  # between Lightning and torch
            yield
    finally:
        warnings.formatwarning = format_warning
        for name in NOISE:
            logging.getLogger(name).removeFilter(_is_not_noise)


@contextmanager
def info_on_stdout() -> Iterator[None]:
    """What `rank_zero_info` is given becomes the command's own output."""
    logger, handler = logging.getLogger("lightning.pytorch.utilities.rank_zero"), logging.StreamHandler(sys.stdout)
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagated


@contextmanager
def without_trainer_messages() -> Iterator[None]:
    """For a Trainer that never runs, whose lines about devices would mislead."""
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = was_disabled


def ignore_resume_warnings() -> None:
    """ModelCheckpoint gives both on every resume. Neither holds here: its folder is guarded, and its ranking kept."""
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
    warnings.filterwarnings("ignore", "The dirpath has changed")
