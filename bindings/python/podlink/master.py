"""Masters: sessions and steps, in this process or another. Also single exposed functions."""

import ctypes
from collections.abc import Callable, Mapping
from ctypes import POINTER, c_char_p, c_int64
from typing import Any

from podlink._batch.encoding import CBatchList
from podlink._ffi.blocking import interruptible, micros
from podlink._ffi.handle import CBytes, Handle, Resource, fetch_json
from podlink._ffi.native import HANDLE, function, invalid, text
from podlink._master.base import MasterBase, Serving
from podlink._master.callee import Callees
from podlink._master.cancellation import Cancellation, micros_or_default, run_cancellable
from podlink._master.executor_table import table_of
from podlink._master.structs import CFunction, CMasterOptions
from podlink._master.values import Copy, take
from podlink.executor import Executor
from podlink.local_master import LocalMaster, master_handle

_create = function("PodlinkMasterCreate", POINTER(CMasterOptions), POINTER(HANDLE))
_stats = function("PodlinkMasterStats", HANDLE, POINTER(CBytes))
_client = function("PodlinkMasterClient", HANDLE, POINTER(HANDLE))
_serve = function("PodlinkNodeServeMaster", HANDLE, HANDLE, c_int64)
_connect = function("PodlinkNodeConnectMaster", HANDLE, c_char_p, c_int64, HANDLE, POINTER(HANDLE))
_expose = function("PodlinkNodeExpose", HANDLE, POINTER(CFunction), POINTER(HANDLE))
_call = function(
    "PodlinkPeerCall", HANDLE, c_char_p, POINTER(CBatchList), c_int64, HANDLE, POINTER(CBatchList)
)


class Master(MasterBase):
    """Keeps sessions and runs their steps. Closing it cancels them, and unregisters it.

    Args:
        functions: What the default executor's graphs may call, by name. One takes its node's
            inputs by position, and returns its output, or a tuple if there are several.
        executor: Runs graphs of another kind instead.
        session_gc_seconds: If positive, a session that is unused for longer is closed.
    """

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any]] | None = None,
        *,
        executor: Executor | None = None,
        session_gc_seconds: float = 0,
    ) -> None:
        options = CMasterOptions(session_gc_us=micros(session_gc_seconds, "session_gc_seconds"))
        if not isinstance(functions := {} if functions is None else functions, Mapping):
            raise invalid(f"functions must be a dict by name, not a {type(functions).__name__}")
        with Callees() as callees:
            tables = [callees.function(name, target) for name, target in functions.items()]
            options.functions = (CFunction * len(tables))(*tables)
            options.function_count = len(tables)
            if executor is not None:
                options.executor = ctypes.pointer(table_of(executor, callees))
            self._handle = Handle.create(_create, options)

    def client(self) -> LocalMaster:
        """A client with no default time-out, for a master that need not be registered."""
        return LocalMaster(Handle.create(_client, self._handle), self)

    def stats(self) -> dict[str, Any]:
        """Counts of sessions and steps."""
        return fetch_json(_stats, self._handle)


class Exposure(Serving):
    """A function that peers can call until this, or its node, is closed."""

    def __init__(self, handle: Handle, node: Handle) -> None:
        self._handle = handle
        handle.close_with(node)


class NodeMaster(Resource):
    """The methods of Node for masters."""

    def serve_master(self, master: Master | None, default_timeout: float | None = None) -> None:
        """Offers a master to peers in place of any earlier one, or none for None.

        While it is served, it is also registered under the node's address.
        """
        handle = 0 if master is None else master_handle(master)
        _serve(self._handle, handle, micros_or_default(default_timeout, "default_timeout"))
        self._served_master = master  # or it would be collected

    def connect_master(self, target: str, timeout: float | None = 3.0) -> LocalMaster:
        """The master that this process has registered as `target`, or else the node's there."""
        arguments = (self._handle, text(target, "target"), micros(timeout))
        handle = interruptible(lambda cancel: Handle.create(_connect, *arguments, cancel))
        return LocalMaster(handle, (self, LocalMaster._registered.get(target)))

    def expose(self, name: str, function: Callable[..., Any]) -> Exposure:
        """Lets peers run function with Peer.call. Calls run side by side, on podlink's threads."""
        with Callees() as callees:
            handle = Handle.create(_expose, self._handle, callees.function(name, function))
        try:
            return Exposure(handle, self._handle)
        except BaseException:
            handle.close()
            raise


class PeerFunctions(Resource):
    """The method of Peer for exposed functions."""

    def call(
        self,
        name: str,
        *arguments: Any,
        timeout: float | None = None,
        cancellation: Cancellation | None = None,
    ) -> Any:
        """Runs a function that the peer exposes, at most once, and returns its result.

        The arguments and the result are anything that a batch may be. An exception arrives as an
        Error with its type and text. The time-out and the cancellation reach the function.
        """
        request = (self._handle, text(name, "name"), Copy(arguments).pack(), micros(timeout))

        def call(cancel: int) -> list[Any]:
            _call(*request, cancel, outputs := CBatchList())
            return take(outputs)

        outputs = run_cancellable(call, cancellation)
        # Only a function in C gives none, or several.
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None
