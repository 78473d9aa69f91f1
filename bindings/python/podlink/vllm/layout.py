"""What an instance tells another about its caches, and whether the two can exchange them."""

import json
from dataclasses import astuple, dataclass
from typing import Any

from podlink.errors import Code, Error

TOKEN_AXIS = 1


@dataclass(frozen=True)
class CacheLayout:
    """One podlink cache: the layers of a group that are alike, or one kind of their states."""

    group: int
    layers: str
    dtype: str
    # Empty if a block's bytes mean what their indexes say. Otherwise only its like can read it.
    packing: str
    # Of one kernel block on one rank.
    shape: tuple[int, ...]
    # Kernel blocks in a block of the scheduler.
    split: int
    # Whether TOKEN_AXIS runs on from block to block, or one block is a request's whole state.
    paged: bool
    # The axis that tensor parallelism divides, and the lengths of its stretches, each of which is
    # divided by itself. There are none if a rank's share cannot be divided.
    rank_axis: int
    stretches: tuple[int, ...]

    @property
    def block_length(self) -> int:
        """Of a block of the scheduler, along TOKEN_AXIS."""
        return self.split * self.shape[TOKEN_AXIS]


@dataclass(frozen=True)
class Layout:
    width: int
    # What must be equal on both sides, under the names that an error gives.
    facts: tuple[tuple[str, str], ...]
    caches: tuple[CacheLayout, ...]

    def encode(self) -> str:
        return json.dumps(astuple(self), separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "Layout":
        width, facts, caches = _frozen(json.loads(text))
        return cls(width, facts, tuple(CacheLayout(*cache) for cache in caches))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def check_match(prefill: Layout, decode: Layout) -> None:
    """Raises unless the decode instance can make its caches out of the prefill instance's."""
    theirs = dict(prefill.facts)
    for name, value in decode.facts:
        _same(f"the {name}", theirs.get(name), value)
    layers = [[(c.group, c.layers, c.paged) for c in side.caches] for side in (prefill, decode)]
    _same("the grouping of layers", layers[0], layers[1])
    for source, target in zip(prefill.caches, decode.caches, strict=True):
        _check_cache(source, prefill.width, target, decode.width)


def _check_cache(source: CacheLayout, sources: int, target: CacheLayout, targets: int) -> None:
    of = f"of {target.layers}"
    _same(f"the cache's dtype {of}", source.dtype, target.dtype)
    _same(f"the packing {of}", source.packing or "plain", target.packing or "plain")
    free = set()
    if not target.paged:
        _same(f"the number of kernel blocks {of}", source.split, target.split)
    elif target.packing:
        sizes = source.shape[TOKEN_AXIS], target.shape[TOKEN_AXIS]
        why = f"; blocks that are packed ({target.packing}) cannot be cut"
        _same(f"the kernel's block size {of}", *sizes, why)
    else:
        free.add(TOKEN_AXIS)
    why = ""
    if sources != targets and _divides(source, sources, target, targets):
        free.add(target.rank_axis)
    elif sources != targets:
        why = f"; it cannot be divided anew from {sources} ranks to {targets}"
    shapes = [
        [size for axis, size in enumerate(cache.shape) if axis not in free]
        for cache in (source, target)
    ]
    if shapes[0] != shapes[1]:
        _same(f"a rank's block shape {of}", source.shape, target.shape, why)


def _divides(source: CacheLayout, sources: int, target: CacheLayout, targets: int) -> bool:
    if not target.stretches or len(source.stretches) != len(target.stretches):
        return False
    for sizes in zip(source.stretches, target.stretches, strict=True):
        (few, large), (many, small) = sorted(zip((sources, targets), sizes, strict=True))
        if not 0 < small <= large or few * large % small or few * large > many * small:
            return False
    return source.rank_axis == target.rank_axis


def _same(what: str, prefill: object, decode: object, why: str = "") -> None:
    if prefill != decode:
        raise Error(
            Code.FAILED_PRECONDITION,
            f"the instances do not match: {what} is {prefill!r:.300} on prefill and"
            f" {decode!r:.300} on decode{why}",
        )
