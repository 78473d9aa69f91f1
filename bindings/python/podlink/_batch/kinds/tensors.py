"""The frameworks' tensors."""

from typing import Any

from podlink._batch.kind import Kind, Split, derived_from, library
from podlink._dlpack import to_torch


def _split_torch(tensor: Any, exact: bool) -> Split:
    return (tensor.requires_grad or None, tensor) if exact else None


def _join_torch(requires_grad: Any, array: Any) -> Any:
    tensor = to_torch(library("torch", "torch.Tensor"), array)
    return tensor.requires_grad_() if requires_grad else tensor


KINDS = [Kind("torch.Tensor", derived_from("torch", "Tensor"), _split_torch, _join_torch)]
