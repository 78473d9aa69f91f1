"""C++ and Python read each other's data sets, and load each other's states."""

import contextlib
import itertools
import json
import os
import subprocess

import numpy as np
import pytest
from helpers import ROOT, TIMEOUT, capture, eventually, link_flags, raises, run

import podlink


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    program = tmp_path_factory.mktemp("datasets") / "peer"
    flags = ["-std=c++17", "-fno-exceptions", "-Wall", "-Wextra", "-Werror", "-pthread"]
    flags += [f"-I{ROOT / 'include'}", f"-I{ROOT / 'bindings/cpp/include'}", "-o", program]
    source = ROOT / "bindings/cpp/tests/dataset_peer.cc"
    run(os.environ.get("CXX", "c++"), *flags, source, *link_flags())
    return program


@contextlib.contextmanager
def serving(peer):
    with subprocess.Popen([peer, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        yield worker, worker.stdout.readline().decode().strip()


@pytest.fixture(scope="module")
def cpp_worker(peer):
    with serving(peer) as (worker, address):
        yield address
    assert worker.returncode == 0


@pytest.fixture
def node():
    with podlink.Node() as node:
        yield node


def read_in_cpp(peer, address, name, steps, *state):
    """The batches, each as the items of its tensors by name, and the state after them."""
    output = run(peer, "read", address, name, str(steps), *map(json.dumps, state), timeout=TIMEOUT)
    *batches, state = map(json.loads, output.splitlines())
    return batches, state


def test_python_reads_a_cpp_workers_batches_and_failure(node, cpp_worker):
    data = node.dataset("batches", cpp_worker, rank=1, world_size=2, timeout=TIMEOUT)
    assert data.describe() == {"length": 6, "splits": None, "version": "v1", "keyed": False}
    for epoch in range(2):
        seen = [(batch["index"], batch["tokens"]["ids"].tolist()) for batch in data]
        assert seen == [(index, [epoch] * index) for index in (1, 3, 5)]
    data.set_epoch(9)
    with raises(podlink.Code.DATA_LOSS, "epoch 9.*batch 1.*bad record"):
        next(iter(data))


def test_a_cpp_worker_gets_pythons_lists_as_keys(node, cpp_worker):
    keys = [list(range(n, 3 * n)) for n in range(0, 200, 7)]
    data = node.dataset("keyed", cpp_worker, timeout=TIMEOUT)
    assert [total for (total,) in data.read(keys)] == [sum(key) for key in keys]


def test_python_takes_over_from_a_cpp_worker_that_is_killed(peer, node):
    def make_batch(epoch, index):
        return {"index": np.array(index), "tokens": {"ids": np.full(index, epoch)}}

    node.serve_dataset("batches", make_batch, length=6, version="v1")
    with serving(peer) as (worker, address):
        data = node.dataset("batches", address, prefetch=1, timeout=TIMEOUT)
        batches = iter(data)
        seen = [next(batches)]
        worker.kill()
    with pytest.warns(podlink.WorkerLostWarning):
        eventually(lambda: data.stats()["losses"])
        data.set_addresses([address, node.address])
        seen += batches
    assert [batch["index"] for batch in seen] == list(range(6))


def test_cpp_reads_a_python_workers_token_lists(peer, node):
    rows = [[list(range(300 * n, 300 * n + 40)), [n, 70000]] for n in range(3)]
    node.serve_dataset("tokens", lambda epoch, index: {"ids": rows[index]}, length=3)
    batches, state = read_in_cpp(peer, node.address, "tokens", 100)
    assert batches == [
        {f"ids[{i}][{j}]": [token] for i, row in enumerate(batch) for j, token in enumerate(row)}
        for batch in rows
    ]
    assert state["epoch"] == 1


def test_a_python_worker_gets_cpps_keys_and_gives_it_a_traceback(peer, node):
    def make_batch(epoch, index, key):
        return {"n": 100 // (21 - int(key["seed"]))}

    node.serve_dataset("keyed", make_batch, length=0, keyed=True)
    batches, state = read_in_cpp(peer, node.address, "keyed", 3)
    assert batches == [{"n": [4]}, {"n": [7]}, {"n": [14]}]
    failed = capture(peer, "read", node.address, "keyed", "1", json.dumps(state), timeout=TIMEOUT)
    assert failed.returncode == 1
    assert all(part in failed.stderr for part in ("batch 3", "ZeroDivisionError", "make_batch"))


@pytest.mark.parametrize(
    ("name", "field", "order"),
    [("batches", "index", [0, 1, 2, 3, 4, 5]), ("splits", "n", [0, 10, 20, 11, 21, 22])],
)
def test_a_state_goes_from_python_to_cpp_and_back(peer, node, cpp_worker, name, field, order):
    first, last = (node.dataset(name, cpp_worker, timeout=TIMEOUT) for _ in range(2))
    seen = [batch[field] for batch in itertools.islice(first, 2)]
    batches, state = read_in_cpp(peer, cpp_worker, name, 2, first.state_dict())
    seen += [batch[field][0] for batch in batches]
    last.load_state_dict(state)
    assert seen + [batch[field] for batch in last] == order
