"""Where torch's default_collate stacks tensors in a worker.

By itself it would make a file of shared memory for each, and the kernel would clear its pages.
"""

import functools
from typing import Any

import torch
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from podlink._batch.shared import gather

_GATHERED_BYTES = 512 << 10  # a smaller batch is cheaper to stack in the cache, and copy


def _are_alike_in_memory(batch: Any) -> bool:
    """Whether the tensors' bytes, end to end, are those of their stack."""
    dtype, shape = batch[0].dtype, batch[0].shape
    return all(
        type(each) is torch.Tensor
        and each.is_cpu
        and each.layout is torch.strided
        and not (each.is_nested or each.requires_grad or each.is_conj() or each.is_neg())
        and each.dtype is dtype
        and each.shape == shape
        and each.is_contiguous()
        and each.data_ptr()
        for each in batch
    )


def _stack(served: int, batch: Any, *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if first.is_nested or first.layout is not torch.strided:
        return collate_tensor_fn(batch, collate_fn_map=collate_fn_map)  # for its errors
    if type(first) is not torch.Tensor or first.is_quantized:
        return torch.stack(batch)
    shape, nbytes = (len(batch), *first.shape), first.nbytes
    if served and len(batch) * nbytes >= _GATHERED_BYTES and _are_alike_in_memory(batch):
        gathered = gather(served, map(torch.Tensor.data_ptr, batch), nbytes)
        return torch.frombuffer(gathered, dtype=first.dtype).view(shape)
    return torch.stack(batch, out=first.new_empty(shape))  # torch's workers keep the first dtype


def take_over(served: int = 0) -> None:
    """Uses plain memory, or the pool of a served data set. A function of the user's is left."""
    give_back()  # a forked process may have its parent's
    if default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = functools.partial(_stack, served)


def give_back() -> None:
    if getattr(default_collate_fn_map.get(torch.Tensor), "func", None) is _stack:
        default_collate_fn_map[torch.Tensor] = collate_tensor_fn
