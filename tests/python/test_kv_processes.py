"""KV transfers with a peer in another process, which is frozen, killed or restricted."""

import asyncio
import contextlib

import pytest
from helpers import Script, error_of, eventually, run_script

import podlink
from podlink import Code

SHAPE, POISON = (512, 1 << 16), 0xEE
EVERYTHING = range(SHAPE[0])

PEER = f"""
import sys
import numpy as np
import podlink

node = podlink.Node(sys.argv[1], sys.argv[2], peer_timeout=60)
if sys.argv[3] == "registered":
    cache = node.register_cache("kv", [np.empty({SHAPE}, np.uint8)])
else:
    cache = node.allocate_cache("kv", 1, {SHAPE}, "uint8")
(data,) = cache.tensors
data.fill(1)
print(node.address, flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
"""


class Other(Script):
    """A process that serves a cache of ones, and evaluates expressions."""

    def __init__(self, fabric, kind, listen="127.0.0.1:0"):
        super().__init__(PEER, listen, fabric, kind)
        self.address = self.read_line()

    def __call__(self, expression):
        self.write_line(expression)
        return self.read_line()


class Scene:
    def __init__(self, fabric, kind, peer_timeout=60):
        self.fabric, self.kind, self.other = fabric, kind, Other(fabric, kind)
        self.node = podlink.Node(fabric=fabric, peer_timeout=peer_timeout)
        self.peer = self.node.link(self.other.address, 60)
        self.cache = self.node.allocate_cache("kv", 1, SHAPE, "uint8")
        (self.data,) = self.cache.tensors
        self.peer.open_cache("kv", 60)

    def pull(self, timeout=60, **options):
        return self.peer.pull("kv", EVERYTHING, self.cache, EVERYTHING, timeout, **options)

    def push(self, timeout=60, **options):
        return self.peer.push(self.cache, EVERYTHING, "kv", EVERYTHING, timeout, **options)

    def drain(self):
        """Returns once what was on the wire has arrived, by sending as much after it."""
        spare = self.node.allocate_cache(None, 1, SHAPE, "uint8")
        self.peer.pull("kv", EVERYTHING, spare, EVERYTHING, 60).wait()
        eventually(lambda: self.other("node.stats()['caches']['transfers']") == "0")

    def close(self):
        self.other.close()
        self.node.close()


@pytest.fixture(params=["shm allocated", "shm registered", "tcp allocated"])
def scene(request):
    with contextlib.closing(Scene(*request.param.split())) as made:
        yield made


def test_blocks_cross_processes_on_the_fastest_path(scene):
    scene.pull().wait()
    assert (scene.data == 1).all()
    scene.data.fill(2)
    scene.push(tag="done").wait()
    assert scene.other("node.next_cache_event(0).tag, bool((data == 2).all())") == "('done', True)"
    counters = scene.node.stats()["metrics"]["counters"]
    path = {"allocated": "mapped", "registered": "cross_process"}[scene.kind]
    if scene.fabric == "tcp" or counters["kv_fallbacks_total"]:
        path = "streamed"
    assert counters[f"kv_{path}_bytes_total"] == scene.data.nbytes


def cancel_in_asyncio(transfer):
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(transfer, 0.05))


@pytest.mark.parametrize("end", ["cancel", "time-out", "wait", "asyncio", "close"])
def test_a_pull_from_a_frozen_peer_is_fenced(end):
    with contextlib.closing(Scene("tcp", "allocated")) as scene:
        with scene.other.frozen():
            transfer = scene.pull(0.05 if end == "time-out" else 60)
            assert end == "time-out" or not transfer.done(0.05)
            {
                "cancel": transfer.cancel,
                "time-out": lambda: transfer.done(None),
                "wait": lambda: error_of(transfer.wait, timeout=0.01),
                "asyncio": lambda: cancel_in_asyncio(transfer),
                "close": scene.cache.close,
            }[end]()
            assert transfer.done() and transfer.fenced
            assert scene.other.address in str(error_of(transfer.wait))
            scene.data.fill(POISON)
        scene.drain()
        assert (scene.data == POISON).all()


def test_a_push_that_was_cancelled_while_the_peer_was_frozen_never_lands(scene):
    scene.data.fill(1)
    scene.push().wait()  # the peer now has all that it needs to read this cache by itself
    scene.data.fill(POISON)
    with scene.other.frozen():
        transfer = scene.push(tag="late")
        assert not transfer.done(0.5)
        assert not transfer.cancel()
    error = error_of(transfer.wait)
    assert error.code == Code.CANCELLED and "has not confirmed" in str(error)
    eventually(
        lambda: scene.other("node.stats()['metrics']['counters']['kv_receive_failed_total']") == "1"
    )
    assert scene.other("node.next_cache_event(0), bool((data == 1).all())") == "(None, True)"


@pytest.mark.parametrize("fabric", ["shm", "tcp"])
def test_a_dead_peer_is_named_and_its_next_incarnation_is_stale(fabric):
    with contextlib.closing(Scene(fabric, "allocated", peer_timeout=2)) as scene:
        scene.pull().wait()
        scene.other.close()
        scene.data.fill(0)
        error = error_of(scene.pull().wait)
        assert error.code == Code.UNAVAILABLE and scene.other.address in str(error)

        scene.other = Other(fabric, "allocated", scene.other.address)
        scene.node.link(scene.other.address, 60)
        eventually(lambda: "stale: the peer has restarted" in str(error_of(scene.pull().wait)))
        assert not scene.data.any()
        scene.peer.open_cache("kv", 60)
        scene.pull().wait()
        assert (scene.data == 1).all()


@pytest.mark.parametrize("fabric", ["shm", "tcp"])
def test_a_hold_is_released_when_the_decoder_that_claimed_it_is_killed(fabric):
    with contextlib.closing(Scene(fabric, "allocated", peer_timeout=2)) as scene:
        scene.node.hold("request", scene.cache, [3, 4], lease=600)
        assert scene.other(f"node.link({scene.node.address!r}, 60).claim('request', 60)") == "2"
        scene.other.kill()
        event = scene.node.next_cache_event(60)
        assert (event.key, event.reason) == ("request", "peer_died")
        assert f"pid {scene.other.pid}" in event.peer
        assert scene.node.next_cache_event(0) is None


# A filter like a container's, for this process and all its threads.
FORBID_PROCESS_VM_READV = """
import ctypes, platform, struct
number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
header = struct.pack("HP", len(rules), ctypes.addressof(program))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, word(1), word(0), word(0), word(0)) == 0 and prctl(22, word(2), header) == 0
"""


def test_a_forbidden_process_vm_readv_falls_back_and_says_so():
    other = Other("shm", "registered")
    script = f"""{FORBID_PROCESS_VM_READV}
import logging, time, podlink
heard = []
logging.getLogger("podlink").addFilter(heard.append)
node = podlink.Node(fabric="shm")
cache, peer = node.allocate_cache(None, 1, {SHAPE}, "uint8"), node.link({other.address!r}, 60)
for blocks in (range(100), [100]):
    peer.pull("kv", blocks, cache, blocks, 60).wait()
while not any("process_vm_readv" in record.getMessage() for record in heard):
    time.sleep(0.01)
print(cache.tensors[0].sum(), node.stats()["metrics"]["counters"]["kv_fallbacks_total"])
"""
    try:
        output = run_script(script)
    finally:
        other.close()
    assert output.split() == [str(101 * SHAPE[1]), "1"]
