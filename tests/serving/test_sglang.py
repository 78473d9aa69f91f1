"""Unchanged SGLang servers do prefill and decode over podlink, behind SGLang's own router."""

import contextlib
import os
import sys
from pathlib import Path

import models
import pytest
from helpers import ROOT, TIMEOUT, free_port
from mooncake_engines import ON_PODLINK, engine_counters
from servers import START_TIMEOUT, Server

pytestmark = pytest.mark.timeout(START_TIMEOUT + 5 * TIMEOUT)

FOLDERS = [ROOT / "out" / "sglang", Path(__file__).with_name("sglang_stub")]
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join([*map(str, FOLDERS), os.environ["PYTHONPATH"]]),
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
}
CHUNK, NEW_TOKENS = 64, 16
STORY = " ".join(f"On day {day} the keeper counted {day * 7 % 23} ships." for day in range(1, 13))


def start_server(folder, name, *options, prefix=(), **environment):
    port = free_port()
    command = [*prefix, sys.executable, "-m", "sglang.launch_server", *options]
    command += ["--model-path", models.trained(), "--host", "127.0.0.1", "--port", port]
    command += ["--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32"]
    command += ["--max-total-tokens", 2048, "--chunked-prefill-size", CHUNK]
    command += ["--disable-overlap-schedule", "--skip-server-warmup"]
    return Server(command, port, folder / f"{name}.log", ENVIRONMENT | environment, "/model_info")


class Cluster:
    """One server alone; a prefill server; and for each fabric a decode server and a router."""

    def __init__(self, folder, stack):
        bootstrap = free_port()
        self.alone = stack.enter_context(start_server(folder, "alone"))
        options = ["--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", bootstrap]
        self.prefill = stack.enter_context(
            start_server(folder, "prefill", *options, prefix=ON_PODLINK)
        )
        options = ["--disaggregation-mode", "decode"]
        options += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
        self.decodes = {
            fabric: stack.enter_context(
                start_server(folder, fabric, *options, prefix=ON_PODLINK, PODLINK_FABRIC=setting)
            )
            for fabric, setting in {"shm": "auto", "tcp": "tcp"}.items()
        }
        for server in self.alone, self.prefill, *self.decodes.values():
            server.ready()
        self.routers = {
            fabric: stack.enter_context(self._start_router(folder, bootstrap, decode))
            for fabric, decode in self.decodes.items()
        }
        for router in self.routers.values():
            router.ready()

    def _start_router(self, folder, bootstrap, decode):
        port = free_port()
        command = [sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
        command += ["--prefill", self.prefill.url, bootstrap, "--decode", decode.url]
        command += ["--host", "127.0.0.1", "--port", port, "--prometheus-port", free_port()]
        return Server(command, port, folder / f"router-{port}.log", ENVIRONMENT, "/readiness")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("sglang"), stack)


def generate(server, text):
    greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    answer = server.post("/generate", {"text": text, "sampling_params": greedy})
    assert len(answer["output_ids"]) == NEW_TOKENS, answer
    return answer["output_ids"], answer["meta_info"]["prompt_tokens"]


def test_tokens_equal_those_of_one_server(cluster, fabric, background):
    decode, router = cluster.decodes[fabric], cluster.routers[fabric]
    path = {"shm": "kv_cross_process_bytes_total", "tcp": "kv_streamed_bytes_total"}[fabric]
    # Short; in several chunks; and with prefixes that prefill has seen.
    texts = ["The capital of France is", STORY, STORY, f"{STORY} In all, the keeper saw"]
    expected = [generate(cluster.alone, text) for text in texts]
    assert expected[1][1] > 2 * CHUNK

    assert [generate(router, text) for text in texts] == expected
    at_once = [background(generate, router, text) for text in texts]
    assert [future.result(TIMEOUT) for future in at_once] == expected

    # Beside its KV, each request has a few small buffers.
    kv_bytes = 2 * sum(tokens for _, tokens in expected) * models.TRAINED_BYTES_A_TOKEN
    received, on_path = engine_counters(decode, "kv_receive_bytes_total", path)
    assert kv_bytes < received == on_path < kv_bytes + 2 * len(texts) * 16384
    assert engine_counters(cluster.prefill, "kv_push_failed_total") == [0]
