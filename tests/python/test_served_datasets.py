"""podlink serve as the worker of a data set, and as the supervisor of several."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import TIMEOUT, eventually
from processes import descendants, is_running
from test_cli import X, Y, _scratch, ending, run, started  # noqa: F401

import podlink
from podlink.cli import _parser, _sources, _supervisor

# ruff: noqa: F811 (the fixtures above)

PIPELINE = """
import os, pathlib, signal, time

if os.path.exists("broken"):
    raise RuntimeError("the disk is gone")
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as some frameworks take it
pathlib.Path(f"{os.getpid()}.pid").touch()

def batch(epoch, index):
    return epoch, index, os.getpid()

def split(epoch, number):
    yield from ((epoch, number, step) for step in range(number + 1))

def gated(epoch, index):
    pathlib.Path("begun").touch()
    while not os.path.exists("gate"):
        time.sleep(0.01)
    return index
"""


@pytest.fixture(autouse=True)
def _pipeline(_scratch):
    Path("steps.py").write_text(PIPELINE)


def dataset(node, *servers, **options):
    addresses = [server.address for server in servers]
    return node.dataset("train", addresses, timeout=TIMEOUT, connect_timeout=TIMEOUT, **options)


def workers():
    """The processes that have loaded the pipeline, and still run."""
    return set(filter(is_running, (int(path.stem) for path in Path().glob("*.pid"))))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("x.npy --dataset --epochs 1", "--epochs is for feeds, but --dataset makes a data set"),
        ("x.npy --processes 2 --shard 0/2", "--shard is for feeds, but --processes"),
        ("x.npy --length 3", "--length is for a function"),
        ("x.npy --processes 0", "not a whole number"),
        ("absent.npy --processes 2", "'absent.npy': No such file"),
        ("ways:batch --dataset", "needs --length or --splits"),
        ("ways:batch", "for a data set, add --length or --splits"),
        ("ways:batch --length 2 --splits 2", "not allowed with"),
        ("ways:split --length 2", "yields batches, so it needs --splits"),
        ("ways:feed --length 2", "must be a function that takes (epoch, index)"),
        ("ways:values --splits 2", "must be a function that takes (epoch, split)"),
    ],
)
def test_a_mistake_gets_a_message_and_exit_code_2(run, words, message):
    Path("ways.py").write_text(
        "def batch(e, i): pass\ndef split(e, s): yield\ndef feed(): pass\nvalues = [1]"
    )
    code, output, errors = run("serve", *words.split())
    assert (code, output) == (2, "")
    assert message in errors
    assert len(errors.splitlines()) <= 2


def test_a_file_can_be_read_again_and_by_ranks(node):
    with started("serve", "x.npy", "--dataset") as server:
        data = dataset(node, server)
        for _ in range(2):
            np.testing.assert_array_equal(np.concatenate(list(data)), X)
        second = dataset(node, server, rank=1, world_size=2)
        np.testing.assert_array_equal(np.concatenate(list(second)), X[np.r_[32:64, 96:100]])
        server.terminate()
        assert ending(server) == (0, "", "")


def test_a_shuffled_file_resumes_on_a_new_worker_with_other_storage(node):
    np.savez_compressed("0.npz", x=X[:41], y=Y[:41].astype(">i8"))
    np.savez("1.npz", x=X[41:], y=Y[41:])
    options = ["--dataset", "--shuffle", "--batch-size", "8", "--drop-last"]
    with started("serve", "xy.npz", *options) as server, dataset(node, server) as data:
        epochs = [[batch["y"].tolist() for batch in data] for _ in range(2)]
        data.set_epoch(1)
        next(iter(data))
        state = data.state_dict()
    assert epochs[0] != epochs[1]
    assert [len(np.unique(epoch)) for epoch in epochs] == [96, 96]
    with started("serve", "0.npz", "1.npz", *options) as server, dataset(node, server) as data:
        data.load_state_dict(state)
        rest = list(data)
    assert [batch["y"].tolist() for batch in rest] == epochs[1][1:]
    assert all((batch["x"] == X[batch["y"]]).all() for batch in rest)


def test_all_that_decides_a_batch_is_in_the_version():
    def version(words):
        return _sources.open_dataset(_parser().parse_args(["serve", *words.split()])).version

    np.save("other.npy", X + 1)
    ways = [
        "x.npy",
        "other.npy",
        "x.npy other.npy",
        "other.npy x.npy",
        "x.npy --batch-size 33",
        "x.npy --drop-last",
        "x.npy --shuffle",
        "x.npy --shuffle --seed 1",
        "xy.npz",
        "xy.npz --arrays x",
        "xy.npz --version a",
        "xy.npz --version b",
        "xy.npz --version a --arrays x",
        "xy.npz --version a --shuffle",
    ]
    assert len(set(map(version, ways))) == len(ways)
    held = "100 samples (content 22ce8d336f11dee7) in 4 batches of 32, seed 0"
    assert version("x.npy --shuffle") == held, "checkpoints hold it"


def test_workers_with_other_seeds_are_refused(node):
    words = ["serve", "x.npy", "--dataset", "--shuffle", "--seed"]
    with started(*words, "1") as one, started(*words, "2") as two:
        with pytest.raises(podlink.Error, match=r"seed 1.*seed 2|seed 2.*seed 1"):
            data = dataset(node, one, two)
            eventually(lambda: not list(data))


def test_a_function_of_splits_with_a_version(node):
    with started("serve", "steps:split", "--splits", "2", "--version", "v7") as server:
        data = dataset(node, server)
        data.set_epoch(5)
        assert list(data) == [(5, 0, 0), (5, 1, 0), (5, 1, 1)]
        assert data.describe() == {"length": None, "splits": 2, "version": "v7", "keyed": False}


@pytest.mark.parametrize("options", [[], ["--processes", "1"]], ids=["alone", "supervised"])
@pytest.mark.filterwarnings("error::podlink.WorkerLostWarning")
def test_sigterm_lets_accepted_work_finish(node, background, options):
    with started("serve", "steps:gated", "--length", "9", *options) as server:
        data = dataset(node, server)
        batches = iter(data)
        first = background(next, batches)
        eventually(Path("begun").exists)
        [worker] = [w["address"] for w in data.stats()["workers"] if w["state"] == "reading"]
        server.terminate()
        eventually(lambda: node.remote_stats(worker)["datasets"]["served"][0]["draining"])
        server.terminate()
        Path("gate").touch()
        assert first.result(TIMEOUT) == 0
        assert ending(server) == (0, "", "")
        node.serve_dataset("train", lambda _, index: index, length=9)
        data.set_addresses([node.address])
        assert list(batches) == list(range(1, 9))


@pytest.mark.filterwarnings("ignore::podlink.WorkerLostWarning")
def test_a_drain_does_not_wait_for_ever(node, background):
    with started("serve", "steps:gated", "--length", "9", "--drain-timeout", "0.1") as server:
        with dataset(node, server) as data:
            background(list, data)
            eventually(Path("begun").exists)
            server.terminate()
            code, _, errors = ending(server)
    assert (code, "readers ask other workers" in errors) == (0, True)


@pytest.mark.filterwarnings("ignore::podlink.WorkerLostWarning")
def test_processes_share_one_address_and_are_restarted(run):
    Path("job.key").write_bytes(b"open\xffsesame")
    words = ["steps.py:batch", "--length", "50", "--processes", "2", "--secret-file", "job.key"]
    with started("serve", *words) as server, podlink.Node(secret=b"open\xffsesame") as node:
        data, makers = dataset(node, server), set()

        def has_read_from(count):
            epoch, batches = data.epoch, list(data)
            assert [batch[:2] for batch in batches] == [(epoch, index) for index in range(50)]
            makers.update(batch[2] for batch in batches)
            return len(makers) == count

        eventually(lambda: has_read_from(2))
        assert makers == workers()
        for pid in makers:
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: has_read_from(4))
        status = ["status", server.address, "--secret-file", "job.key", "--timeout", "60"]
        output = run(*status, "--interval", "0")[1]
        assert len(re.findall(r"serving data set train at \S+: in its source", output)) == 2
        server.terminate()
        code, _, errors = ending(server)
    assert (code, errors.count("died (Killed); starting another"), workers()) == (0, 2, set())


def test_a_process_that_cannot_start_is_not_tried_for_ever():
    with started("serve", "steps:batch", "--length", "9", "--processes", "1") as server:
        Path("broken").touch()
        os.kill(workers().pop(), signal.SIGKILL)
        code, _, errors = ending(server)
    assert (code, errors.count("the disk is gone")) == (1, _supervisor.MAX_FAILED_STARTS)
    assert "none is left" in errors


def test_a_process_that_finds_other_files_does_not_join():
    with started("serve", "x.npy", "--processes", "1") as server:
        np.save("x.npy", X + 1)
        (child,) = descendants(server.pid)
        os.kill(child, signal.SIGKILL)
        assert any("the files have changed" in line for line in server.stderr)


def test_a_process_that_crashes_at_the_first_start_ends_the_command(run):
    Path("crash.py").write_text("import os\nos._exit(7)")
    code, output, errors = run("serve", "crash:f", "--length", "1", "--processes", "1")
    assert (code, output) == (1, "")
    assert "exited with code 7 while it started" in errors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind_even_if_it_is_frozen(number):
    with started("serve", "steps:batch", "--length", "9", "--processes", "2") as server:
        os.kill(min(workers()), signal.SIGSTOP)
        server.send_signal(number)
        assert ending(server) == (130 if number == signal.SIGINT else -number, "", "")
    eventually(lambda: not workers())
