"""A cheap checksum of keys and batches, which shows whether a replay has repeated the original."""

import itertools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_ITEMS = 8  # of each container and array
_DEPTH = 4


def fold(digest: int, value: object) -> int:
    """The digest of a series with one more value. It is part of the stored state's format."""
    return zlib.crc32(ascii(_sample(value, _DEPTH)).encode(), digest)


def _sample(value: Any, depth: int) -> Any:
    if type(value) in (int, float, bool):
        return value
    if type(value) is list and depth and set(map(type, first := value[:_ITEMS])) == {int}:
        return first  # a short cut for a sampler's keys
    if isinstance(value, (str, bytes)):
        return value[:64], value[-64:]
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_meta:
            return None
        return _spread(value.reshape(-1)) if value.ndim else value.item()
    if isinstance(value, (np.ndarray, np.generic)):
        if value.dtype.hasobject:
            return None
        return _spread(value.reshape(-1)) if value.ndim else value.item()
    if isinstance(value, Mapping):
        value = value.values()
    elif not isinstance(value, (list, tuple, range)):
        return None
    return [_sample(item, depth - 1) for item in itertools.islice(value, _ITEMS if depth else 0)]


def _spread(flat: Any) -> Any:
    return flat[:: len(flat) // _ITEMS + 1].tolist()
