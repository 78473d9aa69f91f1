"""vLLM's own MooncakeConnector, unchanged, over podlink.mooncake."""

import json
import sys
import uuid

import models
import pytest
from helpers import TIMEOUT, free_port
from mooncake_engines import ON_PODLINK, engine_counters
from servers import START_TIMEOUT, Server
from vllm_servers import BLOCK, COMPLETIONS, GREEDY, MAX_TOKENS, new_prompt, tokens_of

pytestmark = pytest.mark.timeout(START_TIMEOUT + 5 * TIMEOUT)


def start_instance(folder, model, role, bootstrap):
    port = free_port()
    connector = {"kv_connector": "MooncakeConnector", "kv_role": role, "engine_id": role}
    command = [*ON_PODLINK, sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += ["--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--enforce-eager"]
    command += ["--block-size", BLOCK, "--max-model-len", MAX_TOKENS, "--max-num-seqs", 8]
    command += ["--kv-cache-memory-bytes", 32 << 20, "--skip-tokenizer-init"]
    command += ["--worker-extension-cls", "device_zero.Extension"]
    command += ["--kv-transfer-config", json.dumps(connector)]
    environment = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(bootstrap)}
    return Server(command, port, folder / f"{role}.log", environment)


def test_tokens_equal_those_of_one_instance(tmp_path, stack, background):
    (model := tmp_path / "model").mkdir()
    models.random_model(model)
    bootstrap = free_port()
    prefill = stack.enter_context(start_instance(tmp_path, model, "kv_producer", bootstrap))
    decode = stack.enter_context(start_instance(tmp_path, model, "kv_consumer", bootstrap))
    prefill.ready()
    decode.ready()

    def ask(server, prompt, **fields):
        return tokens_of(server.post(COMPLETIONS, {**GREEDY, "prompt": prompt, **fields}))

    def through_both(prompt):
        """As the connector's proxy does, this asks the two at once."""
        sending = {"transfer_id": uuid.uuid4().hex, "do_remote_decode": True}
        receiving = {
            "transfer_id": sending["transfer_id"],
            "do_remote_prefill": True,
            "remote_engine_id": "kv_producer",
            "remote_bootstrap_addr": f"http://127.0.0.1:{bootstrap}",
        }
        first = background(ask, prefill, prompt, max_tokens=1, kv_transfer_params=sending)
        tokens = ask(decode, prompt, kv_transfer_params=receiving)
        first.result(TIMEOUT)
        return tokens

    prompts = [new_prompt(length) for length in (5, 70, 300)]
    for prompt in prompts:
        assert through_both(prompt) == ask(prefill, prompt, cache_salt=uuid.uuid4().hex)
    blocks = sum(-(-len(prompt) // BLOCK) for prompt in prompts)
    [received] = engine_counters(decode, "kv_receive_bytes_total")
    assert received == blocks * BLOCK * models.RANDOM_BYTES_A_TOKEN
