"""The compilation cache and the pod state with no node, as Python offers them."""

import json
import socket

import pytest
from helpers import raises, run_script

import podlink
from podlink import Code, CompilationCache, pod_state
from podlink.compilation_cache import Core, FetchTarget, Key, Program


@pytest.fixture(autouse=True)
def default_network():
    yield
    pod_state.configure()


def two_cores():
    return [b"zero", Core(Program(b"one", b"hlo", may_modify_variables=True), sharding=b"shard")]


def test_an_entry_is_described_and_looked_up():
    with CompilationCache(100) as cache:
        entry = cache.compile_if_key_absent("k", two_cores)
        assert entry[1:] == (["k:0", "k:1"], ["", "k:1"], [False, True], [b"", b"hlo"])
        assert cache.compile_if_key_absent(b"k", pytest.fail) == entry
        assert cache.get_keys_from_uid(entry.uid) == entry.proto_keys
        assert cache.lookup("k:0").get() == Program(b"zero")
        with cache.lookup(entry.uid, 1) as ref:
            program = ref.get()
            ref.to_sub_entry_ref(FetchTarget.SHARDING)
            assert ref.get().data == b"shard"
            ref.to_sub_entry_ref(FetchTarget.UNSHARDING)
            assert ref.get() is None
            with raises(Code.INVALID_ARGUMENT):
                ref.to_sub_entry_ref(0)
        with raises(Code.NOT_FOUND):
            cache.get_keys_from_uid(entry.uid ^ 1)
    assert program == Program(b"one", b"hlo", True) and program.data.readonly


def test_any_bytes_make_a_key_whose_proto_key_finds_it():
    cache = CompilationCache(100)
    (proto_key,) = cache.compile_if_key_absent(b"a|b|\0\xff", lambda: b"x").proto_keys
    assert cache.lookup(proto_key).get().data == b"x"


def test_references_keep_marked_entries():
    cache = CompilationCache(0)
    with cache.make_per_step_ref_holder() as holder:
        held = cache.compile_if_key_absent("held", lambda: b"1", holder).uid
        manual = cache.compile_if_key_absent("manual", lambda: b"2").uid
        with raises(Code.FAILED_PRECONDITION):
            cache.release(held)
        with raises(Code.INTERNAL):
            cache.mark_entry_for_eviction(manual)
        assert cache.stats()["marked_entries"] == 1
    with raises(Code.NOT_FOUND):
        cache.lookup(held)
    cache.release(manual)
    assert cache.stats()["entries"] == 1
    cache.mark_entry_for_eviction(manual)
    assert cache.stats()["evictions"] == 2


def test_a_fingerprint_is_computed_only_if_the_session_does_not_match():
    cache = CompilationCache(100)
    entry = cache.compile_if_key_absent(Key("p", "s", lambda: "f\0"), lambda: b"x")
    assert entry.proto_keys == ["p|s|f\0:0"]
    assert cache.compile_if_key_absent(Key("p", "s", pytest.fail), pytest.fail) == entry
    assert cache.compile_if_key_absent(Key("p", "other", lambda: b"f\0"), pytest.fail) == entry
    with raises(Code.UNKNOWN, "ZeroDivisionError"):
        cache.compile_if_key_absent(Key("p", "other", lambda: 1 / 0), pytest.fail)


def test_failures_are_not_cached():
    cache = CompilationCache(100)
    for compile_fn, code in [
        (lambda: 1 / 0, Code.UNKNOWN),
        (list, Code.INVALID_ARGUMENT),
        (lambda: [b"fine", None], Code.INVALID_ARGUMENT),
    ]:
        with raises(code):
            cache.compile_if_key_absent("k", compile_fn)
    cache.disable_compilation()
    with raises(Code.NOT_FOUND, "disabled"):
        cache.compile_if_key_absent("k", pytest.fail)
    with raises(Code.INVALID_ARGUMENT, "-1"):
        CompilationCache(-1)


def test_a_manager_has_references_of_its_own():
    with pod_state.ResourceMgr() as manager:
        with CompilationCache(100) as cache:
            cache.compile_if_key_absent("k", lambda: b"x")
            manager.create("cache", cache)
            with raises(Code.ALREADY_EXISTS):
                manager.create("cache", cache, "localhost")
        with raises(Code.NOT_FOUND):
            manager.lookup(pod_state.PodState, "cache")
        found = manager.lookup(CompilationCache, "cache")
        manager.delete(CompilationCache, "cache")
    assert found.lookup("k:0").get().data == b"x"


READER = """
import json, sys, podlink
client = podlink.pod_state.RpcLookup(sys.argv[1], 100)
programs = [client.lookup("k:0"), client.lookup(int(sys.argv[2]), 1, 2), client.lookup("k:1", 0, 3)]
print(json.dumps([program and bytes(program.data).decode() for program in programs]))
"""


def test_another_process_reads_the_cache_while_the_pod_state_lives():
    manager, cache = pod_state.ResourceMgr(), CompilationCache(100)
    uid = cache.compile_if_key_absent("k", two_cores).uid
    assert not pod_state.has_tpu_pod_state(manager) and not pod_state.has_tpu_pod_state(None)
    with raises(Code.FAILED_PRECONDITION):
        pod_state.get_tpu_pod_state(manager)
    with raises(Code.INTERNAL):
        pod_state.get_tpu_pod_state(None)

    address, port = pod_state.get_server_address_and_port()
    config = pod_state.construct_tpu_pod_state(manager, [8, 8], cache)
    assert config == {"server_address": f"127.0.0.1:{port}", "devices_per_host": [8, 8]}
    assert pod_state.has_tpu_pod_state(manager)
    with pod_state.get_tpu_pod_state(manager) as state:
        manager.delete(pod_state.PodState, pod_state.POD_STATE_RESOURCE_NAME)
        assert "Pod state" in state.debug_string()
        read = run_script(READER, address, uid)
        assert json.loads(read) == ["zero", "shard", None]
    socket.create_server(("127.0.0.1", port)).close()


def test_beyond_loopback_a_service_needs_a_secret(monkeypatch):
    monkeypatch.delenv("PODLINK_SECRET", raising=False)
    pod_state.configure(listen="0.0.0.0:0")
    with pod_state.ResourceMgr() as manager:
        with pytest.raises(podlink.Error, match="secret"):
            pod_state.construct_tpu_pod_state(manager, [1], CompilationCache(0))
        assert not pod_state.has_tpu_pod_state(manager)
    with raises(Code.INVALID_ARGUMENT, "unknown fabric"):
        pod_state.configure(fabric="pigeon")


def test_only_a_client_with_the_secret_is_served():
    cache = CompilationCache(100)
    cache.compile_if_key_absent("k", lambda: b"x")
    pod_state.configure(fabric="tcp", secret="right")
    with pod_state.CacheService(cache) as service:
        service.set_memory_quota(1)
        address = service.start()
        with pod_state.RpcLookup(address, 0) as client:
            assert client.lookup("k:0").data == b"x"
        pod_state.configure(fabric="tcp", secret="wrong")
        with pod_state.RpcLookup(address, 0) as client, raises(Code.UNAUTHENTICATED):
            client.lookup("k:0")
        assert service.shutdown(60)
    assert not pod_state.CacheService(cache).shutdown(0)


def test_a_client_reads_from_a_node_that_hosts_a_pod():
    with podlink.Node() as node:
        node.host_pod([1]).compile_if_absent("k", lambda: b"x")
        with pod_state.RpcLookup(node.address, 0) as client:
            assert client.lookup("k:0").data == b"x"
