"""TensorFlow's response cache: a request that is retried is still computed only once."""

import ctypes
import functools
import itertools
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from podlink._batch.decoding import decode_tensors
from podlink._batch.encoding import CTensor, describe_tensor
from podlink._ffi.blocking import micros
from podlink._ffi.handle import Handle, Resource, fetch_into
from podlink._ffi.interrupts import is_interrupt, on_main_thread
from podlink._ffi.native import (
    HANDLE,
    CError,
    Declaration,
    Sized,
    function,
    integer,
    invalid,
    raw_function,
    text,
)
from podlink.errors import Error

Callback = Callable[[Any, bool, Error | None], object]


class _Options(Sized):
    _fields_ = [("max_bytes", ctypes.c_int64), ("max_age_us", ctypes.c_int64)]


_STATS = ("size", "bytes", "hits", "evictions")


class _Stats(Sized):
    _fields_ = [(name, ctypes.c_int64) for name in _STATS]


_ID, _TOKEN = ctypes.c_int64, ctypes.c_uint64
_TENSOR, _STATUS = ctypes.POINTER(CTensor), ctypes.POINTER(CError)
_CCallback = ctypes.CFUNCTYPE(None, _TENSOR, ctypes.c_bool, _STATUS, ctypes.c_void_p)

_create = function("PodlinkResponseCacheCreate", ctypes.POINTER(_Options), ctypes.POINTER(HANDLE))
_queue = Declaration("PodlinkQueueRequest", _TOKEN, HANDLE, _ID, _ID, _CCallback, ctypes.c_void_p)
_finish = function("PodlinkFinishRequest", HANDLE, _ID, _TOKEN, _TENSOR, ctypes.c_bool, _STATUS)
_erase = function("EraseRequestId", HANDLE, _ID)
_clean = function("CleanEntriesForStep", HANDLE, _ID)
_stats = function("PodlinkResponseCacheGetStats", HANDLE, ctypes.POINTER(_Stats))
_retain = function("PodlinkTensorHold", _TENSOR, _TENSOR)
_create_recent = function(
    "PodlinkRecentRequestIdsCreate", ctypes.c_int64, ctypes.c_int32, ctypes.POINTER(HANDLE)
)
_track_unique = function("TrackUnique", HANDLE, _ID, ctypes.c_char_p)
_unique_request_id = raw_function("GetUniqueRequestId", _ID)
_ping = function("PodlinkPing")

_callbacks: dict[int, Callback] = {}
_keys = itertools.count(1)

_Answers = dict[int, tuple[Any, bool, Error | None]]


class _Call(threading.local):
    """Where the library's answers wait until it has returned, by the key of their callback."""

    answers: _Answers | None = None


_call = _Call()


def _retained_array(borrowed: Any) -> Any:
    fetch_into(retained := CTensor(), _retain, borrowed)
    (array,) = decode_tensors([retained], retained.owner)
    if isinstance(array, np.ndarray):
        array.flags.writeable = False
    return array


def _record_answer(tensor: Any, is_dead: bool, status: Any, key: int) -> None:
    error = status.contents.exception() if status.contents.code else None
    answer = (_retained_array(tensor) if tensor else None, is_dead, error)
    if _call.answers is None:  # the cache is being collected
        _callbacks.pop(key)(*answer)
    else:
        _call.answers[key] = answer


_RECORD_ANSWER = _CCallback(_record_answer)


def _record_after_interrupt(failures: list[BaseException], hook: Any, unraisable: Any) -> None:
    """Runs _record_answer again if an interrupt ended it. ctypes reports that to this hook."""
    frame = unraisable.exc_traceback and unraisable.exc_traceback.tb_frame
    if frame and frame.f_code is _record_answer.__code__ and on_main_thread():
        failures.append(unraisable.exc_value)
        _record_answer(*map(frame.f_locals.get, ("tensor", "is_dead", "status", "key")))
    else:
        hook(unraisable)


def _call_and_answer(call: Callable[[], object]) -> None:
    """Makes a call, runs all the callbacks that it triggers, and raises the first exception."""
    answers: _Answers = {}
    failures: list[BaseException] = []
    outer, hook, main = _call.answers, sys.unraisablehook, on_main_thread()
    try:
        try:
            _call.answers = answers
            if main:
                sys.unraisablehook = functools.partial(_record_after_interrupt, failures, hook)
            call()
        finally:
            _call.answers = outer
            if main:
                sys.unraisablehook = hook
        _run_callbacks(answers, failures)
    except BaseException as failure:
        failures.append(failure)
        _run_callbacks(answers, failures)
    if failures:
        raise next(filter(is_interrupt, failures), failures[0])


def _run_callbacks(answers: _Answers, failures: list[BaseException]) -> None:
    for key in list(answers):
        callback, answer = _callbacks[key], answers[key]
        del _callbacks[key], answers[key]
        try:
            callback(*answer)
        except BaseException as failure:
            failures.append(failure)


class ResponseCache(Resource):
    """The first request with an id does the work, and every duplicate gets the same answer.

    Each callback runs exactly once, as callback(tensor, is_dead, error), on the thread of the call
    that triggers it. If callbacks raise, the rest still run, and that call raises the first
    exception. `max_bytes` and `max_age` limit the finished entries, of which the oldest go first.
    """

    def __init__(self, *, max_bytes: int | None = None, max_age: float | None = None) -> None:
        if (max_age_us := micros(max_age, "max_age")) == 0:
            raise invalid("max_age is 0, but must be positive, or None for no limit")
        options = _Options(max_age_us=max(0, max_age_us))
        if max_bytes is not None:
            options.max_bytes = integer(max_bytes, "max_bytes", 1)
        self._handle = Handle.create(_create, options)

    def queue_request(self, request_id: int, step_id: int, callback: Callback) -> bool:
        """Has callback receive the response, and returns True for a duplicate.

        Otherwise the caller must compute the response and pass it to on_request_finished.
        """
        return self.claim(request_id, step_id, callback) is None

    def claim(self, request_id: int, step_id: int, callback: Callback) -> int | None:
        """queue_request that returns None for a duplicate, and otherwise a token.

        With the token, on_request_finished cannot answer a later request that reuses the id.
        """
        ids = integer(request_id, "request_id"), integer(step_id, "step_id")
        if not callable(callback):
            raise invalid(f"callback must be callable, not a {type(callback).__name__}")
        key = next(_keys)
        _callbacks[key] = callback
        tokens: list[int] = []
        calls = itertools.starmap(_queue.bound, [(self._handle, *ids, _RECORD_ANSWER, key)])
        try:
            _call_and_answer(lambda: tokens.extend(calls))  # stores the token before any interrupt
            return tokens[0] or None
        except BaseException:
            if not tokens:
                del _callbacks[key]
            elif tokens[0]:  # the caller will not compute the response, so nobody may wait for it
                self.erase_request_id(request_id)
            raise

    def on_request_finished(
        self,
        request_id: int,
        tensor: Any = None,
        is_dead: bool = False,
        error: BaseException | None = None,
        *,
        token: int | None = None,
    ) -> None:
        """Stores a copy of the response, and runs the request's callbacks in order of arrival.

        They share that copy, read-only. Only the first response to an active request counts. One
        that is refused is answered with the refusal, so that no duplicate waits for ever.
        """
        request = integer(request_id, "request_id"), integer(token or 0, "token", 0, 2**64 - 1)
        try:
            described = _describe(tensor, error)
        except Error as refusal:
            if not is_interrupt(refusal):
                status = CError.describing(refusal)
                _call_and_answer(lambda: _finish(self._handle, *request, None, False, status))
            raise
        _call_and_answer(
            lambda: _finish(self._handle, *request, described[0], is_dead, described[1])
        )

    def erase_request_id(self, request_id: int) -> None:
        """Forgets a request. If it has not finished, its callbacks get ABORTED."""
        _call_and_answer(lambda: _erase(self._handle, integer(request_id, "request_id")))

    def clean_entries_for_step(self, step_id: int) -> None:
        """Erases every request that was first queued with the step."""
        _call_and_answer(lambda: _clean(self._handle, integer(step_id, "step_id")))

    def size(self) -> int:
        """The number of entries, active or finished."""
        return self.stats()["size"]

    def stats(self) -> dict[str, int]:
        """The size, the bytes stored, and the hits and evictions so far."""
        stats = _Stats()
        _stats(self._handle, stats)
        return {name: getattr(stats, name) for name in _STATS}

    def close(self) -> None:
        """Erases every request. Closing again does nothing."""
        _call_and_answer(super().close)


def _describe(tensor: Any, error: BaseException | None) -> tuple[CTensor | None, CError | None]:
    if error is not None and not isinstance(error, BaseException):
        raise invalid(f"error must be an exception or None, not a {type(error).__name__}")
    if isinstance(tensor, (int, float, complex, np.generic)):
        tensor = np.asarray(tensor)
    return (
        None if tensor is None else describe_tensor(tensor),
        None if error is None else CError.describing(error),
    )


class RecentRequestIds(Resource):
    """Remembers the last ids it accepted, to refuse a duplicate whose response has been erased."""

    def __init__(self, num_tracked_request_ids: int, num_shards: int = 1) -> None:
        self._handle = Handle.create(
            _create_recent,
            integer(num_tracked_request_ids, "num_tracked_request_ids"),
            integer(num_shards, "num_shards", 1, 2**31 - 1),
        )

    def track_unique(self, request_id: int, method_name: str = "") -> None:
        """Remembers an id, or raises ABORTED if it does already. Id 0 always passes."""
        _track_unique(
            self._handle, integer(request_id, "request_id"), text(method_name, "method_name")
        )


def unique_request_id() -> int:
    """An id that is not 0 and that this process has not been given before."""
    if not (request_id := int(_unique_request_id())):
        _ping()  # raises the reason
    return request_id
