"""Random numbers that depend on what they are for, never on a global generator."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that is a fixed function of `key`, such as (seed, "round", 3, slot)."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def permutation(size: int, *key: int | str) -> np.ndarray:
    return np.random.default_rng(derive_seed(*key)).permutation(size)


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """For code that can only draw from torch's global CPU generator, which is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(*key))
        yield
