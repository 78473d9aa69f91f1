"""Converts the parts of a transfer, and their slices, for C."""

import operator
import struct
from collections.abc import Callable, Iterable
from ctypes import c_char_p, c_int32, c_size_t, c_void_p, cast, sizeof
from typing import Any

from podlink._ffi.handle import Handle
from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import HANDLE, Sized, integer, invalid
from podlink._kv.arguments import block_list, layer_range, range_list
from podlink.errors import Error
from podlink.kv_cache import handle_of
from podlink.kv_part import Part

_SLICE = struct.Struct("qqqi4x")  # PodlinkSlice
_RANGE, _INDEX, _ELLIPSIS = range(3)
_FAR = 2**63 - 1


class CPart(Sized):
    """PodlinkTransferPart."""

    _fields_ = [
        ("local", HANDLE),
        ("remote", HANDLE),
        ("local_blocks", c_char_p),
        ("local_block_count", c_size_t),
        ("remote_blocks", c_char_p),
        ("remote_block_count", c_size_t),
        ("ranges", c_char_p),
        ("range_count", c_size_t),
        ("local_slice", c_char_p),
        ("local_slice_count", c_size_t),
        ("remote_slice", c_char_p),
        ("remote_slice_count", c_size_t),
        ("first_layer", c_int32),
        ("end_layer", c_int32),
        ("remote_first_layer", c_int32),
        ("remote_end_layer", c_int32),
        ("positions", c_char_p),
        ("position_count", c_size_t),
        ("held_cache", c_int32),
    ]


def listed_parts(parts: Iterable[Part]) -> list[Part]:
    if not isinstance(parts, Iterable):
        raise invalid(f"parts must be a list of podlink.Part, not a {type(parts).__name__}")
    parts = list(parts)
    for index, part in enumerate(parts):
        if not isinstance(part, Part):
            raise invalid(f"part {index} must be a podlink.Part, not a {type(part).__name__}")
    return parts


def part_array(parts: list[Part], remote_of: Callable[[str], Handle] | None) -> Any:
    """An array of CPart that keeps what it points to. `remote_of` is None for a hold."""
    array: Any = (CPart * len(parts))()
    array.kept = []
    for index, part in enumerate(parts):
        try:
            _fill(array[index], part, remote_of, array.kept)
        except Error as error:
            if len(parts) == 1 or is_interrupt(error):
                raise
            raise Error(error.code, f"part {index}: {error}") from None
    return array


def _fill(out: CPart, part: Part, remote_of: Callable[[str], Handle] | None, kept: Any) -> None:
    def pointed(listed: tuple[Any, int]) -> tuple[Any, int]:
        items, count = listed
        if isinstance(items, c_void_p):
            kept.append(items)
            return cast(items, c_char_p), count
        return listed

    out.struct_size, out.local = sizeof(CPart), handle_of(part.cache, part.layers)
    if remote_of is not None:
        if not isinstance(part.remote, str):
            raise invalid(f"remote must be the name of the peer's cache, not {part.remote!r}")
        kept.append(remote := remote_of(part.remote))
        out.remote = remote.value
    elif isinstance(part.remote, str):
        raise invalid(f"for a hold, remote is a cache's index there, not the name {part.remote!r}")
    elif part.remote is not None:
        out.held_cache = 1 + integer(part.remote, "remote", 0, 2**30)
    if part.ranges is not None:
        out.ranges, out.range_count = pointed(range_list(part.ranges))
    if part.blocks is not None or part.ranges is None:
        out.local_blocks, out.local_block_count = pointed(block_list(part.blocks, "local_blocks"))
    if part.remote_blocks is not None:
        remote_blocks = block_list(part.remote_blocks, "remote_blocks")
        out.remote_blocks, out.remote_block_count = pointed(remote_blocks)
    if part.select is not None:
        out.positions, out.position_count = pointed(block_list(part.select, "select"))
    if part.local_slice is not None:
        out.local_slice, out.local_slice_count = _slices(part.local_slice, "local_slice")
    if part.remote_slice is not None:
        out.remote_slice, out.remote_slice_count = _slices(part.remote_slice, "remote_slice")
    if part.layers is not None or part.remote_layers is not None:
        out.first_layer, out.end_layer = layer_range(part.layers, "layers")
        remote_layers = layer_range(part.remote_layers, "remote_layers")
        out.remote_first_layer, out.remote_end_layer = remote_layers


def _slices(given: object, name: str) -> tuple[bytes, int]:
    axes = given if isinstance(given, tuple) else (given,)
    try:
        return b"".join(map(_slice, axes)), len(axes)
    except (TypeError, ValueError) as error:
        if is_interrupt(error):
            raise
        raise invalid(
            f"{name} must be slices, integers and an ellipsis, as from np.s_[0:2, :16], not"
            f" {given!r}: {error}"
        ) from None


def _slice(axis: Any) -> bytes:
    if axis is Ellipsis:
        return _SLICE.pack(0, 0, 0, _ELLIPSIS)
    if isinstance(axis, bool) or getattr(axis, "ndim", 0) > 0:
        raise TypeError("a mask or a list of indexes would make a copy")
    if not isinstance(axis, slice):
        return _SLICE.pack(_bounded(operator.index(axis), 0), 0, 0, _INDEX)
    if (step := _bounded(axis.step, 1)) == 0:
        raise ValueError("a step is 0")
    first, last = (0, _FAR) if step > 0 else (_FAR, -_FAR)
    return _SLICE.pack(_bounded(axis.start, first), _bounded(axis.stop, last), step, _RANGE)


def _bounded(value: Any, default: int) -> int:
    return default if value is None else max(-_FAR, min(operator.index(value), _FAR))
