"""Tensors whose rows differ in length: PyTorch's nested ones, and TensorFlow's ragged ones."""

import itertools
import math
import operator
from typing import Any

import numpy as np

from podlink._batch.kind import library, one_of, whole
from podlink._batch.kinds.indexes import check_offsets, check_range, integers


def split_torch(torch: Any, tensor: Any) -> dict[str, Any]:
    if tensor.layout is torch.jagged:
        return {
            "values": tensor.values(),
            "offsets": tensor.offsets(),
            "lengths": tensor.lengths(),
            "jagged_dim": tensor._ragged_idx,
        }
    rows = tensor.unbind()
    shapes = np.array([row.shape for row in rows], np.int64).reshape(len(rows), tensor.dim() - 1)
    flat = [row.reshape(-1) for row in rows] or [torch.empty(0, dtype=tensor.dtype, device="cpu")]
    return {"values": torch.cat(flat), "shapes": shapes}


def join_torch(torch: Any, parts: Any) -> Any:
    if "shapes" in parts:
        return _join_strided(torch, parts["values"], parts["shapes"])
    values, offsets, lengths = parts["values"], parts["offsets"], parts["lengths"]
    if not 1 <= (axis := parts["jagged_dim"]) <= values.dim():
        raise ValueError(f"a nested tensor is jagged along axis {axis}")
    items, starts = values.shape[axis - 1], integers(offsets, "a nested tensor's offsets")
    check_range(starts, items + 1, "a nested tensor's offsets")
    sizes = np.diff(starts) if lengths is None else integers(lengths, "a nested tensor's lengths")
    if sizes.shape != (len(starts) - 1,) or ((sizes < 0) | (sizes > items - starts[:-1])).any():
        raise ValueError(f"a nested tensor's rows do not lie within its {items} values")
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=axis)


def _join_strided(torch: Any, values: Any, shapes: Any) -> Any:
    check_range(shapes, 1 << 62, "a nested tensor's sizes")
    if not shapes.size:  # no rows, or rows of one number each
        if values.shape != (len(shapes),):
            raise ValueError(f"a nested tensor has {len(shapes)} rows of {values.shape} values")
        return torch.nested.nested_tensor(list(values), dtype=values.dtype, device="cpu")
    *starts, items = itertools.accumulate(map(math.prod, shapes.tolist()), initial=0)
    if values.shape != (items,):
        raise ValueError(f"a nested tensor's rows need {items} values, not {tuple(values.shape)}")
    strides = [
        list(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[::-1]
        for shape in shapes.tolist()
    ]
    tables = [torch.from_numpy(np.array(table, np.int64)) for table in (shapes, strides, starts)]
    return torch._nested_view_from_buffer(values, *tables)


def _split_ragged(tensor: Any) -> dict[str, Any]:
    uniform = tensor.uniform_row_length
    return {
        "values": tensor.values,
        "row_splits": tensor.row_splits,
        "uniform_row_length": None if uniform is None else int(uniform),
    }


def _join_ragged(parts: Any) -> Any:
    tf = library("tensorflow", "tf.RaggedTensor")
    values, splits, uniform = parts["values"], parts["row_splits"], parts["uniform_row_length"]
    items = int(values.nrows()) if isinstance(values, tf.RaggedTensor) else values.shape[0]
    check_offsets(splits, items, "a ragged tensor's row splits")
    if uniform is None:
        return tf.RaggedTensor.from_row_splits(values, splits, validate=False)
    if (np.diff(splits) != uniform).any() or uniform < 0:
        raise ValueError(f"a ragged tensor's rows do not all have {uniform} values")
    length, rows = (tf.constant(size, splits.dtype) for size in (uniform, len(splits) - 1))
    return tf.RaggedTensor.from_uniform_row_length(values, length, rows, validate=False)


KINDS = [
    whole("tf.RaggedTensor", one_of("tensorflow", "RaggedTensor"), _split_ragged, _join_ragged),
]
