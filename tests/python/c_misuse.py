"""Calls every declared C function wrongly: python c_misuse.py WAY. It prints each call first.

Arguments are made up from the headers alone, so a new function is covered as soon as it is
declared. A live handle comes from whichever function gives one out, or else from RECIPES.
"""

import concurrent.futures
import contextlib
import ctypes
import faulthandler
import itertools
import mmap
import os
import queue
import re
import sys
import threading
import time
import types
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the shared helpers

import c_abi
from c_headers import FUNCTIONS, HANDLE_KINDS, SIZED_STRUCTS, sizes
from helpers import TIMEOUT, eventually

import podlink
from podlink import Code, dataset_serving
from podlink._ffi import native
from podlink._ffi.handle import fetch_json
from podlink._kv.arguments import transfer_options

LIBRARY = native.library()
# Enabled after loading, this makes a nil dereference in Go fatal, where it would be recovered.
faulthandler.enable()
LIBC = ctypes.CDLL(None)
WORD = ctypes.c_uint64
# Ignores its arguments and returns 0, so it serves as any callback.
DO_NOTHING = ctypes.cast(LIBC.sched_yield, ctypes.c_void_p).value

SERVER = podlink.Node()
THREADS = concurrent.futures.ThreadPoolExecutor(2)
# The fields of 64 bits that follow a pointer, but are not its length.
HANDLES = {"log", "owner"}
NAMES = (f"name{i}".encode() for i in itertools.count())


def running_call():
    """A call whose function goes on until the handle is released."""
    calls = queue.SimpleQueue()

    def function():
        calls.put(call := podlink.current_call())
        call.wait()

    def step():
        client = podlink.Master({"f": function}).client()
        with contextlib.suppress(podlink.Error):  # at exit
            client.run_step(client.create_session("n: f()"), targets="n")

    threading.Thread(target=step, daemon=True).start()
    return types.SimpleNamespace(_handle=WORD(calls.get()._value))


# Kinds that made-up arguments cannot produce. Each returns an object that has a _handle.
RECIPES = {
    "PodlinkCall": running_call,
    "PodlinkExposure": lambda: SERVER.expose(next(NAMES).decode(), print),
    "PodlinkReader": lambda: SERVER.read("name", SERVER.address),
}


def cache_entry():
    cache = podlink.CompilationCache(0)
    entry = cache.lookup(cache.compile_if_key_absent("key", lambda: b"program").uid)
    entry._handle._finalizer.detach()  # the test releases it
    return entry


def kv_cache():
    cache = SERVER.allocate_cache(next(NAMES).decode(), 1, (1,), "uint8")
    cache._handle._finalizer.detach()
    return cache


def transfer():
    made = SERVER.link(SERVER.address).pull("absent", [], kv_cache(), [])
    made._finalizer.detach()  # the test releases it
    return types.SimpleNamespace(_handle=types.SimpleNamespace(value=made._handle))


RECIPES.update(PodlinkEntryRef=cache_entry, PodlinkCache=kv_cache, PodlinkTransfer=transfer)


SERVER.serve_dataset("plain", lambda epoch, index: index, length=100)


def data_set():
    data = SERVER.dataset("plain", SERVER.address, timeout=TIMEOUT)
    data._handle._finalizer.detach()
    data.describe()
    return data


def data_set_pass():
    begun = iter(SERVER.dataset("plain", SERVER.address))
    begun._handle._finalizer.detach()
    return begun


def served_data_set():
    """One that no thread serves, with a reader's order and its key in the queue."""
    name, handle = next(NAMES), WORD()
    spec = dataset_serving._Spec(count=1, keyed=True)
    dataset_serving._serve(SERVER._handle, name, spec, handle)
    keyed = SERVER.dataset(name.decode(), SERVER.address, timeout=TIMEOUT).read(["key"])
    keyed._keys.supply(keyed._handle, TIMEOUT)
    eventually(lambda: fetch_json(dataset_serving._stats, handle)["queued"])
    return types.SimpleNamespace(_handle=handle, keyed=keyed)


def task():
    served, handle = served_data_set(), WORD()
    info = (WORD * 16)(sizes()["PodlinkTaskInfo"])
    wait, results = (WORD(TIMEOUT * 10**6), WORD(0)), (ctypes.byref(handle), info, None, None)
    assert LIBRARY.PodlinkServedDatasetNextTask(served._handle, *wait, *results) == Code.OK
    return types.SimpleNamespace(_handle=handle, served=served)


def keyed_pass():
    served = served_data_set()
    served.keyed._handle._finalizer.detach()
    return served.keyed


RECIPES.update(PodlinkDataset=data_set, PodlinkServedDataset=served_data_set, PodlinkTask=task)


def release(handle):
    return LIBRARY.PodlinkRelease(WORD(handle), None)


class Call:
    """One call of a function, with plausible arguments and handles of its own."""

    def __init__(self, function, making=()):
        self.function, self.making = function, making
        self.handles, self.kept = [], []
        self.arguments = [self.plausible(parameter) for parameter in function.parameters]

    def plausible(self, parameter):
        if parameter.is_handle:
            return self.live(
                "PodlinkCancellation" if parameter.type == "PodlinkHandle" else parameter.type
            )
        if parameter.is_callback:
            return DO_NOTHING
        if not parameter.stars:
            # A peer that other calls need must be made even on a busy machine.
            timeout_us = TIMEOUT * 10**6 if self.making[-1:] == ("PodlinkPeer",) else 20_000
            return {"timeout_us": timeout_us, "dtype": 1 | 8 << 8}.get(parameter.name, 1)
        room = ctypes.create_string_buffer(1 << 14)
        self.kept.append(room)
        if parameter.type in SIZED_STRUCTS:
            WORD.from_buffer(room).value = sizes()[parameter.type]
        elif (parameter.type, parameter.stars) == ("char", 1):
            is_address = parameter.name in ("address", "target")
            room.value = SERVER.address.encode() if is_address else next(NAMES)
        return ctypes.addressof(room)

    def live(self, kind):
        if kind in RECIPES:
            self.kept.append(RECIPES[kind]())
            self.handles.append(self.kept[-1]._handle.value)
            return self.handles[-1]
        for function in FUNCTIONS if kind not in self.making else ():
            for at, parameter in enumerate(function.parameters):
                if (parameter.type, parameter.stars) == (kind, 1):
                    maker = Call(function, (*self.making, kind))
                    maker.run()
                    self.kept.append(maker)
                    self.handles += maker.handles
                    if handle := WORD.from_address(maker.arguments[at]).value:
                        return handle
        return 0

    def run(self):
        """Returns the code, or None if the function reports none."""
        error, arguments = native.CError(), list(self.arguments)
        has_error = [p.name for p in self.function.parameters[-1:]] == ["error"]
        reports = has_error and self.function.result.type == "PodlinkCode"
        if has_error and arguments[-1]:
            arguments[-1] = ctypes.addressof(error)
        result = LIBRARY[self.function.name](*map(WORD, arguments))
        self.message = str(error.exception())
        assert "bug in podlink" not in self.message, self.message
        for parameter, address in zip(self.function.parameters, self.arguments, strict=True):
            if parameter.type in HANDLE_KINDS and parameter.stars == 1 and address:
                self.handles.append(WORD.from_address(address).value)
        return Code(result) if reports else None

    def finish(self, running):
        """Releases the handles, which must end the call if it is blocked."""
        for handle in reversed(self.handles):
            assert release(handle) in (Code.OK, Code.INVALID_ARGUMENT)
        return running.result(TIMEOUT)


def try_with(function, at, value, *, refused=False):
    print(function.name, function.parameters[at].name, hex(value), flush=True)
    call = Call(function)
    call.arguments[at] = value
    running = THREADS.submit(call.run)
    concurrent.futures.wait([running], TIMEOUT if refused else 0.1)
    code = call.finish(running)
    assert not refused or code in (None, Code.INVALID_ARGUMENT), code
    return call.message


def parameters(wanted):
    for function in FUNCTIONS:
        for at, parameter in enumerate(function.parameters):
            if wanted(parameter):
                yield function, at


def live(kind):
    call = Call(next(function for function in FUNCTIONS if not function.parameters))
    handle = call.live(kind)
    assert handle, f"made-up arguments give no {kind}; add it to RECIPES"
    return call, handle


def null_pointers():
    for function, at in parameters(lambda p: p.stars or p.is_callback):
        try_with(function, at, 0)


def extreme_numbers():
    # Only an absurd count can be told from one that matches the caller's memory.
    for function, at in parameters(lambda p: not (p.stars or p.is_callback or p.is_handle)):
        for value in (0, 2**63 + 2**31, 2**64 - 1):
            try_with(function, at, value)


def bad_handles():
    alive = {kind: live(kind) for kind in HANDLE_KINDS}
    for function, at in parameters(lambda p: p.is_handle):
        kind = function.parameters[at].type
        _keep, stale = live("PodlinkLog" if kind == "PodlinkHandle" else kind)
        assert release(stale) == Code.OK
        bad = [stale, stale ^ 1 << 23, 1, 2**64 - 1]
        if kind != "PodlinkHandle":
            bad.append(alive["PodlinkNode" if kind == "PodlinkLog" else "PodlinkLog"][1])
        for value in bad:
            try_with(function, at, value, refused=True)


def double_release():
    for kind in sorted(HANDLE_KINDS):
        print(kind, flush=True)
        _keep, handle = live(kind)
        assert [release(handle), release(handle)] == [Code.OK, Code.INVALID_ARGUMENT]


def end_of_memory():
    """The address of a page that cannot be touched, after one of zeros."""
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    end = ctypes.addressof(WORD.from_buffer(pages, mmap.PAGESIZE))
    assert LIBC.mprotect(WORD(end), WORD(mmap.PAGESIZE), 0) == 0
    return pages, end


def sized_parameters():
    return parameters(lambda p: p.type in SIZED_STRUCTS and p.stars == 1)


def short_struct_size():
    """The struct ends with its size field."""
    _keep, end = end_of_memory()
    size = WORD.from_address(end - 8)
    for function, at in sized_parameters():
        for size.value in (0, 8, 2**64 - 1):
            try_with(function, at, end - 8, refused=True)


def short_sizes(facts, struct):
    """Sizes below a struct's own, each with the field that it would spoil, if any."""
    fields = [
        (key.split(".")[1], *re.match(r"(\d+) \+(\d+), (.*)", fact).groups())
        for key, fact in facts.items()
        if key.startswith(f"field {struct}.")
    ]
    for (_, before, width, kind), (name, offset, size, next_kind) in itertools.pairwise(fields):
        is_length = kind.endswith("*") and next_kind == "unsigned long" and name not in HANDLES
        if int(before):
            yield int(before) + int(width), name if is_length else None
        if int(size) > 1:
            yield int(offset) + int(size) // 2, name


def first_fields():
    """An input may end after any field, and nothing past it is read. A result must be whole."""
    facts, released = c_abi.describe(), c_abi.recorded()
    _keep, end = end_of_memory()

    def answer(function, at, size):
        start = end - max(8, (size + 7) // 8 * 8)
        ctypes.memset(start, 0, end - start)
        WORD.from_address(start).value = size
        return try_with(function, at, start)

    unchecked = {function.parameters[at].type for function, at in sized_parameters()}
    for function, at in sized_parameters():
        parameter = function.parameters[at]
        if "struct_size" not in answer(function, at, 0):
            continue  # a made-up argument before it is refused
        unchecked.discard(parameter.type)
        for size, spoilt in short_sizes(facts, parameter.type):
            message = answer(function, at, size)
            if spoilt:
                assert "struct_size" in message and spoilt in message, (size, message)
            elif parameter.is_const:
                assert "struct_size" not in message, (size, message)
            elif size < int(released.get(f"least {parameter.type}", size + 1)):
                assert "a result needs all its fields" in message, (size, message)
    assert not unchecked, unchecked


def words(*values):
    return (ctypes.c_int64 * len(values))(*values)


def spoil_each_field(facts, struct, fields, use):
    """`use` gets an array of two structs that it accepts, and then with one field made wrong."""
    size = int(facts[f"struct {struct}"].split()[0])

    def code_with(changes):
        array = bytearray(2 * size)
        for index, (name, value) in [*itertools.product((0, 1), fields.items()), *changes]:
            offset, width = map(int, re.findall(r"\d+", facts[f"field {struct}.{name}"])[:2])
            value = value[index] if isinstance(value, tuple) else value
            number = value if isinstance(value, int) else ctypes.addressof(value)
            start = index * size + offset
            array[start : start + width] = (number % 256**width).to_bytes(width, sys.byteorder)
        error = native.CError()
        code = use((ctypes.c_char * len(array)).from_buffer(array), ctypes.byref(error))
        assert "bug in podlink" not in str(error.exception()), error.exception()
        assert changes or code == Code.OK, error.exception()
        return code

    code_with([])
    for key in [key for key in facts if key.startswith(f"field {struct}.")]:
        name, is_pointer = key.split(".")[1], facts[key].endswith("*")
        for value in [0] if is_pointer else [-1, 2**63 + 2**31, 2**62 + 2**30]:
            print(struct, name, hex(value), flush=True)
            if value or name in fields:
                assert code_with([(1, (name, value))]) != Code.OK


def fields_of_arrays():
    """Made-up arguments stop at a struct's first handle, so these start from ones that work."""
    facts, peer = c_abi.describe(), SERVER.link(SERVER.address, TIMEOUT)
    far, near = (SERVER.allocate_cache(name, 1, (2, 4), "uint8") for name in ("far", None))
    node, remote, blocks = SERVER._handle, peer._remote("far").value, (words(0), words(1))
    SERVER.hold("held", far, [0, 1], lease=10 * TIMEOUT)

    def waited(function, *before):
        def use(array, error):
            options, transfer = transfer_options(TIMEOUT, 0, keep=bool(before)), WORD()
            options.no_handle_if_done = False
            arguments = (array, WORD(2), ctypes.byref(options), ctypes.byref(transfer), error)
            code = function(node, *before, *arguments)
            return code or LIBRARY.PodlinkTransferWait(transfer, error)

        return use

    base = {"struct_size": sizes()["PodlinkTransferPart"], "local": near._handle.value}
    sliced = base | {"local_blocks": blocks, "local_block_count": 1}
    for side in "local", "remote":
        sliced |= {f"{side}_slice": words(1, 3, 1, 0), f"{side}_slice_count": 1}
    named = sliced | {"remote": remote, "remote_blocks": blocks, "remote_block_count": 1}
    ranged = base | {"remote": remote, "ranges": (words(0, 0, 1), words(0, 1, 1)), "range_count": 1}
    for function in LIBRARY.PodlinkPullParts, LIBRARY.PodlinkPushParts:
        for fields in named, ranged:
            spoil_each_field(facts, "PodlinkTransferPart", fields, waited(function))
    held = sliced | {"positions": blocks, "position_count": 1}
    pull_held = waited(LIBRARY.PodlinkPullHeldParts, peer._handle, b"held")
    spoil_each_field(facts, "PodlinkTransferPart", held, pull_held)

    def publish(array, error):
        return LIBRARY.PodlinkHoldPublishAll(
            node, next(NAMES), array, WORD(2), WORD(1), None, error
        )

    fields = {"cache": far._handle.value, "blocks": blocks, "count": 1}
    spoil_each_field(facts, "PodlinkHeldBlocks", fields, publish)


def close_racing_with_use():
    for function, at in parameters(lambda p: p.is_handle):
        print(function.name, function.parameters[at].name, flush=True)
        for delay in (0, 0, 0.0001, 0.001):
            call = Call(function)
            running = THREADS.submit(lambda call=call: [call.run() for _ in range(20)])
            time.sleep(delay)
            release(call.arguments[at])
            call.finish(running)


def readers_that_are_passes():
    """A pass over a data set has the handle and the functions of a feed's reader."""
    wanted = ("PodlinkReader", "PodlinkCancellationCreate")
    FUNCTIONS[:] = [function for function in FUNCTIONS if function.name.startswith(wanted)]
    for RECIPES["PodlinkReader"] in (data_set_pass, keyed_pass):
        null_pointers()
        extreme_numbers()
        close_racing_with_use()


def forked_child():
    calls = [Call(function) for function in FUNCTIONS]
    if (child := os.fork()) == 0:
        for call in calls:
            print(call.function.name, flush=True)
            if call.run() not in (None, Code.FAILED_PRECONDITION):
                os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    globals()[sys.argv[1]]()
