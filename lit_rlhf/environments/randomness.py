"""For environments that draw from the global generators of Python, NumPy and torch."""

import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

_IN_USE = threading.RLock()


@contextmanager
def seeded_globals(seed: int) -> Iterator[Callable[[], bool]]:
    """Seeds them, and leaves them as they were. What it yields tells whether they have been used since."""
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed % 2**63)
    seeded = _states()
    try:
        yield lambda: _states() != seeded
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])


@contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """The same, for one thread at a time."""
    with _IN_USE, seeded_globals(seed):
        yield


def _states() -> tuple[object, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()
