"""Copies received batches to a device, into memory that a framework allocates."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, Protocol

from podlink._batch.arrays import map_arrays
from podlink._batch.decoding import decode
from podlink._batch.encoding import CBatch, CTensor
from podlink._batch.structure import Spec
from podlink._dlpack import NDArray, dtypes, view
from podlink._dlpack.cuda import CUDA
from podlink._ffi.handle import releasing
from podlink._ffi.native import HANDLE, function

_BYTE = dtypes.parse("uint8")

_start = function(
    "PodlinkUploadStart", POINTER(CBatch), c_int32, POINTER(c_void_p), c_size_t, POINTER(HANDLE)
)
_wait = function("PodlinkUploadWait", HANDLE, c_int64, HANDLE)


class Allocator(Protocol):
    """A framework's memory on one GPU."""

    # New memory may be written to once the work that is on this stream has finished.
    stream: int

    def allocate(self, specs: list[Spec]) -> list[tuple[Any, int] | None]:
        """For each, a dense tensor and its address, or None if the framework has no such type."""

    def deliver(self, tensors: list[Any]) -> None:
        """Notes that the calling thread is about to use these."""


class _UploadHandle(HANDLE):
    """It keeps the destinations, so that they are freed only after its release has fenced them."""

    tensors: list[Any]


class Upload:
    """A batch on its way to a device. Dropping it ends the copy."""

    def __init__(self, described: CBatch, finalizer: object, allocator: Allocator) -> None:
        """`finalizer` releases the batch's owner."""
        on_host = decode(described, finalizer)
        arrays: list[tuple[int, NDArray]] = []
        map_arrays(on_host, lambda array: arrays.append(view(array)))
        places = allocator.allocate([(code, array.shape) for code, array in arrays])
        in_order = iter(places)
        self.batch = map_arrays(
            on_host, lambda array: place[0] if (place := next(in_order)) else array
        )
        self.tensors = [place[0] for place in places if place]
        self._handle = _UploadHandle()
        self._handle.tensors = self.tensors
        self._finalizer = releasing(self._handle)
        pairs = zip(arrays, places, strict=True)
        copies = [(array, place[1]) for (_, array), place in pairs if place and array.size]
        _start_copies(copies, described.owner, allocator.stream, self._handle)

    def wait(self, timeout_us: int, cancellation: int) -> None:
        _wait(self._handle, timeout_us, cancellation)


def _start_copies(copies: list[tuple[NDArray, int]], owner: int, stream: int, out: HANDLE) -> None:
    sources = (CTensor * len(copies))()
    for source, (array, _) in zip(sources, copies, strict=True):
        source.data, source.data_bytes, source.owner = array.ctypes.data, array.nbytes, owner
        source.dtype, source.rank, source.shape = _BYTE, 1, ctypes.pointer(c_int64(array.nbytes))
    destinations = (c_void_p * len(copies))(*[address for _, address in copies])
    _start(CBatch(ctypes.addressof(sources), len(copies)), CUDA, destinations, stream, out)
