"""Calls podlink's four core functions through ctypes, with the standard library alone.

    python core_calls.py [path/to/libpodlink.so]

They are QueueRequest, OnRequestFinished, TaskRunnerGetNext and HandleLinkReq. docs/ctypes.md
explains the rules that the comments name.
"""

import array
import contextlib
import ctypes
import functools
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_void_p
from typing import Any

Handle = ctypes.c_uint64
OK, DEADLINE_EXCEEDED = 0, 4
FOREVER, UNKNOWN_CARDINALITY = -1, -2
INT = 0
UNLINK, LINK = 0, 1
MAX_LINK_ENTRIES = 16


class Error(ctypes.Structure):
    _fields_ = [("code", c_int32), ("type", c_char * 124), ("message", c_char * 3968)]


class Bytes(ctypes.Structure):
    _fields_ = [("data", c_char_p), ("size", c_size_t), ("owner", Handle)]


class Tensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("data_bytes", c_size_t),
        ("shape", POINTER(c_int64)),
        ("rank", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("owner", Handle),
        ("release", c_void_p),
        ("release_context", c_void_p),
    ]


class Batch(ctypes.Structure):
    _fields_ = [
        ("tensors", POINTER(Tensor)),
        ("count", c_size_t),
        ("structure", c_void_p),
        ("structure_bytes", c_size_t),
        ("owner", Handle),
        ("repeats_layout", c_bool),
    ]


class BatchList(ctypes.Structure):
    _fields_ = [("batches", POINTER(Batch)), ("count", c_size_t), ("owner", Handle)]


class NodeOptions(ctypes.Structure):
    """Options may stop after any field. The rest keep their defaults."""

    _fields_ = [("struct_size", c_size_t), ("listen", c_char_p)]


class GetElementResult(ctypes.Structure):
    """A result needs all its fields."""

    _fields_ = [
        ("struct_size", c_size_t),
        ("components", Batch),
        ("element_index", c_int64),
        ("end_of_sequence", c_bool),
        ("skip", c_bool),
    ]


ERROR, OUT = POINTER(Error), POINTER(Handle)
Respond = ctypes.CFUNCTYPE(None, POINTER(Tensor), c_bool, ERROR, c_void_p)
LINK_REQUEST = (Handle, c_char_p, c_size_t, POINTER(c_int32), c_int64)
RESULT = POINTER(GetElementResult)

# The result, then the arguments. Without these ctypes cuts a handle to 32 bits.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "QueueRequest": (c_bool, Handle, c_int64, c_int64, Respond, c_void_p),
    "OnRequestFinished": (None, Handle, c_int64, POINTER(Tensor), c_bool, ERROR),
    "TaskRunnerGetNext": (c_int32, Handle, c_void_p, RESULT, ERROR),
    "HandleLinkReq": (c_int32, *LINK_REQUEST),
    "PodlinkHandleLinkReq": (c_int32, *LINK_REQUEST, c_int64, ERROR, c_size_t, ERROR),
    "PodlinkTaskRunnerGetNextWithin": (c_int32, Handle, c_void_p, c_int64, Handle, RESULT, ERROR),
    "PodlinkResponseCacheCreate": (c_int32, c_void_p, OUT, ERROR),
    "PodlinkSourceCreate": (c_int32, c_int64, OUT, ERROR),
    "PodlinkSourcePut": (c_int32, Handle, POINTER(BatchList), c_int64, Handle, ERROR),
    "PodlinkSourceEnd": (c_int32, Handle, ERROR, ERROR),
    "TaskRunnerCreate": (c_int32, c_void_p, c_void_p, Handle, OUT, ERROR),
    "PodlinkNodeCreate": (c_int32, POINTER(NodeOptions), OUT, ERROR),
    "PodlinkNodeAddress": (c_int32, Handle, POINTER(Bytes), ERROR),
    "PodlinkRelease": (c_int32, Handle, ERROR),
}


@functools.cache
def library() -> ctypes.CDLL:
    """Loads on first use, since a child that is forked after loading cannot make calls."""
    loaded = ctypes.CDLL(sys.argv[1] if len(sys.argv) > 1 else "libpodlink.so.0")
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


class PodlinkError(Exception):
    def __init__(self, error: Error) -> None:
        super().__init__(error.message.decode(errors="replace"))
        self.code = error.code


def call(function: Callable[..., int], *arguments: Any) -> None:
    """Calls a function whose last argument is its error."""
    error = Error()
    if function(*arguments, error) != OK:
        raise PodlinkError(error)


@contextlib.contextmanager
def created(function: Callable[..., int], *arguments: Any) -> Iterator[Handle]:
    """A handle that is released by `with`, so before the interpreter shuts down."""
    handle = Handle()
    try:
        call(function, *arguments, handle)
        yield handle
    finally:
        library().PodlinkRelease(handle, None)


def to_tensor(numbers: list[int]) -> Tensor:
    """With no owner and no release function, the library copies it during the call."""
    data = (c_int64 * len(numbers))(*numbers)
    shape = (c_int64 * 1)(len(numbers))
    # A cast keeps the array alive, which its bare address would not.
    return Tensor(ctypes.cast(data, c_void_p), ctypes.sizeof(data), shape, 1, INT, 64)


def from_tensor(tensor: Tensor) -> list[int]:
    """A copy, since the memory is the library's."""
    return array.array("q", ctypes.string_at(tensor.data, tensor.data_bytes)).tolist()


def answer_a_request_once() -> None:
    lib = library()
    outcomes: list[list[int] | BaseException] = []

    def on_response(tensor: Any, _is_dead: bool, status: Any, _user_data: int) -> None:
        try:
            if status.contents.code != OK:
                raise PodlinkError(status.contents)
            outcomes.append(from_tensor(tensor.contents))
        except BaseException as failure:  # ctypes would print it and go on
            outcomes.append(failure)

    respond = Respond(on_response)  # this name keeps it alive until the cache is released
    with created(lib.PodlinkResponseCacheCreate, None) as cache:
        request_id, step_id = 2**40, 1
        for _ in range(2):
            duplicate = lib.QueueRequest(cache, request_id, step_id, respond, None)
            print("QueueRequest:", "a duplicate" if duplicate else "the first, so compute it")
        lib.OnRequestFinished(cache, request_id, to_tensor([4, 2]), False, None)

    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
        print("OnRequestFinished:", outcome)


def get_next(function: Callable[..., int], *arguments: Any) -> list[int] | None:
    """The one tensor of the next element, or None at the end."""
    result = GetElementResult(ctypes.sizeof(GetElementResult))
    try:
        call(function, *arguments, result)
        return None if result.end_of_sequence else from_tensor(result.components.tensors[0])
    finally:
        library().PodlinkRelease(result.components.owner, None)


def wait_for_next(runner: Handle) -> list[int] | None:
    """Waits in slices of 50 ms, since Ctrl-C is raised only between calls."""
    while True:
        try:
            return get_next(library().PodlinkTaskRunnerGetNextWithin, runner, None, 50_000, 0)
        except PodlinkError as error:
            if error.code != DEADLINE_EXCEEDED:
                raise


def read_a_task_runner() -> None:
    lib = library()
    # Python pushes its elements. An iterator would have the library's threads call Python, which
    # crashes an interpreter that is shutting down.
    with (
        created(lib.PodlinkSourceCreate, UNKNOWN_CARDINALITY) as source,
        created(lib.TaskRunnerCreate, None, None, source) as runner,
    ):
        # Many in one call, since each call must win the GIL back.
        tensors = [to_tensor([n, n * n]) for n in range(3)]
        batches = (Batch * len(tensors))(*(Batch(ctypes.pointer(one), 1) for one in tensors))
        call(lib.PodlinkSourcePut, source, BatchList(batches, len(batches)), FOREVER, 0)
        call(lib.PodlinkSourceEnd, source, None)

        print("TaskRunnerGetNext:", get_next(lib.TaskRunnerGetNext, runner, None))
        while (element := wait_for_next(runner)) is not None:
            print("PodlinkTaskRunnerGetNextWithin:", element)


def link_request(operation: int, remote_id: int, address: str) -> bytes:
    host, port = address.split(":")
    ip = socket.inet_aton(host)
    head = struct.pack("<IIQI", operation, 1, 60_000_000, 0)  # one entry, 60 s, not forced
    entry = struct.pack("<QQI", 7, remote_id, 1)  # our id, the peer's id, one device
    return head + entry + struct.pack("<4sH4sH", ip, 0, ip, int(port))


def link_two_nodes() -> None:
    lib = library()
    options = NodeOptions(ctypes.sizeof(NodeOptions), b"127.0.0.1:0")
    # A link request cannot wait in slices, so it runs on a thread while this one hears Ctrl-C.
    # Releasing the node ends the request, which is why the pool comes first and closes last.
    with (
        ThreadPoolExecutor(1) as pool,
        created(lib.PodlinkNodeCreate, options) as prompt,
        created(lib.PodlinkNodeCreate, None) as decoder,
    ):
        text = Bytes()
        call(lib.PodlinkNodeAddress, prompt, text)
        address = text.data.decode()
        lib.PodlinkRelease(text.owner, None)

        results = (c_int32 * MAX_LINK_ENTRIES)()
        for name, operation in (("link", LINK), ("unlink", UNLINK)):
            request = link_request(operation, 101, address)
            code = pool.submit(
                lib.HandleLinkReq, decoder, request, len(request), results, 0
            ).result()
            print(f"HandleLinkReq: {name} gave {code}, and its entry {results[0]}")

        # The link is gone, so this one fails.
        reasons = (Error * 1)()
        arguments = (decoder, request, len(request), results, 0, 0, reasons, len(reasons), None)
        pool.submit(lib.PodlinkHandleLinkReq, *arguments).result()
        print(f"PodlinkHandleLinkReq: {results[0]}, {reasons[0].message.decode()}")


if __name__ == "__main__":
    answer_a_request_once()
    read_a_task_runner()
    link_two_nodes()
