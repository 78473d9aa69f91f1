"""Data sets beside a plain feed and tf.data service, over many epochs, and on resuming."""

import functools
import time
from pathlib import Path

import numpy as np
from feed import contenders
from harness import Process, Sample, Target, summarize, take_turns
from suite_feed import FABRICS, FIRST_COME, TF, Field

import podlink

SPLITS, ENDLESS = 4, 2**50
KINDS = ("by index", f"{SPLITS} splits")
EPOCHS, EARLY_EPOCHS = 1000, 100
EARLY_STEP, LATE_STEP = 10, 1_000_000


class Worker(contenders.Worker):
    """Both kinds give the rows in the order of the feed suite."""

    def serve_datasets(self):
        rows, order = self.rows, self.order.tolist()
        by_index, by_split = KINDS
        self.node.serve_dataset(by_index, lambda _, i: rows[order[i % len(order)]], length=ENDLESS)
        self.node.serve_dataset(
            by_split,
            lambda _, split: contenders.endless(rows, self.order[split::SPLITS]),
            splits=SPLITS,
        )
        return self.node.address


class Trainer(contenders.Consumer):
    def __init__(self, nbytes, fabric, name, address):
        super().__init__(nbytes, contenders.order_of(nbytes))
        node = podlink.Node(listen=None, fabric=fabric, peer_timeout=contenders.FROZEN_SECONDS)
        self.batches = iter(node.dataset(name, address))


def rates(settings, size, nbytes, unit, lead_in, count):
    with Field(settings, nbytes, unit) as field:
        worker = field.start(Worker, nbytes, field.loops, False)
        address = worker.call("serve_datasets")
        for kind in KINDS:
            for fabric in FABRICS:
                trainer = field.start(Trainer, nbytes, fabric, kind, address)
                field.enter((kind, f"podlink {fabric}"), [trainer], [worker.pid], lead_in, count)
        field.enter_podlink([FIRST_COME], lead_in, count)
        if small := unit != "GB/s":
            field.enter_tf(200, 1_500)
        samples = take_turns(field.turns, settings.turns)
    others = {f"feed, {fabric}": samples[FIRST_COME, f"podlink {fabric}"] for fabric in FABRICS}
    others |= {TF: samples[TF]} if TF in samples else {}
    targets = [Target(f"podlink {f}", f"feed, {f}", None if small else 0.8) for f in FABRICS]
    targets += [Target(f"podlink {fabric}", TF, at_least=50) for fabric in FABRICS]
    for kind in KINDS:
        ours = {key[1]: taken for key, taken in samples.items() if key[0] == kind}
        yield summarize(f"Data set, {size}, {kind}", unit, ours | others, targets, field.notes)


def mixed(epoch, index):
    return {"image": np.full(256 << 10, index % 251, np.uint8), "at": np.array([epoch, index])}


def mixed_split(epoch, split):
    return (mixed(epoch, index) for index in range(split, 32, SPLITS))


class SmallWorker:
    def __init__(self):
        self.node = podlink.Node()
        self.node.serve_dataset("short", mixed, length=32)
        self.node.serve_dataset("splits", mixed_split, splits=SPLITS)
        self.node.serve_dataset("long", mixed, length=2 * LATE_STEP)

    def address(self):
        return self.node.address


class SmallTrainer:
    def __init__(self, address):
        self.node, self.address = podlink.Node(listen=None), address
        self.datasets = [self.node.dataset(name, address) for name in ("short", "splits")]

    def read_until(self, epoch):
        for data in self.datasets:
            for each in range(data.epoch, epoch):
                assert [batch["at"].tolist() for batch in data] == [[each, i] for i in range(32)]

    def resume(self, step):
        """Seconds from opening the data set to its first batch."""
        with self.node.dataset("long", self.address) as data:
            data.set_epoch(1, step=step)
            state = data.state_dict()
        start = time.monotonic()
        with self.node.dataset("long", self.address) as data:
            data.load_state_dict(state)
            batch = next(iter(data))
            end = time.monotonic()
        assert batch["at"].tolist() == [1, step]
        return end - start


def resident_megabytes(*pids):
    return sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids) * 4096 / 1e6


def memory(work):
    """Sampled over the last epochs before each mark, since the collectors' cycles make it swing."""
    samples = {}
    with Process(SmallWorker) as worker, Process(SmallTrainer, worker.call("address")) as trainer:
        for mark in (EARLY_EPOCHS, EPOCHS):
            taken = samples[f"at epoch {mark:,}"] = []
            for epoch in range(mark - 20, mark + 1):
                trainer.call("read_until", epoch)
                taken.append(Sample(resident_megabytes(worker.pid, trainer.pid)))
    early, late = samples
    return summarize(work, "MB", samples, [Target(late, early, at_most=1.1)])


def resuming(settings, work):
    with Process(SmallWorker) as worker, Process(SmallTrainer, worker.call("address")) as trainer:

        def turn(step):
            return Sample(1e3 * trainer.call("resume", step))

        turns = {f"at step {s:,}": functools.partial(turn, s) for s in (EARLY_STEP, LATE_STEP)}
        early, late = turns
        samples = take_turns(turns, 40 * settings.turns)
    return summarize(work, "ms", samples, [Target(late, early, at_most=1.1)])


def run(settings):
    if settings.wants("Data set, 4 MiB"):
        yield from rates(settings, "4 MiB", 4 << 20, "GB/s", 64, 256)
    if settings.wants("Data set, 1 KiB"):
        yield from rates(settings, "1 KiB", 1 << 10, "elements/s", 20_000, 100_000)
    if settings.wants(work := "Data set, memory of a worker and a trainer"):
        yield memory(work)
    if settings.wants(work := "Data set, resuming, to the first batch"):
        yield resuming(settings, work)
