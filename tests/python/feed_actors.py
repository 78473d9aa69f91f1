"""Workers and trainers in processes of their own, which a test drives one call at a time."""

import itertools
import multiprocessing
import os
import signal
import time

import numpy as np

import podlink

PATIENCE = 120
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
        self.feed.wait(PATIENCE, **options)

    def stats(self):
        return self.feed.stats()

    def read(self, addresses, **options):
        self.reader = self.node.read("f", addresses, timeout=PATIENCE, **options)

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


def _act(pipe, options):
    actor = Actor(**options)
    for method, arguments, keywords in iter(pipe.recv, None):
        try:
            pipe.send(getattr(actor, method)(*arguments, **keywords))
        except podlink.Error as error:
            pipe.send(error)


class Remote:
    """An Actor's process."""

    def __init__(self, **options):
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_act, args=(far_end, options))
        self.process.start()
        far_end.close()
        self.address = self.call("address")

    def start(self, method, *arguments, **keywords):
        self.pipe.send((method, arguments, keywords))

    def result(self):
        assert self.pipe.poll(PATIENCE)
        if isinstance(result := self.pipe.recv(), podlink.Error):
            raise result
        return result

    def call(self, method, *arguments, **keywords):
        self.start(method, *arguments, **keywords)
        return self.result()

    def serve(self, *arguments, source=numbered, **options):
        self.call("serve", source, arguments, **options)
        return self

    def exit(self):
        self.pipe.send(None)
        self.process.join(PATIENCE)
        assert self.process.exitcode == 0

    def kill(self):
        self.process.kill()
        self.process.join()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
