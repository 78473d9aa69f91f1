"""podlink serve."""

import argparse
import itertools
import math
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

from podlink._ffi.native import invalid
from podlink._training.epochs import epoch_name, serve_in_turn
from podlink.cli import _dataset_worker, _supervisor
from podlink.cli._options import (
    add_network_arguments,
    byte_count,
    count_from,
    first_given,
    open_node,
    seconds,
)
from podlink.cli._output import printable
from podlink.cli._sources import DEFAULT_BATCH_SIZE, FeedSource, describe_failure, open_feed
from podlink.errors import Code, Error
from podlink.feeds import Feed
from podlink.node import Node

SUMMARY = "Serves files, or a Python function's batches, as a feed or a data set."
DETAILS = """\
A .npy file gives arrays, and a .npz or .safetensors file dicts of arrays.

A feed is for node.read, and the command exits once it has been read. Its function
takes no arguments, returns an iterable of batches, and is called for each epoch.

A data set is for node.dataset, and is served until SIGTERM. Its function takes
(epoch, index) and returns a batch, or (epoch, split) and yields batches.

examples:
  podlink serve images.npy --listen 127.0.0.1:7000 --batch-size 64 --shuffle
  podlink serve mnist.npz --arrays x_train,y_train --epochs 10 --consumers 4
  podlink serve pipeline.py:batches --listen 0.0.0.0:7000 --secret-file job.key
  podlink serve part-*.safetensors --dataset --batch-size 64 --shuffle
  podlink serve pipeline.py:make_batch --length 5000 --version v2 --processes 8"""

_DATASET_OPTIONS = (
    "dataset",
    "length",
    "splits",
    "version",
    "processes",
    "threads",
    "drain_timeout",
)
_FEED_OPTIONS = (
    "epochs",
    "feed_per_epoch",
    "readers",
    "stay",
    "consumers",
    "cache_bytes",
    "shard",
)


def _epochs(typed: str) -> float:
    return math.inf if typed.strip().lower() in ("forever", "inf") else count_from(1)(typed)


def _shard(typed: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", typed)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{typed!r} is not I/N with I from 0 to N-1, as in 0/4")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = count_from(1)
    add = parser.add_argument
    add(
        "source", nargs="+", help="files to join in that order, module:function or FILE.py:function"
    )
    add("--name", default="train", help="what readers ask for (default: train)")

    add = parser.add_argument_group("data sets", "Any of these makes a data set.").add_argument
    add("--dataset", action="store_true", default=None, help="serve a data set, and not a feed")
    add("--version", metavar="TEXT", help="what workers must agree on (default: the files' digest)")
    add("--processes", type=count, metavar="N", help="run N workers behind one address")
    add("--threads", type=count, metavar="N", help="that make batches in each (default: 1)")
    add(
        "--drain-timeout",
        type=seconds,
        metavar="S",
        help=f"to finish accepted work after SIGTERM (default: {_dataset_worker.DRAIN_SECONDS:g})",
    )
    add = (
        parser.add_argument_group("a data set's function")
        .add_mutually_exclusive_group()
        .add_argument
    )
    add("--length", type=count, metavar="N", help="it returns each of N batches")
    add("--splits", type=count, metavar="N", help="it yields the batches of each of N splits")

    add = parser.add_argument_group("feeds").add_argument
    add("--epochs", type=_epochs, metavar="N", help="passes, or `forever` (default: 1)")
    add(
        "--feed-per-epoch",
        action="store_true",
        default=None,
        help="serve NAME, NAME/1, NAME/2..., as FeedDataset reads them, and not one long feed",
    )
    add("--readers", type=count, metavar="N", help="exit only once N have seen the end")
    add("--stay", action="store_true", default=None, help="do not exit at the end")

    modes = parser.add_argument_group("a feed's mode", "By default each batch goes to one reader.")
    add = modes.add_mutually_exclusive_group().add_argument
    add("--consumers", type=count, metavar="N", help="coordinated: deal rounds to N readers")
    add("--cache-bytes", type=byte_count, metavar="SIZE", help="cross-trainer: keep, say, 2GiB")

    add = parser.add_argument_group("files").add_argument
    add("--batch-size", type=count, metavar="N", help=f"(default: {DEFAULT_BATCH_SIZE})")
    add("--arrays", metavar="A,B", help="only these arrays of each file")
    add("--shuffle", action="store_true", default=None, help="a new order in each epoch")
    add("--seed", type=count_from(0), metavar="N", help="decides that order (data sets: 0)")
    add("--drop-last", action="store_true", default=None, help="leave out a short last batch")
    add("--shard", type=_shard, metavar="I/N", help="every Nth sample from I, for one of N feeds")
    add_network_arguments(parser, "(default: 127.0.0.1:0, any free port)")


def _epochs_of(source: FeedSource, count: float) -> Iterator[Iterator[Any]]:
    def batches(epoch: int) -> Iterator[Any]:
        produced = 0
        for batch in source.batches_of(epoch):
            produced += 1
            yield batch
        if not produced and count != 1:
            raise Error(Code.FAILED_PRECONDITION, f"epoch {epoch} has no batches")

    return map(batches, itertools.count() if math.isinf(count) else range(int(count)))


def _feeds(node: Node, source: FeedSource, arguments: argparse.Namespace) -> Iterator[Feed]:
    streams: Iterable[Iterable[Any]] = _epochs_of(source, arguments.epochs or 1)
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
    if (cause := first_given(arguments, _DATASET_OPTIONS)) is None:
        return _serve_feeds(arguments)
    if flag := first_given(arguments, _FEED_OPTIONS):
        raise invalid(
            f"{flag} is for feeds, but {cause} makes a data set, which every worker serves whole"
            " and whose readers choose their epochs and shares"
        )
    with _dataset_worker.ending_at_sigterm():
        if arguments.processes:
            _supervisor.run(arguments)
        else:
            _dataset_worker.run(arguments)
    return 0


def _serve_feeds(arguments: argparse.Namespace) -> int:
    source = open_feed(arguments)
    with open_node(arguments, "127.0.0.1:0") as node:
        try:
            serve_in_turn(_feeds(node, source, arguments), arguments.readers or 1)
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
