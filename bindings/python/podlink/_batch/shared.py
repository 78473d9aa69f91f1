"""Arrays that feeds send without a copy."""

import ctypes
import functools
import weakref
from array import array as Words
from collections.abc import Iterable
from typing import Any

import numpy as np

from podlink._batch.decoding import ALIGNMENT, allocate, decode_tensors
from podlink._batch.encoding import CTensor, _address_of
from podlink._dlpack import NDArray
from podlink._dlpack.frameworks import is_masked
from podlink._ffi.native import HANDLE, function, invalid
from podlink.errors import Code, Error


class _Memory:
    """The base of shared arrays. It is no buffer, so NumPy lets nobody make them writable."""

    def __init__(self, buffer: NDArray, owner: int) -> None:
        self._buffer, self.owner = buffer, owner
        self.__array_interface__ = buffer.__array_interface__ | {"data": (buffer.ctypes.data, True)}


def share(array: Any) -> NDArray:
    """Returns a read-only copy of a NumPy array, in memory that readers on this host can map.

    A feed sends its contiguous slices without copying them, so use it for data that is served
    more than once. A reader on this host that is sent one slice can read them all.
    """
    if not isinstance(array, np.ndarray) or is_masked(array):
        raise invalid(f"only a plain NumPy array can be shared, not a {type(array).__qualname__}")
    if array.dtype.hasobject:
        raise invalid(f"an array of dtype {array.dtype} holds objects, which cannot be shared")
    try:
        buffer, memory = allocate(max(array.nbytes, 1), shared=True)
    except Error as error:
        if error.code != Code.UNAVAILABLE:
            raise
        # Feeds copy this one as any other, and the node's statistics count a share failure.
        copy = np.array(array, order="C")
        copy.flags.writeable = False
        return copy
    np.ndarray(array.shape, array.dtype, buffer)[...] = array
    return np.ndarray(array.shape, array.dtype, np.asarray(_Memory(buffer, memory.owner)))


_gather = function(
    "PodlinkServedDatasetGather",
    HANDLE,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_size_t,
    ctypes.POINTER(CTensor),
)
# The owners of what gather() has returned, by address: a framework's tensor hides its array.
_gathered: dict[int, tuple[int, object]] = {}


def gather(served: int, addresses: Iterable[int], nbytes: int) -> NDArray:
    """Joins the nbytes at each address, in memory that the served data set sends without a copy."""
    pieces, memory = Words("Q", addresses), CTensor()
    _gather(served, pieces.buffer_info()[0], len(pieces), nbytes, memory)
    buffer: NDArray = decode_tensors([memory], memory.owner)[0]
    watch = weakref.ref(buffer, functools.partial(_gathered.pop, memory.data))
    _gathered[memory.data] = memory.owner, watch
    return buffer


def owner_of(array: NDArray) -> int:
    """The handle of the shared memory that an array lies in, or 0 if it must be copied."""
    if _gathered and (found := _gathered.get(_address_of(array))):
        return found[0]
    base = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    # Frameworks count on the alignment that a copy has.
    return base.owner if isinstance(base, _Memory) and array.ctypes.data % ALIGNMENT == 0 else 0
