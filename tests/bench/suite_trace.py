"""The request lengths of a Mooncake trace, replayed as one pull after another."""

import functools
import math

import numpy as np
from harness import Target, take_turns
from kv import pairs
from kv.ends import POOL_BYTES
from kv.pairs import ALLOCATED, PEERS, REGISTERED, TCP, TCP_PEERS
from kv.trace import request_lengths
from suite_kv_latency import percentile_rows

BLOCK_BYTES = 32 << 10
POOL_BLOCKS = POOL_BYTES // BLOCK_BYTES
# A real model has some hundreds of times the bytes for each token.
LEAST_BLOCK_TOKENS = 256
MAX_REQUESTS = 1000


def batches(sizes):
    """Cuts the requests into runs that fit the pool together, so that each can be checked."""
    batch, room = [], POOL_BLOCKS
    for size in sizes:
        if size > room:
            yield batch
            batch, room = [], POOL_BLOCKS
        batch.append(size)
        room -= size
    yield batch


def run(settings):
    if settings.trace is None:
        return
    lengths = np.array([length for length in request_lengths(settings.trace) if length])
    replayed = lengths[: MAX_REQUESTS // (5 if settings.quick else 1)]
    block_tokens = max(LEAST_BLOCK_TOKENS, math.ceil(replayed.max() / POOL_BLOCKS))
    sizes = -(-replayed // block_tokens)

    def replay(pair):
        runs = [pair.run("pull_each", sum(batch), batch)[0] for batch in batches(sizes)]
        return np.concatenate(runs)

    with pairs.started(settings, [ALLOCATED, REGISTERED, TCP, *PEERS]) as (contenders, notes):
        pairs.prepare(contenders, notes, BLOCK_BYTES)
        seconds = take_turns({n: functools.partial(replay, p) for n, p in contenders.items()}, 3)
    scale = (
        f"{len(replayed):,} of {len(lengths):,} requests, with {block_tokens} tokens in a 32 KiB"
        f" block: {sizes.sum() * BLOCK_BYTES / 1e9:.2f} GB"
    )
    targets = [Target(ALLOCATED, [*PEERS]), Target(REGISTERED, [*PEERS]), Target(TCP, [*TCP_PEERS])]
    yield from percentile_rows(
        "Trace replay, time for a request", seconds, targets, [scale, *notes]
    )
