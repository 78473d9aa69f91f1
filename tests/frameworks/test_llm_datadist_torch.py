"""Torch tensors in cache-manager mode, registered by address as the vendor's examples do."""

import torch
from datadist import POOL, device_ip, dial, host_ip, open_manager
from datadist import plain_environment as plain_environment
from helpers import free_port

from podlink.llm_datadist import BlocksCacheKey, CacheDesc, DataType


def test_torch_tensors_are_registered_by_data_ptr(stack):
    port = free_port(host_ip(1))
    node = open_manager(1, listen_ip_info=f"{device_ip(1)}:{port}", mem_pool_cfg=POOL)
    stack.callback(node.finalize)
    caches, desc = node.cache_manager, CacheDesc(2, (3, 10), DataType.DT_BF16)
    tensors = [torch.rand(3, 10).bfloat16() for _ in range(2)]
    caches.register_blocks_cache(desc, [t.data_ptr() for t in tensors], BlocksCacheKey(1))
    dial(node, 1, port)

    cache = caches.allocate_blocks_cache(desc)
    caches.pull_blocks(BlocksCacheKey(1), cache, [0, 1, 2], [2, 1, 0])
    for array, tensor in zip(cache.arrays(), tensors, strict=True):
        assert torch.equal(torch.from_dlpack(array), tensor.flip(0))
