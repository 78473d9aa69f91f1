"""The structs of podlink/master.h, and Python values to and from their fields."""

import ctypes
from collections.abc import Iterable
from ctypes import POINTER, c_bool, c_char_p, c_int64, c_size_t, c_uint64, c_void_p

from podlink._batch.encoding import CBatchList
from podlink._ffi.handle import copy_bytes
from podlink._ffi.native import HANDLE, Sized, invalid, text


class CSpan(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("size", c_size_t)]

    @classmethod
    def of(cls, value: bytes | str, name: str) -> "CSpan":
        if isinstance(value, str):
            value = value.encode(errors="replace")
        elif isinstance(value, (bytearray, memoryview)):
            value = bytes(value)
        elif not isinstance(value, bytes):
            raise invalid(f"{name} must be bytes or a str, not {type(value).__name__}")
        # A cast keeps its source alive, and so does a struct that holds the result.
        return cls(ctypes.cast(c_char_p(value), c_void_p), len(value)) if value else cls()

    def copy(self) -> bytes:
        return copy_bytes(self.data, self.size) if self.size else b""


def listed(names: Iterable[str] | str, what: str) -> list[str]:
    """One name stands for a list of it, not of its letters."""
    if isinstance(names, str):
        return [names]
    if not isinstance(names, Iterable):
        raise invalid(f"{what} must be a list of names, not {type(names).__name__}")
    return list(names)


def decoded(value: bytes | None) -> str:
    return (value or b"").decode(errors="surrogateescape")


class CNames(ctypes.Structure):
    _fields_ = [("names", POINTER(c_char_p)), ("count", c_size_t)]

    @classmethod
    def of(cls, names: Iterable[str] | str, what: str) -> "CNames":
        encoded = [text(name, f"a name in {what}") for name in listed(names, what)]
        return cls((c_char_p * len(encoded))(*encoded), len(encoded)) if encoded else cls()

    def copy(self) -> list[str]:
        return [decoded(self.names[i]) for i in range(self.count)]


class CSignature(ctypes.Structure):
    _fields_ = [("feeds", CNames), ("fetches", CNames), ("targets", CNames)]

    @classmethod
    def of(
        cls, feeds: Iterable[str], fetches: Iterable[str], targets: Iterable[str]
    ) -> "CSignature":
        return cls(
            CNames.of(feeds, "feeds"), CNames.of(fetches, "fetches"), CNames.of(targets, "targets")
        )


class CCallOptions(Sized):
    _fields_ = [
        ("timeout_us", c_int64),
        ("cancellation", HANDLE),
        ("interrupted", c_void_p),
        ("context", c_void_p),
    ]


class CCreateRequest(Sized):
    _fields_ = [
        ("graph_def", CSpan),
        ("config", CSpan),
        ("cluster", CSpan),
        ("device_filters", CNames),
        ("target", c_char_p),
    ]


class CCreateResponse(Sized):
    _fields_ = [("session_handle", c_char_p), ("graph_version", c_int64), ("owner", HANDLE)]


class CExtendRequest(Sized):
    _fields_ = [("session_handle", c_char_p), ("graph_def", CSpan), ("version", c_int64)]


class CNumber(Sized):
    """The response of ExtendSession or MakeCallable, or a PodlinkExecutorState."""

    _fields_ = [("value", c_int64)]


class CRunStepRequest(Sized):
    _fields_ = [
        ("session_handle", c_char_p),
        ("signature", CSignature),
        ("values", CBatchList),
        ("options", CSpan),
        ("partial_run_handle", c_char_p),
        ("request_id", c_int64),
    ]


class CStepResult(Sized):
    _fields_ = [("values", CBatchList), ("metadata", CSpan), ("owner", HANDLE)]


class CPrepareRequest(Sized):
    _fields_ = [
        ("session_handle", c_char_p),
        ("signature", CSignature),
        ("options", CSpan),
        ("request_id", c_int64),
    ]


class CSetupResponse(Sized):
    _fields_ = [("partial_run_handle", c_char_p), ("owner", HANDLE)]


class CRunCallableRequest(Sized):
    _fields_ = [
        ("session_handle", c_char_p),
        ("handle", c_int64),
        ("values", CBatchList),
        ("request_id", c_int64),
    ]


class CReleaseCallableRequest(Sized):
    _fields_ = [("session_handle", c_char_p), ("handle", c_int64)]


class CResetRequest(Sized):
    _fields_ = [("containers", CNames), ("device_filters", CNames)]


class CDevice(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("type", c_char_p), ("memory_bytes", c_int64)]


class CDevices(Sized):
    _fields_ = [
        ("local_devices", POINTER(CDevice)),
        ("local_count", c_size_t),
        ("remote_devices", POINTER(CDevice)),
        ("remote_count", c_size_t),
        ("owner", HANDLE),
    ]


class CCallee(ctypes.Structure):
    _fields_ = [("context", c_void_p), ("destroy", c_void_p), ("dispatcher", HANDLE)]


class CFunctionRequest(Sized):
    _fields_ = [
        ("step_id", c_uint64),
        ("inputs", CBatchList),
        ("output_count", c_int64),
        ("for_peer", c_bool),
    ]


class CFunction(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("run", c_void_p), ("callee", CCallee)]


class CGraphRequest(Sized):
    _fields_ = [("graph", c_size_t), ("graph_def", CSpan), ("signature", CSignature)]


class CStepRequest(Sized):
    _fields_ = [
        ("graph", c_size_t),
        ("plan", c_size_t),
        ("step_id", c_uint64),
        ("signature", CSignature),
        ("values", CBatchList),
        ("options", CSpan),
        ("partial", c_bool),
        ("for_peer", c_bool),
    ]


class CExecutor(Sized):
    _fields_ = [
        ("callee", CCallee),
        ("open", c_void_p),
        ("extend", c_void_p),
        ("plan", c_void_p),
        ("run", c_void_p),
        ("check_part", c_void_p),
        ("end_step", c_void_p),
        ("close", c_void_p),
        ("list_devices", c_void_p),
        ("reset", c_void_p),
    ]


class CMasterOptions(Sized):
    _fields_ = [
        ("executor", POINTER(CExecutor)),
        ("functions", POINTER(CFunction)),
        ("function_count", c_size_t),
        ("session_gc_us", c_int64),
    ]
