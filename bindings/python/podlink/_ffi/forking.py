"""Lets a forked child use podlink although its parent has.

The Go runtime that a child inherits has lost its threads, and loading the same file again returns
that one. A copy of the file is another library to the loader, and starts a runtime of its own.
The objects that the child inherited stay with the old one, and the new one refuses their handles.
"""

import ctypes
import os

from podlink._ffi.native import library_path, per_library, raw_function, switch_to
from podlink.errors import Code, Error

_ping = raw_function("PodlinkPing", ctypes.c_int32, ctypes.c_void_p)


@per_library
def spare_copy() -> int:
    """A descriptor of a copy that this process has not loaded. Later children share its pages."""
    copy = os.memfd_create("libpodlink.so")
    try:
        with open(library_path(), "rb") as original:
            while os.sendfile(copy, original.fileno(), None, 1 << 30):
                pass
    except BaseException:
        os.close(copy)
        raise
    return copy


def ensure_runtime() -> None:
    """Loads the library, or a copy if this process has inherited it."""
    if _ping(None) == Code.FAILED_PRECONDITION:
        try:
            # The descriptor stays open, since the loader would take a later copy with the same
            # path for this one.
            switch_to(f"/proc/self/fd/{spare_copy()}")
        except OSError as error:
            message = f"copy the podlink library for a forked process: {error}"
            raise Error(Code.FAILED_PRECONDITION, message) from None
