"""Silences math-verify and SymPy while an answer is checked."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_LOGGER_NAMES = ("math_verify.parser", "math_verify.grader")


@contextmanager
def silenced() -> Iterator[None]:
    """Hide SymPy's warnings about a policy's odd expressions, and math-verify's reminder to set a timeout."""

    # Each call has a filter of its own, so that one thread cannot remove another's.
    def is_not_reminder(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("Timeout is disabled")

    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        for name in _LOGGER_NAMES:
            logger = logging.getLogger(name)
            logger.addFilter(is_not_reminder)
            undo.callback(logger.removeFilter, is_not_reminder)
        yield
