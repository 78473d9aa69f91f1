"""Roles, peers, and the object that makes options."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Address
from typing import Any

from podlink.llm_datadist._checks import (
    INT32,
    INT64,
    UINT32,
    Check,
    Checked,
    instance,
    number,
    of_type,
    optional,
    warn_unknown,
    within,
)
from podlink.llm_datadist._status import BadValue, invalid

Address = tuple[IPv4Address, int]

DEFAULT_MEM_UTILIZATION = 0.95


class LLMRole(enum.IntEnum):
    PROMPT = 1
    DECODER = 2
    MIX = 3


def parse_address(ip: str | int, port: int) -> Address:
    if not isinstance(ip, str):
        parsed = IPv4Address(number(ip, "ip", *UINT32).to_bytes(4, "little"))
    else:
        try:
            parsed = IPv4Address(ip.strip())
        except ValueError:
            raise invalid(f"ip is {ip!r}, which is no IPv4 address", BadValue) from None
    return parsed, number(port, "port", 0, 2**16 - 1)


def _ip_info(ip: str | int, port: int) -> tuple[int, int]:
    parsed, port = parse_address(ip, port)
    return int.from_bytes(parsed.packed, "little"), port


def _role_type(role: LLMRole | int, name: str) -> LLMRole | int:
    return role if isinstance(role, LLMRole) else number(role, name, *INT32)


class LLMClusterInfo(Checked):
    """A peer, with one local and one remote (ip, port) for each device."""

    _checks = {
        "remote_cluster_id": optional(number),
        "remote_role_type": optional(_role_type),
        "local_ip_info_list": of_type(list),
        "remote_ip_info_list": of_type(list),
    }

    def __init__(self) -> None:
        self.remote_cluster_id: int | None = None
        self.remote_role_type: LLMRole | int | None = None
        self.local_ip_info_list: list[tuple[int, int]] = []
        self.remote_ip_info_list: list[tuple[int, int]] = []

    def append_local_ip_info(self, ip: str | int, port: int) -> None:
        """`ip` is dotted text, or its four bytes read as a little-endian integer."""
        self.local_ip_info_list.append(_ip_info(ip, port))

    def append_remote_ip_info(self, ip: str | int, port: int) -> None:
        self.remote_ip_info_list.append(_ip_info(ip, port))


def ends_of(cluster: LLMClusterInfo) -> tuple[int, list[Address], list[Address]]:
    """A cluster's id, and its local and remote addresses."""
    instance(cluster, "a cluster", LLMClusterInfo)
    if cluster.remote_cluster_id is None:
        raise invalid("a cluster has no remote_cluster_id", BadValue)
    local = [parse_address(*info) for info in cluster.local_ip_info_list]
    remote = [parse_address(*info) for info in cluster.remote_ip_info_list]
    return cluster.remote_cluster_id, local, remote


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value]


def _device_ids(ids: Any, name: str) -> Any:
    """An id may be given as the option's own text."""
    for item in _items(ids.split(";") if isinstance(ids, str) else ids):
        is_text = isinstance(item, str) and item.strip().isdecimal()
        number(int(item) if is_text else item, name, *INT32)
    return ids


def _addresses(addresses: Any, name: str) -> Any:
    for address in _items(addresses):
        instance(address, name, str)
    return addresses


def _flag(value: Any, name: str) -> Any:
    return value if str(value) in ("0", "1") else instance(value, name, bool)


def _millis(millis: int | str, name: str) -> int | str:
    if isinstance(millis, str) and not millis.strip().isdecimal():
        raise invalid(f"{name} is {millis!r}, but must be a number of milliseconds", BadValue)
    number(int(millis) if isinstance(millis, str) else millis, name, 1, INT32[1])
    return millis


def _fraction(value: float, name: str) -> float:
    if not 0 <= instance(value, name, float) <= 1:
        raise invalid(f"{name} is {value}, but must be from 0 to 1", BadValue)
    return value


def text_options(options: Mapping[str, str], name: str) -> Mapping[str, str]:
    for option, value in instance(options, name, Mapping).items():
        instance(option, f"a key of {name}", str)
        instance(value, f"option {option!r}", str)
    return options


_TEXT = of_type(str)

# The option that each attribute of LLMConfig sets, and its check.
ATTRIBUTES: dict[str, tuple[str, Check]] = {
    "device_id": ("ge.exec.deviceId", _device_ids),
    "listen_ip_info": ("llm.listenIpInfo", _addresses),
    "sync_kv_timeout": ("llm.SyncKvCacheWaitTime", _millis),
    "enable_switch_role": ("llm.EnableSwitchRole", _flag),
    "enable_cache_manager": ("llm.EnableCacheManager", _flag),
    "enable_remote_cache_accessible": ("llm.EnableRemoteCacheAccessible", _flag),
    "cluster_info": ("llm.ClusterInfo", _TEXT),
    "local_comm_res": ("llm.LocalCommRes", _TEXT),
    "transfer_backend": ("llm.TransferBackend", _TEXT),
    "mem_pool_cfg": ("llm.MemPoolConfig", _TEXT),
    "host_mem_pool_cfg": ("llm.HostMemPoolConfig", _TEXT),
    "link_total_time": ("llm.LinkTotalTime", within(*UINT32)),
    "link_retry_count": ("llm.LinkRetryCount", within(1, 100)),
    "rdma_traffic_class": ("llm.RdmaTrafficClass", within(*UINT32)),
    "rdma_service_level": ("llm.RdmaServiceLevel", within(*UINT32)),
    "mem_utilization": ("llm.MemoryUtilization", _fraction),
    "deploy_res_path": ("llm.deployResPath", _TEXT),
    "buf_pool_cfg": ("llm.BufPoolCfg", _TEXT),
    "global_resource_config": ("llm.GlobalResourceConfig", _TEXT),
    "output_max_size": ("llm.OutputMaxSize", within(*INT64)),
}


@dataclasses.dataclass
class LLMConfig(Checked):
    """Makes the options for LLMDataDist.init. `ge_options` are passed on as they are."""

    device_id: int | Sequence[int] | None = None
    listen_ip_info: str | None = None
    sync_kv_timeout: int | str | None = None
    enable_switch_role: bool | None = None
    enable_cache_manager: bool | None = None
    enable_remote_cache_accessible: bool | None = None
    ge_options: Mapping[str, str] = dataclasses.field(default_factory=dict)
    cluster_info: str | None = None
    local_comm_res: str | None = None
    transfer_backend: str | None = None
    mem_pool_cfg: str | None = None
    host_mem_pool_cfg: str | None = None
    link_total_time: int | None = None
    link_retry_count: int | None = None
    rdma_traffic_class: int | None = None
    rdma_service_level: int | None = None
    mem_utilization: float = DEFAULT_MEM_UTILIZATION
    deploy_res_path: str | None = None
    buf_pool_cfg: str | None = None
    global_resource_config: str | None = None
    output_max_size: int | None = None

    _checks = {name: optional(check) for name, (_, check) in ATTRIBUTES.items()} | {
        "ge_options": text_options
    }
    __slots__ = ("_latest",)  # so that vars() gives only the fields
    _shared = False  # once `options` is used

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """A copy gets a dictionary of options of its own."""
        return vars(self), {"_latest": dict(getattr(self, "_latest", {}))}

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may have attributes of its own.
        if type(self) is LLMConfig and not (name in self._checks or name.startswith("_")):
            warn_unknown("LLMConfig's attribute", name, self._checks)
        super().__setattr__(name, value)

    @property
    def options(self) -> dict[str, str]:
        """The dictionary that generate_options gave last, or will give. It may be added to."""
        self._shared = True
        return self.generate_options()

    def generate_options(self) -> dict[str, str]:
        """Until `options` is used, each call gives a new dictionary."""
        options: dict[str, str] = getattr(self, "_latest", {}) if self._shared else {}
        self._latest = options
        options.update(self.ge_options)
        for attribute, (name, _) in ATTRIBUTES.items():
            value = getattr(self, attribute)
            if isinstance(value, (list, tuple)):
                options[name] = ";".join(map(str, value))
            elif value is DEFAULT_MEM_UTILIZATION:
                options.setdefault(name, str(value))
            elif value is not None:
                options[name] = str(int(value) if isinstance(value, bool) else value)
        return options

    def gen_options(self) -> dict[str, str]:
        """Another name for generate_options."""
        return self.generate_options()


LlmConfig = LLMConfig
