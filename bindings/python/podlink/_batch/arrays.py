"""Finds the arrays in a received batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from podlink._dlpack import Tensor


def map_arrays(batch: Any, change: Callable[[Any], Any]) -> Any:
    """The batch with change(array) in place of each array. Other leaves stay as they are."""
    if isinstance(batch, (np.ndarray, Tensor)):
        return change(batch)
    if isinstance(batch, dict):
        return {key: map_arrays(value, change) for key, value in batch.items()}
    if isinstance(batch, (tuple, list)):
        return getattr(batch, "_make", type(batch))([map_arrays(item, change) for item in batch])
    return batch
