"""Roles, peers and options."""

import dataclasses
import enum
import os
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Address

from podlink.llm_datadist._status import instance, number, refuse_cache_manager, require

_DEVICE_ID = "ge.exec.deviceId"
_LISTEN = "llm.listenIpInfo"
_TIMEOUT = "llm.SyncKvCacheWaitTime"
_SWITCH_ROLE = "llm.EnableSwitchRole"
_CACHE_MANAGER = "llm.EnableCacheManager"
_REMOTE_ACCESS = "llm.EnableRemoteCacheAccessible"

Address = tuple[IPv4Address, int]


class LLMRole(enum.IntEnum):
    PROMPT = 1
    DECODER = 2
    MIX = 3


def _address(ip: str | int, port: int) -> Address:
    if isinstance(ip, str):
        parsed = IPv4Address(ip.strip())
    else:
        parsed = IPv4Address(number(ip, "ip", 0, 2**32 - 1).to_bytes(4, "little"))
    return parsed, number(port, "port", 0, 2**16 - 1)


class LLMClusterInfo:
    """A peer, with one local and one remote address for each device."""

    def __init__(self) -> None:
        self.remote_cluster_id: int | None = None
        self._local: list[Address] = []
        self._remote: list[Address] = []

    def append_local_ip_info(self, ip: str | int, port: int) -> None:
        """`ip` is dotted text, or its four bytes read as a little-endian integer."""
        self._local.append(_address(ip, port))

    def append_remote_ip_info(self, ip: str | int, port: int) -> None:
        self._remote.append(_address(ip, port))


@dataclasses.dataclass
class LLMConfig:
    """Makes the options for LLMDataDist.init. `ge_options` are passed on as they are."""

    device_id: int | Sequence[int] | None = None
    listen_ip_info: str | None = None
    sync_kv_timeout: int | str | None = None
    enable_switch_role: bool | None = None
    enable_cache_manager: bool | None = None
    enable_remote_cache_accessible: bool | None = None
    ge_options: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def generate_options(self) -> dict[str, str]:
        options = dict(self.ge_options)
        for name, value in {
            _DEVICE_ID: self.device_id,
            _LISTEN: self.listen_ip_info,
            _TIMEOUT: self.sync_kv_timeout,
            _SWITCH_ROLE: self.enable_switch_role,
            _CACHE_MANAGER: self.enable_cache_manager,
            _REMOTE_ACCESS: self.enable_remote_cache_accessible,
        }.items():
            if isinstance(value, (list, tuple)):
                options[name] = ";".join(map(str, value))
            elif value is not None:
                options[name] = str(int(value) if isinstance(value, bool) else value)
        return options


LlmConfig = LLMConfig


class Options:
    """The options of one node. Those that tune a device are ignored."""

    def __init__(self, options: Mapping[str, str]) -> None:
        for name, value in instance(options, "options", Mapping).items():
            instance(value, f"option {name!r}", str)
        self._options = dict(options)
        for name in (_CACHE_MANAGER, _REMOTE_ACCESS):
            if self._flag(name):
                refuse_cache_manager(f"option {name}")
        self.devices = len(options.get(_DEVICE_ID, "0").split(";"))
        self.switches_role = self._flag(_SWITCH_ROLE)
        timeout = options.get(_TIMEOUT, "1000").strip()
        require(
            timeout.isdecimal() and 0 < int(timeout) < 2**31,
            f"option {_TIMEOUT} is {timeout!r}, but must be a number of milliseconds above 0",
        )
        self.timeout_us = 1000 * int(timeout)

        # A script that is not to be edited gets these from its environment.
        has_library = bool(os.environ.get("PODLINK_HCCL_LIBRARY"))
        self.fabric = self._setting("fabric") or ("hccl" if has_library else "auto")
        self.insecure = self._setting("insecure") == "1"
        self.device_hosts = self._setting("device_hosts")

    def _flag(self, name: str) -> bool:
        return self._options.get(name) == "1"

    def _setting(self, name: str) -> str:
        return self._options.get(f"podlink.{name}", os.environ.get(f"PODLINK_{name.upper()}", ""))

    def listen_addresses(self, devices: int) -> list[Address]:
        """Where each device of a prompt node listens."""
        text = self._options.get(_LISTEN, "")
        try:
            parts = (part.split(":") for part in text.split(";"))
            addresses = [_address(ip, int(port)) for ip, port in parts]
        except ValueError:
            addresses = []
        require(
            len(addresses) == devices,
            f"option {_LISTEN} is {text!r}, but a prompt node needs one 'ip:port' for each of its"
            f" {devices} devices, with ';' between them",
        )
        return addresses
