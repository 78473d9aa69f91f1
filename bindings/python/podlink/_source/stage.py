"""A staging buffer, which is the fast path for a stream of small arrays of one type and shape."""

import ctypes
from typing import Any

import numpy as np

from podlink._batch.decoding import ALIGNMENT, allocate
from podlink._batch.encoding import CBatch, CBatchList, CTensor, encode
from podlink._dlpack import NDArray

_MAX_ARRAY_BYTES = 32 << 10


def kind_of(value: object) -> tuple[Any, ...] | None:
    """The type and shape that values must share to use one stage, or None if this one cannot."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        fits = 0 < value.nbytes <= _MAX_ARRAY_BYTES and value.ndim < 32  # the rows add an axis
        return (value.dtype, value.shape) if fits else None
    return None


def _repeat(struct: ctypes.Structure, count: int) -> NDArray:
    """Copies of a struct, as rows of 64-bit words."""
    return np.tile(np.frombuffer(bytes(struct), np.uintp), (count, 1))


class Stage:
    """Rows in the library's own memory, whose descriptions are made in advance.

    One thread writes `rows[filled]` and then raises `filled`, with no lock. Another may call
    unsent() meanwhile. Without `lend` the library copies each row, so that one which a consumer in
    this process keeps does not keep the rest.
    """

    def __init__(self, example: NDArray, most_rows: int, most_bytes: int, *, lend: bool) -> None:
        self._lend = lend
        self._dtype, self._shape = example.dtype, example.shape
        step = -(-example.nbytes // ALIGNMENT) * ALIGNMENT
        self.capacity = count = max(1, min(most_rows, most_bytes // step))
        self._strides = (step, *np.empty_like(example, order="C").strides)
        self._offsets = np.arange(0, count * step, step, dtype=np.uintp)

        self._example = encode(example)  # the descriptions point into it
        self._tensors = _repeat(CTensor.from_address(self._example.tensors), count)
        self._batches = _repeat(self._example, count)
        described = range(0, self._tensors.nbytes, ctypes.sizeof(CTensor))
        self._batches[:, CBatch.tensors.offset // 8] = np.add(described, self._tensors.ctypes.data)
        self._first_batch = self._batches.ctypes.data
        self.renew()

    def renew(self) -> None:
        """Starts on new memory. The old lives on in the batches that were sent from it."""
        buffer, memory = allocate(self.capacity * self._strides[0])
        self.rows = np.ndarray((self.capacity, *self._shape), self._dtype, buffer, 0, self._strides)
        self._tensors[:, CTensor.data.offset // 8] = self._offsets + memory.data
        self._tensors[:, CTensor.owner.offset // 8] = memory.owner if self._lend else 0
        self.filled = self._sent = 0

    def unsent(self) -> CBatchList:
        """Describes the rows filled since the last call, until the stage is renewed."""
        start, self._sent = self._sent, self.filled
        return CBatchList(self._first_batch + start * ctypes.sizeof(CBatch), self._sent - start)
