"""Owns the library's handles, and releases each one once."""

import contextlib
import ctypes
import functools
import json
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from podlink._ffi.interrupts import Finalizer
from podlink._ffi.native import HANDLE, Declaration, invalid
from podlink._ffi.threads import stop_threads

# It refuses a handle that was released before, and any in a forked child. Neither matters here.
release = Declaration("PodlinkRelease", ctypes.c_int32, HANDLE, ctypes.c_void_p)

_Callbacks = dict[object, Callable[[], object]]
_Self = TypeVar("_Self", bound="Resource")


def releasing(handle: "int | HANDLE") -> Finalizer:
    """Releases a handle when the result is collected. A HANDLE may get its value later."""
    return Finalizer(release.bound, handle, None)


def owning(out: ctypes.Structure) -> Finalizer:
    """Like releasing(), for the `owner` that a call will store in a struct. It keeps the struct."""
    return releasing(HANDLE.from_buffer(out, type(out).owner.offset))


def _run_callbacks(callbacks: _Callbacks, pid: int, _: object = None) -> None:
    if pid != os.getpid():
        return  # the object is the parent's
    with contextlib.ExitStack() as stack:
        for callback in list(callbacks.values()):
            stack.callback(callback)
        callbacks.clear()


# The handles that are open, oldest first, with weak references whose callbacks run on collection.
_open: "dict[object, list[weakref.ref[Handle]]]" = {}


def _close_all() -> None:
    while _open:
        for key, references in reversed(_open.copy().items()):
            try:
                if handle := references[0]():
                    handle.close()
            except Exception:
                sys.excepthook(*sys.exc_info())
            _open.pop(key, None)


# At exit, finalizers run from the newest to the oldest: handles close, and then threads stop.
weakref.finalize(stop_threads, stop_threads)
weakref.finalize(_close_all, _close_all)


class Handle:
    """Owns a handle, and is passed to C functions in its place.

    It is released once: by close(), when it is collected, or at exit, newest first. From then on
    the library refuses it. A forked child releases nothing.
    """

    value: int

    def __init__(self, value: int) -> None:
        self._as_parameter_ = HANDLE(value)
        self._finalizer = releasing(self._as_parameter_)
        self._callbacks: _Callbacks = {}
        self._pid = os.getpid()
        self._key = object()
        self.kept: object = None  # what the library may use until the release
        if value:
            self._adopt()

    def _adopt(self) -> None:
        self.value = self._as_parameter_.value
        _open[self._key] = [weakref.ref(self, functools.partial(_open.pop, self._key))]

    @classmethod
    def create(cls, create: Callable[..., None], *arguments: Any) -> "Handle":
        """Calls a function whose last argument receives a new handle."""
        handle = cls(0)  # the owner comes first, in case an interrupt follows the call
        try:
            create(*arguments, handle._as_parameter_)
            handle._adopt()
        except BaseException:
            handle._finalizer.__del__()  # a traceback may live for long
            raise
        return handle

    @property
    def closed(self) -> bool:
        return self._key not in _open

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child of the one that made the handle."""
        return self._pid != os.getpid()

    def close(self) -> None:
        """An interrupt leaves the handle either open or released."""
        try:
            del _open[self._key]
        except KeyError:
            return
        try:
            if self._callbacks:
                _run_callbacks(self._callbacks, self._pid)
        finally:
            self._finalizer.__del__()
        self._finalizer.detach()
        self.kept = None

    def on_close(self, callback: Callable[[], object]) -> Callable[[], object]:
        """Has callback run just before the release, newest first, and returns a way to undo that.

        A callback that refers to the handle's owner keeps it from being collected.
        """
        key, callbacks = object(), self._callbacks
        if len(references := _open.get(self._key, [])) == 1:
            run = functools.partial(_run_callbacks, callbacks, self._pid)
            references.append(weakref.ref(self, run))
        callbacks[key] = callback
        return lambda: callbacks.pop(key, None)

    def close_with(self, parent: "Handle") -> None:
        """Keeps this handle open, even if it is dropped, until it or `parent` is closed."""
        self.on_close(parent.on_close(self.close))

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
            release.bound(self.owner, None)


# ctypes.string_at takes a C int, and so stops at 2 GiB.
copy_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def fetch_into(out: Any, fetch: Callable[..., None], *arguments: Any) -> None:
    """Calls a function whose last argument, `out`, gets an owner. An interrupt releases that."""
    try:
        fetch(*arguments, out)
    except BaseException:
        release.bound(out.owner, None)
        raise


def fetch_bytes(fetch: Callable[..., None], *arguments: Any) -> bytes:
    """Calls a function whose last argument is a `PodlinkBytes *`."""
    fetch_into(out := CBytes(), fetch, *arguments)
    return out.take()


def fetch_json(fetch: Callable[..., None], *arguments: Any) -> dict[str, Any]:
    """Like fetch_bytes, and parses the bytes as a JSON object."""
    parsed: dict[str, Any] = json.loads(fetch_bytes(fetch, *arguments))
    return parsed
