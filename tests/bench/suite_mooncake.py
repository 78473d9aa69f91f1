"""podlink.mooncake beside Mooncake, through the call with which SGLang writes a request's cache.

The cache is that of Llama-3-8B, with a region for the keys and one for the values of each layer.
"""

import dataclasses
import functools
import importlib
import time

from harness import Target, summarize, take_turns
from kv import ends, pairs
from kv.layers import HEAD_BYTES, PAGE_TOKENS, TENSOR_BYTES, TENSORS, Pages
from kv.pairs import TCP_PEERS, Contender

TOKENS, TOKEN_BYTES = 1024, 8 * HEAD_BYTES
# The tokens in a range. SGLang joins the pages that follow one another on both sides.
RANGES = {
    f"shuffled pages of {PAGE_TOKENS} tokens": PAGE_TOKENS,
    "shuffled pages of 1 token": 1,
    "consecutive pages": TOKENS,
}


class Engine(ends.End):
    def __init__(self, module, options):
        super().__init__()
        self.engine = importlib.import_module(module).TransferEngine(**options)
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        regions = [self.base + index * TENSOR_BYTES for index in range(TENSORS)]
        assert self.engine.batch_register_memory(regions, [TENSOR_BYTES] * TENSORS) == 0

    def offer(self, block_bytes):
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.base

    def accept(self, offer, near):
        self.peer, self.far_base = offer

    def move(self, job):
        size, (far, near) = job.block_bytes, job.far_and_near()
        ours, theirs = (self.base + near * size).tolist(), (self.far_base + far * size).tolist()
        lengths = [size] * job.count
        begun = time.perf_counter()
        assert self.engine.batch_transfer_sync_write(self.peer, ours, theirs, lengths) == 0
        return (time.perf_counter() - begun,) * 2

    def remarks(self):
        return ends.remarks_of(self.engine.node)


# The harness freezes a contender between its turns.
OURS = {
    f"podlink.mooncake {fabric}": Contender(
        Engine, ("podlink.mooncake", {"fabric": fabric, "peer_timeout": 3600})
    )
    for fabric in ("shm", "tcp")
}
RIVALS = {
    name: dataclasses.replace(peer, end=Engine, arguments=("mooncake.engine", {}))
    for name, peer in TCP_PEERS.items()
    if peer.end is ends.Mooncake
}


def run(settings):
    works = {f"Mooncake's batch write, {name}": tokens for name, tokens in RANGES.items()}
    if not (works := {work: tokens for work, tokens in works.items() if settings.wants(work)}):
        return
    nbytes = TENSORS * TOKENS * TOKEN_BYTES
    targets = [Target(name, [*RIVALS], at_least=2) for name in OURS]
    with pairs.started(settings, OURS | RIVALS, OURS | RIVALS) as (contenders, notes):
        pairs.prepare(contenders, notes, 1 << 20, push=True)
        for work, tokens in works.items():
            turns = {
                name: functools.partial(pair.move_as, Pages, tokens * TOKEN_BYTES, nbytes)
                for name, pair in contenders.items()
            }
            samples = take_turns(turns, settings.turns)
            size = f"{TOKENS:,} tokens: {nbytes >> 20} MiB in {TENSORS * TOKENS // tokens:,} ranges"
            remarks = [remark for name in OURS for remark in contenders[name].remarks()]
            row = summarize(work, "GB/s", samples, targets, [*notes, size, *remarks])
            yield pairs.with_best_settings(row)
