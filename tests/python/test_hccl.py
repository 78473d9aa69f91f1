"""The hccl fabric between real processes, on the stand-in for the vendor's library."""

import contextlib
import signal
import socket
import struct
import uuid

import numpy as np
import pytest
from helpers import TIMEOUT, Script, hccl_standin, run_script

import podlink
from podlink import Code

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


def link_request(operation, count, force=False):
    request = struct.pack("<IIQI", operation, count, TIMEOUT * 10**6, force)
    for i in range(count):
        local, remote = socket.inet_aton("127.0.0.2"), socket.inet_aton(f"127.0.1.{i}")
        request += struct.pack("<QQI4sH4sH", 7, 100 + i, 1, local, 0, remote, 7000)
    return request


def test_packed_requests_link_sixteen_peers_with_bare_messages():
    others = (
        "others = [podlink.Node(f'127.0.1.{i}:7000', 'hccl') for i in range(1, 16)]"  # kept open
    )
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


@pytest.mark.parametrize(
    ("options", "code", "text"),
    [
        ({"hccl_library": "/absent/libhccd.so"}, Code.FAILED_PRECONDITION, "/absent/libhccd.so"),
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
