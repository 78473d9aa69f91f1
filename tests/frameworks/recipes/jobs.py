"""Forks workers and ranks, and records the batches that they make and see."""

import contextlib
import faulthandler
import json
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from types import SimpleNamespace

from helpers import EXAMPLES, free_port
from processes import descendants

import podlink

sys.path.insert(0, str(EXAMPLES / "recipes"))
import worker

_FORK = multiprocessing.get_context("fork")
BATCHES = {name: -(-count // worker.BATCH_SIZE) for name, count in worker.SAMPLES.items()}


def _append(path, value):
    """Unbuffered, so that it outlives a SIGKILL."""
    with open(path, "a") as file:
        file.write(json.dumps(value) + "\n")


def _lines(path):
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def stream(epoch, split):
    """Splits of 3 to 6 batches, which differ by epoch."""
    for i in range(3 + split):
        first = 10000 * epoch + 1000 * split + i * worker.BATCH_SIZE
        yield worker.points(range(first, first + worker.BATCH_SIZE))


@contextlib.contextmanager
def serving(make=worker.points):
    """The recipes' worker, and "stream". Gives its `address`, and `made()` for "train"."""

    def run():
        make_batch = worker.make_batch

        def recorded(make, name, epoch, index):
            if name == "train":
                _append(ledger, [epoch, index])
            return make_batch(make, name, epoch, index)

        worker.make_batch = recorded
        with podlink.Node() as node:
            worker.serve(node, make)
            node.serve_dataset("stream", stream, splits=4)
            theirs.send(node.address)
            signal.pause()

    ours, theirs = _FORK.Pipe()
    with tempfile.TemporaryDirectory() as folder, ours, theirs:
        ledger = Path(folder, "made")
        process = _FORK.Process(target=run)
        process.start()
        try:
            yield SimpleNamespace(address=ours.recv(), made=lambda: set(map(tuple, _lines(ledger))))
        finally:
            process.kill()
            process.join()


_rank = SimpleNamespace(log=None, steps_left=None)


def see(kind, values):
    """Records a batch of this rank's. It dies here, when its steps are used up."""
    if kind == "train" and _rank.steps_left is not None:
        if _rank.steps_left == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        _rank.steps_left -= 1
    _append(_rank.log, [kind, values])


def _show_and_kill(pid):
    """Has a rank that hangs, and its loaders' processes, print their stacks."""
    family = [pid, *descendants(pid)]
    for each in family:
        print(f"process {each}:", file=sys.stderr, flush=True)
        with contextlib.suppress(ProcessLookupError):
            os.kill(each, signal.SIGUSR1)
        time.sleep(0.5)  # or the stacks would be mixed up
    for each in family:
        with contextlib.suppress(ProcessLookupError):
            os.kill(each, signal.SIGKILL)


def on_ranks(function, *arguments, ranks=2, kill_after=None):
    """Calls a function on each rank, as torchrun would. Gives `result`, `seen` and `warnings`."""
    port = free_port()

    def run(rank):
        faulthandler.register(signal.SIGUSR1)  # the processes that it forks inherit this
        if ranks > 1:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
            place |= {"LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1"}
            os.environ.update({name: str(value) for name, value in place.items()})
        _rank.log, _rank.steps_left = Path(folder, f"{rank}.seen"), kill_after
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = function(*arguments)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        messages = [str(warning.message) for warning in caught]
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps((result, messages)))

    def outcome(rank):
        path = Path(folder, f"{rank}.result")
        result, messages = pickle.loads(path.read_bytes()) if path.exists() else (None, [])
        seen = _lines(Path(folder, f"{rank}.seen"))
        return SimpleNamespace(result=result, seen=seen, warnings=messages)

    with tempfile.TemporaryDirectory() as folder:
        processes = [_FORK.Process(target=run, args=(rank,)) for rank in range(ranks)]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join()
        finally:
            for process in processes:
                if process.is_alive():
                    _show_and_kill(process.pid)
        codes = {process.exitcode for process in processes}
        assert codes == {0 if kill_after is None else -signal.SIGKILL}
        return [outcome(rank) for rank in range(ranks)]


def failure(function, *arguments):
    """The message of the podlink.Error that a call raises, for a rank to return."""
    try:
        function(*arguments)
    except podlink.Error as error:
        return str(error)
    return "it did not fail"


def kill_and_resume(run, folder, kill_after, *, ranks=2, make=worker.points):
    """Both runs of run(folder, address), and the batches that were made for the second."""
    with serving(make) as served:
        killed = on_ranks(run, folder, served.address, ranks=ranks, kill_after=kill_after)
    with serving(make) as served:
        return killed, on_ranks(run, folder, served.address, ranks=ranks), served.made()


def from_step(seen, step):
    """What a rank saw from that training step on."""
    return seen[[i for i, (kind, _) in enumerate(seen) if kind == "train"][step] :]


def assert_same_batches(reference, killed, resumed, *, saved_at, killed_at):
    """The killed run is the reference's start, and the resumed one the rest from the checkpoint."""
    for whole, first, second in zip(reference, killed, resumed, strict=True):
        assert first.seen + from_step(whole.seen, killed_at) == whole.seen
        assert second.seen == from_step(whole.seen, saved_at)


class LocalBatches:
    """A data set of the worker's, as a map of batches with no podlink in it."""

    def __init__(self, name):
        self.name, self.epoch = name, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return BATCHES[self.name]

    def __getitem__(self, index):
        return worker.make_batch(worker.points, self.name, self.epoch, range(len(self))[index])
