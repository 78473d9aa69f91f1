"""The samples of one file or several, as one table that batches are cut from."""

import hashlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.recfunctions import repack_fields

from podlink._dlpack import NDArray, Tensor, dtypes
from podlink._ffi.native import invalid
from podlink._files.arrays import ArrayFile
from podlink._files.stored import Header, StoredArray

_LOADED_BYTES = 128 << 20  # files are served from memory until they add up to this
_DIGEST_BYTES = 16 << 20  # of rows at a time

_Array = NDArray | StoredArray


class Samples:
    """The arrays of some files, joined along their first axis in the order of the files.

    `wanted` names the arrays, or is None for all.
    """

    def __init__(self, paths: Sequence[str], wanted: list[str] | None) -> None:
        parts: list[Mapping[str, _Array]] = []
        room = _LOADED_BYTES
        for path in paths:
            file = ArrayFile(path)
            headers = _select(file, wanted, path)
            if len(paths) > 1 and _lengths(headers) == {0}:
                continue  # as the last of a series may be
            if not parts:
                self._path, self._headers, self._bare = path, headers, file.is_npy
            else:
                self._check_fit(path, headers, file.is_npy)
            nbytes = sum(header.nbytes for header in headers.values())
            if nbytes <= room:
                parts.append(file.load(list(headers)))
                room -= nbytes
            else:
                parts.append(file.open(list(headers)))
            self._check_scalars(path, parts[-1], parts[0])
        if not parts:
            raise invalid(f"none of the {len(paths)} files holds any samples")
        self._arrays = {key: _join([part[key] for part in parts]) for key in self._headers}
        self._length = max(len(array) for array in self._arrays.values() if array.ndim)

    def _check_fit(self, path: str, headers: dict[str, Header], bare: bool) -> None:
        def refuse(theirs: object, first: object) -> None:
            raise invalid(f"{path!r} cannot follow {self._path!r}: it has {theirs}, not {first}")

        if (bare, headers.keys()) != (self._bare, self._headers.keys()):
            refuse(_contents(headers, bare), _contents(self._headers, self._bare))
        for key, header in headers.items():
            if (form := _form(header)) != (first := _form(self._headers[key])):
                refuse(form if bare else f"{key!r} as {form}", first)

    def _check_scalars(
        self, path: str, arrays: Mapping[str, Any], first: Mapping[str, Any]
    ) -> None:
        for key, array in arrays.items():
            if not array.ndim and _content(array) != _content(first[key]):
                raise invalid(
                    f"the scalar {key!r} is {first[key]!s:.40} in {self._path!r} and {array!s:.40}"
                    f" in {path!r}; leave it out with --arrays"
                )

    def __len__(self) -> int:
        return self._length

    def take(self, rows: slice | NDArray) -> Any:
        """A batch: an array if the files are .npy, and otherwise a dict."""
        batch = {}
        for key, array in self._arrays.items():
            value, code = array[rows] if array.ndim else array, self._headers[key].bits_of
            batch[key] = Tensor(value, code) if code else value
        return batch["data"] if self._bare else batch

    def _layout(self) -> bytes:
        layout = [
            ("" if self._bare else key, _type_name(a.dtype, self._headers[key].bits_of), a.shape)
            for key, a in self._arrays.items()
        ]
        return ascii(layout).encode()

    def layout_digest(self) -> str:
        """Stands for the arrays' names, types and shapes."""
        return hashlib.sha256(self._layout()).hexdigest()[:8]

    def digest(self, progress: Callable[[float], None]) -> str:
        """Stands for their values too, and not for how the files store them.

        Checkpoints hold both digests, so they must not change between releases.
        """
        total = hashlib.sha256(self._layout())
        for number, array in enumerate(self._arrays.values()):
            if not array.ndim:
                total.update(_content(array))
                continue
            row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
            step = max(1, _DIGEST_BYTES // max(1, row_bytes))
            for start in range(0, len(self), step):
                progress((number + start / len(self)) / len(self._arrays))
                total.update(_content(array[start : start + step]))
        return total.hexdigest()[:16]


def _select(file: ArrayFile, wanted: list[str] | None, path: str) -> dict[str, Header]:
    headers, obstacles = file.headers, file.obstacles
    if wanted is None:
        if obstacles and (others := [key for key in headers if key not in obstacles]):
            key, obstacle = next(iter(obstacles.items()))
            rule = ", and podlink unpickles nothing" if headers[key].dtype.hasobject else ""
            raise invalid(
                f"the array {key!r} of {path!r} {obstacle}{rule}; leave it out with"
                f" --arrays {','.join(others)}"
            )
    elif missing := [name for name in wanted if name not in headers]:
        raise invalid(f"{path!r} has no array {missing[0]!r}, only {_some(list(headers))}")
    else:
        headers = {name: headers[name] for name in wanted}
    if len(_lengths(headers)) > 1:
        lengths = {key: header.shape[0] for key, header in headers.items() if header.shape}
        raise invalid(
            f"the arrays of {path!r} differ in length: {_some(lengths)}; choose some with --arrays"
        )
    return headers


def _lengths(headers: dict[str, Header]) -> set[int]:
    return {header.shape[0] for header in headers.values() if header.shape}


def _some(listing: object) -> str:
    """A file of a model's weights has hundreds of arrays."""
    return text if len(text := str(listing)) <= 500 else f"{text[:500]}..."


def _contents(headers: dict[str, Header], bare: bool) -> str:
    return "one array with no name" if bare else f"the arrays {_some(list(headers))}"


def _type_name(dtype: dtypes.DType, bits_of: int) -> str:
    code = bits_of or dtypes.code_of(dtype)
    return str(dtypes.describe(dtype)) if code == dtypes.OPAQUE else dtypes.name_of(code)


def _form(header: Header) -> str:
    """What the parts of one array must share. NumPy fits the width of strings to each file."""
    dtype = header.dtype if header.dtype.isnative else header.dtype.newbyteorder("=")
    kind = {"U": "str", "S": "bytes"}.get(dtype.kind) or _type_name(dtype, header.bits_of)
    return f"samples of {kind} {header.shape[1:]}" if header.shape else f"a scalar of {kind}"


def _content(array: Any) -> bytes:
    """The values in C order, without the padding between fields, which may hold anything."""
    packed = repack_fields(array, recurse=True) if array.dtype.names else array
    return bytes(packed.tobytes())


def _join(parts: list[_Array]) -> Any:
    return _Joined(parts) if len(parts) > 1 and parts[0].ndim else parts[0]


class _Joined:
    """Arrays that are indexed as if they had been concatenated."""

    def __init__(self, parts: list[_Array]) -> None:
        self._parts = parts
        self._starts = np.array([0, *itertools.accumulate(map(len, parts))])
        self.dtype = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
        self.shape, self.ndim = (int(self._starts[-1]), *parts[0].shape[1:]), parts[0].ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, picked: slice | NDArray) -> NDArray:
        rows = np.arange(*picked.indices(len(self))) if isinstance(picked, slice) else picked
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        batch = np.zeros((len(rows), *self.shape[1:]), self.dtype)
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            batch[places] = self._parts[owner][rows[places] - self._starts[owner]]
        return batch
