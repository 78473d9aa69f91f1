"""Transfers in flight, and waiting for them with or without asyncio."""

import contextlib
import os
import threading
from collections.abc import Callable, Generator
from ctypes import POINTER, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, NoReturn, cast

from podlink._ffi.blocking import FOREVER, watch
from podlink._ffi.handle import Handle, release, releasing
from podlink._ffi.interrupts import Finalizer, is_interrupt, shielded
from podlink._ffi.native import HANDLE, Declaration, function, invalid
from podlink._ffi.threads import Thread
from podlink.errors import Code, Error

_outcome = function("PodlinkTransferWait", HANDLE)
_poll = function("PodlinkTransferPoll", HANDLE, c_int64, HANDLE, POINTER(c_int32))
_cancel = function("PodlinkTransferCancel", HANDLE, c_int64, HANDLE, POINTER(c_int32))
_abandon = Declaration(
    "PodlinkTransferCancel", c_int32, HANDLE, c_int64, HANDLE, POINTER(c_int32), c_void_p
)
_create_queue = function("PodlinkTransferQueueCreate", POINTER(HANDLE))
_watch = function("PodlinkTransferQueueWatch", HANDLE, HANDLE)
_take = function(
    "PodlinkTransferQueueTake",
    HANDLE,
    c_int64,
    HANDLE,
    POINTER(HANDLE),
    c_size_t,
    POINTER(c_size_t),
)

_RUNNING, _SUCCEEDED, _FAILED, _UNFENCED = range(4)
_FENCE_MICROS = 100_000  # how long an interrupt waits for the peer of a push that it cancels
_UNREAD_STATE = c_int32()


class Transfer:
    """A pull or a push. It goes on even if this object is dropped, and can be awaited.

    It has the methods of a coroutine. asyncio would wrap any other awaitable, and would not tell it
    of a cancellation that comes before the task's first step.
    """

    __slots__ = ("_finalizer", "_handle", "_state")

    _finalizer: Finalizer  # a Handle would cost as much as a small transfer

    def __init__(self, handle: int) -> None:
        self._handle = handle
        self._state = _RUNNING if handle else _SUCCEEDED

    def __reduce__(self) -> NoReturn:
        raise invalid("a transfer cannot be copied or sent to another process")

    def done(self, timeout: float | None = 0.0) -> bool:
        """Whether the transfer has ended, well or badly, after waiting up to `timeout` for that."""
        if self._state == _RUNNING and (state := _state_after(self._handle, timeout)) != _RUNNING:
            self._state = state
        return self._state != _RUNNING

    def wait(self, timeout: float | None = None) -> None:
        """Returns once all bytes are in the destination, or raises Error.

        After an Error the transfer is over: a `timeout` that passes cancels it. After Ctrl-C it
        goes on only for as long as the caller keeps this object.
        """
        try:
            if self._state == _RUNNING:
                state = _state_after(self._handle, timeout)
                late = state == _RUNNING
                self._state = _cancel_and_wait(self._handle) if late else state
            else:
                late = False
        except BaseException:
            self._cancel_when_dropped()
            del self  # or the traceback would keep the transfer going
            raise
        try:
            if self._state != _SUCCEEDED:
                _outcome(self._handle)
        except Error as error:
            if late and error.code == Code.CANCELLED and not is_interrupt(error):
                message = f"{error} (it had not finished within {timeout} s)"
                raise Error(Code.DEADLINE_EXCEEDED, message) from None
            raise

    def _cancel_when_dropped(self) -> None:
        state: Any = c_int32()
        state.kept = self._finalizer  # the handle is released only after the cancellation
        self._finalizer = Finalizer(_abandon.bound, self._handle, _FENCE_MICROS, 0, state, None)

    def cancel(self) -> bool:
        """Ends the transfer, unless it has ended, and returns `fenced`."""
        if self._state == _RUNNING:
            self._state = _cancel_and_wait(self._handle)
        return self.fenced

    @property
    def fenced(self) -> bool:
        """Whether it is certain that the transfer writes no more to the destination's blocks.

        That holds for every transfer that has ended, but for a push whose peer gave no answer.
        """
        return self.done() and self._state != _UNFENCED

    # The coroutine keeps no state of its own, so any number of tasks may run it.

    def __await__(self) -> Generator[Any, None, None]:
        """Like wait(). Cancelling the task cancels the transfer, and waits for its fence."""
        return cast("Generator[Any, None, None]", self)

    def send(self, value: None = None, /) -> Any:
        """For asyncio: gives a future to wait for, until the transfer has ended."""
        try:
            if not self.done():
                return self._at_end(lambda future: future.set_result(None))
        except BaseException:
            self.close()
            raise
        self.wait()
        raise StopIteration

    __next__ = send

    def throw(self, exception: Any, value: Any = None, traceback: Any = None, /) -> Any:
        """For asyncio: cancels the transfer, and raises a cancellation once it has ended."""
        import asyncio  # slow to import, and loaded already if this runs

        self.close()
        reason = value if isinstance(value, BaseException) else exception
        if isinstance(reason, asyncio.CancelledError) and not self.done():
            return self._at_end(lambda future: future.cancel(*reason.args[:1]))
        raise reason

    def close(self) -> None:
        """For asyncio: cancel() that does not wait for a push's fence."""
        if self._state == _RUNNING:
            _cancel(self._handle, 0, 0, c_int32())

    def _at_end(self, settle: Callable[[Any], object]) -> Any:
        import asyncio

        loop = asyncio.get_running_loop()
        future = loop.create_future()
        _watcher.watch(
            self._handle, lambda: loop.call_soon_threadsafe(lambda: future.done() or settle(future))
        )
        return next(future.__await__())

    def __repr__(self) -> str:
        self.done()
        state = ("running", "succeeded", "failed", "failed, not fenced")[self._state]
        return f"<podlink.Transfer {state}>"


_DONE_AT_ONCE = Transfer(0)


def start(begin: Callable[..., None], *arguments: Any) -> Transfer:
    """Calls a function whose last argument receives a transfer, which an interrupt cancels."""
    out = HANDLE()
    try:
        begin(*arguments, out)
        if not out:
            return _DONE_AT_ONCE
        transfer, owned = Transfer(out.value), HANDLE()
        transfer._finalizer = releasing(owned)
        owned.value = out.value  # no interrupt can come from here on
        return transfer
    except BaseException:
        if out:
            _abandon.bound(out, _FENCE_MICROS, 0, _UNREAD_STATE, None)
            release.bound(out, None)
        raise


def _state_after(transfer: int, timeout: float | None) -> int:
    state = c_int32()

    def attempt(timeout_us: int, cancel: int) -> bool:
        _poll(transfer, timeout_us, cancel, state)
        return state.value != _RUNNING

    watch(attempt, timeout)
    return state.value


def _cancel_and_wait(transfer: int) -> int:
    _cancel(transfer, 0, 0, c_int32())
    return _state_after(transfer, None)


class _Watcher:
    """One thread that learns of the end of every awaited transfer."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._queue: Handle | None = None
        self._callbacks: dict[int, list[Callable[[], object]]] = {}

    def watch(self, transfer: int, callback: Callable[[], object]) -> None:
        if self._queue is None:
            shielded(self._start)
        with self._lock:
            _watch(self._queue, transfer)
            self._callbacks.setdefault(transfer, []).append(callback)

    def _start(self) -> None:
        with self._lock:
            if self._queue is None:
                queue = Handle.create(_create_queue)
                Thread("transfers", self._run, queue).start()
                self._queue = queue

    def _run(self, queue: Handle) -> None:
        ended, count = (HANDLE * 256)(), c_size_t()
        with contextlib.suppress(Error):  # the queue is closed at exit
            while True:
                _take(queue, FOREVER, 0, ended, len(ended), count)
                for handle in ended[: count.value]:
                    self._announce(handle)

    def _announce(self, handle: int) -> None:
        with self._lock:
            callbacks = self._callbacks.pop(handle, ())
        for callback in callbacks:
            with contextlib.suppress(RuntimeError):  # its loop is closed
                callback()


_watcher = _Watcher()
os.register_at_fork(after_in_child=_watcher.reset)
