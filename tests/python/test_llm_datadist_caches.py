"""CacheManager, on a node that has linked to itself."""

import json
import mmap
import threading
import weakref

import numpy as np
import pytest
from datadist import (
    AMPLE,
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
    rank_table,
    register_blocks,
    start_link,
)
from datadist import plain_environment as plain_environment
from helpers import eventually, free_port
from numpy.testing import assert_array_equal

from podlink.llm_datadist import (
    BlocksCacheKey,
    Cache,
    CacheDesc,
    CacheKey,
    CacheKeyByIdAndIndex,
    DataType,
    MemInfo,
    Memtype,
    Placement,
    TransferConfig,
    TransferWithCacheKeyConfig,
)
from podlink.llm_datadist import LLMStatusCode as Status

INVALID, ABSENT = Status.LLM_PARAM_INVALID, Status.LLM_KV_CACHE_NOT_EXIST
ROWS = CacheDesc(4, (3, 10), DataType.DT_FLOAT)
BLOCKS = BlocksCacheKey(1)


@pytest.fixture
def start(stack):
    def started(**attributes):
        port = free_port(host_ip(1))
        attributes = {"mem_pool_cfg": POOL, "podlink": {"link_ports": port}} | attributes
        node = open_manager(1, listen_ip_info=f"{device_ip(1)}:{port}", **attributes)
        stack.callback(node.finalize)
        dial(node, 1, port)
        return node

    return started


@pytest.fixture
def node(start):
    return start()


@pytest.fixture
def caches(node):
    return node.cache_manager


@pytest.fixture
def direct(start):
    return start(enable_remote_cache_accessible=True)


def filled(cache, seed=0):
    content = noise(seed, len(cache.tensor_addrs), *cache.cache_desc.shape)
    for array, values in zip(cache.arrays(), content, strict=True):
        array[...] = values
    return content


def by_id(cache, row=0):
    return CacheKeyByIdAndIndex(1, cache.cache_id, row)


def test_ids_count_from_1_and_keys_are_checked(caches):
    tensors, key = noise(0, 4, 3, 10), CacheKey(1, 7)
    first = caches.allocate_cache(ROWS, [key])
    for text, keys in {
        "names cache 1 already": [key],
        "given twice": [CacheKey(1, 8)] * 2,
        "only 3 rows": [CacheKey(1, request) for request in range(10, 14)],
    }.items():
        with fails(INVALID, text):
            caches.allocate_cache(ROWS, keys)
        with fails(INVALID, text):
            caches.register_cache(*described(tensors), keys)
    second = caches.register_cache(*described(tensors), [CacheKey(1, 8), CacheKey(1, 7, 1)])
    third = caches.allocate_blocks_cache(ROWS, BLOCKS)
    made = [(cache.cache_id, cache.is_blocks_cache) for cache in (first, second, third)]
    assert made == [(1, False), (2, False), (3, True)]
    assert second.tensor_addrs == described(tensors)[1] and second.cache_desc == ROWS
    assert [address % 512 for address in first.tensor_addrs] == [0] * 4


def test_pools(start):
    caches = start(mem_pool_cfg=json.dumps({"memory_size": 4096, "page_shift": 11})).cache_manager
    key = CacheKey(1, 1)
    kept, paged = caches.allocate_cache(ROWS, [key]), caches.allocate_blocks_cache(ROWS)
    memory = weakref.ref(paged.arrays()[0].base)
    caches.pull_blocks(by_id(kept, 1), paged, [], [0])
    caches.deallocate_cache(kept)
    assert kept.tensor_addrs == []
    with fails(Status.LLM_OUT_OF_MEMORY, "needs 2048 bytes.*0 left"):
        caches.allocate_cache(ROWS)
    caches.remove_cache_key(key)
    caches.deallocate_blocks_cache(paged)
    caches.deallocate_blocks_cache(paged)
    assert memory() is None
    assert [caches.allocate_cache(ROWS).cache_id for _ in range(2)] == [3, 4]
    with fails(INVALID, "llm.HostMemPoolConfig"):
        caches.allocate_cache(CacheDesc(1, [1], DataType.DT_INT8, Placement.HOST))


def test_which_pulls_use_a_key_up(caches):
    requests, prefix = [CacheKey(1, 0), CacheKey(1, 1)], CacheKey(1, prefix_id=0)
    source, cache = caches.allocate_cache(ROWS, [*requests, prefix]), caches.allocate_cache(ROWS)
    content = filled(source)
    caches.deallocate_cache(source)
    with fails(INVALID):
        caches.pull_cache(requests[0], cache, src_layer_range=range(3))
    for row, key in enumerate([requests[0], by_id(source, 1), prefix]):
        caches.pull_cache(key, cache, row)
    assert_array_equal(cache.arrays(), content)
    for key in requests:
        with fails(ABSENT, "no key for request"):
            caches.pull_cache(key, cache)
    caches.pull_cache(prefix, cache)
    caches.remove_cache_key(prefix)
    with fails(ABSENT, "no cache 1"):
        caches.pull_cache(by_id(source), cache)

    registered = caches.register_cache(*described(content), requests)
    caches.remove_cache_key(requests[1])
    caches.deallocate_cache(registered)
    for row in range(3):
        caches.pull_cache(requests[1], cache, row)
    assert_array_equal(cache.arrays(), content[:, [1, 1, 1]])
    caches.unregister_cache(registered.cache_id)
    with fails(ABSENT):
        caches.pull_cache(requests[1], cache)


def test_a_row_is_pulled_layer_by_layer(caches):
    keys = [CacheKey(1, 0), CacheKey(1, 1)]
    source, cache = caches.allocate_cache(ROWS, keys), caches.allocate_cache(ROWS)
    content = filled(source)
    caches.deallocate_cache(source)

    def pull(key, row, layer):
        layers = range(layer, layer + 1)
        caches.pull_cache(key, cache, row, src_layer_range=layers, dst_layer_range=layers)

    for _ in range(2):  # a layer counts once, and only for its own row
        pull(keys[0], 0, 0)
        pull(by_id(source, 1), 1, 1)
    for row, key in enumerate(keys):
        pull(key, row, 1 - row)
        with fails(ABSENT, "no key for request"):
            pull(key, row, 0)
    assert_array_equal(np.array(cache.arrays())[:, :2], content[:, :2])
    with fails(ABSENT, "no cache 1"):
        pull(by_id(source), 0, 0)


def test_a_pull_fails_if_its_key_goes_meanwhile(caches, monkeypatch):
    key = CacheKey(1, 0)
    _source, cache = caches.allocate_cache(ROWS, [key]), caches.allocate_cache(ROWS)
    monkeypatch.setattr(caches._transfers, "_move", lambda *_, **__: caches.remove_cache_key(key))
    with fails(ABSENT, "removed during the pull"):
        caches.pull_cache(key, cache)


def test_parts_of_rows_and_layers(caches):
    source = caches.allocate_cache(CacheDesc(6, (2, 16), DataType.DT_FLOAT))
    cache, content, want = caches.allocate_cache(ROWS), filled(source), np.zeros((4, 3, 10))
    caches.pull_cache(by_id(source, 1), cache, 0, src_layer_range=range(1, 3))
    want[:, 0] = content[2:, 1, :10]
    layers = {"src_layer_range": range(3, 4), "dst_layer_range": range(1, 2)}
    caches.pull_cache(by_id(source), cache, 2, size=8, tensor_num_per_layer=1, **layers)
    want[1, 2, :2] = content[3, 0, :2]
    for text, arguments in {
        "6 source tensors, but 4": {},
        "size is 41": {"size": 41},
        "size must be above 0": {"size": 0},
        "row 3 is out of range": {"batch_index": 3},
        "src_layer_range is range.2, 4.": {"src_layer_range": range(2, 4)},
        "layers of 3": {"src_layer_range": range(1), "tensor_num_per_layer": 3},
        "destination's range": {"src_layer_range": range(1), "dst_layer_range": range(2)},
    }.items():
        with fails(INVALID, text):
            caches.pull_cache(by_id(source), cache, **arguments)
    with fails(INVALID, "source row 2"):
        caches.pull_cache(by_id(source, 2), cache, src_layer_range=range(2))
    with fails(INVALID, "64 bytes do not fit"):
        caches.pull_cache(by_id(cache), source, dst_layer_range=range(2))
    with pytest.warns(UserWarning, match="keyword src_layers has no effect"):
        caches.pull_cache(by_id(cache), cache, 1, src_layers=range(1))
    want[:, 1] = want[:, 0]
    assert_array_equal(cache.arrays(), want)


def test_a_row_is_spread_over_blocks(node, caches):
    source, tensors = caches.allocate_cache(ROWS), np.zeros((4, 5, 4), "float32")
    content, cache, want = filled(source), register_blocks(node, tensors), np.zeros((4, 5, 4))
    caches.pull_blocks(by_id(source, 1), cache, dst_blocks=[4, 0, 1])
    want[:, 4], want[:, 0], want[:, 1, :2] = np.split(content[:, 1], [4, 8], axis=1)
    caches.pull_blocks(by_id(source, 2), cache, dst_blocks=[2])
    want[:, 2] = content[:, 2, :4]
    with fails(INVALID, "does not reach the last of 4 blocks"):
        caches.pull_blocks(by_id(source), cache, dst_blocks=range(4))
    assert_array_equal(tensors, want)


def test_the_wrong_kind_of_cache_or_key_is_refused(caches):
    rows, paged = caches.allocate_cache(ROWS), caches.allocate_blocks_cache(ROWS, BLOCKS)
    other = caches.allocate_blocks_cache(CacheDesc(4, (3, 9), DataType.DT_FLOAT))
    content = filled(paged)
    for text, mistake in [
        ("peer's cache 2 has blocks", lambda: caches.pull_cache(by_id(paged), rows)),
        ("peer's cache 2 has blocks", lambda: caches.pull_blocks(by_id(paged), other, [], [0])),
        ("cache 2 has blocks", lambda: caches.pull_cache(by_id(rows), paged)),
        ("cache 1 has rows", lambda: caches.pull_blocks(BLOCKS, rows, [0], [0])),
        ("cache 1 has rows", lambda: caches.deallocate_blocks_cache(rows)),
        ("cache 2 has blocks", lambda: caches.deallocate_cache(paged)),
        ("cache 2 has blocks", lambda: caches.copy_cache(rows, paged)),
        ("cache 1 has rows", lambda: caches.copy_blocks(rows, {})),
        ("needs src_blocks", lambda: caches.pull_blocks(BLOCKS, paged, [], [0])),
        ("takes none", lambda: caches.pull_blocks(by_id(rows), paged, [0], [0])),
        ("dst_blocks is empty", lambda: caches.pull_blocks(BLOCKS, paged)),
        ("2 source blocks", lambda: caches.pull_blocks(BLOCKS, paged, [0, 1], [2])),
        ("source block 3", lambda: caches.pull_blocks(BLOCKS, paged, [3], [0])),
        ("source block 1844", lambda: caches.pull_blocks(BLOCKS, paged, [2**64 - 1], [0])),
        ("two ranges write", lambda: caches.pull_blocks(BLOCKS, paged, [0, 0], [1, 1])),
        ("40 bytes in the source", lambda: caches.pull_blocks(BLOCKS, other, [0], [0])),
        ("either a req_id", lambda: caches.pull_cache(CacheKey(1), rows)),
        ("needs the option", lambda: caches.push_cache(by_id(rows), rows)),
        ("needs the option", lambda: caches.push_blocks(BLOCKS, paged, [0], [1])),
        ("allocated, not registered", lambda: caches.unregister_cache(1)),
    ]:
        with fails(INVALID, text):
            mistake()
    with fails(Status.LLM_NOT_YET_LINK):
        caches.pull_cache(CacheKey(2, 1), rows)
    with fails(ABSENT):
        caches.pull_blocks(BlocksCacheKey(1, 5), paged, [0], [0])
    with pytest.raises(TypeError):
        caches.pull_cache(BLOCKS, rows)
    assert_array_equal(paged.arrays(), content)
    assert not np.any(rows.arrays()) and not np.any(other.arrays())


def test_a_key_that_is_bound_again_names_the_new_cache(node, caches):
    cache = caches.allocate_blocks_cache(ROWS)
    for seed, blocks in enumerate([1, 1, 3]):
        source = register_blocks(node, tensors := noise(seed, 4, blocks, 10))
        caches.pull_blocks(BLOCKS, cache, [blocks - 1], [0])
        assert_array_equal(np.array(cache.arrays())[:, 0], tensors[:, -1])
        caches.unregister_cache(source.cache_id)


def test_caches_that_come_and_go_leave_nothing_behind(direct, monkeypatch):
    monkeypatch.setattr("podlink.llm_datadist._cache_mode.transfers._REMEMBERED_CACHES", 4)
    caches, cache = direct.cache_manager, direct.cache_manager.allocate_cache(ROWS)
    for _ in range(20):
        caches.pull_cache(by_id(source := caches.allocate_cache(ROWS)), cache)
        caches.deallocate_cache(source)
    link = caches._transfers._links.to(1)
    assert len(link.places) <= 5 and len(link.peer._remotes) <= 5
    assert sum(len(stats["caches"]["caches"]) for stats in direct.stats()) == 1


def test_direct_access(direct):
    caches, tensors = direct.cache_manager, noise(0, 4, 3, 10)
    source = caches.allocate_cache(ROWS, [CacheKey(1, 0)])
    content, cache = filled(source, 1), caches.register_cache(*described(tensors))
    caches.deallocate_cache(source)
    for row in 0, 1:  # the key stays, and keeps the cache
        caches.pull_cache(by_id(source), cache, row)
    caches.push_cache(by_id(cache, 2), source, 1, range(1), range(1, 2))
    want = noise(0, 4, 3, 10)
    want[:, :2], want[2:, 2] = content[:, :1], content[:2, 1]
    assert_array_equal(tensors, want)

    paged = register_blocks(direct, blocks := np.zeros((4, 3, 5), "float32"))
    caches.push_blocks(BLOCKS, source, dst_blocks=[2, 0])
    assert_array_equal(blocks[:, [2, 0]].reshape(4, 10), content[:, 0])

    on_host = caches.register_cache(*described(tensors, placement=Placement.HOST))
    start_link(direct, table=rank_table(device_ip(3), device_ip(2)))
    late = caches.register_cache(*described(tensors))
    for text, mistake in [
        ("use a CacheKeyByIdAndIndex", lambda: caches.pull_cache(CacheKey(1, 0), cache)),
        ("only -1", lambda: caches.push_cache(by_id(cache), source, size=4)),
        ("cache 3 has blocks", lambda: caches.push_cache(by_id(paged), source)),
        ("cache 4 is not remote_acc", lambda: caches.pull_cache(by_id(source), on_host)),
        ("peer's cache 5 is not remote_acc", lambda: caches.push_cache(by_id(late), source)),
        ("before link", lambda: caches.register_cache(*described(tensors), (), True)),
    ]:
        with fails(INVALID, text):
            mistake()


def test_an_address_that_is_not_host_memory_is_refused(caches, tmp_path):
    desc = CacheDesc(1, (2, mmap.PAGESIZE), DataType.DT_UINT8)
    on_host = CacheDesc(1, desc.shape, DataType.DT_UINT8, Placement.HOST)
    with open(tmp_path / "file", "w+b") as file:
        file.truncate(desc.size)
        faulting = mmap.mmap(file.fileno(), desc.size)  # it looks writable, as a driver's does
        file.truncate(mmap.PAGESIZE)
    read_only = mmap.mmap(-1, desc.size, prot=mmap.PROT_READ)
    mapped = [np.frombuffer(memory, "uint8").ctypes.data for memory in (faulting, read_only)]
    paged = caches.allocate_blocks_cache(desc)
    for address in 8, 2**63, 2**64 - 1, *mapped:
        with fails(INVALID, "not readable and writable host memory"):
            caches.register_cache(desc, [address])
        with fails(INVALID, "not readable and writable host memory"):
            caches.swap_blocks(paged, Cache.create_cpu_cache(on_host, [address]), {1: 1})
    _, addresses = described(_tensors := noise(0, 4, 3, 10))
    with fails(INVALID, "overlap"):
        caches.register_cache(ROWS, [*addresses[:3], addresses[0] + 4])
    with fails(INVALID, "3 addrs"):
        caches.register_cache(ROWS, addresses[:3])
    with fails(INVALID, "addrs is 0"):
        caches.register_cache(ROWS, [0] * 4)


@pytest.mark.parametrize("items", [10, 3000, 5000])
def test_copy_and_swap(caches, items):
    desc = CacheDesc(2, (60, items), DataType.DT_FLOAT)
    first, second = caches.allocate_cache(desc), caches.allocate_cache(desc)
    source, want = filled(first), filled(second, 1)
    caches.copy_cache(second, first, 1, 2, offset=8)
    caches.copy_cache(second, first, 0, 1, offset=4, size=4, req_id=1)
    want[:, 1, 2:], want[:, 0, 1] = source[:, 2, 2:], source[:, 1, 1]
    with fails(INVALID, "does not fit"):
        caches.copy_cache(second, first, offset=4, size=4 * items)
    assert_array_equal(second.arrays(), want)

    paged, host = caches.allocate_blocks_cache(desc), np.zeros((2, 50, items), "float32")
    want, cpu = filled(paged), Cache.create_cpu_cache(*described(host, placement=Placement.HOST))
    caches.copy_blocks(paged, {0: [1, 2], 2: [3]})
    want[:, 1:4] = want[:, :1]
    caches.swap_blocks(paged, cpu, {block: 49 - block for block in range(50)})
    assert_array_equal(host, want[:, 49::-1])
    for text, mistake in {
        "destination block 50": lambda: caches.swap_blocks(paged, cpu, {0: 50}),
        "one must be HOST": lambda: caches.swap_blocks(paged, paged, {}),
        "block 60": lambda: caches.copy_blocks(paged, {0: [60]}),
        "placement HOST": lambda: Cache.create_cpu_cache(*described(host)),
    }.items():
        with fails(INVALID, text):
            mistake()
    assert (cpu.cache_id, cpu.is_blocks_cache) == (-1, True)


def test_remap(caches):
    with pytest.warns(UserWarning, match="remap_registered_memory has no effect"):
        caches.remap_registered_memory(MemInfo(Memtype.MEM_TYPE_DEVICE, 8, 8))
    for info in (Memtype.MEM_TYPE_HOST, 8, 8), (Memtype.MEM_TYPE_DEVICE, 0, 8):
        with fails(INVALID):
            caches.remap_registered_memory([MemInfo(*info)])


def test_push_by_layer_to_addresses(node, caches):
    rows, paged = caches.allocate_cache(ROWS), caches.allocate_blocks_cache(ROWS)
    row_content, block_content = filled(rows), filled(paged, 1)
    tensors, want = np.zeros((4, 8, 5), "float32"), np.zeros((4, 40))
    addresses = register_blocks(node, tensors).tensor_addrs

    def send(source, config, *arguments):
        return caches.transfer_cache_async(source, Layers(), [config], *arguments).synchronize()

    inside = [address + 4 for address in addresses]
    assert send(rows, TransferConfig(1, inside, src_batch_index=2)) == OK
    want[:, 1:11] = row_content[:, 2]
    assert send(rows, TransferConfig(1, addresses[:2], range(1, 2), 1), None, [7, 3], 20) == OK
    want[:2, 35:], want[:2, 15:20] = row_content[2:, 1, :5], row_content[2:, 1, 5:]
    assert send(paged, TransferConfig(1, addresses[::-1]), [1], [2]) == OK
    want[::-1, 20:30] = block_content[:, 1]
    for outside in 8, addresses[3] + 124, addresses[3] + 160:
        assert send(rows, TransferConfig(1, [*addresses[:3], outside])) == INVALID
    assert send(paged, TransferConfig(1, inside), [0], [3]) == INVALID
    assert_array_equal(tensors.reshape(4, 40), want)

    config = TransferConfig(1, addresses)
    on_host = caches.register_cache(*described(tensors, placement=Placement.HOST))
    for text, arguments in {
        "needs dst_block_memory_size": (rows, config, None, [0]),
        "1 source blocks, but 0": (paged, config, [0]),
        "a source block has 40": (paged, config, [0], [0], 8),
        "3 dst_addrs": (rows, TransferConfig(1, addresses[:3])),
        "TransferConfigs only": (rows, TransferWithCacheKeyConfig(BLOCKS, range(1), range(1))),
        "placement DEVICE": (on_host, config),
    }.items():
        with fails(INVALID, text):
            send(*arguments)


def test_push_by_layer_counts_layers_from_the_start_of_each_range(direct):
    caches, tensors = direct.cache_manager, np.zeros((8, 3, 10), "float32")
    source = caches.allocate_blocks_cache(CacheDesc(6, (3, 10), DataType.DT_FLOAT))
    content, want = filled(source), np.zeros_like(tensors)
    register_blocks(direct, tensors)
    config = TransferWithCacheKeyConfig(BLOCKS, range(1, 3), range(2, 4))
    layers = Layers()
    assert caches.transfer_cache_async(source, layers, [config], [2], [1]).synchronize() == OK
    want[4:, 1] = content[2:, 2]
    assert_array_equal(tensors, want)
    assert (layers.asked, config.dst_cluster_id) == ([1, 2], 1)


def test_the_results_of_a_task(direct):
    caches, go = direct.cache_manager, threading.Event()
    source, cache = caches.allocate_cache(ROWS), caches.allocate_cache(ROWS)
    first, both, absent = (
        TransferWithCacheKeyConfig(key, range(count), range(count))
        for key, count in [(by_id(cache), 1), (by_id(cache, 1), 2), (BLOCKS, 1)]
    )
    task = caches.transfer_cache_async(source, Layers(lambda _: go.wait()), [first, absent, both])
    assert task.synchronize(1) == Status.LLM_TIMEOUT
    assert task.get_results(0) == [Status.LLM_TIMEOUT] * 3
    go.set()
    assert (task.get_results(AMPLE), task.synchronize()) == ([OK, ABSENT, None], ABSENT)
    task = caches.transfer_cache_async(source, Layers(lambda layer: layer == 0), [first, both])
    assert task.get_results() == [OK, INVALID]


@pytest.mark.parametrize("ending", ["finalize", "source", "destination"])
def test_a_task_writes_nothing_once_a_cache_has_gone(direct, ending):
    caches, go = direct.cache_manager, threading.Event()
    source, tensors = caches.allocate_blocks_cache(ROWS), np.zeros((4, 3, 10), "float32")
    content, cache = filled(source), register_blocks(direct, tensors)
    layers = Layers(lambda layer: layer == 0 or go.wait())
    config = TransferWithCacheKeyConfig(BLOCKS, range(2), range(2))
    task = caches.transfer_cache_async(source, layers, [config])
    eventually(lambda: layers.asked == [0, 1])
    if ending == "finalize":
        direct.finalize()
    elif ending == "source":
        caches.deallocate_blocks_cache(source)
    else:
        caches.unregister_cache(cache.cache_id)
        register_blocks(direct, tensors)  # another cache, with the same key and addresses
    go.set()
    assert task.synchronize() == (Status.LLM_ENGINE_FINALIZED if ending == "finalize" else ABSENT)
    assert_array_equal(tensors[:2, 0], content[:2, 0])
    assert not tensors[2:].any()


def test_a_cache_of_an_earlier_node_is_not_taken_for_one_with_its_id(start):
    node = start()
    caches, old = node.cache_manager, node.cache_manager.allocate_cache(ROWS)
    content, arrays = filled(old), old.arrays()
    node.finalize()
    assert_array_equal(arrays, content)
    with fails(Status.LLM_ENGINE_FINALIZED):
        caches.allocate_cache(ROWS)
    caches = start().cache_manager
    with fails(ABSENT, "not made by this"):
        caches.copy_cache(caches.allocate_cache(ROWS), old)
