"""podlink's own Python threads, which leave the process's signals to the program's threads.

A child process inherits the signal mask of the thread that starts it. So the user's code, which may
start one, runs with the mask that a plain thread would have.
"""

import ctypes
import functools
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from podlink._ffi.interrupts import shielded
from podlink.errors import Code, Error

LIMIT_MESSAGE = "the process is at its limit on threads (ulimit -u, or pids.max of its cgroup)"

_EXIT_TIMEOUT = 10.0
_POLL_SECONDS = 0.005
_IDLE_POLLS = 6  # enough to tell a thread that is blocked from one that waits for the GIL

_Mask = ctypes.c_uint64 * 16  # sigset_t

# signal.pthread_sigmask takes a hundred times as long, to make a set of the old mask.
_sigmask = ctypes.PyDLL(None).pthread_sigmask
_set_mask = functools.partial(_sigmask, int(signal.SIG_SETMASK))

_FAULTS = (
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGSYS,
    signal.SIGTRAP,
)
_ALL_BUT_FAULTS = _Mask(~sum(1 << (fault - 1) for fault in _FAULTS))


class _ThreadState(threading.local):
    # On a thread of podlink's, the mask of the program's thread that it descends from.
    inherited: Any = None


_state = _ThreadState()


class NoThread(Error, RuntimeError):
    """Raised where Python would say that it cannot start a thread."""


class Thread(threading.Thread):
    """A daemon thread that blocks every signal but those of faults, and is stopped at exit."""

    def __init__(self, job: str, target: Callable[..., object], *arguments: Any) -> None:
        super().__init__(target=target, args=arguments, name=f"podlink-{job}", daemon=True)

    def start(self) -> None:
        usual = _Mask()
        _set_mask(None, usual)
        self._inherited = _state.inherited or usual
        try:
            _set_mask(_ALL_BUT_FAULTS, None)
            shielded(super().start)
        except RuntimeError as error:
            if "can't start new thread" not in str(error):
                raise
            raise NoThread(Code.RESOURCE_EXHAUSTED, f"start {self.name}: {LIMIT_MESSAGE}") from None
        finally:
            _set_mask(usual, None)

    def run(self) -> None:
        _state.inherited = self._inherited
        super().run()


def unblock_signals() -> None:
    """Call this before a Thread runs the user's code. On any other thread it does nothing."""
    if (inherited := _state.inherited) is not None:
        _set_mask(inherited, None)


def block_signals() -> None:
    """Undoes unblock_signals(). Call this before a Thread waits in the library."""
    if _state.inherited is not None:
        _set_mask(_ALL_BUT_FAULTS, None)


_raise_in = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


def _is_computing(thread: Thread) -> bool:
    try:
        with open(f"/proc/self/task/{thread.native_id}/stat", "rb") as status:
            return status.read().rpartition(b")")[2].split()[0] in (b"R", b"D")
    except OSError:
        return False


def stop_threads() -> None:
    """Gets every Thread out of the user's code before the interpreter ends.

    Python kills a daemon thread that asks for the GIL after that, and inside a C++ extension such
    as PyTorch this aborts the process. So each is sent SystemExit, and those that are computing
    are waited for. One that is blocked might never return, and is left.
    """
    others = set(threading.enumerate()) - {threading.current_thread()}
    threads = [thread for thread in others if isinstance(thread, Thread) and thread.ident]
    for thread in threads:
        _raise_in(thread.ident, SystemExit)
    deadline, idle_polls = time.monotonic() + _EXIT_TIMEOUT, 0
    while threads and idle_polls < _IDLE_POLLS and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        threads = [thread for thread in threads if thread.is_alive()]
        idle_polls = 0 if any(map(_is_computing, threads)) else idle_polls + 1
