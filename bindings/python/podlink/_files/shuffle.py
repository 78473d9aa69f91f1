"""A shuffled order, any part of which can be worked out without the rest."""

import functools
import hashlib
import math

import numpy as np

from podlink._dlpack import NDArray

_ROUNDS = 12
_LEAST_SIDE = 8  # a smaller square mixes poorly
_BLOCK_SAMPLES = 2048  # NumPy takes hardly longer for so many than for one


class Shuffle:
    """The rows of each batch, which depend only on the length, the seed and the epoch.

    The order is a Feistel network on a square that holds every row. It takes no memory, and unlike
    NumPy's generators it is the same in every release. Checkpoints rely on that: do not change it.
    """

    def __init__(self, length: int, batch_size: int, seed: int) -> None:
        self._length, self._batch_size, self._seed = length, batch_size, seed
        self._side = np.uint64(max(_LEAST_SIDE, math.isqrt(length - 1) + 1))
        self._block_size = max(1, _BLOCK_SAMPLES // batch_size) * batch_size
        self._block = functools.lru_cache(maxsize=16)(self._make_block)

    def rows(self, epoch: int, index: int) -> NDArray:
        block, start = divmod(index * self._batch_size, self._block_size)
        return self._block(epoch, block)[start : start + self._batch_size]

    def _make_block(self, epoch: int, block: int) -> NDArray:
        secret = hashlib.shake_128(f"{self._seed} {epoch}".encode()).digest(8 * _ROUNDS)
        keys = np.frombuffer(secret, "<u8")
        start = block * self._block_size
        rows = np.arange(start, min(start + self._block_size, self._length), dtype=np.uint64)
        places = np.arange(len(rows))
        while len(places):  # one that lands beyond the rows goes round again
            rows[places] = self._permute(rows[places], keys)
            places = places[rows[places] >= self._length]
        return rows.astype(np.int64)

    def _permute(self, cells: NDArray, keys: NDArray) -> NDArray:
        left, right = np.divmod(cells, self._side)
        for key in keys:
            left, right = right, (left + (_mix(right + key) >> 1)) % self._side
        permuted: NDArray = left * self._side + right
        return permuted


def _mix(words: NDArray) -> NDArray:
    """The last step of SplitMix64."""
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    mixed: NDArray = words ^ words >> 31
    return mixed
