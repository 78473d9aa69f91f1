"""The options and the plain objects of podlink.llm_datadist."""

import copy
import dataclasses
import pickle
import socket

import numpy as np
import pytest
from datadist import POOL, fails, host_ip
from datadist import plain_environment as plain_environment
from helpers import free_port

from podlink import llm_datadist
from podlink.llm_datadist import (
    BlocksCacheKey,
    CacheDesc,
    CacheKey,
    CacheKeyByIdAndIndex,
    CacheManager,
    DataType,
    KvCacheManager,
    LLMClusterInfo,
    LLMConfig,
    LLMDataDist,
    LLMException,
    LLMRole,
    MemInfo,
    Memtype,
    Tensor,
    TensorDesc,
    TransferConfig,
    TransferWithCacheKeyConfig,
)
from podlink.llm_datadist import LLMStatusCode as Status

pytestmark = pytest.mark.filterwarnings("error")

MANAGER = {"llm.EnableCacheManager": "1"}
INT8 = DataType.DT_INT8

# An attribute, a value, the option that it makes, and its text.
ATTRIBUTES = [
    ("device_id", [0, 1], "ge.exec.deviceId", "0;1"),
    ("listen_ip_info", "127.0.0.1:1", "llm.listenIpInfo", "127.0.0.1:1"),
    ("sync_kv_timeout", 5, "llm.SyncKvCacheWaitTime", "5"),
    ("enable_switch_role", False, "llm.EnableSwitchRole", "0"),
    ("enable_cache_manager", True, "llm.EnableCacheManager", "1"),
    ("enable_remote_cache_accessible", True, "llm.EnableRemoteCacheAccessible", "1"),
    ("cluster_info", "{}", "llm.ClusterInfo", "{}"),
    ("local_comm_res", "", "llm.LocalCommRes", ""),
    ("transfer_backend", "hixl", "llm.TransferBackend", "hixl"),
    ("mem_pool_cfg", POOL, "llm.MemPoolConfig", POOL),
    ("host_mem_pool_cfg", POOL, "llm.HostMemPoolConfig", POOL),
    ("link_total_time", 0, "llm.LinkTotalTime", "0"),
    ("link_retry_count", 100, "llm.LinkRetryCount", "100"),
    ("rdma_traffic_class", 132, "llm.RdmaTrafficClass", "132"),
    ("rdma_service_level", 4, "llm.RdmaServiceLevel", "4"),
    ("mem_utilization", 0.5, "llm.MemoryUtilization", "0.5"),
    ("deploy_res_path", "path", "llm.deployResPath", "path"),
    ("buf_pool_cfg", "{}", "llm.BufPoolCfg", "{}"),
    ("global_resource_config", "{}", "llm.GlobalResourceConfig", "{}"),
    ("output_max_size", 9, "llm.OutputMaxSize", "9"),
]


@pytest.fixture
def start(stack):
    def started(options, role=LLMRole.DECODER):
        node = LLMDataDist(role, 1)
        stack.callback(node.finalize)
        node.init(options)
        return node

    return started


@pytest.mark.parametrize(("attribute", "value", "option", "text"), ATTRIBUTES)
def test_each_attribute_makes_its_option(attribute, value, option, text):
    config = LLMConfig()
    setattr(config, attribute, value)
    with pytest.raises(TypeError, match=attribute):
        setattr(config, attribute, b"1")
    assert getattr(config, attribute) == value
    want = {"llm.MemoryUtilization": "0.95", option: text}
    assert config.generate_options() == config.gen_options() == config.options == want


def test_an_attribute_may_be_given_as_its_option_has_it():
    want = LLMConfig([0, 1], "127.0.0.1:1;127.0.0.2:1", 5, True, False).generate_options()
    for ids, on, off in ("0;1", "1", "0"), (["0", "1"], 1, 0):
        config = LLMConfig(ids, ["127.0.0.1:1", "127.0.0.2:1"], "5", on, off)
        assert config.generate_options() == want
    for mistake in {"device_id": "npu:0"}, {"enable_switch_role": "yes"}, {"listen_ip_info": [1]}:
        with pytest.raises(TypeError):
            LLMConfig(**mistake)


def test_a_script_may_extend_the_plain_objects_and_rebuild_them():
    @dataclasses.dataclass
    class Config(LLMConfig):
        rank: int = 0

        def __post_init__(self):
            self.device_id = self.rank

    assert Config(rank=3).generate_options()["ge.exec.deviceId"] == "3"
    for thing in LLMClusterInfo(), TransferConfig(1, [8]):
        thing.label = "mine"  # with no warning
    (config := LLMConfig(0)).generate_options()
    for thing in CacheDesc(1, [2], INT8), config:
        assert type(thing)(**vars(thing)) == thing == pickle.loads(pickle.dumps(thing, 0))
    assert Tensor(array=np.arange(2)).numpy().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("attribute", "value"),
    [
        ("device_id", 2**31),
        ("sync_kv_timeout", 0),
        ("sync_kv_timeout", "1s"),
        ("link_total_time", -1),
        ("link_retry_count", 101),
        ("rdma_service_level", 2**32),
        ("mem_utilization", 1.5),
    ],
)
def test_a_value_out_of_range_is_both_kinds_of_error(attribute, value):
    with fails(Status.LLM_PARAM_INVALID, attribute) as caught:
        setattr(LLMConfig(), attribute, value)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), ValueError)


def test_the_dictionary_of_options():
    config = LLMConfig(0, ge_options={"llm.MemoryUtilization": "0.5"})
    first = config.generate_options()
    config.device_id = 1
    second = config.generate_options()
    assert first == {"ge.exec.deviceId": "0", "llm.MemoryUtilization": "0.5"} != second
    config.options["more"] = "1"
    assert config.options is second is config.gen_options() and second["more"] == "1"
    (other := copy.copy(config)).device_id = 2
    assert other.options["more"] == "1" and second["ge.exec.deviceId"] == "1"
    with pytest.raises(TypeError):
        config.ge_options = {"name": 1}
    with pytest.warns(UserWarning, match="devce_id has no effect.*is device_id meant"):
        config.devce_id = 1


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"llm.RdmaTrafficClass": "132"}, "llm.RdmaTrafficClass has no effect: it tunes a device"),
        ({"llm.MemoryUtilization": "0.5"}, "llm.MemoryUtilization"),
        ({"ge.flowGraphMemMaxSize": "1"}, "ge.flowGraphMemMaxSize has no effect"),
        ({"llm.SyncKVCacheWaitTime": "1"}, "is llm.SyncKvCacheWaitTime meant"),
        ({"podlink.fabrik": "tcp"}, "is podlink.fabric meant"),
        ({"llm.EnableSwitchRole": "true"}, "only '1'"),
        ({"llm.MemPoolConfig": POOL}, "belongs to cache-manager mode"),
        ({"llm.EnableRemoteCacheAccessible": "1"}, "belongs to cache-manager mode"),
        ({"llm.listenIpInfo": "127.0.0.1:1"}, "only a prompt node listens"),
        ({"llm.ClusterInfo": '{"cluster_id": 2}'}, "cluster_id in option llm.ClusterInfo"),
        (MANAGER | {"llm.ClusterInfo": "{}"}, "llm.ClusterInfo"),
        (MANAGER | {"llm.LinkRetryCount": "2"}, "llm.LinkRetryCount"),
        (MANAGER | {"llm.MemPoolConfig": '{"memory_size": 1, "pageshift": 9}'}, "is page_shift"),
    ],
)
def test_an_option_with_no_effect_gets_one_warning(start, options, warning):
    with pytest.warns(UserWarning, match=warning) as caught:
        assert start(options).stats()
    assert [each.filename for each in caught] == [__file__]


def test_later_calls_warn_of_what_they_do_not_change(start):
    config = LLMConfig(0, enable_switch_role=True)
    node = start(config.generate_options())
    node.switch_role(LLMRole.MIX, config.generate_options())
    with pytest.warns(UserWarning, match="llm.SyncKvCacheWaitTime has no effect"):
        node.switch_role(LLMRole.DECODER, {"llm.SyncKvCacheWaitTime": "5"})
    node.init(config.generate_options())
    with pytest.warns(UserWarning, match="a second init has no effect"):
        node.init({})


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"llm.LocalCommRes": "", "llm.EnableCacheManager": "0"}, "llm.LocalCommRes needs"),
        ({"llm.TransferBackend": "hixl"}, "llm.TransferBackend needs"),
        (MANAGER | {"llm.TransferBackend": "hixl"}, "llm.listenIpInfo"),
        (MANAGER | {"llm.TransferBackend": "hccl"}, "only 'hixl'"),
        (MANAGER | {"ge.exec.deviceId": "0;1"}, "one device"),
        (MANAGER | {"llm.listenIpInfo": "127.0.0.1:1;127.0.0.1:2"}, "llm.listenIpInfo"),
        (MANAGER | {"llm.MemPoolConfig": "{}"}, "memory_size"),
        (MANAGER | {"llm.HostMemPoolConfig": '{"memory_size": 1, "page_shift": 9}'}, "10 to 30"),
        (MANAGER | {"llm.LinkTotalTime": "-1"}, "llm.LinkTotalTime"),
        (MANAGER | {"podlink.link_ports": "9-8"}, "link_ports"),
    ],
)
def test_options_that_are_refused(start, options, text):
    with fails(Status.LLM_PARAM_INVALID, text):
        start(options)
    assert start(MANAGER).cache_manager


def test_one_node_in_cache_manager_mode_to_a_process(start):
    with socket.create_server((host_ip(1), 0)) as taken:
        with fails(Status.LLM_FAILED, "in use"):
            start(MANAGER | {"llm.listenIpInfo": "{}:{}".format(*taken.getsockname())})
    with fails(Status.LLM_FEATURE_NOT_ENABLED, "not hccl"):
        start(MANAGER | {"podlink.fabric": "hccl"})
    node = start({"llm.LocalCommRes": "", "llm.listenIpInfo": f"127.0.0.1:{free_port()}"})
    with fails(Status.LLM_FAILED, "finalize that first"):
        start(MANAGER)
    assert isinstance(start({}).kv_cache_manager, KvCacheManager)
    for use in lambda: node.kv_cache_manager, lambda: node.check_link_status(1):
        with fails(Status.LLM_PARAM_INVALID, "not part of cache-manager mode"):
            use()
    node.finalize()
    with pytest.raises(RuntimeError, match="call init"):
        node.link_clusters([])
    assert isinstance(start(MANAGER).cache_manager, CacheManager)


def test_cluster_info():
    info = LLMClusterInfo()
    assert (info.remote_cluster_id, info.remote_role_type) == (None, None)
    info.remote_role_type = LLMRole.PROMPT
    info.append_local_ip_info("1.2.3.4", 5)
    info.append_remote_ip_info(0x04030201, 6)
    assert info.local_ip_info_list + info.remote_ip_info_list == [(0x04030201, 5), (0x04030201, 6)]


def test_cache_desc():
    desc = CacheDesc(2, (4, -1, 3), DataType.DT_FLOAT16, seq_len_dim_index=1)
    with fails(Status.LLM_PARAM_INVALID, "unknown size"):
        _ = desc.size
    shape = desc.shape
    desc.update_dim(1, 5)
    desc.update_dim(0, 2)
    assert (shape, desc.size, desc.batch_size, desc.batch_dim) == ([2, 5, 3], 60, 4, 0)
    assert dataclasses.replace(desc, batch_dim_index=2).batch_size == 3


def test_tensor():
    array = np.arange(6, dtype="int32").reshape(2, 3)
    desc = TensorDesc(DataType.DT_INT32, (2, 3))
    assert (desc.dtype, desc.shape) == (DataType.DT_INT32, [2, 3])
    handle = array.ctypes.data
    for tensor in [
        Tensor(array),
        Tensor(Tensor(array, desc), desc),
        Tensor(handle, desc),
        Tensor.from_tensor_tuple((handle, 3, (2, 3))),
    ]:
        assert tensor.numpy().ctypes.data == handle != tensor.numpy(copy=True).ctypes.data
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    text = Tensor(np.array(["a", "bc"]), TensorDesc(DataType.DT_STRING, [2]))
    assert text.numpy(copy=True).tolist() == ["a", "bc"]
    assert Tensor(np.ones(2, "uint16"), TensorDesc(DataType.DT_BF16, [2])).numpy().sum() == 2
    for mistake in [
        lambda: Tensor(array.T),
        lambda: Tensor(array, TensorDesc(DataType.DT_FLOAT, (2, 3))),
        lambda: Tensor(array, TensorDesc(DataType.DT_INT32, (3, 2))),
        lambda: Tensor(Tensor(array), TensorDesc(DataType.DT_INT32, [6])),
        lambda: Tensor(handle).numpy(),
        lambda: Tensor(8, desc).numpy(),
    ]:
        with pytest.raises(RuntimeError):
            mistake()


def test_status_codes():
    names = (
        "PREFIX_ALREADY_EXIST PREFIX_NOT_EXIST SEQ_LENOVERLIMIT NO_FREE_BLOCK BLOCKS_OUT_OF_MEMORY"
    )
    assert [Status[f"LLM_{name}"] - 0x5010B000 for name in names.split()] == [15, 16, 17, 18, 19]
    seen = [llm_datadist.Status(code) for code in (0, 507053, 507057, 12345)]
    assert [(status.is_ok(), status.status_code.name) for status in seen] == [
        (True, "LLM_SUCCESS"),
        (False, "LLM_DEVICE_MEM_ERROR"),
        (False, "LLM_SUSPECT_REMOTE_ERROR"),
        (False, "LLM_UNKNOWN_ERROR"),
    ]


@pytest.mark.parametrize("manager", [CacheManager, KvCacheManager])
def test_check_cache_key(manager):
    manager.check_cache_key(CacheKey(1, 2))
    manager.check_cache_key(CacheKey(1, 2**64 - 1, prefix_id=2))
    for key in CacheKey(1, 2**64 - 1), CacheKey(1, 2, prefix_id=2):
        with fails(Status.LLM_PARAM_INVALID, "either"):
            manager.check_cache_key(key)


def by_key(*arguments):
    return TransferWithCacheKeyConfig(BlocksCacheKey(7), *arguments)


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        (TypeError, lambda: setattr(LLMClusterInfo(), "remote_cluster_id", "1")),
        (ValueError, lambda: setattr(LLMClusterInfo(), "remote_cluster_id", 2**64)),
        (TypeError, lambda: LLMClusterInfo().append_remote_ip_info(1.0, 1)),
        (ValueError, lambda: LLMClusterInfo().append_remote_ip_info(1, 2**16)),
        (TypeError, lambda: CacheDesc(1, [2], 2)),
        (TypeError, lambda: CacheDesc(1, [2], INT8, kv_tensor_format=1)),
        (LLMException, lambda: CacheDesc(1, [2], INT8, batch_dim_index=1)),
        (LLMException, lambda: CacheDesc(1, [2], INT8, seq_len_dim_index=1)),
        (ValueError, lambda: CacheKeyByIdAndIndex(1, 2**63)),
        (ValueError, lambda: CacheKeyByIdAndIndex(1, 1, 2**32)),
        (TypeError, lambda: MemInfo(0, 1, 1)),
        (ValueError, lambda: MemInfo(Memtype.MEM_TYPE_DEVICE, -1, 1)),
        (TypeError, lambda: Tensor([1])),
        (TypeError, lambda: TensorDesc(3, [1])),
        (TypeError, lambda: setattr(TransferConfig(1, [8]), "dst_addrs", ["8"])),
        (TypeError, lambda: setattr(TransferConfig(1, [8]), "src_layer_range", [0])),
        (ValueError, lambda: setattr(TransferConfig(1, [8]), "src_batch_index", -1)),
        (LLMException, lambda: TransferConfig(1, [8], range(0, 4, 2))),
        (TypeError, lambda: TransferWithCacheKeyConfig(CacheKey(1, 1), range(1), range(1))),
        (LLMException, lambda: by_key()),
        (LLMException, lambda: by_key(range(1), range(2))),
        (LLMException, lambda: by_key(range(1), range(1), 1)),
    ],
)
def test_mistakes(kind, mistake):
    with pytest.raises(kind):
        mistake()
