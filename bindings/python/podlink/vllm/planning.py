"""Turns a request's load into the parts of one pull from each prefill rank."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from podlink import Cache, Part
from podlink.vllm import mapping
from podlink.vllm.layout import TOKEN_AXIS, CacheLayout, Layout
from podlink.vllm.mapping import Cut, TokenRun
from podlink.vllm.messages import Load


class Plan(NamedTuple):
    parts: dict[int, list[Part]]  # by prefill rank
    nbytes: int
    # A cache's index and kernel blocks of it that the parts do not fill.
    gaps: list[tuple[int, list[int]]]


_Route = tuple[CacheLayout, list[tuple[int, Cut | None]]]


class Planner:
    def __init__(self, layout: Layout, rank: int, views: Sequence[Sequence[Any]]) -> None:
        self._layout, self._rank = layout, rank
        self._cell_bytes = [len(layers) * layers[0].element_size() for layers in views]
        self._routes = functools.lru_cache(maxsize=64)(self._find_routes)

    def _find_routes(self, encoded: str) -> list[_Route]:
        remote, local = Layout.decode(encoded), self._layout
        return [
            (source, [*mapping.rank_cuts(source, remote.width, target, local.width, self._rank)])
            for source, target in zip(remote.caches, local.caches, strict=True)
        ]

    def plan(self, load: Load, caches: Sequence[Cache]) -> Plan:
        parts: dict[int, list[Part]] = {}
        nbytes, gaps = 0, []
        for index, (source, shares) in enumerate(self._routes(load.ticket.layout)):
            target = self._layout.caches[index]
            span = load.spans[target.group]
            blocks = mapping.kernel_blocks(target, span.blocks)
            runs = [TokenRun(None, slice(None), None)]
            if target.paged:
                held = mapping.token_span(source, *load.ticket.spans[target.group])
                wanted = mapping.token_span(target, span.first, len(span.blocks))
                runs = list(mapping.token_runs(source, held, target, wanted))
                if unfilled := _unfilled(blocks, target.shape[TOKEN_AXIS], held, wanted):
                    gaps.append((index, unfilled))
            for run in runs:
                filled = blocks[run.targets]
                for rank, share in shares:
                    cuts = [(target.rank_axis, share), (TOKEN_AXIS, run.cut)]
                    shape, slices = _sliced(target.shape, cuts)
                    part = Part(caches[index], filled, remote=index, select=run.sources, **slices)
                    parts.setdefault(rank, []).append(part)
                    nbytes += len(filled) * math.prod(shape) * self._cell_bytes[index]
        return Plan(parts, nbytes, gaps)


def _unfilled(blocks: Any, size: int, held: range, wanted: range) -> list[int]:
    if held.start <= wanted.start and held.stop >= wanted.stop:
        return []
    head = -(-max(held.start - wanted.start, 0) // size)
    tail = max(held.stop - wanted.start, 0) // size
    return [*blocks[:head].tolist(), *blocks[tail:].tolist()]


def _sliced(
    block: tuple[int, ...], cuts: list[tuple[int, Cut | None]]
) -> tuple[Sequence[int], dict[str, Any]]:
    """The shape that the cuts leave of a block, and Part's arguments for them."""
    shape, local, remote = list(block), [slice(None)] * len(block), [slice(None)] * len(block)
    slices = {}
    for axis, cut in cuts:
        if cut is not None:
            shape[axis] = cut.length
            local[axis] = slice(cut.target, cut.target + cut.length)
            remote[axis] = slice(cut.source, cut.source + cut.length)
            slices = {"local_slice": tuple(local), "remote_slice": tuple(remote)}
    return shape, slices
