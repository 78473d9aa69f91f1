"""An array's bytes in a file, whatever the format around them."""

import dataclasses
import math
import os
import weakref
from typing import IO

import numpy as np

from podlink._dlpack import NDArray, dtypes
from podlink.errors import Code, Error

_CHUNK_BYTES = 1 << 20
_GAP_BYTES = 4096  # reading this much more costs less than another system call


@dataclasses.dataclass(frozen=True)
class Header:
    dtype: dtypes.DType
    shape: tuple[int, ...]
    fortran_order: bool = False
    lost_type: bool = False  # some items are raw bytes, since the file does not say what they were
    bits_of: int = 0  # the true type's code, if ml_dtypes is missing and `dtype` has only its bits
    obstacle: str = ""  # why the array cannot be read, as in "holds Python objects"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_exactly(stream: IO[bytes], size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise EOFError(f"{size - len(data)} bytes are missing")
    return data


def read_array(stream: IO[bytes], header: Header) -> NDArray:
    """Reads what follows the header."""
    data = np.empty(header.nbytes, np.uint8)
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        chunk[:] = np.frombuffer(read_exactly(stream, len(chunk)), np.uint8)
    return _as_array(data, header, header.shape)


def _as_array(data: NDArray, header: Header, shape: tuple[int, ...]) -> NDArray:
    array = np.ndarray(shape, header.dtype, data, order="F" if header.fortran_order else "C")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class WatchedFile:
    """An open file that knows if it has been written to. A new file of its name is no change."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.stream = open(os.path.expanduser(name), "rb")  # noqa: SIM115
        weakref.finalize(self, self.stream.close).atexit = False  # a feed may still be reading
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        """Raises if the file changed. A write sets the time first, so earlier reads were safe."""
        if self._current_stamp() != self._stamp:
            raise Error(
                Code.FAILED_PRECONDITION,
                f"{self.name!r} was changed while it was being read; save under another name, and"
                " rename that over it",
            )


class StoredArray:
    """An array in a file, whose rows are read when they are asked for.

    A mapping would crash the process once the file was saved again, or show the new contents.
    """

    def __init__(self, file: WatchedFile, header: Header, start: int) -> None:
        self._file, self._header, self._start = file, header, start
        self.shape, self.ndim = header.shape, len(header.shape)
        self.dtype = header.dtype if header.dtype.isnative else header.dtype.newbyteorder("=")
        # In Fortran order, each item of a row lies in another plane of the file.
        self._planes = math.prod(self.shape[1:]) if header.fortran_order else 1
        self._row_bytes = header.nbytes // self._planes // len(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, picked: slice | NDArray) -> NDArray:
        rows = range(len(self))[picked] if isinstance(picked, slice) else picked.tolist()
        size = len(rows) * self._row_bytes
        data = np.empty(self._planes * size, np.uint8)
        try:
            for plane in range(self._planes):
                start = self._start + plane * len(self) * self._row_bytes
                self._gather(start, rows, data.data[plane * size : (plane + 1) * size])
        except (OSError, EOFError) as error:
            raise Error(Code.DATA_LOSS, f"read {self._file.name!r}: {error}") from None
        finally:
            self._file.check_unchanged()
        return _as_array(data, self._header, (len(rows), *self.shape[1:]))

    def _gather(self, start: int, rows: range | list[int], buffer: memoryview) -> None:
        size = self._row_bytes
        if isinstance(rows, range) and rows.step == 1:
            self._read_at(start + rows.start * size, buffer)
        elif (span := max(rows) + 1 - (first := min(rows))) * size <= len(rows) * _GAP_BYTES:
            between = np.empty((span, size), np.uint8)
            self._read_at(start + first * size, between.data.cast("B"))
            buffer[:] = between[np.subtract(rows, first)].data.cast("B")
        else:
            for at, row in enumerate(rows):
                self._read_at(start + row * size, buffer[at * size : (at + 1) * size])

    def _read_at(self, offset: int, buffer: memoryview) -> None:
        while (count := os.preadv(self._file.stream.fileno(), [buffer], offset)) < len(buffer):
            if not count:
                raise EOFError(f"it ends at byte {offset}")
            offset, buffer = offset + count, buffer[count:]
