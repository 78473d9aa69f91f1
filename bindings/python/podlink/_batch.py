"""Python values to and from the tensors and batches of podlink/tensor.h."""

import ctypes
import functools
import itertools
import math
import struct
from array import array as Words
from collections.abc import Callable
from typing import Any

import numpy as np

from podlink import _dlpack, _dtypes, _structure
from podlink._native import HANDLE, function, invalid, raw_function
from podlink.errors import Code, Error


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
_TENSOR_WORDS = ctypes.sizeof(CTensor) // 8
_BATCH_WORDS = ctypes.sizeof(CBatch) // 8
_OWNER_WORD = CTensor.owner.offset // 8

# An array up to this size is cheaper to copy than to find the address of.
_COPY_BYTES = 32 << 10
_BYTES_HEADER = bytes.__basicsize__ - 1  # id(b) plus this is the address of b's contents


class _Layout:
    """The descriptions of a batch, but for the addresses of its tensors and their data."""

    def __init__(self, tree: Any, specs: tuple[_structure.Spec, ...]) -> None:
        self._structure = _structure.dump(tree)
        self._axes = Words("q", itertools.chain.from_iterable(shape for _, shape in specs))
        tensors, axes = Words("Q"), self._axes.buffer_info()[0]
        self.nbytes = 0
        for code, shape in specs:
            nbytes = math.prod(shape) * (code >> 8) // 8
            tensors.extend((0, nbytes, axes, len(shape) | code << 32, 0, 0, 0))
            axes += 8 * len(shape)
            self.nbytes += nbytes
        self.tensors = tensors.tobytes()
        structure = id(self._structure) + _BYTES_HEADER
        self.batch = Words("Q", (0, len(specs), structure, len(self._structure), 0, 0)).tobytes()


_layout = functools.lru_cache(maxsize=256)(_Layout)


class Packer:
    """Gathers values for one call into the library, which copies them.

    Small arrays are copied as they are added. Large ones are only referred to, which sets
    `borrows`: then make the call before running any code of the user's, which may change them.
    The library does not copy a large one for which `owner_of` gives a handle.
    """

    def __init__(self, owner_of: Callable[[_dlpack.NDArray], int] | None = None) -> None:
        self._owner_of = owner_of
        self._owners: dict[int, int] = {}  # by the position of the tensor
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

    def add(self, value: Any) -> None:
        """Adds one value as a batch. If it is refused, the packer is as it was."""
        if type(value) is np.ndarray and value.dtype is self._dtype and value.shape == self._shape:
            layout = self._layouts[-1]
            copy = value.tobytes()
            self._kept.append(copy)
            self._addresses.append(id(copy) + _BYTES_HEADER)
        else:
            flat = _structure.Flattened(value)
            layout = _layout(flat.tree, tuple(flat.specs))
            for array in flat.arrays:
                self._addresses.append(self._keep(array))
            repeatable = type(value) is np.ndarray and value.nbytes <= _COPY_BYTES
            self._dtype, self._shape = (value.dtype, value.shape) if repeatable else (None, None)
        self._layouts.append(layout)
        self.nbytes += layout.nbytes

    def _keep(self, array: _dlpack.NDArray) -> int:
        if array.nbytes <= _COPY_BYTES:
            copy = array.tobytes()
            self._kept.append(copy)
            return id(copy) + _BYTES_HEADER
        self.borrows |= array.flags.c_contiguous
        array = np.ascontiguousarray(array)
        self._kept.append(array)
        if self._owner_of and (owner := self._owner_of(array)):
            self._owners[len(self._addresses)] = owner
        return array.ctypes.data

    def pack(self) -> CBatchList:
        """Describes what was added. The result keeps alive all that it points to."""
        rows = [layout.tensors for layout in self._layouts]
        tensors = Words("Q", b"".join(rows))
        if tensors:
            tensors[::_TENSOR_WORDS] = self._addresses
        for position, owner in self._owners.items():
            tensors[position * _TENSOR_WORDS + _OWNER_WORD] = owner
        batches = Words("Q", b"".join([layout.batch for layout in self._layouts]))
        if batches:
            starts = itertools.accumulate(map(len, rows[:-1]), initial=tensors.buffer_info()[0])
            batches[::_BATCH_WORDS] = Words("Q", starts)
        packed = CBatchList(batches.buffer_info()[0], len(rows))
        packed.kept = (self, tensors, batches)
        return packed


def encode(value: object) -> CBatch:
    """Describes one value as a batch. The result keeps alive all that it points to."""
    packer = Packer()
    packer.add(value)
    packed = packer.pack()
    batch = CBatch.from_address(packed.batches)
    batch.kept = packed
    return batch


def describe_tensor(value: object, *, in_place: bool = False) -> CTensor:
    """Describes one array or DLPack tensor, with no structure, and keeps it alive.

    One that is not contiguous is copied, or with `in_place` refused.
    """
    code, array = _dlpack.view(value)
    if code == _dtypes.OPAQUE:
        raise invalid(f"dtype {array.dtype} is not a number or bool in this machine's byte order")
    if not array.flags.c_contiguous:
        if in_place:
            raise invalid(
                f"an array of shape {array.shape} and strides {array.strides} is not dense"
            )
        array = array.copy()
    shape = (ctypes.c_int64 * array.ndim)(*array.shape)
    tensor = CTensor(array.ctypes.data, array.nbytes, shape, array.ndim, code)
    tensor.kept = array
    return tensor


# ctypes cannot start a buffer at address 0, so offsets count from here.
_ORIGIN = 4096
_AddressSpace: Any = ctypes.c_char * 2**60
_everything = memoryview(_AddressSpace.from_address(_ORIGIN)).cast("B")


class _Owner(_AddressSpace):  # type: ignore[misc]
    """The base of received arrays, which releases their memory once the last of them is gone.

    It spans all addresses, so that one object serves arrays that lie anywhere. It is not released
    at exit, when other threads may still be reading them.
    """

    handle = 0
    # A forked child is refused, which is all that is wanted of it.
    _release = staticmethod(raw_function("PodlinkRelease", ctypes.c_int32, HANDLE, ctypes.c_void_p))

    def __del__(self) -> None:
        self._release(self.handle, None)


def _own(handle: int) -> _Owner:
    owner: _Owner = _Owner.from_address(_ORIGIN)
    owner.handle = handle
    return owner


def _read(address: int, nbytes: int) -> memoryview:
    return _everything[address - _ORIGIN : address - _ORIGIN + nbytes]


_Column = Callable[[_Owner, list[int]], list[Any]]


def _column(code: int, shape: tuple[int, ...], dtype: _dtypes.DType | None) -> _Column:
    """Returns a function that makes arrays of one type and shape at the addresses given."""
    kind: Any = np.ndarray
    if dtype is not None:
        if code != _dtypes.OPAQUE or shape[-1:] != (dtype.itemsize,) or dtype.shape:
            raise ValueError(f"{_dtypes.name_of(code)} of shape {shape} cannot hold dtype {dtype}")
        shape = shape[:-1]
    elif code in _dtypes.EXTENDED:
        kind, dtype = _dlpack.ExtendedArray, _dtypes.ml_dtype(_dtypes.EXTENDED[code])
        if dtype is None:
            bits = _column(_dtypes.code_of(_dtypes.bits_dtype(code)), shape, None)
            return lambda owner, at: [_dlpack.Tensor(array, code) for array in bits(owner, at)]
    else:
        dtype = _dtypes.NATIVE[code] if code in _dtypes.NATIVE else np.dtype(f"V{(code >> 8) // 8}")
    if 0 in shape:
        return lambda owner, at: [kind(shape, dtype) for _ in at]
    if dtype.itemsize == 0:  # with strides of 0, no shape can make NumPy allocate
        return lambda owner, at: [kind(shape, dtype, bytearray(8), 0, [0] * len(shape)) for _ in at]
    strides = kind(shape, dtype, _everything).strides

    def view(owner: _Owner, at: list[int]) -> list[Any]:
        # The rows of one array are several times cheaper to make than as many arrays.
        step = at[1] - at[0] if len(at) > 4 and 0 < len(shape) < 32 else 0
        if step > 0 and at == list(range(at[0], at[0] + len(at) * step, step)):
            return list(kind((len(at), *shape), dtype, owner, at[0] - _ORIGIN, (step, *strides)))
        return [kind(shape, dtype, owner, address - _ORIGIN) for address in at]

    return view


# A structure is remembered only up to this size, so that a peer cannot make the caches large.
_CACHED_BYTES = 64 << 10
_cached_plan = functools.lru_cache(maxsize=256)(_structure.plan)


def _columns(plan: _structure.Plan, types: bytes, axes: bytes) -> list[_Column]:
    sizes = iter(memoryview(axes).cast("q"))
    return [
        _column(code, tuple(itertools.islice(sizes, rank)), dtype)
        for (rank, code), dtype in zip(struct.iter_unpack("iH2x", types), plan.dtypes, strict=True)
    ]


_cached_columns = functools.lru_cache(maxsize=256)(_columns)


def _decode_run(owner: _Owner, first: list[int], n: int) -> list[Any]:
    """Decodes n batches with the layout of the first, given as its words."""
    start, count, structure, structure_bytes = first
    tensors = _read(start, 8 * _TENSOR_WORDS * count * n).cast("Q")
    layout = tensors[: _TENSOR_WORDS * count]
    shapes = zip(layout[2::_TENSOR_WORDS], layout[3::_TENSOR_WORDS], strict=True)
    types = layout[3::_TENSOR_WORDS].tobytes()
    axes = b"".join([_read(shape, 8 * (rank & 0xFF)) for shape, rank in shapes])
    cached = structure_bytes + len(types) + len(axes) <= _CACHED_BYTES
    try:
        text = _read(structure, structure_bytes).tobytes()
        plan = (_cached_plan if cached else _structure.plan)(text, count)
        columns = (_cached_columns if cached else _columns)(plan, types, axes)
        addresses = tensors[::_TENSOR_WORDS].tolist()
        arrays = [column(owner, addresses[i::count]) for i, column in enumerate(columns)]
        return list(plan.build(iter(arrays), n))
    except Exception as error:  # NumPy has many ways to refuse what a peer made up
        raise Error(Code.DATA_LOSS, f"a batch's structure cannot be rebuilt: {error}") from None


def decode(batch: CBatch) -> Any:
    """Rebuilds a batch from the library without a copy, and takes over its owner."""
    first = [batch.tensors or 0, batch.count, batch.structure or 0, batch.structure_bytes]
    return _decode_run(_own(batch.owner), first, 1)[0]


def decode_list(batches: CBatchList) -> list[Any]:
    """decode for a whole list."""
    owner, count = _own(batches.owner), batches.count
    words = _read(batches.batches or 0, 8 * _BATCH_WORDS * count).cast("Q")
    repeats = bytes(map(bool, words[_BATCH_WORDS - 1 :: _BATCH_WORDS])) + b"\0"
    values: list[Any] = []
    while (start := len(values)) < count:
        first = words[start * _BATCH_WORDS : start * _BATCH_WORDS + 4].tolist()
        values += _decode_run(owner, first, repeats.index(0, start + 1) - start)
    return values


def decode_tensors(tensors: "list[CTensor] | ctypes.Array[CTensor]", owner: int) -> list[Any]:
    """Views tensors from the library as arrays, and takes over the owner of them all."""
    owned = _own(owner)
    return [
        _column(tensor.dtype, tuple(tensor.shape[: tensor.rank]), None)(owned, [tensor.data])[0]
        for tensor in tensors
    ]


ALIGNMENT = 64  # of all memory that the library allocates
_BYTE = _dtypes.code_of(np.dtype(np.uint8))
_ALLOCATION = (
    ctypes.c_uint16,
    ctypes.POINTER(ctypes.c_int64),
    ctypes.c_int32,
    ctypes.POINTER(CTensor),
)
_allocate = function("PodlinkTensorAllocate", *_ALLOCATION)
_allocate_shared = function("PodlinkTensorAllocateShared", *_ALLOCATION)


def allocate(nbytes: int, *, shared: bool = False) -> tuple[_dlpack.NDArray, CTensor]:
    """Returns bytes of the library's memory and their description. The array keeps them."""
    memory = CTensor()
    (_allocate_shared if shared else _allocate)(_BYTE, ctypes.c_int64(nbytes), 1, memory)
    (room,) = decode_tensors([memory], memory.owner)
    return room, memory
