"""For environments that draw from the global random generators of Python, NumPy and torch."""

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
    """Seed the generators, and put them back afterwards. The function that it gives says whether they were used."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed % 2**63)
    seeded = _states()
    try:
        yield lambda: _states() != seeded
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


@contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """Seed the generators as `seeded_globals` does, for one thread at a time."""
    with _IN_USE, seeded_globals(seed):
        yield


def _states() -> tuple[object, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()
