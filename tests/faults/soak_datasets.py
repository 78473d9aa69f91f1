"""How a soak's workers serve data sets, and how its trainers read, checkpoint and resume them."""

import contextlib
import functools
import itertools
import json
import random
import time
from pathlib import Path

from contents import SMALL, payload, received
from soak_order import INDEXED, SPLITS, keys_of, name_of, names_in_split

KINDS = {"indexes": list(INDEXED), "splits": list(SPLITS)}
MOST_RANKS = 3
# One batch in so many takes long enough to be asked of another worker too.
SLOW_BATCHES, SLOW_SECONDS = 500, 0.4


class Sources:
    """The data sets of one of a worker's nodes."""

    def __init__(self, worker, fabric):
        self._worker, self._fabric = worker, fabric
        self._rng = random.Random(worker.rng.random())
        self._served = {dataset: self._serve(dataset) for dataset in [*INDEXED, *SPLITS]}

    def _serve(self, dataset):
        function = self._split if dataset in SPLITS else self._indexed
        return self._worker.nodes[self._fabric].serve_dataset(
            dataset,
            functools.partial(function, dataset),
            length=INDEXED.get(dataset),
            splits=SPLITS.get(dataset),
            keyed=dataset == "keyed",
            threads=1 + self._worker.rank,
        )

    def _batch(self, name):
        if self._rng.randrange(SLOW_BATCHES) == 0:
            time.sleep(SLOW_SECONDS)
        self._worker.journal.write("served", self._worker.round, fabric=self._fabric, batch=name)
        return name, payload(name)

    def _indexed(self, dataset, epoch, index, key=None):
        return self._batch(name_of(dataset, epoch, index if key is None else key))

    def _split(self, dataset, epoch, split):
        return map(self._batch, names_in_split(dataset, epoch, split))

    def drain(self, dataset, timeout):
        """Drains a data set and serves it anew, unless another thread is at that."""
        if served := self._served.pop(dataset, None):
            served.drain(timeout)
            self._served[dataset] = self._serve(dataset)


class Training:
    """One job of a trainer, for a round. Each run resumes the last checkpoint, on any world size.

    So does the first run of a trainer that takes the place of a killed one.
    """

    def __init__(self, trainer, round, fabric, kind, timeout):
        self._trainer, self._round, self._fabric, self._kind = trainer, round, fabric, kind
        self._timeout = timeout
        job = f"{round}-{fabric}-{kind}-{trainer.rank}"
        self._runs = (f"{job}/{trainer.who}/{number}" for number in itertools.count())
        self._checkpoint = Path(trainer.setting.checkpoints, job)
        # Each incarnation draws the same job.
        rng = random.Random(f"{trainer.setting.seed}/{job}")
        self._dataset, self._epoch = rng.choice(KINDS[kind]), rng.randrange(1000)
        self._options = {
            "remainder": rng.choice(["drop", "pad", "uneven"]),
            "interleave": rng.choice([1, 2, 3, 8]),
            "steps": rng.choice([None, 60, 150]) if self._dataset == f"{SMALL}splits" else None,
        }
        self._rng = random.Random(f"{trainer.setting.seed}/{job}/{trainer.who}")

    def _write(self, kind, **fields):
        self._trainer.journal.write(kind, self._round, fabric=self._fabric, **fields)

    def train(self, through):
        while not self._trainer.has_ended(self._round):
            with contextlib.ExitStack() as stack:
                self._run(next(self._runs), stack, through)

    def _run(self, run, stack, through):
        rng = self._rng
        world_size = 1 if self._dataset == "keyed" else rng.randint(1, MOST_RANKS)
        ranks = [stack.enter_context(self._open(rank, world_size)) for rank in range(world_size)]
        self._write(
            "began",
            run=run,
            dataset=self._dataset,
            world_size=world_size,
            options=self._options,
            epoch=self._epoch,
            resumes=self._resume(ranks),
        )
        # Small batches are taken in bursts, so that orders have many.
        burst = 25 if self._dataset.startswith(SMALL) else 1
        passes = {}
        for turn in range(1, 1 + burst * rng.randint(1, 40)):
            passes = passes or {rank: through(self._begin(data)) for rank, data in enumerate(ranks)}
            passes = {rank: each for rank, each in passes.items() if self._take(run, rank, each)}
            if turn == 1 or rng.random() < 0.3 / burst:
                self._save([run, turn], ranks)
                self._trainer.succeeded(self._fabric, self._kind)
            if self._trainer.has_ended(self._round):
                return
            if turn % burst == 0:
                time.sleep(rng.uniform(0, 0.1 * world_size))

    def _open(self, rank, world_size):
        return self._trainer.nodes[self._fabric].dataset(
            self._dataset,
            self._trainer.addresses[self._fabric],
            rank=rank,
            world_size=world_size,
            prefetch=self._rng.choice([None, None, 1, 4]),
            timeout=self._timeout,
            connect_timeout=self._timeout,
            **self._options,
        )

    def _begin(self, data):
        return data.read(keys_of(data.epoch)) if self._dataset == "keyed" else iter(data)

    def _take(self, run, rank, batches):
        """Returns whether there was a batch."""
        for name, data in batches:
            self._write("took", run=run, rank=rank, **received(name, data))
            self._trainer.use(self._rng, name, data)
            return True
        self._write("took", run=run, rank=rank, name=None)
        return False

    def _save(self, after, ranks):
        saved = {"after": after, "states": [data.state_dict() for data in ranks]}
        (draft := self._checkpoint.with_suffix(".new")).write_text(json.dumps(saved))
        draft.replace(self._checkpoint)

    def _resume(self, ranks):
        """Returns the run and the turn after which the checkpoint was taken, if there is one."""
        if not self._checkpoint.exists():
            for data in ranks:
                data.set_epoch(self._epoch)
            return None
        saved = json.loads(self._checkpoint.read_text())
        alone = self._dataset in INDEXED and self._rng.random() < 0.5
        for data in ranks:
            data.load_state_dict(saved["states"][0] if alone else saved["states"])
        return saved["after"]
