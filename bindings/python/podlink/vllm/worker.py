"""The connector in one of vLLM's workers: owns the node, and carries out the scheduler's orders."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from podlink import Cache
from podlink.errors import Error
from podlink.vllm import mapping
from podlink.vllm.caches import arrange
from podlink.vllm.config import Settings
from podlink.vllm.leases import Leases, RemoteHold
from podlink.vllm.links import Links
from podlink.vllm.loads import Loads
from podlink.vllm.messages import Handshake, Hold, Load, Orders
from podlink.vllm.metrics import Stats, logger
from podlink.vllm.planning import Planner
from podlink.vllm.ticket import Locator, beacon_name, hold_key


class WorkerSide:
    def __init__(
        self, settings: Settings, vllm_config: Any, kv_cache_config: Any, tensors: Mapping[str, Any]
    ) -> None:
        parallel = vllm_config.parallel_config
        self._lease = settings.lease
        self._layout, self._views = arrange(vllm_config, kv_cache_config, tensors)
        self._rank = parallel.rank % self._layout.width
        self._zeroes_blocks = kv_cache_config.needs_kv_cache_zeroing
        self._planner = Planner(self._layout, self._rank, self._views)
        self._caches: list[Cache] = []
        self._holds: dict[str, tuple[str, float]] = {}
        self._released: set[str] = set()
        self.stats = Stats()

        index = parallel.data_parallel_index * self._layout.width + self._rank
        self.node, address = settings.open_node(index)
        try:
            self.handshake = Handshake(address, secrets.token_hex(8), self._layout.encode())
            beacon = beacon_name(self.handshake.incarnation)
            self.node.register_cache(beacon, [np.zeros((1, 1), np.uint8)], read_only=True)
            self.register()
            links = Links(self.node, settings.peer_timeout)
            self._leases = Leases(links, settings.timeout)
            self._loads = Loads(self.node, links, self._leases, settings.timeout, self.stats)
        except BaseException:
            self.node.close()
            raise
        logger.info("podlink serves the KV cache of rank %d at %s", self._rank, address)

    def register(self) -> None:
        """The caches have no names, so peers reach only the blocks that are held."""
        if not self._caches:
            self._caches = [self.node.register_cache(None, views) for views in self._views]

    def unregister(self) -> None:
        while self._caches:
            self._caches.pop().close()

    def close(self) -> None:
        self._leases.close()
        self.node.close()

    def carry_out(self, orders: Orders) -> None:
        for hold in orders.holds:
            self._hold(hold)
        for locator in orders.arrivals:
            for remote in self._remote_holds(locator).values():
                self._leases.keep(remote)
        for locator in orders.declines:
            self._decline(locator)
        for request in orders.aborts:
            self._loads.abort(request)
        for load in orders.loads:
            self._load(load)
        for request in orders.refusals:
            self._loads.refuse(request)

    def poll(self) -> Any:
        while self._holds and (event := self.node.next_cache_event(0)) is not None:
            if event.kind == "released":
                self._release(str(event.key), str(event.reason))
        released, self._released = self._released, set()
        return KVConnectorTransferResults(released, *self._loads.poll())

    def _hold(self, hold: Hold) -> None:
        key = hold_key(hold.key, self._rank)
        blocks = {
            cache: mapping.kernel_blocks(layout, hold.spans[layout.group].blocks)
            for cache, layout in zip(self._caches, self._layout.caches, strict=False)
        }
        try:
            self.node.hold(key, blocks, lease=self._lease)
        except Error as error:
            logger.error("podlink cannot hold the blocks of request %s: %s", hold.request, error)
            self._released.add(hold.request)
            return
        self._holds[key] = hold.request, time.monotonic()
        self.stats.count("holds")

    def _release(self, key: str, reason: str) -> None:
        request, since = self._holds.pop(key)
        self._released.add(request)
        self.stats.count("holds_released", reason)
        self.stats.time("hold_seconds", time.monotonic() - since)
        if reason == "expired":
            logger.warning(
                "podlink frees the blocks of request %s: no decode instance has read them or"
                " renewed their lease of %g s",
                request,
                self._lease,
            )

    def _remote_holds(self, locator: Locator) -> dict[int, RemoteHold]:
        ours, theirs = self._layout.width, len(locator.addresses)
        return {
            rank: RemoteHold(
                locator.addresses[rank],
                locator.incarnations[rank],
                hold_key(locator.key, rank),
                locator.lease,
                readers=len(mapping.partners(rank, theirs, ours)),
            )
            for rank in mapping.partners(self._rank, ours, theirs)
        }

    def _decline(self, locator: Locator) -> None:
        for remote in self._remote_holds(locator).values():
            self._leases.decline(remote)

    def _load(self, load: Load) -> None:
        try:
            plan = self._planner.plan(load, self._caches)
        except Exception as error:  # the layout came with the request, and must not end the engine
            logger.error("podlink cannot load request %s: %r", load.request, error)
            self._decline(load.locator)
            self._loads.refuse(load.request)
            return
        # vLLM leaves out the zeroing of blocks that are loaded. What another group has left in them
        # may read as NaN, which no attention mask hides.
        for index, blocks in plan.gaps if self._zeroes_blocks else ():
            for view in self._views[index]:
                for block in blocks:
                    view[block].zero_()
        self._loads.start(load.request, self._remote_holds(load.locator), plan)
