"""Transfers in flight, and waiting for them with or without asyncio."""

import contextlib
import os
import threading
from collections.abc import Callable, Generator
from ctypes import POINTER, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, NoReturn

from podlink._blocking import FOREVER, watch
from podlink._handle import Handle
from podlink._native import HANDLE, function, invalid, raw_function
from podlink.errors import Code, Error

_outcome = function("PodlinkTransferWait", HANDLE)
_poll = function("PodlinkTransferPoll", HANDLE, c_int64, HANDLE, POINTER(c_int32))
_cancel = function("PodlinkTransferCancel", HANDLE, c_int64, HANDLE, POINTER(c_int32))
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


class Transfer:
    """A pull or a push. It goes on even if this object is dropped, and can be awaited."""

    __slots__ = ("_handle", "_state")

    # A Handle would cost as much as a small transfer. A forked child's release is refused.
    _release = raw_function("PodlinkRelease", c_int32, HANDLE, c_void_p)

    def __init__(self, handle: int) -> None:
        self._handle = handle
        self._state = _RUNNING if handle else _SUCCEEDED

    def __del__(self) -> None:
        if self._handle:
            self._release(self._handle, None)

    def __reduce__(self) -> NoReturn:
        raise invalid("a transfer cannot be copied or sent to another process")

    def done(self, timeout: float | None = 0.0) -> bool:
        """Whether the transfer has ended, well or badly, after waiting up to `timeout` for that."""
        return self._state != _RUNNING or watch(self._poll, timeout)

    def wait(self, timeout: float | None = None) -> None:
        """Returns once all bytes are in the destination, or raises Error.

        After an Error the transfer is over: a `timeout` that passes cancels it.
        """
        if self._state == _SUCCEEDED:
            return
        late = not self.done(timeout)
        if late:
            self.cancel()
        try:
            if self._state != _SUCCEEDED:
                _outcome(self._handle)
        except Error as error:
            if late and error.code == Code.CANCELLED:
                message = f"{error} (it had not finished within {timeout} s)"
                raise Error(Code.DEADLINE_EXCEEDED, message) from None
            raise

    def cancel(self) -> bool:
        """Ends the transfer, unless it has ended, and returns `fenced`."""
        if self._state == _RUNNING:
            self._poll(0, 0, _cancel)
            self.done(None)
        return self.fenced

    @property
    def fenced(self) -> bool:
        """Whether it is certain that the transfer writes no more to the destination's blocks.

        That holds for every transfer that has ended, but for a push whose peer gave no answer.
        """
        return self.done() and self._state != _UNFENCED

    def _poll(self, timeout_us: int, cancel: int, poll: Callable[..., None] = _poll) -> bool:
        state = c_int32()
        poll(self._handle, timeout_us, cancel, state)
        if state.value != _RUNNING:  # another thread may have seen the end since
            self._state = state.value
        return state.value != _RUNNING

    def __await__(self) -> Generator[Any, None, None]:
        """Like wait(). Cancelling the task cancels the transfer, and waits for its fence."""
        return self._wait_in_loop().__await__()

    async def _wait_in_loop(self) -> None:
        import asyncio  # slow to import, and loaded already if this runs

        if not self.done():
            loop, ended = asyncio.get_running_loop(), asyncio.Event()
            _watcher.watch(self._handle, lambda: loop.call_soon_threadsafe(ended.set))
            try:
                await ended.wait()
            except asyncio.CancelledError:
                if not self._poll(0, 0, _cancel):
                    await ended.wait()
                raise
        self.wait()

    def __repr__(self) -> str:
        self.done()
        state = ("running", "succeeded", "failed", "failed, not fenced")[self._state]
        return f"<podlink.Transfer {state}>"


SUCCEEDED = Transfer(0)


class _Watcher:
    """One thread that learns of the end of every awaited transfer."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._queue: Handle | None = None
        self._callbacks: dict[int, list[Callable[[], object]]] = {}

    def watch(self, transfer: int, callback: Callable[[], object]) -> None:
        with self._lock:
            if self._queue is None:
                self._queue = Handle.create(_create_queue)
                threading.Thread(target=self._run, name="podlink-transfers", daemon=True).start()
            _watch(self._queue, transfer)
            self._callbacks.setdefault(transfer, []).append(callback)

    def _run(self) -> None:
        ended, count = (HANDLE * 256)(), c_size_t()
        with contextlib.suppress(Error):  # the queue is closed at exit
            while True:
                _take(self._queue, FOREVER, 0, ended, len(ended), count)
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
