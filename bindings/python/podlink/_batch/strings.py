"""String tensors, to and from NumPy's arrays of bytes and text. docs/batches.md has the format."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from podlink._dlpack import NDArray, dtypes, type_name
from podlink._ffi.native import invalid

TEXT = "text"
_MISSING = b"\xff"  # no UTF-8 has this byte
_END = np.dtype(np.uint64)


def pack(array: NDArray) -> tuple[NDArray, tuple[Any, ...] | None]:
    """A string tensor's data, and for text the description that text_reader takes."""
    items = array.ravel().tolist()
    description = _describe(array.dtype) if array.dtype.kind == "T" else _describe_objects(items)
    if description:
        items = [
            item.encode(errors="surrogatepass") if isinstance(item, str) else _MISSING
            for item in items
        ]
    ends = np.fromiter(map(len, items), _END, len(items)).cumsum()
    return np.frombuffer(b"".join([ends.tobytes(), *items]), np.uint8), description


def _describe_objects(items: list[Any]) -> tuple[Any, ...] | None:
    kinds = set(map(type, items))
    if all(issubclass(kind, bytes) for kind in kinds):
        return None
    if all(issubclass(kind, str) for kind in kinds):
        return (TEXT,)
    names = ", ".join(sorted(map(type_name, kinds)))
    raise invalid(
        f"an array of dtype object must hold only bytes or only str, since nothing is pickled, but"
        f" this one holds {names:.200}; convert it to numbers or strings"
    )


def _describe(dtype: Any) -> tuple[Any, ...]:
    if not hasattr(dtype, "na_object"):
        return (TEXT, dtype.coerce)
    missing = dtype.na_object
    if isinstance(missing, float) and math.isnan(missing):
        return (TEXT, dtype.coerce, ("nan",))
    if missing is None or isinstance(missing, str):
        return (TEXT, dtype.coerce, missing)
    raise invalid(
        f"a StringDType's na_object must be None, NaN or a str, since nothing is pickled, but it is"
        f" {missing!r:.80}; convert the array with .astype(StringDType(na_object=None))"
    )


def unpack(data: memoryview, shape: tuple[int, ...]) -> NDArray:
    """A copy of a string tensor's items, as an array of bytes objects."""
    ends = np.frombuffer(data, _END, math.prod(shape))
    text = data[ends.nbytes :].tobytes()
    spans = itertools.pairwise([0, *ends.tolist()])
    return np.array([text[start:end] for start, end in spans], object).reshape(shape)


def text_reader(description: list[Any]) -> Callable[[NDArray], NDArray]:
    """A function from unpack's result to the text that was sent. The description is not trusted."""
    options: dict[str, Any]
    match description:
        case [_]:
            options = {}
        case [_, bool(coerce)]:
            options = {"coerce": coerce}
        case [_, bool(coerce), None | str() | ["nan"] as missing]:
            options = {"coerce": coerce, "na_object": np.nan if missing == ["nan"] else missing}
        case _:
            raise ValueError(f"{description!r:.80} is not a dtype")
    # Before NumPy 2, text is held in objects.
    string_dtype = getattr(np.dtypes, "StringDType", None)
    dtype: dtypes.DType = string_dtype(**options) if options and string_dtype else np.dtype(object)

    def read(array: NDArray) -> NDArray:
        items = [
            options["na_object"]
            if item == _MISSING and "na_object" in options
            else item.decode(errors="surrogatepass")
            for item in array.ravel().tolist()
        ]
        return np.array(items, dtype).reshape(array.shape)

    return read
