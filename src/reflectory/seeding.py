"""Random streams named by what they are for, so that there is no generator state to save."""

import hashlib

import numpy as np


def derive_seed(*labels: int | str) -> int:
    digest = hashlib.sha256(repr(labels).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def random_stream(*labels: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*labels))
