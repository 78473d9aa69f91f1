"""A prompt process and a decoder process, written as for Huawei's llm_datadist package.

The decoder pulls one request's cache by its key, and is pushed another layer by layer. Only the
import, and the arrays() that stand in for a model, are podlink's.

    python llm_datadist_port.py [PORT]
"""

import multiprocessing
import sys
from multiprocessing.connection import Connection

import numpy as np

from podlink import llm_datadist
from podlink.llm_datadist import CacheKey, DataType, LLMRole, LLMStatusCode

PROMPT, DECODER = 1, 2
# The IPs of two devices. No host has them, so both nodes meet on loopback.
PROMPT_IP, DECODER_IP = "203.0.113.1", "203.0.113.2"
LAYERS = 4
CACHE = llm_datadist.CacheDesc(2 * LAYERS, (2, 128, 8, 64), DataType.DT_FLOAT16)


class Prefill(llm_datadist.LayerSynchronizer):
    """Computes each layer of row 1 just before it is sent."""

    def __init__(self, cache: llm_datadist.KvCache) -> None:
        self.arrays = cache.arrays()

    def synchronize_layer(self, layer_index: int, timeout_in_millis: int | None) -> bool:
        for array in self.arrays[2 * layer_index : 2 * layer_index + 2]:
            array[1] = 100 + layer_index
        return True


def start(role: LLMRole, cluster_id: int, listen: str | None = None) -> llm_datadist.LLMDataDist:
    config = llm_datadist.LLMConfig()
    config.device_id = 0
    config.sync_kv_timeout = 30_000
    config.listen_ip_info = listen
    node = llm_datadist.LLMDataDist(role, cluster_id)
    node.init(config.generate_options())
    return node


def prompt(port: int, decoder: Connection) -> None:
    node = start(LLMRole.PROMPT, PROMPT, f"{PROMPT_IP}:{port}")
    caches = node.kv_cache_manager
    cache = caches.allocate_cache(CACHE, [CacheKey(PROMPT, req_id=7)])
    for index, array in enumerate(cache.arrays()):
        array[0] = index
    decoder.send("request 7 is ready")

    target = llm_datadist.TransferConfig(DECODER, decoder.recv(), src_batch_index=1)
    task = caches.transfer_cache_async(cache, Prefill(cache), [target])
    decoder.send(task.synchronize())
    caches.deallocate_cache(cache)
    decoder.recv()
    node.finalize()


def decode(port: int, prompt: Connection) -> None:
    node = start(LLMRole.DECODER, DECODER)
    cluster = llm_datadist.LLMClusterInfo()
    cluster.remote_cluster_id = PROMPT
    cluster.append_local_ip_info(DECODER_IP, 0)
    cluster.append_remote_ip_info(PROMPT_IP, port)
    prompt.recv()
    status, _ = node.link_clusters([cluster], timeout=30_000)
    print("link:", status.name)

    caches = node.kv_cache_manager
    pulled, pushed = caches.allocate_cache(CACHE), caches.allocate_cache(CACHE)
    caches.pull_cache(CacheKey(PROMPT, req_id=7), pulled)
    print("pulled:", [np.unique(array[0]).item() for array in pulled.arrays()])

    prompt.send(pushed.per_device_tensor_addrs[0])
    if (status := prompt.recv()) != LLMStatusCode.LLM_SUCCESS:
        sys.exit(f"the push failed: {status.name}")
    print("pushed:", [np.unique(array[0]).item() for array in pushed.arrays()])

    node.unlink_clusters([cluster])
    prompt.send("done")
    node.finalize()


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 26000
    here, there = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    child = spawn.Process(target=prompt, args=(port, there), daemon=True)
    child.start()
    there.close()
    decode(port, here)
    child.join()
