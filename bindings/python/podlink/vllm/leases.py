"""Keeps the remote holds of queued requests alive, and declines those that will not be read.

It has a thread of its own, since the model's may be in a long step, or have no step to take.
"""

import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from podlink._ffi.threads import Thread
from podlink.errors import Error
from podlink.kv_transfer import Transfer
from podlink.node import Peer
from podlink.vllm.links import Link, Links
from podlink.vllm.metrics import logger

_RENEWALS_PER_LEASE = 6
_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 60.0


class RemoteHold(NamedTuple):
    """A request's hold on one prefill rank."""

    address: str
    incarnation: str
    key: str
    lease: float
    # The decode ranks that must each read or decline it.
    readers: int


@dataclass
class _Batch:
    """The holds of one prefill worker."""

    keys: set[str] = field(default_factory=set)
    # Renewed at once, since nobody knows how much of their lease the way here has taken.
    new_keys: set[str] = field(default_factory=set)
    declines: list[RemoteHold] = field(default_factory=list)
    due: float = 0.0
    link: Link | None = None  # while it is awaited
    renewal: Transfer | None = None


class Leases:
    def __init__(self, links: Links, timeout: float) -> None:
        self._links, self._timeout = links, timeout
        self._changed = threading.Condition()
        self._batches: dict[tuple[str, float], _Batch] = {}
        self._closed = False
        self._thread = Thread("leases", self._run)
        self._thread.start()

    def keep(self, hold: RemoteHold) -> None:
        with self._changed:
            batch = self._batch(hold)
            batch.keys.add(hold.key)
            batch.new_keys.add(hold.key)
            self._changed.notify()

    def forget(self, hold: RemoteHold) -> None:
        with self._changed:
            if (batch := self._batches.get((hold.address, hold.lease))) is not None:
                batch.keys.discard(hold.key)
                batch.new_keys.discard(hold.key)

    def decline(self, hold: RemoteHold) -> None:
        with self._changed:
            self.forget(hold)
            self._batch(hold).declines.append(hold)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _batch(self, hold: RemoteHold) -> _Batch:
        return self._batches.setdefault((hold.address, hold.lease), _Batch())

    def _run(self) -> None:
        with self._changed:
            while not self._closed:
                pause = _LONGEST_PAUSE
                for (address, lease), batch in list(self._batches.items()):
                    if batch.keys or batch.declines:
                        pause = min(pause, self._serve(address, lease, batch))
                    else:
                        del self._batches[address, lease]
                self._links.forget_unused()
                self._changed.wait(max(pause, _SHORTEST_PAUSE))

    def _serve(self, address: str, lease: float, batch: _Batch) -> float:
        """Sends what is due, and returns the time until more is."""
        now = time.monotonic()
        if not (batch.new_keys or batch.declines or now >= batch.due):
            return batch.due - now
        try:
            batch.link = batch.link or self._links.to(address)
            if (peer := batch.link.peer()) is None:
                return 0.0
            self._send(peer, lease, batch, batch.keys if now >= batch.due else batch.new_keys)
        except Error as error:  # holds that cannot be declined expire
            logger.warning("podlink cannot renew or decline holds at %s: %s", address, error)
        batch.link, batch.new_keys, batch.declines = None, set(), []
        if now >= batch.due:
            batch.due = now + lease / _RENEWALS_PER_LEASE
        return batch.due - now

    def _send(self, peer: Peer, lease: float, batch: _Batch, keys: set[str]) -> None:
        earlier = batch.renewal
        batch.renewal = peer.renew(list(keys), lease, self._timeout) if keys else None
        for hold in batch.declines:
            peer.start_decline(hold.key, self._timeout, readers=hold.readers, remember=True)
        if earlier is not None and earlier.done():
            earlier.wait()
