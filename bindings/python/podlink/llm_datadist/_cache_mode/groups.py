"""The groups that link makes, from a rank table that has no ports.

Each process listens on the first free port of a range. A member looks through that range for each
member of a lower rank, and knows it by a digest of the arguments that they all gave.
"""

import contextlib
import errno
import hashlib
import itertools
import os
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from ipaddress import IPv4Address
from typing import Any

from podlink._ffi.log import logger
from podlink._ffi.threads import Thread
from podlink.errors import Code, Error
from podlink.llm_datadist._addresses import DeviceHosts
from podlink.llm_datadist._cache_mode.links import Link, Links, link_failed
from podlink.llm_datadist._cache_mode.rank_table import Member, members_of
from podlink.llm_datadist._cache_mode.table import not_linked
from podlink.llm_datadist._checks import instance, number
from podlink.llm_datadist._options import Options
from podlink.llm_datadist._status import LLMException, LLMStatusCode, RegisterMemStatus, require

_MAX_GROUPS = 512
_MAX_NAME = 127
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_KNOCK_SECONDS = 1.0
_GREETING_SECONDS = 5.0


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _is_open(host: IPv4Address, port: int) -> bool:
    """Node.link would go on trying a closed port."""
    with socket.socket() as knock:
        knock.settimeout(_KNOCK_SECONDS)
        return knock.connect_ex((str(host), port)) == 0


_claims: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _drop_inherited_claims() -> None:
    for claim in _claims:
        claim.close()


os.register_at_fork(after_in_child=_drop_inherited_claims)


def _claim(name: str, what: str) -> socket.socket:
    """Holds a name on this host, so that two jobs that look alike cannot mix their members."""
    _claims.add(claim := socket.socket(socket.AF_UNIX))
    try:
        claim.bind(f"\0podlink-member-{name}")
    except OSError as error:
        claim.close()
        if error.errno != errno.EADDRINUSE:
            raise link_failed(f"{what}: {error}") from None
        raise link_failed(
            f"{what}: this host has that member already; unlink it first or, for another job, use"
            " another comm_name or PODLINK_LINK_PORTS",
            Code.ALREADY_EXISTS,
        ) from None
    return claim


class _Group:
    """The lock of Groups guards it."""

    def __init__(self, name: str, own: Member, others: dict[int, Member], seconds: int) -> None:
        self.name, self.own, self.others = name, own, others
        self.token = secrets.token_hex(16)
        self.deadline = time.monotonic() + seconds
        self.status = RegisterMemStatus.PREPARING
        self.links: dict[int, Link] = {}  # by cluster id
        self.over = threading.Event()  # it has failed or been left
        self.obstacle = ""  # why the latest greeting failed


class Groups:
    """Any thread may use it."""

    def __init__(self, options: Options, cluster_id: int, hosts: DeviceHosts, links: Links) -> None:
        self._options, self._cluster_id, self._hosts = options, cluster_id, hosts
        self._links = links
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._groups: dict[int, tuple[_Group, socket.socket]] = {}
        self._seats: dict[str, _Group] = {}
        self._listening: set[IPv4Address] = set()

    def __len__(self) -> int:
        return len(self._groups)

    def join(self, comm_name: str, cluster_rank_info: Mapping[int, int], rank_table: str) -> int:
        length = len(instance(comm_name, "comm_name", str))
        members = members_of(cluster_rank_info, rank_table, self._cluster_id)
        require(0 < length <= _MAX_NAME, f"comm_name has {length} characters, not 1 to {_MAX_NAME}")
        at = [member.cluster_id for member in members].index(self._cluster_id)
        hosts = self._hosts.group(
            [member.device_ip for member in members], [member.server_ip for member in members], at
        )
        # A seat names one member of one group. On loopback, other users have other seats.
        user = os.geteuid() if hosts[at].is_loopback else None
        facts = comm_name, [member[:4] for member in members], user
        seats = [_digest(*facts, member.rank) for member in members]

        others = {member.cluster_id: member for member in members if member is not members[at]}
        group = _Group(comm_name, members[at], others, self._options.link_seconds)
        with self._lock:
            require(len(self) < _MAX_GROUPS, f"there are {_MAX_GROUPS} links, which is the limit")
            self._listen(hosts[at], group.own)
            what = f"link {comm_name!r} as rank {group.own.rank}"
            claim = _claim(_digest(seats[at], self._options.link_ports), what)
            comm_id = next(self._ids)
            self._groups[comm_id], self._seats[seats[at]] = (group, claim), group
        try:
            for lower in zip(members[:at], hosts, seats, strict=False):
                Thread("link", self._seek, group, *lower).start()
        except BaseException:
            self.leave(comm_id)
            raise
        return comm_id

    def _ports(self, member: Member) -> list[int]:
        """Each device starts at a port of its own, which is therefore mostly the right one."""
        ports = self._options.link_ports
        first = member.device_id % len(ports)
        return [*ports[first:], *ports[:first]]

    def _listen(self, host: IPv4Address, own: Member) -> None:
        for port in () if host in self._listening else self._ports(own):
            try:
                self._links.open(f"{host}:{port}", self._admit)
                self._listening.add(host)
                return
            except LLMException as error:
                if error.code != Code.ALREADY_EXISTS:
                    raise link_failed(error.message, error.code) from None
        if host not in self._listening:
            ports = self._options.link_ports
            raise link_failed(
                f"ports {ports[0]} to {ports[-1]} of {host} are in use; set PODLINK_LINK_PORTS"
            )

    def _seek(self, group: _Group, member: Member, host: IPv4Address, seat: str) -> None:
        pause = _FIRST_PAUSE
        while True:
            for port in self._ports(member):
                if self._check(group) != RegisterMemStatus.PREPARING:
                    return
                if _is_open(host, port) and self._greet(group, member, f"{host}:{port}", seat):
                    return
            group.over.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _greet(self, group: _Group, member: Member, address: str, seat: str) -> bool:
        """Says whether the member was there."""
        deadline, own_id = time.monotonic() + _GREETING_SECONDS, f"{group.token}/{member.rank}"
        try:
            link, _ = self._links.dial(address, member.cluster_id, deadline, seat, own_id)
        except Error as error:
            if getattr(error, "status_code", None) == LLMStatusCode.LLM_LINK_FAILED:
                self._fail(group, error.message)
            group.obstacle = f"; {address} gave: {error.message}"
            return False
        self._file(group, link)
        return True

    def _admit(self, greeting: dict[str, Any], accept: Callable[[], Link]) -> Link:
        group = self._seats.get(greeting["group"])
        if group is None or greeting["cluster_id"] not in group.others:
            raise not_linked("it has not called link with these arguments")
        earlier = group.links.get(greeting["cluster_id"])
        if earlier and earlier.far_id != greeting["id"]:  # with the same id, it is a second try
            raise not_linked("it has yet to unlink an earlier link of that name")
        if self._check(group) == RegisterMemStatus.FAILED:
            raise not_linked("its link has failed")
        try:
            link = accept()
        except LLMException as error:
            self._fail(group, error.message)
            raise
        if not self._file(group, link):
            raise not_linked("it has unlinked")
        return link

    def _file(self, group: _Group, link: Link) -> bool:
        with self._lock:
            if filed := not group.over.is_set():
                group.links[link.cluster_id] = link
                if group.links.keys() == group.others.keys():
                    for each in group.links.values():
                        each.ready = True
                    group.status = RegisterMemStatus.OK
        if not filed:
            self._links.drop(link)
        return filed

    def _check(self, group: _Group) -> RegisterMemStatus:
        if group.status == RegisterMemStatus.PREPARING and time.monotonic() > group.deadline:
            absent = sorted(group.others.keys() - group.links.keys())
            seconds = self._options.link_seconds
            self._fail(group, f"clusters {absent} did not come within {seconds} s{group.obstacle}")
        return group.status

    def _fail(self, group: _Group, why: str) -> None:
        with self._lock:
            if group.status != RegisterMemStatus.PREPARING:
                return
            group.status = RegisterMemStatus.FAILED
            group.over.set()
        logger.warning("link %r has failed: %s", group.name, why)

    def _get(self, comm_id: int) -> tuple[_Group, socket.socket]:
        if (found := self._groups.get(number(comm_id, "comm_id"))) is None:
            raise not_linked(f"there is no link with comm id {comm_id}")
        return found

    def status(self, comm_id: int) -> RegisterMemStatus:
        return self._check(self._get(comm_id)[0])

    def leave(self, comm_id: int) -> None:
        with self._lock:
            group, claim = self._get(comm_id)
            del self._groups[comm_id]
            self._seats = {seat: other for seat, other in self._seats.items() if other is not group}
            group.status = RegisterMemStatus.FAILED
            group.over.set()
            claim.close()
        for link in group.links.values():
            self._links.drop(link)

    def close(self) -> None:
        for comm_id in list(self._groups):
            with contextlib.suppress(LLMException):  # another thread has left it
                self.leave(comm_id)
