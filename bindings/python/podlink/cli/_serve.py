"""podlink serve."""

import argparse
import itertools
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

from podlink._training.epochs import epoch_name, serve_in_turn
from podlink.cli._options import add_network_arguments, byte_count, count_from, open_node
from podlink.cli._output import printable
from podlink.cli._sources import DEFAULT_BATCH_SIZE, Source, describe_failure, open_source
from podlink.errors import Code, Error
from podlink.feeds import Feed
from podlink.node import Node

SUMMARY = "Serves a .npy or .npz file, or a Python function's batches, as a feed."
DETAILS = """\
It exits once the feed has been read. A .npy file gives arrays, and a .npz file
dicts of arrays. A function takes no arguments, returns an iterable of batches,
and is called for each epoch.

examples:
  podlink serve images.npy --listen 127.0.0.1:7000 --batch-size 64 --shuffle
  podlink serve mnist.npz --arrays x_train,y_train --epochs 10 --consumers 4
  podlink serve pipeline.py:batches --listen 0.0.0.0:7000 --secret-file job.key"""


def _epochs(typed: str) -> int | None:
    return None if typed.strip().lower() in ("forever", "inf") else count_from(1)(typed)


def _shard(typed: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", typed)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{typed!r} is not I/N with I from 0 to N-1, as in 0/4")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = count_from(1)
    add = parser.add_argument
    add("source", help="FILE.npy, FILE.npz, module:function or FILE.py:function")
    add("--name", default="train", help="the feed's name (default: train)")
    add("--epochs", type=_epochs, default=1, metavar="N", help="passes, or `forever` (default: 1)")
    add(
        "--feed-per-epoch",
        action="store_true",
        help="serve NAME, NAME/1, NAME/2..., as FeedDataset reads them, and not one long feed",
    )
    add("--readers", type=count, default=1, metavar="N", help="exit only once N have seen the end")
    add("--stay", action="store_true", help="do not exit at the end")

    modes = parser.add_argument_group("modes", "By default each batch goes to one reader.")
    add = modes.add_mutually_exclusive_group().add_argument
    add("--consumers", type=count, metavar="N", help="coordinated: deal rounds to N readers")
    add("--cache-bytes", type=byte_count, metavar="SIZE", help="cross-trainer: keep, say, 2GiB")

    add = parser.add_argument_group("files").add_argument
    add("--batch-size", type=count, metavar="N", help=f"(default: {DEFAULT_BATCH_SIZE})")
    add("--arrays", metavar="A,B", help="only these arrays of a .npz file")
    add("--shuffle", action="store_true", default=None, help="a new order in each epoch")
    add("--seed", type=count_from(0), metavar="N", help="makes that order repeatable")
    add("--drop-last", action="store_true", default=None, help="leave out a short last batch")
    add("--shard", type=_shard, metavar="I/N", help="every Nth sample from I, for one of N workers")
    add_network_arguments(parser, "(default: 127.0.0.1:0, any free port)")


def _epochs_of(source: Source, count: int | None) -> Iterator[Iterator[Any]]:
    def batches(epoch: int) -> Iterator[Any]:
        produced = 0
        for batch in source.batches_of(epoch):
            produced += 1
            yield batch
        if not produced and count != 1:
            raise Error(Code.FAILED_PRECONDITION, f"epoch {epoch} has no batches")

    return map(batches, itertools.count() if count is None else range(count))


def _feeds(node: Node, source: Source, arguments: argparse.Namespace) -> Iterator[Feed]:
    streams: Iterable[Iterable[Any]] = _epochs_of(source, arguments.epochs)
    if not arguments.feed_per_epoch:
        streams = [itertools.chain.from_iterable(streams)]
    for epoch, stream in enumerate(streams):
        name = epoch_name(arguments.name, epoch)
        feed = node.serve(
            name, stream, consumers=arguments.consumers, cache_bytes=arguments.cache_bytes
        )
        print(printable(f"serving {name!r} at {node.address} from {source.description}"))
        yield feed


def run(arguments: argparse.Namespace) -> int:
    source = open_source(arguments)
    with open_node(arguments, "127.0.0.1:0") as node:
        try:
            serve_in_turn(_feeds(node, source, arguments), arguments.readers)
        except Error as error:
            if error.__cause__ is None:
                raise
            if isinstance(error.__cause__, Error):
                raise Error(error.code, f"the source failed: {error.__cause__}") from None
            reason = describe_failure(error.__cause__)
            raise Error(Code.UNKNOWN, f"the source failed: {reason}") from None
        counters = node.stats()["metrics"]["counters"]
        served = counters.get("feed_batches_served_total", 0)
        dropped = counters.get("feed_batches_dropped_total", 0)
        rest = f", and dropped {dropped} that made no full round" if dropped else ""
        print(f"served {served} batches{rest}")
        while arguments.stay:
            time.sleep(0.1)  # a signal that reaches another thread does not end a long sleep
    return 0
