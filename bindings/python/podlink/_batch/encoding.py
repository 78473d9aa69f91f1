"""Describes Python values as the tensors and batches of podlink/tensor.h."""

import ctypes
import functools
import itertools
import math
from array import array as Words
from collections.abc import Callable
from typing import Any

import numpy as np

from podlink import _dlpack
from podlink._batch import strings, structure
from podlink._dlpack import dtypes
from podlink._ffi.native import HANDLE, invalid


class CTensor(ctypes.Structure):
    """PodlinkTensor. Its dtype is a type code."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        ("data_bytes", ctypes.c_size_t),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint16),
        ("owner", HANDLE),
        ("release", ctypes.c_void_p),
        ("release_context", ctypes.c_void_p),
    ]


class CBatch(ctypes.Structure):
    """PodlinkBatch."""

    _fields_ = [
        ("tensors", ctypes.c_void_p),
        ("count", ctypes.c_size_t),
        ("structure", ctypes.c_void_p),
        ("structure_bytes", ctypes.c_size_t),
        ("owner", HANDLE),
        ("repeats_layout", ctypes.c_bool),
    ]


class CBatchList(ctypes.Structure):
    """PodlinkBatchList."""

    _fields_ = [("batches", ctypes.c_void_p), ("count", ctypes.c_size_t), ("owner", HANDLE)]


# Many of these structs at once are read and written as 64-bit words, far faster than by field.
TENSOR_WORDS = ctypes.sizeof(CTensor) // 8
BATCH_WORDS = ctypes.sizeof(CBatch) // 8
SIZE_WORD = CTensor.data_bytes.offset // 8
OWNER_WORD = CTensor.owner.offset // 8

# An array up to this size is cheaper to copy than to find the address of.
_COPY_BYTES = 32 << 10
_BYTES_HEADER = bytes.__basicsize__ - 1  # id(b) plus this is the address of b's contents


def _address_of(array: _dlpack.NDArray) -> int:
    """PyArray_DATA, whose place NumPy's C ABI fixes. array.ctypes.data is five times as slow."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


class _Layout:
    """A batch's CBatch and CTensors, in which the addresses of tensors and data are still 0.

    A string tensor has only the size of its table, so that batches of text share a layout.
    """

    def __init__(self, tree: Any, specs: tuple[structure.Spec, ...]) -> None:
        self._structure = structure.dump(tree)
        self._axes = Words("q", itertools.chain.from_iterable(shape for _, shape in specs))
        tensors, axes = Words("Q"), self._axes.buffer_info()[0]
        self.nbytes = 0
        for code, shape in specs:
            nbytes = math.prod(shape) * (code >> 8) // 8
            tensors.extend((0, nbytes, axes, len(shape) | code << 32, 0, 0, 0))
            axes += 8 * len(shape)
            self.nbytes += nbytes
        self.tensors = tensors.tobytes()
        text = id(self._structure) + _BYTES_HEADER
        self.batch = Words("Q", (0, len(specs), text, len(self._structure), 0, 0)).tobytes()


_layout = functools.lru_cache(maxsize=256)(_Layout)


def _join(layouts: list[_Layout]) -> "tuple[Words[int], Words[int]]":
    """The descriptions of all the tensors, and those of the batches, which point to them."""
    rows = [layout.tensors for layout in layouts]
    tensors = Words("Q", b"".join(rows))
    batches = Words("Q", b"".join([layout.batch for layout in layouts]))
    if batches:
        starts = itertools.accumulate(map(len, rows[:-1]), initial=tensors.buffer_info()[0])
        batches[::BATCH_WORDS] = Words("Q", starts)
    return tensors, batches


class Packer:
    """Gathers values for one call into the library, which copies them.

    Small arrays are copied as they are added. Large ones are only referred to, which sets
    `borrows`: then make the call before running any code of the user's, which may change them.
    The library does not copy a large one for which `owner_of` gives a handle.
    """

    copy_bytes: float = _COPY_BYTES

    def __init__(self, owner_of: Callable[[_dlpack.NDArray], int] | None = None) -> None:
        self._owner_of = owner_of
        # The owners and the sizes of strings, by the position of their word among all the tensors'.
        self._words: dict[int, int] = {}
        self.nbytes = 0
        self.borrows = False
        self._layouts: list[_Layout] = []
        self._addresses = Words("Q")
        self._kept: list[object] = []
        # The type and shape of the last value, if that was one small array.
        self._dtype: object = None
        self._shape: object = None

    def __len__(self) -> int:
        return len(self._layouts)

    @property
    def tensors(self) -> int:
        return len(self._addresses)

    def add(self, value: Any) -> None:
        """Adds one value as a batch. If it is refused, the packer is as it was."""
        if type(value) is np.ndarray and value.dtype is self._dtype and value.shape == self._shape:
            layout = self._layouts[-1]
            copy = value.tobytes()
            self._kept.append(copy)
            self._addresses.append(id(copy) + _BYTES_HEADER)
        else:
            flat = structure.Flattened(value)
            layout = _layout(flat.tree, tuple(flat.specs))
            for position in flat.strings:
                self._count_string(position, flat)
            for array in flat.arrays:
                self._addresses.append(self._keep(array))
            repeatable = (
                type(value) is np.ndarray and value.nbytes <= _COPY_BYTES and not flat.strings
            )
            self._dtype, self._shape = (value.dtype, value.shape) if repeatable else (None, None)
        self._layouts.append(layout)
        self.nbytes += layout.nbytes

    def _count_string(self, position: int, flat: structure.Flattened) -> None:
        nbytes = flat.arrays[position].nbytes
        self._words[(len(self._addresses) + position) * TENSOR_WORDS + SIZE_WORD] = nbytes
        self.nbytes += nbytes - 8 * math.prod(flat.specs[position][1])

    def _keep(self, array: _dlpack.NDArray) -> int:
        if array.nbytes <= self.copy_bytes:
            copy = array.tobytes()
            self._kept.append(copy)
            return id(copy) + _BYTES_HEADER
        self.borrows |= array.flags.c_contiguous
        array = np.ascontiguousarray(array)
        self._kept.append(array)
        if self._owner_of and (owner := self._owner_of(array)):
            self._words[len(self._addresses) * TENSOR_WORDS + OWNER_WORD] = owner
        return _address_of(array)

    def pack(self) -> CBatchList:
        """Describes what was added. The result keeps alive all that it points to."""
        layouts = self._layouts
        if len(layouts) == 1:  # as for every batch with a large array, so it is worth a short cut
            tensors, batches = Words("Q", layouts[0].tensors), Words("Q", layouts[0].batch)
            batches[0] = tensors.buffer_info()[0]
        else:
            tensors, batches = _join(layouts)
        if tensors:
            tensors[::TENSOR_WORDS] = self._addresses
        for position, word in self._words.items():
            tensors[position] = word
        packed = CBatchList(batches.buffer_info()[0], len(layouts))
        packed.kept = (self, tensors, batches)
        return packed


def encode(value: object, *, copy: bool = False) -> CBatch:
    """Describes one value as a batch. The result keeps alive all that it points to.

    With `copy`, the value may be changed afterwards.
    """
    packer = Packer()
    if copy:
        packer.copy_bytes = math.inf
    packer.add(value)
    packed = packer.pack()
    batch = CBatch.from_address(packed.batches)
    batch.kept = packed
    return batch


def describe_tensor(value: object, *, in_place: bool = False) -> CTensor:
    """Describes one array or DLPack tensor, with no structure, and keeps it alive.

    One whose memory is not simply its values in order is copied. With `in_place` nothing is, and
    the caller takes the strides from the array that is `kept`.
    """
    code, array = _dlpack.view(value, in_place=in_place)
    axes = array.shape
    if code == dtypes.OPAQUE or (code == dtypes.STRING and in_place):
        raise invalid(f"dtype {array.dtype} is not a number or bool in this machine's byte order")
    if code == dtypes.STRING:
        array, text = strings.pack(array)
        if text:
            raise invalid("a tensor by itself holds bytes and not text; encode its items")
    if not (in_place or array.flags.c_contiguous):
        array = array.copy()
    shape = (ctypes.c_int64 * len(axes))(*axes)
    tensor = CTensor(array.ctypes.data, array.nbytes, shape, len(axes), code)
    tensor.kept = array
    return tensor
