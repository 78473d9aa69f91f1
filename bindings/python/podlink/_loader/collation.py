"""Keeps torch's default_collate from making a file of shared memory for each batch in a worker."""

from typing import Any

import torch
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map


def _stack(batch: Any, *, collate_fn_map: Any = None) -> Any:
    if batch[0].is_nested or batch[0].layout != torch.strided:
        return collate_tensor_fn(batch, collate_fn_map=collate_fn_map)  # for its errors
    return torch.stack(batch)


def use_plain_memory() -> None:
    _replace(collate_tensor_fn, _stack)


def use_shared_memory() -> None:
    _replace(_stack, collate_tensor_fn)


def _replace(old: object, new: object) -> None:
    if default_collate_fn_map.get(torch.Tensor) is old:  # and not a function of the user's
        default_collate_fn_map[torch.Tensor] = new
