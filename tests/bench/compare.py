"""Times this checkout beside another commit, in turns, and reports the ratios.

The commit is built under out/commits. Results go to out/bench: compare.json and compare.md.
The exit status is 1 if a bulk row has less than 90% of that commit's speed.
"""

import argparse
import contextlib
import functools
import itertools
import os
import subprocess
import sys

import numpy as np
import report
from harness import (
    HERE,
    OUT,
    ROOT,
    Process,
    Row,
    Sample,
    Settings,
    Target,
    compile_c,
    summarize,
    take_turns,
)
from run import machine

sys.path.append(str(ROOT / "bindings" / "python"))
sys.path.append(str(ROOT / "tests" / "compat"))

import suite_feed
from commits import NoSuchCommit, build, spawning_from
from feed import contenders
from kv import ends, pairs
from suite_kv_latency import BLOCK_BYTES as SMALL_BYTES
from suite_steps import microseconds

import podlink

OURS, FLOOR = "this checkout", 0.9
FABRICS = ("shm", "tcp")
# For each size: its bytes, its unit, and the untimed and timed batches of a turn.
FEEDS = {
    "4 MiB": (4 << 20, "GB/s", 32, 128),
    "128 KiB": (128 << 10, "GB/s", 500, 3_000),
    "1 KiB": (1 << 10, "elements/s", 8_000, 50_000),
}
TWO_READERS = f"{suite_feed.FIRST_COME}, 2 readers"
BLOCK_BYTES, KV_TURN_BYTES, SMALL_PULLS = 32 << 10, 256 << 20, 1000
# For each size: its bytes, and the calls in a turn.
CALLS = {"4 MiB": (4 << 20, 40), "8 bytes": (8, 1000)}


# Each of these starts one tree's processes, and returns a function that takes one turn.


def feed(stack, size, mode, fabric):
    nbytes, unit, lead_in, count = FEEDS[size]
    field = stack.enter_context(suite_feed.Field(Settings(), nbytes, unit))
    if mode == TWO_READERS:
        worker = field.start(contenders.Worker, nbytes, field.loops, False)
        where = (nbytes, fabric, mode, worker.call("serve", mode, {}))
        readers = [field.start(contenders.SharingTrainer, *where, {}) for _ in range(2)]
        field.enter(mode, readers, [worker.pid], lead_in, count // 2)
    else:
        field.enter_podlink([mode], lead_in, count, fabrics=[fabric])
    (turn,) = field.turns.values()
    return turn


def prepared_pair(stack, fabric, memory, block_bytes, push):
    compile_c(HERE / "kv" / "raw.c", "-O3", "-shared", "-fPIC")
    pair = pairs.Pair(pairs.Contender(ends.Podlink, (fabric, memory == "allocated")), stack)
    pair.prepare(block_bytes, push)
    return pair


def transfer(stack, direction, memory, fabric):
    pair = prepared_pair(stack, fabric, memory, BLOCK_BYTES, direction == "push")
    return functools.partial(pair.move, KV_TURN_BYTES // BLOCK_BYTES)


def small_pull(stack, fabric):
    pair = prepared_pair(stack, fabric, "allocated", SMALL_BYTES, False)

    def turn():
        seconds, _ = pair.run("pull_each", SMALL_PULLS, [1] * SMALL_PULLS)
        return Sample(np.median(seconds) * 1e6)

    return turn


class Echo:
    """Either end of a call that returns its argument."""

    def __init__(self, fabric):
        self.node = podlink.Node(fabric=fabric)
        self.node.expose("echo", lambda x: x)

    def address(self):
        return self.node.address

    def link(self, address):
        self.peer = self.node.link(address, ends.TIMEOUT)

    def time_calls(self, nbytes, count):
        call = functools.partial(self.peer.call, "echo", sent := np.arange(nbytes // 8))
        assert np.array_equal(call(), sent)
        return microseconds(call, count)()


def call(stack, size, fabric):
    near, far = (stack.enter_context(Process(Echo, fabric)) for _ in range(2))
    near.call("link", far.call("address"))
    return functools.partial(near.call, "time_calls", *CALLS[size])


def works():
    """Yields each row's name, its unit, whether it is bulk, and how to start it."""
    for (size, (_, unit, *_)), fabric in itertools.product(FEEDS.items(), FABRICS):
        for mode in [*suite_feed.MODES, *[TWO_READERS] * (size == "4 MiB")]:
            yield f"{suite_feed.work(size, mode)}, {fabric}", unit, True, feed, size, mode, fabric
    for case in itertools.product(("pull", "push"), ("allocated", "registered"), FABRICS):
        yield "KV {}, 32 KiB blocks, {}, {}".format(*case), "GB/s", True, transfer, *case
    for fabric in FABRICS:
        yield f"One 4 KiB pull, {fabric}", "µs", False, small_pull, fabric
    for size, fabric in itertools.product(CALLS, FABRICS):
        yield f"Call, {size} in and out, {fabric}", "µs", size == "4 MiB", call, size, fabric


def measure(trees, turns, name, unit, bulk, start, *arguments) -> Row:
    with contextlib.ExitStack() as stack:
        rivals = {}
        for label, tree in trees.items():
            with spawning_from(tree):
                rivals[label] = start(stack, *arguments)
        samples = take_turns(rivals, turns)
    bound = {"at_least": FLOOR} if unit.endswith("/s") else {"at_most": round(1 / FLOOR, 2)}
    return summarize(name, unit, samples, [Target(*trees, **bound if bulk else {})])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("revision", metavar="REV", help="the commit to compare with")
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="TEXT", help="only rows named with all of these"
    )
    parser.add_argument("--turns", type=int, default=11, help="for each side (default: 11)")
    arguments = parser.parse_args()
    wanted = [w for w in works() if all(text.lower() in w[0].lower() for text in arguments.only)]
    if not wanted:
        parser.error("\n  ".join(["no row is so named; the rows are:", *(w[0] for w in works())]))
    if arguments.turns < 1:
        parser.error("--turns must be 1 or more")
    os.environ.pop("PODLINK_LIBRARY", None)
    try:
        trees = {OURS: ROOT, arguments.revision: build(arguments.revision)}
    except NoSuchCommit as error:
        sys.exit(str(error))
    subprocess.run(["make", "-s", "-C", ROOT], check=True)

    rows = []
    print(report.HEADER)
    for work in wanted:
        rows.append(measure(trees, arguments.turns, *work))
        print(report.line(rows[-1]).replace("<br>", "; "), flush=True)
    report.save(rows, machine(), OUT / "compare.json")
    (OUT / "compare.md").write_text(report.table(rows))
    missed = [row.work for row in rows if row.ratios[0].met is False]
    print(f"\nsee {OUT / 'compare.md'}", *(f"too slow: {work}" for work in missed), sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
