"""Turns lists of addresses into the parts of transfers, with no Python work for each range."""

import array
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import invalid
from podlink.kv_part import Part
from podlink.mooncake._regions import Column, Table

Integers = Sequence[int] | NDArray[np.integer[Any]]

# What one transfer takes.
MAX_RANGES = 1 << 19
MAX_PARTS = 4096


def columns(**lists: Integers) -> list[Column]:
    """Checks lists of addresses or lengths that belong together."""
    found = [_column(values, name) for name, values in lists.items()]
    if len({*map(len, found)}) > 1:
        counts = (f"{len(column)} {name}" for name, column in zip(lists, found, strict=True))
        raise invalid(f"the lists differ in length: {', '.join(counts)}")
    return found


def _column(values: Integers, name: str) -> Column:
    try:
        if isinstance(values, (str, bytes, bytearray)):
            raise TypeError(f"it is a {type(values).__name__}")
        if not isinstance(values, np.ndarray):
            return np.frombuffer(array.array("L", values), np.uint64)  # twice as fast as NumPy
        if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
            raise TypeError(f"it has dtype {values.dtype} and shape {values.shape}")
        if values.dtype.kind == "i" and values.min(initial=0) < 0:
            raise OverflowError(f"it has {values.min()}")
        return values.astype(np.uint64, copy=False)
    except (TypeError, OverflowError) as error:
        if is_interrupt(error):
            raise
        raise invalid(f"{name} must be a list of integers from 0 to 2**64 - 1: {error}") from None


class Batch:
    """A copy of one call's ranges, in the order of their destinations. No two of those overlap."""

    def __init__(self, write: bool, local: Integers, remote: Integers, lengths: Integers) -> None:
        ours, theirs, sizes = columns(buffers=local, peer_buffer_addresses=remote, lengths=lengths)
        sources, targets = (ours, theirs) if write else (theirs, ours)
        order = targets.argsort()
        if not sizes.all():
            order = order[sizes[order] > 0]
        self.write = write
        self._ranges = _without_repeats(sources[order], targets[order], sizes[order])

    def __len__(self) -> int:
        return len(self._ranges[0])

    def transfers(self, ours: Table, theirs: Table) -> list[list[Part]]:
        """The parts of each transfer that the batch needs. It refuses what is not registered."""
        source, target = (ours, theirs) if self.write else (theirs, ours)
        from_regions, to_regions, rows = _within_regions(source, target, *self._ranges)
        pairs = to_regions * len(source.caches) + from_regions
        if (pairs[1:] < pairs[:-1]).any():
            order = pairs.argsort(kind="stable")
            pairs, rows = pairs[order], rows[order]
        changes = np.flatnonzero(pairs[1:] != pairs[:-1]) + 1

        transfers: list[list[Part]] = [[]]
        room = MAX_RANGES
        for start, end in _runs([0, *changes.tolist(), len(pairs)]):
            to_region, from_region = divmod(int(pairs[start]), len(source.caches))
            caches = source.caches[from_region], target.caches[to_region]
            cache, name = caches if self.write else caches[::-1]
            if end - start > room or len(transfers[-1]) == MAX_PARTS:
                transfers.append([])
                room = MAX_RANGES
            transfers[-1].append(Part(cache, remote=name, ranges=rows[start:end]))
            room -= end - start
        return transfers


def _without_repeats(sources: Column, targets: Column, sizes: Column) -> tuple[Column, ...]:
    """Joins ranges that copy the same bytes to the same place, as layers that share memory do."""
    ends = targets + sizes
    if (wrapped := ends < targets).any():
        raise invalid(f"the range at {int(targets[wrapped][0]):#x} runs past the last address")
    if not (targets[1:] < ends[:-1]).any():
        return sources, targets, sizes
    overlaps = targets[1:] < np.maximum.accumulate(ends)[:-1]
    shifts = sources - targets
    if (clashes := overlaps & (shifts[1:] != shifts[:-1])).any():
        address = int(targets[1:][clashes][0])
        raise invalid(f"two ranges write to address {address:#x} from different sources")
    firsts = np.flatnonzero(np.append(True, ~overlaps))
    return sources[firsts], targets[firsts], np.maximum.reduceat(ends, firsts) - targets[firsts]


def _within_regions(
    source: Table, target: Table, sources: Column, targets: Column, sizes: Column
) -> tuple[NDArray[Any], ...]:
    """Each range's two regions and its row of offsets. One that goes on into the next is cut."""
    pieces = []
    while True:
        from_regions, from_offsets, from_room = source.locate(sources)
        to_regions, to_offsets, to_room = target.locate(targets)
        taken = np.minimum(sizes, np.minimum(from_room, to_room))
        rows = np.empty((len(sizes), 3), np.int64)
        rows[:, 0], rows[:, 1], rows[:, 2] = from_offsets, to_offsets, taken
        pieces.append((from_regions, to_regions, rows))
        if not (cut := taken < sizes).any():
            break
        sources, targets, sizes = (
            (sources + taken)[cut],
            (targets + taken)[cut],
            (sizes - taken)[cut],
        )
    return pieces[0] if len(pieces) == 1 else tuple(map(np.concatenate, zip(*pieces, strict=True)))


def _runs(bounds: list[int]) -> Iterator[tuple[int, int]]:
    """From each bound to the next, in steps that fit a transfer."""
    for start, end in itertools.pairwise(bounds):
        for at in range(start, end, MAX_RANGES):
            yield at, min(at + MAX_RANGES, end)
