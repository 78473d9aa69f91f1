"""What a worker does: it makes batches as one of torch's would, and wraps them for the trainer."""

import dataclasses
import itertools
import json
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterDataPipe, _DatasetKind, default_collate, default_convert
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data.graph_settings import apply_random_seed

from podlink._batch import exact
from podlink._batch.kinds import objects
from podlink._loader import digest, failures, randomness


class BatchOrder(NamedTuple):
    """The key of one batch of a map-style data set."""

    seed: int
    batched: bool
    keys: Any


class StreamOrder(NamedTuple):
    """The key of what one worker id gets from one pass over an iterable data set."""

    worker: int
    workers: int
    seed: int
    shared_seed: int | None  # a DataPipe's
    reuse: int  # how many passes the workers have had before
    randomness: str | None  # what the one before left, if it reached its end
    batch_size: int | None
    drop_last: bool
    skip: int | None  # None if the stream is over


class Piece(NamedTuple):
    """An item of a stream. Its last one has `randomness` and no batch."""

    worker: int
    digest_before: int
    digest: int
    failure: failures.Failure | None
    randomness: str | None
    batch: Any


@dataclasses.dataclass
class Maker:
    """One worker's copy of the data set. It relies on the process's generators and worker info."""

    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    worker_init_fn: Callable[[int], object] | None
    is_local: bool = False  # the process is one that its reader has started

    def start(self, worker: int, workers: int, base_seed: int) -> None:
        """Seeds the process as torch does, and runs worker_init_fn."""
        self._where = f"DataLoader worker process {worker}"
        self._failure = None
        objects.sending.set(self.is_local)
        seed = base_seed + worker
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(torch_worker._generate_state(base_seed, worker))
        self.info = torch_worker._worker_info = torch_worker.WorkerInfo(
            id=worker, num_workers=workers, seed=seed, dataset=self.dataset
        )
        try:
            if self.worker_init_fn is not None:
                self.worker_init_fn(worker)
        except Exception as exception:
            self._failure = failures.describe(exception, self._where)
        self._initial = randomness.capture(self._sources())

    def _sources(self) -> randomness.Sources:
        return {**randomness.GLOBALS, **randomness.sources_in(self.dataset, "dataset")}

    def _fetcher(self, kind: int, batched: bool, drop_last: bool) -> Any:
        collate_fn = self.collate_fn or (default_collate if batched else default_convert)
        return _DatasetKind.create_fetcher(kind, self.dataset, batched, collate_fn, drop_last)

    def batch(self, order: BatchOrder) -> tuple[failures.Failure | None, Any]:
        if self._failure:
            return self._failure, None
        randomness.seed_globals(order.seed)
        try:
            batch = self._fetcher(_DatasetKind.Map, order.batched, False).fetch(order.keys)
        except Exception as exception:
            return failures.describe(exception, self._where), None
        return None, exact(batch)

    def stream(self, order: StreamOrder) -> Iterator[tuple[Any, ...]]:
        if order.skip is None:
            return
        if order.randomness:
            randomness.restore(self._sources(), randomness.from_plain(json.loads(order.randomness)))
        elif order.reuse:
            randomness.seed_globals(randomness.derive_seed(order.seed, order.reuse, order.worker))
        else:
            randomness.restore(self._sources(), self._initial)
        after = 0
        for number, (failure, batch) in enumerate(self._outcomes(order)):
            before, after = after, digest.fold(after, batch)
            if number >= order.skip:
                yield order.worker, before, after, failure, None, exact(batch)
        left = json.dumps(randomness.to_plain(randomness.capture(self._sources())))
        yield order.worker, after, after, None, left, None

    def _outcomes(self, order: StreamOrder) -> Iterator[tuple[failures.Failure | None, Any]]:
        """As with torch, an iterator that has raised is asked again."""
        if self._failure:
            yield self._failure, None
            return
        batched, fetcher = order.batch_size is not None, None
        places = [None] * order.batch_size if order.batch_size is not None else None
        for attempt in itertools.count():
            if attempt and fetcher is None:
                return
            try:
                if fetcher is None:
                    if isinstance(self.dataset, IterDataPipe):
                        shared = torch.Generator().manual_seed(order.shared_seed)
                        apply_random_seed(self.dataset, shared)
                    fetcher = self._fetcher(_DatasetKind.Iterable, batched, order.drop_last)
                batch = fetcher.fetch(places)
            except StopIteration:
                return
            except Exception as exception:
                yield failures.describe(exception, self._where), None
            else:
                yield None, batch
                del batch
