"""Shares podlink's one link to an address between its users."""

import collections
import contextlib
import threading

from podlink.errors import Error
from podlink.llm_datadist._cache_mode.calls import seconds_until
from podlink.node import Node, Peer

_GOODBYE_SECONDS = 0.2


class Dialer:
    def __init__(self, node: Node) -> None:
        self.node = node
        self._lock = threading.Lock()
        self._users: collections.Counter[str] = collections.Counter()

    def dial(self, address: str, deadline: float) -> Peer:
        """Keeps trying while nothing listens there. Give the peer to hang_up."""
        with self._lock:
            self._users[address] += 1
        try:
            return self.node.link(address, seconds_until(deadline))
        except BaseException:
            with self._lock:
                self._users -= collections.Counter([address])
            raise

    def hang_up(self, peer: Peer, *, unlink: bool = True) -> None:
        """Without `unlink` the connection stays, as an answer that is on its way needs."""
        with self._lock:
            self._users -= collections.Counter([peer.address])
            if unlink and not self._users[peer.address]:
                with contextlib.suppress(Error):  # it is gone all the same
                    peer.unlink(timeout=_GOODBYE_SECONDS)
        peer.close()
