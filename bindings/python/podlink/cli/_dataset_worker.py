"""`podlink serve` as one worker of a data set."""

import argparse
import contextlib
import dataclasses
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from podlink.cli._options import open_node
from podlink.cli._output import printable
from podlink.cli._sources import open_dataset
from podlink.errors import Code, Error

DRAIN_SECONDS = 20.0  # Kubernetes kills a pod 30 s after SIGTERM


class Terminated(SystemExit):
    """SIGTERM has come."""


@contextlib.contextmanager
def ending_at_sigterm() -> Iterator[None]:
    """The first SIGTERM raises Terminated in the block, and goes no further than its end."""

    def terminate(_number: int, _frame: object) -> NoReturn:
        # A process often gets two, one as a member of its group. SIG_IGN would outlast an exec.
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise Terminated

    with contextlib.suppress(Terminated):
        signal.signal(signal.SIGTERM, terminate)
        yield


def drain_seconds(arguments: argparse.Namespace) -> float:
    return DRAIN_SECONDS if arguments.drain_timeout is None else float(arguments.drain_timeout)


@dataclasses.dataclass
class Offer:
    """What a worker serves, and where."""

    address: str
    description: str
    version: str

    def announce(self, name: str) -> None:
        version = f", as version {self.version!r}" if self.version else ""
        line = f"serving the data set {name!r} at {self.address} from {self.description}{version}"
        print(printable(line))


def run(arguments: argparse.Namespace, on_ready: Callable[[Offer], None] | None = None) -> None:
    """Serves until SIGTERM, and then drains."""
    source = open_dataset(arguments)
    with open_node(arguments, "127.0.0.1:0") as node:
        served = node.serve_dataset(
            arguments.name,
            source.function,
            length=source.length,
            splits=source.splits,
            version=source.version,
            threads=arguments.threads or 1,
        )
        with ending_at_sigterm():  # again, since the user's module may have taken the signal
            offer = Offer(node.address, source.description, source.version)
            if on_ready:
                on_ready(offer)
            else:
                offer.announce(arguments.name)
            while True:
                time.sleep(0.1)  # a signal that reaches another thread does not end a long sleep
        try:
            served.drain(drain_seconds(arguments))
        except Error as error:
            if error.code != Code.DEADLINE_EXCEEDED:
                raise
            problem = f"{printable(error)}; readers ask other workers for the rest"
            print(f"podlink serve: {problem}", file=sys.stderr)
