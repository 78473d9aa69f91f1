"""Checks and converts the arguments of KV transfers, with no Python work for each block."""

import array
import functools
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from podlink import _dlpack
from podlink._dlpack import dtypes
from podlink._ffi.blocking import micros
from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import Sized, integer, invalid, text
from podlink.errors import Code, Error

Blocks = Any  # integers: a list, a range, a NumPy array or a tensor in host memory
Ranges = Any  # rows of three integers: a list of them, or a NumPy array

_MAX_LIST_BLOCKS = 1 << 20
_MAX_READERS = 1 << 16
_INT64 = np.dtype(np.int64)
_SHORT_LIST = 512  # up to here a copy costs less than finding an array's address


class CTransferOptions(Sized):
    _fields_ = [
        ("timeout_us", c_int64),
        ("tag", c_char_p),
        ("first_layer", c_int32),
        ("end_layer", c_int32),
        ("remote_first_layer", c_int32),
        ("remote_end_layer", c_int32),
        ("keep_hold", c_bool),
        ("no_handle_if_done", c_bool),
        ("stream", c_size_t),
        ("readers", c_int32),
        ("early", c_bool),
    ]


def block_list(blocks: Blocks, name: str, copy: bool = False) -> tuple[Any, int]:
    """Returns a list of block numbers as an argument for C, and its length.

    With `copy` that is always bytes, which a struct keeps alive.
    """
    if type(blocks) is list and blocks and type(blocks[0]) is int:
        try:
            return array.array("q", blocks).tobytes(), len(blocks)
        except (TypeError, OverflowError):
            pass  # the slow path below reports what is wrong
    if type(blocks) is not np.ndarray or blocks.dtype is not _INT64 or blocks.ndim != 1:
        blocks = _as_int64(blocks, name)
    if len(blocks) <= _SHORT_LIST or copy:
        return blocks.tobytes(), len(blocks)
    return np.ascontiguousarray(blocks).ctypes.data_as(c_void_p), len(blocks)


def _as_int64(blocks: Blocks, name: str) -> Any:
    try:
        if len(blocks) > _MAX_LIST_BLOCKS:
            raise ValueError(f"there are {len(blocks)}, but the limit is {_MAX_LIST_BLOCKS}")
        if isinstance(blocks, range):
            return np.arange(blocks.start, blocks.stop, blocks.step, dtype=_INT64)
        is_tensor = hasattr(blocks, "__dlpack__")
        code, found = _dlpack.view(blocks) if is_tensor else (0, np.asarray(blocks))
        if code in dtypes.EXTENDED:
            raise TypeError(f"its dtype is {dtypes.name_of(code)}")
    except (TypeError, ValueError, OverflowError, RuntimeError, Error) as error:
        if is_interrupt(error):
            raise
        raise invalid(f"{name} must be a list of block numbers: {error}") from None
    if found.ndim != 1 or (found.size and found.dtype.kind not in "iu"):
        raise invalid(
            f"{name} must be a flat list of integers of up to 64 bits, but has dtype {found.dtype}"
            f" and shape {found.shape}"
        )
    if found.dtype == np.uint64 and found.size and found.max() >= 2**63:
        raise Error(Code.OUT_OF_RANGE, f"{name} has block {found.max()}, which no cache has")
    return found.astype(_INT64)


def range_list(ranges: Ranges, copy: bool = False) -> tuple[Any, int]:
    """Returns byte ranges as an argument for C, and their number. `copy` is as in block_list."""
    try:
        found = np.asarray(ranges)
        if not len(found):
            return b"", 0
    except (TypeError, ValueError) as error:
        if is_interrupt(error):
            raise
        raise invalid(f"ranges must be a list of rows of three integers: {error}") from None
    if found.shape[1:] != (3,) or found.dtype.kind not in "iu":
        raise invalid(
            "ranges must have rows of three integers: source offset, destination offset and bytes;"
            f" it has dtype {found.dtype} and shape {found.shape}"
        )
    found = np.ascontiguousarray(found, _INT64)
    return found.tobytes() if copy else found.ctypes.data_as(c_void_p), len(found)


def nonempty(value: str, name: str) -> bytes:
    if encoded := text(value, name):
        return encoded
    raise invalid(f"{name} is empty")


def lease_micros(lease: float) -> int:
    if (lease_us := micros(lease, "lease")) <= 0:
        raise invalid(f"lease must be finite and above 0, not {lease!r}")
    return lease_us


def layer_range(layers: range | None, name: str) -> tuple[int, int]:
    if layers is None:
        return 0, 0
    if not isinstance(layers, range) or layers.step != 1 or not layers:
        raise invalid(f"{name} must be a range with a step of 1 that is not empty, not {layers!r}")
    if layers.start < 0 or layers.stop >= 2**31:
        raise Error(Code.OUT_OF_RANGE, f"{name} is {layers!r}, which no cache has")
    return layers.start, layers.stop


def transfer_options(
    timeout: float | None,
    stream: int,
    layers: range | None = None,
    remote_layers: range | None = None,
    tag: str | None = None,
    keep: bool = False,
    readers: int = 1,
    early: bool = False,
) -> CTransferOptions:
    options = CTransferOptions(
        timeout_us=micros(timeout) or 1,
        tag=None if tag is None else nonempty(tag, "tag"),
        keep_hold=bool(keep),
        no_handle_if_done=True,
        stream=stream,
        readers=integer(readers, "readers", 1, _MAX_READERS),
        early=bool(early),
    )
    options.first_layer, options.end_layer = layer_range(layers, "layers")
    options.remote_first_layer, options.remote_end_layer = layer_range(
        remote_layers, "remote_layers"
    )
    return options


_plain_options = functools.lru_cache(maxsize=16)(transfer_options)


def cached_options(
    timeout: float | None,
    stream: int,
    layers: range | None,
    remote_layers: range | None,
    tag: str | None,
) -> CTransferOptions:
    if type(timeout) is float and layers is None and remote_layers is None and tag is None:
        return _plain_options(timeout, stream)
    return transfer_options(timeout, stream, layers, remote_layers, tag)


def block_lists(remote_blocks: Blocks, local_blocks: Blocks) -> tuple[Any, Any, int]:
    remote, count = block_list(remote_blocks, "remote_blocks")
    local, local_count = block_list(local_blocks, "local_blocks")
    if count != local_count:
        raise invalid(f"remote_blocks has {count} blocks, but local_blocks has {local_count}")
    return remote, local, count
