"""How long KV calls take from Python: submitting many blocks, and pulling one."""

import functools
import threading
import time

import numpy as np
from harness import Process, Sample, Target, summarize, take_turns
from kv import pairs
from kv.ends import TIMEOUT
from kv.pairs import ALLOCATED, PEERS, REGISTERED, SOCKETS, TCP

import podlink

BLOCK_BYTES = 4096
SUBMITTED, PULLS = 100_000, 2000
SUBMIT = f"Submitting {SUBMITTED:,} blocks from Python"
ONE_PULL = "One 4 KiB pull from Python"
OURS = (ALLOCATED, REGISTERED, TCP)


def percentile_rows(work, seconds, targets, notes=()):
    """Each turn of each contender is a list of times."""
    for name, percent in (("median", 50), ("p99", 99)):
        samples = {
            contender: [Sample(np.percentile(turn, percent) * 1e6) for turn in turns]
            for contender, turns in seconds.items()
        }
        yield pairs.with_best_settings(summarize(f"{work}, {name}", "µs", samples, targets, notes))


def submitting(settings, contenders, notes):
    def turn(pair):
        (seconds, _), _ = pair.run("move", SUBMITTED)
        return Sample(seconds * 1e3)

    turns = {name: functools.partial(turn, pair) for name, pair in contenders.items()}
    del turns[SOCKETS]
    targets = [
        Target(name, against, at_most=1) for name in (ALLOCATED, TCP) for against in ("", [*PEERS])
    ]
    samples = take_turns(turns, min(settings.turns, 5))
    return pairs.with_best_settings(summarize(SUBMIT, "ms", samples, targets, notes))


def pulling_one(settings, contenders, notes):
    def turn(pair):
        return pair.run("pull_each", PULLS, [1] * PULLS)[0]

    turns = {name: functools.partial(turn, pair) for name, pair in contenders.items()}
    targets = [Target(name, SOCKETS, at_most=2 if name == TCP else 0.5) for name in OURS]
    return percentile_rows(ONE_PULL, take_turns(turns, settings.turns), targets, notes)


class Sharer:
    """One end of a link that carries a large transfer and small calls."""

    LARGE = (1024, 1 << 20)

    def __init__(self, fabric):
        self.node = podlink.Node(fabric=fabric, peer_timeout=TIMEOUT)
        self.large = self.node.allocate_cache("large", 1, self.LARGE, "uint8")
        self.small = self.node.allocate_cache("small", 1, (1, BLOCK_BYTES), "uint8")
        self.large.tensors[0].fill(1)

    def address(self):
        return self.node.address

    def link(self, address):
        self.peer = self.node.link(address, TIMEOUT)
        self.blocks = np.random.default_rng(0).permutation(self.LARGE[0])

    def time_small_calls(self, beside_large):
        """A push is a round trip through the link on every fabric, which a pull on shm is not."""
        stop = threading.Event()

        def keep_pulling():
            while not stop.is_set():
                self.peer.pull("large", self.blocks, self.large, self.blocks[::-1], None).wait()

        puller, seconds = threading.Thread(target=keep_pulling), []
        if beside_large:
            puller.start()
        for _ in range(200):
            time.sleep(0.001)
            begun = time.perf_counter()
            self.peer.push(self.small, [0], "small", [0], TIMEOUT).wait()
            seconds.append(time.perf_counter() - begun)
        stop.set()
        if beside_large:
            puller.join()
        return Sample(np.percentile(seconds, 99) * 1e6)


def beside_a_large_transfer(settings, work, fabric):
    with Process(Sharer, fabric) as near, Process(Sharer, fabric) as far:
        near.call("link", far.call("address"))
        turns = {
            "podlink alone": lambda: near.call("time_small_calls", False),
            "podlink beside 1 GiB pulls": lambda: near.call("time_small_calls", True),
        }
        return summarize(work, "µs", take_turns(turns, min(settings.turns, 5)))


def run(settings):
    # These go first, since the kernel is busy for seconds after the pools below are freed.
    for fabric in ("shm", "tcp"):
        if settings.wants(work := f"A 4 KiB push on a busy link, p99, {fabric}"):
            yield beside_a_large_transfer(settings, work, fabric)
    if settings.wants(SUBMIT) or settings.wants(ONE_PULL):
        with pairs.started(settings, [*OURS, SOCKETS, *PEERS]) as (contenders, notes):
            pairs.prepare(contenders, notes, BLOCK_BYTES)
            if settings.wants(SUBMIT):
                yield submitting(settings, contenders, notes)
            if settings.wants(ONE_PULL):
                yield from pulling_one(settings, contenders, notes)
