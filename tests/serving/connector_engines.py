"""vLLM instances inside the test's process, stepped by hand.

The scheduler, the planning and allocation of caches, the runner's calls to the connector and the
merging of the ranks' reports are vLLM's own. Only the model is not: see connector_layers.py.
"""

import copy
import functools
import itertools
import json
import logging
import pickle
import random
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch
from connector_layers import DENSE, Attention, histories
from helpers import TIMEOUT
from vllm import SamplingParams
from vllm.config import CacheConfig, KVTransferConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.cpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

MAX_TOKENS = 512
_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 8,
    "num_hidden_layers": 2,
}
_names = (f"request-{number}" for number in itertools.count())
_tokens = random.Random(0)


def new_prompt(length):
    return _tokens.choices(range(1000), k=length)


@functools.cache
def _common_config():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_LLAMA))
        model = ModelConfig(
            folder, dtype="float32", max_model_len=MAX_TOKENS, skip_tokenizer_init=True
        )
        scheduler = SchedulerConfig(
            max_model_len=MAX_TOKENS,
            is_encoder_decoder=False,
            max_num_batched_tokens=96,  # so that long prompts take several steps
            max_num_seqs=16,
            async_scheduling=False,
        )
        config = VllmConfig(model, cache_config=CacheConfig(), scheduler_config=scheduler)
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    kv_cache_utils.init_none_hash(sha256)
    return config


def _changed(config, **changes):
    """A copy that has not been through vLLM's checks, which would want real devices."""
    config = copy.copy(config)
    vars(config).update(changes)
    return config


def make_config(*, role="kv_both", policy="fail", **settings):
    config = copy.copy(_common_config())
    for part in ("model", "cache", "scheduler", "parallel", "compilation", "attention"):
        vars(config)[f"{part}_config"] = copy.copy(getattr(config, f"{part}_config"))
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="PodlinkConnector",
        kv_connector_module_path="podlink.vllm",
        kv_role=role,
        kv_load_failure_policy=policy,
        kv_connector_extra_config=settings,
    )
    return config


class Engine:
    """Further keywords are make_config's. `shared` maps a layer to the one whose cache it uses."""

    def __init__(
        self,
        layers=DENSE,
        *,
        width=1,
        block=16,
        kernel_block=None,
        layout="LBHNC",
        blocks=200,
        dtype=torch.float32,
        prefix_caching=True,
        max_running=16,
        overlapping=False,
        shared=(),
        adjust=lambda config: None,
        **options,
    ):
        self.config = config = make_config(**options)
        self.layers = {f"layers.{index}": layer for index, layer in enumerate(layers)}
        config.parallel_config.tensor_parallel_size = width
        config.scheduler_config.max_num_seqs = max_running
        config.scheduler_config.async_scheduling = overlapping
        vars(config.cache_config).update(
            block_size=block,
            kv_cache_layout=layout,
            enable_prefix_caching=prefix_caching,
            num_gpu_blocks=blocks,
        )
        modules = {name: layer.module() for name, layer in self.layers.items()}
        config.compilation_config.static_forward_context = modules
        adjust(config)
        wishes = {
            name: layer.config(width, block, dtype, prefix_caching)
            for name, layer in self.layers.items()
        }
        groups = kv_cache_planning.get_kv_cache_groups(config, wishes)
        self.plan = kv_cache_planning.get_kv_cache_config_from_groups(config, groups, blocks)
        sizes = kv_cache_utils.resolve_kv_cache_block_sizes(self.plan, config)
        self.plan.hash_block_size = sizes[1]
        self._hasher = kv_cache_utils.get_request_block_hasher(sizes[1], sha256)
        self.caches, self.runners = [], []
        for rank in range(width):
            self._add_worker(rank, kernel_block, dict(shared))
        self.scheduler = (AsyncScheduler if overlapping else Scheduler)(
            config, self.plan, StructuredOutputManager(config), *sizes, collect_stats=True
        )
        handshakes = [runner.kv_connector.get_handshake_metadata() for runner in self.runners]
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {(0, rank): pickle.loads(pickle.dumps(each)) for rank, each in enumerate(handshakes)}
        )
        self.addresses = [each.address for each in handshakes]
        self._aggregator = KVOutputAggregator(width)
        self._in_flight, self._depth = [], int(overlapping)
        self.alive = True
        self.ended = {}  # each request's last output
        self.computed = Counter()  # each request's tokens that went through the model here
        self.reports = []  # the connector's statistics, as they go to vLLM's loggers
        self._sequences = defaultdict(list)

    def _add_worker(self, rank, kernel_block, shared):
        config = _changed(
            self.config, parallel_config=_changed(self.config.parallel_config, rank=rank)
        )
        plan = copy.deepcopy(self.plan)
        kernel_blocks = [
            kernel_block if kernel_block and self._is_attention(group) else group.block_size
            for group in plan.kv_cache_groups
        ]
        caches = allocate_kv_cache(
            plan,
            torch.device("cpu"),
            config.cache_config.get_resolved_kv_cache_layout(),
            kernel_blocks,
            allocate=lambda size: torch.full([size], -1, dtype=torch.int8),  # NaN
        )
        for name, owner in shared.items():
            caches[name] = caches[owner]
            for group in plan.kv_cache_groups:
                if owner in group.kv_cache_specs:
                    group.kv_cache_specs[name] = group.kv_cache_specs[owner]
        connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, plan)
        with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", connector):
            self.runners.append(ActiveKVConnector(config, caches))
        self.caches.append(caches)

    def _is_attention(self, group):
        return isinstance(self.layers[group.layer_names[0]], Attention)

    @property
    def nodes(self):
        return [runner.kv_connector._worker.node for runner in self.runners]

    def close(self):
        self.alive = False
        for runner in self.runners:
            runner.kv_connector.shutdown()

    def add(self, prompt, params=None, *, tokens=3, sampling=None, **more):
        extra = {"kv_transfer_params": json.loads(json.dumps(params))}
        sampling = SamplingParams(max_tokens=tokens, extra_args=extra, **sampling or {})
        name = next(_names)
        request = Request(name, list(prompt), sampling, None, block_hasher=self._hasher, **more)
        self.scheduler.add_request(request)
        self._sequences[name] = list(request.prompt_token_ids)
        return name

    def abort(self, name):
        assert self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def is_loading(self, name):
        return self.scheduler.requests[name].status == RequestStatus.WAITING_FOR_REMOTE_KVS

    def step(self):
        """Like vLLM's engine, it does nothing unless the scheduler asks for a step."""
        if not self.alive:
            return
        wanted = self.scheduler.has_requests()
        if wanted:
            scheduled = self.scheduler.schedule()
            outputs = [self._execute(scheduled, rank) for rank in range(len(self.runners))]
            self.computed.update(scheduled.num_scheduled_tokens)
            self._in_flight.append((scheduled, self._aggregator.aggregate(outputs)))
        if len(self._in_flight) > self._depth * wanted:
            for result in self.scheduler.update_from_output(*self._in_flight.pop(0)).values():
                self.ended |= {each.request_id: each for each in result.outputs if each.finished}
                if result.scheduler_stats and result.scheduler_stats.kv_connector_stats:
                    self.reports.append(result.scheduler_stats.kv_connector_stats)

    def _execute(self, scheduled, rank):
        sent = copy.copy(scheduled)
        sent.kv_connector_metadata = pickle.loads(pickle.dumps(scheduled.kv_connector_metadata))
        assert not scheduled.kv_cache_block_copies
        for name, cache in self.caches[rank].items():
            if scheduled.new_block_ids_to_zero and isinstance(self.layers[name], Attention):
                cache.unflatten(0, (self.plan.num_blocks, -1))[scheduled.new_block_ids_to_zero] = 0
        self.runners[rank].pre_forward(sent)
        counts = scheduled.num_scheduled_tokens
        sampled = [self._forward(name, count, rank) for name, count in counts.items()]
        report = self.runners[rank].post_forward(scheduled.finished_req_ids)
        return ModelRunnerOutput(
            list(counts), sampled, kv_connector_output=pickle.loads(pickle.dumps(report))
        )

    def _forward(self, name, count, rank):
        request, sequence = self.scheduler.requests[name], self._sequences[name]
        end = request.num_computed_tokens
        history = histories(sequence[:end])
        place = (history, end - count, rank, len(self.runners), self.plan.needs_kv_cache_zeroing)
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        for group, table in zip(self.plan.kv_cache_groups, tables, strict=True):
            for layer, spec in group.kv_cache_specs.items():
                number, cache = int(layer.split(".")[1]), self.caches[rank][layer]
                self.layers[layer].forward(number, cache, spec, table, *place)
        if end == len(sequence):
            sequence.append(int(history[-1]) % 1000)
        return [sequence[end]] if end >= request.num_tokens else []

    def count(self, key):
        return sum(report.get(key, 0) for report in self.reports)

    def is_idle(self):
        free = self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        busy = self.scheduler.has_requests() or self._in_flight
        return not busy and free == self.plan.num_blocks - 1  # all but the null block


class Cluster(logging.Handler):
    """Steps engines together, and collects the connector's log."""

    def __init__(self):
        super().__init__()
        self.engines, self.log = [], ""

    def emit(self, record):
        self.log += f"{record.levelname} {record.getMessage()}\n"

    def engine(self, *layers, **options):
        # A hold that nobody ends must not be rescued by its lease, nor a load by its time-out.
        self.engines.append(Engine(*layers, **{"lease": 3600, "timeout": 3600, **options}))
        return self.engines[-1]

    def pair(self, *layers, **options):
        return self.engine(*layers, **options), self.engine(*layers, **options)

    def run(self, condition, *only):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert time.monotonic() < deadline, f"the engines are stuck. Their log:\n{self.log}"
            for engine in only or self.engines:
                engine.step()
            time.sleep(0.0005)

    def finish(self, engine, name, *only):
        self.run(lambda: name in engine.ended, *only)
        return engine.ended[name]

    def prefill(self, engine, prompt, **more):
        """Returns the parameters for decode. The workers have not yet heard of the hold."""
        name = engine.add(prompt, {"do_remote_decode": True}, **{"tokens": 1, **more})
        return self.finish(engine, name, engine).kv_transfer_params

    def decode(self, engine, prompt, params, **more):
        """Returns how many of the prompt's tokens the engine computed, or None if it failed."""
        name = engine.add(prompt, params, tokens=3, **more)
        reason = str(self.finish(engine, name).finish_reason)
        assert reason in ("length", "error")
        return engine.computed[name] - 2 if reason == "length" else None

    def serve(self, prefill, decode, prompt):
        """Fails unless decode has had to compute only the prompt's last token."""
        assert self.decode(decode, prompt, self.prefill(prefill, prompt)) == 1, self.log
        self.settle()

    def settle(self):
        self.run(lambda: all(engine.is_idle() for engine in self.engines if engine.alive))


@pytest.fixture
def cluster(monkeypatch):
    """Afterwards, every block of every engine must become free."""
    monkeypatch.setattr(current_platform, "plain_kv_pages", False)  # as on vLLM's own platforms
    cluster, logger = Cluster(), logging.getLogger("vllm.podlink")
    logger.addHandler(cluster)
    try:
        yield cluster
        cluster.settle()
    finally:
        logger.removeHandler(cluster)
        for engine in cluster.engines:
            engine.close()
