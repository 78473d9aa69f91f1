"""The client of a master, in this process or another."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int64
from typing import Any, ClassVar

from podlink._ffi.handle import Handle, Resource, fetch_into, release
from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import HANDLE, function, integer, invalid, text
from podlink._master import structs as c
from podlink._master.base import MasterBase
from podlink._master.callee import INTERRUPTED
from podlink._master.cancellation import Cancellation, micros_or_default, run_cancellable
from podlink._master.values import Copy, Loan, take
from podlink.errors import Code, Error
from podlink.executor import Device, Devices


def _method(name: str, *arguments: Any) -> Callable[..., None]:
    pointers = [kind if kind is c_char_p else POINTER(kind) for kind in arguments]
    return function(f"LocalMaster{name}", HANDLE, POINTER(c.CCallOptions), *pointers)


_create_session = _method("CreateSession", c.CCreateRequest, c.CCreateResponse)
_extend_session = _method("ExtendSession", c.CExtendRequest, c.CNumber)
_run_step = _method("RunStep", c.CRunStepRequest, c.CStepResult)
_partial_run_setup = _method("PartialRunSetup", c.CPrepareRequest, c.CSetupResponse)
_close_session = _method("CloseSession", c_char_p)
_list_devices = _method("ListDevices", c_char_p, c.CDevices)
_reset = _method("Reset", c.CResetRequest)
_make_callable = _method("MakeCallable", c.CPrepareRequest, c.CNumber)
_run_callable = _method("RunCallable", c.CRunCallableRequest, c.CStepResult)
_release_callable = _method("ReleaseCallable", c.CReleaseCallableRequest)
_register = function("LocalMasterRegister", c_char_p, HANDLE, c_int64)
_unregister = function("LocalMasterUnregister", c_char_p)
_lookup = function("LocalMasterLookup", c_char_p, POINTER(HANDLE))
_is_local = function("PodlinkLocalMasterIsLocal", HANDLE, POINTER(c_bool))


class Fetched(dict[str, Any]):
    """The values of a step by name, with the executor's `metadata`."""

    metadata = b""


class FetchedList(list[Any]):
    """The values of a callable's step by position, with the executor's `metadata`."""

    metadata = b""


def _options(timeout_us: int, cancel: int) -> c.CCallOptions:
    return c.CCallOptions(timeout_us=timeout_us, cancellation=cancel, interrupted=INTERRUPTED)


def _result(result: c.CStepResult) -> FetchedList:
    metadata = result.metadata.copy()
    if not result.values.count and result.owner:
        release.bound(result.owner, None)
    fetched = FetchedList(take(result.values))
    fetched.metadata = metadata
    return fetched


def _owned_text(value: bytes, owner: int) -> str:
    release.bound(owner, None)
    return c.decoded(value)


def _devices(listed: c.CDevices) -> Devices:
    def copy(devices: Any, count: int) -> list[Device]:
        return [
            Device(c.decoded(d.name), c.decoded(d.type), d.memory_bytes) for d in devices[:count]
        ]

    local = copy(listed.local_devices, listed.local_count)
    remote = copy(listed.remote_devices, listed.remote_count)
    release.bound(listed.owner, None)
    return Devices(local, remote)


class LocalMaster(Resource):
    """Calls a master. It comes from Node.connect_master, lookup or Master.client.

    A call to a master in this process runs on the caller's thread, and shares its arrays as a
    plain function call would. A call to another process runs at most once.

    Every call takes a `timeout` in seconds, where None is the master's default and math.inf is no
    limit, and a `cancellation`. Both reach the running step. A `request_id` other than 0 makes a
    repetition of the call fail with ABORTED. Closing the client closes no session.
    """

    # The library does not own a registered master, but Python's callers expect it to live on.
    _registered: ClassVar[dict[str, MasterBase]] = {}

    def __init__(self, handle: Handle, keep: object) -> None:
        self._handle, self._keep = handle, keep
        _is_local(handle, local := c_bool())
        self._local = local.value

    @classmethod
    def register(
        cls, target: str, master: MasterBase, default_timeout: float | None = None
    ) -> bool:
        """Names a master for the whole process. Returns False if the target has one already."""
        timeout_us = micros_or_default(default_timeout, "default_timeout")
        try:
            _register(text(target, "target"), master_handle(master), timeout_us)
        except Error as error:
            if error.code != Code.ALREADY_EXISTS or is_interrupt(error):
                raise
            return False
        cls._registered[target] = master
        return True

    @classmethod
    def unregister(cls, target: str) -> bool:
        """Frees a target, and returns whether it was in use. Its clients go on working."""
        try:
            _unregister(text(target, "target"))
        except Error as error:
            if error.code != Code.NOT_FOUND or is_interrupt(error):
                raise
            return False
        finally:
            cls._registered.pop(target, None)
        return True

    @classmethod
    def lookup(cls, target: str) -> "LocalMaster | None":
        """A client of the master with exactly that target, or None."""
        try:
            return cls(Handle.create(_lookup, text(target, "target")), cls._registered.get(target))
        except Error as error:
            if error.code != Code.NOT_FOUND or is_interrupt(error):
                raise
            return None

    @property
    def is_local(self) -> bool:
        """Whether calls go straight to a master in this process."""
        return self._local

    def _call(
        self,
        method: Callable[..., None],
        arguments: tuple[Any, ...],
        timeout: float | None,
        shared: Cancellation | None,
        read: Callable[[Any], Any] = lambda response: None,
    ) -> Any:
        timeout_us = micros_or_default(timeout)

        def call(cancel: int) -> Any:
            method(self._handle, _options(timeout_us, cancel), *arguments)
            return read(arguments[-1])

        waits_for_steps = method is _close_session or method is _reset
        return run_cancellable(call, shared, direct=self._local and not waits_for_steps)

    def _step(
        self,
        method: Callable[..., None],
        request: Any,
        values: Iterable[Any],
        timeout: float | None,
        shared: Cancellation | None,
    ) -> FetchedList:
        timeout_us = micros_or_default(timeout)
        packer = Loan(values) if self._local else Copy(values)

        def call(cancel: int) -> FetchedList:
            result = c.CStepResult()
            with packer as request.values:
                fetch_into(result, method, self._handle, _options(timeout_us, cancel), request)
            return _result(result)

        return run_cancellable(call, shared, direct=self._local)

    def create_session(
        self,
        graph_def: bytes | str = b"",
        *,
        config: bytes = b"",
        cluster: bytes = b"",
        device_filters: Iterable[str] = (),
        timeout: float | None = None,
        cancellation: Cancellation | None = None,
    ) -> str:
        """Returns the handle of a new session, whose graph has version 0.

        A session in another process is closed when this node's link to it is lost for good.
        """
        request = c.CCreateRequest(
            graph_def=c.CSpan.of(graph_def, "graph_def"),
            config=c.CSpan.of(config, "config"),
            cluster=c.CSpan.of(cluster, "cluster"),
            device_filters=c.CNames.of(device_filters, "device_filters"),
        )
        session: str = self._call(
            _create_session,
            (request, c.CCreateResponse()),
            timeout,
            cancellation,
            lambda made: _owned_text(made.session_handle, made.owner),
        )
        return session

    def extend_session(
        self,
        session: str,
        graph_def: bytes | str,
        current_version: int,
        *,
        timeout: float | None = None,
        cancellation: Cancellation | None = None,
    ) -> int:
        """Adds nodes to the graph, if it has that version, and returns the new one."""
        request = c.CExtendRequest(
            session_handle=text(session, "session"),
            graph_def=c.CSpan.of(graph_def, "graph_def"),
            version=integer(current_version, "current_version"),
        )
        self._call(_extend_session, (request, version := c.CNumber()), timeout, cancellation)
        return int(version.value)

    def run_step(
        self,
        session: str,
        feeds: Mapping[str, Any] | None = None,
        fetches: Iterable[str] = (),
        targets: Iterable[str] = (),
        *,
        partial_run: str = "",
        options: bytes = b"",
        request_id: int = 0,
        timeout: float | None = None,
        cancellation: Cancellation | None = None,
    ) -> Fetched:
        """Runs a step, or a part of a partial run. A value is anything that a batch may be."""
        feeds, fetches = {} if feeds is None else feeds, c.listed(fetches, "fetches")
        if not isinstance(feeds, Mapping):
            raise invalid(f"feeds must be a dict by name, not a {type(feeds).__name__}")
        request = c.CRunStepRequest(
            session_handle=text(session, "session"),
            signature=c.CSignature.of(feeds, fetches, targets),
            options=c.CSpan.of(options, "options"),
            partial_run_handle=text(partial_run, "partial_run"),
            request_id=integer(request_id, "request_id"),
        )
        values = self._step(_run_step, request, feeds.values(), timeout, cancellation)
        fetched = Fetched(zip(fetches, values, strict=True))
        fetched.metadata = values.metadata
        return fetched

    def partial_run_setup(
        self,
        session: str,
        feeds: Iterable[str] = (),
        fetches: Iterable[str] = (),
        targets: Iterable[str] = (),
        *,
        request_id: int = 0,
        timeout: float | None = None,
        cancellation: Cancellation | None = None,
    ) -> str:
        """Opens one step that several calls of run_step feed and fetch, and returns its handle."""
        request = _prepare(session, c.CSignature.of(feeds, fetches, targets), b"", request_id)
        run: str = self._call(
            _partial_run_setup,
            (request, c.CSetupResponse()),
            timeout,
            cancellation,
            lambda made: _owned_text(made.partial_run_handle, made.owner),
        )
        return run

    def close_session(
        self,
        session: str,
        *,
        timeout: float | None = None,
        cancellation: Cancellation | None = None,
    ) -> None:
        """Cancels the session's steps and waits for them. If cut short, it goes on by itself."""
        self._call(_close_session, (text(session, "session"),), timeout, cancellation)

    def list_devices(
        self,
        session: str = "",
        *,
        timeout: float | None = None,
        cancellation: Cancellation | None = None,
    ) -> Devices:
        """A session's devices, or those of the master and its workers."""
        arguments = (text(session, "session"), c.CDevices())
        devices: Devices = self._call(_list_devices, arguments, timeout, cancellation, _devices)
        return devices

    def reset(
        self,
        containers: Iterable[str] = (),
        device_filters: Iterable[str] = (),
        *,
        timeout: float | None = None,
        cancellation: Cancellation | None = None,
    ) -> None:
        """Closes every session, and has the executor clear containers on its workers."""
        request = c.CResetRequest(
            containers=c.CNames.of(containers, "containers"),
            device_filters=c.CNames.of(device_filters, "device_filters"),
        )
        self._call(_reset, (request,), timeout, cancellation)

    def make_callable(
        self,
        session: str,
        feeds: Iterable[str] = (),
        fetches: Iterable[str] = (),
        targets: Iterable[str] = (),
        *,
        options: bytes = b"",
        request_id: int = 0,
        timeout: float | None = None,
        cancellation: Cancellation | None = None,
    ) -> int:
        """Prepares steps that take and give their values by position, and returns a handle."""
        request = _prepare(session, c.CSignature.of(feeds, fetches, targets), options, request_id)
        self._call(_make_callable, (request, handle := c.CNumber()), timeout, cancellation)
        return int(handle.value)

    def run_callable(
        self,
        session: str,
        handle: int,
        feeds: Sequence[Any] = (),
        *,
        request_id: int = 0,
        timeout: float | None = None,
        cancellation: Cancellation | None = None,
    ) -> FetchedList:
        """Runs one step of a callable."""
        if not isinstance(feeds, (list, tuple)):
            raise invalid(f"feeds must be a list of values, not a {type(feeds).__name__}")
        request = c.CRunCallableRequest(
            session_handle=text(session, "session"),
            handle=integer(handle, "handle"),
            request_id=integer(request_id, "request_id"),
        )
        return self._step(_run_callable, request, feeds, timeout, cancellation)

    def release_callable(
        self,
        session: str,
        handle: int,
        *,
        timeout: float | None = None,
        cancellation: Cancellation | None = None,
    ) -> None:
        """Forgets a callable. Releasing it again does nothing."""
        request = c.CReleaseCallableRequest(
            session_handle=text(session, "session"), handle=integer(handle, "handle")
        )
        self._call(_release_callable, (request,), timeout, cancellation)


def _prepare(session: str, names: c.CSignature, options: bytes, request_id: int) -> Any:
    return c.CPrepareRequest(
        session_handle=text(session, "session"),
        signature=names,
        options=c.CSpan.of(options, "options"),
        request_id=integer(request_id, "request_id"),
    )


def master_handle(master: object) -> Handle:
    """Checks a `master` argument."""
    if not isinstance(master, MasterBase):
        raise invalid(f"master must be a podlink.Master, not a {type(master).__name__}")
    return master._handle
