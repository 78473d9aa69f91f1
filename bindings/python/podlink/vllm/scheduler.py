"""What prefill and decode share in vLLM's scheduler, and their orders for the workers."""

from collections.abc import Mapping
from typing import Any

from podlink.vllm.config import unsupported
from podlink.vllm.groups import keeps_every_prefix
from podlink.vllm.messages import Handshake, Orders
from podlink.vllm.metrics import Stats


class SchedulerSide:
    def __init__(self, vllm_config: Any, kv_cache_config: Any) -> None:
        self.role = vllm_config.kv_transfer_config
        self.config = kv_cache_config
        self.groups = kv_cache_config.transfer_groups
        # Decode computes the prompt's end itself, to sample from it and to make its own drafts.
        self.tail: int = max(1, vllm_config.num_reprefillable_tokens)
        # Whether prefill must stop before that: a state cannot be wound back, and a window would
        # drop blocks that the tail needs.
        self.stops_early = not all(map(keeps_every_prefix, self.groups))
        self.workers: list[Handshake] = []
        self.manager: Any = None
        self.orders = Orders()
        self.stats = Stats()

    def meet(self, workers: Mapping[int, Handshake]) -> None:
        self.workers = [workers[rank] for rank in range(len(workers))]
        if not all(isinstance(worker, Handshake) for worker in self.workers):
            raise unsupported("a MultiConnector in which another connector shakes hands too")

    def skipped_tokens(self, group: int, computed: int) -> int:
        """How many of a request's first tokens the group's layers no longer look at."""
        managers = self.manager.coordinator.single_type_managers
        return int(managers[self.config.transfer_group_ids[group]].get_num_skipped_tokens(computed))

    def take_orders(self) -> Orders:
        orders, self.orders = self.orders, Orders()
        return orders
