"""Pushes a cache layer by layer, as a model finishes each."""

import abc
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from podlink._ffi.log import logger
from podlink._ffi.threads import Thread, block_signals, unblock_signals
from podlink.llm_datadist._checks import (
    UINT32,
    Checked,
    instance,
    layer_range,
    layers_of,
    number,
    numbers,
    of_type,
    optional,
    within,
)
from podlink.llm_datadist._descriptions import BlocksCacheKey, CacheKeyByIdAndIndex, Geometry
from podlink.llm_datadist._memory import check_rows
from podlink.llm_datadist._status import LLMException, LLMStatusCode, invalid, require

KEY_AND_VALUE = 2


class LayerSynchronizer(abc.ABC):
    @abc.abstractmethod
    def synchronize_layer(self, layer_index: int, timeout_in_millis: int | None) -> bool:
        """Waits until a layer is ready to be sent. False ends the transfer as a failure."""


@dataclasses.dataclass
class TransferConfig(Checked):
    """One destination. `dst_addrs` has a key and a value address for each layer that it gets."""

    dst_cluster_id: int
    dst_addrs: Sequence[int]
    src_layer_range: range | None = None
    src_batch_index: int = 0

    _checks = {
        "dst_cluster_id": number,
        "dst_addrs": numbers,
        "src_layer_range": optional(layer_range),
        "src_batch_index": within(*UINT32),
    }


def _needed_range(layers: range | None, name: str) -> range:
    if layers is None:
        raise invalid(f"{name} must be given")
    return layer_range(layers, name)


@dataclasses.dataclass
class TransferWithCacheKeyConfig(Checked):
    """One destination of a node with direct access. Both ranges must be given."""

    cache_key: BlocksCacheKey | CacheKeyByIdAndIndex
    src_layer_range: range | None = None
    dst_layer_range: range | None = None
    src_batch_index: int = 0

    _checks = {
        "cache_key": of_type(BlocksCacheKey, CacheKeyByIdAndIndex),
        "src_layer_range": _needed_range,
        "dst_layer_range": _needed_range,
        "src_batch_index": within(*UINT32),
    }

    def __post_init__(self) -> None:
        require(
            len(self.src_layer_range or ()) == len(self.dst_layer_range or ()),
            f"the source's layers are {self.src_layer_range}, but the destination's"
            f" {self.dst_layer_range}",
        )
        require(
            self.src_batch_index == 0 or not isinstance(self.cache_key, BlocksCacheKey),
            f"src_batch_index is {self.src_batch_index}, but must be 0 with a BlocksCacheKey",
        )

    @property
    def dst_cluster_id(self) -> int:
        return self.cache_key.cluster_id


def layers_to_send(config: TransferConfig | TransferWithCacheKeyConfig, source: Geometry) -> range:
    """Checks a config against its source."""
    layers = layers_of(source.tensors, config.src_layer_range, KEY_AND_VALUE, "src_layer_range")
    check_rows([config.src_batch_index], source, "src_batch_index")
    if isinstance(config, TransferConfig):
        require(
            len(config.dst_addrs) == KEY_AND_VALUE * len(layers),
            f"there are {len(config.dst_addrs)} dst_addrs, but {len(layers)} layers need two each",
        )
    return layers


class Destination(NamedTuple):
    layers: range
    send: Callable[[int], None]  # takes one of those layers, and may raise LLMException


class CacheTask:
    """A transfer from transfer_cache_async.

    In cache-manager mode any failure ends it. In the default mode, one destination's failure
    does not stop the others.
    """

    def __init__(
        self,
        cache_id: int,
        synchronizer: LayerSynchronizer,
        destinations: Sequence[Destination],
        default_mode_millis: int | None = None,
    ) -> None:
        self._cache_id, self._destinations = cache_id, destinations
        self._synchronizer = instance(synchronizer, "layer_synchronizer", LayerSynchronizer)
        self._millis, self._default_mode = default_mode_millis, default_mode_millis is not None
        self._results: list[LLMStatusCode | None] = [None] * len(destinations)
        self._abandoned = False  # its caller was interrupted before it had this object
        # An interrupt can leave an Event locked for good.
        self._ended, self._running = False, threading.Lock()
        self._running.acquire()

    def _start(self) -> "CacheTask":
        try:
            Thread("push", self._run).start()
        except BaseException:
            self._abandoned = True
            raise
        return self

    def _run(self) -> None:
        cause: LLMStatusCode | None = LLMStatusCode.LLM_FAILED
        try:
            cause = self._send_all()
        except Exception:
            logger.exception("push cache %d failed", self._cache_id)
        finally:
            self._results = [cause if result is None else result for result in self._results]
            self._ended = True
            self._running.release()

    def _send_all(self) -> LLMStatusCode | None:
        """Returns the result of the destinations that are left without one."""
        for layer in sorted({layer for layers, _ in self._destinations for layer in layers}):
            due = [
                at
                for at, (layers, _) in enumerate(self._destinations)
                if layer in layers and self._results[at] is None
            ]
            if due and not self._synchronize(layer):
                logger.warning("push cache %d: layer %d is not ready", self._cache_id, layer)
                if self._default_mode:
                    return LLMStatusCode.LLM_FAILED
                return LLMStatusCode.LLM_PARAM_INVALID
            if self._abandoned:
                return LLMStatusCode.LLM_FAILED
            for at in due:
                self._results[at] = self._send(layer, self._destinations[at])
                if self._results[at] and not self._default_mode:
                    return None
        return None

    def _synchronize(self, layer: int) -> bool:
        unblock_signals()
        try:
            return self._synchronizer.synchronize_layer(layer, self._millis)
        finally:
            block_signals()

    @staticmethod
    def _send(layer: int, destination: Destination) -> LLMStatusCode | None:
        """Returns the destination's result, if this layer settles it."""
        try:
            destination.send(layer)
        except LLMException as error:
            logger.warning("%s", error)
            return error.status_code
        return LLMStatusCode.LLM_SUCCESS if layer == destination.layers[-1] else None

    def get_results(self, timeout_in_millis: int | None = None) -> list[LLMStatusCode | None]:
        """Waits, and gives each config's result, or None if another's failure cut it short.

        A task that is still going gives LLM_TIMEOUT, or in the default mode
        LLM_WAIT_PROCESS_TIMEOUT for the configs that have no result yet.
        """
        deadline = math.inf
        if timeout_in_millis is not None:
            millis = number(timeout_in_millis, "timeout_in_millis", *UINT32)
            deadline = time.monotonic() + millis / 1000
        while not self._ended and (left := deadline - time.monotonic()) > 0:
            if self._running.acquire(timeout=min(left, 0.05)):  # a signal may go to another thread
                self._running.release()
        if self._ended:
            return list(self._results)
        if not self._default_mode:
            return [LLMStatusCode.LLM_TIMEOUT for _ in self._results]
        waiting = LLMStatusCode.LLM_WAIT_PROCESS_TIMEOUT
        return [waiting if result is None else result for result in self._results]

    def synchronize(self, timeout_in_millis: int | None = None) -> LLMStatusCode:
        """Waits, and gives the first result that is not a success. The log says why it failed."""
        return next(filter(None, self.get_results(timeout_in_millis)), LLMStatusCode.LLM_SUCCESS)
