"""Compiling once for the whole pod."""

from collections.abc import Callable, Iterable
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from podlink._compiling import (
    CompileLease,
    address_of,
    adopt_views,
    check_not_nested,
    device_counts,
    flat_bytes,
    key_bytes,
    run_compiler,
)
from podlink._ffi.blocking import FOREVER, Draining, interruptible, micros
from podlink._ffi.handle import CBytes, Handle, Resource, fetch_json
from podlink._ffi.native import HANDLE, CError, Sized, function, integer, text


class _PodOptions(Sized):
    _fields_ = [("cache_bytes", c_int64), ("host_timeout_us", c_int64)]


_WAIT = (c_int64, HANDLE)
_host = function(
    "PodlinkPodHost", HANDLE, POINTER(c_int32), c_size_t, POINTER(_PodOptions), POINTER(HANDLE)
)
_join = function("PodlinkPodJoin", HANDLE, c_char_p, POINTER(_PodOptions), *_WAIT, POINTER(HANDLE))
_begin = function(
    "PodlinkPodBegin", HANDLE, c_char_p, c_size_t, *_WAIT, POINTER(CBytes), POINTER(HANDLE)
)
_complete = function(
    "PodlinkPodComplete", HANDLE, c_void_p, c_size_t, *_WAIT, POINTER(c_bool), POINTER(CBytes)
)
_fail = function("PodlinkPodFail", HANDLE, POINTER(CError), *_WAIT)
_stats = function("PodlinkPodStats", HANDLE, POINTER(CBytes))


def _budget(cache_bytes: int) -> int:
    # In C, 0 selects the default, and 1 keeps just the latest program.
    return max(integer(cache_bytes, "cache_bytes", 0), 1)


def _view(program: CBytes) -> memoryview:
    return adopt_views(program.owner, (program.data, program.size))[0]


class NodePod(Resource):
    """The methods of Node for pods."""

    def host_pod(self, devices_per_host: Iterable[int], *, cache_bytes: int = 4 << 30) -> "Pod":
        """Hosts a pod's compilation cache, until the pod or the node is closed.

        Args:
            devices_per_host: How many devices each host has. Members are told.
            cache_bytes: The budget for programs. The least recently used go first, and the latest
                always stays.
        """
        counts, options = device_counts(devices_per_host), _PodOptions()
        options.cache_bytes = _budget(cache_bytes)
        handle = Handle.create(_host, self._handle, counts, len(counts), options)
        try:
            # The members need it even if this process drops its own reference.
            handle.close_with(self._handle)
            return Pod(self, handle)
        except BaseException:
            handle.close()
            raise

    def join_pod(
        self, address: str, timeout: float | None = 10.0, *, cache_bytes: int = 1 << 30
    ) -> "Pod":
        """Joins the pod that the node at an address hosts.

        Args:
            timeout: How long to wait for the host: now, since it may start later, and again
                whenever a call finds it gone. After that the error is UNAVAILABLE.
            cache_bytes: The budget for copies of programs, which save fetching them again.
        """
        options = _PodOptions(
            cache_bytes=_budget(cache_bytes), host_timeout_us=micros(timeout) or 1
        )
        arguments = (self._handle, text(address, "address"), options, FOREVER)
        return Pod(self, interruptible(lambda cancel: Handle.create(_join, *arguments, cancel)))


class Pod(Draining):
    """A pod, from Node.host_pod or Node.join_pod. Any thread may use it.

    Closing it cancels its calls. A host first gives members up to 20 s to finish the programs that
    they are fetching.
    """

    def __init__(self, node: NodePod, handle: Handle) -> None:
        self._node = node
        self._handle = handle

    @property
    def address(self) -> str:
        """Where the pod is hosted, as other hosts dial it."""
        return str(self.stats()["server_address"])

    @property
    def devices_per_host(self) -> list[int]:
        return list(self.stats()["devices_per_host"])

    def compile_if_absent(
        self, key: str | bytes, compile_fn: Callable[[], Any], timeout: float | None = None
    ) -> bytes:
        """Returns the program of a key. Of all who ask for it, one runs compile_fn.

        compile_fn runs on its caller's thread, and returns bytes or anything like them, below
        2 GiB. If its process dies or is interrupted, one waiting caller takes over. If it raises,
        that caller and all who were waiting get an Error with the exception's type and text, and
        the next caller compiles again.

        The timeout bounds the wait for the program, and again the handing in of a compiled one.
        It does not bound compile_fn.
        """
        program = self.compile_if_absent_view(key, compile_fn, timeout)
        if type(program.obj) is bytes and len(program.obj) == len(program):
            return program.obj  # what compile_fn returned
        return program.tobytes()

    def compile_if_absent_view(
        self, key: str | bytes, compile_fn: Callable[[], Any], timeout: float | None = None
    ) -> memoryview:
        """compile_if_absent without the last copy.

        The view is read-only, and valid for as long as it is held. On the host's machine a large
        program is the same memory in every process that fetched it.
        """
        name, timeout_us = key_bytes(key, "key"), micros(timeout)
        scope = (self._handle.value, name)
        check_not_nested(scope, compile_fn)

        def begin(cancel: int) -> memoryview | None:
            program = CBytes()
            _begin(self._handle, name, len(name), timeout_us, cancel, program, lease.handle)
            return None if lease.received() else _view(program)

        def build() -> memoryview:
            return flat_bytes(compile_fn(), "the result of compile_fn")

        def fail(status: CError) -> None:
            interruptible(lambda cancel: _fail(lease.handle, status, timeout_us, cancel))

        def complete(cancel: int) -> memoryview:
            accepted, winner, data = c_bool(), CBytes(), address_of(ours)
            _complete(lease.handle, data, len(ours), timeout_us, cancel, accepted, winner)
            return ours if accepted else _view(winner)

        lease = CompileLease()
        try:
            if (program := interruptible(begin)) is not None:
                return program
            ours = run_compiler(build, scope, fail)
            return interruptible(complete)
        finally:
            lease.over = True
            lease.give_up()

    def stats(self) -> dict[str, Any]:
        """The role, the host configuration, and the figures of the cache or a member's copies."""
        return fetch_json(_stats, self._handle)

    def __repr__(self) -> str:
        return "<podlink.Pod, closed>" if self.closed else f"<podlink.Pod at {self.address}>"
