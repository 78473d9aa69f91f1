"""Turns the addresses that ranks listen on into ones that the other ranks can dial.

Each rank sends the others a record of fixed size, with its host's name and its address.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Sequence

from podlink._ffi.native import invalid
from podlink.errors import Code, Error

_RECORD_BYTES = 512
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _split(address: str) -> tuple[str, str]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), port


def _join(host: str, port: str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _own_ip_towards_master(wildcard: str) -> str | None:
    if master := os.environ.get("MASTER_ADDR"):
        for family in (socket.AF_INET6, socket.AF_INET) if wildcard == "::" else (socket.AF_INET,):
            with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                # This only looks the route up, and sends nothing. Both look-ups keep an IPv6 zone.
                probe.connect(socket.getaddrinfo(master, 1, family)[0][4])
                ip, _ = socket.getnameinfo(probe.getsockname(), socket.NI_NUMERICHOST)
                if not _is_loopback(ip):
                    return ip
    return None


def make_record(address: str, host: str) -> bytes:
    if address:
        listening, port = _split(address)
        if not host and listening in _LOOPBACK_FOR_WILDCARD:
            host = _own_ip_towards_master(listening) or ""
        address = _join(host.strip().strip("[]") or listening, port)
    text = f"{socket.gethostname()}\n{address}".encode()
    if len(text) > _RECORD_BYTES:
        raise invalid(f"exchange addresses: host {host!r:.80} is too long for a host name")
    return text.ljust(_RECORD_BYTES)


def resolve(records: Sequence[bytes]) -> list[str]:
    """Every rank has the same records, so all return the same list or all raise."""
    ranks = [text.decode(errors="replace").rstrip(" ").partition("\n")[::2] for text in records]
    one_host = len({machine for machine, _ in ranks}) == 1
    addresses = []
    for rank, (machine, address) in enumerate(ranks):
        host, port = _split(address)
        if host in _LOOPBACK_FOR_WILDCARD:
            address = _join(_LOOPBACK_FOR_WILDCARD[host] if one_host else machine, port)
        elif _is_loopback(host) and not one_host:
            raise Error(
                Code.FAILED_PRECONDITION,
                f"exchange addresses: rank {rank} listens on {address}, which other hosts cannot"
                ' reach; open its node with listen="0.0.0.0:0" and a secret',
            )
        addresses.append(address)
    return addresses
