"""Data sets for TensorFlow and Keras. `import podlink` alone does not import TensorFlow."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from podlink._ffi.native import invalid
from podlink.datasets import Dataset

__all__ = ["as_dataset"]


def as_dataset(data: Dataset, element_spec: Any = None) -> "tf.data.Dataset":
    """A tf.data.Dataset of whole batches, in which each iteration is a pass over `data`.

    `data` keeps the epoch and the position. A `tf.distribute` strategy does not shard it again.

    Args:
        element_spec: The batches' `tf.TensorSpec`s, in their structure. By default one batch is
            looked at, and the others may differ from it only in their first dimension.
    """
    if not isinstance(data, Dataset):
        raise invalid(f"data must come from Node.dataset, and is a {type(data).__name__}")
    if element_spec is None:
        element_spec = tf.nest.map_structure(_spec_of, _as_element(_peek(data)))

    def one_pass() -> Iterator[Any]:
        return map(_as_element, data)  # a generator would seem complete after an error

    dataset = tf.data.Dataset.from_generator(one_pass, output_signature=element_spec)
    with contextlib.suppress(TypeError):  # a stream may have no length
        dataset = _with_length(dataset, len(data))
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # podlink reads ahead already, and a state would count what tf.data had taken as learnt.
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def _peek(data: Dataset) -> Any:
    state = data.state_dict()
    try:
        for _ in range(2):  # a position at the end of an epoch gives an empty pass
            with contextlib.closing(iter(data)) as batches:
                for batch in batches:
                    return batch
    finally:
        data.load_state_dict(state)
    raise invalid("this rank has no batch to take the types from; give element_spec")


def _as_element(batch: Any) -> Any:
    """tf.data's structures are dicts and tuples, and no lists."""
    if isinstance(batch, Mapping):
        return {key: _as_element(value) for key, value in batch.items()}
    if _is_plain(batch):
        array = np.array(batch)
        return np.array(batch, object) if array.dtype.kind in "SU" else array  # keeps final NULs
    if isinstance(batch, (tuple, list)):
        return getattr(batch, "_make", tuple)(map(_as_element, batch))
    return batch


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return isinstance(value, (int, float, str, bytes))


def _spec_of(value: Any) -> Any:
    if isinstance(value, (tf.RaggedTensor, tf.SparseTensor)):
        shape = [None] * value.shape.rank
        if isinstance(value, tf.SparseTensor):
            return tf.SparseTensorSpec(shape, value.dtype)
        return tf.RaggedTensorSpec(shape, value.dtype, value.ragged_rank, value.row_splits.dtype)
    tensor = tf.convert_to_tensor(value)
    return tf.TensorSpec([None, *tensor.shape[1:]] if tensor.shape.rank else [], tensor.dtype)


def _with_length(dataset: Any, length: int) -> Any:
    """Declares the length of a whole pass. `assert_cardinality` would refuse a resumed one.

    Without a length, Keras would cut every epoch to the size of the first.
    """
    endless_nothing = dataset.take(0).filter(lambda *_: True).repeat()
    return dataset.concatenate(endless_nothing).take(length)
