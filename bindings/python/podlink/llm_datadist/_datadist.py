"""A node's start and end, its role and its links."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from podlink.errors import Code
from podlink.llm_datadist._addresses import DeviceHosts
from podlink.llm_datadist._config import Address, LLMClusterInfo, LLMRole, Options
from podlink.llm_datadist._device import LINK, SERVER_UNLINK, UNLINK, Device
from podlink.llm_datadist._manager import KvCacheManager
from podlink.llm_datadist._status import (
    LLMException,
    LLMStatusCode,
    host_status,
    instance,
    millis_to_micros,
    number,
    refuse_cache_manager,
    require,
)

_MAX_CLUSTERS = 16
_HALF_LINKED = (
    LLMStatusCode.LLM_WAIT_PROCESS_TIMEOUT,
    LLMStatusCode.LLM_LINK_FAILED,
    LLMStatusCode.LLM_NOTIFY_PROMPT_UNLINK_FAILED,
)

_Results = tuple[LLMStatusCode, list[LLMStatusCode]]


class LLMDataDist:
    """One node. Prompt nodes listen and push, and decoders link and pull.

    A process may have any number of them. One that is still open is finalized at exit.
    """

    def __init__(self, role: LLMRole, cluster_id: int) -> None:
        self._role = instance(role, "role", LLMRole)
        self._cluster_id = number(cluster_id, "cluster_id")
        self._manager: KvCacheManager | None = None
        self._listening: list[Address] = []

    @property
    def cluster_id(self) -> int:
        return self._cluster_id

    @property
    def kv_cache_manager(self) -> KvCacheManager:
        if self._manager is None:
            raise LLMException(
                "this LLMDataDist is not initialized; call init",
                LLMStatusCode.LLM_ENGINE_FINALIZED,
                Code.FAILED_PRECONDITION,
            )
        return self._manager

    @property
    def _devices(self) -> Sequence[Device]:
        return self.kv_cache_manager._devices

    def init(self, options: Mapping[str, str]) -> None:
        """Starts the node. Doing so again before finalize changes nothing."""
        if self._manager is not None:
            return
        self._options = Options(options)
        self._hosts = DeviceHosts(self._options.fabric, self._options.device_hosts)
        with contextlib.ExitStack() as undo:
            devices = []
            for _ in range(self._options.devices):
                devices.append(Device(self._options, self._cluster_id))
                undo.callback(devices[-1].node.close)
            self._take_role(devices, self._role, self._options)
            undo.pop_all()
        self._manager = KvCacheManager(devices, self._role)

    def finalize(self) -> None:
        """Ends links and transfers, and frees the caches. Arrays of them stay valid."""
        manager, self._manager = self._manager, None
        for device in manager._devices if manager else ():
            device.node.close()

    def stats(self) -> list[dict[str, Any]]:
        """The podlink.Node.stats() of each device. The original lacks this."""
        return [device.node.stats() for device in self._devices]

    def _take_role(self, devices: Sequence[Device], role: LLMRole, options: Options) -> None:
        listening = options.listen_addresses(len(devices)) if role == LLMRole.PROMPT else []
        places = [(self._hosts.own(ip), port) for ip, port in listening]
        for index, device in enumerate(devices):
            device.switch_role(role, places[index] if places else None)
        self._role, self._listening = role, listening

    def switch_role(self, role: LLMRole, switch_options: Mapping[str, str] | None = None) -> None:
        """Needs every link to be gone. A new prompt node needs llm.listenIpInfo. Caches stay."""
        manager = self.kv_cache_manager
        instance(role, "role", LLMRole)
        if not self._options.switches_role:
            raise LLMException(
                "switch_role needs the option llm.EnableSwitchRole",
                LLMStatusCode.LLM_FEATURE_NOT_ENABLED,
                Code.FAILED_PRECONDITION,
            )
        options = Options(switch_options) if switch_options else self._options
        self._take_role(manager._devices, role, options)
        manager._role = role

    def _entry(self, cluster: LLMClusterInfo, device: int) -> bytes:
        instance(cluster, "a cluster", LLMClusterInfo)
        local = self._listening or cluster._local  # a prompt node need not give its own
        devices = len(self._devices)
        require(
            len(local) == len(cluster._remote) == devices,
            f"a cluster has {len(local)} local and {len(cluster._remote)} remote addresses, but"
            f" needs one of each for each of {devices} devices",
        )
        if cluster.remote_cluster_id is None:
            raise ValueError("a cluster has no remote_cluster_id")
        (local_ip, local_port), (remote_ip, remote_port) = local[device], cluster._remote[device]
        ips = self._hosts.pair(local_ip, remote_ip)
        remote_id = number(cluster.remote_cluster_id, "remote_cluster_id")
        return Device.link_entry(
            self._cluster_id, remote_id, (ips[0], local_port), (ips[1], remote_port)
        )

    def _update_links(
        self, operator: int, clusters: Sequence[LLMClusterInfo], timeout: int, force: bool = False
    ) -> list[LLMStatusCode]:
        """Gives each cluster's first failure on any device. Not to be linked is no failure."""
        deadline = time.monotonic_ns() // 1000 + millis_to_micros(timeout, "timeout")
        requests = [
            [self._entry(cluster, device) for cluster in clusters]
            for device in range(len(self._devices))
        ]
        results = [LLMStatusCode.LLM_SUCCESS] * len(clusters)
        for device, entries in zip(self._devices, requests, strict=True):
            left = max(1, deadline - time.monotonic_ns() // 1000)
            for at, code in enumerate(device.update_links(operator, entries, left, force)):
                if not results[at] and host_status(code) != LLMStatusCode.LLM_NOT_YET_LINK:
                    results[at] = host_status(code)
        return results

    @staticmethod
    def _too_many(clusters: Sequence[LLMClusterInfo]) -> _Results | None:
        require(instance(clusters, "clusters", list, tuple), "there is no cluster")
        code = LLMStatusCode.LLM_CLUSTER_NUM_EXCEED_LIMIT
        return (code, [code] * len(clusters)) if len(clusters) > _MAX_CLUSTERS else None

    def link_clusters(self, clusters: Sequence[LLMClusterInfo], timeout: int = 3000) -> _Results:
        """Links a decoder to up to 16 prompt nodes. Returns a status, and one for each cluster.

        The status is a success if every link was either made or refused outright, as one that
        exists already is. The log says why a link failed.
        """
        self.kv_cache_manager._require_role(LLMRole.DECODER, "link_clusters")
        if refusal := self._too_many(clusters):
            return refusal
        results = self._update_links(LINK, clusters, timeout)
        failed = [c for c, result in zip(clusters, results, strict=True) if result in _HALF_LINKED]
        if not failed:
            return LLMStatusCode.LLM_SUCCESS, results
        if len(self._devices) > 1:
            self._update_links(UNLINK, failed, timeout)
        return LLMStatusCode.LLM_LINK_FAILED, results

    def unlink_clusters(
        self, clusters: Sequence[LLMClusterInfo], timeout: int = 3000, force: bool = False
    ) -> _Results:
        """Unlinks. A decoder tells the peer unless it is forced, and a prompt node never does."""
        if refusal := self._too_many(clusters):
            return refusal
        operator = SERVER_UNLINK if self._role == LLMRole.PROMPT else UNLINK
        results = self._update_links(operator, clusters, timeout, bool(force))
        failed = LLMStatusCode.LLM_UNLINK_FAILED
        return failed if any(results) else LLMStatusCode.LLM_SUCCESS, results

    def check_link_status(self, remote_cluster_id: int) -> None:
        """Raises LLMException unless the peer receives a message in time."""
        cluster_id = number(remote_cluster_id, "remote_cluster_id")
        for device in self._devices:
            if status := host_status(device.check_link(cluster_id)):
                raise LLMException(
                    f"check the link to cluster {cluster_id}", status, Code.UNAVAILABLE
                )

    @property
    def cache_manager(self) -> NoReturn:
        refuse_cache_manager("cache_manager")

    def link(
        self, comm_name: str, cluster_rank_info: Mapping[int, int], rank_table: str
    ) -> NoReturn:
        refuse_cache_manager("link")

    def unlink(self, comm_id: int) -> NoReturn:
        refuse_cache_manager("unlink")

    def query_register_mem_status(self, comm_id: int) -> NoReturn:
        refuse_cache_manager("query_register_mem_status")
