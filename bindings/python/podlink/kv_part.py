"""The parts of a KV transfer, and their form in C."""

import dataclasses
from collections.abc import Callable, Iterable
from ctypes import c_char_p, c_int32, c_size_t, sizeof
from typing import Any

from podlink._ffi.handle import Handle
from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import HANDLE, Sized, integer, invalid
from podlink._kv.arguments import Blocks, Ranges, block_list, layer_range, range_list
from podlink._kv.slices import slice_list
from podlink.errors import Error
from podlink.kv_cache import Cache, handle_of


@dataclasses.dataclass(eq=False)
class Part:
    """What a transfer copies between one local cache and one of the peer: blocks, or byte ranges.

    The attributes that Peer.pull, pull_ranges and pull_held take too are as there.

    Attributes:
        cache, blocks: The local side.
        remote: The name of the peer's cache. For a hold it is the cache's index there, which is
            needed only if the parts go neither by their caches' names nor by their order.
    """

    cache: Cache
    blocks: Blocks = None
    _: dataclasses.KW_ONLY
    remote: str | int | None = None
    remote_blocks: Blocks = None
    select: Blocks = None
    ranges: Ranges = None
    layers: range | None = None
    remote_layers: range | None = None
    local_slice: Any = None
    remote_slice: Any = None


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
        out.ranges, out.range_count = range_list(part.ranges, copy=True)
    if part.blocks is not None or part.ranges is None:
        local_blocks = block_list(part.blocks, "local_blocks", copy=True)
        out.local_blocks, out.local_block_count = local_blocks
    if part.remote_blocks is not None:
        remote_blocks = block_list(part.remote_blocks, "remote_blocks", copy=True)
        out.remote_blocks, out.remote_block_count = remote_blocks
    if part.select is not None:
        out.positions, out.position_count = block_list(part.select, "select", copy=True)
    if part.local_slice is not None:
        out.local_slice, out.local_slice_count = slice_list(part.local_slice, "local_slice")
    if part.remote_slice is not None:
        out.remote_slice, out.remote_slice_count = slice_list(part.remote_slice, "remote_slice")
    if part.layers is not None or part.remote_layers is not None:
        out.first_layer, out.end_layer = layer_range(part.layers, "layers")
        remote_layers = layer_range(part.remote_layers, "remote_layers")
        out.remote_first_layer, out.remote_end_layer = remote_layers
