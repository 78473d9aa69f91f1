"""Views the library's tensors and batches as Python values, which keep their memory."""

import ctypes
import functools
import itertools
import struct
from array import array as Words
from collections.abc import Callable
from typing import Any

import numpy as np

from podlink import _dlpack
from podlink._batch import strings, structure
from podlink._batch.encoding import (
    BATCH_WORDS,
    SIZE_WORD,
    TENSOR_WORDS,
    CBatch,
    CBatchList,
    CTensor,
)
from podlink._batch.kind import Lacking
from podlink._dlpack import dtypes
from podlink._ffi.handle import release
from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import function
from podlink.errors import Code, Error

# ctypes cannot start a buffer at address 0, so offsets count from here.
_ORIGIN = 4096
_AddressSpace: Any = ctypes.c_char * 2**60
_everything = memoryview(_AddressSpace.from_address(_ORIGIN)).cast("B")


class _Owner(_AddressSpace):  # type: ignore[misc]
    """The base of received arrays, which releases their memory once the last of them is gone.

    It spans all addresses, so that one object serves arrays that lie anywhere. It is not released
    at exit, when other threads may still be reading them.
    """

    # It sets __del__ as a Finalizer does, which saves a second object for each array.
    __slots__ = ("__del__", "kept")


def _own(handle: int) -> _Owner:
    owner: _Owner = _Owner.from_address(_ORIGIN)
    owner.__del__ = functools.partial(release.bound, handle, None)
    return owner


def _sharing(finalizer: object) -> _Owner:
    owner: _Owner = _Owner.from_address(_ORIGIN)
    owner.__del__, owner.kept = tuple, finalizer
    return owner


def _read(address: int, nbytes: int) -> memoryview:
    return _everything[address - _ORIGIN : address - _ORIGIN + nbytes]


_split_owner = function(
    "PodlinkTensorsSplitOwner", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
)
# Arrays that add up to no more than this share one owner, which is cheaper than one for each.
_SHARED_OWNER_BYTES = 4 << 10


def _owners(whole: _Owner, start: int, count: int) -> list[_Owner]:
    """An owner for each tensor at an address, so that keeping one does not keep the others."""
    if count < 2:
        return [whole] * count
    described = _read(start, 8 * TENSOR_WORDS * count)
    spare = _SHARED_OWNER_BYTES - len(described)
    if spare > 0 and sum(described.cast("Q")[SIZE_WORD::TENSOR_WORDS]) <= spare:
        return [whole] * count
    handles = Words("Q", bytes(8 * count))
    try:
        _split_owner(start, count, handles.buffer_info()[0])
        if handles == handles[:1] * count:
            return [_own(handles[0])] * count
        distinct = {handle: _own(handle) for handle in set(handles)}
    except BaseException:
        for handle in set(handles):
            release(handle, None)
        raise
    return list(map(distinct.__getitem__, handles))


_Viewer = Callable[[list[_Owner], list[int], int], list[Any]]


def _viewer(code: int, shape: tuple[int, ...], dtype: dtypes.DType | None) -> _Viewer:
    """Returns a function that makes arrays of one type and shape at the addresses given.

    Its last argument is the size of each, which only strings need.
    """
    if code == dtypes.STRING and dtype is None:
        return lambda owners, at, size: [strings.unpack(_read(a, size), shape) for a in at]
    kind: Any = np.ndarray
    if dtype is not None:
        if code != dtypes.OPAQUE or shape[-1:] != (dtype.itemsize,) or dtype.shape:
            raise ValueError(f"{dtypes.name_of(code)} of shape {shape} cannot hold dtype {dtype}")
        shape = shape[:-1]
    elif code in dtypes.EXTENDED:
        kind, dtype = _dlpack.ExtendedArray, dtypes.ml_dtype(dtypes.EXTENDED[code])
        if dtype is None:
            bits = _viewer(dtypes.code_of(dtypes.bits_dtype(code)), shape, None)
            return lambda *where: [_dlpack.Tensor(array, code) for array in bits(*where)]
    else:
        dtype = dtypes.NATIVE[code] if code in dtypes.NATIVE else np.dtype(f"V{(code >> 8) // 8}")
    if 0 in shape:
        return lambda owners, at, size: [kind(shape, dtype) for _ in at]
    if dtype.itemsize == 0:  # with strides of 0, no shape can make NumPy allocate
        return lambda owners, at, size: [
            kind(shape, dtype, bytearray(8), 0, [0] * len(shape)) for _ in at
        ]
    strides = kind(shape, dtype, _everything).strides

    def view(owners: list[_Owner], at: list[int], size: int) -> list[Any]:
        # The rows of one array are several times cheaper to make than as many arrays.
        step = at[1] - at[0] if len(at) > 4 and 0 < len(shape) < 32 else 0
        if (
            step > 0
            and owners == owners[:1] * len(at)
            and at == list(range(at[0], at[0] + len(at) * step, step))
        ):
            rows = kind((len(at), *shape), dtype, owners[0], at[0] - _ORIGIN, (step, *strides))
            return list(rows)
        return [kind(shape, dtype, owners[i], address - _ORIGIN) for i, address in enumerate(at)]

    return view


# A structure is remembered only up to this size, so that a peer cannot make the caches large.
_CACHED_BYTES = 64 << 10
_cached_plan = functools.lru_cache(maxsize=256)(structure.plan)


def _viewers(plan: structure.Plan, types: bytes, axes: bytes) -> list[_Viewer]:
    sizes = iter(memoryview(axes).cast("q"))
    return [
        _viewer(code, tuple(itertools.islice(sizes, rank)), dtype)
        for (rank, code), dtype in zip(struct.iter_unpack("iH2x", types), plan.opaque, strict=True)
    ]


_cached_viewers = functools.lru_cache(maxsize=256)(_viewers)


def _decode_run(owners: list[_Owner], first: list[int], n: int) -> list[Any]:
    """Decodes n batches of one layout. `first` has the first four fields of the first CBatch."""
    start, count, structure_at, structure_bytes = first
    tensors = _read(start, 8 * TENSOR_WORDS * count * n).cast("Q")
    layout = tensors[: TENSOR_WORDS * count]
    shapes = zip(layout[2::TENSOR_WORDS], layout[3::TENSOR_WORDS], strict=True)
    types = layout[3::TENSOR_WORDS].tobytes()
    axes = b"".join([_read(shape, 8 * (rank & 0xFF)) for shape, rank in shapes])
    cached = structure_bytes + len(types) + len(axes) <= _CACHED_BYTES
    try:
        text = _read(structure_at, structure_bytes).tobytes()
        plan = (_cached_plan if cached else structure.plan)(text, count)
        viewers = (_cached_viewers if cached else _viewers)(plan, types, axes)
        addresses = tensors[::TENSOR_WORDS].tolist()
        arrays = [
            view(owners[i::count], addresses[i::count], layout[i * TENSOR_WORDS + SIZE_WORD])
            for i, view in enumerate(viewers)
        ]
        return list(plan.build(iter(arrays), n))
    except Exception as error:  # NumPy has many ways to refuse what a peer made up
        if is_interrupt(error):
            raise
        if isinstance(error, Lacking):
            raise Error(error.code, error.message) from None
        raise Error(Code.DATA_LOSS, f"a batch's structure cannot be rebuilt: {error}") from None


def decode(batch: CBatch, finalizer: object = None) -> Any:
    """Rebuilds a batch without a copy. It takes over the owner, or shares that one's finalizer."""
    whole = _sharing(finalizer) if finalizer else _own(batch.owner)  # it keeps the descriptions
    first = [batch.tensors or 0, batch.count, batch.structure or 0, batch.structure_bytes]
    return _decode_run(_owners(whole, first[0], first[1]), first, 1)[0]


_REPEATS_OFFSET = CBatch.repeats_layout.offset


def decode_list(batches: CBatchList, finalizer: object = None) -> list[Any]:
    """Like decode, for a whole list."""
    whole, count = _sharing(finalizer) if finalizer else _own(batches.owner), batches.count
    described = _read(batches.batches or 0, 8 * BATCH_WORDS * count)
    words = described.cast("Q")
    repeats = described.tobytes()[_REPEATS_OFFSET :: 8 * BATCH_WORDS] + b"\0"
    runs, start, first_tensor, tensors = [], 0, 0, 0
    while start < count:
        first = words[start * BATCH_WORDS : start * BATCH_WORDS + 4].tolist()
        n = repeats.index(0, start + 1) - start
        runs.append((slice(tensors, tensors := tensors + n * first[1]), first, n))
        start, first_tensor = start + n, first_tensor or first[0]
    owners = _owners(whole, first_tensor, tensors)
    values: list[Any] = []
    for part, first, n in runs:
        values += _decode_run(owners[part], first, n)
    return values


def decode_tensors(tensors: "list[CTensor] | ctypes.Array[CTensor]", owner: int) -> list[Any]:
    """Views tensors from the library as arrays, and takes over the owner of them all."""
    owners = [_own(owner)]
    return [
        _viewer(tensor.dtype, tuple(tensor.shape[: tensor.rank]), None)(
            owners, [tensor.data or 0], tensor.data_bytes
        )[0]
        for tensor in tensors
    ]


ALIGNMENT = 64  # of all memory that the library allocates
_BYTE = dtypes.code_of(np.dtype(np.uint8))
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
    (array,) = decode_tensors([memory], memory.owner)
    return array, memory
