"""vLLM instances with podlink's connector, the proxy, and the requests that tests send them."""

import json
import random
import sys
import uuid
from pathlib import Path

from models import VOCABULARY
from servers import Server, own_port, wait_for

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BLOCK, MAX_TOKENS = 32, 1024
GREEDY = {"max_tokens": 16, "temperature": 0, "ignore_eos": True, "return_token_ids": True}

_prompts = random.Random(0)


def new_prompt(length):
    """Tokens that are in no instance's prefix cache."""
    return _prompts.choices(range(VOCABULARY), k=length)


def tokens_of(answer):
    return answer["choices"][0]["token_ids"]


class Instance(Server):
    """`vllm serve`. Further keywords are the connector's settings.

    A forked engine starts sooner than a spawned one, which is vLLM's default.
    """

    def __init__(
        self, model, log, width=1, block=BLOCK, blocks=160, policy="fail", start="fork", **settings
    ):
        self.model, self.width, self.block, self.policy = model, width, block, policy
        port = own_port()
        connector = {
            "kv_connector": "PodlinkConnector",
            "kv_connector_module_path": "podlink.vllm",
            "kv_role": "kv_both",
            "kv_load_failure_policy": policy,
            "kv_connector_extra_config": settings,
        }
        options = {
            "host": "127.0.0.1",
            "port": port,
            "dtype": "float32",  # so that rounding does not choose between two likely tokens
            "tensor-parallel-size": width,
            "block-size": block,
            "num-gpu-blocks-override": blocks,
            "max-model-len": MAX_TOKENS,
            "max-num-seqs": 8,
            "kv-cache-memory-bytes": 256 << 20,  # given, so that vLLM does not measure
            "shutdown-timeout": 20,
            "kv-transfer-config": json.dumps(connector),
        }
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        command += [f"--{name}={value}" for name, value in options.items()]
        command += ["--enforce-eager", "--disable-uvicorn-access-log"]
        if not Path(model, "tokenizer.json").exists():
            command.append("--skip-tokenizer-init")
        super().__init__(command, port, log, {"VLLM_WORKER_MULTIPROC_METHOD": start})

    def alone(self, body, path=COMPLETIONS):
        """The tokens of one instance, with no transfer. The salt keeps the prefix cache out."""
        return tokens_of(self.post(path, {**GREEDY, **body, "cache_salt": uuid.uuid4().hex}))

    def prefill(self, prompt):
        """Does the proxy's first step, and returns the request for its second."""
        body = {**GREEDY, "prompt": prompt}
        asked = {**body, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        return {**body, "kv_transfer_params": self.post(COMPLETIONS, asked)["kv_transfer_params"]}

    def prompt_tokens(self):
        """How many it has computed, found in its prefix cache, and loaded."""
        sources = ("local_compute", "local_cache_hit", "external_kv_transfer")
        return [self.metric("vllm:prompt_tokens_by_source", source=source) for source in sources]

    def requests(self):
        return self.metric("vllm:num_requests_running") + self.metric("vllm:num_requests_waiting")

    def blocks_in_use(self):
        return self.metric("vllm:kv_cache_usage_perc") > 0

    def wait_until_free(self):
        wait_for(lambda: not self.blocks_in_use(), f"the blocks of {self.log.stem} to be freed")


def start_proxy(folder, prefills, decodes):
    port = own_port()
    command = [sys.executable, "-m", "podlink.vllm.proxy", "--port", port]
    command += ["--prefill", *(p.url for p in prefills), "--decode", *(d.url for d in decodes)]
    return Server(command, port, folder / f"proxy-{port}.log")
