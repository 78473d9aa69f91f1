"""Reads the members of a group from the arguments of link."""

import contextlib
import json
from collections.abc import Mapping
from ipaddress import IPv4Address
from typing import Any, NamedTuple

from podlink.errors import Code
from podlink.llm_datadist._cache_mode.links import link_failed
from podlink.llm_datadist._checks import UINT32, instance, numbers
from podlink.llm_datadist._status import require


class Member(NamedTuple):
    cluster_id: int
    rank: int
    device_id: int
    device_ip: IPv4Address
    server_ip: IPv4Address | None


def _server_ip(server: dict[str, Any]) -> IPv4Address | None:
    for field in "host_ip", "server_id":  # the latter may be a mere label
        with contextlib.suppress(ValueError):
            return IPv4Address(str(server.get(field)))
    return None


def _devices(rank_table: str) -> dict[int, tuple[int, IPv4Address, IPv4Address | None]]:
    devices = {}
    try:
        for server in json.loads(rank_table)["server_list"]:
            for device in server["device"]:
                if (rank := int(device["rank_id"])) in devices:
                    raise ValueError(f"it has rank {rank} twice")
                ip = IPv4Address(str(device["device_ip"]))
                devices[rank] = int(device["device_id"]), ip, _server_ip(server)
    except (KeyError, TypeError, ValueError) as error:
        why = f"a field {error} is missing" if isinstance(error, KeyError) else error
        raise link_failed(f"the rank table is malformed: {why}", Code.INVALID_ARGUMENT) from None
    return devices


def members_of(cluster_rank_info: Mapping[int, int], rank_table: str, own_id: int) -> list[Member]:
    """In the order of their ranks."""
    instance(cluster_rank_info, "cluster_rank_info", Mapping)
    instance(rank_table, "rank_table", str)
    ids = numbers(cluster_rank_info.keys(), "cluster_rank_info's keys")
    ranks = numbers(cluster_rank_info.values(), "cluster_rank_info's values", *UINT32)
    require(2 <= len(ids) <= 4, f"cluster_rank_info has {len(ids)} clusters, but needs 2 to 4")
    require(ranks == sorted(set(ranks)), f"the ranks are {ranks}, but must ascend")
    require(own_id in ids, f"cluster_rank_info lacks this node's cluster id, {own_id}")
    devices = _devices(rank_table)
    if absent := set(ranks) - devices.keys():
        raise link_failed(f"the rank table lacks rank {min(absent)}", Code.INVALID_ARGUMENT)
    return [Member(id_, rank, *devices[rank]) for id_, rank in zip(ids, ranks, strict=True)]
