"""Makes a data set's batches. Go never calls Python, so Python threads fetch its tasks."""

import contextlib
import itertools
import sys
import threading
import time
import types
from collections.abc import Callable, Generator, Iterator
from ctypes import POINTER, c_bool, c_int64, c_uint64
from typing import Any

import numpy as np

from podlink._batch.decoding import decode_list
from podlink._batch.encoding import CBatchList, Packer
from podlink._batch.shared import owner_of
from podlink._ffi.blocking import FOREVER
from podlink._ffi.native import HANDLE, CError, Sized, function
from podlink._ffi.threads import Thread, block_signals, unblock_signals
from podlink._source.iterables import begin, to_full_length
from podlink._source.pump import describe_failure
from podlink._source.stage import Stage, kind_of
from podlink.errors import Error


class _TaskInfo(Sized):
    _fields_ = [
        ("epoch", c_int64),
        ("index", c_int64),
        ("stride", c_int64),
        ("count", c_int64),
        ("stream", c_uint64),
    ]


_next_task = function(
    "PodlinkServedDatasetNextTask",
    HANDLE,
    c_int64,
    HANDLE,
    POINTER(HANDLE),
    POINTER(_TaskInfo),
    POINTER(CBatchList),
)
_put = function("PodlinkTaskPut", HANDLE, POINTER(CBatchList), POINTER(c_bool))
_finish = function("PodlinkTaskFinish", HANDLE, c_bool, POINTER(CError))

# Small batches cross into the library in groups. It is asked whether to go on after this much.
_GROUP_BYTES = 512 << 10
_GROUP_TENSORS = 4096
_GROUP_SECONDS = 0.004
# A task of at least this many batches is worth a stage, which holds as much as a task can have.
_STAGED_COUNT = 16
_STAGE_ROWS, _STAGE_BYTES = 1024, 1 << 20

# An error's message has little room, and a long text or chain must not push the traceback out.
_TEXT_BYTES = 1000
_CAUSES = 4

_Values = Generator[Any, None, None]


class _Staging(threading.local):
    """The kind of array with which the thread's last task began, and a stage once that repeats."""

    kind: tuple[Any, ...] | None = None
    stage: Stage | None = None

    def stage_for(self, value: Any) -> Stage | None:
        if (kind := kind_of(value)) is None or kind != self.kind:
            self.kind, self.stage = kind, None
        elif self.stage is None:
            self.stage = Stage(value, _STAGE_ROWS, _STAGE_BYTES, lend=True)
        else:
            self.stage.renew()
        return self.stage


_staging = _Staging()


def _fill(task: HANDLE, values: Iterator[Any], count: int) -> bool:
    """Puts values until the task has enough, or returns True at their end."""
    if count < _STAGED_COUNT:
        return _fill_varied(task, values, count)
    for first in values:
        values = itertools.chain([first], values)
        if stage := _staging.stage_for(first):
            return _fill_alike(task, values, count, stage)
        return _fill_varied(task, values, count)
    return True


def _fill_alike(task: HANDLE, values: Iterator[Any], count: int, stage: Stage) -> bool:
    rows, filled, most, now = stage.rows, 0, min(count, stage.capacity), time.monotonic
    array, dtype, shape, due = np.ndarray, rows.dtype, rows.shape[1:], now() + _GROUP_SECONDS
    try:
        for value in values:
            if type(value) is not array or value.shape != shape or value.dtype != dtype:
                break
            rows[filled] = value
            filled += 1
            if filled == most or now() > due:
                return False
        else:
            return True
    finally:
        stage.filled = filled
        _put(task, stage.unsent(), c_bool())
    return _fill_varied(task, itertools.chain([value], values), count - filled)


def _fill_varied(task: HANDLE, values: Iterator[Any], count: int) -> bool:
    more, now = c_bool(True), time.monotonic
    while more:
        group, due, full = Packer(owner_of), now() + _GROUP_SECONDS, False
        try:
            for value in itertools.islice(values, count):
                group.add(value)
                if full := (
                    group.borrows
                    or group.nbytes >= _GROUP_BYTES
                    or group.tensors >= _GROUP_TENSORS
                    or now() > due
                ):
                    break
        finally:  # the batches before a failure are sent too
            _put(task, group.pack(), more)
        count -= len(group)
        if count and not full:
            return True
    return False


def _cause_of(exception: BaseException) -> BaseException | None:
    if sys.version_info >= (3, 11) and isinstance(exception, BaseExceptionGroup):  # noqa: F821
        first: BaseException = exception.exceptions[0]
        return first
    return exception.__cause__ if exception.__suppress_context__ else exception.__context__


def _traced(exception: BaseException) -> Error:
    error = describe_failure(exception, traced=False).exception()
    if len(encoded := error.message.encode()) > _TEXT_BYTES:
        error = Error(error.code, encoded[:_TEXT_BYTES].decode(errors="ignore") + "...", error.type)
    return describe_failure(error.with_traceback(exception.__traceback__), traced=True).exception()


def _describe(exception: BaseException) -> CError:
    """What the reader is told of an exception, and of those that led to it."""
    chain = [exception]
    while len(chain) <= _CAUSES and (cause := _cause_of(chain[-1])) is not None:
        chain.append(cause)
    errors = list(map(_traced, chain))
    message = "\nIt followed from ".join(error.message for error in errors)
    return CError.describing(Error(errors[0].code, message, errors[0].type))


class Maker:
    """Runs a user's function for the tasks of a served data set, until that is closed."""

    def __init__(self, served: int, function: Callable[..., Any]) -> None:
        self._served = served
        self._function = function
        self._splits: dict[int, _Values] = {}  # those that are open and between tasks, by stream

    def start(self, threads: int) -> None:
        for _ in range(threads):
            Thread("dataset", self.run).start()

    def run(self) -> None:
        task, info, keys = HANDLE(), _TaskInfo(), CBatchList()
        try:
            with contextlib.suppress(Error):  # it is closed
                while True:
                    _next_task(self._served, FOREVER, 0, task, info, keys)
                    unblock_signals()
                    self._do(task, info, keys)
                    block_signals()
        finally:
            unblock_signals()
            with contextlib.suppress(KeyError):
                while True:
                    self._splits.popitem()[1].close()

    def _do(self, task: HANDLE, info: _TaskInfo, encoded_keys: CBatchList) -> None:
        end, failure = False, None
        try:
            keys = decode_list(encoded_keys) if encoded_keys.count else []
            if info.stream:
                end = self._read_split(task, info, keys)
            else:
                _fill(task, self._batches(info, keys), info.count)
        except BaseException as exception:
            failure = _describe(exception)
        _finish(task, end, failure)

    def _batches(self, info: _TaskInfo, keys: list[Any]) -> _Values:
        """As a generator, it cannot take a StopIteration from the function for an end."""
        function, epoch = self._function, info.epoch
        indexes = itertools.count(info.index, info.stride)
        if keys:
            return (function(epoch, index, key) for index, key in zip(indexes, keys, strict=False))
        return (function(epoch, index) for index in indexes)

    def _read_split(self, task: HANDLE, info: _TaskInfo, keys: list[Any]) -> bool:
        values = self._splits.pop(info.stream, None) or self._open(info.epoch, info.index, *keys)
        with contextlib.ExitStack() as stack:
            stack.callback(values.close)
            if not info.count or _fill(task, values, info.count):
                return True
            stack.pop_all()
        self._splits[info.stream] = values
        return False

    def _open(self, *arguments: Any) -> _Values:
        source = self._function(*arguments)
        iterator = begin(source)
        try:
            yield from to_full_length(source, iterator)
        finally:
            if isinstance(iterator, types.GeneratorType):
                iterator.close()
