"""Blocking in the library without making the program deaf to Ctrl-C.

Python runs signal handlers on the main thread, between calls. So that thread never stays in the
library for longer than a slice. Other threads simply block.
"""

import ctypes
import math
import numbers
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from podlink._handle import Handle, Resource
from podlink._native import HANDLE, function, invalid
from podlink.errors import Code, Error

FOREVER = -1
_SLICE_MICROS = 50_000

_T = TypeVar("_T")

_create_cancellation = function("PodlinkCancellationCreate", ctypes.POINTER(HANDLE))


def micros(seconds: float | None, name: str = "timeout") -> int:
    """Checks a time in seconds and converts it to a timeout_us. None and infinity never pass."""
    if seconds is None:
        return FOREVER
    if not isinstance(seconds, (float, int, numbers.Real)) or not seconds >= 0:
        raise invalid(f"{name} must be None or a number of seconds from 0 up, not {seconds!r}")
    return FOREVER if seconds >= 2**62 / 1e6 else math.ceil(seconds * 1e6)


def cancellation() -> Handle:
    """A new PodlinkCancellation. Closing it cancels."""
    return Handle.create(_create_cancellation)


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def wait(attempt: Callable[[int], _T], timeout: float | None = None) -> _T:
    """Runs a wait that can be taken up again after a time-out, as attempt(timeout_us)."""
    left = micros(timeout)
    if not on_main_thread():
        return attempt(left)
    while True:
        start = time.monotonic_ns()
        last = 0 <= left <= _SLICE_MICROS
        try:
            return attempt(left if last else _SLICE_MICROS)
        except Error as error:
            spent = (time.monotonic_ns() - start) // 1000
            # A deadline that came early, or from a user's code, is the result of the work itself.
            if last or error.code != Code.DEADLINE_EXCEEDED or error.type or spent < _SLICE_MICROS:
                raise
        if left != FOREVER:
            left = max(0, left - spent)


def watch(attempt: Callable[[int, int], bool], timeout: float | None) -> bool:
    """Waits until attempt(timeout_us, cancellation) returns True, and returns False on time-out.

    It is for waits that may be long and lose nothing if they are interrupted. Each slice of wait()
    wakes the Go runtime, which adds up to about 1% of a core; this sleeps through.
    """
    left = micros(timeout)
    if 0 <= left <= _SLICE_MICROS or not on_main_thread():
        return attempt(left, 0)
    rest = FOREVER if left == FOREVER else left - _SLICE_MICROS
    return attempt(_SLICE_MICROS, 0) or interruptible(lambda cancel: attempt(rest, cancel))


def interruptible(call: Callable[[int], _T]) -> _T:
    """Runs a call that cannot be taken up again, as call(cancellation). Ctrl-C cancels it.

    On the main thread this costs a hand-over to another thread. An interrupted call's result is
    dropped, so `call` should itself give what it receives an owner.
    """
    if not on_main_thread():
        return call(0)
    try:
        deputy = _idle_deputies.pop() if _idle_deputies else _Deputy()
    except RuntimeError:  # no thread can start, as at exit
        return call(0)
    result: _T
    result, failure = deputy.run(call)
    _idle_deputies.append(deputy)
    if failure is not None:
        try:
            raise failure
        finally:
            del failure  # the traceback refers to this frame
    return result


class Draining(Resource):
    """A resource that may wait for its peers as it closes, which must not block Ctrl-C."""

    def close(self) -> None:
        """Ends the object's work, and releases it. Closing again does nothing."""
        if not (self.closed or self._handle.inherited):
            interruptible(lambda _: self._handle.close())


class _Deputy:
    """A thread that blocks in the main thread's place."""

    def __init__(self) -> None:
        self._cancellation = cancellation()
        self._cancellation.keep_at_exit()
        self._calls: queue.SimpleQueue[Callable[[int], Any] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="podlink-call", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while call := self._calls.get():
            try:
                self._outcomes.put((call(self._cancellation.value), None))
            except BaseException as failure:
                self._outcomes.put((None, failure))
            del call  # let go of its buffers while idle

    def run(self, call: Callable[[int], Any]) -> tuple[Any, BaseException | None]:
        try:
            self._calls.put(call)
            while True:
                try:
                    return self._outcomes.get(timeout=2 * _SLICE_MICROS / 1e6)
                except queue.Empty:
                    continue  # a signal that went to another thread does not end the wait
        except BaseException:
            self._calls.put(None)
            self._cancellation.close()
            self._thread.join(_SLICE_MICROS / 1e6)
            raise


_idle_deputies: list[_Deputy] = []
os.register_at_fork(after_in_child=_idle_deputies.clear)
