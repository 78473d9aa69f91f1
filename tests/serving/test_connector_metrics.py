"""The connector's figures, as vLLM's own loggers show them."""

import copy

import msgspec
from connector_engines import cluster, new_prompt  # noqa: F401
from prometheus_client import REGISTRY
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorLogging,
    KVConnectorProm,
)

# ruff: noqa: F811


def test_the_log_line_and_prometheus(cluster):
    prefill, decode = cluster.engine(), cluster.engine(width=2)
    for _ in range(2):
        cluster.serve(prefill, decode, new_prompt(33))
    params = cluster.prefill(prefill, new_prompt(33))
    assert cluster.decode(decode, new_prompt(33), params) is None
    cluster.settle()

    line = KVConnectorLogging(decode.config.kv_transfer_config)
    prometheus = KVConnectorProm(decode.config, ["engine"], {0: ["0"], 1: ["1"]})
    for index, engine in enumerate((prefill, decode)):
        reports = msgspec.msgpack.decode(msgspec.msgpack.encode(engine.reports))
        before = copy.deepcopy(reports)
        for report in reports:
            line.observe(report)
            prometheus.observe(report, index)
        assert reports == before

    def sample(name, engine, **labels):
        return REGISTRY.get_sample_value(f"vllm:podlink_{name}", {"engine": engine, **labels})

    nbytes = 2 * 3 * 2 * (4 * 16 * 8 * 4)
    assert sample("received_bytes_total", "1") == nbytes
    assert sample("loads_total", "1", outcome="succeeded") == 2
    assert sample("loads_total", "1", outcome="failed") == 1
    assert sample("load_seconds_count", "1") == 4
    assert sample("holds_total", "0") == sample("hold_seconds_count", "0") == 3
    assert sample("holds_released_total", "0", reason="pulled") == 2
    assert sample("holds_released_total", "0", reason="declined") == 1
    assert sample("holds_released_total", "0", reason="expired") == 0

    lines = []
    line.log(lambda form, text: lines.append(text))
    for part in ("loads_succeeded=2", f"received_bytes={nbytes}", "mean_load_ms="):
        assert part in lines[0]
