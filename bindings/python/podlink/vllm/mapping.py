"""Which heads and tokens of which prefill rank go where on a decode rank. Arithmetic only."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from podlink.vllm.layout import TOKEN_AXIS, CacheLayout


class Cut(NamedTuple):
    """A run along one axis of a block."""

    source: int
    target: int
    length: int


class TokenRun(NamedTuple):
    """The same cut in many pairs of kernel blocks, given by their positions in the two lists."""

    sources: Any
    targets: Any
    cut: Cut | None


def partners(rank: int, width: int, other_width: int) -> range:
    """The other instance's ranks whose share of the model overlaps this rank's.

    It follows from the widths alone, so instances that match in nothing else still release holds.
    """
    return range(rank * other_width // width, -(-(rank + 1) * other_width // width))


def rank_cuts(
    source: CacheLayout, sources: int, target: CacheLayout, targets: int, rank: int
) -> Iterator[tuple[int, Cut | None]]:
    """The prefill ranks that fill a decode rank's cache, each with a cut along its rank axis."""
    ranks = partners(rank, targets, sources)
    if source.shape[source.rank_axis] == target.shape[target.rank_axis]:
        yield ranks[0], None  # the widths are equal, or all partners have copies of one share
        return
    source_offset = target_offset = 0
    for theirs, ours in zip(source.stretches, target.stretches, strict=True):
        # Ranks that outnumber the heads repeat them, and copies are neighbours. So the narrower
        # side may count as having no copies: each of the other's ranks finds its own in a partner.
        total = theirs * sources if sources < targets else ours * targets
        start = rank * (total // ours) // targets * ours
        done = 0
        for partner in ranks:
            skip = start + done - partner * (total // theirs) // sources * theirs
            if 0 <= skip < theirs and done < ours:
                length = min(theirs - skip, ours - done)
                yield partner, Cut(source_offset + skip, target_offset + done, length)
                done += length
        if done != ours:
            raise ValueError(f"ranks {ranks} have only {done} of {ours} heads of {target.layers}")
        source_offset, target_offset = source_offset + theirs, target_offset + ours


def token_span(cache: CacheLayout, first: int, count: int) -> range:
    """The positions along the token axis that these blocks of a request's table cover."""
    return range(first * cache.block_length, (first + count) * cache.block_length)


def token_runs(
    source: CacheLayout, held: range, target: CacheLayout, wanted: range
) -> Iterator[TokenRun]:
    """Copies what the two spans share.

    The borders of the two sides' blocks make a pattern that repeats, so there is one run for each
    piece of the pattern, however long the request is.
    """
    theirs, ours = source.shape[TOKEN_AXIS], target.shape[TOKEN_AXIS]
    period = math.lcm(theirs, ours)
    position, end = max(held.start, wanted.start), min(held.stop, wanted.stop)
    pattern_end = min(end, position + period)
    while position < pattern_end:
        length = min(theirs - position % theirs, ours - position % ours)
        starts = np.arange(position, end, period)
        cut = None if theirs == ours else Cut(position % theirs, position % ours, length)
        yield TokenRun((starts - held.start) // theirs, (starts - wanted.start) // ours, cut)
        position += length


def kernel_blocks(cache: CacheLayout, blocks: list[int]) -> Any:
    numbers = np.array(blocks, np.int64)
    if cache.split == 1:
        return numbers
    return (numbers[:, None] * cache.split + np.arange(cache.split)).ravel()
