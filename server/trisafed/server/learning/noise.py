"""Gaussian noise that nobody can predict without its key."""

import hashlib

import numpy as np

from trisafed.common.layout import Array


def standard_normal(key: str, count: int) -> Array:
    """The same key gives the same noise, so that replaying a round releases nothing new.

    numpy's generators can be worked out from their output, so the bits come from SHAKE-256.
    """
    pairs = -(-count // 2)
    words = np.frombuffer(hashlib.shake_256(key.encode()).digest(16 * pairs), "<u8")
    lengths, turns = ((words >> np.uint64(11)) + 1).reshape(2, -1) / 2**53
    radii, angles = np.sqrt(-2 * np.log(lengths)), 2 * np.pi * turns  # Box and Muller's method
    return np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])[:count]
