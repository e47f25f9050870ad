"""The `lit-rlhf` command."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_rlhf.cli.command import CLI
from lit_rlhf.cli.mistakes import explain

__all__ = ["CLI", "main"]

# By logger: Lightning's advertisements, and what DeepSpeed says when transformers imports it to save a model.
_NOISE = {"lightning.pytorch.utilities.rank_zero": "Tip:", "DeepSpeed": "Setting accelerator to CPU"}


def main(args: list[str] | None = None) -> None:
    """Run the command. A user's mistake ends it with one message, and any other error with its traceback."""
    try:
        with _as_a_command():
            CLI(args)
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        sys.exit(f"lit-rlhf: error: {message}")


def _is_news(record: logging.LogRecord) -> bool:
    return not any(phrase in record.getMessage() for phrase in _NOISE.values())


@contextmanager
def _as_a_command() -> Iterator[None]:
    folder, format_warning = str(Path.cwd()), warnings.formatwarning
    for name in _NOISE:
        logging.getLogger(name).addFilter(_is_news)
    sys.path.append(folder)  # as under `python -m`, a config may name classes in the working folder
    warnings.formatwarning = lambda message, *where, **more: f"Warning: {message}\n"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`")  # between Lightning and torch
            yield
    finally:
        warnings.formatwarning = format_warning
        sys.path.remove(folder)
        for name in _NOISE:
            logging.getLogger(name).removeFilter(_is_news)
