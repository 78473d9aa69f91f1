"""The hccl fabric between real processes, on the stand-in for the vendor's library."""

import contextlib
import ctypes
import mmap
import os
import shutil
import signal
import socket
import struct
import uuid

import numpy as np
import pytest
from helpers import TIMEOUT, Script, hccl_standin, run_script

import podlink
from podlink import Code
from podlink import llm_datadist as llm

UNLINK, LINK = 0, 1


@pytest.fixture(autouse=True)
def _private_network(monkeypatch, capfd):
    monkeypatch.setenv("PODLINK_HCCL_LIBRARY", hccl_standin())
    monkeypatch.setenv("HCCD_STANDIN_NETWORK", uuid.uuid4().hex)
    yield
    assert "misuse" not in capfd.readouterr().err


@contextlib.contextmanager
def peer_process(address, protocol="podlink", work=""):
    script = f"""
import sys, numpy as np, podlink
with podlink.Node({address!r}, "hccl", hccl_protocol={protocol!r}) as node:
    {work}
    print(flush=True)
    sys.stdin.read()
"""
    with Script(script) as process:
        assert process.stdout.readline()
        yield process


def open_node(**options):
    return podlink.Node("127.0.0.2:0", "hccl", hccl_protocol="podlink", **options)


def test_feed_from_two_workers_delivers_each_batch_once_across_cuts():
    addresses = ["127.0.0.3:7000", "127.0.0.4:7000"]
    serve = "node.serve('f', (np.full(1 + i * 997, i) for i in range({}, 400, 2)))"
    with (
        peer_process(addresses[0], work=serve.format(0)),
        peer_process(addresses[1], work=serve.format(1)),
        open_node() as node,
    ):
        peers = [node.link(address, TIMEOUT) for address in addresses]
        seen = []
        for batch in node.read("f", addresses, timeout=TIMEOUT):
            seen.append(int(batch[0]))
            assert np.array_equal(batch, np.full(1 + seen[-1] * 997, seen[-1]))
            if len(seen) % 90 == 0:
                peers[len(seen) // 90 % 2].reconnect()
        assert sorted(seen) == list(range(400))
        assert [peer.fabric for peer in peers] == ["hccl", "hccl"]
        assert sum(peer.stats()["reconnections"] for peer in peers) > 0


def test_scattered_blocks_are_pulled_and_pushed_back():
    address, shape = "127.0.0.3:7000", (300, 1024)
    source = np.arange(300 * 1024, dtype=np.int32).reshape(shape)
    work = f"c = node.register_cache('kv', [np.arange(300 * 1024, dtype='i4').reshape({shape})])"
    theirs, ours = np.random.default_rng(0).permutation(300), np.arange(300)
    with peer_process(address, work=work), open_node() as node:
        local = np.zeros(shape, np.int32)
        cache, peer = node.register_cache("kv", [local]), node.link(address, TIMEOUT)
        peer.pull("kv", theirs, cache, ours, timeout=TIMEOUT).wait()
        assert np.array_equal(local, source[theirs])
        local *= -1
        peer.push(cache, ours, "kv", theirs, timeout=TIMEOUT).wait()
        peer.pull("kv", ours, cache, ours, timeout=TIMEOUT).wait()
        assert np.array_equal(local, -source)


def test_registered_cache_gets_its_blocks_after_its_memory_was_mapped_anew():
    address, shape = "127.0.0.3:7000", (64, 16384)
    work = f"c = node.register_cache('kv', [np.full({shape}, 7, 'u1')])"
    local = np.frombuffer(mmap.mmap(-1, 64 * 16384), np.uint8).reshape(shape)
    start, size = ctypes.c_void_p(local.ctypes.data), ctypes.c_size_t(local.nbytes)
    fixed = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10
    with peer_process(address, work=work), open_node() as node:
        peer = node.link(address, TIMEOUT)
        for _ in range(2):
            assert not local.any()
            with node.register_cache(None, [local]) as cache:
                peer.pull("kv", range(32), cache, range(0, 64, 2), timeout=TIMEOUT).wait()
            assert (local[::2] == 7).all()
            ctypes.CDLL(None).mmap(start, size, mmap.PROT_READ | mmap.PROT_WRITE, fixed, -1, 0)


@contextlib.contextmanager
def datadist_node(role, cluster_id, listen=None):
    node = llm.LLMDataDist(role, cluster_id)
    node.init(llm.LLMConfig(0, listen, TIMEOUT * 1000).generate_options())
    yield node
    node.finalize()


def test_cache_gets_its_blocks_at_the_address_of_one_that_was_freed(monkeypatch):
    monkeypatch.setenv("PODLINK_FABRIC", "hccl")
    small, large = (llm.CacheDesc(1, (n, 4096), llm.DataType.DT_UINT8) for n in (2, 17_000))
    info, key = llm.LLMClusterInfo(), llm.BlocksCacheKey(1)
    info.remote_cluster_id = 1
    info.append_local_ip_info("127.0.0.2", 0)
    info.append_remote_ip_info("127.0.0.2", 7000)
    with (
        datadist_node(llm.LLMRole.PROMPT, 1, "127.0.0.2:7000") as prompt,
        datadist_node(llm.LLMRole.DECODER, 2) as decoder,
    ):
        decoder.link_clusters([info], TIMEOUT * 1000)
        [source] = prompt.kv_cache_manager.allocate_blocks_cache(small, key).arrays()
        caches, addresses = decoder.kv_cache_manager, []
        for value in range(1, 4):
            source[...] = value
            cache = caches.allocate_blocks_cache(large)
            addresses += cache.per_device_tensor_addrs[0]
            assert not cache.arrays()[0].any()
            caches.pull_blocks(key, cache, [0, 1], [0, 2])
            assert cache.arrays()[0][:3, 0].tolist() == [value, 0, value]
            caches.deallocate_cache(cache)
        assert len(set(addresses)) == 1


def test_killed_peer_is_named_and_its_successor_is_linked():
    address = "127.0.0.3:7000"
    with open_node(peer_timeout=2) as node:
        with peer_process(address) as old:
            peer = node.link(address, TIMEOUT)
            first_id = node.remote_stats(address, TIMEOUT)["cluster_id"]
            old.send_signal(signal.SIGKILL)
        with pytest.raises(podlink.Error, match=address):
            peer.check(TIMEOUT)
        with peer_process(address):
            stats = None
            while stats is None:
                # A call made before the restart is known fails, since it may have run.
                with contextlib.suppress(podlink.Error):
                    stats = node.remote_stats(address, TIMEOUT)
            assert stats["cluster_id"] != first_id


def link_request(operation, count, force=False, ip="127.0.0.2"):
    request = struct.pack("<IIQI", operation, count, TIMEOUT * 10**6, force)
    for i in range(count):
        local, remote = socket.inet_aton(ip), socket.inet_aton(f"127.0.1.{i}")
        request += struct.pack("<QQI4sH4sH", 7, 100 + i, 1, local, 0, remote, 7000)
    return request


def test_packed_requests_link_sixteen_peers_with_bare_messages(tmp_path):
    # A process has one IP, but each copy of the stand-in counts as a process.
    copies = {f"127.0.1.{i}:7000": str(tmp_path / f"{i}.so") for i in range(1, 16)}
    for path in copies.values():
        shutil.copy(os.environ["PODLINK_HCCL_LIBRARY"], path)
    others = f"kept = [podlink.Node(a, 'hccl', hccl_library=f) for a, f in {copies}.items()]"
    with (
        peer_process("127.0.1.0:7000", "datadist", others),
        podlink.Node(None, "hccl") as node,
    ):
        for force in (True, False):
            assert node.handle_link_request(link_request(LINK, 16)) == (0, [0] * 16)
            assert node.handle_check_link_request(struct.pack("<QQ", 115, TIMEOUT * 10**6)) == 0
            assert [link["traffic"]["sends"] for link in node.stats()["links"]].count(1) == 15
            assert node.handle_link_request(link_request(UNLINK, 16, force)) == (0, [0] * 16)
        with pytest.raises(podlink.Error, match='protocol to "podlink"'):
            node.link("127.0.1.0:7000", TIMEOUT)


def test_second_local_ip_is_refused_by_name_until_the_first_is_free():
    second = link_request(LINK, 1, ip="127.0.0.9")
    with (
        peer_process("127.0.1.0:7000", "datadist"),
        podlink.Node(None, "hccl") as node,
        podlink.Node(None, "hccl") as other,
    ):
        assert node.handle_link_request(link_request(LINK, 1)) == (0, [0])
        with pytest.raises(podlink.Error, match=r"127\.0\.0\.9.*127\.0\.0\.2") as refusal:
            podlink.Node("127.0.0.9:0", "hccl")
        assert refusal.value.code == Code.FAILED_PRECONDITION
        assert other.handle_link_request(second) == (0, [9])
        assert node.handle_link_request(link_request(UNLINK, 1)) == (0, [0])
        assert other.handle_link_request(second) == (0, [0])


@pytest.mark.parametrize(
    ("options", "code", "text"),
    [
        ({"hccl_library": "/absent/libhccd.so"}, Code.FAILED_PRECONDITION, "/absent/libhccd.so"),
        ({"hccl_library": "/absent/libhccd.so"}, Code.FAILED_PRECONDITION, "CANN 8.5.*tcp"),
        ({"hccl_library": "libm.so.6"}, Code.FAILED_PRECONDITION, "no symbol HcclRawOpen"),
        ({"hccl_protocol": "hixl"}, Code.INVALID_ARGUMENT, "unknown HCCL protocol"),
        ({"secret": "s"}, Code.INVALID_ARGUMENT, "no secret"),
        ({"listen": "192.0.2.1:7000"}, Code.FAILED_PRECONDITION, "no authentication"),
    ],
)
def test_node_that_cannot_work_does_not_open(options, code, text):
    with pytest.raises(podlink.Error, match=text) as refusal:
        podlink.Node(fabric="hccl", **options)
    assert refusal.value.code == code


def test_other_fabrics_never_load_the_library():
    script = """
import podlink
with podlink.Node() as a, podlink.Node(fabric="tcp") as b:
    b.link(a.address, 60)
    assert "libhccd" not in open("/proc/self/maps").read()
"""
    run_script(script)
