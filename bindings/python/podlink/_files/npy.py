"""The .npy format. NumPy's own reader maps the file, and loses the types of ml_dtypes."""

import ast
import dataclasses
import math
import os
import re
import weakref
from typing import IO, Any

import numpy as np

from podlink._dlpack import NDArray, dtypes
from podlink._ffi.native import invalid
from podlink.errors import Code, Error

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 2 << 20

# How NumPy writes those types of ml_dtypes that can be told apart. Its own raw bytes are "|V2".
_ML_DTYPES = {"<V2": "bfloat16", "<f1": "float8_e5m2", "<c4": "complex32"}
_CHUNK_BYTES = 1 << 20
_GAP_BYTES = 4096  # reading this much more costs less than another system call


@dataclasses.dataclass(frozen=True)
class Header:
    dtype: dtypes.DType
    shape: tuple[int, ...]
    fortran_order: bool
    lost_type: bool  # some items are raw bytes, since the file does not say what they were

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(stream: IO[bytes]) -> Header:
    """Reads what follows the magic string. Damage raises anything but an Error."""
    version, _ = _read(stream, 2)
    if version not in (1, 2, 3):
        raise invalid(f"it has version {version} of the .npy format, but podlink knows 1 to 3")
    size = int.from_bytes(_read(stream, 2 if version == 1 else 4), "little")
    if size > MAX_HEADER_BYTES:
        raise invalid(
            f"its header has {size} bytes, but the limit is {MAX_HEADER_BYTES}; save so many fields"
            " as one more axis"
        )
    text = _read(stream, size).decode("utf-8" if version == 3 else "latin-1")
    try:
        fields = ast.literal_eval(text)
    except SyntaxError:
        fields = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text))  # from Python 2
    match fields:
        case {"descr": descr, "shape": tuple(shape), "fortran_order": bool(fortran_order)} if all(
            type(size) is int and size >= 0 for size in shape
        ):
            lost: list[str] = []
            dtype = np.lib.format.descr_to_dtype(_with_ml_dtypes(descr, lost))
            return Header(dtype, shape, fortran_order, bool(lost))
    raise ValueError(f"its header is {text.strip()!r:.80}")


def _with_ml_dtypes(descr: Any, lost: list[str]) -> Any:
    if isinstance(descr, list):
        return [
            (name, _with_ml_dtypes(field, lost) if name else field, *shape)  # padding has no name
            for name, field, *shape in descr
        ]
    if descr in _ML_DTYPES and dtypes.ml_dtype(_ML_DTYPES[descr]) is not None:
        return _ML_DTYPES[descr]
    if descr in _ML_DTYPES or descr[:2] in ("<V", ">V"):
        lost.append(descr)
        return f"|V{descr[2:]}"
    return descr


def _read(stream: IO[bytes], size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise EOFError(f"{size - len(data)} bytes are missing")
    return data


def read_array(stream: IO[bytes], header: Header) -> NDArray:
    """Reads what follows the header."""
    data = np.empty(header.nbytes, np.uint8)
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        chunk[:] = np.frombuffer(_read(stream, len(chunk)), np.uint8)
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
    """The array of a .npy file, whose rows are read when they are asked for.

    A mapping would crash the process once the file was saved again, or show the new contents.
    """

    def __init__(self, file: WatchedFile, header: Header) -> None:
        self._file, self._header, self._start = file, header, file.stream.tell()
        self.shape, self.ndim = header.shape, len(header.shape)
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
