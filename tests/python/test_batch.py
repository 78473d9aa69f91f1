"""Values keep their form on the way through the library."""

import collections
import ctypes
import gc
import json
import random

import ml_dtypes
import numpy as np
import pytest
from helpers import run_script
from ways_in import retain, through_library

import podlink
from podlink._batch import decoding, encoding
from podlink._ffi import native

retain_tensor = native.function("PodlinkTensorHold", *[ctypes.POINTER(encoding.CTensor)] * 2)

Example = collections.namedtuple("Example", ["image", "label"])


def with_structure(structure, value):
    batch, retained = encoding.encode(value), encoding.CBatchList()
    text = ctypes.create_string_buffer(structure)
    batch.structure, batch.structure_bytes = ctypes.addressof(text), len(structure)
    retain(encoding.CBatchList(ctypes.addressof(batch), 1), retained)
    return decoding.decode(encoding.CBatch.from_address(retained.batches))


def assert_same(got, want):
    if isinstance(want, (np.ndarray, np.generic)):
        assert isinstance(got, np.ndarray) == isinstance(want, np.ndarray)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.names:  # copying does not keep padding
            for name in want.dtype.names:
                assert_same(got[name], want[name])
        else:
            assert got.tobytes() == want.tobytes()
        return
    assert type(got).__name__ == type(want).__name__
    if isinstance(want, dict):
        assert list(got) == list(want)
        assert_same(list(got.values()), list(want.values()))
    elif isinstance(want, (tuple, list)):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert got == want


DTYPES = [
    *"?bhilqBHILQefdgFDG",
    ">i4",
    ">f8",
    ">c8",
    "M8[ns]",
    ">m8[15s]",
    "S5",
    "<U3",
    "V300",
    [("id", "<i2"), (("title", "xy"), ">f4", (2,)), ("inner", [("t", "M8[D]")])],
    np.dtype([("a", "u1"), ("b", "f8"), ("c", ml_dtypes.bfloat16)], align=True),
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
    ml_dtypes.int4,
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_in_every_arrangement(dtype):
    dtype = np.dtype(dtype)
    noise = np.random.default_rng(0).bytes(300 * 240 * dtype.itemsize)
    array = np.frombuffer(noise, dtype).reshape(300, 240)
    small = array[:3, :4]
    arrangements = [array, array.T, array[::-1], small, small, array[:0], array[0, 0, ...]]
    assert_same(through_library(*arrangements), arrangements)


@pytest.mark.parametrize(
    "value",
    [
        None,
        (),
        {},
        [[], ({},), None],
        [True, -(2**63), 2**63, -(10**30), 1.5, 2j, b"", b"\0\xff", "", "é\0\ud800"],
        [np.float32(1.5), np.float64(2), np.bool_(True), np.datetime64("2020"), np.str_("a")],
        {"x": np.arange(3), 7: {"7": 1, 7: 2}, 'a"\\[': None},
        Example(np.ones((2, 2)), 3),
        np.zeros(3, []),
    ],
    ids=repr,
)
def test_structures_keep_their_form(value):
    assert_same(through_library(value, value, 0, value), [value, value, 0, value])


def test_a_structure_too_large_to_remember():
    value = {f"layer.{i}.weight": np.full(2, i) for i in range(5000)}
    assert_same(through_library(value)[0], value)


def test_a_received_bfloat16_array_computes_like_a_plain_one():
    [array] = through_library(np.ones(3, ml_dtypes.bfloat16))
    array += array
    assert_same(array.sum(), ml_dtypes.bfloat16(6))


def test_a_namedtuple_keeps_its_fields():
    assert through_library(Example(1, 2))[0].label == 2


def test_small_arrays_are_copied_when_added():
    packer, retained, reused = encoding.Packer(), encoding.CBatchList(), np.zeros(4, int)
    for step in range(3):
        reused[:] = step
        packer.add(reused)
    assert not packer.borrows
    retain(packer.pack(), retained)
    assert [batch[0] for batch in decoding.decode_list(retained)] == [0, 1, 2]
    packer.add(np.zeros(1 << 20))
    assert packer.borrows


def test_a_view_keeps_memory_until_it_is_gone():
    tensor = encoding.CTensor()
    retain_tensor(encoding.describe_tensor(np.arange(6)), tensor)
    view = decoding.decode_tensors([tensor], tensor.owner)[0][2:]
    gc.collect()
    view += 1
    assert view.ctypes.data == tensor.data + 16
    assert view.tolist() == [3, 4, 5, 6]
    del view
    with pytest.raises(podlink.Error, match="was released"):
        native.function("PodlinkRelease", native.HANDLE)(tensor.owner)


class OnDevice:
    def __dlpack__(self, **options):
        raise AssertionError("device memory was asked for")

    def __dlpack_device__(self):
        return (2, 0)


def containing_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.array([object()]), "dtype object"),
        (np.zeros(1, [("a", "O")]), "Python objects"),
        (np.ma.array([1], mask=[True]), "mask"),
        ({object(): 0}, "cannot hold a object"),
        (print, "cannot hold a builtin_function_or_method.*register_type"),
        (OnDevice(), r"on device \(2, 0\)"),
        (containing_itself(), "contains itself"),
    ],
)
def test_what_cannot_travel_is_refused_with_the_cause(value, cause):
    with pytest.raises(podlink.Error, match=cause) as caught:
        through_library(value)
    assert caught.value.code == podlink.Code.INVALID_ARGUMENT


def test_a_batch_from_c_is_a_list():
    assert_same(with_structure(b"", (np.arange(2), 1.0)), [np.arange(2), np.array(1.0)])


@pytest.mark.parametrize(
    "structure",
    [
        b"\xff",
        b"[" * 1_000_000,
        b'["list",' * 40 + b'"array"' + b"]" * 40,
        b'["tuple"]',
        b'["tuple","array","array"]',
        b'["array","|O8"]',
        b'["array","O"]',
        b'["array","<i4"]',
        b'["array","<M8[0s]"]',
        b'["array",["fields",8,false,["a","|O",0]]]',
        b'["array",["fields",8,false,["a","<i8",4]]]',
        b'["array",["items","<i8",[1000000]]]',
        b'["array",["ml_dtypes","finfo","="]]',
        b'["dict",[[]],"array"]',
        b'["namedtuple","a;b",["x"],"array"]',
        b'{"pickle":"array"}',
    ],
    ids=lambda structure: repr(structure[:40]),
)
def test_a_hostile_structure_is_refused(structure):
    with pytest.raises(podlink.Error, match="structure cannot be rebuilt"):
        with_structure(structure, np.zeros(2, "M8[s]"))


def test_mutated_structures_give_a_value_or_an_error():
    value = {"a": Example("text", np.zeros(2, [("f", ">f4", (2,))])), 1: [None, 2**70]}
    batch = encoding.encode(value)
    seed = ctypes.string_at(batch.structure, batch.structure_bytes)
    assert json.loads(seed)[0] == "dict"
    rng, refusals = random.Random(0), 0
    for _ in range(2000):
        mutant = bytearray(seed)
        at = rng.randrange(len(seed))
        mutant[at : at + rng.randrange(3)] = rng.choice([b"", b"9", b"-", b"O", b"[]", b",", b'"'])
        try:
            with_structure(bytes(mutant), value)
        except podlink.Error:
            refusals += 1
    assert 0 < refusals < 2000


def test_without_ml_dtypes_bfloat16_arrives_as_a_tensor():
    script = """
import ctypes, sys
sys.modules["ml_dtypes"] = None
import numpy as np, podlink
from podlink import _dlpack
from podlink._batch import decoding, encoding
from podlink._dlpack import dtypes
from podlink._ffi import native
sent = podlink.Tensor(np.arange(4, dtype="u2"), dtypes.parse("bfloat16"))
retained = encoding.CTensor()
native.function("PodlinkTensorHold", *[ctypes.POINTER(encoding.CTensor)] * 2)(
    encoding.describe_tensor(sent), retained)
[got] = decoding.decode_tensors([retained], retained.owner)
class Foreign:
    __dlpack__, __dlpack_device__ = got.__dlpack__, got.__dlpack_device__
code, bits = _dlpack.view(Foreign())
print(got, dtypes.name_of(code), bits.tolist(), bits.ctypes.data == retained.data)
"""
    printed = run_script(script)
    assert printed == "podlink.Tensor(shape=(4,), dtype=bfloat16) bfloat16 [0, 1, 2, 3] True\n"
