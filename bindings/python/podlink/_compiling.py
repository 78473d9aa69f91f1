"""What a pod and a bare compilation cache share: keys, programs, and running the compiler."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from podlink import _dtypes
from podlink._batch import CTensor
from podlink._decode import decode_tensors
from podlink._handle import Handle
from podlink._native import CError, integer, invalid
from podlink.errors import Code, Error


class Duty:
    """Holds the handle of a duty to compile, and gives it up when the `with` block ends.

    Leaving that to the collector will not do: after Ctrl-C a traceback can keep the handle for as
    long as a notebook is open, while the whole pod waits.
    """

    def __init__(self) -> None:
        self.handle = Handle(0)
        self._over = False

    def take(self, value: int) -> None:
        """May come from another thread, even after the block has ended."""
        self.handle = Handle(value)
        if self._over:
            self.handle.close()

    def __enter__(self) -> "Duty":
        return self

    def __exit__(self, *exception: object) -> None:
        self._over = True
        self.handle.close()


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


def own_views(owner: int, *spans: tuple[int | None, int]) -> list[memoryview]:
    """Views the library's memory, as addresses and sizes, and takes over its owner."""
    uint8 = _dtypes.code_of(np.dtype(np.uint8))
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


@contextlib.contextmanager
def compiling(scope: object, fail: Callable[[CError], object]) -> Iterator[None]:
    """Surrounds the user's compiler.

    Its exception goes to `fail`, and is raised as the Error that the waiters get, since a caller
    cannot know which of the two it will be. KeyboardInterrupt and SystemExit say nothing about
    the program, and just pass.
    """
    mark = (threading.get_ident(), scope)
    _in_progress.add(mark)
    try:
        yield
    except Exception as exception:
        status = CError.describing(exception)
        with contextlib.suppress(Error):  # then a waiter takes over
            fail(status)
        if isinstance(exception, Error):
            raise
        raise status.exception() from exception
    finally:
        _in_progress.discard(mark)
