"""How the cost of KV transfers grows with blocks, bytes and peers, and what idling costs."""

import contextlib
import functools
import itertools
import resource
import time
from pathlib import Path

import numpy as np
from harness import Process, Sample, Target, cpu_seconds, summarize, take_turns
from kv.ends import POOL_BYTES, TIMEOUT

import podlink

PEER_COUNTS, IDLE_LINKS = (1, 16, 256), 100
PEER_SHAPE = (8, 32 << 10)  # what each peer pulls
# The label of each case, with its number of blocks and their size.
SIZES = {
    "blocks": {"10,000 of 4 KiB": (10_000, 4 << 10), "100,000 of 4 KiB": (100_000, 4 << 10)},
    "bytes": {"1,000 of 40 KiB": (1000, 40 << 10), "1,000 of 400 KiB": (1000, 400 << 10)},
}


class Nodes:
    """A node that serves a cache, or any number of nodes that pull from one."""

    def __init__(self, fabric):
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self.fabric, self.node, self.links = fabric, podlink.Node(fabric=fabric), []
        self.random = np.random.default_rng(0)

    def serve(self, block_bytes):
        shape = (POOL_BYTES // block_bytes, block_bytes // 8)
        cache = self.node.allocate_cache(str(block_bytes), 1, shape, "int64")
        cache.tensors[0][:] = np.arange(shape[0])[:, None]
        return self.node.address

    def wait(self):
        self.node.next_cache_event()

    def link(self, address, count, blocks, block_bytes):
        for _ in range(count):
            node = podlink.Node(None, self.fabric)
            cache = node.allocate_cache(None, 1, (blocks, block_bytes // 8), "int64")
            cache.tensors[0].fill(-1)
            self.links.append((node.link(address, TIMEOUT), cache))

    def pull(self, first, end, count):
        """Times some of the links, each pulling shuffled blocks at once."""
        jobs = []
        for peer, cache in self.links[first:end]:
            block_bytes = 8 * cache.shape[1]
            far = self.random.choice(POOL_BYTES // block_bytes, count, replace=False)
            near = self.random.choice(cache.shape[0], count, replace=False)
            jobs.append((peer, str(block_bytes), far, cache, near))
        begun = time.perf_counter()
        for transfer in [peer.pull(*arguments, TIMEOUT) for peer, *arguments in jobs]:
            transfer.wait()
        seconds = time.perf_counter() - begun
        for _, _, far, cache, near in jobs:
            assert (cache.tensors[0][near] == far[:, None]).all()
        return Sample(seconds * 1e3)


@contextlib.contextmanager
def two_sides(fabric):
    with Process(Nodes, fabric) as server, Process(Nodes, fabric) as clients:
        yield server, clients


def private_megabytes(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def growth_in_size(settings, work, fabric, cases):
    with two_sides(fabric) as (server, clients):
        turns, link_of = {}, {}
        for label, (count, block_bytes) in cases.items():
            if block_bytes not in link_of:
                blocks, link_of[block_bytes] = POOL_BYTES // block_bytes, len(link_of)
                clients.call("link", server.call("serve", block_bytes), 1, blocks, block_bytes)
                clients.call("pull", -1, None, blocks)  # so that every page is in use
            link = link_of[block_bytes]
            turns[label] = functools.partial(clients.call, "pull", link, link + 1, count)
        small, large = cases
        samples, memory = take_turns(turns, settings.turns), private_megabytes(clients)
        notes = [f"the puller ends with {memory:.0f} MiB besides its caches"]
        return summarize(work, "ms", samples, [Target(large, small, at_most=10)], notes)


def growth_in_peers(settings, work, fabric):
    with two_sides(fabric) as (server, clients):
        address, linked = server.call("serve", PEER_SHAPE[1]), 0
        turns, memory, before = {}, {}, private_megabytes(server)
        for peers in PEER_COUNTS:
            clients.call("link", address, peers - linked, *PEER_SHAPE)
            linked, label = peers, f"{peers} peer{'s' * (peers > 1)}"
            turns[label] = functools.partial(clients.call, "pull", 0, peers, PEER_SHAPE[0])
            turns[label]()
            memory[label] = [Sample(max(private_megabytes(server) - before, 0.004))]
        labels = list(turns)
        targets = [Target(more, fewer, at_most=16) for fewer, more in itertools.pairwise(labels)]
        yield summarize(
            f"{work}: each pulls 256 KiB", "ms", take_turns(turns, settings.turns), targets
        )
        yield summarize(f"{work}: the server's added memory", "MiB", memory, targets)


def idling(settings, work, fabric):
    with two_sides(fabric) as (server, clients):
        clients.call("link", server.call("serve", PEER_SHAPE[1]), IDLE_LINKS, *PEER_SHAPE)
        clients.call("pull", 0, None, 1)
        server.start("wait")

        def turn():
            before, begun = cpu_seconds(server.pid), time.monotonic()
            time.sleep(2.5)
            return Sample(100 * (cpu_seconds(server.pid) - before) / (time.monotonic() - begun))

        samples = take_turns({"podlink": turn}, 1 if settings.quick else 3)
        return summarize(work, "% of a core", samples, [Target("podlink", "", at_most=0.5)])


def run(settings):
    for fabric in ("shm", "tcp"):
        for what, cases in SIZES.items():
            if settings.wants(work := f"KV growth, 10 times the {what}, {fabric}"):
                yield growth_in_size(settings, work, fabric, cases)
        if settings.wants(work := f"KV growth in peers, {fabric}"):
            yield from growth_in_peers(settings, work, fabric)
        if settings.wants(
            work := f"An idle node with {IDLE_LINKS} links and a blocked wait, {fabric}"
        ):
            yield idling(settings, work, fabric)
