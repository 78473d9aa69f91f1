"""A pull of half the heads out of a token-major cache, beside whole blocks and beside NIXL.

The caches are those of a rank of Llama-3-8B that is 4 wide, and of a reader that is 8 wide.
"""

import dataclasses
import functools
import time

import numpy as np
from harness import Target, summarize, take_turns
from kv import ends, pairs
from kv.ends import POOL_BYTES, TIMEOUT
from kv.layers import HEAD_BYTES, PAGE_TOKENS, TENSORS, HalfHeads, Pages
from kv.pairs import CONTENDERS, PEERS, REGISTERED, TCP, TCP_PEERS

TOKENS = 4096
TURN_BYTES = TENSORS * TOKENS * HEAD_BYTES
PAGE_BYTES = PAGE_TOKENS * 2 * HEAD_BYTES
WHOLE = ", whole blocks"
PATHS = {"shm": (REGISTERED, PEERS), "tcp": (TCP, TCP_PEERS)}


class Podlink(ends.Podlink):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.wide, self.narrow = self._register("wide", 2), self._register("narrow", 1)

    def _register(self, name, heads):
        tensors = self.pool.view(np.uint16).reshape(
            TENSORS, -1, PAGE_TOKENS, heads, HEAD_BYTES // 2
        )
        return self.node.register_cache(name, list(tensors))

    def move(self, job):
        if not isinstance(job, Pages | HalfHeads):
            return super().move(job)
        far, near = job.pages()
        cache, options = self.wide, {}
        if isinstance(job, HalfHeads):
            cache, options = self.narrow, {"remote_slice": np.s_[:, job.head : job.head + 1]}
        begun = time.perf_counter()
        transfer = self.peer.pull("wide", far, cache, near, TIMEOUT, **options)
        submitted = time.perf_counter()
        transfer.wait()
        return submitted - begun, time.perf_counter() - begun


class Nixl(ends.Nixl):
    """Its descriptors are prepared once, and each job's indexes are worked out before the clock."""

    def accept(self, offer, near):
        super().accept(offer, near)
        if near:
            self.tables = {
                self.block_bytes: (self.near, self.far),
                HEAD_BYTES: (
                    self._runs("NIXL_INIT_AGENT", self.base),
                    self._runs(self.peer, offer[1]),
                ),
            }

    def _runs(self, owner, base):
        compressed = [[base, HEAD_BYTES, 0, HEAD_BYTES, POOL_BYTES // HEAD_BYTES]]
        return self.agent.prep_xfer_dlist(owner, np.array(compressed, np.uint64), "DRAM")

    def move(self, job):
        self.near, self.far = self.tables[job.block_bytes]
        return super().move(job)


def row(settings, work, ours, peers):
    rivals = [name for name, peer in peers.items() if peer.end is ends.Nixl]
    slicing = {
        name: dataclasses.replace(CONTENDERS[name], end=Podlink if name == ours else Nixl)
        for name in (ours, *rivals)
    }
    with pairs.started(settings, slicing, slicing) as (contenders, notes):
        pairs.prepare(contenders, notes, 1 << 20)
        whole = functools.partial(contenders[ours].move_as, Pages, PAGE_BYTES, TURN_BYTES)
        turns = {ours + WHOLE: whole} | {
            name: functools.partial(pair.move_as, HalfHeads, HEAD_BYTES, TURN_BYTES)
            for name, pair in contenders.items()
        }
        samples = take_turns(turns, settings.turns)
        notes += [f"{TOKENS:,} tokens: {TURN_BYTES >> 20} MiB", *contenders[ours].remarks()]
    targets = [Target(ours, ours + WHOLE, at_least=0.4), Target(ours, rivals, at_least=10)]
    return pairs.with_best_settings(summarize(work, "GB/s", samples, targets, notes))


def run(settings):
    for fabric, (ours, peers) in PATHS.items():
        if settings.wants(work := f"KV pull of half the heads, {HEAD_BYTES}-byte runs, {fabric}"):
            yield row(settings, work, ours, peers)
