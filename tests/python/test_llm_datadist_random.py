"""Random operations of cache-manager mode, from several threads, against a model in NumPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from datadist import (
    OK,
    POOL,
    Layers,
    described,
    device_ip,
    dial,
    fails,
    host_ip,
    noise,
    open_manager,
    register_blocks,
)
from datadist import plain_environment as plain_environment
from helpers import free_port
from numpy.testing import assert_array_equal
from processes import Process

from podlink.llm_datadist import (
    BlocksCacheKey,
    CacheKey,
    CacheKeyByIdAndIndex,
    LLMStatusCode,
    TransferConfig,
    TransferWithCacheKeyConfig,
)

THREADS, STEPS, LAYERS, BLOCKS = 3, 60, 3, 8


def content(seed, block_bytes):
    return noise(seed, 2 * LAYERS, BLOCKS, block_bytes, dtype="uint8")


class Owner:
    """The peer. Its caches have the model id of the thread that uses them."""

    def __init__(self, port, **options):
        self.node = open_manager(1, listen_ip_info=f"{device_ip(1)}:{port}", **options)
        self.caches, self.paged = self.node.cache_manager, {}

    def renew(self, model, seed, block_bytes):
        if model in self.paged:
            cache, tensors = self.paged[model]
            self.caches.unregister_cache(cache.cache_id)
            tensors[...] = 0
        tensors = content(seed, block_bytes)
        self.paged[model] = (cache := register_blocks(self.node, tensors, model)), tensors
        return cache.tensor_addrs

    def read(self, model):
        return self.paged[model][1]

    def offer(self, model, seed, row_bytes, row):
        """Only the key of that row keeps the cache."""
        tensors, keys = content(seed, row_bytes), [CacheKey(1)] * row + [CacheKey(1, 0, model)]
        cache = self.caches.allocate_cache(described(tensors)[0], keys)
        for array, values in zip(cache.arrays(), tensors, strict=True):
            array[...] = values
        self.caches.deallocate_cache(cache)
        return cache.cache_id

    def withdraw(self, model):
        self.caches.remove_cache_key(CacheKey(1, 0, model))


def tensors_of(layers):
    return slice(2 * layers.start, 2 * layers.stop)


class Walk:
    """One thread's operations. `near` and `far` are what the two paged caches should hold."""

    def __init__(self, node, ask, model, direct):
        self.caches, self.ask, self.model, self.direct = node.cache_manager, ask, model, direct
        self.rng, self.key = np.random.default_rng(model), BlocksCacheKey(1, model)
        self.block_bytes = [1, 1000, 40_000][model % 3]
        self.tensors = content(self.seed(), self.block_bytes)
        self.cache, self.near = register_blocks(node, self.tensors, model), self.tensors.copy()
        self.renew()

    def seed(self):
        return int(self.rng.integers(2**32))

    def choose(self):
        """Source and destination blocks, and source and destination layers."""
        count, depth = self.rng.integers(1, [BLOCKS + 1, LAYERS + 1])
        firsts = self.rng.integers(0, LAYERS - depth + 1, 2)
        blocks = self.rng.integers(0, BLOCKS, count), self.rng.permutation(BLOCKS)[:count]
        return *(some.tolist() for some in blocks), *(range(at, at + depth) for at in firsts)

    def renew(self):
        self.addresses = self.ask("renew", self.model, seed := self.seed(), self.block_bytes)
        self.far = content(seed, self.block_bytes)

    def pull(self):
        src, dst, one, other = self.choose()
        layers = {"src_layer_range": one, "dst_layer_range": other}
        self.caches.pull_blocks(self.key, self.cache, src, dst, **layers)
        self.near[tensors_of(other), dst] = self.far[tensors_of(one), src]

    def push(self):
        src, dst, one, other = self.choose()
        if self.direct and self.rng.integers(2):
            self.caches.push_blocks(self.key, self.cache, src, dst, one, other)
        else:
            config = TransferConfig(1, self.addresses[tensors_of(other)], one)
            if self.direct:
                config = TransferWithCacheKeyConfig(self.key, one, other)
            task = self.caches.transfer_cache_async(self.cache, Layers(), [config], src, dst)
            assert task.synchronize() == OK
        self.far[tensors_of(other), dst] = self.near[tensors_of(one), src]
        assert_array_equal(self.ask("read", self.model), self.far)

    def spread_a_row(self):
        """Layer by layer, in any order, by a request id that every round uses."""
        (row, *_), dst, _, _ = self.choose()
        size = len(dst) * self.block_bytes - int(self.rng.integers(self.block_bytes))
        cache_id = self.ask("offer", self.model, seed := self.seed(), size, row)
        keys = CacheKey(1, 0, self.model), CacheKeyByIdAndIndex(1, cache_id, row)
        for layer in self.rng.permutation(LAYERS):
            layers = dict.fromkeys(["src_layer_range", "dst_layer_range"], range(layer, layer + 1))
            self.caches.pull_blocks(keys[self.rng.integers(2)], self.cache, [], dst, **layers)
        flat = self.near[:, dst].reshape(2 * LAYERS, -1)
        flat[:, :size] = content(seed, size)[:, row]
        self.near[:, dst] = flat.reshape(2 * LAYERS, len(dst), -1)
        if self.direct:
            self.ask("withdraw", self.model)
        with fails(LLMStatusCode.LLM_KV_CACHE_NOT_EXIST):
            self.caches.pull_blocks(keys[self.rng.integers(2)], self.cache, [], dst)

    def run(self):
        for _ in range(STEPS):
            self.rng.choice([self.renew, self.pull, self.pull, self.push, self.spread_a_row])()
            assert_array_equal(self.tensors, self.near)


@pytest.mark.parametrize(("fabric", "direct"), [("shm", False), ("tcp", True)])
def test_random_operations(stack, fabric, direct):
    port = free_port(host_ip(1))
    options = {"enable_remote_cache_accessible": direct, "podlink": {"fabric": fabric}}
    owner = stack.enter_context(Process(Owner, port, mem_pool_cfg=POOL, **options))
    node = open_manager(2, **options)
    stack.callback(node.finalize)
    dial(node, 1, port)

    walks = [Walk(node, owner.call, model, direct) for model in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(Walk.run, walks))
