"""Who releases the library's handles, and when."""

import contextlib
import ctypes
import json
import os
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from podlink import _exit
from podlink._native import HANDLE, function, invalid

_release = function("PodlinkRelease", HANDLE)

_exit.register()

_Callbacks = dict[object, Callable[[], object]]
_Self = TypeVar("_Self", bound="Resource")


def _end(value: int, callbacks: _Callbacks, pid: int) -> None:
    if pid != os.getpid():
        return  # the object is the parent's
    with contextlib.ExitStack() as stack:
        stack.callback(_release, value)
        for callback in list(callbacks.values()):
            stack.callback(callback)
        callbacks.clear()


class Handle:
    """Owns a handle, and is passed to C functions in its place.

    It is released once: by close(), when it is collected, or at exit, newest first. From then on
    the library refuses it. A forked child releases nothing.
    """

    def __init__(self, value: int) -> None:
        self.value = value
        self._as_parameter_ = HANDLE(value)
        self._callbacks: _Callbacks = {}
        self._pid = os.getpid()
        self._finalizer = weakref.finalize(self, _end, value, self._callbacks, self._pid)

    @classmethod
    def create(cls, create: Callable[..., None], *arguments: Any) -> "Handle":
        """Calls a function whose last argument receives a new handle."""
        out = HANDLE()
        create(*arguments, out)
        return cls(out.value)

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child of the one that made the handle."""
        return self._pid != os.getpid()

    def close(self) -> None:
        self._finalizer()

    def keep_at_exit(self) -> None:
        """For a handle that others need while they close."""
        self._finalizer.atexit = False

    def on_close(self, callback: Callable[[], object]) -> Callable[[], object]:
        """Has callback run just before the release, newest first, and returns a way to undo that.

        A callback that refers to the handle's owner keeps it from being collected.
        """
        key, callbacks = object(), self._callbacks
        callbacks[key] = callback
        return lambda: callbacks.pop(key, None)

    def __reduce__(self) -> NoReturn:
        raise invalid("a podlink object cannot be copied or sent to another process")


class Resource:
    """The base of public objects that own a handle, and of the mixins of Node and Peer."""

    _handle: Handle

    @property
    def closed(self) -> bool:
        return self._handle.closed

    def close(self) -> None:
        """Releases the object. Closing again does nothing."""
        self._handle.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class CBytes(ctypes.Structure):
    """PodlinkBytes."""

    _fields_ = [("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("owner", HANDLE)]

    def take(self) -> bytes:
        """Copies the bytes and releases them."""
        try:
            return copy_bytes(self.data, self.size)  # type: ignore[no-any-return]
        finally:
            _release(self.owner)


# ctypes.string_at takes a C int, and so stops at 2 GiB.
copy_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def fetch_bytes(fetch: Callable[..., None], *arguments: Any) -> bytes:
    """Calls a function whose last argument is a `PodlinkBytes *`."""
    out = CBytes()
    fetch(*arguments, out)
    return out.take()


def fetch_json(fetch: Callable[..., None], *arguments: Any) -> dict[str, Any]:
    """fetch_bytes for a JSON object."""
    parsed: dict[str, Any] = json.loads(fetch_bytes(fetch, *arguments))
    return parsed
