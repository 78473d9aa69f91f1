"""The other end of `podlink bench` and `podlink doctor`, on another host or in a child process."""

import collections
import contextlib
import itertools
import json
import os
import secrets
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from podlink._dlpack import NDArray
from podlink._ffi.native import integer, invalid
from podlink.errors import Code, Error
from podlink.feeds import Feed, Reader
from podlink.node import Node, Peer

MAX_BATCH_BYTES = 256 << 20
BLOCK_BYTES = 32 << 10
# Caches: two that hold the pattern, in the library's memory and in NumPy's, and one to push to.
ALLOCATED, REGISTERED, SINK = "bench.allocated", "bench.registered", "bench.sink"

_OPEN_FEED, _CLOSE_FEED = "bench.open_feed", "bench.close_feed"
_MAX_FEEDS = 16  # a client that dies leaves one behind
_TIMEOUT = 60.0
_PERIOD = 251  # a prime, so that a block in the wrong place differs
_CHILD = "import sys; sys.path[:] = sys.argv[1:]; import podlink.cli._far_end as m; m.run_child()"


def pattern(nbytes: int) -> NDArray:
    return np.tile(np.arange(1, _PERIOD + 1, dtype=np.uint8), nbytes // _PERIOD + 1)[:nbytes]


def require_pattern(array: NDArray, nbytes: int, what: str) -> None:
    if not np.array_equal(np.ravel(array), pattern(nbytes)):
        raise Error(Code.DATA_LOSS, f"{what} arrived with other bytes than were sent")


class FarEnd:
    """Offers feeds and caches of known bytes, for as long as the node is open."""

    def __init__(self, node: Node, blocks: int) -> None:
        self._node = node
        self._lock = threading.Lock()
        self._feeds: collections.OrderedDict[str, Feed] = collections.OrderedDict()
        shape = (blocks, BLOCK_BYTES)
        content = pattern(blocks * BLOCK_BYTES).reshape(shape)
        node.allocate_cache(ALLOCATED, 1, shape, "uint8", read_only=True).tensors[0][:] = content
        node.register_cache(REGISTERED, [content], read_only=True)
        node.expose(_CLOSE_FEED, self._close_feed)
        node.expose(_OPEN_FEED, self._open_feed)
        node.allocate_cache(SINK, 1, shape, "uint8")  # last, since wait_until_ready looks for it

    def _open_feed(self, nbytes: int) -> str:
        batch = pattern(integer(nbytes, "a batch's size", 1, MAX_BATCH_BYTES))
        name = f"bench.{secrets.token_hex(8)}"
        with self._lock:
            if len(self._feeds) == _MAX_FEEDS:
                self._feeds.popitem(last=False)[1].close()
            self._feeds[name] = self._node.serve(name, itertools.repeat(batch))
        return name

    def _close_feed(self, name: str) -> None:
        with self._lock:
            if feed := self._feeds.pop(name, None):
                feed.close()


def wait_until_ready(peer: Peer, timeout: float) -> None:
    """A far end listens a moment before it has all that it offers."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            peer.open_cache(SINK, _TIMEOUT)
            return
        except Error as error:
            if error.code != Code.NOT_FOUND:
                raise
        if time.monotonic() > deadline:
            raise invalid(f"the node at {peer.address} is not a `podlink bench --listen`")
        time.sleep(0.05)


@contextlib.contextmanager
def endless_feed(node: Node, peer: Peer, nbytes: int) -> Iterator[Reader]:
    """Reads batches of the pattern from a far end."""
    name = peer.call(_OPEN_FEED, nbytes, timeout=_TIMEOUT)
    with node.read(name, peer.address, timeout=_TIMEOUT, connect_timeout=_TIMEOUT) as reader:
        yield reader
    peer.call(_CLOSE_FEED, name, timeout=_TIMEOUT)


@contextlib.contextmanager
def both_ends(
    far: dict[str, Any], near_listen: str | None, blocks: int
) -> Iterator[tuple[Node, Peer]]:
    """A node and its link to a far end in a child process. `far` has the arguments of its Node."""
    far = {**far, "secret": secrets.token_hex()}
    with child(far, blocks) as address, Node(**{**far, "listen": near_listen}) as node:
        yield node, node.link(address, _TIMEOUT)


@contextlib.contextmanager
def child(options: dict[str, Any], blocks: int) -> Iterator[str]:
    """Runs a far end in another process, and gives its address."""
    pipe = subprocess.PIPE
    command = [sys.executable, "-c", _CHILD, *sys.path]
    # In a session of its own it does not hear Ctrl-C. It ends when its input does.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as process:
        assert process.stdin is not None and process.stdout is not None
        try:
            process.stdin.write(json.dumps([options, blocks]).encode() + b"\n")
            process.stdin.flush()
            if not select.select([process.stdout], [], [], _TIMEOUT)[0]:
                raise Error(Code.DEADLINE_EXCEEDED, "the second process hung while it started")
            if not (answer := process.stdout.readline()):
                raise Error(Code.INTERNAL, f"the second process died with status {process.wait()}")
            code, text = json.loads(answer)
            if code != Code.OK:
                raise Error(code, text)
            yield text
        finally:
            process.kill()


def run_child() -> None:
    # A vendor's library may print, so the answer takes a descriptor of its own.
    answers = open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(2, 1)
    options, blocks = json.loads(sys.stdin.readline())
    try:
        with Node(**options) as node:
            FarEnd(node, blocks)
            print(json.dumps([Code.OK, node.address]), file=answers, flush=True)
            sys.stdin.read()
    except Error as error:
        print(json.dumps([error.code, error.message]), file=answers, flush=True)
