"""Ctrl-C at any point of a call in cache-manager mode."""

import contextlib
import itertools
import sys
import types

import numpy as np
import pytest
from datadist import POOL, described, device_ip, dial, host_ip, open_manager, register_blocks
from datadist import plain_environment as plain_environment
from helpers import free_port
from storms import EXACT_RETURNS, OWN_TIMER, raising

from podlink import Peer
from podlink.llm_datadist import (
    BlocksCacheKey,
    CacheDesc,
    CacheKey,
    DataType,
    LLMDataDist,
    LLMException,
    LLMRole,
)

KEY = BlocksCacheKey(1)


def interrupted(count, function, *arguments):
    """Raises as the package's count-th function begins. Says whether the call got that far."""

    def profile(frame, event, _):
        nonlocal count
        module, name = frame.f_globals["__name__"], frame.f_code.co_name
        # An exception is lost in a generator that is being collected.
        if event == "call" and module.startswith("podlink.llm_datadist") and name != "<genexpr>":
            count -= 1
            if count < 0:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function(*arguments)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.fixture
def node(stack):
    port = free_port(host_ip(1))
    node = open_manager(1, listen_ip_info=f"{device_ip(1)}:{port}", mem_pool_cfg=POOL)
    stack.callback(node.finalize)
    dial(node, 1, port)
    return node


def test_a_cache_that_was_never_returned_leaves_no_key(node):
    caches, desc, count = node.cache_manager, CacheDesc(1, [1], DataType.DT_INT8), 0
    while interrupted(count, caches.allocate_cache, desc, [CacheKey(1, 7)]):
        count += 1
    assert count > 10


def test_unregistering_again_ends_the_peers_access(node):
    caches, tensors, count = node.cache_manager, np.ones((1, 1, 4), "uint8"), 0
    own = caches.allocate_blocks_cache(described(tensors)[0])
    while True:
        cache = register_blocks(node, tensors)
        caches.pull_blocks(KEY, own, [0], [0])
        if not interrupted(count, caches.unregister_cache, cache.cache_id):
            break
        with contextlib.suppress(LLMException):
            caches.unregister_cache(cache.cache_id)
        with pytest.raises(LLMException, match="no key"):
            caches.pull_blocks(KEY, own, [0], [0])
        count += 1
    assert count > 5


def test_finalizing_again_lets_the_next_node_start():
    address = f"{device_ip(1)}:{free_port(host_ip(1))}"
    options = {"llm.EnableCacheManager": "1", "llm.listenIpInfo": address}
    node, count = LLMDataDist(LLMRole.MIX, 1), 0
    while interrupted(count, node.init, options):
        count += 1
    assert count > 10
    count = 0
    while interrupted(count, node.finalize):
        node.finalize()
        node.init(options)
        count += 1
    assert count > 5


@OWN_TIMER
@EXACT_RETURNS
def test_every_transfer_that_starts_is_ended(node, monkeypatch):
    cache = register_blocks(node, _tensors := np.ones((1, 2, 4), "uint8"))
    node.cache_manager.pull_blocks(KEY, cache, [0], [1])
    running = set()
    transfer = types.SimpleNamespace(wait=tuple, cancel=running.clear)

    def pull_ranges(*_, **__):
        nonlocal running
        running |= {1}  # unlike a call, this runs no handler
        for _ in slow:  # a signal that comes meanwhile is handled as early as can be
            return transfer

    slow = map(sum, itertools.repeat(range(5000)))
    monkeypatch.setattr(Peer, "pull_ranges", pull_ranges)
    with raising(KeyboardInterrupt) as storm:
        for _ in storm.lasting(200):
            storm.call(node.cache_manager.pull_blocks, KEY, cache, [0], [1], within=3e-4)
            assert not running
