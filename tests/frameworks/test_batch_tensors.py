"""The frameworks' tensors and containers come back as they were sent."""

import dataclasses

import jax
import numpy as np
import pytest
import tensorflow as tf
import tokenizers
import torch
from forging import malformed, tampered
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence
from transformers import BatchEncoding, BatchFeature, PreTrainedTokenizerFast
from transformers.modeling_outputs import SequenceClassifierOutput
from ways_in import as_an_argument, fed, through_library

from podlink._batch import exact
from podlink.torch import as_tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DENSE = torch.tensor([[0, 1.5, 0, 0], [2, 0, 0, 3]])


def back(value):
    return through_library(value)[0]


@dataclasses.dataclass(frozen=True)
class Pair:
    a: object
    b: object


class Boxes(torch.Tensor):
    pass


def test_tensors_arrive_as_arrays_unless_they_are_sent_exactly():
    sent = Pair([DENSE, DENSE.bfloat16(), DENSE[0, 1], DENSE[:0]], DENSE.numpy())
    assert all(isinstance(array, np.ndarray) for array in back(sent).a)
    got = fed(exact(sent))
    torch.testing.assert_close(got.a, sent.a, rtol=0, atol=0)
    assert type(got.b) is np.ndarray and type(as_tensors(got).b) is torch.Tensor


def test_exactly_with_channels_last():
    images = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    clips = torch.rand(2, 3, 4, 5, 6).to(memory_format=torch.channels_last_3d)
    for sent in images, clips:
        torch.testing.assert_close(back(exact(sent)), sent, check_stride=True, rtol=0, atol=0)


def test_exactly_with_arrays_of_objects():
    sent = np.array([[1, "a"], [None, [2.5]]], object).T
    got = back(exact(sent))
    assert got.dtype == object and got.tolist() == sent.tolist()
    ragged = back(exact(np.array([np.arange(1), np.arange(2)], object)))
    assert [row.tolist() for row in ragged] == [[0], [0, 1]]


def test_torchs_dtypes_and_devices():
    sent = [torch.bfloat16, torch.bool, torch.device("cpu"), torch.device("cuda:1")]
    assert back(sent) == sent


def test_exactly_with_subclasses_and_gradients():
    boxes = DENSE.as_subclass(Boxes)
    boxes.canvas = torch.Size([4, 4])
    sent = [boxes, torch.nn.Parameter(DENSE), DENSE.clone().requires_grad_()]
    got = back(exact(sent))
    assert [(type(x), x.requires_grad, x.tolist()) for x in got] == [
        (type(x), x.requires_grad, x.tolist()) for x in sent
    ]
    assert repr(got[0].canvas) == "torch.Size([4, 4])"


@pytest.mark.parametrize(
    "sent",
    [
        tf.constant([1.5], tf.bfloat16),
        tf.constant(["a"]),
        tf.constant([], tf.string),
        tf.constant(1),
        jax.numpy.ones(2, "bfloat16"),
    ],
    ids=repr,
)
def test_exactly_with_tensorflow_and_jax(sent):
    got = back(exact(sent))
    assert (type(got), repr(got)) == (type(sent), repr(sent))


@pytest.fixture(scope="module")
def encoded():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="?")
    return tokenizer(["a b", "b"] * 5, padding=True, return_tensors="pt")


def test_a_batch_encoding(encoded):
    got = fed(encoded)
    assert (type(got), type(got.input_ids), got.n_sequences) == (BatchEncoding, np.ndarray, 1)
    assert as_tensors(got).to("cpu").input_ids.equal(encoded.input_ids)
    got["labels"] = got.pop("input_ids")
    assert "input_ids" not in got
    with pytest.raises(ValueError, match="word_ids"):
        got.word_ids(1)
    got = fed(exact(encoded))
    assert got.input_ids.equal(encoded.input_ids) and got.word_ids(1) == [0, None]


def test_features_and_outputs():
    features, output = as_tensors(
        through_library(BatchFeature({"pixels": DENSE}), SequenceClassifierOutput(logits=DENSE))
    )
    assert type(features) is BatchFeature and features.pixels.equal(DENSE)
    assert type(output) is SequenceClassifierOutput and list(output) == ["logits"]
    assert output.loss is None and output.logits is output[0] and output.logits.equal(DENSE)


def test_a_packed_sequence():
    sent = pack_sequence([DENSE[0, :2], DENSE[1]], enforce_sorted=False)
    assert type(back(sent).batch_sizes) is np.ndarray
    for got in as_tensors(back(sent)), back(exact(sent)):
        assert type(got) is PackedSequence
        torch.testing.assert_close(pad_packed_sequence(got), pad_packed_sequence(sent))
    with malformed("batch_sizes"):
        back(sent._replace(batch_sizes=torch.tensor([9, 1])))


@pytest.mark.parametrize(
    "sent",
    [
        DENSE.to_sparse(),
        DENSE.bfloat16().to_sparse(1),
        (DENSE * 0).to_sparse(),
        torch.sparse_coo_tensor([[1, 1]], [1, 2], (3,), check_invariants=True),
        DENSE.to_sparse_csr(),
        (DENSE * 0).to_sparse_csr(),
        DENSE.to_sparse_csc(),
        DENSE.to_sparse_bsr((1, 2)),
        DENSE.to_sparse_bsc((1, 2)),
        torch.stack([DENSE, DENSE]).to_sparse_csr(),
    ],
    ids=lambda tensor: str(tensor.layout),
)
def test_a_sparse_torch_tensor(sent):
    got = as_tensors(as_an_argument(sent))
    assert repr(got) == repr(sent) and got.to_dense().equal(sent.to_dense())
    assert sent.layout != torch.sparse_coo or got.is_coalesced() == sent.is_coalesced()


def nested(*rows, **options):
    return torch.nested.nested_tensor(list(rows), **options)


JAGGED = nested(DENSE, DENSE[:1], DENSE[:0], layout=torch.jagged)


@pytest.mark.parametrize(
    "sent",
    [
        nested(DENSE, DENSE[:1, :3], DENSE[:0]),
        nested(DENSE, DENSE[:1]).transpose(1, 2),
        nested(DENSE[0, 0], DENSE[0, 1]),
        nested(),
        JAGGED,
        JAGGED.transpose(1, 2),
        torch.nested.narrow(DENSE, 1, torch.tensor([1, 0]), torch.tensor([2, 1]), torch.jagged),
    ],
    ids=range(7),
)
def test_a_nested_tensor(sent):
    got = as_tensors(fed(sent))
    assert (got.is_nested, got.layout, got.dtype) == (True, sent.layout, sent.dtype)
    torch.testing.assert_close(got.unbind(), sent.unbind(), rtol=0, atol=0)


RAGGED = tf.ragged.constant([[1, 2], [], [3]])
SPARSE = tf.sparse.from_dense(DENSE.numpy())


@pytest.mark.parametrize(
    "sent",
    [
        RAGGED,
        RAGGED[:0],
        RAGGED.with_row_splits_dtype(tf.int32),
        tf.ragged.constant([[["a"], []], [["b", "c"]]]),
        tf.RaggedTensor.from_uniform_row_length(RAGGED, 3),
        tf.RaggedTensor.from_row_lengths(DENSE.numpy(), [2, 0]),
    ],
    ids=range(6),
)
def test_a_ragged_tensor(sent):
    got = fed(sent)
    assert tf.type_spec_from_value(got) == tf.type_spec_from_value(sent)
    assert got.to_list() == sent.to_list()


@pytest.mark.parametrize(
    "sent", [SPARSE, tf.sparse.from_dense(["", "a"]), tf.sparse.from_dense([0])], ids=range(3)
)
def test_a_sparse_tensorflow_tensor(sent):
    got = fed(sent)
    assert (type(got), repr(got)) == (tf.SparseTensor, repr(sent))


MALFORMED = {
    "coo index": (DENSE.to_sparse(), {"indices": torch.tensor([[0, 1, 1], [1, 0, 4]])}),
    "coo order": (DENSE.to_sparse(), {"indices": torch.tensor([[1, 0, 1], [1, 0, 3]])}),
    "csr offsets": (DENSE.to_sparse_csr(), {"crow_indices": torch.tensor([0, 4, 3])}),
    "csr index": (DENSE.to_sparse_csr(), {"col_indices": torch.tensor([1, 0, 9])}),
    "csr values": (DENSE.to_sparse_csr(), {"values": torch.ones(1)}),
    "nested size": (nested(DENSE), {"shapes": np.array([[1 << 32, 1 << 32]])}),
    "nested negative": (nested(DENSE), {"shapes": np.array([[-2, -4]])}),
    "jagged offsets": (JAGGED, {"offsets": torch.tensor([0, 9, 3])}),
    "jagged order": (JAGGED, {"offsets": torch.tensor([0, 2, 1])}),
    "jagged lengths": (JAGGED, {"lengths": torch.tensor([1, 2, 0])}),
    "ragged splits": (RAGGED, {"row_splits": tf.constant([0, 9, 3], tf.int64)}),
    "ragged uniform": (RAGGED, {"uniform_row_length": 2}),
    "tf index": (SPARSE, {"dense_shape": tf.constant([2, 2], tf.int64)}),
    "tf values": (SPARSE, {"values": tf.ones(1)}),
}


@pytest.mark.parametrize(("value", "changes"), MALFORMED.values(), ids=MALFORMED)
def test_malformed_indexes_are_refused(value, changes):
    with malformed():
        tampered(value, **changes)
