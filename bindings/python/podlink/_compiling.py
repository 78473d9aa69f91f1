"""What a pod and a bare compilation cache share: keys, programs, and running the compiler."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from podlink._batch.decoding import decode_tensors
from podlink._batch.encoding import CTensor
from podlink._dlpack import dtypes
from podlink._ffi.handle import release
from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import HANDLE, CError, integer, invalid
from podlink.errors import Code, Error

_T = TypeVar("_T")


class CompileLease:
    """The right to compile a key, for which every other caller waits.

    End it with `lease.over = True; lease.give_up()` in a `finally`. The collector would be too
    late: after Ctrl-C, a notebook keeps the traceback and with it the handle, while the whole pod
    waits. A `with` block is not safe either, because an interrupt can skip __exit__.
    """

    def __init__(self) -> None:
        self.handle = HANDLE()
        self.over = False
        self.give_up = functools.partial(release.bound, self.handle, None)

    def received(self) -> bool:
        """Whether the call that fills `handle` got the lease.

        That call may return on another thread after its caller was interrupted. Nobody will
        compile then, so the lease is given up.
        """
        if self.over:
            self.give_up()
        return bool(self.handle)


def key_bytes(key: str | bytes, name: str) -> bytes:
    if isinstance(key, bytes):
        return key
    if not isinstance(key, str):
        raise invalid(f"{name} must be a str or bytes, not {type(key).__name__}")
    try:
        return key.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        raise invalid(f"{name} {key!r} is not valid text: {error.reason}") from None


def device_counts(counts: Any) -> "ctypes.Array[ctypes.c_int32]":
    try:
        listed = [integer(count, "a device count", 0, 2**31 - 1) for count in counts]
    except TypeError:
        raise invalid(f"devices_per_host must list a count for each host, not {counts!r}") from None
    return (ctypes.c_int32 * len(listed))(*listed)


def flat_bytes(value: Any, name: str) -> memoryview:
    """Views anything with the buffer protocol as bytes. It copies only what is not contiguous."""
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        raise invalid(f"{name} must be bytes or like them, not {type(value).__name__}") from None
    if "O" in view.format:
        raise invalid(f"{name} must be bytes or like them, not an array of objects")
    if not view.c_contiguous or not view.nbytes:
        return memoryview(view.tobytes())
    return view.cast("B").toreadonly()


def address_of(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)


def adopt_views(owner: int, *spans: tuple[int | None, int]) -> list[memoryview]:
    """Views spans of the library's memory, each an address and a size, and adopts their owner."""
    uint8 = dtypes.code_of(np.dtype(np.uint8))
    tensors = [
        CTensor(data, size, ctypes.pointer(ctypes.c_int64(size)), 1, uint8) for data, size in spans
    ]
    arrays = decode_tensors(tensors, owner)
    for array in arrays:
        array.flags.writeable = False
    return [array.data for array in arrays]


# The keys that threads are compiling, each with its thread and its cache.
_in_progress: set[tuple[int, object]] = set()


def check_not_nested(scope: object, compile_fn: object) -> None:
    """Refuses a call that could only wait for itself."""
    if not callable(compile_fn):
        raise invalid(f"compile_fn must be callable, not {type(compile_fn).__name__}")
    if (threading.get_ident(), scope) in _in_progress:
        raise Error(Code.FAILED_PRECONDITION, "compile_fn asked for the key that it is compiling")


def run_compiler(work: Callable[[], _T], scope: object, fail: Callable[[CError], object]) -> _T:
    """Runs the user's compiler.

    Its exception goes to `fail`, and is raised as the same Error that the waiters get, because a
    caller cannot know whether it will compile or wait. An interrupt is no failure of the compiler,
    so it passes unchanged.
    """
    mark = (threading.get_ident(), scope)
    try:
        _in_progress.add(mark)
        return work()
    except Exception as exception:
        if is_interrupt(exception):
            raise
        status = CError.describing(exception)
        try:
            fail(status)
        except Error as error:  # the failure was not delivered, so a waiter will compile
            if is_interrupt(error):
                raise
        if isinstance(exception, Error):
            raise
        raise status.exception() from exception
    finally:
        _in_progress.discard(mark)
