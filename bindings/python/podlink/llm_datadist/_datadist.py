"""A node's start and end, in either mode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from podlink.llm_datadist._cache_mode.manager import CacheManager
from podlink.llm_datadist._cache_mode.mode import CacheManagerMode
from podlink.llm_datadist._checks import instance, millis_to_micros, number, warn_no_effect
from podlink.llm_datadist._config import LLMClusterInfo, LLMRole
from podlink.llm_datadist._default_mode import DefaultMode
from podlink.llm_datadist._manager import KvCacheManager
from podlink.llm_datadist._options import Options
from podlink.llm_datadist._status import (
    RegisterMemStatus,
    Results,
    finalized,
    invalid,
    not_enabled,
    require,
)


def _check_clusters(clusters: Sequence[LLMClusterInfo], timeout: int) -> None:
    for cluster in instance(clusters, "clusters", list, tuple):
        instance(cluster, "a cluster", LLMClusterInfo)
    millis_to_micros(timeout, "timeout")
    require(clusters, "there is no cluster")


class LLMDataDist:
    """One node, in the default mode or, if its options say so, in cache-manager mode.

    A process may have any number in the default mode, and one in the other. One that is still
    open is finalized at exit.
    """

    def __init__(self, role: LLMRole, cluster_id: int) -> None:
        self._role = instance(role, "role", LLMRole)
        self._cluster_id = number(cluster_id, "cluster_id")
        self._mode: DefaultMode | CacheManagerMode | None = None

    def _either_mode(self) -> DefaultMode | CacheManagerMode:
        if (mode := self._mode) is None:
            raise finalized("this LLMDataDist is not initialized; call init")
        return mode

    def _default_mode(self, name: str) -> DefaultMode:
        if not isinstance(mode := self._either_mode(), DefaultMode):
            raise invalid(f"{name} is not part of cache-manager mode, which this node is in")
        return mode

    def _cache_manager_mode(self, name: str) -> CacheManagerMode:
        if not isinstance(mode := self._either_mode(), CacheManagerMode):
            raise invalid(f"{name} needs cache-manager mode; set llm.EnableCacheManager to 1")
        return mode

    @property
    def cluster_id(self) -> int:
        return self._cluster_id

    @property
    def kv_cache_manager(self) -> KvCacheManager:
        """The caches of the default mode."""
        return self._default_mode("kv_cache_manager").manager

    @property
    def cache_manager(self) -> CacheManager:
        """The caches of cache-manager mode."""
        return self._cache_manager_mode("cache_manager").manager

    def init(self, options: Mapping[str, str]) -> None:
        """Starts the node. Doing so again before finalize changes nothing."""
        if self._mode is not None:
            if options != self._mode.options.given:
                warn_no_effect("a second init", "call finalize first to change the options")
            return
        read = Options(options, self._role, self._cluster_id)
        mode = (
            CacheManagerMode(read, self._cluster_id)
            if read.cache_manager
            else DefaultMode(read, self._role, self._cluster_id)
        )
        try:
            mode.open()
            self._mode = mode
        except BaseException:
            mode.close()
            raise

    def finalize(self) -> None:
        """Ends links and transfers, and frees the caches. Arrays of them stay valid."""
        if (mode := self._mode) is not None:
            mode.close()
            self._mode = None

    def stats(self) -> list[dict[str, Any]]:
        """The Node.stats() of each podlink node behind this one. The original lacks this."""
        return [node.stats() for node in self._either_mode().nodes()]

    def switch_role(self, role: LLMRole, switch_options: Mapping[str, str] | None = None) -> None:
        """Needs every link to be gone. llm.listenIpInfo says where to listen. Caches stay."""
        mode = self._either_mode()
        instance(role, "role", LLMRole)
        if not mode.options.switches_role:
            raise not_enabled("switch_role needs the option llm.EnableSwitchRole")
        mode.switch_role(role, mode.options.switched(switch_options))
        self._role = role

    def link_clusters(self, clusters: Sequence[LLMClusterInfo], timeout: int = 3000) -> Results:
        """Links to nodes that listen. Returns a status, and one for each cluster.

        The log says why a link failed.
        """
        mode = self._either_mode()
        _check_clusters(clusters, timeout)
        return mode.link_clusters(clusters, timeout)

    def unlink_clusters(
        self, clusters: Sequence[LLMClusterInfo], timeout: int = 3000, force: bool = False
    ) -> Results:
        """Unlinks, and returns as link_clusters does. With `force` the peer is not told."""
        mode = self._either_mode()
        instance(force, "force", int, np.bool_)
        _check_clusters(clusters, timeout)
        return mode.unlink_clusters(clusters, timeout, bool(force))

    def check_link_status(self, remote_cluster_id: int) -> None:
        """Raises LLMException unless the peer receives a message in time."""
        self._default_mode("check_link_status").check_link_status(remote_cluster_id)

    def link(self, comm_name: str, cluster_rank_info: Mapping[int, int], rank_table: str) -> int:
        """Starts to link two to four clusters, which all make this call. Returns a comm id."""
        return self._cache_manager_mode("link").link(comm_name, cluster_rank_info, rank_table)

    def query_register_mem_status(self, comm_id: int) -> RegisterMemStatus:
        """Whether link has finished. The log says why it failed."""
        return self._cache_manager_mode("query_register_mem_status").groups.status(comm_id)

    def unlink(self, comm_id: int) -> None:
        """Undoes link for this member. From then on it moves no bytes for the others."""
        self._cache_manager_mode("unlink").groups.leave(comm_id)
