"""What the demo's workers and trainers do."""

import dataclasses
import functools
import json
import os
import signal
import threading
import time
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from podlink._demo_task import Model
from podlink._dlpack import NDArray
from podlink.datasets import Dataset
from podlink.feed_reader import WorkerLostWarning
from podlink.node import Node

WORKERS = TRAINERS = 2
EPOCHS = 3
LARGE_BATCHES = 500
LARGE_BYTES = 4 << 20
TIMEOUT = 60.0
_WORDS_IN_A_CACHE_LINE = 8


@dataclasses.dataclass
class Plan:
    """An epoch has `steps` steps, in each of which every trainer takes a batch."""

    fabric: str
    steps: int

    @property
    def fatal_batch(self) -> int:
        """The batch of epoch 0 that a worker dies of."""
        return self.steps // 2 * TRAINERS

    # These two count the steps of all epochs, and lie in epoch 1.
    @property
    def checkpoint_step(self) -> int:
        return self.steps + self.steps // 3

    @property
    def fatal_step(self) -> int:
        return self.steps + 2 * self.steps // 3


def fingerprints(samples: NDArray) -> list[int]:
    return [zlib.crc32(samples[i : i + 1].tobytes()) for i in range(len(samples))]


def large_batch() -> NDArray:
    return np.arange(LARGE_BYTES // 8, dtype=np.uint64)


def read_through(batch: NDArray) -> int:
    return int(batch[::_WORDS_IN_A_CACHE_LINE].sum())


def work(plan: Plan, samples: NDArray, classes: NDArray, doom: Any) -> Iterator[str]:
    """A worker. It yields its address, and dies at the fatal batch if it can acquire `doom`."""
    length = plan.steps * TRAINERS

    @functools.cache
    def shuffled(epoch: int) -> list[NDArray]:
        return np.array_split(np.random.default_rng(epoch).permutation(len(samples)), length)

    def make_batch(epoch: int, index: int) -> dict[str, NDArray]:
        if (epoch, index) == (0, plan.fatal_batch) and doom.acquire(block=False):
            os.kill(os.getpid(), signal.SIGKILL)
        rows = shuffled(epoch)[index]
        return {"id": epoch * len(samples) + rows, "sample": samples[rows], "class": classes[rows]}

    large = large_batch()
    with Node(fabric=plan.fabric) as node:
        node.serve_dataset("train", make_batch, length=length)
        node.serve_dataset("large", lambda _epoch, index: (index, large), length=LARGE_BATCHES)
        yield node.address
        threading.Event().wait()


@dataclasses.dataclass
class Training:
    """What one trainer has learnt and seen."""

    model: Model
    step: int = 0
    arrivals: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # id, fingerprint
    fabrics: set[str] = dataclasses.field(default_factory=set)

    def save(self, path: Path, data: Dataset) -> None:
        progress = {"step": self.step, "arrivals": self.arrivals, "data": data.state_dict()}
        path.write_text(json.dumps({"parameters": self.model.parameters.tolist(), **progress}))

    def load(self, path: Path, data: Dataset) -> None:
        saved = json.loads(path.read_text())
        self.model.parameters = np.array(saved["parameters"])
        self.step, self.arrivals = saved["step"], list(map(tuple, saved["arrivals"]))
        data.load_state_dict(saved["data"])


@dataclasses.dataclass
class Trainer:
    """One of two ranks, which add their gradients up through the pipe `partner`."""

    plan: Plan
    addresses: list[str]
    rank: int
    partner: Any

    def train(self, model: Model, checkpoints: Path | None) -> Iterator[Training]:
        """Yields the result. With checkpoints it resumes, or saves one and waits to be killed."""
        warnings.simplefilter("ignore", WorkerLostWarning)  # the demo says so itself
        run = Training(model)
        path = checkpoints and checkpoints / f"rank{self.rank}.json"
        with Node(listen=None, fabric=self.plan.fabric) as node:
            data = self._open(node, "train")
            if path and path.exists():
                run.load(path, data)
                path = None
            while data.epoch < EPOCHS:
                for batch in data:
                    gradient = run.model.gradient(batch["sample"], batch["class"])
                    run.model.descend(gradient + self._swap(gradient))
                    ids = batch["id"].tolist()
                    run.arrivals += zip(ids, fingerprints(batch["sample"]), strict=True)
                    run.step += 1
                    if path and run.step == self.plan.checkpoint_step:
                        run.save(path, data)
                    if path and run.step == self.plan.fatal_step:
                        yield run
                        threading.Event().wait()
            run.fabrics = {worker["fabric"] for worker in data.stats()["workers"]} - {"", None}
        yield run

    def train_and_measure(self, model: Model) -> Iterator[object]:
        """Then yields when it began and ended to read large batches, and their numbers and sums."""
        yield from self.train(model, None)
        with Node(listen=None, fabric=self.plan.fabric) as node:
            data = self._open(node, "large")
            self._swap(len(data))  # both are ready
            start = time.monotonic()
            arrivals = [(number, read_through(batch)) for number, batch in data]
            yield start, time.monotonic(), arrivals

    def _open(self, node: Node, name: str) -> Dataset:
        return node.dataset(
            name, self.addresses, rank=self.rank, world_size=TRAINERS, timeout=TIMEOUT
        )

    def _swap(self, ours: object) -> Any:
        # If both sent first, a full pipe would block them for good.
        if self.rank == 0:
            self.partner.send(ours)
            return self.partner.recv()
        theirs = self.partner.recv()
        self.partner.send(ours)
        return theirs
