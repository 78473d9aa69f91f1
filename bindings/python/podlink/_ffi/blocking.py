"""Blocks in the library in such a way that Ctrl-C still works.

Python runs signal handlers on the main thread, between calls. So that thread never stays in the
library for longer than a slice of 50 ms. Other threads simply block.
"""

import ctypes
import math
import numbers
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from podlink._ffi.handle import Handle, Resource, release, releasing
from podlink._ffi.interrupts import Finalizer, is_interrupt, shielded
from podlink._ffi.interrupts import on_main_thread as on_main_thread
from podlink._ffi.native import HANDLE, function, invalid
from podlink._ffi.threads import Thread
from podlink.errors import Code, Error

FOREVER = -1
_SLICE_MICROS = 50_000
_SETTLE_TIMEOUT = 5.0

_T = TypeVar("_T")

create_cancellation = function("PodlinkCancellationCreate", ctypes.POINTER(HANDLE))


def micros(seconds: float | None, name: str = "timeout") -> int:
    """Checks a time in seconds and converts it to a timeout_us. None and infinity give FOREVER."""
    if seconds is None:
        return FOREVER
    if not isinstance(seconds, (float, int, numbers.Real)) or not seconds >= 0:
        raise invalid(f"{name} must be None or a number of seconds from 0 up, not {seconds!r}")
    return FOREVER if seconds >= 2**62 / 1e6 else math.ceil(seconds * 1e6)


def cancellation() -> Handle:
    """A new PodlinkCancellation. Closing it cancels."""
    return Handle.create(create_cancellation)


def timed_out(error: Error) -> bool:
    """Whether an Error that was just caught is a time-out of ours, and not of the user's code."""
    return error.code == Code.DEADLINE_EXCEEDED and not error.type and not is_interrupt(error)


def wait(attempt: Callable[[int], _T], timeout: float | None = None) -> _T:
    """Calls attempt(timeout_us) in slices. It must be safe to call again after a time-out."""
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
            # If the slice was not used up, the error is the work's own, and is final.
            if last or spent < _SLICE_MICROS or not timed_out(error):
                raise
        if left != FOREVER:
            left = max(0, left - spent)


def watch(attempt: Callable[[int, int], bool], timeout: float | None) -> bool:
    """Waits until attempt(timeout_us, cancellation) returns True, and returns False on time-out.

    It is for waits that may be long and lose nothing if they are interrupted. Each slice of wait()
    wakes the Go runtime, which adds up to about 1% of a core. After the first slice, this blocks on
    another thread instead.
    """
    left = micros(timeout)
    if 0 <= left <= _SLICE_MICROS or not on_main_thread():
        return attempt(left, 0)
    rest = FOREVER if left == FOREVER else left - _SLICE_MICROS
    if attempt(_SLICE_MICROS, 0):
        return True
    return interruptible(lambda cancel: attempt(rest, cancel), settle=True)


def interruptible(call: Callable[[int], _T], *, settle: bool = False) -> _T:
    """Runs a call that cannot be repeated, as call(cancellation). Ctrl-C cancels it.

    On the main thread this costs a hand-over to another thread. An interrupted call's result is
    dropped, so `call` itself must wrap any handle that it receives. After an interrupt, this waits
    one slice for the call to return. With `settle` it waits for seconds, which suits a call that
    ends promptly when it is cancelled.
    """
    if not (on_main_thread() and _proxies.ensure_idle()):
        return call(0)
    cancel, owner = spare = _proxies.spare_cancellation()
    outcome: list[Any] = []
    done = threading.Lock()
    done.acquire()
    try:
        del _proxies.idle[-1:]
        _proxies.calls.put((call, cancel.value, outcome, done))
        while not outcome:  # a signal that went to another thread does not end the wait
            done.acquire(timeout=2 * _SLICE_MICROS / 1e6)
    except BaseException:
        release.bound(cancel, None)
        owner.detach()
        if not outcome:
            done.acquire(timeout=_SETTLE_TIMEOUT if settle else _SLICE_MICROS / 1e6)
        del outcome  # the traceback refers to this frame
        raise
    _proxies.cancellations.append(spare)
    if outcome[1] is not None:
        raise outcome.pop()
    result: _T = outcome[0]
    return result


class Draining(Resource):
    """A resource that may wait for its peers as it closes, which must not block Ctrl-C."""

    def close(self) -> None:
        """Ends the object's work, and releases it. Closing again does nothing."""
        if not (self.closed or self._handle.inherited):
            interruptible(lambda _: self._handle.close())


class _ProxyThreads:
    """Threads that block in the main thread's place. Only that thread gives them work."""

    def __init__(self) -> None:
        self._stopped = False
        self.reset()

    def reset(self) -> None:
        self.calls: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self.idle: list[None] = []  # one item for each thread that has no call
        self.cancellations: list[tuple[HANDLE, Finalizer]] = []

    def stop(self) -> None:
        self._stopped = True

    def ensure_idle(self) -> bool:
        """Starts a thread unless one is idle, and returns False if none can start."""
        if self._stopped:
            return False
        if not self.idle:
            try:
                shielded(self._add)
            except RuntimeError as error:  # no thread can start
                if is_interrupt(error):
                    raise
                return False
        return True

    def spare_cancellation(self) -> tuple[HANDLE, Finalizer]:
        if self.cancellations:
            return self.cancellations.pop()
        owner = releasing(cancel := HANDLE())
        create_cancellation(cancel)
        return cancel, owner

    def _add(self) -> None:
        Thread("call", self._serve).start()
        self.idle.append(None)

    def _serve(self) -> None:
        while True:
            self._run(*self.calls.get())

    def _run(self, call: Callable[[int], Any], cancel: int, outcome: list[Any], done: Any) -> None:
        ended: tuple[Any, BaseException | None]
        try:
            ended = call(cancel), None
        except BaseException as failure:
            ended = None, failure
        self.idle.append(None)
        outcome += ended
        del call, outcome, ended  # a failure's traceback refers to this frame
        done.release()


_proxies = _ProxyThreads()
os.register_at_fork(after_in_child=_proxies.reset)
weakref.finalize(_proxies, _proxies.stop)  # at exit, before podlink's threads are stopped
