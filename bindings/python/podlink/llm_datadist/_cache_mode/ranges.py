"""Turns rows and blocks into the byte ranges of a KV transfer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from podlink._dlpack import NDArray
from podlink.llm_datadist._checks import layers_of
from podlink.llm_datadist._descriptions import Geometry
from podlink.llm_datadist._memory import check_rows
from podlink.llm_datadist._status import require


class Shape(NamedTuple):
    """What a transfer copies in each tensor.

    With both lists it is blocks. With only destination blocks it is a row, spread over them.
    With neither it is `size` bytes of a row.
    """

    source_blocks: Sequence[int] = ()
    destination_blocks: Sequence[int] = ()
    size: int = 0


def _offsets(rows: Sequence[int], geometry: Geometry, name: str) -> NDArray:
    check_rows(rows, geometry, name)
    return np.array(rows, np.int64) * geometry.row_bytes


def byte_ranges(
    shape: Shape, source: Geometry, source_row: int, destination: Geometry, destination_row: int
) -> NDArray:
    """Rows of source offset, destination offset and bytes."""
    block = destination.row_bytes
    if not shape.destination_blocks:
        require(
            shape.size <= min(source.row_bytes, block),
            f"{shape.size} bytes do not fit: a row has {source.row_bytes} in the source, and"
            f" {block} in the destination",
        )
        start = _offsets([source_row], source, "source row")
        to = _offsets([destination_row], destination, "destination row")
        return np.column_stack([start, to, [shape.size]])

    to = _offsets(shape.destination_blocks, destination, "destination block")
    if shape.source_blocks:
        require(
            source.row_bytes == block,
            f"a block has {source.row_bytes} bytes in the source, but {block} in the destination",
        )
        start = _offsets(shape.source_blocks, source, "source block")
        return np.column_stack([start, to, np.full(len(to), block)])

    within = np.arange(len(to)) * block
    require(
        within[-1] < source.row_bytes,
        f"a row of {source.row_bytes} bytes does not reach the last of {len(to)} blocks of {block}",
    )
    start = _offsets([source_row], source, "source row")
    return np.column_stack([start + within, to, np.minimum(block, source.row_bytes - within)])


class Layers(NamedTuple):
    """The layers of a transfer. None is all."""

    source: range | None
    destination: range | None
    tensors_each: int

    def tensors(self, side: str, geometry: Geometry) -> range:
        """Those of the "src" or the "dst"."""
        if self.source is None and self.destination is None:
            return range(geometry.tensors)
        given = self.source if side == "src" else self.destination
        layers = layers_of(geometry.tensors, given, self.tensors_each, f"{side}_layer_range")
        return range(layers.start * self.tensors_each, layers.stop * self.tensors_each)

    def pair(self, source: Geometry, destination: Geometry) -> tuple[range, range]:
        pair = self.tensors("src", source), self.tensors("dst", destination)
        require(
            len(pair[0]) == len(pair[1]),
            f"there are {len(pair[0])} source tensors, but {len(pair[1])} destination tensors",
        )
        return pair
