"""A decode worker's links to prefill workers, made without waiting."""

import functools
import threading
import time

from podlink.errors import Error
from podlink.kv_transfer import Transfer
from podlink.node import Node, Peer

_UNUSED_SECONDS = 300.0


class Link:
    """One attempt to link, and the peer that came of it."""

    def __init__(self, node: Node, address: str, timeout: float) -> None:
        self._start = functools.partial(node.start_link, address, timeout)
        self._attempt: Transfer | None = None
        self._lock = threading.Lock()
        self._peer: Peer | None = None
        self.used = time.monotonic()

    def peer(self) -> Peer | None:
        """None while the attempt lasts. Raises Error if it has failed."""
        with self._lock:
            if self._attempt is None:  # here, since a bad address fails at once
                self._attempt = self._start()
            if self._peer is None and self._attempt.done():
                self._peer = self._attempt.result()
            return self._peer

    def has_failed(self) -> bool:
        try:
            self.peer()
        except Error:
            return True
        return False


class Links:
    """Shared by the model's thread and the one that renews leases."""

    def __init__(self, node: Node, timeout: float) -> None:
        self._node, self._timeout = node, timeout
        self._lock = threading.Lock()
        self._links: dict[str, Link] = {}

    def to(self, address: str) -> Link:
        with self._lock:
            link = self._links.get(address)
            if link is None or link.has_failed():
                link = self._links[address] = Link(self._node, address, self._timeout)
            link.used = time.monotonic()
            return link

    def forget_unused(self) -> None:
        """Or a prefill instance that has gone for good would be dialled for ever."""
        since = time.monotonic() - _UNUSED_SECONDS
        with self._lock:
            self._links = {to: link for to, link in self._links.items() if link.used > since}
