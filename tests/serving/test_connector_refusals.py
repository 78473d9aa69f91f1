"""Bad settings stop the start. Bad requests fail alone, with the cause in the log."""

import json
import subprocess
import sys

import pytest
import torch
from certificates import tls_options
from connector_engines import cluster, new_prompt  # noqa: F401
from connector_layers import DENSE, RECURRENT, WINDOWED, Attention, Mamba
from vllm.lora.request import LoRARequest
from vllm.v1.core.single_type_kv_cache_manager import CrossAttentionManager

import podlink
from podlink.vllm import ticket

# ruff: noqa: F811

PROMPT = new_prompt(70)


def setting(part, **values):
    return {"adjust": lambda config: vars(getattr(config, part)).update(values)}


PACKED = {"layers": [Attention(backend="PACKING")] * 3}
QUANTIZED = {"layers": [Attention(spec={"state_content_bytes": 32})], "layout": "LBNHC"}
OWN_STATES = {"layers": [Mamba(own_layer=True), Attention()]}
MISMATCHES = {
    "the model is": ({}, setting("model_config", model="another")),
    "the model's dtype is": ({}, setting("model_config", dtype=torch.float16)),
    "the cache dtype is": ({}, setting("cache_config", cache_dtype="fp8")),
    "the cache's dtype of": ({}, {"dtype": torch.bfloat16}),
    "the grouping of layers is": ({}, {"layers": DENSE[:2]}),
    "SlidingWindow sliding_window=24": ({}, {"layers": WINDOWED}),
    "sliding_window=32": ({"layers": [Attention(window=24)]}, {"layers": [Attention(window=32)]}),
    "Mamba": ({"layers": RECURRENT}, {}),
    "block shape": ({}, {"layers": [Attention(heads=8)] * 3}),
    "the packing of": ({}, PACKED),
    "token-major": (PACKED, {**PACKED, "layout": "LBNHC"}),
    "cannot be cut": (PACKED, {**PACKED, "block": 32}),
    "from 2 ranks to 1": ({**OWN_STATES, "width": 2}, OWN_STATES),
    "from 1 ranks to 2": (QUANTIZED, {**QUANTIZED, "width": 2}),
    "kv_role is kv_producer": ({}, {"role": "kv_producer"}),
}


@pytest.mark.parametrize("cause", MISMATCHES)
def test_instances_that_do_not_match(cluster, cause):
    prefill, decode = (cluster.engine(**options) for options in MISMATCHES[cause])
    assert cluster.decode(decode, PROMPT, cluster.prefill(prefill, PROMPT)) is None
    assert cause in cluster.log
    assert cluster.decode(decode, PROMPT, None) == len(PROMPT)
    cluster.settle()
    assert prefill.count("holds_released:declined") == len(prefill.nodes)


def test_a_mismatch_is_computed_under_the_other_policy(cluster):
    prefill, decode = cluster.engine(), cluster.engine(RECURRENT, width=2, policy="recompute")
    assert cluster.decode(decode, PROMPT, cluster.prefill(prefill, PROMPT)) == len(PROMPT)
    assert "do not match" in cluster.log


@pytest.mark.parametrize("layers", [DENSE, WINDOWED], ids=["dense", "windowed"])
def test_the_parameters_of_another_prompt(cluster, layers):
    prefill, decode = cluster.pair(layers)
    for other in ([*PROMPT[:40], 1001, *PROMPT[41:]], PROMPT[:69], PROMPT[:10]):
        assert cluster.decode(decode, other, cluster.prefill(prefill, PROMPT)) is None
    adapter = {"lora_request": LoRARequest("adapter", 1, "unused")}
    assert cluster.decode(decode, PROMPT, cluster.prefill(prefill, PROMPT), **adapter) is None
    assert cluster.log.count("does not go on from") == 4
    longer = cluster.decode(decode, [*PROMPT, 1, 2, 3], cluster.prefill(prefill, PROMPT))
    assert longer == 3 + (layers is WINDOWED)


def test_malformed_parameters(cluster):
    prefill, decode = cluster.engine(width=2, lease=0.5), cluster.engine()
    junk = [None, 7, -1.5, True, "", "x", "\ud800", [], ["x"], [[]], {"a": 1}, ["a:1"] * 2000]
    fields = ["addresses", "incarnations", "key", "lease_ms", "layout", "blocks"]
    for field in fields:
        params = cluster.prefill(prefill, PROMPT)
        for value in junk:
            cluster.log = ""
            assert cluster.decode(decode, PROMPT, {**params, f"remote_{field}": value}) is None
            assert "kv_transfer_params" in cluster.log, (field, value)
    for params in ({"do_remote_prefill": True}, "text", [1], 5):
        cluster.log = ""
        assert cluster.decode(decode, PROMPT, params) is None
        assert "kv_transfer_params" in cluster.log
    assert cluster.decode(decode, PROMPT, {"unknown": 1}) == len(PROMPT)


@pytest.mark.parametrize("address", ["127.0.0.1:99999", "[::1:5", "::::1", "127.0.0.1:0"])
def test_an_address_that_cannot_be_dialled(cluster, address):
    prefill, decode = cluster.engine(lease=0.2), cluster.engine(peer_timeout=1)
    params = {**cluster.prefill(prefill, PROMPT), "remote_addresses": [address]}
    assert cluster.decode(decode, PROMPT, params) is None
    assert f"from {address}" in cluster.log


def test_a_request_in_both_roles(cluster):
    prefill, decode = cluster.pair()
    params = {**cluster.prefill(prefill, PROMPT), "do_remote_decode": True}
    assert cluster.decode(decode, PROMPT, params) is None
    assert "have both" in cluster.log


def test_a_prompt_of_embeddings(cluster):
    prefill, decode = cluster.pair(WINDOWED)

    def embedded(value):
        return {"prompt_embeds": torch.full((70, 4), value), "prompt_is_token_ids": [False] * 70}

    for value, computed in [(1.0, 1), (2.0, None)]:
        params = cluster.prefill(prefill, PROMPT, **embedded(1.0))
        assert cluster.decode(decode, PROMPT, params, **embedded(value)) == computed


def test_numbers_that_were_changed_on_the_way(cluster):
    prefill, decode = cluster.pair()
    params = cluster.prefill(prefill, PROMPT)
    changed = params["remote_blocks"].replace("[[0,5]]", "[[1,5]]")
    assert cluster.decode(decode, PROMPT, {**params, "remote_blocks": changed}) is None
    assert "have been changed" in cluster.log


def test_ranks_in_the_wrong_order(cluster):
    prefill, decode = cluster.engine(width=2, lease=1), cluster.engine()
    params = cluster.prefill(prefill, PROMPT)
    params["remote_addresses"].reverse()
    assert cluster.decode(decode, PROMPT, params) is None
    assert "never had this request" in cluster.log


def leaves(value, path=()):
    yield path
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaves(item, (*path, index))


def replaced(value, path, new):
    if not path:
        return new
    return [replaced(v, path[1:], new) if i == path[0] else v for i, v in enumerate(value)]


@pytest.mark.parametrize("field", ["remote_layout", "remote_blocks"])
def test_nonsense_with_a_right_digest_does_not_end_the_engine(cluster, field):
    prefill, decode = cluster.engine(lease=0.1), cluster.engine(width=2, block=32, timeout=0.02)
    params = cluster.prefill(prefill, PROMPT)
    tree = json.loads(params[field])
    for path in [path for path in leaves(tree) if field == "remote_blocks" or path[:1] != (1,)]:
        for junk in (None, -1, 0, 1.5, 2**70, "x", [], {}):
            forged = {**params, field: json.dumps(replaced(tree, path, junk))}
            forged["remote_key"] = ticket._key_of(
                1, forged["remote_layout"], forged["remote_blocks"]
            )
            assert cluster.decode(decode, PROMPT, forged) in (None, len(PROMPT))


def test_a_consumer_holds_nothing(cluster):
    assert cluster.prefill(cluster.engine(role="kv_consumer"), PROMPT) is None
    assert "kv_role is kv_consumer" in cluster.log


def test_the_two_roles(cluster):
    prefill, decode = (cluster.engine(role=role) for role in ("kv_producer", "kv_consumer"))
    cluster.serve(prefill, decode, PROMPT)


def test_secrets(cluster, monkeypatch):
    prefill = cluster.engine(secret="the right one, long enough")
    stranger = cluster.engine(secret="a wrong one, long enough")
    assert "Set PODLINK_SECRET" in cluster.log
    params = cluster.prefill(prefill, PROMPT)
    assert cluster.decode(stranger, PROMPT, params) is None
    monkeypatch.setenv("PODLINK_SECRET", "the right one, long enough")
    assert cluster.decode(cluster.engine(), PROMPT, params) == 1
    assert "long enough" not in cluster.log + json.dumps(params)


def test_tls(cluster, tmp_path):
    files = {key: str(path) for key, path in tls_options(tmp_path, "job", "job").items()}
    prefill = cluster.engine(fabric="tcp", **files)
    params = cluster.prefill(prefill, PROMPT)
    assert cluster.decode(cluster.engine(fabric="tcp", peer_timeout=1), PROMPT, params) is None
    assert cluster.decode(cluster.engine(fabric="tcp", **files), PROMPT, params) == 1


def test_addresses(cluster, monkeypatch):
    port = 17000  # free in the tests' namespace, and below those that the system gives out
    second_replica = setting("parallel_config", data_parallel_index=1)
    params = cluster.prefill(cluster.engine(width=2, port=port, lease=0.1), PROMPT)
    assert params["do_remote_prefill"] is True
    assert params["remote_addresses"] == [f"127.0.0.1:{port}", f"127.0.0.1:{port + 1}"]
    assert cluster.engine(width=2, port=port, **second_replica).addresses[0].endswith(str(port + 2))
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.2")
    everywhere = cluster.engine(host="0.0.0.0", insecure=True)
    assert everywhere.addresses[0].startswith("127.0.0.2:")
    cluster.serve(everywhere, cluster.engine(), PROMPT)
    monkeypatch.delenv("VLLM_HOST_IP")
    with pytest.raises(podlink.Error, match="peers cannot dial"):
        cluster.engine(host="0.0.0.0", insecure=True)


class CrossAttention(Attention):
    def config(self, *arguments):
        return CrossAttentionManager.layer_config(super().config(*arguments).spec)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"leese": 3}, "unknown key 'leese'.*lease"),
        ({"lease": 0}, "'lease' .* above 0, not 0"),
        ({"timeout": "5"}, "'timeout' .* not '5'"),
        ({"peer_timeout": float("nan")}, "'peer_timeout'"),
        ({"port": 80.5}, "'port' .* an integer"),
        ({"port": 70000}, "'port' .* from 0 to 65535"),
        ({"port": -1}, "'port' .* from 0 to 65535"),
        ({"insecure": "no"}, "true or false"),
        ({"host": ""}, "'host'"),
        ({"secret": 123456}, "'secret' .* not this int$"),
        ({"fabric": "carrier pigeon"}, "carrier pigeon"),
        ({"host": "0.0.0.0"}, "secret"),
        ({"tls_cert_file": "absent.pem"}, "(?i)tls"),
        (setting("parallel_config", pipeline_parallel_size=2), "pipeline parallelism"),
        (setting("parallel_config", decode_context_parallel_size=2), "decode context"),
        (setting("parallel_config", prefill_context_parallel_size=2), "prefill context"),
        (setting("parallel_config", distributed_executor_backend="external_launcher"), "launcher"),
        ({"layers": [CrossAttention()]}, "CrossAttentionManager of layer layers.0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused_at_the_start(cluster, options, message):
    with pytest.raises(podlink.Error, match=message):
        cluster.engine(**options)


@pytest.mark.parametrize(
    ("source", "anyway", "message"),
    [
        ("__version__ = '0.36.1'", "", "knows vLLM 0.35, and this is vLLM 0.36.1, whose"),
        ("__version__ = 'dev'", "", "this is vLLM dev, whose"),
        ("__version__ = '0.36.1'", "1", "0.36.1, which lacks what it needs (No module named"),
        ("raise ImportError('broken')", "", "cannot import vLLM (broken)"),
    ],
)
def test_another_vllm(tmp_path, monkeypatch, source, anyway, message):
    (tmp_path / "vllm.py").write_text(source)
    monkeypatch.setenv("PODLINK_VLLM_ANY_VERSION", anyway)
    command = [sys.executable, "-c", "import podlink.vllm; podlink.vllm.PodlinkConnector"]
    last = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr.splitlines()
    assert message in last[-1] and "pip install 'vllm==0.35.*'" in last[-1]
