"""Dataclasses, mappings and users' other classes come back as they were sent."""

import collections
import collections.abc
import ctypes
import dataclasses
import enum
import json
import sys
import threading
import types
import typing

import numpy as np
import pytest
from forging import malformed, received
from helpers import raises, run
from test_batch import with_structure
from ways_in import as_a_result, as_an_argument, fed, from_a_task_runner, through_library

import podlink
from podlink import Code
from podlink._batch import encoding, exact, notes
from podlink._batch.arrays import map_arrays

T = typing.TypeVar("T")


def back(value):
    return through_library(value)[0]


def structure_of(value):
    batch = encoding.encode(value)
    return ctypes.string_at(batch.structure, batch.structure_bytes)


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    image: object
    label: object = 0


@dataclasses.dataclass(kw_only=True)
class Scaled(typing.Generic[T]):
    x: T
    factor: dataclasses.InitVar[int] = 2
    count: int = dataclasses.field(init=False)
    unset: int = dataclasses.field(init=False, compare=False, repr=False)

    @dataclasses.dataclass
    class Inner:
        y: int

    def __post_init__(self, factor):
        self.x *= factor
        self.count, self.undeclared = 1, Scaled.Inner(factor)


class Point(typing.NamedTuple):
    x: object
    y: object


class Color(enum.Enum):
    RED = object()
    BLUE = 2


class Level(enum.IntEnum):
    LOW = 1


class Word(str, enum.Enum):
    YES = "y"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Mode(enum.IntFlag):
    A = 1


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirror(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items, source="disk")


class Frozen(collections.abc.Mapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Tokens(list):
    pass


class Name(str):
    pass


def reordered():
    value = collections.OrderedDict(a=1, b=2)
    value.move_to_end("a")
    return value


VALUES = [
    Sample(Sample("a", None), [Point(1, 2.5)]),
    Scaled[int](x=3),
    types.SimpleNamespace(a=1),
    Point(1, "a"),
    *(Color.RED, Level.LOW, Word.YES, Access.READ | Access.WRITE, Access(0), Mode(9)),
    reordered(),
    collections.OrderedDict(),
    collections.OrderedDict({(1, 2): 3}),
    collections.defaultdict(list, a=[1]),
    collections.defaultdict(None, a=1),
    collections.Counter("aab"),
    collections.UserDict(a=1),
    collections.UserDict(),
    Attributes(a=1),
    Mirror(a=[1]),
    Tokens(range(20)),
    Name("n"),
]


@pytest.mark.parametrize("wrap", [lambda value: value, exact], ids=["plain", "exact"])
@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_keeps_its_class_alone_and_among_many(value, wrap):
    many = [None, *[value] * 20]
    one, got = through_library(wrap(value), wrap(many))
    assert (type(one), one, repr(one)) == (type(value), value, repr(value))
    assert (list(map(type, got)), got) == (list(map(type, many)), many)


@pytest.mark.parametrize("way", [fed, from_a_task_runner, as_an_argument, as_a_result])
def test_every_way_keeps_classes(way):
    got = way(Sample(collections.UserDict(x=np.arange(3)), Color.BLUE))
    assert (type(got), type(got.image), got.label) == (Sample, collections.UserDict, Color.BLUE)
    assert got.image["x"].tolist() == [0, 1, 2]


def test_a_data_set_keeps_classes(node):
    node.serve_dataset("samples", lambda epoch, index: Sample(index, Color.BLUE), length=3)
    with node.dataset("samples", [node.address]) as data:
        assert list(data) == [Sample(index, Color.BLUE) for index in range(3)]


def test_a_step_keeps_classes(node):
    with podlink.Master({"swap": lambda s: Sample(s.label, s.image)}) as master:
        node.serve_master(master)
        client = node.connect_master(node.address)
        session = client.create_session("input x\ny = swap(x)")
        assert client.run_step(session, {"x": Sample(1, "a")}, ["y"])["y"] == Sample("a", 1)


def test_no_constructor_runs_and_all_attributes_arrive():
    sent = Scaled(x=3)
    sent.count = 7
    assert vars(back(sent)) == {"x": 6, "count": 7, "undeclared": Scaled.Inner(2)}


def test_mappings_keep_their_ways():
    counts, attributes, mirror = through_library(
        collections.defaultdict(int), Attributes(a=1), Mirror(a=np.ones(2))
    )
    attributes["b"] = 2
    assert (counts["new"], attributes.b, mirror.source) == (0, 2, "disk")
    assert mirror.a is mirror["a"]


class Doubling(list):
    def __iter__(self):
        return (2 * item for item in super().__iter__())


class Prefixed(dict):
    def __iter__(self):
        return (f"x{key}" for key in super().__iter__())

    def items(self):
        return zip(self, self.values(), strict=True)


def test_a_container_that_shows_other_items_than_it_stores_arrives_as_what_it_shows():
    numbers, mapping = through_library(Doubling([1]), Prefixed(a=1))
    assert (list(numbers), list(mapping)) == ([2], ["xa"])


def with_attribute(value):
    mapping = collections.UserDict(a=1)
    mapping.extra = value
    return mapping


@pytest.mark.parametrize(
    "value",
    [
        Frozen(a=1),
        types.MappingProxyType({"a": 1}),
        collections.ChainMap({"a": 1}, {"a": 2}),
        collections.defaultdict(lambda: 0, a=1),
        with_attribute(threading.Lock()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_mapping_that_is_read_only_or_cannot_be_rebuilt_arrives_as_a_dict(value):
    assert (type(got := back(value)), got) == (dict, {"a": 1})


def test_batches_do_not_share_a_mappings_attributes():
    back(with_attribute([1])).extra.append(2)
    assert back(with_attribute([1])).extra == [1]


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_what_is_sent_exactly_keeps_even_those_types():
    sent = [Frozen(a=1), types.MappingProxyType({"a": 1}), bytearray(b"a"), np.matrix([[1]])]
    assert list(map(type, back(sent))) == [dict, dict, bytes, np.ndarray]
    got = back(exact(sent))
    assert (list(map(type, got)), got) == (list(map(type, sent)), sent)
    assert back(exact(with_attribute(np.arange(2)))).extra.tolist() == [0, 1]
    assert list(map(type, back(exact({Level.LOW: 1, np.int8(2): 2})))) == [Level, np.int8]


def test_the_json_of_a_structure_is_that_of_the_plain_form():
    x = np.ones(2)
    plain = structure_of({"ids": x, "meta": {"image": x, "label": 1}})
    noted = structure_of(collections.UserDict(ids=x, meta=Sample(x, Level.LOW)))
    assert noted != plain == noted.rstrip() and json.loads(noted) == json.loads(plain)
    assert type(with_structure(plain + b" \r\n", [x, x, 1])) is dict


def test_a_refusal_names_the_field():
    with raises(Code.INVALID_ARGUMENT, r"at \[9\]\['label'\]: a batch cannot hold a object"):
        back([Sample(1)] * 9 + [Sample(1, object())])
    loop = types.SimpleNamespace()
    loop.me = loop
    with raises(Code.INVALID_ARGUMENT, "contains itself"):
        back(loop)


def test_more_records_than_a_batch_has_tensors():
    sent = [Sample(f"{i}.jpg", i) for i in range(70_000)]
    assert back(sent) == sent


def test_a_functions_own_class_is_found_in_its_process():
    local = dataclasses.make_dataclass("Local", ["x"])
    assert back(local(1)) == local(1)


def test_arrays_are_converted_inside_classes():
    x = np.arange(2)
    sent = Sample(Mirror(a=x), [collections.UserDict(b=Point(x, {3})), Frozen(c=x), reordered()])
    got = map_arrays(sent, np.ndarray.tolist)
    assert got == Sample({"a": [0, 1]}, [{"b": ([0, 1], {3})}, {"c": [0, 1]}, reordered()])
    assert list(map(type, got.label)) == list(map(type, sent.label))
    assert type(got.label[0]["b"]) is Point and got.image.a is got.image["a"]
    assert sent.image["a"] is x


# A receiver whose code differs from the sender's


HERE = __name__


def test_a_class_that_is_not_loaded_gives_the_plain_form_or_an_error(tmp_path, monkeypatch):
    (tmp_path / "unloaded.py").write_text("raise SystemExit('it was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = lambda name: pytest.fail(f"it was asked for {name}")
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    for name in "unloaded:Thing", "lazy:Thing":
        assert received("subclass", {"class": name}, {"a": 1}) == {"a": 1}
        assert received("enum", [name, "A", True], 1) == 1
        with raises(Code.FAILED_PRECONDITION, f"{name}.*Import its module"):
            received("dataclass", [name, ["a"]], {"a": 1})
        with raises(Code.FAILED_PRECONDITION, f"{name}.*Import its module"):
            received("enum", [name, None, False], "A")


def test_a_class_that_has_changed_is_not_filled_with_other_data():
    with raises(Code.FAILED_PRECONDITION, r"\['image'\] at the sender and \['image', 'label'\]"):
        received("dataclass", [f"{HERE}:Sample", ["image"]], {"image": 1})
    with raises(Code.FAILED_PRECONDITION, "no such member as 'GREEN'"):
        received("enum", [f"{HERE}:Color", None, False], "GREEN")
    assert type(received("enum", [f"{HERE}:Level", "HIGH", True], 1)) is int
    swapped = ("namedtuple", "Point", ("y", "x"), "number", "number")
    note = notes.note("subclass", {"class": f"{HERE}:Point"})
    got = with_structure(notes.write((notes.NOTED, note, swapped)), (1, 2))
    assert (got.x, got.y) == (2, 1)


@dataclasses.dataclass
class Finalized:
    path: str

    def __del__(self):
        raise AssertionError("one was made")


@pytest.mark.parametrize("name", ["subprocess:Popen", "threading:Thread", f"{HERE}:Finalized"])
def test_a_peer_cannot_have_any_other_class_made(name):
    with raises(Code.FAILED_PRECONDITION, name):
        received("dataclass", [name, ["path"] * ("Finalized" in name)], {"path": "a"})
    assert type(received("subclass", {"class": name, "holder": "data"}, {})) is dict


@pytest.mark.parametrize(
    ("name", "detail", "parts"),
    [
        ("subclass", {"class": "collections:defaultdict", "factory": "eval"}, {}),
        ("dataclass", [f"{HERE}:Sample", ["image", "label"]], {"__class__": 1}),
        ("each", ["each", ["date", None]], [[]]),
        ("pairs", None, [(1.5, 1), (1.5, 2)]),
        ("pairs", None, [("__array_interface__", {})]),
        ("dataclass", ["types:SimpleNamespace", []], {"__array_interface__": {}}),
        ("subclass", {"class": f"{HERE}:Tokens", "attributes": {"__array_interface__": {}}}, []),
    ],
)
def test_a_malformed_note_is_refused(name, detail, parts):
    with malformed():
        received(name, detail, parts)


def test_a_type_of_a_later_release_says_so():
    with raises(Code.FAILED_PRECONDITION, "holds a novelty.*update"):
        received("novelty", None, 1)


def test_mutated_notes_give_a_value_or_an_error():
    value = [Sample(Mirror(a=1), Access.READ), {1.5: range(3)}]
    seed = structure_of(value)
    outcomes = collections.Counter()
    for at in range(len(seed.rstrip()), len(seed)):
        for mutant in seed[:at], seed[:at] + b"\t" + seed[at + 1 :]:
            try:
                outcomes[with_structure(mutant, value) == value] += 1
            except podlink.Error as error:
                outcomes[error.code] += 1
    assert outcomes.keys() == {True, False, Code.DATA_LOSS, Code.FAILED_PRECONDITION}


TWO_PROCESSES = """
import dataclasses, multiprocessing, sys
import podlink

@dataclasses.dataclass
class Sample:
    x: int

def work(pipe):
    import late
    with podlink.Node() as node:
        node.serve("main", [Sample(1)])
        node.serve("late", [late.Late(2)])
        pipe.send(node.address)
        pipe.recv()

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    context.Process(target=work, args=(there,), daemon=True).start()
    with podlink.Node() as node:
        address = here.recv()
        print(list(node.read("main", address)) == [Sample(1)])
        reader = node.read("late", address)
        try:
            next(reader)
        except podlink.Error as error:
            print(error.code.name, "late" in sys.modules)
        import late
        print(list(reader))
    here.send(None)
"""


def test_a_spawned_workers_classes_arrive_and_a_missing_one_loses_no_batch(tmp_path):
    (tmp_path / "late.py").write_text(
        "import dataclasses\n@dataclasses.dataclass\nclass Late: x: int"
    )
    (tmp_path / "main.py").write_text(TWO_PROCESSES)
    printed = run(sys.executable, tmp_path / "main.py")
    assert printed == "True\nFAILED_PRECONDITION False\n[Late(x=2)]\n"


# The registry


class Box:
    def __init__(self, corners):
        self.corners = corners


def test_a_registered_class_travels_as_its_attributes():
    cls = type("Own", (Box,), {})
    with raises(Code.INVALID_ARGUMENT, "Own.*register_type"):
        back(cls(1))
    assert podlink.register_type(cls, name="box") is cls
    got = map_arrays(back(cls(np.arange(2))), np.ndarray.tolist)
    assert (type(got), got.corners) == (cls, [0, 1])
    assert type(received("dataclass", ["box", []], {"corners": 1})) is cls


@pytest.mark.parametrize("whole", [False, True])
def test_a_type_with_functions(whole):
    cls = type("Own", (Box,), {})
    podlink.register_type(cls, lambda box: {"at": box.corners}, lambda p: cls(p["at"]), whole=whole)
    got = map_arrays(fed([cls(np.arange(2))] * 9), np.ndarray.tolist)[8]
    assert (type(got), type(got.corners)) == (cls, np.ndarray if whole else list)
    assert list(got.corners) == [0, 1]


def test_faults_of_a_users_functions_are_errors():
    cls = type("Own", (), {})
    podlink.register_type(cls, lambda _: 1, lambda _: next(iter(())))
    with malformed():
        through_library(cls(), cls())
    for split, cause in (
        (lambda _: 1 / 0, "division"),
        (lambda _: cls(), "again"),
        (lambda x: x, "itself"),
    ):
        podlink.register_type(cls, split, print)
        with raises(Code.INVALID_ARGUMENT, f"Own .*{cause}"):
            back(cls())
    with raises(Code.FAILED_PRECONDITION, "holds a unknown.*register_type"):
        received("registered", "unknown", 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((Box(1),), "not a class"),
        ((dict, list, dict), "plain forms"),
        ((Box, vars), "both split and join"),
        ((Finalized,), "__del__"),
        ((type(threading.Lock()),), "part in C"),
    ],
)
def test_a_registration_that_cannot_work_is_refused(arguments, cause):
    with raises(Code.INVALID_ARGUMENT, cause):
        podlink.register_type(*arguments)
