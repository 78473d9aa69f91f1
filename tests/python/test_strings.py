"""Arrays of bytes and of text travel as string tensors."""

import ctypes
import json

import numpy as np
import pytest
from helpers import linked_nodes, raises
from numpy.dtypes import StringDType
from ways_in import COPYING, as_a_response, registered, through_library

import podlink
from podlink import Code
from podlink._batch import encoding
from podlink._dlpack import dtypes

WORDS = ["", "plain", "nul\0inside", "ends in nul\0", "żółć 🙂", "x" * 100_000]
BYTES = np.array([b"", b"\xff", b"\0\0", bytes(range(256)) * 400], object)
ARRAYS = {
    "text": np.array(WORDS, StringDType()).reshape(2, 3),
    "transposed": np.array(WORDS, StringDType()).reshape(2, 3).T,
    "no axes": np.array("one", StringDType()),
    "no items": np.empty((0, 2), StringDType()),
    "not coerced": np.array(WORDS, StringDType(coerce=False)),
    "None is missing": np.array(["None", None, ""], StringDType(na_object=None)),
    "NaN is missing": np.array(["nan", np.nan, ""], StringDType(na_object=np.nan)),
    "a word is missing": np.array(["nan", "a"], StringDType(na_object="nan")),
    "str objects": np.array([*WORDS, "\ud800"], object),
    "bytes objects": BYTES.reshape(2, 2),
    "bytes with no axes": np.array(b"one\0", object),
    "no objects": np.empty(0, object),
}


def assert_same(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert repr(got.tolist()) == repr(want.tolist())  # NaN is not equal to itself


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_an_array_comes_back_as_it_was(array):
    for way in COPYING:
        if way is not as_a_response:
            assert_same(way(array), array)


def test_batches_of_one_shape_and_different_sizes_keep_their_items(fabric):
    random = np.random.default_rng(0)
    sizes = random.choice([0, 1, 7, 7, 7, 7, 300, 70_000], 400)
    arrays = [np.array([str(i % 10) * size, "end"], StringDType()) for i, size in enumerate(sizes)]
    batches = [*arrays, *({"y": np.arange(3), "text": a, "raw": BYTES[:3]} for a in arrays)]
    with podlink.Node(fabric=fabric) as worker, podlink.Node(fabric=fabric) as trainer:
        worker.serve("text", batches)
        received = list(trainer.read("text", worker.address))
    assert repr(received) == repr(batches)
    assert repr(through_library(*batches)) == repr(batches)


def test_a_call_carries_strings_both_ways(fabric):
    with linked_nodes(fabric) as (far, _, peer), far.expose("upper", np.strings.upper):
        assert_same(peer.call("upper", ARRAYS["text"]), np.strings.upper(ARRAYS["text"]))


def test_other_languages_see_one_tensor_of_utf8():
    batch = encoding.encode({"text": np.array(["é", None], StringDType(na_object=None))})
    tensor = encoding.CTensor.from_address(batch.tensors)
    assert (batch.count, tensor.dtype, tensor.shape[: tensor.rank]) == (1, dtypes.STRING, [2])
    table = np.array([2, 3], np.uint64).tobytes()
    assert ctypes.string_at(tensor.data, tensor.data_bytes) == table + b"\xc3\xa9\xff"
    structure = json.loads(ctypes.string_at(batch.structure, batch.structure_bytes))
    assert structure == ["dict", ["text"], ["array", ["text", True, None]]]


def test_text_is_held_in_objects_where_numpy_has_no_type_for_it(monkeypatch):
    monkeypatch.delattr(np.dtypes, "StringDType")
    (got,) = through_library({"older NumPy": ARRAYS["None is missing"]})
    assert_same(got["older NumPy"], np.array(["None", None, ""], object))


def test_a_response_holds_bytes_but_not_text():
    assert_same(as_a_response(BYTES), BYTES)
    with raises(Code.INVALID_ARGUMENT, "encode its items"):
        as_a_response(ARRAYS["text"])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array(["a", b"b"], object), "holds bytes, str"),
        (np.array(["a", None], object), "holds NoneType, str"),
        (np.array(["a"], StringDType(na_object=...)), "na_object must be None, NaN or a str"),
        (np.ma.array(BYTES), "lose its mask"),
    ],
)
def test_what_would_not_come_back_is_refused(array, message):
    with raises(Code.INVALID_ARGUMENT, rf"at \['x'\]: .*{message}"):
        through_library({"x": array})


def test_a_cache_holds_no_strings(node):
    with raises(Code.INVALID_ARGUMENT, "StringDType.* is not a number"):
        registered(ARRAYS["text"])
    with raises(Code.INVALID_ARGUMENT, "is not a number"):
        node.allocate_cache("kv", 1, (2, 2), object)
