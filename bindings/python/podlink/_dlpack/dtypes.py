"""Data types, between NumPy and the library.

A type's *code* is PodlinkDType as one integer: the kind in the low byte and the bits in the next.
A NumPy type that has none travels as OPAQUE bytes, with a description in the batch's structure.
"""

import functools
import importlib
import re
from typing import Any

import numpy as np

from podlink._ffi.native import invalid

DType = np.dtype[Any]


def _code(kind: int, bits: int) -> int:
    return kind | bits << 8


OPAQUE = _code(3, 8)
STRING = _code(128, 64)

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")

# The types that DLPack has and NumPy lacks, by their names in ml_dtypes and PyTorch.
EXTENDED = {
    _code(4, 16): "bfloat16",
    _code(5, 32): "complex32",
    **{_code(kind, 8): f"float8_{name}" for kind, name in enumerate(_FLOAT8, start=7)},
}
NATIVE: dict[int, DType] = {
    **{_code(0, bits): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{_code(1, bits): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{_code(2, bits): np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{_code(5, bits): np.dtype(f"complex{bits}") for bits in (64, 128)},
    _code(6, 8): np.dtype("bool"),
}
_CODES_BY_DTYPE = {dtype: code for code, dtype in NATIVE.items()}
_CODES_BY_NAME = {name: code for code, name in EXTENDED.items()}

_PLAIN = re.compile(r"[<>|][biufcmMSUV]\d{1,9}(\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])?")
_MAX_FIELD_DEPTH = 16


def _from_ml_dtypes(dtype: DType) -> bool:
    return dtype.type.__module__.startswith("ml_dtypes")


def code_of(dtype: DType) -> int:
    """The code of an array's type, which is OPAQUE if the library has no such type.

    Objects count as STRING, and are looked at only when they are packed.
    """
    if code := _CODES_BY_DTYPE.get(dtype):
        return code
    if dtype.kind in "OT":
        return STRING
    if dtype.hasobject:
        raise invalid(
            f"an array of dtype {dtype} holds Python objects in its fields, and nothing is pickled;"
            " send each field as an array"
        )
    if _from_ml_dtypes(dtype) and dtype.isnative:
        return _CODES_BY_NAME.get(dtype.name, OPAQUE)
    return OPAQUE


def parse(dtype: object) -> int:
    """The code of a type as users name it: "bfloat16", np.float16, torch.float16."""
    name = dtype if isinstance(dtype, str) else str(dtype)
    if name.startswith("torch."):
        dtype = name = name.removeprefix("torch.")
    if name in _CODES_BY_NAME:
        return _CODES_BY_NAME[name]
    try:
        code = code_of(np.dtype(dtype))  # type: ignore[call-overload]
    except (TypeError, ValueError):
        raise invalid(f"{dtype!r} is not a data type") from None
    if code in (OPAQUE, STRING):
        raise invalid(f"dtype {dtype!r} is not a number or bool in this machine's byte order")
    return code


def name_of(code: int) -> str:
    if code in NATIVE:
        return NATIVE[code].name
    return EXTENDED.get(code, f"dtype(code {code & 0xFF}, {code >> 8} bits)")


def bits_dtype(code: int) -> DType:
    """A NumPy type that holds the bits of one item."""
    bits = code >> 8
    return NATIVE.get(_code(1, bits), np.dtype(f"V{bits // 8}"))


@functools.lru_cache(maxsize=64)
def ml_dtype(name: str) -> DType | None:
    """The type of that name in ml_dtypes, if the package is installed and has it."""
    try:
        scalar = getattr(importlib.import_module("ml_dtypes"), name, None)
    except ImportError:
        return None
    return np.dtype(scalar) if isinstance(scalar, type) and issubclass(scalar, np.generic) else None


def describe(dtype: DType) -> Any:
    """Describes any type of fixed size in tuples, strings and integers."""
    if dtype.subdtype is not None:
        return ("items", describe(dtype.subdtype[0]), dtype.subdtype[1])
    if dtype.names is not None and dtype.fields is not None:
        fields: list[Any] = [(name, *dtype.fields[name]) for name in dtype.names]
        described = ((name, describe(field), *rest) for name, field, *rest in fields)
        return ("fields", dtype.itemsize, dtype.isalignedstruct, *described)
    if _from_ml_dtypes(dtype):
        return ("ml_dtypes", dtype.name, dtype.byteorder)
    if not _PLAIN.fullmatch(dtype.str) or dtype.type.__module__ != "numpy":
        raise invalid(f"dtype {dtype} is not one of NumPy's or of ml_dtypes")
    return dtype.str


def rebuild(description: Any, depth: int = 0) -> DType:
    """Undoes describe, on a description that is not trusted. No result holds objects."""
    match description:
        case _ if depth > _MAX_FIELD_DEPTH:
            raise ValueError(f"a dtype nests more than {_MAX_FIELD_DEPTH} deep")
        case str() if _PLAIN.fullmatch(description):
            return np.dtype(description)
        case ["items", item, list(shape)]:
            return np.dtype((rebuild(item, depth + 1), tuple(shape)))
        case ["fields", int(size), bool(aligned), *fields]:
            layout: Any = {
                "names": [field[0] for field in fields],
                "formats": [rebuild(field[1], depth + 1) for field in fields],
                "offsets": [field[2] for field in fields],
                "titles": [field[3] if len(field) > 3 else None for field in fields],
                "itemsize": size,
            }
            structured: DType = np.dtype(layout, align=aligned)
            return structured
        case ["ml_dtypes", str(name), "<" | ">" | "=" | "|" as order]:
            if (dtype := ml_dtype(name)) is None:
                raise ValueError(f"dtype {name!r} needs the ml_dtypes package")
            return dtype if order in "=|" else dtype.newbyteorder(order)
    raise ValueError(f"{description!r:.80} is not a dtype")
