"""The sparse tensors of PyTorch, TensorFlow and SciPy."""

from typing import Any

import numpy as np

from podlink._batch.kind import Kind, Split, library, one_of, whole
from podlink._batch.kinds.indexes import check_offsets, check_range, integers

# The names of each compressed layout's offsets and indices.
_TORCH_INDEXES = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}
_SCIPY_CLASSES = [
    f"{form}_{interface}"
    for form in ("csr", "csc", "bsr", "coo", "dia", "lil", "dok")
    for interface in ("array", "matrix")
]


def split_torch(torch: Any, tensor: Any) -> dict[str, Any]:
    layout = str(tensor.layout).removeprefix("torch.")
    if tensor.layout is torch.sparse_coo:
        parts = {
            "indices": tensor._indices(),
            "values": tensor._values(),
            "coalesced": tensor.is_coalesced(),
        }
    elif layout in _TORCH_INDEXES:
        parts = {name: getattr(tensor, name)() for name in (*_TORCH_INDEXES[layout], "values")}
    else:
        raise ValueError(f"its layout is {tensor.layout}; use .to_dense()")
    return {**parts, "shape": tuple(tensor.shape), "layout": layout}


def join_torch(torch: Any, parts: Any) -> Any:
    layout, values, shape = parts["layout"], parts["values"], parts["shape"]
    options = {"device": "cpu", "check_invariants": True}
    if layout == "sparse_coo":
        coalesced = parts["coalesced"]
        return torch.sparse_coo_tensor(
            parts["indices"], values, shape, is_coalesced=coalesced, **options
        )
    offsets, indices = (parts[name] for name in _TORCH_INDEXES[layout])
    # torch's own check reads the indices at these offsets.
    check_offsets(offsets, indices.shape[-1], "a sparse tensor's offsets")
    return torch.sparse_compressed_tensor(
        offsets, indices, values, shape, layout=getattr(torch, layout), **options
    )


def _split_tensorflow(tensor: Any) -> dict[str, Any]:
    return {name: getattr(tensor, name) for name in ("indices", "values", "dense_shape")}


def _join_tensorflow(parts: Any) -> Any:
    tensor = library("tensorflow", "tf.SparseTensor").SparseTensor(**parts)
    indices, shape = np.asarray(tensor.indices), np.asarray(tensor.dense_shape).tolist()
    if min(shape, default=0) < 0:
        raise ValueError(f"a sparse tensor has the shape {shape}")
    for axis, size in enumerate(shape):
        check_range(indices[:, axis], size, "a sparse tensor's indices")
    return tensor


def _split_scipy(matrix: Any, exact: bool) -> Split:
    parts: dict[str, Any] = {"shape": tuple(map(int, matrix.shape))}
    if matrix.format in ("csr", "csc", "bsr"):
        used = matrix.indptr[-1]
        parts |= {"data": matrix.data[:used], "indices": matrix.indices[:used]}
        parts["indptr"] = matrix.indptr
    elif matrix.format == "dia":
        parts |= {"data": matrix.data, "offsets": matrix.offsets}
    else:
        coo = matrix.tocoo()
        parts |= {"data": coo.data, "coords": getattr(coo, "coords", None) or (coo.row, coo.col)}
    return type(matrix).__name__, parts


def _join_scipy(name: Any, parts: Any) -> Any:
    if name not in _SCIPY_CLASSES:
        raise ValueError(f"{name!r:.80} is no sparse class")
    scipy = library("scipy.sparse", f"scipy.sparse.{name}")
    form, shape, data = name[:3], parts["shape"], parts["data"]
    if form in ("csr", "csc", "bsr"):
        # Even the constructor follows these.
        check_offsets(parts["indptr"], len(data), "a sparse matrix's offsets")
        indices = integers(parts["indices"], "a sparse matrix's indices")
        matrix = getattr(scipy, name)((data, indices, parts["indptr"]), shape=shape)
        matrix.check_format(full_check=True)
        return matrix
    if form == "dia":
        offsets = integers(parts["offsets"], "a sparse matrix's diagonals")
        if offsets.size and max(-int(offsets.min()), int(offsets.max())) > max(*shape, 1 << 24):
            raise ValueError(f"a sparse matrix's diagonals lie far outside its shape, {shape}")
        return getattr(scipy, name)((data, offsets), shape=shape)
    for coordinates, size in zip(parts["coords"], shape, strict=True):
        check_range(coordinates, size, "a sparse matrix's indices")
    return getattr(scipy, f"coo{name[3:]}")((data, parts["coords"]), shape=shape).asformat(form)


KINDS = [
    whole(
        "tf.SparseTensor", one_of("tensorflow", "SparseTensor"), _split_tensorflow, _join_tensorflow
    ),
    Kind("scipy.sparse", one_of("scipy.sparse", *_SCIPY_CLASSES), _split_scipy, _join_scipy),
]
