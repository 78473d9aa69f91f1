"""Workers and trainers in processes of their own, which a test drives one call at a time."""

import itertools
import multiprocessing
import os
import signal
import time

import numpy as np
from helpers import TIMEOUT
from processes import Process

import podlink

SMALL, LARGE = 4, 32 << 10  # in items of 8 bytes; a large batch is lent over shm


def numbered(start, stop, items=SMALL, pause=0.0, failure=None):
    """Arrays that are full of their own number. They all use one buffer."""
    buffer = np.empty(items, np.int64)
    for number in range(start, stop):
        if pause:
            time.sleep(pause)
        buffer[:] = number
        yield buffer
    if failure:
        raise failure


def number_of(batch):
    assert (batch == batch[0]).all()
    return int(batch[0])


def numbers(reader, count=None):
    return [number_of(batch) for batch in itertools.islice(reader, count)]


class Actor:
    """What runs in the other process."""

    def __init__(self, **options):
        self.node = podlink.Node(**options)

    def address(self):
        return self.node.address

    def serve(self, source, arguments, **options):
        self.feed = self.node.serve("f", source(*arguments), **options)

    def wait(self, **options):
        self.feed.wait(TIMEOUT, **options)

    def stats(self):
        return self.feed.stats()

    def read(self, addresses, **options):
        self.reader = self.node.read("f", addresses, timeout=TIMEOUT, **options)

    def take(self, count=None):
        return numbers(self.reader, count)

    def overwrite(self, count):
        self.held = list(itertools.islice(self.reader, count))
        for batch in self.held:
            batch[:] = -1

    def take_and_die(self, count, pause):
        for _ in range(count):
            time.sleep(pause)
            next(self.reader)
        os.kill(os.getpid(), signal.SIGKILL)


class Remote(Process):
    """An Actor's process."""

    context = multiprocessing.get_context("spawn")  # only such a child runs its exit handlers

    def __init__(self, **options):
        super().__init__(Actor, **options)
        self.address = self.call("address")

    def serve(self, *arguments, source=numbered, **options):
        self.call("serve", source, arguments, **options)
        return self
