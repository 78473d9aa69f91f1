"""The loads of a decode worker. The model's thread starts and polls them, and never waits."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from podlink import Part
from podlink.errors import Code, Error
from podlink.kv_transfer import Transfer
from podlink.node import Node, Peer
from podlink.vllm.leases import Leases, RemoteHold
from podlink.vllm.links import Link, Links
from podlink.vllm.metrics import Stats, logger
from podlink.vllm.planning import Plan
from podlink.vllm.ticket import beacon_name

# A pull waits for its hold, which a restarted worker will never make. So a worker with a pull that
# is this old is asked, and asked again, whether it is still the same.
_DOUBT_SECONDS = 0.25
_OTHER_WORKER = (Code.NOT_FOUND, Code.FAILED_PRECONDITION)


@dataclass(eq=False)
class _Pull:
    load: "_Load"
    hold: RemoteHold
    parts: list[Part]
    link: Link
    peer: Peer | None = None
    transfer: Transfer | None = None


@dataclass(eq=False)
class _Load:
    request: str
    nbytes: int
    began: float
    pulls: set[_Pull] = field(default_factory=set)
    stopped: bool = False
    failed: bool = False


class Loads:
    def __init__(
        self, node: Node, links: Links, leases: Leases, timeout: float, stats: Stats
    ) -> None:
        self._node, self._links, self._leases = node, links, leases
        self._timeout, self._stats = timeout, stats
        self._scrap = node.register_cache(None, [np.zeros((1, 1), np.uint8)])
        self._loads: dict[str, _Load] = {}
        self._unlinked: list[_Pull] = []
        self._pulls: dict[Transfer, _Pull] = {}
        self._questions: dict[Transfer, tuple[str, str]] = {}
        self._next_doubt = 0.0
        self._finished: set[str] = set()
        self._failed: set[str] = set()

    def start(self, request: str, holds: Mapping[int, RemoteHold], plan: Plan) -> None:
        """A rank with nothing to give gets an empty pull, which releases its hold too."""
        load = self._loads[request] = _Load(request, plan.nbytes, time.monotonic())
        for rank, hold in holds.items():
            pull = _Pull(load, hold, plan.parts.get(rank, []), self._links.to(hold.address))
            load.pulls.add(pull)
            self._unlinked.append(pull)
        self._start_linked()

    def refuse(self, request: str) -> None:
        self._finished.add(request)
        self._failed.add(request)

    def abort(self, request: str) -> None:
        if (load := self._loads.get(request)) is not None:
            self._stop(load)

    def poll(self) -> tuple[set[str], set[str]]:
        """The requests to whose blocks nothing writes any more, and those of them that failed."""
        self._start_linked()
        for transfer in self._node.completed():
            if (pull := self._pulls.pop(transfer, None)) is not None:
                self._end(pull, _error_of(transfer))
            elif (worker := self._questions.pop(transfer, None)) is not None:
                self._answered(worker, _error_of(transfer))
        if self._pulls:
            self._doubt()
        ended = self._finished, self._failed
        self._finished, self._failed = set(), set()
        return ended

    def _start_linked(self) -> None:
        waiting, self._unlinked = self._unlinked, []
        for pull in waiting:
            left = pull.load.began + self._timeout - time.monotonic()
            try:
                if pull.load.stopped:
                    raise Error(Code.CANCELLED, "the load was stopped")
                if left <= 0:
                    raise Error(Code.DEADLINE_EXCEEDED, f"no link within {self._timeout} s")
                pull.peer = pull.link.peer()
                if pull.peer is None:
                    self._unlinked.append(pull)
                    continue
                pull.transfer = pull.peer.pull_held(
                    pull.hold.key, pull.parts, timeout=left, readers=pull.hold.readers, wait=True
                )
                self._pulls[pull.transfer] = pull
            except Error as error:
                self._end(pull, error)

    def _end(self, pull: _Pull, error: Error | None) -> None:
        load = pull.load
        load.pulls.remove(pull)
        if error is None:
            self._leases.forget(pull.hold)
        else:
            self._leases.decline(pull.hold)
            self._fail(pull, error)
        if load.pulls:
            return
        del self._loads[load.request]
        self._finished.add(load.request)
        if load.failed:
            self._failed.add(load.request)
        elif not load.stopped:
            self._stats.count("received_bytes", amount=load.nbytes)
            self._stats.time("load_seconds", time.monotonic() - load.began)

    def _fail(self, pull: _Pull, why: object) -> None:
        if not pull.load.stopped:
            request, address = pull.load.request, pull.hold.address
            logger.error("podlink cannot load request %s from %s: %s", request, address, why)
            pull.load.failed = True
            self._stop(pull.load)

    def _stop(self, load: _Load) -> None:
        load.stopped = True
        for pull in load.pulls:
            if pull.transfer is not None:
                pull.transfer.close()  # cancels it; its end, and so its fence, comes to poll()

    def _doubt(self) -> None:
        now = time.monotonic()
        if now < self._next_doubt:
            return
        self._next_doubt = now + _DOUBT_SECONDS
        asked = set(self._questions.values())
        for pull in self._pulls.values():
            worker = pull.hold.address, pull.hold.incarnation
            if pull.peer and now - pull.load.began > _DOUBT_SECONDS and worker not in asked:
                asked.add(worker)
                try:
                    name = beacon_name(pull.hold.incarnation)
                    question = pull.peer.pull(name, [0], self._scrap, [0], self._timeout)
                    self._questions[question] = worker
                except Error as error:
                    self._answered(worker, error)

    def _answered(self, worker: tuple[str, str], error: Error | None) -> None:
        if error is not None and error.code in _OTHER_WORKER:
            for pull in self._pulls.values():
                if (pull.hold.address, pull.hold.incarnation) == worker:
                    self._fail(pull, "the worker there has restarted, or never had this request")


def _error_of(transfer: Transfer) -> Error | None:
    try:
        transfer.wait()
    except Error as error:
        return error.with_traceback(None)
    return None
