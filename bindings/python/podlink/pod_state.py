"""Pod state with no node: serving a compilation cache to other hosts, and reading one."""

from collections.abc import Iterable
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_int64, c_size_t
from typing import Any, TypeVar

from podlink._compiling import device_counts, key_bytes
from podlink._ffi.blocking import Draining, interruptible, micros
from podlink._ffi.handle import CBytes, Handle, Resource, fetch_bytes, fetch_json, release
from podlink._ffi.native import HANDLE, function, integer, invalid, raw_function, text
from podlink.compilation_cache import CompilationCache, FetchTarget, Program, _CProgram, _int32
from podlink.node import _File, _network_options, _NodeOptions

POD_STATE_RESOURCE_NAME = "tpu_pod_state"

_OUT = POINTER(HANDLE)
_NAME = (HANDLE, c_char_p, c_char_p, c_char_p)
_FETCH = (POINTER(_CProgram), c_int32, c_int64, HANDLE)
_ref = function("PodlinkResourceRef", HANDLE, _OUT)
_create_manager = function("PodlinkResourceMgrCreate", c_char_p, _OUT)
_create_resource = function("ResourceMgrCreate", *_NAME, HANDLE)
_lookup_resource = function("ResourceMgrLookup", *_NAME, _OUT)
_delete_resource = function("ResourceMgrDelete", *_NAME)
_configure = function("PodlinkPodStateConfigure", POINTER(_NodeOptions))
_address_and_port = function("GetServerAddressAndPort", POINTER(CBytes), POINTER(c_int32))
_construct = function(
    "ConstructTpuPodState", HANDLE, POINTER(c_int32), c_size_t, HANDLE, POINTER(CBytes)
)
_get_state = function("GetTPUPodState", HANDLE, _OUT)
_has_state = raw_function("HasTPUPodState", c_bool, HANDLE)
_describe = function("TpuPodStateDebugString", HANDLE, POINTER(CBytes))
_create_service = function("PodlinkCacheServiceCreate", HANDLE, _OUT)
_start = function("TpuCompilationCacheServiceStart", HANDLE, POINTER(CBytes))
_shutdown = function("TpuCompilationCacheServiceShutdown", HANDLE, c_int64, HANDLE, POINTER(c_bool))
_set_quota = function("TpuCompilationCacheServiceSetMemoryQuota", HANDLE, c_size_t)
_create_client = function("PodlinkRpcLookupCreate", c_char_p, c_int64, _OUT)
_fetch = function("GetTpuProgram", HANDLE, c_char_p, c_size_t, *_FETCH)
_fetch_uid = function("GetTpuProgramByUid", HANDLE, c_int64, c_int32, *_FETCH)


class PodState(Draining):
    """A reference to the pod state, from get_tpu_pod_state. The last one stops its service."""

    def debug_string(self) -> str:
        return fetch_bytes(_describe, self._handle).decode()


_Kind = TypeVar("_Kind", PodState, CompilationCache)
_TYPE_NAMES: dict[type, bytes] = {PodState: b"TpuPodState", CompilationCache: b"CompilationCache"}


def _wrap(kind: type[_Kind], handle: Handle) -> _Kind:
    resource = kind.__new__(kind)
    resource._handle = handle
    return resource


def _handle_of(value: object, kind: type[Resource], name: str) -> Handle:
    if not isinstance(value, kind):
        raise invalid(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value._handle


class ResourceMgr(Draining):
    """Holds compilation caches and pod states by container, type and name, until it is closed."""

    def __init__(self, default_container: str = "localhost") -> None:
        self._handle = Handle.create(_create_manager, text(default_container, "default_container"))

    def _name(self, kind: type, name: str, container: str) -> tuple[Handle, bytes, bytes, bytes]:
        if kind not in _TYPE_NAMES:
            raise invalid(f"a resource is a CompilationCache or a PodState, not {kind!r}")
        return self._handle, text(container, "container"), _TYPE_NAMES[kind], text(name, "name")

    def create(self, name: str, resource: PodState | CompilationCache, container: str = "") -> None:
        """Gives the manager a reference of its own. Raises ALREADY_EXISTS if the name is taken."""
        place, reference = self._name(type(resource), name, container), HANDLE()
        try:
            _ref(resource._handle, reference)
            _create_resource(*place, reference)
        finally:
            release.bound(reference, None)  # refused if the manager took it

    def lookup(self, kind: type[_Kind], name: str, container: str = "") -> _Kind:
        """Returns a new reference, or raises NOT_FOUND."""
        return _wrap(kind, Handle.create(_lookup_resource, *self._name(kind, name, container)))

    def delete(self, kind: type[_Kind], name: str, container: str = "") -> None:
        """Drops the manager's reference, or raises NOT_FOUND."""
        place = self._name(kind, name, container)
        interruptible(lambda _: _delete_resource(*place))  # a pod state may wait for its readers


def _optional(manager: ResourceMgr | None) -> Handle | int:
    return 0 if manager is None else _handle_of(manager, ResourceMgr, "manager")


def configure(
    listen: str | None = None,
    fabric: str = "auto",
    secret: str | bytes | None = None,
    *,
    tls_cert_file: _File | None = None,
    tls_key_file: _File | None = None,
    tls_ca_file: _File | None = None,
    insecure: bool = False,
) -> None:
    """Sets how the services and clients that this process starts from now on reach other hosts.

    The arguments are those of Node. With no `listen`, services take a free port on loopback.
    """
    tls_files = (tls_cert_file, tls_key_file, tls_ca_file)
    _configure(_network_options(listen, fabric, secret, tls_files, insecure))


def get_server_address_and_port() -> tuple[str, int]:
    """Binds the port of the next service to start, and returns what other hosts will dial."""
    address, port = CBytes(), c_int32()
    _address_and_port(address, port)
    return address.take().decode(), port.value


def construct_tpu_pod_state(
    manager: ResourceMgr, devices_per_host: Iterable[int], cache: CompilationCache
) -> dict[str, Any]:
    """Serves a cache, and makes that the manager's pod state in place of any earlier one.

    Returns the host configuration, with "server_address" and "devices_per_host".
    """
    counts = device_counts(devices_per_host)
    served = _handle_of(cache, CompilationCache, "cache")
    arguments = (_optional(manager), counts, len(counts), served)
    return interruptible(lambda _: fetch_json(_construct, *arguments))


def get_tpu_pod_state(manager: ResourceMgr | None) -> PodState:
    """Returns a new reference, or raises FAILED_PRECONDITION if there is no pod state."""
    return _wrap(PodState, Handle.create(_get_state, _optional(manager)))


def has_tpu_pod_state(manager: ResourceMgr | None) -> bool:
    return bool(_has_state(_optional(manager)))


class CacheService(Draining):
    """Lets other hosts look programs up in a cache. Closing it is shutdown(20)."""

    def __init__(self, cache: CompilationCache) -> None:
        self._handle = Handle.create(_create_service, _handle_of(cache, CompilationCache, "cache"))

    def start(self) -> str:
        """Starts serving, and returns the address that other hosts dial."""
        return fetch_bytes(_start, self._handle).decode()

    def shutdown(self, timeout: float | None = 20.0) -> bool:
        """Stops serving. Returns False if it had not started, or fetches were cut short."""
        drained, timeout_us = c_bool(), micros(timeout)
        interruptible(lambda cancel: _shutdown(self._handle, timeout_us, cancel, drained))
        return drained.value

    def set_memory_quota(self, nbytes: int) -> None:
        """Bounds the large programs that are on their way at one time. Other fetches wait."""
        _set_quota(self._handle, integer(nbytes, "nbytes", 0))


class RpcLookup(Resource):
    """Fetches programs from a service or a pod's host, and keeps `max_cache_size` bytes of them."""

    def __init__(self, server_address: str, max_cache_size: int) -> None:
        address = text(server_address, "server_address")
        budget = integer(max_cache_size, "max_cache_size")
        self._handle = Handle.create(_create_client, address, budget)

    def lookup(
        self,
        key: str | bytes | int,
        proto_index: int = 0,
        fetch_target: FetchTarget = FetchTarget.MAIN,
        timeout: float | None = None,
    ) -> Program | None:
        """Gets a program by its proto key, or by uid and index. A missing variant is None."""
        which: tuple[bytes | int, int]
        if isinstance(key, (str, bytes)):
            name = key_bytes(key, "key")
            fetch, which = _fetch, (name, len(name))
        else:
            fetch, which = _fetch_uid, (integer(key, "uid"), _int32(proto_index, "proto_index"))
        target, timeout_us = _int32(fetch_target, "fetch_target"), micros(timeout)

        def call(cancel: int) -> Program | None:
            program = _CProgram()
            fetch(self._handle, *which, program, target, timeout_us, cancel)
            return program.take()

        return interruptible(call)
