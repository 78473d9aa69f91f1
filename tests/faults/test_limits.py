"""Past a limit the refusal is quick and small, and a peer that does not read causes no growth."""

import contextlib
import functools
import itertools
import os
import re
import resource
import struct
import time

import numpy as np
import pytest
import raw_peer
from helpers import TIMEOUT, counter, eventually
from hosts import LARGE, Host, assert_everything_works, start_host
from processes import Process, status_of
from raw_peer import prefix

import podlink

MEMORY_CAP = 1 << 30
# A refusal may take this much CPU time, which a busy machine does not stretch.
CPU_SECONDS = 2.0
GROWTH = 100 << 20


def cap_memory(host):
    """Allows MEMORY_CAP on top of the thread stacks and buffers that are mapped already."""
    cap = kilobytes(os.getpid(), "VmData") + MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))


def kilobytes(pid, field):
    return int(status_of(pid)[field].split()[0]) << 10


def cpu_seconds(host):
    return time.process_time()


@pytest.fixture
def host(stack):
    """A node under a cap on memory. It must still work when the test is over."""
    capped = stack.enter_context(Process(Host))
    capped.address = capped.call("open", fabric="tcp", peer_timeout=3600)
    capped.call("run", cap_memory)
    yield capped
    with podlink.Node(fabric="tcp") as node:
        assert_everything_works(node, capped.address)


@contextlib.contextmanager
def cheap(host, seconds=CPU_SECONDS, growth=GROWTH):
    peak, cpu = kilobytes(host.pid, "VmHWM"), host.call("run", cpu_seconds)
    yield
    assert host.call("run", cpu_seconds) - cpu < seconds
    assert kilobytes(host.pid, "VmHWM") - peak < growth


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


def first_batch(node, batch):
    node.serve("f", [batch])
    return next(node.read("f", node.address, connect_timeout=TIMEOUT))


def pull_blocks(node, count):
    cache = node.allocate_cache("kv", 1, (1, 1), "uint8")
    node.link(node.address, TIMEOUT).pull("kv", range(count), cache, range(count)).wait()


def many_holds(node):
    cache = node.allocate_cache(None, 1, (1, 1), "uint8")
    for key in range(65_537):
        node.hold(str(key), cache, [0], 3600)


def graph(node, text):
    podlink.Master().client().create_session(text)


def huge(size):
    return np.broadcast_to(np.uint8(0), size)


LONG = "n" * 1025
# What to try on a node, and the limit that the refusal must state.
EXCESSES = {
    "feed name": (lambda node: node.serve(LONG, []), "1024"),
    "trainer id": (lambda node: node.read("f", node.address, trainer=LONG), "1024"),
    "consumers": (lambda node: node.serve("f", [], consumers=2**40), "65536"),
    "workers": (lambda node: node.read("f", [node.address] * 65_537), "65536"),
    "nesting": (lambda node: first_batch(node, nested(100_000)), "32"),
    "arrays in a batch": (lambda node: first_batch(node, [np.zeros(1)] * 65_537), "65536"),
    "bytes in a batch": (lambda node: first_batch(node, huge(2**40)), "allocate|bytes"),
    "cache name": (lambda node: node.allocate_cache(LONG, 1, (1, 1), "uint8"), "1024"),
    "rank": (lambda node: node.allocate_cache("c", 1, (1,) * 65, "uint8"), "64"),
    "tensors": (lambda node: node.allocate_cache("c", 2**40, (1, 1), "uint8"), "65536"),
    "blocks": (lambda node: node.allocate_cache("c", 1, (2**31, 1), "uint8"), "2147483647"),
    "size that wraps": (lambda node: node.allocate_cache("c", 4, (4, 2**62), "int64"), "bytes"),
    "size beyond memory": (lambda node: node.allocate_cache("c", 1, (4, 2**42), "int8"), "bytes"),
    "block list": (lambda node: pull_blocks(node, 2**40), "1048576"),
    "holds": (many_holds, "65536"),
    "function name": (lambda node: node.expose("n" * 257, print), "256"),
    "graph": (lambda node: graph(node, " " * (2**24 + 1)), "16777216"),
    "key": (
        lambda node: node.join_pod(node.address).compile_if_absent(LONG * 1024, bytes),
        "1048576",
    ),
}


def exceed(host, name):
    EXCESSES[name][0](host.node)


@pytest.mark.parametrize("name", EXCESSES)
def test_an_excess_is_refused_cheaply_and_its_limit_is_stated(host, name):
    with cheap(host, seconds=10 if name == "holds" else CPU_SECONDS):
        with pytest.raises(podlink.Error) as caught:
            host.call("run", exceed, name)
    message = str(caught.value)
    assert any(word in message.replace(",", "") for word in EXCESSES[name][1].split("|")), message
    assert len(message) < 1000


def table(*sizes):
    return b"".join(struct.pack("<4Q", size, 0, 0, 0) for size in sizes) + bytes(4)


FRAMES = {
    "header": prefix(header_bytes=2**32 - 1),
    "buffers": prefix(buffers=2**32 - 1),
    "scatter": prefix(scatter_bytes=2**64 - 1),
    "sizes that wrap": prefix(buffers=2) + table(2**63, 2**63),
    "payload": prefix(buffers=2) + table(2**36, 1),
    "list": raw_peer.frame(struct.pack("<BQI", raw_peer.CALL, 1, 2**32 - 1)),
}


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_an_oversize_frame_ends_its_connection_before_any_allocation(host, frame):
    with cheap(host), raw_peer.link(host.address) as raw:
        raw.sendall(raw_peer.call(1, b"node.stats"))
        received = b""
        while b"uptime_seconds" not in received:
            received += raw.recv(1 << 16) or pytest.fail("a sound frame was refused")
        raw.sendall(frame)
        raw_peer.read_to_end(raw)


@pytest.mark.parametrize("method", [b"kv.find", b"kv.decline", b"master.list_devices"])
def test_a_peer_that_calls_but_never_reads_is_cut_off(host, method):
    with cheap(host, seconds=30, growth=3 * GROWTH), raw_peer.link(host.address) as raw:
        with pytest.raises(ConnectionError):
            for start in range(1, 10**7, 1000):
                raw.sendall(
                    b"".join(raw_peer.call(id, method) for id in range(start, start + 1000))
                )


def test_a_burst_of_requests_for_statistics_is_served_one_at_a_time(host):
    with raw_peer.link(host.address) as raw:
        raw.sendall(b"".join(raw_peer.call(id, b"node.stats") for id in range(1, 501)))
        received = bytearray()
        while received.count(b'"metrics"') < 500:
            received += raw.recv(1 << 24) or pytest.fail("the node hung up")
    assert max(map(int, re.findall(rb'"goroutines":(\d+)', received))) < 50


def allow_descriptors(host=None):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most


def test_unfinished_handshakes_are_limited_and_spare_existing_links(stack, host):
    if min(allow_descriptors(), host.call("run", allow_descriptors)) < 4096:
        pytest.skip("this needs 4,096 descriptors")
    node = stack.enter_context(podlink.Node(fabric="tcp", peer_timeout=3600))
    node.link(host.address, TIMEOUT)
    with cheap(host), contextlib.ExitStack() as sockets:
        for _ in range(1100):
            last = sockets.enter_context(raw_peer.connect(host.address))
        assert b"1024 handshakes are unfinished" in raw_peer.read_to_end(last)
        assert len(os.listdir(f"/proc/{host.pid}/fd")) < 1100
        assert_everything_works(node, host.address)


def test_links_are_limited(host):
    if min(allow_descriptors(), host.call("run", allow_descriptors)) < 8192:
        pytest.skip("this needs 8,192 descriptors")
    with cheap(host, seconds=20, growth=3 * GROWTH), contextlib.ExitStack() as sockets:
        links = [sockets.enter_context(raw_peer.link(host.address)) for _ in range(4096)]
        eventually(lambda: len(host.call("stats")["links"]) == len(links))
        with (
            podlink.Node(fabric="tcp") as node,
            pytest.raises(podlink.Error, match="4096") as caught,
        ):
            node.link(host.address, TIMEOUT)
        assert caught.value.code == podlink.Code.RESOURCE_EXHAUSTED
        for link in links:  # a farewell frees its place at once
            link.sendall(b"\4" + prefix()[1:] + bytes(4))
        eventually(lambda: not host.call("stats")["links"])


def serve_without_end(host, **options):
    host.feed = host.node.serve("f", itertools.repeat(LARGE), **options)


def produced(host):
    return host.feed.stats()["produced"]


def read_one(host, address, **options):
    host.reader = host.node.read("f", address, connect_timeout=TIMEOUT, **options)
    next(host.reader)


@pytest.mark.parametrize(
    ("serving", "reading"),
    [({}, {}), ({"consumers": 1}, {"consumer": 0}), ({"cache_bytes": 8 << 20}, {"trainer": "t"})],
    ids=["first-come", "coordinated", "cross-trainer"],
)
def test_a_stalled_reader_causes_back_pressure(stack, fabric, serving, reading):
    worker, trainer = (start_host(stack, fabric=fabric, peer_timeout=3600) for _ in range(2))
    with cheap(worker), cheap(trainer):
        worker.call("run", serve_without_end, **serving)
        trainer.call("run", read_one, worker.address, **reading)
        time.sleep(0.3)  # unchecked, the worker makes hundreds of batches in this time
        trainer.freeze()
        time.sleep(0.3)
        trainer.thaw()
    assert worker.call("run", produced) < 64
    assert counter(trainer.call("stats"), "rpc_received_bytes_total") < 32 * LARGE.nbytes
