"""Two worker processes feed two trainer processes, and a connection is cut half way."""

import argparse
import collections
import contextlib
import dataclasses
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from podlink._demo_task import Dataset, Model, dataset_from, default_dataset
from podlink._dlpack import NDArray
from podlink.errors import Code, Error
from podlink.node import Node

_WORKERS = _TRAINERS = 2
_LARGE_BATCHES = 250  # from each worker
_LARGE_WORDS = (4 << 20) // 8
_WORDS_IN_A_CACHE_LINE = 8
_TIMEOUT = 60.0

_SPAWN = multiprocessing.get_context("spawn")


def _large_batch() -> NDArray:
    return np.arange(_LARGE_WORDS, dtype=np.uint64)


def _read_through(batch: NDArray) -> int:
    return int(batch[::_WORDS_IN_A_CACHE_LINE].sum())


def _fingerprints(samples: NDArray) -> list[int]:
    return [zlib.crc32(samples[i : i + 1].tobytes()) for i in range(len(samples))]


def _work(fabric: str, index: int, shard: dict[str, NDArray]) -> Iterator[str]:
    """A worker. It yields its address, and stays until both its feeds are read."""
    size = min(32, max(1, len(shard["id"]) // 16))
    batches = (
        {key: column[start : start + size] for key, column in shard.items()}
        for start in range(0, len(shard["id"]), size)
    )
    large = _large_batch()
    numbers = range(index * _LARGE_BATCHES, (index + 1) * _LARGE_BATCHES)
    with Node(fabric=fabric) as node:
        feeds = [node.serve("train", batches), node.serve("large", ((n, large) for n in numbers))]
        yield node.address
        for feed in feeds:
            feed.wait(readers=_TRAINERS)


@dataclasses.dataclass
class _Training:
    """What one trainer saw."""

    model: Model
    arrivals: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # id, fingerprint
    fabrics: set[str] = dataclasses.field(default_factory=set)
    cut_at: int = 0
    reconnections: int = 0


@dataclasses.dataclass
class _Transfer:
    """One trainer's share of the large batches."""

    start: float
    end: float
    arrivals: list[tuple[int, int]]  # number, sum


def _train(
    fabric: str, addresses: list[str], model: Model, total: int, progress: Any, together: Any
) -> Iterator[_Training | _Transfer]:
    """A trainer. Whichever takes the count of samples past the half cuts one of its connections."""
    result = _Training(model)
    with Node(listen=None, fabric=fabric) as node:
        peers = [node.link(address, _TIMEOUT) for address in addresses]
        together.wait()
        for batch in node.read("train", addresses, connect_timeout=_TIMEOUT):
            learnable = ~batch["held_out"]
            model.learn(batch["sample"][learnable], batch["class"][learnable])
            result.arrivals += zip(
                batch["id"].tolist(), _fingerprints(batch["sample"]), strict=True
            )
            with progress.get_lock():
                before = progress.value
                progress.value = after = before + len(learnable)
            if before < total / 2 <= after:
                peers[0].reconnect()
                result.cut_at = after
        deadline = time.monotonic() + _TIMEOUT
        while result.cut_at and not result.reconnections and time.monotonic() < deadline:
            result.reconnections = node.stats()["link_handler"]["reconnections"]
            time.sleep(0.001)
        result.fabrics = {peer.fabric for peer in peers}
        yield result

        together.wait()
        start = time.monotonic()
        large = node.read("large", addresses, connect_timeout=_TIMEOUT)
        arrivals = [(number, _read_through(batch)) for number, batch in large]
        yield _Transfer(start, time.monotonic(), arrivals)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_child(pipe: Any, role: Callable[..., Iterator[object]], *arguments: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C, and ends this process
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        for result in role(*arguments):
            pipe.send(result)
    except Error as error:
        pipe.send(error)


class _Child:
    def __init__(self, role: Callable[..., Iterator[object]], *arguments: object) -> None:
        self.pipe, far_end = _SPAWN.Pipe(duplex=False)
        self.process = _SPAWN.Process(target=_run_child, args=(far_end, role, *arguments))
        self.process.start()
        far_end.close()

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _gather(children: Sequence[_Child]) -> list[Any]:
    """The next result of each. One that fails is noticed even while the others wait for it."""
    results = {}
    waiting: dict[Any, _Child] = {child.pipe: child for child in children}
    while waiting:
        child = waiting.pop(multiprocessing.connection.wait(waiting)[0])
        try:
            results[child] = child.pipe.recv()
        except EOFError:
            raise Error(Code.UNAVAILABLE, f"process {child.process.pid} died") from None
        if isinstance(results[child], Error):
            raise results[child]
    return [results[child] for child in children]


def _require_once(what: str, arrivals: list[tuple[int, int]], contents: Sequence[int]) -> None:
    counts = collections.Counter(number for number, _ in arrivals)
    missing = sum(number not in counts for number in range(len(contents)))
    repeated = len(arrivals) - len(counts)
    changed = len(set(arrivals) - set(enumerate(contents)))
    if missing or repeated or changed:
        raise Error(
            Code.DATA_LOSS, f"{what}: {missing} lost, {repeated} repeated, {changed} changed"
        )


def _say(topic: str, finding: str) -> None:
    print(f"{topic:<10} {finding}", flush=True)


def _report_training(data: Dataset, held_out: NDArray, results: list[_Training]) -> None:
    total = len(data.samples)
    _say("fabric", ", ".join(sorted({name for result in results for name in result.fabrics})))
    cutter = max(results, key=lambda result: result.cut_at)
    if not cutter.reconnections:
        raise Error(Code.INTERNAL, "no connection was cut and restored")
    _say("fault", f"a connection was cut after {cutter.cut_at} of {total} samples, and came back")

    arrivals = [arrival for result in results for arrival in result.arrivals]
    _require_once("samples", arrivals, _fingerprints(data.samples))
    shares = " + ".join(str(len(result.arrivals)) for result in results)
    _say("delivery", f"every sample arrived exactly once, with the same bytes: {shares} = {total}")

    model = results[0].model
    for result in results[1:]:
        model.absorb(result.model)
    correct = model.predict(data.samples[held_out]) == data.classes[held_out]
    _say("accuracy", f"{correct.mean():.1%} on {len(correct)} {data.task}")


def _report_speed(results: list[_Transfer]) -> None:
    arrivals = [arrival for result in results for arrival in result.arrivals]
    sums = [_read_through(_large_batch())] * (_WORKERS * _LARGE_BATCHES)
    _require_once("large batches", arrivals, sums)
    seconds = max(result.end for result in results) - min(result.start for result in results)
    rate = len(arrivals) * _LARGE_WORDS * 8 / seconds / 1e9
    _say("speed", f"{rate:.2f} GB/s: {len(arrivals)} batches of 4 MiB, with every cache line read")


def _run(data: Dataset, fabric: str) -> None:
    total = len(data.samples)
    _say("data", f"{data.description}: {total} samples of shape {data.samples.shape[1:]}")
    held_out = np.random.default_rng(0).permutation(total) < max(1, total // 5)
    columns = {
        "id": np.arange(total),
        "sample": data.samples,
        "class": data.classes,
        "held_out": held_out,
    }
    with contextlib.ExitStack() as stack:

        def start(*arguments: Any) -> _Child:
            return stack.enter_context(contextlib.closing(_Child(*arguments)))

        workers = [
            start(_work, fabric, i, {key: column[i::_WORKERS] for key, column in columns.items()})
            for i in range(_WORKERS)
        ]
        addresses = _gather(workers)
        shared = (Model(data), total, _SPAWN.Value("q", 0), _SPAWN.Barrier(_TRAINERS))
        trainers = [start(_train, fabric, addresses, *shared) for _ in range(_TRAINERS)]
        _say("processes", f"{_WORKERS} workers, at {' and '.join(addresses)}; {_TRAINERS} trainers")
        _report_training(data, held_out, _gather(trainers))
        _report_speed(_gather(trainers))
        for child in trainers + workers:
            child.process.join(_TIMEOUT)
            if child.process.exitcode != 0:
                raise Error(Code.INTERNAL, f"process {child.process.pid} did not exit cleanly")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the demo, and returns 0, or 1 if a check failed, or 2 if the data cannot be used."""
    parser = argparse.ArgumentParser(prog="podlink demo", description=__doc__)
    parser.add_argument(
        "--data", metavar="FILE", help="a .npy or .npz file (default: scikit-learn's digits)"
    )
    parser.add_argument(
        "--fabric", choices=["auto", "shm", "tcp"], default="auto", help="(default: auto)"
    )
    arguments = parser.parse_args(argv)
    data = None
    try:
        data = default_dataset() if arguments.data is None else dataset_from(arguments.data)
        _run(data, arguments.fabric)
    except Error as error:
        print(f"podlink demo: {error}", file=sys.stderr)
        return 2 if data is None else 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
