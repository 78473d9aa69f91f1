"""A C++ process sees the keys of Python's batches, and Python sees the names that C++ gives."""

import collections
import datetime
import os
import random
import re
import subprocess
import types

import numpy as np
import pytest
from helpers import ROOT, TIMEOUT, link_flags, raises, run
from test_columns import LARGE, random_value

import podlink

Point = collections.namedtuple("Point", "x y")
ODD_KEYS = ["a.b", "a/b", "", " ", "[0]", "]", "0", 0, -1, 2**70, 'q"', "\\", "\n", "\0", "é", "😀"]
ODD_KEYS += ["\ud800", "\udc00", "\x7f", "columns (update podlink to read them)", "lengths"]

BATCHES = [
    {"image": np.arange(6, dtype=np.float32).reshape(2, 3), "label": 7},
    {"a": {"b": {"c": np.ones(3)}, "d": [np.zeros(1), (np.int8(1), None, "text")]}, "e": {}},
    (np.arange(3), Point(1.5, Point(b"raw", True)), 2j, -(10**30)),
    np.arange(4),
    "a lone string \ud800",
    None,
    [],
    collections.OrderedDict(z=np.float16(1), a=np.array(["ab", "c"])),
    {"when": np.datetime64("2020-01-01"), "rows": np.zeros(2, [("u", "i2"), ("v", "f4")])},
    {"input_ids": [list(range(300, 340)), [5, 6]], "mask": [[1] * 40, [1, 1]], "text": ["x"] * 9},
    [{"id": n, "tags": ["a"] * (n % 3)} for n in range(20)],
    {n: n / 2 for n in range(300)},
    {key: np.array(n) for n, key in enumerate(ODD_KEYS)},
    {key: {key: n} for n, key in enumerate(ODD_KEYS)},
    [dict.fromkeys(ODD_KEYS, n) for n in range(3)],
    *(random_value(random.Random(seed)) for seed in range(100)),
]


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    program = tmp_path_factory.mktemp("names") / "peer"
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", program]
    includes = [f"-I{ROOT / 'include'}", f"-I{ROOT / 'bindings/cpp/include'}"]
    source = ROOT / "bindings/cpp/tests/names_peer.cc"
    run(os.environ.get("CXX", "c++"), *flags, *includes, source, *link_flags())
    return program


def printed(*command):
    """The batches that the peer prints, each as a list of names and bytes."""
    batches = [[]]
    for line in subprocess.check_output(command, timeout=TIMEOUT).splitlines():
        if line:
            name, data = line.decode().split("\t")
            batches[-1].append((name, bytes.fromhex(data)))
        else:
            batches.append([])
    return batches[:-1]


def extended(name, key):
    """The rule of docs/batches.md."""
    if isinstance(key, int):
        return f"{name}[{key}]"
    if re.fullmatch(r'[^.\[\]"\\\0-\x1f\ud800-\udfff]+', key):
        return f"{name}.{key}" if name else key
    key = re.sub(r'["\\]', r"\\\g<0>", key)
    key = re.sub(r"[\0-\x1f\ud800-\udfff]", lambda odd: f"\\u{ord(odd[0]):04x}", key)
    return f'{name}["{key}"]'


def leaves(value, name=""):
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, extended(name, key))
    elif value is not None:
        yield name, value


def holds(data, value):
    if isinstance(value, str):
        return data == value.encode(errors="surrogatepass")
    if type(value) is int:  # one from 2**63 on is a bigint when alone, and unsigned in a column
        return value in (int.from_bytes(data, "little", signed=signed) for signed in (True, False))
    return data == (value if isinstance(value, bytes) else np.asarray(value).tobytes())


def test_a_cpp_trainer_names_each_tensor_as_a_python_trainer_would(peer):
    with podlink.Node() as worker, podlink.Node() as trainer:
        worker.serve("python", BATCHES)
        decoded = list(trainer.read("python", worker.address))
        worker.serve("train", BATCHES)
        seen = printed(peer, "read", worker.address)
    assert [name for name, _ in seen[0]] == ["image", "label"]
    for tensors, batch in zip(seen, decoded, strict=True):
        wanted = list(leaves(batch))
        assert [name for name, _ in tensors] == [name for name, _ in wanted]
        for (name, data), (_, value) in zip(tensors, wanted, strict=True):
            assert holds(data, value), name


def test_a_cpp_trainer_names_the_tensors_inside_registered_types(peer):
    tokens = collections.UserDict(input_ids=np.ones(2, np.uint8), lengths=[3] * 8)
    with podlink.Node() as worker:
        worker.serve("train", [types.SimpleNamespace(text=tokens, day=datetime.date(2024, 1, 2))])
        [seen] = map(dict, printed(peer, "read", worker.address))
    assert list(seen) == ["text.input_ids", *(f"text.lengths[{i}]" for i in range(8)), "day"]
    assert (seen["text.input_ids"], seen["day"]) == (b"\1\1", b"2024-01-02")


def test_lists_with_too_many_values_for_a_tensor_each_arrive_as_named_columns(peer):
    with podlink.Node() as worker:
        worker.serve("train", (make() for make in LARGE.values()))
        seen = dict(zip(LARGE, printed(peer, "read", worker.address), strict=True))
    for tensors in seen.values():
        assert len(dict(tensors)) == len(tensors)
    tokens = dict(seen["tokens"])
    assert list(tokens)[:3] == ["ids[lengths]", "ids[][lengths]", "ids[][]"]
    assert np.frombuffer(tokens["ids[][lengths]"], np.int64).tolist() == [512] * 160
    ids = np.frombuffer(tokens["ids[][]"], np.uint16).reshape(160, 512)
    assert ids.tolist() == LARGE["tokens"]()["ids"]


def test_python_gets_the_dicts_and_lists_that_cpp_names(peer):
    odd = {key: 4 + n for n, key in enumerate(ODD_KEYS)}
    wanted = {"x": 0, "meta": {"ids": [1, 2], "by id": {7: 3}}, "odd": odd}
    command = [peer, "serve", *(name for name, _ in leaves(wanted))]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker,
        podlink.Node() as trainer,
    ):
        address = worker.stdout.readline().decode().strip()
        assert list(trainer.read("train", address, connect_timeout=TIMEOUT)) == [wanted]
        link = trainer.link(address, TIMEOUT)
        assert link.call("swap", {"y": 1, "other": "unused", "x": 2.5}) == {"x": 1, "y": 2.5}
        with raises(podlink.Code.NOT_FOUND, "no tensor named `y`.*`x`"):
            link.call("swap", {"x": 1})
    assert worker.returncode == 0


def test_cpp_calls_a_python_function_with_named_values(peer):
    with podlink.Node() as node, node.expose("echo", lambda x: {"got": (x["b"][0], x["a"])}):
        assert printed(peer, "call", node.address) == [[("got[0]", b"\2"), ("got[1]", b"\1")]]
