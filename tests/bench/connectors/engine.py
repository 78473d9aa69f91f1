"""A vLLM instance with no model: the real scheduler, cache and calls to the connector."""

import dataclasses
import json
import os
import random
import socket
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from kv.ends import POOL_BYTES, TIMEOUT, End, Job
from vllm import SamplingParams, distributed
from vllm.config import (
    CacheConfig,
    KVTransferConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized
from vllm.platforms import current_platform
from vllm.v1.core import kv_cache_planning
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.cpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

LAYERS, KV_HEADS, HEAD_SIZE = 32, 8, 128  # Llama-3-8B's
BLOCK_TOKENS = 32  # the least that vLLM takes on a CPU
PAGE_BYTES = BLOCK_TOKENS * KV_HEADS * HEAD_SIZE * 2 * 2  # keys and values, in bfloat16
BLOCKS = POOL_BYTES // LAYERS // PAGE_BYTES
MAX_TOKENS = (BLOCKS - 1) * BLOCK_TOKENS  # vLLM keeps one block back
IDLE_SECONDS = 0.001  # vLLM's engine sleeps this long after a step that only polls

_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 32 * HEAD_SIZE,
    "num_attention_heads": 32,
    "num_key_value_heads": KV_HEADS,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": 8192,
}


def model_config():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_MODEL))
        return ModelConfig(
            folder, dtype="bfloat16", max_model_len=MAX_TOKENS, skip_tokenizer_init=True
        )


@dataclasses.dataclass(frozen=True)
class _Moved(Job):
    """The blocks that the two schedulers chose."""

    blocks: tuple = ()

    def lists(self):
        return [np.add.outer(np.arange(LAYERS) * BLOCKS, each).ravel() for each in self.blocks]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _config(model, connector):
    scheduler = SchedulerConfig(
        max_model_len=MAX_TOKENS,
        is_encoder_decoder=False,
        max_num_batched_tokens=MAX_TOKENS,
        async_scheduling=False,
    )
    config = VllmConfig(
        model,
        cache_config=CacheConfig(block_size=BLOCK_TOKENS, enable_prefix_caching=False),
        scheduler_config=scheduler,
        kv_transfer_config=KVTransferConfig(kv_role="kv_both", **connector),
    )
    config.cache_config.kv_cache_layout = "LBHNC"  # what NixlConnector asks for
    config.cache_config.num_gpu_blocks = BLOCKS
    return config


def _plan(config):
    spec = AttentionSpec(
        block_size=BLOCK_TOKENS, num_kv_heads=KV_HEADS, head_size=HEAD_SIZE, dtype=torch.bfloat16
    )
    layers = {f"layers.{index}": FullAttentionManager.layer_config(spec) for index in range(LAYERS)}
    groups = kv_cache_planning.get_kv_cache_groups(config, layers)
    plan = kv_cache_planning.get_kv_cache_config_from_groups(config, groups, BLOCKS)
    plan.hash_block_size = BLOCK_TOKENS
    return plan


def _start_worker(config, plan, caches):
    # On a CPU, NixlConnector would confine both instances to the same one core.
    unconfined = mock.patch.object(type(current_platform), "discover_numa_topology", list)
    with set_current_vllm_config(config), unconfined, tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        ensure_kv_transfer_initialized(config, plan)
        return ActiveKVConnector(config, caches)


class Engine(End):
    def __init__(self, model, connector):
        super().__init__()
        os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(_free_port())
        config = _config(model, connector)
        plan, layout = _plan(config), config.cache_config.get_resolved_kv_cache_layout()
        caches = allocate_kv_cache(plan, torch.device("cpu"), layout, [BLOCK_TOKENS])
        memory = caches["layers.0"].untyped_storage()
        self.pool = torch.empty(0, dtype=torch.uint8).set_(memory).numpy()
        assert self.pool.nbytes >= POOL_BYTES
        self.worker = _start_worker(config, plan, caches)
        self.scheduler = Scheduler(
            config, plan, StructuredOutputManager(config), BLOCK_TOKENS, BLOCK_TOKENS
        )
        handshake = self.worker.kv_connector.get_handshake_metadata()
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): handshake})

    def _add(self, name, tokens, shuffled, params):
        """A new instance gives out consecutive blocks, and one that has served long does not."""
        free = self.scheduler.kv_cache_manager.block_pool.free_block_queue
        blocks = sorted(free.popleft_n(BLOCKS - 1), key=lambda block: block.block_id)
        if shuffled:
            random.Random(f"{name} {list(params)}").shuffle(blocks)
        free.append_n(blocks)
        sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
        self.scheduler.add_request(Request(name, [0] * tokens, sampling, None))

    def _execute(self, scheduled):
        self.worker.pre_forward(scheduled)
        return self.worker.post_forward(scheduled.finished_req_ids)

    def _update(self, scheduled, report):
        names = list(scheduled.num_scheduled_tokens)
        output = ModelRunnerOutput(names, [[0] for _ in names], kv_connector_output=report)
        results = self.scheduler.update_from_output(scheduled, output).values()
        return [each for result in results for each in result.outputs]

    def _step(self):
        scheduled = self.scheduler.schedule()
        return self._update(scheduled, self._execute(scheduled))

    def _blocks(self, name):
        (blocks,) = self.scheduler.kv_cache_manager.get_block_ids(name)
        return blocks

    def prefill(self, name, tokens, shuffled):
        """Returns the request's parameters for decode, and its blocks, which are then held."""
        self._add(name, tokens, shuffled, {"do_remote_decode": True})
        (output,) = self._step()
        self._step()  # the worker hears that the request has finished
        return output.kv_transfer_params, self._blocks(name)

    def drain(self):
        """Steps as vLLM's engine does, until every block is free again."""
        deadline, pool = time.monotonic() + TIMEOUT, self.scheduler.kv_cache_manager.block_pool
        while pool.get_num_free_blocks() < BLOCKS - 1:
            assert time.monotonic() < deadline, "the request's blocks were not released"
            self._step()
            time.sleep(IDLE_SECONDS)

    def load(self, name, tokens, shuffled, params):
        """Returns the seconds from the step that starts the load until one reports its end."""
        self._add(name, tokens, shuffled, params)
        scheduled = self.scheduler.schedule()
        self.loaded, begun = self._blocks(name), time.perf_counter()
        while name not in ((report := self._execute(scheduled)).finished_recving or ()):
            assert time.perf_counter() - begun < TIMEOUT, "the load did not end"
            self._update(scheduled, report)
            time.sleep(IDLE_SECONDS)
            scheduled = self.scheduler.schedule()
        seconds = time.perf_counter() - begun
        assert not report.failed_recving and not report.invalid_block_ids, "the load failed"
        self._update(scheduled, report)
        return seconds

    def check_loaded(self, source):
        self.check(_Moved(PAGE_BYTES, LAYERS * len(source), 0, blocks=(source, self.loaded)))
