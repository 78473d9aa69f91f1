"""Two processes in cache-manager mode, written as for Huawei's llm_datadist package.

Each registers tensors of its own, both link by a rank table, and the decoder pulls two blocks.
Only the import is podlink's, and the tensors are in host memory.

    python llm_datadist_cache_manager.py
"""

import json
import multiprocessing
import sys
import time
from multiprocessing.synchronize import Barrier

import numpy as np

from podlink import llm_datadist
from podlink.llm_datadist import BlocksCacheKey, DataType, LLMRole, RegisterMemStatus

PROMPT, DECODER = 1, 2
CACHE = llm_datadist.CacheDesc(num_tensors=4, shape=(16, 128, 64), data_type=DataType.DT_FLOAT16)
# No host has these IPs, so the two meet on loopback.
DEVICES = [
    {"rank_id": "0", "device_id": "0", "device_ip": "203.0.113.1"},
    {"rank_id": "1", "device_id": "1", "device_ip": "203.0.113.2"},
]
RANK_TABLE = {
    "version": "1.2",
    "status": "completed",
    "server_count": "1",
    "server_list": [{"server_id": "node", "device": DEVICES}],
}


def run(role: LLMRole, cluster_id: int, pulled: Barrier) -> None:
    config = llm_datadist.LLMConfig()
    config.device_id = cluster_id - 1
    config.enable_cache_manager = True
    config.sync_kv_timeout = 30_000
    node = llm_datadist.LLMDataDist(role, cluster_id)
    node.init(config.generate_options())

    tensors = np.zeros((CACHE.num_tensors, *CACHE.shape), np.float16)
    if role == LLMRole.PROMPT:
        tensors[...] = np.arange(16).reshape(16, 1, 1)  # each block holds its number
    addresses = [tensor.ctypes.data for tensor in tensors]
    caches = node.cache_manager
    cache = caches.register_blocks_cache(CACHE, addresses, BlocksCacheKey(cluster_id))

    comm_id = node.link("example", {PROMPT: 0, DECODER: 1}, json.dumps(RANK_TABLE))
    while (status := node.query_register_mem_status(comm_id)) == RegisterMemStatus.PREPARING:
        time.sleep(0.01)
    if status != RegisterMemStatus.OK:
        sys.exit("the link failed")

    if role == LLMRole.DECODER:
        print("link:", status.name)
        caches.pull_blocks(BlocksCacheKey(PROMPT), cache, src_blocks=[7, 3], dst_blocks=[0, 1])
        print("pulled:", [np.unique(tensors[:, block]).item() for block in range(3)])
    pulled.wait()
    node.unlink(comm_id)
    caches.unregister_cache(cache.cache_id)
    node.finalize()


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    barrier = spawn.Barrier(2)
    prompt = spawn.Process(target=run, args=(LLMRole.PROMPT, PROMPT, barrier), daemon=True)
    prompt.start()
    run(LLMRole.DECODER, DECODER, barrier)
    prompt.join()
