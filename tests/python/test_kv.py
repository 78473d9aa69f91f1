"""KV caches as Python shows them, between two nodes of one process."""

import asyncio
import gc
import json
import weakref

import ml_dtypes
import numpy as np
import pytest
from helpers import linked_nodes, raises

import podlink
from podlink import CacheEvent, Code


@pytest.fixture
def nodes(fabric):
    with linked_nodes(fabric) as made:
        yield made


def numbered(node, name, blocks=8, **options):
    cache = node.allocate_cache(name, tensors=2, shape=(blocks, 3), dtype="int32", **options)
    for layer, tensor in enumerate(cache.tensors):
        tensor[:] = np.arange(blocks)[:, None] + 1000 * layer
    return cache


def zeros(node, blocks=8):
    return node.register_cache(None, [np.zeros((blocks, 3), np.int32) for _ in range(2)])


def refused(call, code, *parts):
    with raises(code) as caught:
        call()
    assert all(part in str(caught.value) for part in parts), caught.value


@pytest.mark.parametrize(
    "blocks",
    [
        [6, 4, 2],
        (6, 4, 2),
        range(6, 0, -2),
        [np.int8(6), 4, 2],
        np.array([6, 4, 2], np.uint8),
        np.array([6, 4, 2], ">i8"),
        np.arange(7)[:0:-2],
    ],
)
def test_block_lists_come_in_any_integer_form(nodes, blocks):
    far, near, peer = nodes
    numbered(far, "kv")
    cache = zeros(near)
    peer.pull("kv", blocks, cache, [0, 1, 2]).wait()
    assert cache.tensors[1][:4, 0].tolist() == [1006, 1004, 1002, 0]


def test_a_hundred_thousand_scattered_blocks_move_in_one_call(nodes):
    far, near, peer = nodes
    served, cache = numbered(far, "kv", 200_000), zeros(near, 100_000)
    random = np.random.default_rng(1)
    there, here = random.permutation(200_000)[::2], random.permutation(100_000)
    peer.pull("kv", there, cache, here, timeout=60).wait()
    assert np.array_equal(cache.tensors[1][here, 2], there + 1000)
    cache.tensors[0][:] = -1
    peer.push(cache, here, "kv", there, timeout=60, layers=range(1), tag="é").wait()
    assert np.array_equal(np.flatnonzero(served.tensors[0][:, 0] < 0), np.sort(there))
    event = far.next_cache_event(0)
    assert (event.kind, event.cache, event.tag) == ("written", "kv", "é")
    assert near.address in event.peer
    assert far.next_cache_event(0.01) is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", np.float16, "bool"])
def test_types_that_numpy_lacks_travel_too(nodes, dtype):
    far, near, peer = nodes
    served = far.allocate_cache("kv", 1, (2, 4), dtype)
    np.asarray(served.tensors[0])[1] = 1
    own = np.zeros((2, 4), getattr(ml_dtypes, str(dtype), dtype))
    cache = near.register_cache("kv", [own])
    peer.pull("kv", [1], cache, [0]).wait()
    assert own.astype(float).sum(axis=1).tolist() == [4, 0]
    assert np.shares_memory(np.asarray(cache.tensors[0]), own)
    assert peer.open_cache("kv") == podlink.CacheInfo(1, (2, 4), own.dtype.name, False)
    assert (served.dtype, served.shape) == (own.dtype.name, (2, 4))


def test_mistakes_are_named(nodes):
    far, near, peer = nodes
    numbered(far, "kv", read_only=True)
    cache, bad = zeros(near), Code.INVALID_ARGUMENT

    def pull(remote=(0,), local=(0,), into=cache, name="kv", **options):
        return lambda: peer.pull(name, remote, into, local, **options).wait()

    refused(pull([0, 1]), bad, "remote_blocks has 2", "local_blocks has 1")
    refused(pull([0.5]), bad, "remote_blocks", "float64")
    refused(pull([True]), bad, "remote_blocks", "bool")
    refused(pull([[0]]), bad, "shape (1, 1)")
    refused(pull([2**70]), bad, "up to 64 bits")
    refused(pull(local=3), bad, "local_blocks must be a list")
    refused(pull(range(10**12)), bad, "the limit is")
    refused(pull(np.array([2**63], np.uint64)), Code.OUT_OF_RANGE, str(2**63))
    refused(pull([8]), Code.OUT_OF_RANGE, "source block 8", "8 blocks")
    refused(pull(layers=range(0)), bad, "layers")
    refused(pull(layers=range(3)), Code.OUT_OF_RANGE, "up to 3", "2 tensors")
    refused(pull(tag=""), bad, "tag is empty")
    refused(pull(timeout=-1.0), bad, "timeout")
    refused(pull(name="other"), Code.NOT_FOUND, '"other"', 'serves "kv"')
    refused(pull(into=cache.tensors), bad, "podlink.Cache")
    refused(pull(into=near.allocate_cache(None, 2, (8, 3), "float32")), bad, "int32", "float32")
    refused(lambda: peer.push(cache, [0], "kv", [0]).wait(), Code.PERMISSION_DENIED, "read-only")
    refused(lambda: far.allocate_cache("kv", 1, (1,), "int8"), Code.ALREADY_EXISTS, '"kv"')
    refused(lambda: far.allocate_cache("x", 1, (2**30, 2**15), "int8"), Code.RESOURCE_EXHAUSTED)
    refused(lambda: far.allocate_cache("x", 1, 8, "int8"), bad, "shape")
    refused(lambda: far.register_cache("x", np.zeros((2, 2))), bad, "[x]")
    refused(lambda: far.register_cache("x", [np.broadcast_to(0, (2, 4))]), bad, "broadcast")
    refused(lambda: far.register_cache("x", []), bad, "not 0")
    refused(lambda: near.hold("k", cache, [0], lease=0), bad, "lease")
    refused(lambda: near.hold("k", cache, [9]), Code.OUT_OF_RANGE, "held block 9")
    assert not cache.tensors[1].any()
    peer.pull("kv", [], cache, []).wait()
    peer.close()
    refused(pull(), bad, "closed")


def test_memory_that_cannot_be_written_is_only_a_source(nodes, tmp_path):
    far, near, peer = nodes
    np.save(tmp_path / "kv.npy", np.ones((2, 8, 3), np.int32))
    mapped = near.register_cache("kv", list(np.load(tmp_path / "kv.npy", mmap_mode="r")))
    served = numbered(far, "kv")
    refused(
        lambda: peer.pull("kv", [0], mapped, [0]), Code.FAILED_PRECONDITION, "cannot be written"
    )
    peer.push(mapped, [0], "kv", [5]).wait()
    assert served.tensors[1][5].tolist() == [1, 1, 1]


def test_holds_end_with_their_reason(nodes):
    far, near, peer = nodes
    served, cache = numbered(far, None), zeros(near)
    for key in ("pulled", "declined", "withdrawn"):
        far.hold(key, served, [5, 3], lease=600)
    assert peer.claim("pulled") == 2
    peer.pull_held("pulled", cache, [0, 1], layers=range(1), keep=True).wait()
    peer.pull_held("pulled", cache, [0, 1], layers=range(1, 2)).wait()
    assert [tensor[:2, 0].tolist() for tensor in cache.tensors] == [[5, 3], [1005, 1003]]
    peer.decline("declined")
    assert far.withdraw("withdrawn")
    far.hold("expired", served, [1], lease=0.001)
    events = [far.next_cache_event(60) for _ in range(4)]
    assert [event.reason for event in events] == [event.key for event in events]
    assert events[-1] == CacheEvent("released", None, key="expired", reason="expired")
    refused(peer.pull_held("expired", cache, [0]).wait, Code.ABORTED, "the hold expired")
    assert far.next_cache_event(0) is None
    assert json.loads(json.dumps(far.stats()))["metrics"]["counters"]["kv_holds_pulled_total"] == 1


def test_a_stale_cache_stays_stale_until_it_is_opened_again(nodes):
    far, near, peer = nodes
    first, cache = numbered(far, "kv"), zeros(near)
    peer.pull("kv", [1], cache, [1]).wait()
    first.close()
    numbered(far, "kv", 16)
    for _ in range(2):
        refused(lambda: peer.pull("kv", [2], cache, [2]).wait(), Code.FAILED_PRECONDITION, "stale")
    near.link(far.address).pull("kv", [3], cache, [3]).wait()
    assert peer.open_cache("kv").shape == (16, 3)
    peer.pull("kv", [15], cache, [4]).wait()
    assert cache.tensors[0][:5, 0].tolist() == [0, 1, 0, 3, 15]


def test_memory_lives_as_long_as_it_is_needed_and_no_longer():
    node, own = podlink.Node(), np.ones((4, 4))
    alive = weakref.ref(own)
    cache = node.register_cache("own", [own])
    kept = numbered(node, "kv").tensors[1]
    del own
    gc.collect()
    assert alive() is not None
    assert [served["name"] for served in node.stats()["caches"]["caches"]] == ["kv", "own"]
    node.close()
    assert cache.closed and alive() is None
    refused(lambda: cache.tensors, Code.FAILED_PRECONDITION, "closed")
    assert kept[7, 0] == 1007

    node = podlink.Node()
    numbered(node, "kv")
    alive = weakref.ref(node)
    del node
    gc.collect()
    assert alive() is None


def test_transfers_can_be_awaited(nodes):
    far, near, peer = nodes
    numbered(far, "kv", 2000)
    cache = zeros(near, 2000)

    async def main():
        transfers = [peer.pull("kv", [i], cache, [i], 60, tag=str(i)) for i in range(2000)]
        await asyncio.gather(*transfers, transfers[-1])
        with pytest.raises(podlink.Error, match="no cache of that name"):
            await peer.pull("other", [0], cache, [0])

    asyncio.run(main())
    assert np.array_equal(cache.tensors[0][:, 0], np.arange(2000))
    tags = [event.tag for event in iter(lambda: far.next_cache_event(0), None)]
    assert sorted(map(int, tags)) == list(range(2000))
