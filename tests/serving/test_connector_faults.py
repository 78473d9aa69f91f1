"""Aborts, queues and dead instances. The fixture checks that all blocks are free afterwards."""

import socket
import threading
import time

import pytest
from connector_engines import cluster, new_prompt  # noqa: F401
from connector_layers import DENSE, RECURRENT, WINDOWED
from helpers import counter, eventually, free_port
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.sched.interface import PauseState

import podlink

# ruff: noqa: F811

PROMPT = new_prompt(70)
LEASE = 3
either_policy = pytest.mark.parametrize("policy", ["fail", "recompute"])
each_width = pytest.mark.parametrize("widths", [(1, 1), (1, 2), (2, 1), (2, 4)], ids=str)


def after_failure(policy):
    return {"fail": None, "recompute": len(PROMPT)}[policy]


def start_loading(cluster, decode, params):
    name = decode.add(PROMPT, params)
    cluster.run(lambda: decode.is_loading(name), decode)
    return name


def pull_is_waiting(engine):
    return not any(runner.kv_connector._worker._loads._unlinked for runner in engine.runners)


@each_width
def test_a_pull_waits_for_its_hold_and_the_engine_goes_on(cluster, widths):
    prefill, decode = (cluster.engine(width=width) for width in widths)
    name = start_loading(cluster, decode, cluster.prefill(prefill, PROMPT))
    cluster.run(lambda: pull_is_waiting(decode), decode)
    cluster.finish(decode, decode.add(new_prompt(20)), decode)
    assert decode.is_loading(name) and not prefill.count("holds")
    cluster.finish(decode, name)
    assert decode.computed[name] == 3


def test_a_frozen_prefill_instance_does_not_stop_decode(cluster):
    prefill, decode = cluster.engine(lease=0.2), cluster.engine(peer_timeout=3600)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        params = {**cluster.prefill(prefill, PROMPT), "remote_addresses": [address]}
        name = start_loading(cluster, decode, params)
        prompt, other = new_prompt(40), cluster.engine()
        assert cluster.decode(decode, prompt, cluster.prefill(other, prompt)) == 1
        decode.abort(name)
        cluster.settle()


def test_a_long_wait_for_a_hold_is_not_taken_for_a_restart(cluster):
    prefill, decode = cluster.pair()
    name = start_loading(cluster, decode, cluster.prefill(prefill, PROMPT))
    cluster.run(lambda: counter(decode.nodes[0].stats(), "kv_pull_succeeded_total") >= 2, decode)
    cluster.finish(decode, name)
    assert decode.computed[name] == 3


@pytest.mark.parametrize("steps", [0, 1])
def test_an_abort_on_prefill_holds_nothing(cluster, steps):
    prefill = cluster.engine(WINDOWED)
    name = prefill.add(new_prompt(200), {"do_remote_decode": True}, tokens=1)
    for _ in range(steps):
        prefill.step()
    prefill.abort(name)
    cluster.settle()
    assert not prefill.count("holds")


@each_width
@pytest.mark.parametrize("held", [False, True])
def test_an_abort_in_decodes_queue(cluster, widths, held):
    prefill, decode = (cluster.engine(width=width) for width in widths)
    params = cluster.prefill(prefill, PROMPT)
    if held:
        prefill.step()
    decode.abort(decode.add(PROMPT, params))
    decode.step()
    assert decode.is_idle()  # with no link yet, and no further step in which to decline
    cluster.settle()
    assert prefill.count("holds_released:declined") == widths[0]


def test_a_request_that_decodes_front_end_has_rejected(cluster):
    prefill, decode = cluster.pair()
    decode.abort(decode.add([0], cluster.prefill(prefill, PROMPT), abort_immediately=True))
    cluster.settle()
    assert prefill.count("holds_released:declined") == 1
    assert "ERROR" not in cluster.log


@each_width
@pytest.mark.parametrize("linked", [False, True])
def test_an_abort_during_a_load(cluster, widths, linked):
    prefill, decode = (cluster.engine(width=width) for width in widths)
    name = start_loading(cluster, decode, cluster.prefill(prefill, PROMPT))
    if linked:
        cluster.run(lambda: pull_is_waiting(decode), decode)
    decode.abort(name)
    cluster.run(decode.is_idle, decode)
    cluster.settle()
    assert (decode.count("aborted_loads"), decode.count("loads:failed")) == (1, 0)
    assert prefill.count("holds_released:declined") == widths[0]
    assert all(cache.isnan().all() for caches in decode.caches for cache in caches.values())


@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize("stage", ["pulled", "reported", "running"])
def test_an_abort_after_a_load(cluster, stage, overlapping):
    prefill, decode = cluster.pair(overlapping=overlapping)
    name = start_loading(cluster, decode, cluster.prefill(prefill, PROMPT))
    cluster.run(lambda: pull_is_waiting(decode), decode)
    cluster.run(prefill.is_idle, prefill)
    if stage != "pulled":
        cluster.run(lambda: decode.count("loads:succeeded"))
    if stage == "running":
        cluster.run(lambda: decode.computed[name])
    decode.abort(name)


@pytest.mark.parametrize("layers", [DENSE, WINDOWED], ids=["dense", "windowed"])
def test_a_request_that_decode_preempts_is_not_loaded_again(cluster, layers):
    prefill, decode = cluster.engine(layers), cluster.engine(layers, blocks=len(layers) * 4)
    prompts = [new_prompt(30) for _ in range(2)]
    names = [decode.add(each, cluster.prefill(prefill, each), tokens=120) for each in prompts]
    requests = [decode.scheduler.requests[name] for name in names]
    cluster.run(lambda: decode.ended.keys() >= set(names))
    assert any(request.num_preemptions for request in requests)
    assert [request.num_output_tokens for request in requests] == [120, 120]
    assert (decode.count("loads:succeeded"), decode.count("loads:failed")) == (2, 0)


@pytest.mark.parametrize("overlapping", [False, True])
@pytest.mark.parametrize("layers", [DENSE, WINDOWED, RECURRENT], ids=["dense", "window", "mamba"])
def test_a_request_that_prefill_preempts(cluster, layers, overlapping):
    prefill = cluster.engine(layers, overlapping=overlapping, role="kv_producer")
    decode, prompt = cluster.engine(layers), new_prompt(150)
    name = prefill.add(prompt, {"do_remote_decode": True}, tokens=1)
    for _ in range(1 + overlapping):
        prefill.step()
    assert prefill.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert prefill.scheduler.requests[name].num_preemptions
    params = cluster.finish(prefill, name).kv_transfer_params
    assert cluster.decode(decode, prompt, params) == 1


@pytest.mark.parametrize("cause", ["queue", "long step", "pause"])
def test_requests_that_wait_for_longer_than_the_lease(cluster, cause):
    prefill = cluster.engine(width=2, lease=LEASE)
    decode = cluster.engine(max_running=1)
    cluster.serve(prefill, decode, new_prompt(20))
    running = decode.add(new_prompt(20), tokens=400)
    decode.step()
    if cause == "pause":
        decode.abort(running)
        decode.step()
        decode.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    prompts = [new_prompt(20) for _ in range(4)]
    names = [prefill.add(each, {"do_remote_decode": True}, tokens=1) for each in prompts * 2]
    cluster.run(lambda: prefill.ended.keys() >= set(names), prefill)
    params = [prefill.ended[name].kv_transfer_params for name in names]
    names = [decode.add(*request) for request in zip(prompts, params[:4], strict=True)]
    decode.step()

    def the_others_have_expired():
        if cause == "queue":
            decode.step()
            time.sleep(0.05)
        return prefill.count("holds_released:expired") >= 8

    cluster.run(the_others_have_expired, prefill)
    assert decode.count("loads:succeeded") == 1
    if cause == "pause":
        decode.scheduler.set_pause_state(PauseState.UNPAUSED)
    else:
        decode.abort(running)
    cluster.settle()
    assert [decode.computed[name] for name in names] == [3] * 4
    assert prefill.count("holds_released:expired") == 8


def test_leases_are_renewed_together_and_only_while_needed(cluster, monkeypatch):
    batches, renew = [], podlink.Peer.renew

    def noting(peer, keys, *more):
        batches.append(len(keys))
        return renew(peer, keys, *more)

    monkeypatch.setattr(podlink.Peer, "renew", noting)
    prefill, decode = cluster.engine(lease=LEASE), cluster.engine()
    decode.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    for prompt in [new_prompt(5) for _ in range(10)]:
        decode.add(prompt, cluster.prefill(prefill, prompt))
        decode.step()
    cluster.run(lambda: batches[-2:] == [10, 10])
    decode.scheduler.set_pause_state(PauseState.UNPAUSED)
    cluster.settle()
    renewals = len(batches)
    cluster.prefill(prefill, PROMPT)
    cluster.settle()  # takes a whole lease
    assert len(batches) == renewals


@either_policy
def test_blocks_of_an_expired_hold_are_not_read(cluster, policy):
    prefill, decode = cluster.engine(lease=0.05, blocks=7), cluster.engine(policy=policy)
    params = cluster.prefill(prefill, PROMPT)
    cluster.finish(prefill, prefill.add(new_prompt(70)))  # can run only in the same blocks
    assert cluster.decode(decode, PROMPT, params) == after_failure(policy)
    assert "expired" in cluster.log and "lease of 0.05 s" in cluster.log


def test_no_block_can_be_reached_by_name(cluster):
    caches = cluster.engine(WINDOWED).nodes[0].stats()["caches"]["caches"]
    assert len(caches) > 3
    assert [cache["bytes"] for cache in caches if cache.get("name")] == [1]


@either_policy
def test_a_hold_that_never_comes(cluster, policy):
    prefill, decode = cluster.engine(), cluster.engine(policy=policy, timeout=0.3)
    name = decode.add(PROMPT, cluster.prefill(prefill, PROMPT))
    cluster.finish(decode, name, decode)
    assert decode.computed[name] == {"fail": 0, "recompute": len(PROMPT) + 2}[policy]
    cluster.settle()
    assert prefill.count("holds_released:declined") == 1


@either_policy
@pytest.mark.parametrize("layers", [DENSE, RECURRENT], ids=["dense", "mamba"])
@pytest.mark.parametrize("linked", [False, True])
def test_a_prefill_instance_that_has_died(cluster, policy, layers, linked):
    prefill, decode = cluster.pair(layers, policy=policy, peer_timeout=1, fabric="tcp")
    if linked:
        cluster.serve(prefill, decode, new_prompt(20))
    params = cluster.prefill(prefill, PROMPT)
    prefill.close()
    assert cluster.decode(decode, PROMPT, params) == after_failure(policy)
    assert decode.count("loads:failed") == 1
    assert f"from {prefill.addresses[0]}" in cluster.log
    cluster.serve(cluster.engine(layers, fabric="tcp"), decode, new_prompt(20))


@either_policy
@pytest.mark.parametrize("width", [1, 2])
def test_one_prefill_rank_dies_under_a_pull(cluster, policy, width):
    prefill = cluster.engine(width=2)
    decode = cluster.engine(width=width, policy=policy, peer_timeout=1)
    name = start_loading(cluster, decode, cluster.prefill(prefill, PROMPT))
    cluster.run(lambda: pull_is_waiting(decode), decode)
    prefill.nodes[1].close()
    cluster.finish(decode, name)
    assert decode.computed[name] == {"fail": 0, "recompute": len(PROMPT) + 2}[policy]


@either_policy
@pytest.mark.parametrize("moment", ["unlinked", "linked", "pulling"])
def test_a_prefill_instance_restarts_on_its_port(cluster, policy, moment):
    port = free_port()
    old, decode = cluster.engine(port=port), cluster.engine(policy=policy, peer_timeout=600)
    if moment != "unlinked":
        cluster.serve(old, decode, new_prompt(20))
    params = cluster.prefill(old, PROMPT)
    if moment == "pulling":
        name = start_loading(cluster, decode, params)
        cluster.run(lambda: pull_is_waiting(decode), decode)
    old.close()
    new = cluster.engine(port=port)
    assert new.addresses == old.addresses
    if moment != "pulling":
        name = decode.add(PROMPT, params)
    cluster.serve(new, decode, new_prompt(50))
    assert decode.computed[name] == {"fail": 0, "recompute": len(PROMPT) + 2}[policy]
    assert "restarted" in cluster.log or moment == "pulling"


def test_the_holds_of_a_dead_decode_instance_expire(cluster):
    prefill, decode = cluster.engine(lease=0.5), cluster.engine()
    decode.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    decode.add(PROMPT, cluster.prefill(prefill, PROMPT))
    decode.step()
    decode.close()
    cluster.settle()
    assert prefill.count("holds_released:expired") == 1


def test_a_cut_connection(cluster):
    prefill, decode = cluster.pair(fabric="tcp")
    name = start_loading(cluster, decode, cluster.prefill(prefill, PROMPT))
    cluster.run(lambda: pull_is_waiting(decode), decode)
    decode.nodes[0].link(prefill.addresses[0]).reconnect()
    cluster.finish(decode, name)
    assert decode.computed[name] == 3


def test_requests_that_share_their_parameters_load_once(cluster):
    prefill, decode = cluster.pair(width=2)
    params = cluster.prefill(prefill, PROMPT)
    names = [decode.add(PROMPT, params) for _ in range(3)]
    cluster.settle()
    assert [decode.computed[name] - 2 for name in names] == [1, 70 % 16, 70 % 16]
    assert cluster.decode(decode, new_prompt(40), params) == 40
    assert (decode.count("loads:succeeded"), decode.count("loads:failed")) == (1, 0)


@pytest.mark.parametrize("layers", [DENSE, RECURRENT], ids=["dense", "mamba"])
def test_prompt_logprobs_need_the_whole_prompt_computed(cluster, layers):
    prefill, decode = cluster.pair(layers)
    scored = {"sampling": {"prompt_logprobs": 1}}
    params = cluster.prefill(prefill, PROMPT, **scored)
    assert cluster.decode(decode, PROMPT, params, **scored) == len(PROMPT)


@pytest.mark.parametrize("layers", [DENSE, RECURRENT], ids=["dense", "mamba"])
def test_a_prefill_that_is_asked_for_several_tokens(cluster, layers):
    prefill, decode = cluster.pair(layers, overlapping=True)
    assert cluster.decode(decode, PROMPT, cluster.prefill(prefill, PROMPT, tokens=30)) == 1


def test_a_prompt_that_ends_in_an_image_is_not_cut(cluster):
    prefill, decode = cluster.pair(RECURRENT)
    image = MultiModalFeatureSpec(None, "image", "its hash", PlaceholderRange(60, 10))
    name = prefill.add(PROMPT, {"do_remote_decode": True}, tokens=1, mm_features=[image])
    request = prefill.scheduler.requests[name]
    assert request.num_tokens == len(PROMPT)
    request.mm_features = []  # these layers have no encoder
    params = cluster.finish(prefill, name).kv_transfer_params
    assert cluster.decode(decode, PROMPT, params) == len(PROMPT)


def test_sleep_and_waking(cluster):
    prefill, decode = cluster.pair()
    cluster.prefill(prefill, PROMPT)
    prefill.step()
    for engine in (prefill, decode):
        connector = engine.runners[0].kv_connector
        for _ in range(2):
            connector.unregister_kv_caches()
        assert max(cache["bytes"] for cache in engine.nodes[0].stats()["caches"]["caches"]) == 1
        for _ in range(2):
            connector.restore_kv_caches()
    cluster.serve(prefill, decode, new_prompt(40))
    assert prefill.count("holds_released:withdrawn") == 1


def test_shutting_down_leaves_no_thread(cluster):
    cluster.engine(width=2).close()
    eventually(lambda: "podlink-leases" not in [each.name for each in threading.enumerate()])
