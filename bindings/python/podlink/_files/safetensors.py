"""The .safetensors format: the size of a header, that header in JSON, and the arrays' bytes."""

import json
from typing import IO, Any

import numpy as np

from podlink._dlpack import dtypes
from podlink._ffi.native import invalid
from podlink._files.stored import Header, read_exactly

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_NATIVE = {
    "BOOL": "?",
    "C64": "<c8",
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
}
_EXTENDED = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def may_start(start: bytes) -> bool:
    """The format has no magic string, but its header is an object of less than 4 GiB."""
    return start[4:8] == bytes(4) and start[8:].lstrip()[:1] == b"{"


def read_headers(stream: IO[bytes], size: int) -> tuple[dict[str, tuple[Header, int]], int]:
    """Each array's header and offset in the file, in the order of their names, and where they end.

    Damage raises anything but an Error.
    """
    stream.seek(0)
    length = int.from_bytes(read_exactly(stream, 8), "little")
    if length > MAX_HEADER_BYTES:
        raise invalid(f"its header has {length} bytes, but the limit is {MAX_HEADER_BYTES}")
    described = json.loads(read_exactly(stream, length).decode(), object_pairs_hook=_without_twins)
    described.pop("__metadata__", None)
    arrays = {name: _describe(name, described[name]) for name in sorted(described)}
    start, reached = 8 + length, 0
    # With no checksum, that the arrays follow one another is the one sign of sound offsets.
    for name, (_, first, last) in sorted(arrays.items(), key=lambda item: item[1][1:]):
        if first != reached:
            raise ValueError(f"its array {name!r} starts at {first}, and not at {reached}")
        reached = last
    if start + reached > size:
        raise EOFError(f"it lacks {start + reached - size} bytes")
    return {name: (h, start + first) for name, (h, first, _) in arrays.items()}, start + reached


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"its header has {key!r} twice")
        fields[key] = value
    return fields


def _describe(name: str, fields: object) -> tuple[Header, int, int]:
    match fields:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [first, last]} if (
            all(type(number) is int and number >= 0 for number in (*shape, first, last))
            and first <= last
        ):
            header = _header(kind, tuple(shape))
            if header.nbytes != last - first and not header.obstacle:
                raise ValueError(
                    f"its array {name!r} has {last - first} bytes, but {kind} of shape {shape}"
                    f" takes {header.nbytes}"
                )
            return header, first, last
    raise ValueError(f"its array {name!r} is described as {fields!r:.100}")


def _header(kind: str, shape: tuple[int, ...]) -> Header:
    if kind in _NATIVE:
        return Header(np.dtype(_NATIVE[kind]), shape)
    if kind not in _EXTENDED:
        obstacle = f"has the type {kind!r:.40}, which podlink does not know"
        return Header(np.dtype("u1"), shape, obstacle=obstacle)
    if (dtype := dtypes.ml_dtype(_EXTENDED[kind])) is not None:
        return Header(dtype, shape)
    code = dtypes.parse(_EXTENDED[kind])
    return Header(dtypes.bits_dtype(code), shape, bits_of=code)
