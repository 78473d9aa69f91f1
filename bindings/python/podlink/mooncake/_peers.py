"""Runs batches with peers, and keeps what is known of their regions up to date."""

import dataclasses
import time

from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import invalid
from podlink.errors import Code, Error
from podlink.kv_part import Part
from podlink.mooncake._batch import Batch
from podlink.mooncake._regions import NO_STREAM, Table, table_of_peer
from podlink.node import Node, Peer

_LINK_SECONDS = 5.0  # a peer has listened since it gave out its address, so silence means death
_POLL_SECONDS = 0.01
_OUTDATED = (Code.OUT_OF_RANGE, Code.NOT_FOUND, Code.FAILED_PRECONDITION)


def join(host: str, port: object) -> str:
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _address_of(name: str) -> str:
    """vLLM writes an IPv6 address without brackets."""
    if not isinstance(name, str) or ":" not in name:
        raise invalid(f"a peer is 'host:port', with the port from its get_rpc_port(), not {name!r}")
    host, _, port = name.rpartition(":")
    return join(host, port)


def _left(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())


@dataclasses.dataclass(frozen=True)
class _View:
    """A peer as it was at one moment."""

    peer: Peer
    identity: int  # differs after a restart
    table: Table
    idle: bool


class Peers:
    """It has no lock, so that a dead peer delays only those who call it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._views: dict[str, _View] = {}
        self._unfenced: dict[str, object] = {}  # peers that may still store bytes of a failed write

    def run(self, name: str, batch: Batch, ours: Table, deadline: float) -> None:
        address = _address_of(name)
        if not len(batch):
            return
        known = self._views.get(address)
        if batch.write:
            self._await_fence(address, deadline)
        if known is not None:
            try:
                # Several transfers need a new table, or the last could be refused after the first.
                if len(transfers := batch.transfers(ours, known.table)) == 1:
                    return self._transfer(address, known, batch.write, transfers[0], deadline)
            except Error as error:
                if is_interrupt(error) or error.code not in _OUTDATED:
                    raise
            if batch.write:
                self._await_fence(address, deadline)
        view = self._look(address, deadline)
        if known is not None and view.identity != known.identity:
            raise Error(Code.ABORTED, "the peer has restarted, so the addresses may be outdated")
        for parts in batch.transfers(ours, view.table):
            self._transfer(address, view, batch.write, parts, deadline)

    def probe(self, name: str, deadline: float) -> None:
        self._await_fence(address := _address_of(name), deadline)
        self._look(address, deadline)

    def unlink_all(self) -> None:
        for address, view in self._views.copy().items():
            self._views.pop(address, None)
            try:
                view.peer.unlink()
            except Error as error:  # the link is gone even if the peer heard no goodbye
                if is_interrupt(error):
                    raise

    def _transfer(
        self, address: str, view: _View, write: bool, parts: list[Part], deadline: float
    ) -> None:
        start = view.peer.push_parts if write else view.peer.pull_parts
        transfer = start(parts, _left(deadline), stream=NO_STREAM)
        try:
            transfer.wait()
        except BaseException:
            if not transfer.cancel():
                self._unfenced[address] = object()
            raise

    def _await_fence(self, address: str, deadline: float) -> None:
        """Keeps the late bytes of a failed write from landing on those of a newer one."""
        while (failure := self._unfenced.get(address)) is not None:
            if self._look(address, deadline).idle:
                if self._unfenced.get(address) is failure:
                    self._unfenced.pop(address, None)
            elif _left(deadline) > 2 * _POLL_SECONDS:
                time.sleep(_POLL_SECONDS)
            else:
                raise Error(Code.UNAVAILABLE, "the peer may still store bytes of a failed write")

    def _look(self, address: str, deadline: float) -> _View:
        if address not in self._views:
            self._forget_lost()
        try:
            # A new Peer each time, since one remembers every name that it has used.
            peer = self._node.link(address, min(_LINK_SECONDS, _left(deadline)))
            stats = self._node.remote_stats(address, _left(deadline))
        except Error:
            self._views.pop(address, None)
            raise
        idle = not stats["caches"]["transfers"]
        view = self._views[address] = _View(peer, stats["cluster_id"], table_of_peer(stats), idle)
        return view

    def _forget_lost(self) -> None:
        """Instances come and go, and a link is dialled for as long as it has a Peer."""
        for address, view in self._views.copy().items():
            if view.peer.stats()["state"] == "lost":
                self._views.pop(address, None)
