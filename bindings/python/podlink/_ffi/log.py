"""Carries the library's log to the logger "podlink", which is silent until it is configured."""

import ctypes
import logging

from podlink._ffi.blocking import FOREVER, cancellation
from podlink._ffi.handle import CBytes, Handle
from podlink._ffi.native import HANDLE, function, per_library
from podlink._ffi.threads import Thread
from podlink.errors import Error

logger = logging.getLogger("podlink")
logger.addHandler(logging.NullHandler())

_LEVEL = ctypes.c_int32
_create = function(
    "PodlinkLogCreate", _LEVEL, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(HANDLE)
)
_fetch = function(
    "PodlinkLogFetch",
    HANDLE,
    ctypes.c_int64,
    HANDLE,
    ctypes.POINTER(_LEVEL),
    ctypes.POINTER(CBytes),
)

_cancel = function("PodlinkCancel", HANDLE)

_FLUSH_SECONDS = 1.0


def _forward(log: Handle, stop: Handle) -> None:
    level, text = _LEVEL(), CBytes()
    while True:
        try:
            _fetch(log, FOREVER, stop, level, text)
        except Error:
            return
        logger.log(level.value, "%s", text.take().decode())


@per_library
def shared_log() -> Handle:
    """The PodlinkLog of all nodes. Being older than they are, it is closed after them at exit."""
    stop = cancellation()
    # Every level is fetched, because the logger's own may change at any time.
    log = Handle.create(_create, logging.DEBUG, None, None)
    thread = Thread("log", _forward, log, stop)
    thread.start()

    def flush() -> None:
        _cancel(stop)
        thread.join(_FLUSH_SECONDS)

    log.on_close(flush)
    return log
