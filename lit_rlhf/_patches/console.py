"""The log filters and warning filters that keep the command's output to what its user can act on."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

_RANK_ZERO_LOGGER = "lightning.pytorch.utilities.rank_zero"

# The phrases to drop, by logger: Lightning's advertisements, and what DeepSpeed says when transformers imports it to
# save a model.
NOISE = {_RANK_ZERO_LOGGER: "Tip:", "DeepSpeed": "Setting accelerator to CPU"}


@contextmanager
def quiet_console() -> Iterator[None]:
    """Drop the log lines in `NOISE`, and print each warning as one line. Warning filters set inside end with it."""
    with ExitStack() as undo:
        for name in NOISE:
            logger = logging.getLogger(name)
            logger.addFilter(_is_not_noise)
            undo.callback(logger.removeFilter, _is_not_noise)
        undo.enter_context(patch.object(warnings, "formatwarning", _one_line_warning))
        undo.enter_context(warnings.catch_warnings())
        # Lightning's data loaders cause this deprecation warning in torch.
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`")
        # ZeRO-3 calls two collectives by their old names, which would print several lines in every step.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor` is deprec")
        yield


def _is_not_noise(record: logging.LogRecord) -> bool:
    return not any(phrase in record.getMessage() for phrase in NOISE.values())


def _one_line_warning(message: Warning | str, *args: object, **kwargs: object) -> str:
    return f"Warning: {message}\n"


def ignore_resume_warnings() -> None:
    """Hide two warnings that `ModelCheckpoint` gives on every resume. Call it inside `quiet_console`, which undoes it.

    Neither applies here, because the folder has overwrite protection and the ranking of checkpoints is restored.
    """
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
    warnings.filterwarnings("ignore", "The dirpath has changed")


@contextmanager
def info_on_stdout() -> Iterator[None]:
    """Print the messages of `rank_zero_info` to the standard output, as the command's own output."""
    logger = logging.getLogger(_RANK_ZERO_LOGGER)
    handler = logging.StreamHandler(sys.stdout)
    logger.addHandler(handler)
    try:
        with patch.object(logger, "propagate", False):
            yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def without_trainer_messages() -> Iterator[None]:
    """Silence a Trainer that will never run, whose lines about devices would mislead."""
    logger = logging.getLogger(_RANK_ZERO_LOGGER)
    with patch.object(logger, "disabled", True), warnings.catch_warnings(action="ignore"):
        yield
