"""The task runners of tf.data service: three ways to share one iterable among consumers."""

import ctypes
import dataclasses
import functools
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from podlink._batch.decoding import decode
from podlink._batch.encoding import CBatch
from podlink._dlpack import Tensor
from podlink._ffi.blocking import interruptible, micros, wait
from podlink._ffi.handle import CBytes, Handle, Resource, fetch_json, owning
from podlink._ffi.interrupts import is_interrupt, pop_each
from podlink._ffi.native import (
    HANDLE,
    CError,
    Declaration,
    Sized,
    function,
    integer,
    text,
)
from podlink._source.pump import UNKNOWN_CARDINALITY, Pump, cardinality_of
from podlink.errors import Code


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
_get_next = Declaration(
    "PodlinkTaskRunnerGetNextWithin",
    ctypes.c_int32,
    HANDLE,
    ctypes.POINTER(_Request),
    ctypes.c_int64,
    HANDLE,
    ctypes.POINTER(_Result),
    ctypes.POINTER(CError),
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


class _Answer:
    """Receives an element or an error from the library, and keeps it through an interrupt."""

    __slots__ = ("error", "owner", "result")

    def __init__(self) -> None:
        self.result, self.error = _Result(), CError()
        self.owner = owning(self.result.components)

    def fetch(self, runner: Handle, request: _Request, timeout_us: int, cancel: int) -> None:
        self.error.code = 0
        _get_next.bound(runner.value, request, timeout_us, cancel, self.result, self.error)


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
        self._unclaimed: defaultdict[bytes, deque[_Answer]] = defaultdict(deque)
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
        unclaimed, answer = self._unclaimed_by(request), _Answer()
        try:
            for answer in pop_each(unclaimed) if unclaimed else ():
                if self._is_used_up(answer):
                    break
            else:
                self._ask(answer, request, timeout)
            outcome = self._receive(answer)
            if not isinstance(outcome, Exception):
                return outcome
        except BaseException:
            # Python sees Ctrl-C only after the call, which may have taken an element by then.
            unclaimed.appendleft(answer)
            raise
        try:
            raise outcome
        finally:
            del outcome  # the traceback refers to this frame

    def _unclaimed_by(self, request: _Request) -> deque[_Answer]:
        """The answers that interrupted calls of the same reader took, and did not return."""
        if self._cancelled or self.closed:
            self._unclaimed.clear()
        return self._unclaimed[request.trainer_id if isinstance(self, CachingTaskRunner) else b""]

    def _is_used_up(self, answer: _Answer) -> bool:
        """Whether the runner would not give this answer again."""
        if answer.error.code == Code.DEADLINE_EXCEEDED and not answer.error.type:
            return self._pump.cause_of(answer.error.exception()) is not None
        return bool(answer.error.code or answer.result.components.owner)

    def _ask(self, answer: _Answer, request: _Request, timeout: float | None) -> None:
        def attempt(timeout_us: int) -> None:
            answer.fetch(self._handle, request, timeout_us, 0)
            if answer.error.code and not self._is_used_up(answer):
                raise answer.error.exception()

        wait(attempt, timeout)

    def _receive(self, answer: _Answer) -> GetElementResult | Exception:
        """Leaves the answer as it is, so that this can be done again."""
        result, element = answer.result, None
        if answer.error.code:
            failure = answer.error.exception()
            failure.__cause__ = self._pump.cause_of(failure)
            return failure
        if not (result.end_of_sequence or result.skip):
            try:
                element = decode(result.components, answer.owner)
            except Exception as error:
                if is_interrupt(error):
                    raise
                return error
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

    def _unclaimed_by(self, request: _Request) -> deque[_Answer]:
        return deque()  # asking for a round again gives the same answer

    def _ask(self, answer: _Answer, request: _Request, timeout: float | None) -> None:
        # Waiting in slices would leave the round and join it again, as the last to arrive.
        fetch = functools.partial(answer.fetch, self._handle, request, micros(timeout))
        interruptible(fetch, settle=True)
