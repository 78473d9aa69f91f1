"""The inputs and outputs of steps and functions: lent within a process, and copied for a peer."""

import collections
import ctypes
from array import array as Words
from collections.abc import Iterable
from typing import Any

import numpy as np

from podlink._batch.decoding import decode_list
from podlink._batch.encoding import TENSOR_WORDS, CBatch, CBatchList, CTensor, Packer
from podlink._dlpack import NDArray
from podlink._ffi.native import function, library, per_library

_retain = function("PodlinkBatchListHold", ctypes.POINTER(CBatchList), ctypes.POINTER(CBatchList))


@per_library
def _count_release() -> int:
    return ctypes.cast(library().PodlinkCountRelease, ctypes.c_void_p).value or 0


class Copy(Packer):
    """Values for a peer, which the library copies, since they may have to be sent again.

    Enter it around the one call that takes the list.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        super().__init__()
        for value in values:
            self.add(value)

    def __enter__(self) -> CBatchList:
        self._packed = self.pack()  # a struct that it is copied into would not keep its parts
        return self._packed

    def __exit__(self, *exception: object) -> None:
        del self._packed


class Loan(Copy):
    """Values that the library borrows. It returns each by adding to a counter, not via Python."""

    def add(self, value: Any) -> None:
        self._dtype = None  # not even a small array is copied
        super().add(value)

    def _keep(self, array: NDArray) -> int:
        if not (array.flags.c_contiguous and array.flags.writeable):
            array = np.array(array, order="C")  # the borrower could write to it
        self._kept.append(array)
        return array.ctypes.data

    def __enter__(self) -> CBatchList:
        self._returned = ctypes.c_uint64()
        packed = super().__enter__()
        if count := len(self._kept):
            _, tensors, _ = packed.kept
            release = _count_release(), ctypes.addressof(self._returned)
            for at, word in enumerate(release, CTensor.release.offset // 8):
                tensors[at::TENSOR_WORDS] = Words("Q", (word,)) * count
            _loans.append(self)
        return packed

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        if not self._is_out():
            self._kept.clear()
        _forget_returned_loans()

    def _is_out(self) -> bool:
        return self._returned.value < len(self._kept)


# A loan may outlast its call, because a result or a partial run holds the memory.
_loans: collections.deque[Loan] = collections.deque()
# Never freed, since the library may count into them while the interpreter shuts down.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_loans))


def _forget_returned_loans() -> None:
    """Checks a few of the oldest. A call adds only one, so the queue shrinks at a fixed cost."""
    for _ in range(min(len(_loans), 8)):
        try:
            loan = _loans.popleft()
        except IndexError:
            return  # another thread was quicker
        if loan._is_out():
            _loans.append(loan)


def take(batches: CBatchList) -> list[Any]:
    """Takes over a list from the library. One bare tensor, as C gives, becomes an array."""
    if not batches.count:
        return []
    described = (CBatch * batches.count).from_address(batches.batches)
    bare = [batch.count == 1 and not batch.structure_bytes for batch in described]
    values = decode_list(batches)
    return [value[0] if is_bare else value for value, is_bare in zip(values, bare, strict=True)]


def retain(borrowed: CBatchList) -> list[Any]:
    """Like take, for a list that a callback only borrows."""
    retained = CBatchList()
    if borrowed.count:
        _retain(borrowed, retained)
    return take(retained)
