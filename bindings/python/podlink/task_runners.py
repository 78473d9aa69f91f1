"""The task runners of tf.data service: three ways to share one iterable among consumers."""

import collections
import contextlib
import ctypes
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from podlink._batch import CBatch
from podlink._blocking import interruptible, micros, wait
from podlink._decode import decode
from podlink._dlpack import Tensor
from podlink._handle import CBytes, Handle, Resource, fetch_json
from podlink._native import HANDLE, Sized, function, integer, text
from podlink._source import UNKNOWN_CARDINALITY, Pump, cardinality_of
from podlink.errors import Error


class _WorkerConfig(Sized):
    _fields_ = [
        ("cross_trainer_cache_size_bytes", ctypes.c_int64),
        ("prefetch_elements", ctypes.c_int64),
        ("prefetch_bytes", ctypes.c_int64),
    ]


class _TaskDef(Sized):
    _fields_ = [
        ("num_consumers", ctypes.c_int64),
        ("has_num_consumers", ctypes.c_bool),
        ("use_cross_trainer_cache", ctypes.c_bool),
    ]


class _Request(Sized):
    _fields_ = [
        ("consumer_index", ctypes.c_int64),
        ("round_index", ctypes.c_int64),
        ("skipped_previous_round", ctypes.c_bool),
        ("allow_skip", ctypes.c_bool),
        ("trainer_id", ctypes.c_char_p),
    ]


class _Result(Sized):
    _fields_ = [
        ("components", CBatch),
        ("element_index", ctypes.c_int64),
        ("end_of_sequence", ctypes.c_bool),
        ("skip", ctypes.c_bool),
    ]


_create = function(
    "TaskRunnerCreate",
    ctypes.POINTER(_WorkerConfig),
    ctypes.POINTER(_TaskDef),
    HANDLE,
    ctypes.POINTER(HANDLE),
)
_get_next = function(
    "PodlinkTaskRunnerGetNextWithin",
    HANDLE,
    ctypes.POINTER(_Request),
    ctypes.c_int64,
    HANDLE,
    ctypes.POINTER(_Result),
)
_cancel = function("TaskRunnerCancel", HANDLE)
_stats = function("PodlinkTaskRunnerStats", HANDLE, ctypes.POINTER(CBytes))


@dataclasses.dataclass(frozen=True, eq=False)
class GetElementResult:
    """An element, an end of sequence or a skip. An element may be None, so go by the flags."""

    element: Any
    element_index: int
    end_of_sequence: bool
    skip: bool


def _make_read_only(value: object) -> None:
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    elif isinstance(value, Tensor):
        _make_read_only(value.bits)
    elif isinstance(value, (tuple, list, dict)):
        for child in value.values() if isinstance(value, dict) else value:
            _make_read_only(child)


def _stop(runner: int, pump: Pump) -> None:
    _cancel(runner)
    pump.stop()


class TaskRunner(Resource):
    """What the three runners have in common. Any thread may call any method.

    A runner reads its source ahead on a thread of its own, up to `prefetch_elements` (1,024) or
    `prefetch_bytes` (16 MiB). Closing it cancels it; elements already returned stay valid.
    """

    def __init__(
        self,
        source: Iterable[Any],
        *,
        consumers: int | None = None,
        cache_bytes: int | None = None,
        prefetch_elements: int | None,
        prefetch_bytes: int | None,
        cardinality: int = UNKNOWN_CARDINALITY,
    ) -> None:
        config = _WorkerConfig(cross_trainer_cache_size_bytes=cache_bytes or 0)
        if prefetch_elements is not None:
            config.prefetch_elements = integer(prefetch_elements, "prefetch_elements", 1)
        if prefetch_bytes is not None:
            config.prefetch_bytes = integer(prefetch_bytes, "prefetch_bytes", 1)
        task = _TaskDef(use_cross_trainer_cache=cache_bytes is not None)
        if consumers is not None:
            task.has_num_consumers, task.num_consumers = True, integer(consumers, "num_consumers")
        self._cancelled = False
        self._unclaimed: dict[bytes, collections.deque[GetElementResult]] = {}
        self._pump = Pump(
            source,
            cardinality,
            stop_at_error=consumers is not None,
            prefetch_elements=prefetch_elements,
            prefetch_bytes=prefetch_bytes,
        )
        self._handle = Handle.create(_create, config, task, self._pump.source)
        self._handle.on_close(functools.partial(_stop, self._handle.value, self._pump))
        self._pump.start()

    @staticmethod
    def create(
        source: Iterable[Any],
        *,
        num_consumers: int | None = None,
        use_cross_trainer_cache: bool = False,
        cross_trainer_cache_size_bytes: int = 0,
        prefetch_elements: int | None = None,
        prefetch_bytes: int | None = None,
    ) -> "TaskRunner":
        """Chooses as tf.data service does: round-robin, else caching, else first come first served.

        Round-robin refuses a source that has a length. The cache has 10 GiB unless its size is
        positive.
        """
        kind: type[TaskRunner] = FirstComeFirstServedTaskRunner
        cache_bytes = None
        if num_consumers is not None:
            kind = RoundRobinTaskRunner
        elif use_cross_trainer_cache:
            kind = CachingTaskRunner
            cache_bytes = integer(cross_trainer_cache_size_bytes, "cross_trainer_cache_size_bytes")
        runner = kind.__new__(kind)
        TaskRunner.__init__(
            runner,
            source,
            consumers=num_consumers,
            cache_bytes=cache_bytes,
            prefetch_elements=prefetch_elements,
            prefetch_bytes=prefetch_bytes,
            cardinality=cardinality_of(source),
        )
        return runner

    def get_next(
        self,
        *,
        consumer_index: int = 0,
        round_index: int = 0,
        skipped_previous_round: bool = False,
        allow_skip: bool = False,
        trainer_id: str = "",
        timeout: float | None = None,
    ) -> GetElementResult:
        """Answers one request. Each runner ignores the arguments that are meant for the others.

        A call that times out or is interrupted is withdrawn, and consumes nothing. An exception
        of the source arrives as an Error with its type and text, and as that Error's cause.
        """
        request = _Request(
            consumer_index=integer(consumer_index, "consumer_index"),
            round_index=integer(round_index, "round_index"),
            skipped_previous_round=skipped_previous_round,
            allow_skip=allow_skip,
            trainer_id=text(trainer_id, "trainer_id"),
        )
        try:
            return self._wait(request, timeout)
        except Error as error:
            error.__cause__ = self._pump.cause_of(error)
            raise

    def _wait(self, request: _Request, timeout: float | None) -> GetElementResult:
        reader = request.trainer_id if isinstance(self, CachingTaskRunner) else b""
        if self._unclaimed and not self._cancelled and not self.closed:
            with contextlib.suppress(KeyError, IndexError):
                return self._unclaimed[reader].popleft()
        result = _Result()
        try:
            wait(lambda us: _get_next(self._handle, request, us, 0, result), timeout)
        except BaseException:
            # Python sees Ctrl-C only after the call, which may have taken an element by then.
            if result.components.owner:
                held = self._unclaimed.setdefault(reader, collections.deque())
                held.append(self._receive(result))
            raise
        return self._receive(result)

    def _receive(self, result: _Result) -> GetElementResult:
        element = None
        if not (result.end_of_sequence or result.skip):
            element = decode(result.components)
            if not isinstance(self, FirstComeFirstServedTaskRunner):
                _make_read_only(element)
        return GetElementResult(element, result.element_index, result.end_of_sequence, result.skip)

    def cancel(self) -> None:
        """Gives CANCELLED to waiting and later calls. It does not wait, and may be repeated."""
        self._cancelled = True
        _cancel(self._handle)

    def stats(self) -> dict[str, Any]:
        """The runner's counters."""
        return fetch_json(_stats, self._handle)


class FirstComeFirstServedTaskRunner(TaskRunner):
    """Gives each element of the source to exactly one call, in order."""

    def __init__(
        self,
        source: Iterable[Any],
        *,
        prefetch_elements: int | None = None,
        prefetch_bytes: int | None = None,
    ) -> None:
        super().__init__(source, prefetch_elements=prefetch_elements, prefetch_bytes=prefetch_bytes)


class CachingTaskRunner(TaskRunner):
    """Lets each `trainer_id` read a sliding window of one endless stream at its own pace.

    Trainers share the arrays, which are therefore read-only.
    """

    def __init__(
        self,
        source: Iterable[Any],
        max_cache_size_bytes: int,
        *,
        prefetch_elements: int | None = None,
        prefetch_bytes: int | None = None,
    ) -> None:
        super().__init__(
            source,
            cache_bytes=integer(max_cache_size_bytes, "max_cache_size_bytes", 1),
            prefetch_elements=prefetch_elements,
            prefetch_bytes=prefetch_bytes,
        )


class RoundRobinTaskRunner(TaskRunner):
    """Serves consumers in lockstep: each round gives the next element to each of them.

    A retry shares its arrays with the first answer, so they are read-only.
    """

    def __init__(
        self,
        source: Iterable[Any],
        num_consumers: int,
        *,
        prefetch_elements: int | None = None,
        prefetch_bytes: int | None = None,
    ) -> None:
        super().__init__(
            source,
            consumers=integer(num_consumers, "num_consumers"),
            prefetch_elements=prefetch_elements,
            prefetch_bytes=prefetch_bytes,
        )

    def _wait(self, request: _Request, timeout: float | None) -> GetElementResult:
        def ask(cancellation: int) -> GetElementResult:
            result = _Result()
            _get_next(self._handle, request, micros(timeout), cancellation, result)
            return self._receive(result)

        # Waiting in slices would leave the round and join it again, as the last to arrive.
        return interruptible(ask)
