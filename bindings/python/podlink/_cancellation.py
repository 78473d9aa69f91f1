"""Ending a step or a call early: from another thread, by Ctrl-C, or at its limit."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from podlink._blocking import cancellation, interruptible, micros
from podlink._callee import call_directly
from podlink._native import HANDLE, function, invalid

_T = TypeVar("_T")

_cancel = function("PodlinkCancel", HANDLE)


class Cancellation:
    """Ends the calls that are given it, now or later, with CANCELLED."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may cancel
        self._cancelled = False
        self._calls: set[Callable[[], None]] = set()

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        """Does not wait for the calls. Any thread may call it."""
        with self._lock:
            self._cancelled = True
            for cancel in list(self._calls):
                cancel()


@contextlib.contextmanager
def _one_call(shared: Cancellation) -> Iterator[int]:
    """A PodlinkCancellation that Ctrl-C can cancel without touching the other calls."""
    if not isinstance(shared, Cancellation):
        raise invalid(f"cancellation must be a podlink.Cancellation, not {type(shared).__name__}")
    own = cancellation()

    def cancel() -> None:
        _cancel(own)

    try:
        with shared._lock:
            shared._calls.add(cancel)
            if shared._cancelled:
                cancel()
        yield own.value
    finally:
        with shared._lock:
            shared._calls.discard(cancel)
        own.close()


def block(call: Callable[[int], _T], shared: Cancellation | None, *, direct: bool = False) -> _T:
    """Runs call(cancellation). One that is direct runs Python's code, and so hears Ctrl-C."""
    if shared is None:
        return call_directly(lambda: call(0)) if direct else interruptible(call)
    with _one_call(shared) as own:
        return call_directly(lambda: call(own)) if direct else interruptible(lambda _: call(own))


def limit_of(timeout: float | None, name: str = "timeout") -> int:
    """A timeout_us for which 0 stands for the default."""
    return 0 if timeout is None else micros(timeout, name) or 1
