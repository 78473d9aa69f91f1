"""What the vendor's ten examples of cache-manager mode do, each between real processes.

A script runs in every process. Cluster 1 is the prompt node, and cluster 2 the decoder.
"""

import socket
import subprocess
import sys

import numpy as np
import pytest
from datadist import (
    AMPLE,
    OK,
    POOL,
    Layers,
    cluster,
    described,
    device_ip,
    dial,
    fails,
    host_ip,
    link,
    noise,
    open_manager,
    rank_table,
    register_blocks,
    together,
)
from datadist import plain_environment as plain_environment
from helpers import EXAMPLES, free_port
from numpy.testing import assert_array_equal

from podlink.llm_datadist import (
    BlocksCacheKey,
    Cache,
    CacheDesc,
    CacheKey,
    CacheKeyByIdAndIndex,
    DataType,
    LLMRole,
    Placement,
    TransferWithCacheKeyConfig,
)
from podlink.llm_datadist import LLMStatusCode as Status

PROMPT, DECODER = 1, 2
ROWS = CacheDesc(4, [2, 16384], DataType.DT_FLOAT16)


def halves(seed):
    return noise(seed, 4, 2, 16384, dtype="float16")


def small(seed, tensors=2):
    return noise(seed, tensors, 3, 10)


def open_for_link(me, settings, **attributes):
    return open_manager(me, LLMRole(me), podlink=settings, **attributes)


def open_direct(me, settings, listens, role=None, **attributes):
    """An empty local_comm_res is all that selects the mode and direct access."""
    listen = f"{device_ip(me)}:{settings['link_ports']}" if listens else None
    attributes |= {"enable_cache_manager": None, "local_comm_res": "", "listen_ip_info": listen}
    return open_manager(me, role or LLMRole(me), podlink=settings, **attributes)


def allocate_rows(node, keys):
    cache = node.cache_manager.allocate_cache(ROWS, keys)
    for array, content in zip(cache.arrays(), halves(PROMPT), strict=True):
        array[...] = content
    return cache


def pull_cache(meet, me, settings):
    node = open_for_link(me, settings, mem_pool_cfg=POOL)
    comm_id, caches = link(node), node.cache_manager
    keys = [CacheKey(PROMPT, req_id=request) for request in (0, 1)]
    cache = allocate_rows(node, keys) if me == PROMPT else caches.allocate_cache(ROWS)
    meet()
    if me == DECODER:
        for row, key in enumerate(keys):
            caches.pull_cache(key, cache, batch_index=row)
        assert_array_equal(cache.arrays(), halves(PROMPT))
        with fails(Status.LLM_KV_CACHE_NOT_EXIST):
            caches.pull_cache(keys[0], cache)
    meet()
    caches.remove_cache_key(keys[0])
    node.unlink(comm_id)
    caches.deallocate_cache(cache)
    node.finalize()


def pull_blocks(meet, me, settings):
    node, tensors = open_for_link(me, settings), halves(me)
    cache, caches = register_blocks(node, tensors), node.cache_manager
    comm_id = link(node)
    if me == DECODER:
        caches.pull_blocks(BlocksCacheKey(PROMPT), cache, src_blocks=[0, 1], dst_blocks=[0, 1])
        assert_array_equal(tensors, halves(PROMPT))
        spare = np.zeros_like(tensors)
        cpu = Cache.create_cpu_cache(*described(spare, placement=Placement.HOST))
        caches.swap_blocks(cache, cpu, {0: 1, 1: 0})
        caches.swap_blocks(cpu, cache, {0: 0, 1: 1})
        assert_array_equal(tensors, halves(PROMPT)[:, ::-1])
    meet()
    node.unlink(comm_id)
    caches.unregister_cache(cache.cache_id)
    node.finalize()


def cache_to_blocks(meet, me, settings):
    node, key = open_for_link(me, settings, mem_pool_cfg=POOL), CacheKey(PROMPT, 0)
    tensors = halves(me)
    cache = allocate_rows(node, [key]) if me == PROMPT else register_blocks(node, tensors)
    comm_id = link(node)
    if me == DECODER:
        node.cache_manager.pull_blocks(key, cache, [], [0])
        assert_array_equal(tensors[:, 0], halves(PROMPT)[:, 0])
        assert_array_equal(tensors[:, 1], halves(DECODER)[:, 1])
    meet()
    node.unlink(comm_id)
    node.finalize()


def push_cache(meet, me, settings):
    node, tensors = open_direct(me, settings, me == PROMPT), small(me)
    cache = node.cache_manager.register_cache(*described(tensors))
    meet()
    if me == DECODER:
        info = dial(node, PROMPT, settings["link_ports"])
        node.cache_manager.push_cache(CacheKeyByIdAndIndex(PROMPT, cache_id=1), cache, 0)
        assert node.unlink_clusters([info], AMPLE) == (OK, [OK])
    meet()
    assert_array_equal(tensors[:, 0], small(DECODER)[:, 0])
    assert_array_equal(tensors[:, 1:], small(me)[:, 1:])
    node.finalize()


def push_blocks(meet, me, settings):
    node, tensors = open_direct(me, settings, me == PROMPT), small(me)
    cache = register_blocks(node, tensors)
    meet()
    if me == DECODER:
        dial(node, PROMPT, settings["link_ports"])
        node.cache_manager.push_blocks(BlocksCacheKey(PROMPT), cache, [0, 1], [0, 2])
    meet()
    if me == PROMPT:
        assert_array_equal(tensors[:, [0, 2]], small(DECODER)[:, :2])
        assert_array_equal(tensors[:, 1], small(PROMPT)[:, 1])
    assert node.unlink_clusters([cluster(3 - me)], AMPLE, force=True) == (OK, [OK])
    node.switch_role(LLMRole.MIX)  # no link is left
    node.finalize()


def asynchronous(meet, me, settings):
    node, tensors = open_direct(me, settings, me == DECODER), small(me, 4)
    cache = register_blocks(node, tensors)
    meet()
    if me == PROMPT:
        dial(node, DECODER, settings["link_ports"])
        config = TransferWithCacheKeyConfig(BlocksCacheKey(DECODER), range(1), range(1))
        task = node.cache_manager.transfer_cache_async(cache, Layers(), [config])
        assert (task.synchronize(), task.get_results()) == (OK, [OK])
    meet()
    want = small(me, 4)
    want[:2, 0] = small(PROMPT, 4)[:2, 0]
    assert_array_equal(tensors, want)
    node.finalize()


def switch_role(meet, me, settings):
    node, tensors = open_direct(me, settings, me == PROMPT), small(me)
    cache, caches, port = register_blocks(node, tensors), node.cache_manager, settings["link_ports"]
    meet()
    if me == DECODER:
        info = dial(node, PROMPT, port)
        caches.pull_blocks(BlocksCacheKey(PROMPT), cache, [0], [0])
        assert_array_equal(tensors[:, 0], small(PROMPT)[:, 0])
        assert node.unlink_clusters([info], AMPLE) == (OK, [OK])
    meet()
    if me == DECODER:
        node.switch_role(LLMRole.PROMPT, {"llm.listenIpInfo": f"{device_ip(me)}:{port}"})
    else:
        node.switch_role(LLMRole.DECODER)
        assert [stats["address"] for stats in node.stats()] == [""]
        dial(node, DECODER, port)
    meet()
    if me == DECODER:  # over the link that it accepted
        caches.push_blocks(BlocksCacheKey(PROMPT), cache, [1], [2], range(2), range(2), 1)
    meet()
    if me == PROMPT:
        assert_array_equal(tensors[:, 2], small(DECODER)[:, 1])
    node.finalize()


def many_to_many(meet, me, settings):
    def id_of(number):
        return int.from_bytes(socket.inet_aton(device_ip(number)), "big") << 32 | number

    prompts, port = (1, 2), settings["link_ports"]
    listen = f"{device_ip(me)}:{port}" if me in prompts else None
    node = open_manager(id_of(me), podlink=settings, local_comm_res="", listen_ip_info=listen)
    cache = register_blocks(node, tensors := small(me))
    meet()
    if me not in prompts:
        infos = [cluster(id_of(p), (device_ip(me), device_ip(p), port)) for p in prompts]
        assert node.link_clusters(infos, AMPLE) == (OK, [OK, OK])
        for prompt in prompts:
            node.cache_manager.pull_blocks(BlocksCacheKey(id_of(prompt)), cache, [0], [prompt])
            assert_array_equal(tensors[:, prompt], small(prompt)[:, 0])
        assert node.unlink_clusters(infos, AMPLE) == (OK, [OK, OK])
    meet()
    node.finalize()


def hixl_backend(meet, me, settings):
    node = open_direct(me, settings, True, transfer_backend="hixl")
    cache, other = register_blocks(node, tensors := small(me)), 3 - me
    meet()
    info = dial(node, other, settings["link_ports"])
    if me == DECODER:
        node.cache_manager.push_blocks(BlocksCacheKey(other), cache, [0, 1], [0, 1])
        assert node.unlink_clusters([info], AMPLE) == (OK, [OK])
    meet()
    if me == PROMPT:
        node.cache_manager.pull_blocks(BlocksCacheKey(other), cache, [2], [2])
        assert node.unlink_clusters([info], AMPLE) == (OK, [OK])
    meet()
    assert_array_equal(tensors, small(DECODER))
    node.finalize()


def connector(meet, me, settings):
    node = open_for_link(me, settings, enable_remote_cache_accessible=True, enable_switch_role=True)
    models = [noise([me, model], 3, 8, 4 + model) for model in range(3)]
    caches = [register_blocks(node, tensors, model) for model, tensors in enumerate(models)]
    ips = device_ip(PROMPT), device_ip(DECODER)
    comm_id = link(node, name="_".join(ips), table=rank_table(*ips, server_ids=["127.0.0.1"] * 2))
    for model, cache in enumerate(caches if me == DECODER else ()):
        node.cache_manager.pull_blocks(BlocksCacheKey(PROMPT, model), cache, [7, 2, 3], [0, 4, 5])
        want = noise([me, model], 3, 8, 4 + model)
        want[:, [0, 4, 5]] = noise([PROMPT, model], 3, 8, 4 + model)[:, [7, 2, 3]]
        assert_array_equal(models[model], want)
    meet()
    node.unlink(comm_id)
    node.finalize()


@pytest.mark.parametrize(
    "script",
    [
        pull_cache,
        pull_blocks,
        cache_to_blocks,
        push_cache,
        push_blocks,
        asynchronous,
        switch_role,
        many_to_many,
        hixl_backend,
        connector,
    ],
)
@pytest.mark.parametrize("fabric", ["auto", "tcp"])
def test_example(script, fabric):
    settings = {"fabric": fabric, "link_ports": free_port(host_ip(PROMPT))}
    together(script, 4 if script is many_to_many else 2, settings)


def test_the_manuals_example(monkeypatch):
    monkeypatch.setenv("PODLINK_LINK_PORTS", str(free_port(host_ip(PROMPT))))
    example = EXAMPLES / "llm_datadist_cache_manager.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    assert output.splitlines() == ["link: OK", "pulled: [7.0, 3.0, 0.0]"]
