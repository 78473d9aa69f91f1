"""podlink.llm_datadist, used as scripts for the original use it."""

import copy
import ctypes
import json
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from ipaddress import IPv4Address

import numpy as np
import pytest
from datadist import AMPLE, OK, Layers, cluster, fails
from datadist import plain_environment as plain_environment
from helpers import EXAMPLES, eventually, free_port, hccl_standin, own_network

import podlink
from podlink._ffi.native import HANDLE, function
from podlink.llm_datadist import (
    BlocksCacheKey,
    CacheDesc,
    CacheKey,
    CacheKeyByIdAndIndex,
    DataType,
    KvCache,
    LLMClusterInfo,
    LLMConfig,
    LLMDataDist,
    LLMException,
    LLMRole,
    Placement,
    TransferConfig,
    _addresses,
    _default_mode,
)
from podlink.llm_datadist import LLMStatusCode as Status

# Device IPs that no host has. They become 127.0.113.x, or go to the stand-in library.
PROMPT_IP, DECODER_IP = "203.0.113.1", "203.0.113.2"
PROMPT_HOST = "127.0.113.1"  # where PROMPT_IP is put on loopback
PAGED = CacheDesc(4, (200, 3), DataType.DT_INT32)


def open_node(role, cluster_id, listen=None, **options):
    config = LLMConfig(0, listen, AMPLE, enable_switch_role=True)
    node = LLMDataDist(role, cluster_id)
    node.init(config.generate_options() | options)
    return node


def fill(cache, seed=0, device=0):
    arrays = cache.arrays(device)
    for array in arrays:
        array[...] = np.random.default_rng([seed, array.ctypes.data]).integers(1, 99, array.shape)
    return np.array(arrays)


@pytest.fixture
def start():
    nodes = []
    yield lambda *args, **options: nodes.append(open_node(*args, **options)) or nodes[-1]
    for node in nodes:
        node.finalize()


@pytest.fixture
def pair(start):
    """A prompt node, a decoder that has linked to it, and how it did."""
    port = free_port(PROMPT_HOST)
    prompt, decoder = start(LLMRole.PROMPT, 1, f"{PROMPT_IP}:{port}"), start(LLMRole.DECODER, 2)
    info = cluster(1, (DECODER_IP, PROMPT_IP, port))
    assert decoder.link_clusters([info], AMPLE) == (OK, [OK])
    eventually(lambda: prompt.stats()[0]["links"])
    return prompt, decoder, info


@pytest.fixture
def managers(pair):
    return pair[0].kv_cache_manager, pair[1].kv_cache_manager


@pytest.fixture(params=["shm", "tcp", "hccl"])
def fabric(request, monkeypatch):
    """Chooses a fabric for this process and its children, as a user does for a script."""
    if request.param == "hccl":
        monkeypatch.setenv("PODLINK_HCCL_LIBRARY", hccl_standin())
        monkeypatch.setenv("PODLINK_INSECURE", "1")
        monkeypatch.setenv("HCCD_STANDIN_NETWORK", f"llm-datadist-{os.getpid()}")
    elif request.param == "tcp":
        monkeypatch.setenv("PODLINK_FABRIC", "tcp")
    return request.param


def test_example(fabric):
    example = EXAMPLES / "llm_datadist_port.py"
    output = subprocess.check_output(
        [sys.executable, example, str(free_port(PROMPT_HOST))], text=True
    )
    assert output.splitlines() == [
        "link: LLM_SUCCESS",
        f"pulled: {[float(index) for index in range(8)]}",
        f"pushed: {[100.0 + index // 2 for index in range(8)]}",
    ]


def serve_tensors(port, pipe):
    """Offers each array that it is sent under a key, as a pipe between vLLM instances does."""
    node = LLMDataDist(LLMRole.PROMPT, 0)
    node.init({"ge.exec.deviceId": "0", "llm.listenIpInfo": f"{PROMPT_IP}:{port}"})
    caches = node.kv_cache_manager
    for request, array in iter(pipe.recv, None):
        desc = CacheDesc(1, (1, *array.shape), DataType.DT_FLOAT16, seq_len_dim_index=1)
        cache = caches.allocate_cache(desc, [CacheKey(0, request, 1)])
        ctypes.memmove(cache.per_device_tensor_addrs[0][0], array.ctypes.data, array.nbytes)
        caches.deallocate_cache(cache)
        pipe.send("ready")
    eventually(lambda: node.stats()[0]["datadist"]["caches"] == 0)
    pipe.send(node.unlink_clusters([cluster(0, (DECODER_IP, PROMPT_IP, port))], 5000))


@pytest.fixture
def remote_prompt():
    started = []

    def run():
        port, (here, there) = free_port(PROMPT_HOST), multiprocessing.Pipe()
        spawn = multiprocessing.get_context("spawn")
        started.append(spawn.Process(target=serve_tensors, args=(port, there)))
        started[-1].start()
        there.close()
        return started[-1], here, cluster(0, (DECODER_IP, PROMPT_IP, port))

    yield run
    for process in started:
        process.kill()
        process.join()


def test_pulls_from_another_process_free_its_caches(fabric, start, remote_prompt):
    process, pipe, info = remote_prompt()
    node = start(LLMRole.DECODER, 0)
    assert node.link_clusters([info], AMPLE) == (OK, [OK])  # the peer may not listen yet
    assert node.stats()[0]["links"][0]["fabric"] == fabric
    caches = node.kv_cache_manager
    for request, tokens in enumerate((1, 37, 20_000)):
        sent = np.random.default_rng(request).random((tokens, 64)).astype("float16")
        pipe.send((request, sent))
        pipe.recv()
        cache = caches.allocate_cache(CacheDesc(1, (1, tokens, 64), DataType.DT_FLOAT16))
        caches.pull_cache(CacheKey(0, request, 1), cache)
        np.testing.assert_array_equal(caches.get_cache_tensors(cache)[0].numpy()[0], sent)
        with fails(Status.LLM_KV_CACHE_NOT_EXIST, "from cluster 0"):
            caches.pull_cache(CacheKey(0, request, 1), cache)
    node.check_link_status(0)
    assert node.unlink_clusters([info], AMPLE) == (OK, [OK])
    pipe.send(None)
    assert pipe.recv() == (OK, [OK])
    process.join()
    assert process.exitcode == 0


def test_a_frozen_peer_times_out_and_is_interruptible(fabric, start, remote_prompt):
    process, pipe, info = remote_prompt()
    node = start(LLMRole.DECODER, 0)
    assert node.link_clusters([info], AMPLE) == (OK, [OK])
    pipe.send((1, np.ones(4096, "float16")))
    pipe.recv()
    caches = node.kv_cache_manager
    cache = caches.allocate_cache(CacheDesc(1, (2, 4096), DataType.DT_FLOAT16))
    os.kill(process.pid, signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)

    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        caches.pull_cache(CacheKey(0, 1, 1), cache, 0, src_cache_offset=0)
    eventually(lambda: node.stats()[0]["datadist"]["pulls"]["failed"] == 1)
    caches._devices[0].timeout_us = 50_000
    with fails(Status.LLM_WAIT_PROCESS_TIMEOUT):
        caches.pull_cache(CacheKey(0, 1, 1), cache, 0)

    os.kill(process.pid, signal.SIGCONT)
    caches._devices[0].timeout_us = 1000 * AMPLE
    caches.pull_cache(CacheKey(0, 1, 1), cache, 1)
    assert cache.arrays()[0].sum(axis=1, dtype=int).tolist() == [0, 4096]


def test_pull_blocks(managers):
    prompt, decoder = managers
    source = fill(prompt.allocate_blocks_cache(PAGED, BlocksCacheKey(1, model_id=3)))
    cache = decoder.allocate_blocks_cache(PAGED)
    key, scattered = BlocksCacheKey(prompt_cluster_id=1, model_id=3), np.arange(0, 200, 2)
    want = np.zeros_like(source)

    decoder.pull_blocks(key, cache, list(range(50, 150)), scattered)
    want[:, scattered] = source[:, 50:150]
    decoder.pull_blocks(key, cache, [7], [1], src_layer_range=range(1, 2), dst_layer_range=range(1))
    want[:2, 1] = source[2:, 7]
    layers = {"src_layer_range": range(3), "dst_layer_range": range(1, 4)}
    decoder.pull_blocks(key, cache, (8,), (3,), tensor_num_per_layer=1, **layers)
    want[1:, 3] = source[:3, 8]

    for blocks in ([[1, 2], [1]], [[], []], [[200], [0]], [[0], [200]]):
        with fails(Status.LLM_PARAM_INVALID):
            decoder.pull_blocks(key, cache, *blocks)
    for layers in (range(0, 2, 2), range(1, 3), range(1), range(0)):
        with fails(Status.LLM_PARAM_INVALID):
            decoder.pull_blocks(key, cache, [0], [0], src_layer_range=layers)
    np.testing.assert_array_equal(cache.arrays(), want)


def test_keys(pair, managers):
    prompt, decoder = managers
    prefix, skipped = CacheKey(1, prefix_id=5), CacheKey(1, -1)
    offered = prompt.allocate_cache(PAGED, [skipped, prefix])
    source = fill(offered)
    with fails(Status.LLM_CACHE_KEY_ALREADY_EXIST, "prefix 5 of model 0"):
        prompt.allocate_cache(PAGED, [prefix])
    with fails(Status.LLM_PARAM_INVALID, "prefix_id"):
        prompt.allocate_cache(PAGED, [CacheKey(1, 1), CacheKey(1, prefix_id=6)])
    prompt.deallocate_cache(offered)

    cache, want = decoder.allocate_cache(PAGED), np.zeros_like(source)
    decoder.pull_cache(prefix, cache, batch_index=9)
    want[:, 9] = source[:, 1]
    decoder.pull_cache(CacheKeyByIdAndIndex(1, offered.cache_id, 4), cache, 2, size=8)
    want[:, 2, :2] = source[:, 4, :2]
    decoder.pull_cache(prefix, cache, 3, 4, src_cache_offset=8, dst_cache_offset=4)
    want[:, 3, 1] = source[:, 1, 2]
    np.testing.assert_array_equal(cache.arrays(), want)

    prompt.remove_cache_key(prefix)
    eventually(lambda: pair[0].stats()[0]["datadist"]["caches"] == 0)
    prompt.deallocate_cache(offered)
    with fails(Status.LLM_KV_CACHE_NOT_EXIST):
        offered.arrays()
    with fails(Status.LLM_PARAM_INVALID, "not allocated by this"):
        decoder.pull_cache(prefix, offered)
    with fails(Status.LLM_PARAM_INVALID, "DECODER"):
        prompt.pull_cache(prefix, offered)
    with fails(Status.LLM_NOT_YET_LINK):
        decoder.pull_cache(CacheKey(9, 1), cache)


def test_push_by_layer(managers):
    prompt, decoder = managers
    source, cache = prompt.allocate_blocks_cache(PAGED), decoder.allocate_blocks_cache(PAGED)
    sent, addresses = fill(source), cache.per_device_tensor_addrs[0]
    go = threading.Event()
    layers = Layers(lambda layer: go.wait())
    configs = [
        TransferConfig(2, addresses[2:], range(1)),
        TransferConfig(9, addresses),
        TransferConfig(2, [8, 8, 8, 8]),
        TransferConfig(2, addresses[:2], range(1, 2)),
    ]
    task = prompt.transfer_cache_async(source, layers, configs, [5, 6], [199, 0], 12)
    assert task.synchronize(10) == Status.LLM_WAIT_PROCESS_TIMEOUT
    go.set()
    assert task.get_results() == [OK, Status.LLM_NOT_YET_LINK, Status.LLM_PARAM_INVALID, OK]
    assert (task.synchronize(), layers.asked) == (Status.LLM_NOT_YET_LINK, [0, 1])
    want = np.zeros_like(sent)
    want[:, [199, 0]] = sent[[2, 3, 0, 1]][:, [5, 6]]
    np.testing.assert_array_equal(cache.arrays(), want)

    for ready in (lambda layer: layer == 0, lambda layer: 1 / (1 - layer)):
        task = prompt.transfer_cache_async(source, Layers(ready), configs[::3])
        assert task.get_results(AMPLE) == [OK, Status.LLM_FAILED]
    for arguments in (
        [[TransferConfig(2, addresses[:3])]],
        [[TransferConfig(2, addresses, src_batch_index=200)]],
        [configs, [1], None],
        [configs, [1], [1], 8],
        [[]],
    ):
        with fails(Status.LLM_PARAM_INVALID):
            prompt.transfer_cache_async(source, layers, *arguments)


def test_copy_and_swap(start):
    caches = start(LLMRole.MIX, 1).kv_cache_manager
    first, second = caches.allocate_cache(PAGED), caches.allocate_blocks_cache(PAGED)
    source, want = fill(first), fill(second)
    caches.copy_cache(second, first, 1, 2)
    caches.copy_cache(second, first, 3, 4, offset=4, size=4, req_id=1)
    caches.copy_blocks(second, {1: [5, 6], 3: [7]})
    want[:, 3, 1] = source[:, 4, 1]
    want[:, [1, 5, 6]], want[:, 7] = source[:, 2:3], want[:, 3]

    host = np.zeros((4, 2, 3), "int32")
    desc = CacheDesc(4, (2, 3), DataType.DT_INT32, Placement.HOST)
    cpu = KvCache.create_cpu_cache(desc, [tensor.ctypes.data for tensor in host])
    caches.swap_blocks(first, cpu, {10: 1, 11: 0})
    np.testing.assert_array_equal(host, source[:, [11, 10]])
    caches.swap_blocks(cpu, second, {0: 20})
    want[:, 20] = source[:, 11]
    with fails(Status.LLM_PARAM_INVALID, "block 2 is out of range"):
        caches.swap_blocks(second, cpu, {0: 2})
    with fails(Status.LLM_PARAM_INVALID, "size 12 at offset 4"):
        caches.copy_cache(second, first, offset=4, size=12)
    np.testing.assert_array_equal(second.arrays(), want)


def test_every_data_type_has_arrays_that_outlive_the_node(start):
    node = start(LLMRole.MIX, 1)
    arrays = {}
    for data_type in set(DataType) - {DataType.DT_STRING}:
        desc = CacheDesc(1, (3, 3), data_type)
        (arrays[data_type],) = node.kv_cache_manager.allocate_cache(desc).arrays()
        assert arrays[data_type].nbytes == desc.size
    node.finalize()
    assert not any(array.any() for array in arrays.values())
    assert (arrays[DataType.DT_BF16].dtype.name, arrays[DataType.DT_INT4].shape) == (
        "bfloat16",
        (5,),
    )


def test_link_results(pair, start):
    prompt, decoder, info = pair
    absent = cluster(5, (DECODER_IP, PROMPT_IP, free_port(PROMPT_HOST)))
    assert decoder.link_clusters([info]) == (OK, [Status.LLM_ALREADY_LINK])
    assert decoder.link_clusters([absent, info], 100) == (
        Status.LLM_LINK_FAILED,
        [Status.LLM_WAIT_PROCESS_TIMEOUT, Status.LLM_ALREADY_LINK],
    )
    assert decoder.link_clusters([info] * 17)[0] == Status.LLM_CLUSTER_NUM_EXCEED_LIMIT
    assert decoder.unlink_clusters([absent]) == (OK, [OK])
    assert decoder.unlink_clusters([cluster(1, (DECODER_IP, "203.0.113.9", 1))]) == (
        Status.LLM_UNLINK_FAILED,
        [Status.LLM_PARAM_INVALID],
    )
    with fails(Status.LLM_NOT_YET_LINK):
        decoder.check_link_status(5)
    with fails(Status.LLM_PARAM_INVALID, "DECODER"):
        prompt.link_clusters([info])

    as_integer = int.from_bytes(socket.inet_aton(DECODER_IP), "little")
    assert prompt.unlink_clusters([cluster(2, (PROMPT_IP, as_integer, 0))]) == (OK, [OK])
    assert prompt.stats()[0]["links"] == []
    assert decoder.unlink_clusters([info], force=True) == (OK, [OK])


def test_switch_role(pair, start):
    prompt, decoder, info = pair
    source = fill(decoder.kv_cache_manager.allocate_blocks_cache(PAGED, BlocksCacheKey(2)))
    with fails(Status.LLM_EXIST_LINK):
        prompt.switch_role(LLMRole.DECODER)
    decoder.unlink_clusters([info], AMPLE)
    with fails(Status.LLM_PARAM_INVALID, "llm.listenIpInfo"):
        decoder.switch_role(LLMRole.PROMPT)

    with fails(Status.LLM_PARAM_INVALID, "has the DECODER role already"):
        decoder.switch_role(LLMRole.DECODER)

    port = free_port(PROMPT_HOST)
    prompt.switch_role(LLMRole.DECODER)
    decoder.switch_role(LLMRole.PROMPT, {"llm.listenIpInfo": f"{DECODER_IP}:{port}"})
    assert prompt.link_clusters([cluster(2, (PROMPT_IP, DECODER_IP, port))], AMPLE) == (OK, [OK])
    cache = prompt.kv_cache_manager.allocate_blocks_cache(PAGED)
    prompt.kv_cache_manager.pull_blocks(BlocksCacheKey(2), cache, range(200), range(200))
    np.testing.assert_array_equal(cache.arrays(), source)

    with fails(Status.LLM_FEATURE_NOT_ENABLED, "llm.EnableSwitchRole"):
        start(LLMRole.MIX, 3, **{"llm.EnableSwitchRole": "0"}).switch_role(LLMRole.DECODER)


def test_two_devices_share_a_port(start):
    port, two = free_port(PROMPT_HOST), {"ge.exec.deviceId": "0;1"}
    prompt = start(LLMRole.PROMPT, 1, f"{PROMPT_IP}:{port};203.0.113.3:{port}", **two)
    decoder = start(LLMRole.DECODER, 2, **two)
    first = (DECODER_IP, PROMPT_IP, port)
    half = cluster(1, first, ("203.0.113.4", "203.0.113.5", port))
    assert decoder.link_clusters([half], 300)[0] == Status.LLM_LINK_FAILED
    assert [stats["links"] for stats in decoder.stats()] == [[], []]
    whole = cluster(1, first, ("203.0.113.4", "203.0.113.3", port))
    assert decoder.link_clusters([whole], AMPLE) == (OK, [OK])

    source = prompt.kv_cache_manager.allocate_cache(PAGED, [CacheKey(1, 1)])
    sent = [fill(source, device=device)[3, 0] for device in range(2)]
    cache = decoder.kv_cache_manager.allocate_cache(PAGED)
    decoder.kv_cache_manager.pull_cache(CacheKey(1, 1), cache)
    tensors = decoder.kv_cache_manager.get_cache_tensors(cache, 3)
    np.testing.assert_array_equal([tensor.numpy(copy=True)[0] for tensor in tensors], sent)


@pytest.mark.parametrize(
    ("fabric_name", "table", "ends", "want"),
    [
        ("auto", "", "10.1.2.3 10.1.2.4", "127.1.2.3 127.1.2.4"),
        ("hccl", "", "10.1.2.3 10.1.2.4", "10.1.2.3 10.1.2.4"),
        ("auto", "", "10.0.0.1 10.1.2.4", "10.0.0.1 10.1.2.4"),
        ("auto", "", "10.1.2.3 10.0.0.1", "127.1.2.3 10.0.0.1"),
        ("tcp", "10.1.2.4=10.0.0.2", "10.1.2.3 10.1.2.4", "0.0.0.0 10.0.0.2"),
        ("tcp", "10.1.2.4=10.0.0.2, 10.1.2.3=10.0.0.1", "10.1.2.3 10.1.2.4", "10.0.0.1 10.0.0.2"),
    ],
)
def test_device_ips_on_a_host_that_has_10_0_0_1(monkeypatch, fabric_name, table, ends, want):
    monkeypatch.setattr(_addresses, "_on_this_host", lambda ip: str(ip) == "10.0.0.1")
    found = _addresses.DeviceHosts(fabric_name, table).pair(*map(IPv4Address, ends.split()))
    assert list(map(str, found)) == want.split()


@pytest.mark.parametrize("in_c", [LLMRole.PROMPT, LLMRole.DECODER])
@pytest.mark.parametrize(
    ("table", "hosts"),
    [
        ("", [PROMPT_HOST, "127.0.113.2"]),
        (f"{PROMPT_IP}=127.5.0.1", ["127.5.0.1", "127.0.113.2"]),
        (f" {PROMPT_IP} = 127.5.0.1, {DECODER_IP}=127.5.0.2,", ["127.5.0.1", "127.5.0.2"]),
    ],
)
def test_a_script_and_a_udf_put_devices_on_the_same_hosts(start, monkeypatch, in_c, table, hosts):
    monkeypatch.setenv("PODLINK_FABRIC", "tcp")
    monkeypatch.setenv("PODLINK_DEVICE_HOSTS", table)
    options_type = ctypes.POINTER(podlink.node._NodeOptions)
    create = function(
        "PodlinkNodeCreateForDataDist", options_type, ctypes.c_char_p, ctypes.POINTER(HANDLE)
    )

    def started(role, *arguments):
        with monkeypatch.context() as patch:
            if role == in_c:  # its packed requests name the devices, as a UDF's do
                patch.setattr(podlink.node, "_create", lambda given, out: create(given, None, out))
                unchanged = _addresses.DeviceHosts("hccl", "")
                patch.setattr(_default_mode, "DeviceHosts", lambda *_: unchanged)
            return start(role, *arguments)

    port = free_port(hosts[0])
    prompt, decoder = started(LLMRole.PROMPT, 1, f"{PROMPT_IP}:{port}"), started(LLMRole.DECODER, 2)
    assert decoder.link_clusters([cluster(1, (DECODER_IP, PROMPT_IP, port))], AMPLE) == (OK, [OK])
    links = [eventually(lambda n=node: n.stats()[0]["links"])[0] for node in (decoder, prompt)]
    assert [link["address"].split(":")[0] for link in links] == hosts

    sent = fill(prompt.kv_cache_manager.allocate_cache(PAGED, [CacheKey(1, 1)]))
    cache = decoder.kv_cache_manager.allocate_cache(PAGED)
    decoder.kv_cache_manager.pull_cache(CacheKey(1, 1), cache)
    np.testing.assert_array_equal(np.array(cache.arrays())[:, 0], sent[:, 0])
    assert prompt.unlink_clusters([cluster(2, (PROMPT_IP, DECODER_IP, 0))], AMPLE) == (OK, [OK])


def test_listening_beyond_loopback_is_refused_by_default(monkeypatch):
    with fails(Status.LLM_FAILED, "PODLINK_SECRET"):
        open_node(LLMRole.PROMPT, 1, "0.0.0.0:0")
    monkeypatch.setenv("PODLINK_HCCL_LIBRARY", hccl_standin())
    with fails(Status.LLM_FAILED, "PODLINK_INSECURE"):
        open_node(LLMRole.PROMPT, 1, f"{PROMPT_IP}:26000")


@pytest.mark.parametrize("setting", ["PODLINK_SECRET", "PODLINK_INSECURE"])
def test_listening_beyond_loopback_on_request(setting):
    script = (
        "from podlink.llm_datadist import *; node = LLMDataDist(LLMRole.PROMPT, 1);"
        "node.init({'llm.listenIpInfo': '0.0.0.0:26000'}); print(node.stats()[0]['address'])"
    )
    output = subprocess.check_output(
        [*own_network(), "env", f"{setting}=1", sys.executable, "-c", script]
    )
    assert output == b"0.0.0.0:26000\n"


def test_the_names_of_cache_manager_mode_are_refused(start):
    node = start(LLMRole.DECODER, 1)
    for use in (
        lambda: node.cache_manager,
        lambda: node.link("name", {1: 0, 2: 1}, "{}"),
        lambda: node.unlink(1),
        lambda: node.query_register_mem_status(1),
    ):
        with fails(Status.LLM_PARAM_INVALID, "needs cache-manager mode"):
            use()


def test_a_row_pull_of_a_paged_cache_is_refused(managers):
    prompt, decoder = managers
    source = prompt.allocate_blocks_cache(PAGED, BlocksCacheKey(1))
    fill(source)
    cache = decoder.allocate_cache(PAGED)
    for key in CacheKeyByIdAndIndex(1, source.cache_id), CacheKeyByIdAndIndex(1, -1), CacheKey(1):
        with fails(Status.LLM_PARAM_INVALID):
            decoder.pull_cache(key, cache)
    assert not np.any(cache.arrays())


def test_cluster_info_says_which_devices_there_are_and_where_they_listen(start):
    port, second = free_port(PROMPT_HOST), int.from_bytes(bytes([203, 0, 113, 3]), "little")
    info = {
        "cluster_id": 1,
        "logic_device_id": ["0:0:0:0", "0:0:1:0"],
        "listen_ip_info": [{"ip": PROMPT_IP, "port": port}, {"ip": second, "port": port}],
    }
    with pytest.warns(UserWarning, match="ge.exec.deviceId has no effect: llm.ClusterInfo"):
        prompt = start(LLMRole.PROMPT, 1, **{"llm.ClusterInfo": json.dumps(info)})
    addresses = [stats["address"] for stats in prompt.stats()]
    assert addresses == [f"{PROMPT_HOST}:{port}", f"127.0.113.3:{port}"]
    for bad in ("[", '{"listen_ip_info": [{"ip": 1}]}', '{"logic_device_id": []}'):
        with fails(Status.LLM_PARAM_INVALID, "llm.ClusterInfo"):
            start(LLMRole.PROMPT, 1, **{"llm.ClusterInfo": bad})


def test_a_description_that_no_cache_can_have_is_refused(start):
    caches = start(LLMRole.MIX, 1).kv_cache_manager
    for desc in [
        CacheDesc(0, (2, 2), DataType.DT_INT8),
        CacheDesc(1, (2, 0), DataType.DT_INT8),
        CacheDesc(1, (2, -1), DataType.DT_INT8),
        CacheDesc(1, (1, 2), DataType.DT_INT8, batch_dim_index=1),
        CacheDesc(1, (2, 2), DataType.DT_STRING),
    ]:
        with fails(Status.LLM_PARAM_INVALID):
            caches.allocate_cache(desc)


def test_swapping_goes_by_the_shape_that_a_cache_was_made_with(start):
    caches = start(LLMRole.MIX, 1).kv_cache_manager
    desc, host = CacheDesc(1, (2, 4), DataType.DT_INT8), np.zeros((3, 4), "int8")
    cache, cpu = caches.allocate_cache(desc), KvCache.create_cpu_cache(desc, [host.ctypes.data])
    source = fill(cache)
    desc.update_dim(1, 6)
    caches.swap_blocks(cache, cpu, {0: 1})
    np.testing.assert_array_equal(host, [[0] * 4, source[0, 0], [0] * 4])
    desc.update_dim(1, 4)
    with fails(Status.LLM_PARAM_INVALID, "host memory"):
        caches.swap_blocks(cache, KvCache.create_cpu_cache(desc, [4096]), {0: 1})


def test_a_copy_of_a_cpu_cache_names_the_same_memory(start):
    caches = start(LLMRole.MIX, 1).kv_cache_manager
    desc, host = CacheDesc(1, (2, 4), DataType.DT_INT8), np.zeros((2, 4), "int8")
    cache, cpu = caches.allocate_cache(desc), KvCache.create_cpu_cache(desc, [host.ctypes.data])
    source = fill(cache)
    caches.swap_blocks(cache, cpu, {0: 0})
    caches.swap_blocks(cache, copy.deepcopy(cpu), {1: 1})
    np.testing.assert_array_equal(host, source[0])


def test_a_cpu_cache_that_is_read_only_is_a_source(start, tmp_path):
    caches, desc = start(LLMRole.MIX, 1).kv_cache_manager, CacheDesc(1, (2, 2), DataType.DT_INT8)
    (tmp_path / "blocks").write_bytes(bytes([1, 2, 3, 4]))
    host = np.memmap(tmp_path / "blocks", mode="r")
    cache, cpu = caches.allocate_cache(desc), KvCache.create_cpu_cache(desc, [host.ctypes.data])
    caches.swap_blocks(cpu, cache, {1: 0})
    assert cache.arrays()[0].tolist() == [[3, 4], [0, 0]]
    with fails(Status.LLM_PARAM_INVALID, "writable"):
        caches.swap_blocks(cache, cpu, {0: 0})


def test_mistakes(start):
    for kind, mistake in [
        (TypeError, lambda: LLMDataDist(1, 1)),
        (ValueError, lambda: LLMDataDist(LLMRole.MIX, -1)),
        (TypeError, lambda: CacheDesc(1, (1.5,), DataType.DT_INT8)),
        (ValueError, lambda: CacheDesc(1, (2, 2**63), DataType.DT_INT8)),
        (TypeError, lambda: CacheKey(1, 1, prompt_cluster_id=1)),
        (ValueError, lambda: LLMClusterInfo().append_local_ip_info("10.0.0", 1)),
        (TypeError, lambda: start(LLMRole.MIX, 1, **{"ge.exec.deviceId": 0})),
        (LLMException, lambda: start(LLMRole.MIX, 1, **{"llm.SyncKvCacheWaitTime": "1s"})),
        (LLMException, lambda: start(LLMRole.MIX, 1, **{"podlink.fabric": "rdma"})),
        (LLMException, lambda: start(LLMRole.MIX, 1, **{"podlink.device_hosts": "a=b"})),
        (LLMException, lambda: start(LLMRole.PROMPT, 1, PROMPT_IP)),
    ]:
        with pytest.raises(kind):
            mistake()

    node = start(LLMRole.MIX, 1)
    caches = node.kv_cache_manager
    with fails(Status.LLM_DEVICE_OUT_OF_MEMORY) as caught:
        caches.allocate_cache(CacheDesc(1, (2**50,), DataType.DT_INT8))
    copied = pickle.loads(pickle.dumps(caught.value))  # as from a worker process
    assert isinstance(copied, RuntimeError) and isinstance(copied, podlink.Error)
    assert (copied.status_code, copied.code) == (0x5010B00E, podlink.Code.RESOURCE_EXHAUSTED)
    node.finalize()
    assert not caches.is_initialized()
    for use in (lambda: caches.allocate_cache(PAGED), lambda: node.kv_cache_manager):
        with fails(Status.LLM_ENGINE_FINALIZED):
            use()
