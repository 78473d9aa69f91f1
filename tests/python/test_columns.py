"""Lists of plain Python values travel as a few tensors, and arrive as they were."""

import collections
import ctypes
import enum
import json
import random

import numpy as np
import pytest
from test_batch import with_structure
from ways_in import through_library

import podlink
from podlink._batch import columns, encoding

MANY = 70_000  # more than a batch may have tensors
ROWS = [list(range(row, row + 512)) for row in range(160)]

LARGE = {
    "tokens": lambda: {"ids": ROWS, "mask": [[1] * 512] * 160},
    "every width": lambda: [
        [n] * MANY for n in (255, 256, 65535, 65536, -1, 2**31, -(2**63), 2**64 - 1, 2**64)
    ],
    "bools": lambda: [n % 3 == 0 for n in range(MANY)],
    "floats": lambda: [0.1, -0.0, float("inf"), float("nan"), 5e-324] * MANY,
    "ints beyond 64 bits": lambda: [-(10**30), 0, -1, 2**63] * MANY,
    "negative beside unsigned": lambda: [2**63, -1] * MANY,
    "mixed": lambda: [1, 1.0, True, None, "1", b"1", 1j, np.float32(1), (1,), [], {}] * 10_000,
    "ragged": lambda: [list(range(n % 300)) for n in range(600)],
    "tuples": lambda: tuple(map(tuple, ROWS)),
    "pairs": lambda: [(n, n / 2) for n in range(MANY)],
    "strings": lambda: ["", "word", "é\ud83d", "\ude00", "\0", "\1\0"] * 20_000,
    "bytes": lambda: [b"", b"\0\xff"] * MANY,
    "records": lambda: [{"id": n, 7: n / 2, "tags": ["a"] * (n % 3)} for n in range(MANY)],
    "dicts with other keys": lambda: [{"a": 1, "b": 2}, {"b": 3, "a": 4}, {}] * 20_000,
    "a table": lambda: {n: n / 2 for n in range(MANY)},
    "NumPy scalars": lambda: list(np.arange(MANY, dtype=np.int16)),
    "beside an array": lambda: [ROWS, np.arange(3), *ROWS],
}


def assert_identical(got, want):
    """repr tells 1 from 1.0 and True, a list from a tuple, and shows the order of keys."""
    same = repr(got) == repr(want)
    assert same, f"got {got!r:.500}, want {want!r:.500}"


@pytest.mark.parametrize("make", LARGE.values(), ids=LARGE)
def test_more_values_than_a_batch_may_have_tensors(make):
    value = make()
    assert_identical(through_library(value), [value])


@pytest.mark.parametrize("usual", [7, 0.5, True, "a"])
@pytest.mark.parametrize("odd", [False, 0, 1.0, None, 2**31, 2**70, "abcd", b"", [], np.float64(1)])
def test_one_odd_value_keeps_its_type(usual, odd):
    values = [[usual] * at + [odd] + [usual] * (99 - at) for at in (0, 1, 50, 99)]
    assert_identical(through_library(*values), values)


def random_value(rng, depth=0):
    leaves = [0, 300, -5, 2**40, 2**63, -(2**80), 0.5, True, None, "", "a\0", b"b", np.int8(3), 2j]
    if depth == 3 or rng.random() < 0.2 * depth:
        return rng.choice(leaves)
    count, alike = rng.choice([0, 1, 2, 3, 9, 18]), rng.random() < 0.5
    seeds = [0 if alike else n for n in range(count)]
    start = rng.random()
    items = [random_value(random.Random(start + seed), depth + 1) for seed in seeds]
    keys = rng.sample([*range(10), *"abcdefghij"], count)
    return rng.choice([items, items, tuple(items), dict(zip(keys, items, strict=True))])


def test_random_values():
    values = [random_value(random.Random(seed)) for seed in range(300)]
    for got, want in zip(through_library(*values), values, strict=True):
        assert_identical(got, want)


def test_rows_arrive_as_lists_of_their_own():
    [rows] = through_library([[0] * 40] * 40)
    rows[0][0] = 1
    assert sum(map(sum, rows)) == 1


def test_subclasses_travel_as_they_do_alone():
    Pair = collections.namedtuple("Pair", "a b")
    Level = enum.IntEnum("Level", "LOW")
    pairs, levels = through_library([Pair(1, 2)] * 20, [1] + [Level.LOW] * 20)
    assert ([pair.b for pair in pairs], repr(levels)) == ([2] * 20, repr([1] + [Level.LOW] * 20))


@pytest.mark.parametrize("fabric", ["auto", "shm", "tcp"])
def test_feeds_calls_and_task_runners_take_long_lists(fabric):
    value = LARGE["tokens"]()
    with podlink.Node(fabric=fabric) as far, podlink.Node(fabric=fabric) as near:
        far.serve("tokens", [value] * 3)
        assert list(near.read("tokens", far.address)) == [value] * 3
        with far.expose("echo", lambda x: x):
            assert near.link(far.address).call("echo", value) == value
    with podlink.FirstComeFirstServedTaskRunner([value]) as runner:
        assert runner.get_next().element == value


def with_parents():
    children = []
    children += [{"parent": children, "siblings": [children] * 30} for _ in range(100)]
    return children


def nested(depth):
    value = [1] * 9
    for _ in range(depth - 1):
        value = [value]
    return value


def test_columns_nest_as_deep_as_anything():
    assert through_library(nested(32)) == [nested(32)]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [1, {"b": ...}]}, r"^at \['a'\]\[1\]\['b'\]: a batch cannot hold a ellipsis,"),
        ({"ids": [*range(MANY), object()]}, rf"^at \['ids'\]\[{MANY}\]: .* a object,"),
        ({"x": np.array([None])}, r"^at \['x'\]: an array of dtype object"),
        ([{1: 0}] * 20 + [{object(): 0}], r"^at \[20\].* a object,"),
        ({"x": [np.ones(1)] * MANY}, rf"^at \['x'\]: a list .* numpy.ndarray needs {MANY} tensors"),
        ({"x": [*range(MANY), bytearray()]}, r"^at \['x'\]: a list .* type bytearray needs"),
        (with_parents(), r"^at \[0\]\['parent'\].* contains itself"),
        (nested(33), "nests more than 32 deep"),
    ],
    ids=range(8),
)
def test_a_refusal_names_the_key_and_the_type(value, message):
    with pytest.raises(podlink.Error, match=message) as caught:
        through_library(value)
    assert caught.value.code == podlink.Code.INVALID_ARGUMENT


def bytes_of(*values):
    return np.array(values, np.uint8)


@pytest.mark.parametrize(
    ("column", "tensors"),
    [
        (["list", "number"], [[3], [1, 2]]),
        (["list", ["list", "number"]], [[2], [3, -1], [1, 2]]),
        (["list", "number"], [[2**40], np.zeros((2**40, 0))]),
        (["list", None], [[2**40], bytes_of(0)]),
        (["list", "number"], [[1, 1], [1, 2]]),
        (["list", "str"], [[1], bytes_of(0xFF, 0)]),
        (["dict", ["a", "a"], "number"], [[2], [1, 2]]),
        (["list", ["records", ["dict", ["a", "b"]], "number", "number"]], [[2], [1, 2], [1]]),
        (["list", ["records", ["tuple"], "number", "number"]], [[1], [1, 2], [1]]),
        (["list", ["records", ["tuple"]]], [[2**40]]),
        (["list", ["mixed", "number", "number"]], [[1], bytes_of(0, 0), [1], [2]]),
        (["list", "array"], [[1], [1]]),
    ],
)
def test_columns_that_do_not_add_up_are_refused(column, tensors):
    structure = json.dumps([columns.NODE, column]).encode()
    with pytest.raises(podlink.Error, match="structure cannot be rebuilt"):
        with_structure(structure, tuple(map(np.asarray, tensors)))


def test_mutated_columns_give_a_value_or_an_error():
    value = [1, None, "a", b"b", 2**70, [(1, 2.0)] * 20, {"k": 1}, {"j": [2]}]
    batch = encoding.encode(value)
    seed = ctypes.string_at(batch.structure, batch.structure_bytes)
    assert json.loads(seed)[0] == columns.NODE
    words = [b'"number"', b'"str"', b'"bytes"', b"null", b'"list"', b'"mixed"', b'"records"']
    rng, refusals = random.Random(0), 0
    for _ in range(500):
        try:
            with_structure(seed.replace(*rng.sample(words, 2), rng.randrange(1, 3)), value)
        except podlink.Error:
            refusals += 1
    assert 0 < refusals < 500
