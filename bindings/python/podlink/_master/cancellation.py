"""Ending a step or a call early: from another thread, by Ctrl-C, or at its time-out."""

import ctypes
import threading
from collections.abc import Callable
from typing import TypeVar

from podlink._ffi.blocking import create_cancellation, interruptible, micros
from podlink._ffi.handle import release
from podlink._ffi.native import HANDLE, invalid, raw_function
from podlink._master.callee import call_directly

_T = TypeVar("_T")

# It refuses a cancellation whose call has just ended.
_cancel = raw_function("PodlinkCancel", ctypes.c_int32, HANDLE, ctypes.c_void_p)


class Cancellation:
    """Ends the calls that are given it, now or later, with CANCELLED."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may cancel
        self._cancelled = False
        self._calls: set[int] = set()  # a PodlinkCancellation for each

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        """Does not wait for the calls. Any thread may call it."""
        with self._lock:
            self._cancelled = True
            for call in list(self._calls):
                _cancel(call, None)


def run_cancellable(
    call: Callable[[int], _T], shared: Cancellation | None, *, direct: bool = False
) -> _T:
    """Runs call(cancellation), which both `shared` and Ctrl-C cancel.

    A `direct` call stays on this thread. Its callbacks run Python code, which notices Ctrl-C.
    """
    if shared is None:
        return call_directly(lambda: call(0)) if direct else interruptible(call)
    if not isinstance(shared, Cancellation):
        raise invalid(f"cancellation must be a podlink.Cancellation, not {type(shared).__name__}")
    # Ctrl-C releases this one, which cancels it without touching the other calls.
    own = HANDLE()
    try:
        create_cancellation(own)
        with shared._lock:
            shared._calls.add(own.value)
            if shared._cancelled:
                _cancel(own, None)
        if direct:
            return call_directly(lambda: call(own.value))
        return interruptible(lambda _: call(own.value))
    finally:
        try:
            release.bound(own, None)
        finally:
            shared._calls.discard(own.value)


def micros_or_default(timeout: float | None, name: str = "timeout") -> int:
    """Like micros, for a timeout_us in which 0 selects the default. None gives that 0."""
    return 0 if timeout is None else micros(timeout, name) or 1
