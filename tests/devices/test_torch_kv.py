"""KV caches in real frameworks' tensors, beside real kernels."""

import os
import threading

import numpy as np
import pytest
from helpers import TIMEOUT, error_of, eventually, raises
from processes import Process

import podlink
from podlink import Code

pytestmark = pytest.mark.gpu

LAYERS, BLOCKS, BLOCK_SHAPE = 4, 256, (16, 8, 128)
ALL = range(BLOCKS)


@pytest.fixture
def torch():
    import torch

    return torch


def contents(seed, blocks=BLOCKS, dtype="bfloat16"):
    """Layers that are views at an offset into one tensor, as serving engines have them."""
    import torch

    generator = torch.Generator("cuda").manual_seed(seed)
    whole = torch.randn(1 + LAYERS, blocks, *BLOCK_SHAPE, device="cuda", generator=generator)
    return whole.to(getattr(torch, dtype))[1:]


def keep_busy(torch, seconds):
    torch.cuda._sleep(int(seconds * 2e9))


class Prefill:
    def __init__(self, fabric, allocator="", blocks=BLOCKS, dtype="bfloat16"):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
        self.node = podlink.Node("127.0.0.1:0", fabric, peer_timeout=TIMEOUT)
        self.kv = contents(2, blocks, dtype)
        self.cache = self.node.register_cache("kv", list(self.kv))

    def address(self):
        return self.node.address

    def write_late_and_hold(self, key, value):
        import torch

        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy(torch, 0.3)
            self.kv.fill_(value)
            self.node.hold(key, self.cache, ALL, TIMEOUT)

    def read_for_ever(self, address):
        peer, blocks = self.node.link(address), range(self.kv.shape[1])
        peer.pull("kv", blocks, self.cache, blocks).wait()

        def read():
            while True:
                peer.pull("kv", blocks, self.cache, blocks).wait()

        threading.Thread(target=read, daemon=True).start()


@pytest.fixture
def link(stack):
    def make(fabric, allocator="", blocks=BLOCKS, dtype="bfloat16", peer_timeout=TIMEOUT):
        far = stack.enter_context(Process(Prefill, fabric, allocator, blocks, dtype))
        node = stack.enter_context(podlink.Node("127.0.0.1:0", fabric, peer_timeout=peer_timeout))
        kv = contents(1, blocks, dtype)
        return far, node, node.link(far.call("address")), kv, node.register_cache("kv", list(kv))

    return make


def paths(node):
    return [source["path"] for source in node.stats()["caches"]["sources"]]


@pytest.mark.parametrize(
    ("fabric", "allocator", "dtype", "path"),
    [
        ("shm", "", "bfloat16", "direct"),
        ("shm", "expandable_segments:True", "float16", "streamed"),
        ("shm", "backend:cudaMallocAsync", "float32", "streamed"),
        ("tcp", "", "float8_e4m3fn", "streamed"),
    ],
)
def test_tensors_at_an_offset_in_another_process(torch, link, fabric, allocator, dtype, path):
    _, node, peer, kv, cache = link(fabric, allocator, dtype=dtype)
    order = torch.randperm(BLOCKS)
    peer.pull("kv", order, cache, ALL, TIMEOUT).wait()
    assert torch.equal(kv.view(torch.uint8), contents(2, dtype=dtype).view(torch.uint8)[:, order])
    assert (paths(node), cache.dtype) == ([path], dtype)


def test_both_sides_follow_the_current_stream(torch, link, fabric):
    far, _, peer, kv, cache = link(fabric)
    peer.pull("kv", [0], cache, [0], TIMEOUT).wait()
    far.call("write_late_and_hold", "r", 3.0)
    peer.pull_held("r", cache, ALL, TIMEOUT).wait()
    assert (kv == 3).all()
    for stream in torch.cuda.Stream(), torch.cuda.default_stream():
        with torch.cuda.stream(stream):
            keep_busy(torch, 0.3)
            kv.fill_(-1)
            peer.pull("kv", ALL, cache, ALL, TIMEOUT).wait()
        torch.cuda.synchronize()
        assert (kv == 3).all()


def test_nothing_writes_after_a_cancel_under_a_running_model(torch, link, fabric):
    blocks = range(8192)
    _, _, peer, kv, cache = link(fabric, blocks=len(blocks))
    peer.pull("kv", [0], cache, [0], TIMEOUT).wait()
    weights, model = torch.randn(8192, 8192, device="cuda").bfloat16(), torch.cuda.Stream()
    torch.cuda.synchronize()
    order, cut_short = np.random.default_rng(0).permutation(len(blocks)), 0
    for attempt in range(40):
        kv.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(model):
            for _ in range(20):
                weights @ weights
        pull = peer.pull("kv", order, cache, blocks, TIMEOUT)
        pull.done(attempt * (2e-5 if fabric == "shm" else 1e-3))
        assert pull.cancel()
        at_the_fence = kv.clone()
        torch.cuda.synchronize()
        assert torch.equal(kv, at_the_fence)
        cut_short += bool(kv.any() and not kv.flatten(2).any(2).all())
    assert cut_short, "no pull was cancelled half way"


def test_a_graph_is_captured_and_replayed_during_pulls(torch, link, fabric, background):
    _, _, peer, kv, cache = link(fabric)
    pulls, stop = [], threading.Event()

    def pull():
        while not stop.is_set():
            pulls.append(peer.pull("kv", ALL, cache, ALL, TIMEOUT).wait())

    pulling = background(pull)
    x, graph = torch.ones(1024, device="cuda"), torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            before = len(pulls)
            y = x * 2
            eventually(lambda: len(pulls) > before + 3 or pulling.done())
            with raises(Code.FAILED_PRECONDITION, "capturing a CUDA graph"):
                peer.pull("kv", ALL, cache, ALL)
    finally:
        stop.set()
    pulling.result(TIMEOUT)
    x.fill_(4)
    graph.replay()
    assert (y == 8).all() and torch.equal(kv, contents(2))


def test_an_exporter_is_killed_in_mid_pull(torch, link, background):
    blocks = range(8192)
    far, _, peer, kv, cache = link("shm", blocks=len(blocks), peer_timeout=4.0)
    want, pulls = contents(2, len(blocks)), []

    def pull():
        while True:
            kv.zero_()
            peer.pull("kv", blocks, cache, blocks, TIMEOUT).wait()
            pulls.append(torch.equal(kv, want))

    pulling = background(pull)
    eventually(lambda: len(pulls) > 10 or pulling.done())
    far.kill()
    assert error_of(pulling.result, TIMEOUT).code == Code.UNAVAILABLE
    assert all(pulls) and torch.equal(want, contents(2, len(blocks)))


def test_an_importer_is_killed_in_mid_pull(torch, link):
    far, node, _, kv, cache = link("shm", blocks=8192)
    far.call("read_for_ever", node.address)
    far.kill()
    cache.close()
    assert torch.equal(kv, contents(1, 8192))


def test_registered_memory_stays_where_it_is(torch, node):
    tensor = torch.ones(BLOCKS, 1024, device="cuda")
    address, cache = tensor.data_ptr(), node.register_cache("kv", [tensor])
    with pytest.raises(RuntimeError, match="registered as a podlink cache"):
        tensor.untyped_storage().resize_(0)
    assert tensor.data_ptr() == address and (tensor == 1).all()
    tensor.data = torch.zeros_like(tensor)
    with raises(Code.FAILED_PRECONDITION, "other memory"):
        node.hold("r", cache, [0])


def test_half_the_heads_go_into_a_head_major_view(torch, link, fabric):
    _, node, peer, _, _ = link(fabric)
    tokens, heads, content = BLOCK_SHAPE
    pages = torch.zeros(BLOCKS, LAYERS, heads // 2 + 1, tokens, content, device="cuda").bfloat16()
    views = pages[:, :, 1:].permute(1, 0, 3, 2, 4)
    cache, order = node.register_cache(None, list(views)), torch.randperm(BLOCKS)
    peer.pull("kv", order, cache, ALL, TIMEOUT, remote_slice=np.s_[:, heads // 2 :]).wait()
    assert torch.equal(views, contents(2)[:, order, :, heads // 2 :])
    assert not pages[:, :, 0].any()


def test_closing_gives_the_memory_back_to_torch(torch, node):
    before = torch.cuda.memory_allocated()
    cache = node.register_cache("kv", list(contents(1)))
    assert torch.cuda.memory_allocated() > before
    cache.close()
    assert torch.cuda.memory_allocated() == before


def test_cupy_arrays_follow_its_current_stream(torch, link):
    cupy = pytest.importorskip("cupy")
    _, node, peer, _, _ = link("shm", dtype="float32")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        kv = cupy.zeros((LAYERS, BLOCKS, *BLOCK_SHAPE), "float32")
        cache = node.register_cache(None, list(kv))
        peer.pull("kv", [0], cache, [0], TIMEOUT).wait()
        kv.fill(0)  # compiles it
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            keep_busy(torch, 0.3)
        kv.fill(-1)
        peer.pull("kv", ALL, cache, ALL, TIMEOUT).wait()
        assert np.array_equal(kv.get(), contents(2, dtype="float32").cpu().numpy())
