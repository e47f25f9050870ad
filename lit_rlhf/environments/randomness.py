"""For environments that draw from Python's and NumPy's global generators."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_IN_USE = threading.RLock()


@contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """Seeds both for one thread at a time, and leaves them as they were."""
    with _IN_USE:
        before = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])
