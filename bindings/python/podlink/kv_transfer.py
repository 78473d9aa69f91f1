"""Transfers in flight, and waiting for them with or without asyncio."""

import contextlib
import functools
import os
import threading
import weakref
from collections import OrderedDict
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
_TAKING = (HANDLE, c_int64, HANDLE, POINTER(HANDLE), c_size_t, POINTER(c_size_t))
_take = function("PodlinkTransferQueueTake", *_TAKING)
# An empty queue is the usual answer, and an exception for it would cost several times the call.
_take_now = Declaration("PodlinkTransferQueueTake", c_int32, *_TAKING, c_void_p)

_RUNNING, _SUCCEEDED, _FAILED, _UNFENCED = range(4)
_FENCE_MICROS = 100_000  # how long an interrupt waits for the peer of a push that it cancels
_UNREAD_STATE = c_int32()


class Transfer:
    """A pull, a push, or a link, claim, decline or renewal that was started without waiting.

    It goes on even if this object is dropped, and can be awaited.

    It has the methods of a coroutine. asyncio would wrap any other awaitable, and would not tell it
    of a cancellation that comes before the task's first step.
    """

    __slots__ = ("__weakref__", "_finalizer", "_handle", "_result", "_state")

    _finalizer: Finalizer  # a Handle would cost as much as a small transfer
    _result: Callable[[int], Any]  # takes the handle; set only if there is a result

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

    def result(self, timeout: float | None = None) -> Any:
        """wait() that returns what `await` does: a link's Peer, a claim's counts, or else None."""
        self.wait(timeout)
        return self._result(self._handle) if hasattr(self, "_result") else None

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

    def __await__(self) -> Generator[Any, None, Any]:
        """Like result(). Cancelling the task cancels the transfer, and waits for its fence."""
        return cast("Generator[Any, None, Any]", self)

    def send(self, value: None = None, /) -> Any:
        """For asyncio: gives a future to wait for, until the transfer has ended."""
        try:
            if not self.done():
                return self._at_end(lambda future: future.set_result(None))
        except BaseException:
            self.close()
            raise
        raise StopIteration(self.result())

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


class Transfers:
    """Starts the transfers of a node, and reports each once it has ended.

    It refers to them weakly, so a program that never asks for the ended ones keeps nothing.
    """

    def __init__(self) -> None:
        # A reference takes itself out of here when its transfer is dropped, by a callback that is
        # not written in Python. Unlike dict's, this pop takes its default by name.
        self._fresh: OrderedDict[weakref.ref[Transfer], None] = OrderedDict()
        self._forget = functools.partial(self._fresh.pop, default=None)
        self._watched: weakref.WeakValueDictionary[int, Transfer] = weakref.WeakValueDictionary()
        self._ended: list[Transfer] = []  # outlasts an interrupt, as do the next two
        self._taken: Any = None
        self._count = c_size_t()
        self._queue: Handle | None = None
        self._lock = threading.Lock()

    def start(
        self,
        begin: Callable[..., None],
        *arguments: Any,
        result: Callable[[int], Any] | None = None,
    ) -> Transfer:
        """Calls a function whose last argument receives a transfer, which an interrupt cancels."""
        out = HANDLE()
        try:
            begin(*arguments, out)
            transfer = Transfer(out.value)
            self._fresh[weakref.ref(transfer, self._forget)] = None
            if out:
                if result is not None:
                    transfer._result = result
                owned = HANDLE()
                transfer._finalizer = releasing(owned)
                owned.value = out.value  # no interrupt can come from here on
            return transfer
        except BaseException:
            if out:
                _abandon.bound(out, _FENCE_MICROS, 0, _UNREAD_STATE, None)
                release.bound(out, None)
            transfer = None  # or the traceback would keep it listed
            raise

    def completed(self) -> list[Transfer]:
        ended: list[Transfer] = []
        try:
            with self._lock:
                for reference in list(self._fresh):
                    if (transfer := reference()) is not None:
                        self._watch(transfer)
                    self._forget(reference)
                while self._watched or self._count.value:
                    self._collect()
                    if not self._take():
                        break
                # An interrupt may have repeated one.
                ended, self._ended = list(dict.fromkeys(self._ended)), []
        except BaseException:
            self._ended[:0] = ended
            raise
        return ended

    def _watch(self, transfer: Transfer) -> None:
        if transfer._state != _RUNNING:
            self._ended.append(transfer)
            return
        if self._queue is None:
            self._taken, self._queue = (HANDLE * 256)(), Handle.create(_create_queue)
        self._watched[transfer._handle] = transfer
        _watch(self._queue, transfer._handle)

    def _take(self) -> bool:
        _take_now.bound(self._queue, 0, 0, self._taken, len(self._taken), self._count, None)
        return self._count.value > 0

    def _collect(self) -> None:
        for handle in self._taken[: self._count.value]:
            if (transfer := self._watched.get(handle)) is not None:
                self._ended.append(transfer)
                del self._watched[handle]
        self._count.value = 0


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
