"""vLLM's interface for KV connectors, passed on to the scheduler's side or the worker's."""

from typing import Any

from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from podlink.vllm.config import Settings, refuse_unsupported
from podlink.vllm.decode import Decode
from podlink.vllm.messages import Handshake, Orders
from podlink.vllm.metrics import Prometheus, Stats, logger
from podlink.vllm.prefill import Prefill
from podlink.vllm.scheduler import SchedulerSide
from podlink.vllm.worker import WorkerSide


class PodlinkConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """A prefill instance holds a request's blocks, and a decode instance pulls them."""

    _cache_hit_source = CacheHitSource.P2P
    _scheduler: SchedulerSide
    _worker: WorkerSide

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.parse(self._kv_transfer_config.kv_connector_extra_config)
        refuse_unsupported(vllm_config)
        self._side: SchedulerSide | WorkerSide | None = None
        if role == KVConnectorRole.SCHEDULER:
            self._side = self._scheduler = SchedulerSide(vllm_config, kv_cache_config)
            lookahead = vllm_config.num_hash_lookahead_tokens
            self._prefill = Prefill(self._scheduler, self._settings.lease, lookahead)
            self._decode = Decode(self._scheduler)
            if self._settings.secret is not None:
                logger.warning(
                    "vLLM logs its configuration, and with it podlink's secret. Set PODLINK_SECRET"
                    " in the environment instead"
                )

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return KVCacheAccess.LEGACY_IPC  # how podlink reads a GPU on the same host

    # Metrics

    def get_kv_connector_stats(self) -> Stats | None:
        return None if self._side is None else self._side.stats.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data)

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Prometheus:
        return Prometheus(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.manager = kv_cache_manager

    def set_xfer_handshake_metadata(self, metadata: dict[int, Handshake]) -> None:
        self._scheduler.meet(metadata)

    def on_new_request(self, request: Any) -> None:
        self._decode.arrive(request)  # first, since it removes parameters that are not a dict
        self._prefill.arrive(request)

    def may_load_async(self, request: Any) -> bool:
        return self._decode.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._decode.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> Any:
        return self._kv_cache_config.transfer_group_ids

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._decode.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduler.take_orders()

    def has_pending_push_work(self) -> bool:
        """Makes a paused engine take one step, so that its workers hear of a new arrival."""
        return not self._scheduler.orders.is_empty()

    def update_connector_output(self, connector_output: Any) -> None:
        if finished := connector_output.finished_recving:
            self._decode.loads_ended(finished, connector_output.failed_recving)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._decode.finish(request.request_id)
        params = self._prefill.finish(request, block_ids)
        return params is not None, params

    # In a worker

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.shutdown()
        side = WorkerSide(self._settings, self._vllm_config, self._kv_cache_config, kv_caches)
        self._side = self._worker = side

    def unregister_kv_caches(self) -> None:
        self._worker.unregister()

    def restore_kv_caches(self) -> None:
        self._worker.register()

    def get_handshake_metadata(self) -> Handshake:
        return self._worker.handshake

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        """Starts everything here, before the forward pass: start_load_kv comes only after it."""
        super().bind_connector_metadata(connector_metadata)
        self._worker.carry_out(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.poll()

    def shutdown(self) -> None:
        if isinstance(self._side, WorkerSide):
            self._side.close()

    # A request runs only once its load has ended, and is held only once it has finished. So the
    # forward pass has nothing to wait for.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
