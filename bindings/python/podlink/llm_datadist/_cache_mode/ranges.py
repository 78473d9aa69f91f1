"""Turns rows and blocks into the byte ranges of a KV transfer."""

import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from podlink._dlpack import NDArray
from podlink.llm_datadist._checks import layers_of, numbers
from podlink.llm_datadist._descriptions import Geometry
from podlink.llm_datadist._memory import check_rows
from podlink.llm_datadist._status import require


def block_numbers(blocks: Iterable[int] | None, name: str) -> NDArray:
    if type(blocks) is list:
        try:
            return np.frombuffer(array.array("Q", blocks), np.uint64)
        except (TypeError, OverflowError):
            pass  # the slow way says what is wrong
    return np.array(numbers(() if blocks is None else blocks, name), np.uint64)


def check_blocks(blocks: NDArray, geometry: Geometry, name: str) -> None:
    if blocks.size:
        check_rows([blocks.item(blocks.argmax())], geometry, name)


_NO_BLOCKS = block_numbers(None, "")


class Shape(NamedTuple):
    """What a transfer copies in each tensor.

    With both lists it is blocks. With only destination blocks it is a row, spread over them.
    With neither it is `size` bytes of a row.
    """

    source_blocks: NDArray = _NO_BLOCKS
    destination_blocks: NDArray = _NO_BLOCKS
    size: int = 0


def _offset(row: int, geometry: Geometry, name: str) -> int:
    check_rows([row], geometry, name)
    return row * geometry.row_bytes


def byte_ranges(
    shape: Shape, source: Geometry, source_row: int, destination: Geometry, destination_row: int
) -> NDArray:
    """Rows of source offset, destination offset and bytes."""
    block = destination.row_bytes
    if not (count := shape.destination_blocks.size):
        require(
            shape.size <= min(source.row_bytes, block),
            f"{shape.size} bytes do not fit: a row has {source.row_bytes} in the source, and"
            f" {block} in the destination",
        )
        start = _offset(source_row, source, "source row")
        to = _offset(destination_row, destination, "destination row")
        return np.array([[start, to, shape.size]], np.int64)

    check_blocks(shape.destination_blocks, destination, "destination block")
    ranges = np.empty((count, 3), np.int64)
    ranges[:, 1], ranges[:, 2] = shape.destination_blocks, 1
    if shape.source_blocks.size:
        require(
            source.row_bytes == block,
            f"a block has {source.row_bytes} bytes in the source, but {block} in the destination",
        )
        check_blocks(shape.source_blocks, source, "source block")
        ranges[:, 0] = shape.source_blocks
        return ranges * block

    rest = source.row_bytes - (count - 1) * block
    require(
        rest > 0,
        f"a row of {source.row_bytes} bytes does not reach the last of {count} blocks of {block}",
    )
    ranges[:, 0] = np.arange(count)
    ranges *= block
    ranges[:, 0] += _offset(source_row, source, "source row")
    ranges[-1, 2] = min(block, rest)
    return ranges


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
