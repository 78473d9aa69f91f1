"""Links between clusters: who is at the other end, and what it may ask."""

import contextlib
import dataclasses
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_uint64
from typing import Any

from podlink._ffi.blocking import timed_out
from podlink._ffi.handle import Handle
from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import HANDLE, function
from podlink.errors import Code, Error
from podlink.llm_datadist._cache_mode import directory
from podlink.llm_datadist._cache_mode.calls import answer_on, ask, translated
from podlink.llm_datadist._cache_mode.dialer import Dialer
from podlink.llm_datadist._cache_mode.table import Reach, Table, not_linked
from podlink.llm_datadist._options import Options
from podlink.llm_datadist._status import LLMException, LLMStatusCode, finalized
from podlink.node import Node, Peer

_accepted_peer = function("PodlinkNodeAcceptedPeer", HANDLE, c_uint64, POINTER(HANDLE))

_PING_SECONDS = 1.0


def link_failed(message: str, code: int = Code.FAILED_PRECONDITION) -> LLMException:
    return LLMException(message, LLMStatusCode.LLM_LINK_FAILED, code)


@dataclasses.dataclass(eq=False)
class Link:
    """This node's end. Each end has an id, which the other's questions carry."""

    id: str
    cluster_id: int
    peer: Peer
    reach: Reach
    dialed: bool
    group: str | None  # None if link_clusters made it
    far_id: str = ""
    far_instance: int = 0
    known_as: int = 0  # if it was accepted, the cluster id that the peer files this node under
    ready: bool = False  # for this node's own transfers
    places: dict[Any, directory.Place] = dataclasses.field(default_factory=dict)

    def ask(self, deadline: float, question: str, /, **arguments: Any) -> Any:
        return ask(self.peer, deadline, question, link=self.far_id, **arguments)

    def look_up(self, deadline: float, question: str, /, **arguments: Any) -> Any:
        """ask for what may be repeated. A single call would wait for a lost peer to the end."""
        while deadline > (soon := time.monotonic() + _PING_SECONDS):
            try:
                return self.ask(soon, question, **arguments)
            except Error as error:
                if not timed_out(error) or self.is_lost():
                    raise
        return self.ask(deadline, question, **arguments)

    def _state(self) -> str:
        try:
            return str(self.peer.stats()["state"])
        except Error as error:  # this end was dropped meanwhile
            if is_interrupt(error):
                raise
            return "lost"

    def is_lost(self) -> bool:
        return self._state() == "lost"

    def is_kept_by_peer(self) -> bool:
        """A peer that is only busy still has its connection."""
        try:
            self.ask(time.monotonic() + _PING_SECONDS, "ping")
        except Error as error:
            return timed_out(error) and self._state() == "up"
        return True


# Takes a greeting and a way to accept it, and returns the link or raises a refusal.
Door = Callable[[dict[str, Any], Callable[[], Link]], Link]


class Links:
    """Any thread may use it."""

    def __init__(self, options: Options, cluster_id: int, table: Table) -> None:
        self._options, self._cluster_id, self._table = options, cluster_id, table
        # Tells this run of the node from others. Its podlink nodes have it as their cluster id.
        self._instance = secrets.randbits(64)
        self._lock = threading.RLock()
        self._links: dict[str, Link] = {}
        self.nodes: list[Node] = []

    def start(self) -> None:
        self._dialer = Dialer(self.open(None, None))

    def open(self, address: str | None, door: Door | None) -> Node:
        """Starts a podlink node, which listens if it has an address."""
        options = self._options
        try:
            node = Node(
                address, options.fabric, insecure=options.insecure, cluster_id=self._instance
            )
        except Error as error:
            if is_interrupt(error):
                raise
            hint = "; set PODLINK_SECRET or PODLINK_INSECURE=1 on every node"
            message = error.message + hint * (error.code == Code.FAILED_PRECONDITION)
            raise LLMException(message, LLMStatusCode.LLM_FAILED, error.code) from None
        self.nodes.append(node)
        answer_on(node, lambda question, arguments: self._answer(node, door, question, arguments))
        return node

    def shut(self, node: Node) -> None:
        node.close()
        with contextlib.suppress(ValueError):
            self.nodes.remove(node)

    def close(self) -> None:
        for node in list(self.nodes):
            self.shut(node)

    def all(self) -> list[Link]:
        """The oldest comes first."""
        with self._lock:
            return list(self._links.values())

    def to(self, cluster_id: int) -> Link:
        """The link for a transfer. One that was dialed is preferred, since the peer's may go."""
        ready = [link for link in self.all() if link.cluster_id == cluster_id and link.ready]
        if not ready:
            raise not_linked(f"cluster {cluster_id} is not linked, or not yet")
        return max(reversed(ready), key=lambda link: link.dialed and link.group is None)

    def dial(
        self,
        address: str,
        cluster_id: int,
        deadline: float,
        group: str | None = None,
        own_id: str | None = None,
    ) -> tuple[Link, int]:
        """Returns a link that is not yet ready, and the cluster id that the peer has."""
        peer = self._dialer.dial(address, deadline)
        own_id = own_id or secrets.token_hex(16)
        link = Link(own_id, cluster_id, peer, Reach(self._dialer.node), True, group)
        try:
            self._add(link)  # the peer may ask as soon as it has been greeted
            terms = {"group": group, "known_as": cluster_id, "direct": self._options.direct}
            far = ask(peer, deadline, "hello", **terms, **self._introduce(link))
            link.far_id, link.far_instance = far["id"], far["instance"]
            self._displace(cluster_id, link.far_instance)
        except BaseException:
            self.drop(link, tell_by=time.monotonic() + _PING_SECONDS if link.far_id else None)
            raise
        return link, far["cluster_id"]

    def _introduce(self, link: Link) -> dict[str, Any]:
        return {"id": link.id, "instance": self._instance, "cluster_id": self._cluster_id}

    def _add(self, link: Link) -> None:
        with self._lock:
            self._links[link.id] = link

    def _displace(self, cluster_id: int, instance: int) -> None:
        """A cluster id must name one node, so another that has it must be gone."""
        for link in self.all():
            if link.cluster_id == cluster_id and link.far_id and link.far_instance != instance:
                if link.is_kept_by_peer():
                    raise link_failed(f"another node with cluster id {cluster_id} is linked")
                self.drop(link)

    def drop(self, link: Link, tell_by: float | None = None, *, asked: bool = False) -> bool:
        """Ends this end, and with `tell_by` the other. False says that the peer did not answer."""
        self._table.end(link.reach)
        with self._lock:
            if self._links.get(link.id) is not link:
                return True
            del self._links[link.id]
        try:
            if tell_by is not None and not link.is_lost():
                link.ask(tell_by, "goodbye")
        except Error as error:  # any answer, and the end of the peer, will do
            return error.code != Code.DEADLINE_EXCEEDED
        finally:
            if link.dialed:
                self._dialer.hang_up(link.peer, unlink=not asked)
            else:
                link.peer.close()
        return True

    @contextlib.contextmanager
    def explaining(self, link: Link, what: str) -> Iterator[None]:
        """Gives the failures of work on a link their cause and LLM-DataDist's code."""
        try:
            yield
        except Error as error:
            if not isinstance(known := translated(error), LLMException):
                raise
            if self._table.closed:
                known = finalized()
            elif link.reach.ended:
                known = not_linked("the link has ended")
            elif known.code == Code.DEADLINE_EXCEEDED and link.is_lost():
                known = not_linked("the peer is gone")
            message = f"{what} cluster {link.cluster_id}: {known.message}"
            raise type(known)(message, known.status_code, known.code) from None

    def _answer(self, node: Node, door: Door | None, question: str, given: dict[str, Any]) -> Any:
        if question == "hello" and door:
            return self._introduce(door(given, lambda: self._accept(node, given)))
        if (link := self._links.get(given.pop("link", ""))) is None or link.reach.ended:
            raise not_linked("it has unlinked")
        if question == "goodbye":
            return self.drop(link, asked=True)
        if question == "ping":
            return None
        try:
            return directory.ANSWERS[question](self._table, link.reach, **given)
        except Error as error:
            raise not_linked("it is finalized") if self._table.closed else error from None

    def _accept(self, node: Node, greeting: dict[str, Any]) -> Link:
        if greeting["direct"] != self._options.direct:
            raise link_failed("only one of the two nodes has llm.EnableRemoteCacheAccessible")
        cluster_id, instance, group = (greeting[k] for k in ("cluster_id", "instance", "group"))
        self._displace(cluster_id, instance)
        same = instance, group, greeting["known_as"]
        for old in self.all():  # what a forced unlink or a late answer has left
            if not old.dialed and (old.far_instance, old.group, old.known_as) == same:
                self.drop(old)
        peer = Peer(node, Handle.create(_accepted_peer, node._handle, instance))
        own_id = secrets.token_hex(16)
        link = Link(own_id, cluster_id, peer, Reach(node), False, group, greeting["id"], instance)
        link.known_as = greeting["known_as"]
        self._add(link)
        return link
