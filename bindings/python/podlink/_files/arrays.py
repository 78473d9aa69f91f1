"""Reads .npy, .npz and .safetensors files, however they were saved, without unpickling anything."""

import contextlib
import dataclasses
import os
import sys
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO

from podlink._dlpack import NDArray, dtypes
from podlink._ffi.native import invalid
from podlink._files import npy, safetensors, stored
from podlink.errors import Code, Error

_ZIP_MAGIC = b"PK"
_LFS_POINTER = b"version https://git-lfs"


@dataclasses.dataclass
class _Entry:
    header: stored.Header
    stream: IO[bytes]
    start: int  # of the array's bytes in the stream
    size: int  # of the stream


class ArrayFile:
    """A file's arrays by name, in this machine's byte order. That of a .npy file is "data"."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name = os.fspath(path)
        self._entries: dict[str, _Entry] = {}
        try:
            self._file = file = stored.WatchedFile(self._name)
        except OSError as error:
            raise self._failure(error) from None
        with self._explaining():
            start = file.stream.read(len(_LFS_POINTER))
            self.is_npy = start.startswith(npy.MAGIC)
            self._is_npz = False
            if self.is_npy:
                file.stream.seek(len(npy.MAGIC))
                self._add("data", file.stream, file.size)
            elif safetensors.may_start(start):  # its first two bytes may be a zip file's
                self._add_tensors(file)
            elif start.startswith(_ZIP_MAGIC):
                self._is_npz = True
                self._add_members(zipfile.ZipFile(file.stream))
            elif start == _LFS_POINTER:
                raise invalid("it is only a pointer of Git LFS; fetch the file with `git lfs pull`")
            elif start:
                raise invalid(
                    "it is not a .npy or .npz file, nor a .safetensors one; write one with"
                    " numpy.save or numpy.savez, or unpack it if it is compressed"
                )
            else:
                raise invalid("the file is empty")
            if not self._entries:
                raise invalid("it holds no NumPy arrays")

    def _add(self, key: str, stream: IO[bytes], size: int) -> None:
        self._entries[key] = _Entry(npy.read_header(stream), stream, stream.tell(), size)

    def _add_tensors(self, file: stored.WatchedFile) -> None:
        tensors, end = safetensors.read_headers(file.stream, file.size)
        for key, (header, start) in tensors.items():
            self._entries[key] = _Entry(header, file.stream, start, start + header.nbytes)
        if end < file.size:
            self.warn(f"it ends with {file.size - end} bytes that belong to no array")

    def _add_members(self, archive: zipfile.ZipFile) -> None:
        for member in archive.infolist():
            if member.flag_bits & 1:
                raise invalid(f"its member {member.filename!r} is encrypted")
            stream = archive.open(member)
            if stream.read(len(npy.MAGIC)) == npy.MAGIC:
                self._add(member.filename.removesuffix(".npy"), stream, member.file_size)
        if not self._entries and any(name.endswith("/data.pkl") for name in archive.namelist()):
            raise invalid(
                "it is from torch.save, and podlink unpickles nothing; write it with"
                " safetensors.torch.save_file"
            )

    @property
    def headers(self) -> dict[str, stored.Header]:
        return {key: entry.header for key, entry in self._entries.items()}

    @property
    def names(self) -> list[str]:
        return list(self._entries)

    @property
    def obstacles(self) -> dict[str, str]:
        """The arrays that cannot be read, and why."""
        return {key: header.obstacle for key, header in self.headers.items() if header.obstacle}

    def load(self, names: list[str]) -> dict[str, NDArray]:
        """Reads these arrays whole, once. At least one has samples along its first axis."""
        with self._explaining():
            self._check(names)
            return {key: self._read(key) for key in names}

    def open(self, names: list[str]) -> Mapping[str, NDArray | stored.StoredArray]:
        """Like load, except that the samples stay on the disk, unless this is a .npz file."""
        with self._explaining():
            self._check(names)
            return {key: self._leave(key) for key in names}

    def _read(self, key: str) -> NDArray:
        entry = self._entries[key]
        entry.stream.seek(entry.start)
        array = stored.read_array(entry.stream, entry.header)
        self._check_rest(key)
        return array

    def _leave(self, key: str) -> NDArray | stored.StoredArray:
        entry = self._entries[key]
        if self._is_npz or not (entry.header.shape and entry.header.nbytes):
            return self._read(key)
        entry.stream.seek(entry.start + entry.header.nbytes)
        self._check_rest(key)
        return stored.StoredArray(self._file, entry.header, entry.start)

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
            if entry.header.obstacle:
                raise invalid(f"{self._subject(key)} {entry.header.obstacle}")
            if (missing := entry.start + entry.header.nbytes - entry.size) > 0:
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
        if not (rest := entry.size - entry.stream.tell()):
            return
        if entry.stream.read(len(npy.MAGIC)) == npy.MAGIC:
            # Nothing says whether they are parts of one, or, say, samples and labels.
            raise invalid(
                f"{self._subject(key)} holds several arrays, saved one after another, of shapes"
                f" {entry.header.shape} and {npy.read_header(entry.stream).shape} at least; join"
                " them with numpy.concatenate, or name them with numpy.savez"
            )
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
    """All of a file's arrays that can be read. One that cannot is left out, if others can."""
    file = ArrayFile(path)
    if not (names := [key for key in file.names if key not in file.obstacles]):
        return file.load(file.names)
    for key, obstacle in file.obstacles.items():
        file.warn(f"its array {key!r} {obstacle}, and is left out")
    for key, header in file.headers.items():
        if header.bits_of:
            kind = dtypes.name_of(header.bits_of)
            raise invalid(f"load {os.fspath(path)!r}: {key!r} is {kind}, which needs ml_dtypes")
    return file.load(names)
