"""The .npy format. NumPy's own reader maps the file, and loses the types of ml_dtypes."""

import ast
import re
from typing import IO, Any

import numpy as np

from podlink._dlpack import dtypes
from podlink._ffi.native import invalid
from podlink._files.stored import Header, read_exactly

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 2 << 20

# How NumPy writes those types of ml_dtypes that can be told apart. Its own raw bytes are "|V2".
_ML_DTYPES = {"<V2": "bfloat16", "<f1": "float8_e5m2", "<c4": "complex32"}


def read_header(stream: IO[bytes]) -> Header:
    """Reads what follows the magic string. Damage raises anything but an Error."""
    version, _ = read_exactly(stream, 2)
    if version not in (1, 2, 3):
        raise invalid(f"it has version {version} of the .npy format, but podlink knows 1 to 3")
    size = int.from_bytes(read_exactly(stream, 2 if version == 1 else 4), "little")
    if size > MAX_HEADER_BYTES:
        raise invalid(
            f"its header has {size} bytes, but the limit is {MAX_HEADER_BYTES}; save so many fields"
            " as one more axis"
        )
    text = read_exactly(stream, size).decode("utf-8" if version == 3 else "latin-1")
    try:
        fields = ast.literal_eval(text)
    except SyntaxError:
        fields = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text))  # from Python 2
    match fields:
        case {"descr": descr, "shape": tuple(shape), "fortran_order": bool(fortran_order)} if all(
            type(size) is int and size >= 0 for size in shape
        ):
            lost: list[str] = []
            dtype = np.lib.format.descr_to_dtype(_with_ml_dtypes(descr, lost))
            obstacle = "holds Python objects" if dtype.hasobject else ""
            return Header(dtype, shape, fortran_order, bool(lost), obstacle=obstacle)
    raise ValueError(f"its header is {text.strip()!r:.80}")


def _with_ml_dtypes(descr: Any, lost: list[str]) -> Any:
    if isinstance(descr, list):
        return [
            (name, _with_ml_dtypes(field, lost) if name else field, *shape)  # padding has no name
            for name, field, *shape in descr
        ]
    if descr in _ML_DTYPES and dtypes.ml_dtype(_ML_DTYPES[descr]) is not None:
        return _ML_DTYPES[descr]
    if descr in _ML_DTYPES or descr[:2] in ("<V", ">V"):
        lost.append(descr)
        return f"|V{descr[2:]}"
    return descr
