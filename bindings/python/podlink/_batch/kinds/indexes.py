"""Checks of a peer's indexes, which the libraries' kernels would follow without looking."""

from typing import Any

import numpy as np

from podlink._dlpack import NDArray


def integers(value: Any, what: str) -> NDArray:
    array = np.asarray(value)
    if array.dtype.kind != "i" or not array.ndim:
        raise ValueError(f"{what} have dtype {array.dtype} and shape {array.shape}")
    return array


def check_range(value: Any, end: int, what: str) -> None:
    array = integers(value, what)
    if array.size and not 0 <= int(array.min()) <= int(array.max()) < end:
        raise ValueError(f"{what} are not all from 0 to {end - 1}")


def check_offsets(value: Any, items: int, what: str) -> None:
    """Along the last axis, they must cut that many items into runs."""
    array = integers(value, what)
    if (
        not array.shape[-1]
        or array[..., 0].any()
        or (array[..., -1] != items).any()
        or (array[..., 1:] < array[..., :-1]).any()
    ):
        raise ValueError(f"{what} do not rise from 0 to {items}")
