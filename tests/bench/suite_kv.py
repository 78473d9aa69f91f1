"""KV pulls and pushes of shuffled blocks, beside the machine's limits and the peers."""

import functools
import itertools

from harness import Target, summarize, take_turns
from kv import pairs
from kv.ends import POOL_BYTES
from kv.pairs import ALLOCATED, MEMCPY, PEERS, PROCESS_READ, REGISTERED, SOCKETS, TCP, TCP_PEERS

BLOCKS = {"4 KiB": 4 << 10, "32 KiB": 32 << 10, "1 MiB": 1 << 20}
TURN_BYTES = 128 << 20
# A limit needs no request, so the paths that are nearest to theirs also move a whole pool at once.
WHOLE, ALSO_WHOLE = f", {POOL_BYTES >> 20} MiB at once", (REGISTERED, PROCESS_READ, TCP, SOCKETS)
# What each of podlink's paths is held against: its limit, the peers, and its lead over them.
PATHS = {
    "shm, allocated": (ALLOCATED, MEMCPY, PEERS, 1.5),
    "shm, registered": (REGISTERED, PROCESS_READ, PEERS, 1.0),
    "tcp": (TCP, SOCKETS, TCP_PEERS, 1.5),
}


def run(settings):
    wanted = {}
    for size, direction, path in itertools.product(BLOCKS, ("pull", "push"), PATHS):
        if settings.wants(work := f"KV {direction}, {size} blocks, {path}"):
            wanted.setdefault((size, direction), {})[work] = PATHS[path]
    names = dict.fromkeys(
        name
        for rows in wanted.values()
        for ours, limit, peers, _ in rows.values()
        for name in (ours, limit, *peers)
    )
    with pairs.started(settings, names) as (contenders, notes):
        for (size, direction), rows in wanted.items():
            pairs.prepare(contenders, notes, BLOCKS[size], push=direction == "push")
            count = TURN_BYTES // BLOCKS[size]
            turns = {name: functools.partial(pair.move, count) for name, pair in contenders.items()}
            for name in filter(contenders.__contains__, ALSO_WHOLE):
                move = contenders[name].move
                turns[name + WHOLE] = functools.partial(move, POOL_BYTES // BLOCKS[size])
            samples = take_turns(turns, settings.turns)
            for work, (ours, limit, peers, lead) in rows.items():
                rivals = (ours, limit, *peers, ours + WHOLE, limit + WHOLE)
                shown = {name: samples[name] for name in rivals if name in samples}
                targets = [Target(ours, limit, at_least=0.9), Target(ours, [*peers], at_least=lead)]
                targets.append(Target(ours + WHOLE, limit + WHOLE))
                remarks = notes + contenders[ours].remarks()
                yield pairs.with_best_settings(summarize(work, "GB/s", shown, targets, remarks))
