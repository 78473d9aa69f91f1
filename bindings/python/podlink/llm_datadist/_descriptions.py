"""What describes a cache, and what names one."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from podlink.llm_datadist._checks import INT64, NONE, UINT32, instance, number, numbers
from podlink.llm_datadist._status import require

_MAX_RANK = 32
_MAX_TENSORS = 65536


class Placement(enum.IntEnum):
    """Both are host memory here."""

    HOST = 0
    DEVICE = 1


class DataType(enum.IntEnum):
    DT_FLOAT = 0
    DT_FLOAT16 = 1
    DT_INT8 = 2
    DT_INT32 = 3
    DT_UINT8 = 4
    DT_INT16 = 6
    DT_UINT16 = 7
    DT_UINT32 = 8
    DT_INT64 = 9
    DT_UINT64 = 10
    DT_DOUBLE = 11
    DT_BOOL = 12
    DT_STRING = 13
    DT_QINT8 = 18
    DT_QINT16 = 19
    DT_QINT32 = 20
    DT_QUINT8 = 21
    DT_QUINT16 = 22
    DT_DUAL = 25
    DT_BF16 = 27
    DT_INT4 = 29
    DT_UINT1 = 30
    DT_INT2 = 31
    DT_UINT2 = 32


_ITEM_BITS = {
    DataType[f"DT_{name}"]: bits
    for bits, names in {
        1: "UINT1",
        2: "INT2 UINT2",
        4: "INT4",
        8: "INT8 UINT8 QINT8 QUINT8 BOOL",
        16: "FLOAT16 BF16 INT16 UINT16 QINT16 QUINT16",
        32: "FLOAT INT32 UINT32 QINT32",
        40: "DUAL",
        64: "DOUBLE INT64 UINT64",
    }.items()
    for name in names.split()
}


@dataclasses.dataclass
class CacheDesc:
    """`num_tensors` tensors of one shape, whose first axis counts batch entries or blocks."""

    num_tensors: int
    shape: Sequence[int]
    data_type: DataType
    placement: Placement = Placement.DEVICE
    batch_dim_index: int = 0
    seq_len_dim_index: int = -1
    kv_tensor_format: str | None = None

    def __post_init__(self) -> None:
        self.num_tensors = number(self.num_tensors, "num_tensors", *UINT32)
        self.shape = numbers(self.shape, "shape", *INT64)
        instance(self.data_type, "data_type", DataType)
        instance(self.placement, "placement", Placement)
        instance(self.kv_tensor_format, "kv_tensor_format", str, type(None))
        last = len(self.shape) - 1
        self.batch_dim_index = number(self.batch_dim_index, "batch_dim_index", 0, max(0, last))
        self.seq_len_dim_index = number(self.seq_len_dim_index, "seq_len_dim_index", -1, last)

    @property
    def batch_dim(self) -> int:
        return self.batch_dim_index

    @property
    def batch_size(self) -> int:
        now = self.shape[self.batch_dim_index] if self.shape else 1
        return getattr(self, "_first_batch_size", now)

    @property
    def size(self) -> int:
        """The bytes of one tensor."""
        return byte_size(self.data_type, self.shape)

    def update_dim(self, dim_index: int, dim_value: int) -> None:
        """Changes `shape` in place. `size` follows, and `batch_size` does not."""
        rank = len(self.shape)
        at = number(dim_index, "dim_index", -rank, rank - 1)
        self._first_batch_size: int = self.batch_size
        if not isinstance(self.shape, list):
            self.shape = list(self.shape)
        self.shape[at] = number(dim_value, "dim_value", *INT64)


def byte_size(data_type: DataType, shape: Sequence[int]) -> int:
    require(data_type in _ITEM_BITS, f"an item of {data_type.name} has no fixed size")
    require(min(shape, default=0) >= 0, f"shape {list(shape)} has an axis of unknown size")
    return (math.prod(shape) * _ITEM_BITS[data_type] + 7) // 8


class Geometry(NamedTuple):
    """A cache as bytes. Unlike its description, this cannot change."""

    tensors: int
    rows: int
    row_bytes: int
    tensor_bytes: int


def geometry_of(cache_desc: CacheDesc) -> Geometry:
    """Refuses a description that no cache can have."""
    desc = instance(cache_desc, "cache_desc", CacheDesc)
    tensors = number(desc.num_tensors, "num_tensors", 1, _MAX_TENSORS)
    shape, axis = numbers(desc.shape, "shape", 1, INT64[1]), desc.batch_dim_index
    number(len(shape), "the number of axes", 0, _MAX_RANK)
    require(
        math.prod(shape[:axis]) == 1,
        f"with batch_dim_index {axis}, a row of shape {shape} is not one run of bytes",
    )
    rows = shape[axis] if shape else 1
    return Geometry(tensors, rows, desc.size // rows, desc.size)


def _cluster(cluster_id: int | None, prompt_cluster_id: int | None) -> int:
    given = [value for value in (cluster_id, prompt_cluster_id) if value is not None]
    if len(given) != 1:
        raise TypeError("a key takes either cluster_id or prompt_cluster_id")
    return number(given[0], "cluster_id")


def _id_or_none(value: int, name: str) -> int:
    return number(value, name, -1) % (NONE + 1)


@dataclasses.dataclass(init=False, unsafe_hash=True)
class _Key:
    cluster_id: int

    @property
    def prompt_cluster_id(self) -> int:
        return self.cluster_id


@dataclasses.dataclass(init=False, unsafe_hash=True)
class CacheKey(_Key):
    """Names a row by its request, or by its prefix if there is a prefix_id."""

    req_id: int
    model_id: int
    prefix_id: int

    def __init__(
        self,
        cluster_id: int | None = None,
        req_id: int = NONE,
        model_id: int = 0,
        prefix_id: int = NONE,
        *,
        prompt_cluster_id: int | None = None,
    ) -> None:
        self.cluster_id = _cluster(cluster_id, prompt_cluster_id)
        self.req_id = _id_or_none(req_id, "req_id")
        self.model_id = number(model_id, "model_id")
        self.prefix_id = _id_or_none(prefix_id, "prefix_id")


@dataclasses.dataclass(init=False, unsafe_hash=True)
class BlocksCacheKey(_Key):
    """Names the paged cache of a model."""

    model_id: int

    def __init__(
        self,
        cluster_id: int | None = None,
        model_id: int = 0,
        *,
        prompt_cluster_id: int | None = None,
    ) -> None:
        self.cluster_id = _cluster(cluster_id, prompt_cluster_id)
        self.model_id = number(model_id, "model_id")


@dataclasses.dataclass(unsafe_hash=True)
class CacheKeyByIdAndIndex(_Key):
    """Names a row by the id of its cache."""

    cache_id: int
    batch_index: int = 0

    def __post_init__(self) -> None:
        self.cluster_id = number(self.cluster_id, "cluster_id")
        self.cache_id = number(self.cache_id, "cache_id", *INT64)
        self.batch_index = number(self.batch_index, "batch_index", *UINT32)


def check_cache_key(cache_key: CacheKey) -> None:
    """Refuses a key that has both a req_id and a prefix_id, or neither."""
    key = instance(cache_key, "cache_key", CacheKey)
    require(
        (key.req_id == NONE) != (key.prefix_id == NONE),
        f"a key needs either a req_id or a prefix_id, but is {key}",
    )
