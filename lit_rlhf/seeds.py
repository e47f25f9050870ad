"""Random numbers that depend on what they are for, never on a global generator."""

import hashlib

import numpy as np


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that is a fixed function of `key`, such as (seed, "round", 3, slot)."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def permutation(size: int, *key: int | str) -> np.ndarray:
    return np.random.default_rng(derive_seed(*key)).permutation(size)
