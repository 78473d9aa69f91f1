"""The frameworks' dense tensors when they are sent exactly, and the small types around them."""

import sys
from typing import Any

import numpy as np

from podlink._batch import instances
from podlink._batch.kind import (
    Convert,
    Kind,
    Split,
    derived_from,
    expect,
    if_exact,
    lacking,
    library,
    one_of,
    only,
    whole,
)
from podlink._batch.kinds import nested, sparse
from podlink._batch.kinds.classes import not_loaded
from podlink._dlpack import to_torch
from podlink._dlpack.frameworks import loaded_class, on_device

_RNN = "torch.nn.utils.rnn"


def is_dense(tensor: Any) -> bool:
    return not tensor.is_nested and tensor.layout is sys.modules["torch"].strided


def _is_thin_subclass(cls: Any, torch: Any) -> bool:
    """One that adds only methods and attributes, as Parameter and torchvision's Image do."""
    return (
        cls is not torch.Tensor
        and issubclass(cls, torch.Tensor)
        and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not hasattr(cls, "__del__")
    )


def _has_channels_last(tensor: Any, torch: Any) -> bool:
    return not tensor.is_contiguous() and (
        tensor.is_contiguous(memory_format=torch.channels_last)
        or tensor.is_contiguous(memory_format=torch.channels_last_3d)
    )


def _split_torch(tensor: Any, exact: bool) -> Split:
    torch, cls = sys.modules["torch"], type(tensor)
    if is_dense(tensor):
        if not exact:
            return None
        if cls is torch.Tensor and _has_channels_last(tensor, torch):
            return ["channels_last", tensor.requires_grad], tensor.detach().movedim(1, -1)
        if not _is_thin_subclass(cls, torch):
            return ["dense", True] if tensor.requires_grad else None, tensor
        parts = {"data": torch.Tensor._make_subclass(torch.Tensor, tensor), **vars(tensor)}
        return ["subclass", tensor.requires_grad, instances.name_of(cls)], parts
    if not tensor.is_cpu:
        raise on_device(tensor.device)
    if tensor.is_nested:
        return ["nested", tensor.requires_grad], nested.split_torch(torch, tensor.detach())
    return ["sparse", tensor.requires_grad], sparse.split_torch(torch, tensor.detach())


def _join_torch(detail: Any, parts: Any) -> Any:
    torch = library("torch", "torch.Tensor")
    match detail:
        case None | ["dense", _]:
            if (tensor := to_torch(torch, parts)) is None:
                raise lacking(f"tensor of dtype {parts.dtype}", "this PyTorch lacks that type")
        case ["channels_last", _]:
            tensor = parts.movedim(-1, 1)
        case ["nested", _]:
            tensor = nested.join_torch(torch, parts)
        case ["sparse", _]:
            tensor = sparse.join_torch(torch, parts)
        case ["subclass", _, str(name)]:
            if (cls := instances.find(name)) is None or not _is_thin_subclass(cls, torch):
                raise not_loaded(name)
            tensor = torch.Tensor._make_subclass(cls, parts.pop("data"))
            vars(tensor).update(parts)
        case _:
            raise ValueError(f"{detail!r:.80} is no form of tensor")
    return tensor.requires_grad_() if detail and detail[1] else tensor


def dress_as(original: Any, tensor: Any) -> Any:
    """Gives a copy of a dense torch tensor the class and the attributes of the original."""
    torch = sys.modules["torch"]
    if type(original) is not torch.Tensor:
        tensor = torch.Tensor._make_subclass(type(original), tensor)
        vars(tensor).update(vars(original))
    return tensor.requires_grad_() if original.requires_grad else tensor


def _join_dtype(name: Any) -> Any:
    torch = library("torch", "torch.dtype")
    return expect(vars(torch).get(name), torch.dtype)


def _join_device(name: Any) -> Any:
    return library("torch", "torch.device").device(expect(name, str))


def is_object_array(array: Any) -> bool:
    """Whether it holds objects, and cannot be a string tensor."""
    return array.dtype.kind == "O" and not any(
        all(isinstance(item, text) for item in array.flat) for text in (str, bytes)
    )


def _join_objects(shape: Any, items: Any) -> Any:
    return np.fromiter(expect(items, list), object, len(items)).reshape(shape)


# An array is a plain form, so no class leads to this one.
OBJECT_ARRAY = Kind(
    "numpy.objects", only(), lambda array, _: (array.shape, list(array.flat)), _join_objects
)


def _join_size(_: Any, sizes: Any) -> Any:
    torch = sys.modules.get("torch")
    return torch.Size(sizes) if torch else sizes


def _join_packed(_: Any, parts: Any) -> Any:
    data, sizes, _order, _inverse = parts
    steps = np.asarray(sizes)
    if steps.ndim != 1 or (np.diff(steps, append=1) > 0).any() or sum(steps.tolist()) != len(data):
        raise ValueError(f"a PackedSequence's batch_sizes do not describe its {len(data)} rows")
    cls = loaded_class(_RNN, "PackedSequence")
    return tuple.__new__(cls, parts) if cls else parts


def _remake_packed(packed: Any, convert: Convert) -> Any:
    """torch wants batch_sizes in the host, wherever the rest is."""
    data, sizes, *orders = packed
    parts = (convert(data), sys.modules["torch"].as_tensor(sizes), *map(convert, orders))
    return tuple.__new__(type(packed), parts)


def _join_tensorflow(_: Any, array: Any) -> Any:
    tf, array = library("tensorflow", "tf.Tensor"), np.asarray(array)
    return tf.convert_to_tensor(array, tf.string if array.dtype == object else array.dtype)


def _join_jax(_: Any, array: Any) -> Any:
    joined = library("jax", "jax.Array").numpy.asarray(np.asarray(array))
    if joined.dtype != array.dtype:
        raise lacking(f"jax.Array of {array.dtype}", "JAX would narrow it here; set jax_enable_x64")
    return joined


def _numpy_subclass(cls: type) -> Kind:
    return Kind(
        f"numpy.{cls.__name__}",
        one_of("numpy", cls.__name__),
        if_exact,
        lambda _, array: expect(array, np.ndarray).view(cls),
    )


def _join_encoding(state: Any) -> Any:
    encoding = library("tokenizers", "tokenizers.Encoding").Encoding()
    encoding.__setstate__(expect(state, bytes))  # JSON, which the library parses in Rust
    return encoding


KINDS = [
    Kind("torch.Tensor", derived_from("torch", "Tensor"), _split_torch, _join_torch),
    whole(
        "torch.dtype",
        one_of("torch", "dtype"),
        lambda dtype: str(dtype).removeprefix("torch."),
        _join_dtype,
    ),
    whole("torch.device", one_of("torch", "device"), str, _join_device),
    OBJECT_ARRAY,
    Kind("torch.Size", one_of("torch", "Size"), lambda size, _: (None, tuple(size)), _join_size),
    Kind(
        "torch.PackedSequence",
        one_of(_RNN, "PackedSequence"),
        lambda packed, _: (None, packed),
        _join_packed,
        _remake_packed,
    ),
    Kind("tf.Tensor", derived_from("tensorflow", "Tensor"), if_exact, _join_tensorflow),
    Kind("jax.Array", derived_from("jax", "Array"), if_exact, _join_jax),
    *map(_numpy_subclass, (np.matrix, np.recarray)),
    whole(
        "tokenizers.Encoding",
        one_of("tokenizers", "Encoding"),
        lambda encoding: encoding.__getstate__(),
        _join_encoding,
    ),
]
