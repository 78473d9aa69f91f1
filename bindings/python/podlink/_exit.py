"""Gets podlink's threads out of the user's code before the interpreter ends.

Python kills a daemon thread that comes back for the GIL after that, and inside a C++ extension
such as PyTorch this aborts the process. So once all handles are closed, each thread whose name
starts with "podlink-" is sent SystemExit, and those that are computing are waited for.
"""

import ctypes
import threading
import time
import weakref
from pathlib import Path

_POLL_SECONDS = 0.005
_IDLE_POLLS = 6  # enough to tell a thread that is blocked from one that waits for the GIL
_PATIENCE_SECONDS = 10.0

_raise_in = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


def _is_computing(thread: threading.Thread) -> bool:
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
    except OSError:
        return False
    return status.rpartition(b")")[2].split()[0] in (b"R", b"D")


def _stop_threads() -> None:
    others = set(threading.enumerate()) - {threading.current_thread()}
    threads = [thread for thread in others if thread.name.startswith("podlink-") and thread.ident]
    for thread in threads:
        _raise_in(thread.ident, SystemExit)
    deadline, idle_polls = time.monotonic() + _PATIENCE_SECONDS, 0
    while threads and idle_polls < _IDLE_POLLS and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        threads = [thread for thread in threads if thread.is_alive()]
        idle_polls = 0 if any(map(_is_computing, threads)) else idle_polls + 1


def register() -> None:
    """Call this before any handle is made: finalizers run at exit from the newest to the oldest."""
    weakref.finalize(_stop_threads, _stop_threads)
