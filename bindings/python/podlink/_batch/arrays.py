"""Finds the arrays in a received batch."""

from typing import Any

import numpy as np

from podlink._batch import registry
from podlink._batch.kind import Convert
from podlink._dlpack import Tensor

_SCALARS = frozenset((bool, int, float, str, bytes, type(None)))


def map_arrays(batch: Any, change: Convert, leaves: Any = (np.ndarray, Tensor)) -> Any:
    """The batch with change(array) in place of each instance of `leaves`.

    Containers keep their types. Other leaves, and whole values such as images, stay as they are.
    """
    if isinstance(batch, leaves):
        return change(batch)
    cls: type = type(batch)
    if cls in _SCALARS:
        return batch
    if cls is dict:
        return {key: map_arrays(value, change, leaves) for key, value in batch.items()}
    if cls is not list and cls is not tuple and (kind := registry.kind_of(cls)):
        if kind.remake is None:
            return batch
        return kind.remake(batch, lambda part: map_arrays(part, change, leaves))
    if isinstance(batch, (tuple, list)):
        return getattr(cls, "_make", cls)([map_arrays(item, change, leaves) for item in batch])
    return batch
