"""The life of a worker process that a loader has started."""

import dataclasses
import io
import os
import pickle
import time
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from podlink._ffi.forking import ensure_runtime
from podlink._ffi.threads import Thread
from podlink._loader import collation
from podlink._loader.making import BatchOrder, Maker, StreamOrder
from podlink._loader.processes import STOP_SECONDS, Parent
from podlink._source import tasks
from podlink.dataset_serving import ServedDataset
from podlink.node import Node

NAME = "loader"


@dataclasses.dataclass
class Job:
    """All that a loader's workers are given."""

    maker: Maker
    workers: int
    base_seed: int
    secret: str


def _shared(number: int) -> None:
    """Stands in a FrozenJob's bytes for one of its shared objects."""


class FrozenJob:
    """A job for workers that are not forked, so that replacements get it as it was at first.

    Tensors, locks and the like are left for multiprocessing, which shares them as a process starts.
    """

    def __init__(self, job: Job) -> None:
        shared: list[object] = []
        reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]

        class Pickler(pickle.Pickler):
            def reducer_override(self, value: object) -> Any:
                kinds = type(value).__mro__
                if callable(value) or not (
                    kinds[0] in reducers
                    or any(kind.__module__.startswith("multiprocessing.") for kind in kinds)
                ):
                    return NotImplemented
                shared.append(value)
                return _shared, (len(shared) - 1,)

        Pickler(file := io.BytesIO()).dump(job)
        self._pickled, self._shared = file.getvalue(), shared

    def thaw(self) -> Job:
        shared = self._shared

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                return shared.__getitem__ if found is _shared else found

        job: Job = Unpickler(io.BytesIO(self._pickled)).load()
        del self._pickled
        return job


def pack(order: tuple[Any, ...]) -> Any:
    """A sampler's keys may be any objects. Only the trainer has the secret to send them with."""
    return np.frombuffer(pickle.dumps(tuple(order), pickle.HIGHEST_PROTOCOL), np.uint8)


def _close_when_told(parent: Parent, served: ServedDataset) -> None:
    parent.wait_for_stop()
    served.close()
    time.sleep(STOP_SECONDS)
    os._exit(1)  # a batch is stuck, and the parent may be gone


def work(job: Job | FrozenJob, worker: int, parent: Parent) -> None:
    """Makes batches on the main thread, where signal handlers and worker_init_fn expect them."""
    job = job.thaw() if isinstance(job, FrozenJob) else job
    maker = job.maker
    torch.set_num_threads(1)
    ensure_runtime()
    maker.start(worker, job.workers, job.base_seed)
    iterable = isinstance(maker.dataset, torch.utils.data.IterableDataset)

    def make(epoch: int, index: int, key: Any) -> Any:
        order = pickle.loads(key)
        return maker.stream(StreamOrder(*order)) if iterable else maker.batch(BatchOrder(*order))

    node = Node(secret=job.secret)
    length, splits = (None, 1) if iterable else (0, None)
    served = node._offer_dataset(NAME, length, splits, keyed=True)
    collation.take_over(served._handle.value)
    parent.report({"worker": worker, "address": node.address})
    Thread("parent", _close_when_told, parent, served).start()
    tasks.Maker(served._handle.value, make).run()
