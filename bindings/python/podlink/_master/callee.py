"""How the library calls Python's functions and executors.

A call in this process runs on its caller's thread. For any other, a thread of ours waits in the
library and is handed the callback, so Go's threads never enter Python.
"""

import contextlib
import ctypes
import functools
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterable
from ctypes import POINTER, c_int32, c_int64, c_void_p
from typing import Any, TypeVar

from podlink._ffi.blocking import FOREVER, on_main_thread, timed_out, wait
from podlink._ffi.handle import Handle
from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import HANDLE, CError, function, invalid, per_library, text
from podlink._ffi.threads import LIMIT_MESSAGE, Thread, block_signals, unblock_signals
from podlink._master.structs import CCallee, CFunction, CFunctionRequest, CSpan, CStepResult
from podlink._master.values import Copy, Loan, retain
from podlink.errors import Code, Error

_T = TypeVar("_T")

reply = function("PodlinkCallReply", HANDLE, c_void_p)
_wait = function("PodlinkCallWait", HANDLE, c_int64)
_time_left = function("PodlinkCallTimeLeft", HANDLE, POINTER(c_int64))
_create_dispatcher = function("PodlinkDispatcherCreate", POINTER(HANDLE))
_dispatch = function("PodlinkDispatcherRun", HANDLE, c_int64, HANDLE)
_spare_threads = function("PodlinkSpareThreads", POINTER(c_int64))

_LEAST_THREADS = 2
_SPARE_THREAD_MICROS = 30_000_000
_THREAD_TIMEOUT = 10
_RETRY_SECONDS = 0.1


class Call:
    """The call that a function or an executor is serving. Any thread may ask it."""

    def __init__(self, handle: int) -> None:
        self._value = handle

    def _reason(self, timeout_us: int) -> Error | None:
        try:
            _wait(self._value, timeout_us)
        except Error as error:
            if is_interrupt(error):
                raise
            over = error.code == Code.INVALID_ARGUMENT
            return Error(Code.CANCELLED, "the call is over") if over else error
        return None

    @property
    def cancelled(self) -> bool:
        """Whether the caller has cancelled, run out of time or gone, or the session has closed."""
        return self._reason(0) is not None

    def check(self) -> None:
        """Raises the Error that says why the call is cancelled, if it is."""
        if reason := self._reason(0):
            raise reason

    def wait(self, timeout: float | None = None) -> bool:
        """Sleeps until the call is cancelled or the time is up, and returns `cancelled`."""

        def attempt(timeout_us: int) -> None:
            if not self._reason(timeout_us):
                raise Error(Code.DEADLINE_EXCEEDED, "")

        try:
            wait(attempt, timeout)
        except Error as error:
            if not timed_out(error):
                raise
        return self.cancelled

    @property
    def time_left(self) -> float | None:
        """The seconds until the caller's deadline, or None if there is none."""
        left = c_int64()
        try:
            _time_left(self._value, left)
        except Error as error:  # the call is over
            if is_interrupt(error):
                raise
        return None if left.value == FOREVER else left.value / 1e6


class _Thread(threading.local):
    call = 0
    # The last exception of a callback, which cannot pass through the library.
    failure: BaseException | None = None
    # Set on a dispatcher's thread until it is handed a callback.
    waiting_in: "_Dispatcher | None" = None

    def take_waiting_in(self) -> "_Dispatcher | None":
        """Clears it in one step. The collector may run _forget at any point, even under a lock."""
        dispatcher: _Dispatcher | None = self.__dict__.pop("waiting_in", None)
        return dispatcher


_thread = _Thread()


def current_call() -> Call:
    """The call that the running function, or method of an executor, is serving."""
    if not _thread.call:
        raise Error(Code.FAILED_PRECONDITION, "current_call: this thread is not serving a call")
    return Call(_thread.call)


class _Dispatcher:
    """Always has a thread waiting, so that calls run side by side and may call one another.

    If no thread can start, the last waiting one delays its call until another is free. Later calls
    queue in the library meanwhile.
    """

    def __init__(self) -> None:
        self.handle = Handle.create(_create_dispatcher)
        self._changed = threading.Condition(threading.Lock())
        self._waiting = _LEAST_THREADS
        self._stuck_since: float | None = None
        try:
            for _ in range(_LEAST_THREADS):
                Thread("step", self._serve).start()
        except BaseException:
            self.handle.close()
            raise

    def _serve(self) -> None:
        while True:
            _thread.waiting_in, _thread.failure = self, None
            code = Code.OK
            try:
                _dispatch(self.handle, _SPARE_THREAD_MICROS, 0)
            except Error as error:
                code = error.code
            if not _thread.take_waiting_in():
                block_signals()
                with self._changed:
                    self._waiting += 1
                    self._stuck_since = None
                    self._changed.notify()
            if code != Code.OK:
                with self._changed:
                    if code != Code.DEADLINE_EXCEEDED or self._waiting > _LEAST_THREADS:
                        self._waiting -= 1
                        return

    def _add_thread(self) -> bool:
        spare = c_int64()
        _spare_threads(spare)
        if spare.value:
            with contextlib.suppress(RuntimeError):
                Thread("step", self._serve).start()
                self._waiting += 1
                self._stuck_since = None
                return True
        return False

    def stop_waiting(self) -> bool:
        """Finds another thread to wait in this one's place, and says whether that took time."""
        waited = False
        with self._changed:
            while self._waiting == 1 and not self._add_thread():
                self._stuck_since = self._stuck_since or time.monotonic()
                # The calls that have the threads may be waiting for this one.
                if time.monotonic() - self._stuck_since > _THREAD_TIMEOUT:
                    message = f"{LIMIT_MESSAGE}, and none has come free for {_THREAD_TIMEOUT}s"
                    raise Error(Code.RESOURCE_EXHAUSTED, message)
                self._changed.wait(_RETRY_SECONDS)
                waited = True
            self._waiting -= 1
        unblock_signals()
        return waited


def _stop_waiting() -> bool:
    """_Dispatcher.stop_waiting, if this thread waits in one."""
    if (dispatcher := _thread.take_waiting_in()) is None:
        return False
    try:
        return dispatcher.stop_waiting()
    except Error:
        _thread.waiting_in = dispatcher  # it still counts as waiting
        raise


_dispatcher = per_library(_Dispatcher)
_dispatcher_lock = threading.Lock()

# The Python object behind each callback's `context`, until the library destroys that.
_targets: dict[int, Any] = {}
_keys = itertools.count(1)

_Callback = ctypes.CFUNCTYPE(c_int32, c_void_p, HANDLE, c_void_p, POINTER(CError))


def _address(thunk: Any) -> int:
    """The address of a callback, which stays valid even while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thunk))
    return ctypes.cast(thunk, c_void_p).value or 0


def callback(request_type: Any, serve: Callable[[Any, int, Any], object]) -> int:
    """Makes a callback of master.h that runs serve(target, call, request)."""

    def enter(key: int, call: int, request: int, error: Any) -> int:
        outer = _thread.call
        try:
            if _stop_waiting():
                Call(call).check()  # its caller may have given up meanwhile
            _thread.call = call
            serve(_targets[key], call, request_type.from_address(request))
            return Code.OK
        except BaseException as failure:
            _thread.failure = failure
            error[0] = described = _describe(failure)
            return int(described.code)
        finally:
            _thread.call = outer

    return _address(_Callback(enter))


def _describe(failure: BaseException) -> CError:
    try:
        return CError.describing(failure)
    except Exception:  # its __str__ is broken
        return CError(Code.UNKNOWN, type(failure).__name__.encode()[:100], b"an exception")


def _forget(key: int) -> None:
    if _thread.waiting_in:  # the target's own clean-up may take long
        with contextlib.suppress(Error):
            _stop_waiting()
    del _targets[key]


_DESTROY = _address(ctypes.CFUNCTYPE(None, c_void_p)(_forget))


class Callees:
    """Registers the callback targets that one C call is given, and drops them if it fails."""

    def __init__(self) -> None:
        self._keys: list[int] = []

    def __enter__(self) -> "Callees":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, Exception):
            for key in self._keys:
                del _targets[key]

    def add(self, target: object) -> CCallee:
        with _dispatcher_lock:
            dispatcher = _dispatcher()
        self._keys.append(key := next(_keys))
        _targets[key] = target
        return CCallee(key, _DESTROY, dispatcher.handle.value)

    def function(self, name: str, target: Callable[..., Any]) -> CFunction:
        if not callable(target):
            raise invalid(f"function {name!r} must be callable, not a {type(target).__name__}")
        return CFunction(text(name, "a function's name"), _RUN_FUNCTION, self.add(target))


def reply_values(call: int, values: Iterable[Any], for_peer: bool, metadata: bytes = b"") -> None:
    result = CStepResult(metadata=CSpan.of(metadata, "metadata"))
    with Copy(values) if for_peer else Loan(values) as result.values:
        reply(call, ctypes.byref(result))


def _run_function(target: Callable[..., Any], call: int, request: CFunctionRequest) -> None:
    returned, count = target(*retain(request.inputs)), request.output_count
    if count > 1 and not isinstance(returned, (tuple, list)):
        raise invalid(
            f"the graph names {count} outputs, but the function returned one"
            f" {type(returned).__name__}; return a tuple"
        )
    if count:
        reply_values(call, returned if count > 1 else [returned], request.for_peer)


_RUN_FUNCTION = callback(CFunctionRequest, _run_function)


def call_directly(call: Callable[[], _T]) -> _T:
    """Makes a call whose callbacks run on this thread, and carries their exceptions across."""
    hook, main = sys.unraisablehook, on_main_thread()
    _thread.failure = None
    try:
        if main:
            sys.unraisablehook = functools.partial(_catch_interrupt, hook)
        result = call()
    except Error as error:
        if isinstance(_thread.failure, Exception):
            raise error from _thread.failure
        raise
    finally:
        if main:
            sys.unraisablehook = hook
        failure, _thread.failure = _thread.failure, None
        if failure is not None and is_interrupt(failure):
            raise failure from None
    return result


def _catch_interrupt(hook: Callable[[Any], object], unraisable: Any) -> None:
    """Catches an interrupt that came in the library, and is raised before a callback's `try`."""
    if not (on_main_thread() and is_interrupt(unraisable.exc_value)):
        hook(unraisable)
    else:
        _thread.failure = unraisable.exc_value


# Lets Python run its handlers while a call waits in the library behind another.
INTERRUPTED = _address(
    ctypes.CFUNCTYPE(ctypes.c_bool, c_void_p)(
        lambda _: _thread.failure is not None and is_interrupt(_thread.failure)
    )
)
