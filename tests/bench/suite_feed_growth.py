"""How a feed's time and memory grow with feeds, workers and elements."""

import collections
import contextlib
import itertools
import os
import time
from pathlib import Path

import numpy as np
from harness import Process, Sample, Target, summarize, take_turns

import podlink

ELEMENT = np.arange(128)
ELEMENTS_PER_FEED = 2000


def resident_mib(*pids):
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids)
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


class Workers:
    def __init__(self, count):
        self.nodes = [podlink.Node() for _ in range(count)]

    def serve(self, names, elements):
        self.feeds = [
            node.serve(name, itertools.repeat(ELEMENT, elements))
            for node in self.nodes
            for name in names
        ]
        return [node.address for node in self.nodes]

    def wait(self):
        for feed in self.feeds:
            feed.wait(60)


class Trainer:
    def __init__(self):
        self.node = podlink.Node(listen=None)

    def open(self, names, addresses):
        self.readers = [self.node.read(name, addresses, connect_timeout=60) for name in names]

    def read(self, count=None):
        """Takes from each reader in turn, and returns how many batches came."""
        steps = itertools.islice(zip(*self.readers, strict=True), count)
        ((taken, last),) = collections.deque(enumerate(steps, 1), maxlen=1)
        assert (np.array(last) == ELEMENT).all()
        return taken * len(self.readers)


def epoch(stack, workers, feeds):
    """Returns a turn that serves and reads everything, and gives its seconds and memory."""
    serving, trainer = (
        stack.enter_context(Process(Workers, workers)),
        stack.enter_context(Process(Trainer)),
    )
    names = [f"feed {i}" for i in range(feeds)]

    def turn():
        start = time.monotonic()
        trainer.call("open", names, serving.call("serve", names, ELEMENTS_PER_FEED))
        taken = trainer.call("read")
        serving.call("wait")
        seconds = time.monotonic() - start
        assert taken == workers * feeds * ELEMENTS_PER_FEED
        return seconds, resident_mib(serving.pid, trainer.pid)

    return turn


def growth(settings, what, sizes):
    """`sizes` gives the workers and feeds for each count. A ratio of 1 is in proportion."""
    if not settings.wants(f"Feed growth, {what}"):
        return
    with contextlib.ExitStack() as stack:
        results = take_turns({n: epoch(stack, *size) for n, size in sizes.items()}, 3)
    pairs = itertools.pairwise(sizes)
    targets = [Target(f"{more} {what}", f"{fewer} {what}", at_most=1) for fewer, more in pairs]
    for column, (figure, unit, scale) in enumerate([("time", "ms", 1e3), ("memory", "MiB", 1)]):
        samples = {
            f"{n} {what}": [Sample(turn[column] * scale / n) for turn in turns]
            for n, turns in results.items()
        }
        yield summarize(f"Feed growth, {what}: {figure} for each", unit, samples, targets)


def long_run(settings):
    total = 1_000_000 if settings.quick else 10_000_000
    work = f"Feed growth, memory over {total:,} elements"
    if not settings.wants(work):
        return
    with Process(Workers, 1) as worker, Process(Trainer) as trainer:
        trainer.call("open", ["long"], worker.call("serve", ["long"], 2 * total))
        resident = []
        for _ in range(20):
            assert trainer.call("read", total // 20) == total // 20
            resident.append(Sample(resident_mib(worker.pid, trainer.pid)))
    samples = {"first quarter": resident[:5], "last quarter": resident[-5:]}
    yield summarize(work, "MiB", samples, [Target("last quarter", "first quarter", at_most=1.1)])


def run(settings):
    yield from growth(settings, "feeds", {n: (1, n) for n in (10, 100)})
    yield from growth(settings, "workers", {n: (n, 1) for n in (1, 16, 256)})
    yield from long_run(settings)
