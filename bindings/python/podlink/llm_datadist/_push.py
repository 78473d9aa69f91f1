"""Pushes a cache layer by layer, as a model finishes each."""

import abc
import dataclasses
import math
import threading
import time
from collections.abc import Sequence

from podlink._ffi.log import logger
from podlink._ffi.threads import block_signals, unblock_signals
from podlink.llm_datadist._caches import KvCache
from podlink.llm_datadist._device import Device, Pairs
from podlink.llm_datadist._status import (
    LLMException,
    LLMStatusCode,
    instance,
    number,
    numbers,
    require,
)

KEY_AND_VALUE = 2


class LayerSynchronizer(abc.ABC):
    @abc.abstractmethod
    def synchronize_layer(self, layer_index: int, timeout_in_millis: int | None) -> bool:
        """Waits until a layer is ready to be sent. False ends the transfer as a failure."""


@dataclasses.dataclass
class TransferConfig:
    """One destination. `dst_addrs` has a key and a value address for each layer that it gets."""

    dst_cluster_id: int
    dst_addrs: Sequence[int]
    src_layer_range: range | None = None
    src_batch_index: int = 0

    def __post_init__(self) -> None:
        self.dst_cluster_id = number(self.dst_cluster_id, "dst_cluster_id")
        self.dst_addrs = numbers(self.dst_addrs, "dst_addrs")
        self.src_batch_index = number(self.src_batch_index, "src_batch_index")


def layers_of(cache: KvCache | None, layers: range | None, per_layer: int, name: str) -> range:
    """Checks a range of layers, against a cache if it is local. None is all of its layers."""
    count = cache.cache_desc.num_tensors // per_layer if cache else 2**16
    if cache:
        require(
            cache.cache_desc.num_tensors % per_layer == 0,
            f"the {cache.cache_desc.num_tensors} tensors of cache {cache.cache_id} do not make"
            f" layers of {per_layer}",
        )
    layers = range(count) if layers is None else instance(layers, name, range)
    require(
        layers.step == 1 and 0 <= layers.start < layers.stop <= count,
        f"{name} is {layers}, but must have step 1 and lie in range(0, {count})",
    )
    return layers


class CacheTask:
    """A transfer from transfer_cache_async. One destination's failure does not stop the others."""

    def __init__(
        self,
        device: Device,
        cache: KvCache,
        synchronizer: LayerSynchronizer,
        configs: Sequence[TransferConfig],
        blocks: Pairs,
    ) -> None:
        self._device, self._cache_id, self._blocks = device, cache.cache_id, blocks
        self._synchronizer = synchronizer
        self._targets = [self._check(cache, config) for config in configs]
        self._results: list[LLMStatusCode | None] = [None] * len(configs)
        self._abandoned = False  # its caller was interrupted before it had this object
        # An interrupt can leave an Event locked for good.
        self._ended, self._running = False, threading.Lock()
        self._running.acquire()

    @staticmethod
    def _check(cache: KvCache, config: TransferConfig) -> tuple[TransferConfig, range]:
        config = dataclasses.replace(instance(config, "a transfer config", TransferConfig))
        layers = layers_of(cache, config.src_layer_range, KEY_AND_VALUE, "src_layer_range")
        require(
            len(config.dst_addrs) == KEY_AND_VALUE * len(layers),
            f"there are {len(config.dst_addrs)} dst_addrs, but {len(layers)} layers need two each",
        )
        require(
            config.src_batch_index < cache.cache_desc.batch_size,
            f"src_batch_index is {config.src_batch_index}, but cache {cache.cache_id} has"
            f" {cache.cache_desc.batch_size} rows",
        )
        return config, layers

    def _run(self) -> None:
        try:
            for layer in sorted({layer for _, layers in self._targets for layer in layers}):
                due = [
                    target
                    for target, (_, layers) in enumerate(self._targets)
                    if layer in layers and self._results[target] is None
                ]
                if due and not self._synchronize(layer):
                    logger.warning("push cache %d: layer %d is not ready", self._cache_id, layer)
                    return
                if self._abandoned:
                    return
                for target in due:
                    self._results[target] = self._push(layer, *self._targets[target])
        except Exception:
            logger.exception("push cache %d: the layer synchronizer failed", self._cache_id)
        finally:
            failed = LLMStatusCode.LLM_FAILED
            self._results = [failed if result is None else result for result in self._results]
            self._ended = True
            self._running.release()

    def _synchronize(self, layer: int) -> bool:
        unblock_signals()
        try:
            return self._synchronizer.synchronize_layer(layer, self._device.timeout_us // 1000)
        finally:
            block_signals()

    def _push(self, layer: int, config: TransferConfig, layers: range) -> LLMStatusCode | None:
        """Returns the destination's result, if this layer settles it."""
        addresses = config.dst_addrs[KEY_AND_VALUE * layers.index(layer) :][:KEY_AND_VALUE]
        row, cluster = config.src_batch_index, config.dst_cluster_id
        try:
            self._device.push(self._cache_id, row, layer, cluster, addresses, self._blocks)
        except LLMException as error:
            logger.warning("%s", error)
            return error.status_code
        return LLMStatusCode.LLM_SUCCESS if layer == layers[-1] else None

    def get_results(self, timeout_in_millis: int | None = None) -> list[LLMStatusCode]:
        """Waits, and gives each config's result: LLM_WAIT_PROCESS_TIMEOUT if it is still going."""
        deadline = math.inf
        if timeout_in_millis is not None:
            millis = number(timeout_in_millis, "timeout_in_millis", 0, 2**31 - 1)
            deadline = time.monotonic() + millis / 1000
        while not self._ended and (left := deadline - time.monotonic()) > 0:
            if self._running.acquire(timeout=min(left, 0.05)):  # a signal may go to another thread
                self._running.release()
        waiting = LLMStatusCode.LLM_WAIT_PROCESS_TIMEOUT
        return [waiting if result is None else result for result in self._results]

    def synchronize(self, timeout_in_millis: int | None = None) -> LLMStatusCode:
        """Waits, and gives the first result that is not a success. The log says why it failed."""
        return next(filter(None, self.get_results(timeout_in_millis)), LLMStatusCode.LLM_SUCCESS)
