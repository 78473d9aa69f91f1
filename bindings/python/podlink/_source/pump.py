"""Turns an iterable into a PodlinkSource. Go never calls Python, so a Python thread pushes."""

import collections
import contextlib
import ctypes
import threading
import time
import traceback
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from podlink._batch.encoding import CBatchList, Packer
from podlink._batch.shared import owner_of
from podlink._dlpack import NDArray
from podlink._ffi.blocking import FOREVER
from podlink._ffi.handle import Handle
from podlink._ffi.native import HANDLE, PACKAGE_PREFIX, CError, function
from podlink._ffi.threads import Thread, block_signals, unblock_signals
from podlink._source.iterables import begin, length_of, to_full_length
from podlink._source.stage import Stage, kind_of
from podlink.errors import Code, Error

INFINITE_CARDINALITY = -1
UNKNOWN_CARDINALITY = -2

_create = function("PodlinkSourceCreate", ctypes.c_int64, ctypes.POINTER(HANDLE))
_put = function("PodlinkSourcePut", HANDLE, ctypes.POINTER(CBatchList), ctypes.c_int64, HANDLE)
_put_error = function(
    "PodlinkSourcePutError", HANDLE, ctypes.POINTER(CError), ctypes.c_int64, HANDLE
)
_end = function("PodlinkSourceEnd", HANDLE, ctypes.POINTER(CError))

# Elements that come in quick succession are sent as a group, because a call into the library costs
# as much as making twenty small ones. One that follows a pause is sent at once. A second thread,
# the flusher, sends a group that has waited too long.
_GROUP_ELEMENTS = 512
_GROUP_BYTES = 512 << 10
_LINGER_SECONDS = 0.001
_MAX_LINGER_SECONDS = 0.02
_ALIKE_BEFORE_STAGING = 16
_STOP_SECONDS = 0.25

_TRACEBACK_CHARACTERS = 2000  # the innermost, so that they fit into an error's message


def cardinality_of(iterable: object) -> int:
    """The iterable's length, if it has one."""
    length = length_of(iterable)
    return UNKNOWN_CARDINALITY if length is None else length


def describe_failure(failure: BaseException, *, traced: bool) -> CError:
    """What readers are told of an iterator's exception. They may be in another process."""
    error = CError.describing(failure).exception()
    message, kind = error.message, error.type
    if error.code in (Code.DEADLINE_EXCEEDED, Code.CANCELLED):
        kind = kind or type(failure).__qualname__  # or it would pass for the reader's own
    frames = traceback.extract_tb(failure.__traceback__) if traced else []
    if theirs := [frame for frame in frames if not frame.filename.startswith(PACKAGE_PREFIX)]:
        trace = "".join(traceback.format_list(theirs)).rstrip()[-_TRACEBACK_CHARACTERS:]
        message += f"\nThe source's traceback (most recent call last):\n{trace}"
    return CError.describing(Error(error.code, message, kind))


class Pump:
    """Reads an iterable into a source. Give `source` to a runner or feed, then call start().

    An exception from the iterator, or a value that cannot be sent, goes to one reader, and the
    iterator is asked again. With `stop_at_error` it ends the stream, and goes to every reader with
    its traceback. A sized iterable that ends early fails.
    With `lend`, shared arrays are not copied, so readers must get them copy-on-write.
    """

    def __init__(
        self,
        iterable: Iterable[Any],
        cardinality: int = UNKNOWN_CARDINALITY,
        *,
        stop_at_error: bool = False,
        lend: bool = False,
        prefetch_elements: int | None = None,
        prefetch_bytes: int | None = None,
    ) -> None:
        # On the caller's thread, where a DataLoader expects to start its workers.
        iterator = begin(iterable)
        self.source = Handle.create(_create, cardinality)
        self._stop_at_error = stop_at_error
        self._group_elements = min(_GROUP_ELEMENTS, prefetch_elements or _GROUP_ELEMENTS)
        self._group_bytes = min(_GROUP_BYTES, prefetch_bytes or _GROUP_BYTES)
        self._failures: collections.deque[BaseException] = collections.deque(maxlen=4)

        self._lock = threading.Lock()  # guards the group, and keeps puts in order
        self._owner_of = owner_of if lend else None
        self._group = Packer(self._owner_of)
        self._stage: Stage | None = None  # takes the group's place while it is set
        self._last_put = time.monotonic() - _LINGER_SECONDS
        self._flush_requested = False  # the flusher will send what is left
        self._wake_flusher = threading.Event()
        self._has_flusher = False
        self._thread = Thread("source", self._run, iterable, iterator)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Stops reading, and gives an iterator that is busy a moment to return.

        Unless the runner or feed has been cancelled, its readers get ABORTED.
        """
        # An iterator that has been silent for longer is blocked, and not worth the wait.
        silence = 0.0 if self._lock.locked() else time.monotonic() - self._last_put
        self._release()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(max(0.0, _STOP_SECONDS - silence))

    @property
    def failure(self) -> BaseException | None:
        """The iterator's latest exception."""
        return self._failures[-1] if self._failures else None

    def cause_of(self, error: Error) -> BaseException | None:
        """The recent exception of the iterator that a reader has received as `error`, if any."""
        for failure in reversed(tuple(self._failures)):
            if describe_failure(failure, traced=self._stop_at_error).exception().args == error.args:
                return failure
        return None

    def _release(self) -> None:
        self.source.close()
        self._wake_flusher.set()  # lets the flusher see that

    def _run(self, iterable: Iterable[Any], iterator: Iterator[Any]) -> None:
        try:
            unblock_signals()
            values = to_full_length(iterable, iterator)
            # Both mean that the runner has stopped, or that the stream is over.
            with contextlib.suppress(Error, _Stopped):
                while (failure := self._read(values)) is not None and not self._stop_at_error:
                    _put_error(self.source, failure, FOREVER, 0)
                _end(self.source, failure)
        finally:
            self._release()
            if isinstance(iterator, types.GeneratorType):
                iterator.close()

    def _read(self, values: Iterator[Any]) -> CError | None:
        """Sends elements until the iterator ends, or fails with what this returns."""
        failure = None
        try:
            while (example := self._read_varied(values)) is not None:
                if not self._read_alike(values, example):
                    break
        except _Stopped:
            raise
        except BaseException as exception:
            self._failures.append(exception)
            failure = describe_failure(exception, traced=self._stop_at_error)
        with self._lock:
            self._send()
            self._stage = None
        return failure

    def _read_varied(self, values: Iterator[Any]) -> NDArray | None:
        """Reads until the end, or returns an example once enough values in a row are alike."""
        previous, streak = None, 0
        for value in values:
            self._add(value)
            kind = kind_of(value)
            previous, streak = kind, streak + 1 if kind and kind == previous else 0
            if streak == _ALIKE_BEFORE_STAGING:
                return np.asarray(value)
        return None

    def _add(self, value: object) -> None:
        with self._lock:
            group = self._group
            group.add(value)
            if (
                group.borrows
                or len(group) >= self._group_elements
                or group.nbytes >= self._group_bytes
            ):
                self._send()
            elif not self._flush_requested:
                self._send_soon()

    def _read_alike(self, values: Iterator[Any], example: NDArray) -> bool:
        """Stages values until the end, or returns True after one that is not like the example."""
        stage = Stage(example, self._group_elements, self._group_bytes, lend=bool(self._owner_of))
        with self._lock:
            self._send()
            self._stage = stage
        array, dtype, shape, capacity = np.ndarray, example.dtype, example.shape, stage.capacity
        for value in values:
            if type(value) is not array or value.shape != shape or value.dtype != dtype:
                with self._lock:
                    self._send()
                    self._stage = None
                self._add(value)
                return True
            stage.rows[stage.filled] = value
            stage.filled += 1
            if stage.filled == capacity:
                with self._lock:
                    self._send()
                    stage.renew()
            elif not self._flush_requested:
                with self._lock:
                    self._send_soon()
        return False

    def _send(self) -> None:
        if self._stage is not None:
            batches = self._stage.unsent()
        else:
            batches, self._group = self._group.pack(), Packer(self._owner_of)
        if not batches.count:
            return
        try:
            block_signals()
            _put(self.source, batches, FOREVER, 0)
        except Error as error:
            # If the runner is still there, say because memory ran out, it must learn of the loss.
            with contextlib.suppress(Error):
                _end(self.source, CError.describing(error))
            raise _Stopped from None
        finally:
            self._last_put = time.monotonic()
            if threading.current_thread() is self._thread:
                unblock_signals()

    def _is_due(self) -> bool:
        return time.monotonic() > self._last_put + _LINGER_SECONDS

    def _send_soon(self) -> None:
        if self._is_due() or not self._ensure_flusher():
            self._send()
            return
        self._flush_requested = True
        self._wake_flusher.set()

    def _ensure_flusher(self) -> bool:
        if not self._has_flusher:
            with contextlib.suppress(RuntimeError):  # the process may start no more threads
                Thread("flush", self._flush_when_idle).start()
                self._has_flusher = True
        return self._has_flusher

    def _flush_when_idle(self) -> None:
        """Sends the elements that were gathered before the iterator slowed down or blocked."""
        with contextlib.suppress(_Stopped):
            while not self.source.closed:
                self._wake_flusher.wait()
                # Each check takes the GIL from the reading thread, so back off while that sends.
                pause, seen = _LINGER_SECONDS, None
                while seen != self._last_put:
                    seen, pause = self._last_put, min(2 * pause, _MAX_LINGER_SECONDS / 2)
                    time.sleep(pause)
                with self._lock:
                    self._wake_flusher.clear()
                    self._flush_requested = False
                    self._send()


class _Stopped(Exception):
    """Tells a failed put from an Error that the iterator raised."""
