"""Finds a place for the IPs of devices, which no host has."""

import errno
import socket
from collections.abc import Sequence
from ipaddress import IPv4Address

from podlink.llm_datadist._status import require

_ANY = IPv4Address(0)


def _on_this_host(ip: IPv4Address) -> bool:
    """False only if the kernel says so. Any other fault shows when the IP is used."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((str(ip), 0))
        except OSError as error:
            return error.errno != errno.EADDRNOTAVAIL
    return True


def _on_loopback(ip: IPv4Address) -> IPv4Address:
    return IPv4Address(b"\x7f" + ip.packed[1:])


class DeviceHosts:
    """Turns the IPs in a script into those that the fabric uses.

    On hccl they are the same. Elsewhere an IP stays if it is a host's, and `table`, which is
    "device=host,...", says where the others are. A node whose own IP is neither takes its peers
    to be devices of this host too: a.b.c.d then becomes 127.b.c.d, and no traffic leaves the host.

    engine/link/device_hosts.go has the same rule for C, and a test links the two.
    """

    def __init__(self, fabric: str, table: str) -> None:
        self._on_devices = fabric == "hccl"
        self._hosts: dict[IPv4Address, IPv4Address] = {}
        for item in filter(str.strip, table.split(",")):
            try:
                device, host = (IPv4Address(ip.strip()) for ip in item.split("="))
            except ValueError:
                require(False, f"device_hosts has {item!r}, but needs 'device IP=host IP'")
            self._hosts[device] = host

    def _known(self, ip: IPv4Address) -> IPv4Address | None:
        if self._on_devices:
            return ip
        return self._hosts.get(ip, ip if _on_this_host(ip) else None)

    def own(self, ip: IPv4Address) -> IPv4Address:
        """Where a node listens."""
        known = self._known(ip)
        return _on_loopback(ip) if known is None else known

    def pair(self, local: IPv4Address, remote: IPv4Address) -> tuple[IPv4Address, IPv4Address]:
        """The two ends of a link."""
        near, far = self._known(local), self._known(remote)
        if near is not None:
            return near, remote if far is None else far
        if far is None:
            return _on_loopback(local), _on_loopback(remote)
        return _on_loopback(local) if _on_this_host(far) else _ANY, far

    def group(
        self, devices: Sequence[IPv4Address], servers: Sequence[IPv4Address | None], own: int
    ) -> list[IPv4Address]:
        """Where each device of a rank table is, given its server's IP if the table has that.

        Unless one of them is known to be elsewhere, all are on loopback.
        """
        hosts = [self._known(device) for device in devices]
        if (server := servers[own]) and not server.is_loopback and _on_this_host(server):
            hosts = [host or server for host, server in zip(hosts, servers, strict=True)]
        if hosts[own] == devices[own] and not devices[own].is_loopback:  # they are hosts' IPs
            hosts = [host or device for host, device in zip(hosts, devices, strict=True)]
        if all(host is None or _on_this_host(host) for host in hosts):
            return list(map(_on_loopback, devices))
        for device, host in zip(devices, hosts, strict=True):
            require(host, f"a member is on another host, so device_hosts must place {device}")
        return list(filter(None, hosts))
