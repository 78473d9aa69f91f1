"""Memory that a script names by address, and copies within this process."""

import bisect
import os
import types
from collections.abc import Sequence

import numpy as np

from podlink._dlpack import NDArray
from podlink.llm_datadist._descriptions import Geometry
from podlink.llm_datadist._status import invalid

# Rows up to this size are gathered many at a time, which costs less than a statement for each.
_SMALL_ROW_BYTES = 16 << 10
_GATHERED_BYTES = 256 << 10


def _spans(needed: bytes) -> list[list[int]]:
    spans: list[list[int]] = []
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            bounds, rights, _ = line.split(maxsplit=2)
            if rights.startswith(needed):
                start, end = (int(bound, 16) for bound in bounds.split(b"-"))
                if spans and start <= spans[-1][1]:
                    spans[-1][1] = max(end, spans[-1][1])
                else:
                    spans.append([start, end])
    return spans


def _can_read(data: NDArray) -> bool:
    """A driver's mapping may look writable and still fault. The kernel says so with no signal."""
    out, into = os.pipe()
    try:
        return os.writev(into, [data[:1].data, data[-1:].data]) == 2
    except OSError:
        return False
    finally:
        os.close(out)
        os.close(into)


def _bytes_at(address: int, size: int) -> NDArray:
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def host_bytes(addresses: Sequence[int], size: int, writable: bool = True) -> list[NDArray]:
    """The `size` bytes at each address, in place. It refuses what is not host memory."""
    spans, found = _spans(b"rw" if writable else b"r"), []
    for index, address in enumerate(addresses):
        at = bisect.bisect_right(spans, address, key=lambda span: span[0]) - 1
        mapped = at >= 0 and address + size <= spans[at][1]
        if not (mapped and _can_read(data := _bytes_at(address, size))):
            rights = "readable and writable" if writable else "readable"
            raise invalid(
                f"the {size} bytes of tensor {index} at {address:#x} are not {rights}"
                " host memory; podlink cannot reach an NPU's, so pass a CPU tensor's address"
            )
        found.append(data)
    return found


def as_rows(tensors: Sequence[NDArray], geometry: Geometry) -> list[NDArray]:
    """Each tensor of bytes as rows."""
    _, rows, row_bytes, _ = geometry
    return [tensor[: rows * row_bytes].reshape(rows, row_bytes) for tensor in tensors]


def check_rows(rows: Sequence[int], geometry: Geometry, name: str) -> None:
    if rows and (highest := max(rows)) >= geometry.rows:
        raise invalid(f"{name} {highest} is out of range: the cache has {geometry.rows}")


def copy_rows(
    source: NDArray, from_rows: Sequence[int], destination: NDArray, to_rows: Sequence[int]
) -> None:
    """Copies rows of one tensor to another."""
    row_bytes = max(1, source.shape[1])
    if np.may_share_memory(source, destination):  # each row must be read before any is written
        destination[to_rows] = source[from_rows]
    elif row_bytes > _SMALL_ROW_BYTES:
        for one, other in zip(from_rows, to_rows, strict=True):
            destination[other] = source[one]
    else:
        step = _GATHERED_BYTES // row_bytes
        for at in range(0, len(to_rows), step):
            destination[to_rows[at : at + step]] = source[from_rows[at : at + step]]
