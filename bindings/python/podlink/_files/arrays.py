"""Reads .npy and .npz files, however NumPy saved them, without unpickling anything."""

import contextlib
import dataclasses
import os
import sys
import zipfile
from collections.abc import Iterator
from typing import IO

from podlink._dlpack import NDArray
from podlink._ffi.native import invalid
from podlink._files import npy
from podlink.errors import Code, Error

_ZIP_MAGIC = b"PK"
_LOADED_BYTES = 128 << 20  # a .npy file up to this size is served from memory


@dataclasses.dataclass
class _Entry:
    header: npy.Header
    stream: IO[bytes]
    size: int  # of the stream


class ArrayFile:
    """A file's arrays by name, in this machine's byte order. That of a .npy file is "data"."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name = os.fspath(path)
        self._entries: dict[str, _Entry] = {}
        try:
            self._file = file = npy.WatchedFile(self._name)
        except OSError as error:
            raise self._failure(error) from None
        with self._explaining():
            start = file.stream.read(len(npy.MAGIC))
            self.is_npy = start == npy.MAGIC
            if self.is_npy:
                self._add("data", file.stream, file.size)
            elif start.startswith(_ZIP_MAGIC):
                self._add_members(zipfile.ZipFile(file.stream))
            elif start:
                raise invalid(
                    "it is not a .npy or .npz file; write one with numpy.save or numpy.savez"
                )
            else:
                raise invalid("the file is empty")
            if not self._entries:
                raise invalid("it holds no NumPy arrays")

    def _add(self, key: str, stream: IO[bytes], size: int) -> None:
        self._entries[key] = _Entry(npy.read_header(stream), stream, size)

    def _add_members(self, archive: zipfile.ZipFile) -> None:
        for member in archive.infolist():
            if member.flag_bits & 1:
                raise invalid(f"its member {member.filename!r} is encrypted")
            stream = archive.open(member)
            if stream.read(len(npy.MAGIC)) == npy.MAGIC:
                self._add(member.filename.removesuffix(".npy"), stream, member.file_size)

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    @property
    def pickled(self) -> list[str]:
        """The arrays of Python objects, which cannot be read."""
        return [key for key, entry in self._entries.items() if entry.header.dtype.hasobject]

    def load(self, names: list[str]) -> dict[str, NDArray]:
        """Reads these arrays whole, once. At least one has samples along its first axis."""
        with self._explaining():
            self._check(names)
            arrays = {
                key: npy.read_array(self._entries[key].stream, self._entries[key].header)
                for key in names
            }
            for key in names:
                self._check_rest(key)
        return arrays

    def open(self, names: list[str]) -> dict[str, NDArray] | dict[str, npy.StoredArray]:
        """Like load, except that a large .npy file stays on its disk."""
        entry = self._entries[names[0]]
        if not self.is_npy or entry.header.nbytes <= _LOADED_BYTES:
            return self.load(names)
        with self._explaining():
            self._check(names)
            array = npy.StoredArray(self._file, entry.header)
            entry.stream.seek(entry.header.nbytes, os.SEEK_CUR)
            self._check_rest("data")
        return {"data": array}

    def _subject(self, key: str) -> str:
        return "it" if self.is_npy else f"its array {key!r}"

    def _check(self, names: list[str]) -> None:
        for key in names:
            entry = self._entries[key]
            if entry.header.dtype.hasobject:
                raise invalid(
                    f"{self._subject(key)} holds Python objects, and podlink unpickles nothing;"
                    " save arrays of numbers"
                )
            if (missing := entry.stream.tell() + entry.header.nbytes - entry.size) > 0:
                raise EOFError(f"{self._subject(key)} lacks {missing} bytes")
            if entry.header.lost_type:
                self.warn(
                    f"{self._subject(key)} has a type of ml_dtypes that NumPy did not record, or"
                    " ml_dtypes is not installed, so its dtype is raw bytes; view those as the type"
                )
        shapes = {key: self._entries[key].header.shape for key in names}
        if not any(shape and all(shape) for shape in shapes.values()):
            raise invalid(f"it holds no samples: the shapes of its arrays are {shapes}")

    def _check_rest(self, key: str) -> None:
        entry = self._entries[key]
        rest = entry.size - entry.stream.tell()
        if entry.stream.read(len(npy.MAGIC)) == npy.MAGIC:
            # Nothing says whether they are parts of one, or, say, samples and labels.
            raise invalid(
                f"{self._subject(key)} holds several arrays, saved one after another, of shapes"
                f" {entry.header.shape} and {npy.read_header(entry.stream).shape} at least; join"
                " them with numpy.concatenate, or name them with numpy.savez"
            )
        if rest:
            self.warn(f"{self._subject(key)} ends with {rest} bytes that belong to no array")

    def warn(self, problem: str) -> None:
        print(f"podlink: warning: {self._name!r}: {problem}", file=sys.stderr)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a damaged file can make zipfile, zlib and NumPy raise anything
            raise self._failure(error) from None
        finally:
            self._file.check_unchanged()  # a change would be the true cause of any failure

    def _failure(self, error: Exception) -> Error:
        code, reason = _cause(error)
        return Error(code, f"load {self._name!r}: {reason}")


def _cause(error: Exception) -> tuple[Code, str]:
    if isinstance(error, Error):
        return error.code, error.message
    if isinstance(error, MemoryError):
        return Code.RESOURCE_EXHAUSTED, f"it does not fit in memory: {error}"
    if isinstance(error, FileNotFoundError):
        return Code.NOT_FOUND, str(error.strerror)
    if isinstance(error, (OSError, NotImplementedError)):
        return Code.INVALID_ARGUMENT, str(getattr(error, "strerror", None) or error)
    return Code.INVALID_ARGUMENT, f"the file is damaged or cut short: {error}"


def load_arrays(path: str | os.PathLike[str]) -> dict[str, NDArray]:
    """All of a file's arrays that can be read. One of Python objects is left out, if others can."""
    file = ArrayFile(path)
    if not (names := [key for key in file.names if key not in file.pickled]):
        return file.load(file.names)
    for key in file.pickled:
        file.warn(f"its array {key!r} holds Python objects, and is left out")
    return file.load(names)
