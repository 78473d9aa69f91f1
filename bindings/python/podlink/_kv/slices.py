"""Converts NumPy's slices for C."""

import operator
import struct
from typing import Any

from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import invalid

_SLICE = struct.Struct("qqqi4x")  # PodlinkSlice
_RANGE, _INDEX, _ELLIPSIS = range(3)
_FAR = 2**63 - 1


def slice_list(given: object, name: str) -> tuple[bytes, int]:
    """Returns an index such as np.s_[0:2, :16] as an array of PodlinkSlice, and its length."""
    axes = given if isinstance(given, tuple) else (given,)
    try:
        return b"".join(map(_slice, axes)), len(axes)
    except (TypeError, ValueError) as error:
        if is_interrupt(error):
            raise
        raise invalid(
            f"{name} must be slices, integers and an ellipsis, as from np.s_[0:2, :16], not"
            f" {given!r}: {error}"
        ) from None


def _slice(axis: Any) -> bytes:
    if axis is Ellipsis:
        return _SLICE.pack(0, 0, 0, _ELLIPSIS)
    if isinstance(axis, bool) or getattr(axis, "ndim", 0) > 0:
        raise TypeError("a mask or a list of indexes would make a copy")
    if not isinstance(axis, slice):
        return _SLICE.pack(_bounded(operator.index(axis), 0), 0, 0, _INDEX)
    if (step := _bounded(axis.step, 1)) == 0:
        raise ValueError("a step is 0")
    first, last = (0, _FAR) if step > 0 else (_FAR, -_FAR)
    return _SLICE.pack(_bounded(axis.start, first), _bounded(axis.stop, last), step, _RANGE)


def _bounded(value: Any, default: int) -> int:
    return default if value is None else max(-_FAR, min(operator.index(value), _FAR))
