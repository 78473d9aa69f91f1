"""Pods within one process, as Python offers them."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import eventually, raises

import podlink
from podlink import Code


@pytest.fixture
def host():
    with podlink.Node() as node:
        yield node.host_pod(devices_per_host=[8, 4])


@pytest.fixture(params=["host", "auto", "shm", "tcp"])
def pod(request, host):
    if request.param == "host":
        yield host
    else:
        with podlink.Node(listen=None, fabric=request.param) as node:
            yield node.join_pod(host.address, 60)


def await_waiters(host, count):
    eventually(lambda: host.stats()["cache"]["waiting"] == count)


def test_eight_threads_cause_one_compilation_on_the_callers_thread(host, pod):
    compilers = []

    def ask(_):
        caller = threading.get_ident()

        def compile_fn():
            compilers.append(threading.get_ident() == caller)
            await_waiters(host, 7)
            return b"program"

        return pod.compile_if_absent("key", compile_fn)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, range(8))) == [b"program"] * 8
    assert compilers == [True]
    assert (pod.devices_per_host, pod.address) == ([8, 4], host.address)


def test_the_main_thread_compiles_itself_and_gets_its_own_bytes_back(pod):
    program = bytes(1000)

    def compile_fn():
        assert threading.current_thread() is threading.main_thread()
        return program

    assert pod.compile_if_absent("key", compile_fn) is program


@pytest.mark.parametrize(
    "result",
    [
        b"",
        bytearray(b"abc"),
        memoryview(b"abcdef")[1:3],
        memoryview(b"abcdef")[::-1],
        np.arange(6.0).reshape(2, 3).T,
        np.zeros((0, 3)),
    ],
    ids=["empty", "bytearray", "slice", "reversed", "transposed", "empty array"],
)
def test_anything_like_bytes_is_a_program(host, pod, result):
    want = memoryview(result).tobytes()
    for asker in (pod, pod, host):
        program = asker.compile_if_absent(b"\0|\xff", lambda: result)
        assert type(program) is bytes and program == want


def test_a_view_is_read_only_and_outlives_the_pod(host, pod):
    program = np.random.default_rng(0).bytes(5 << 20)
    host.compile_if_absent("key", lambda: program)
    view = pod.compile_if_absent_view("key", pytest.fail)
    with pytest.raises(TypeError):
        view[0] = 0
    pod.close()
    host.close()
    gc.collect()
    assert view.tobytes() == program


def test_the_compiler_and_its_waiters_get_the_same_error(host, pod):
    def compile_fn():
        waiter.append(threads.submit(host.compile_if_absent, "key", pytest.fail))
        await_waiters(host, 1)
        raise KeyError("fusion")

    waiter = []
    with ThreadPoolExecutor(1) as threads, raises(Code.UNKNOWN, "fusion") as caught:
        pod.compile_if_absent("key", compile_fn)
    assert caught.value.type == "KeyError" and type(caught.value.__cause__) is KeyError
    assert waiter[0].exception().args == caught.value.args
    assert pod.compile_if_absent("key", lambda: b"fixed") == b"fixed"


def test_a_timeout_bounds_the_wait_but_not_the_compiler(host, pod):
    def compile_fn():
        with ThreadPoolExecutor(1) as threads, raises(Code.DEADLINE_EXCEEDED, '"key"'):
            threads.submit(pod.compile_if_absent, "key", pytest.fail, 0.05).result()
        return b"slow"

    assert host.compile_if_absent("key", compile_fn, timeout=0.001) == b"slow"


def test_a_compiler_may_ask_for_other_keys_but_not_its_own(pod):
    nested = pod.compile_if_absent("outer", lambda: pod.compile_if_absent("inner", lambda: b"x"))
    assert nested == b"x"
    with raises(Code.FAILED_PRECONDITION, "the key that it is compiling"):
        pod.compile_if_absent("key", lambda: pod.compile_if_absent("key", bytes))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((7, bytes), "key must be a str or bytes"),
        (("k" * (2**20 + 1), bytes), "use a hash"),
        (("key", b"program"), "must be callable"),
        (("key", lambda: "text"), "must be bytes or like them, not str"),
        (("key", lambda: None), "not NoneType"),
        (("key", lambda: np.array([None])), "array of objects"),
        (("key", bytes, -1), "timeout"),
    ],
)
def test_bad_arguments_are_refused_and_leave_the_key_free(host, arguments, message):
    with raises(Code.INVALID_ARGUMENT, message):
        host.compile_if_absent(*arguments)
    assert host.compile_if_absent("key", lambda: b"x", timeout=0) == b"x"


@pytest.mark.parametrize("devices", [[], [-1], [2**31], 8, ["8"]])
def test_bad_device_counts_are_refused(devices):
    with podlink.Node() as node, raises(Code.INVALID_ARGUMENT, "device"):
        node.host_pod(devices)


def test_a_pod_is_hosted_until_it_is_closed_even_if_it_is_not_held():
    with podlink.Node() as node, podlink.Node() as other:
        with raises(Code.UNAVAILABLE, "no pod is hosted"):
            other.join_pod(node.address, timeout=1)
        node.host_pod([1]).close()
        node.host_pod([2], cache_bytes=0)
        gc.collect()
        with raises(Code.ALREADY_EXISTS):
            node.host_pod([3])
        pod = other.join_pod(node.address, 60)
        assert pod.devices_per_host == [2]
        assert [pod.compile_if_absent(key, lambda: b"xy") for key in "ab"] == [b"xy"] * 2

        stats = json.loads(json.dumps(node.stats()))
        assert stats["pod"]["pods"][0]["cache"]["entries"] == 1
        assert stats["metrics"]["counters"]["pod_compilations_total"] == 2
        assert stats["metrics"]["histograms"]["pod_compile_seconds"]["count"] == 2
