"""Silences math-verify and SymPy while an answer is checked."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


def _is_not_reminder(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("Timeout is disabled")


@contextmanager
def silenced() -> Iterator[None]:
    """SymPy warns about a policy's odd expressions, and math-verify reminds us once that the timeout is our job."""
    for name in ("parser", "grader"):
        logging.getLogger(f"math_verify.{name}").addFilter(_is_not_reminder)
    with warnings.catch_warnings(action="ignore"):
        yield
