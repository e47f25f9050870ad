"""Random numbers that are derived from what they are for, and never come from a global generator."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*key: int | str) -> int:
    """Return a 63-bit seed that is a fixed function of `key`, such as (seed, "round", 3, slot)."""
    text = "/".join(map(str, key))
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def permutation(size: int, *key: int | str) -> np.ndarray:
    """Return `range(size)` in a random order that is a fixed function of `key`."""
    return np.random.default_rng(derive_seed(*key)).permutation(size)


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """Seed torch's global CPU generator for code that can use no other, and restore the generator afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(*key))
        yield
