"""Calls that never block, their results, and Node.completed."""

import asyncio
import contextlib
import gc
import sys
import weakref

import pytest
from helpers import TIMEOUT, error_of, eventually, linked_nodes, raises, unused_address
from storms import EXACT_RETURNS, OWN_TIMER, raising
from test_kv import numbered, zeros
from test_kv_holds import LONG, Scene
from test_kv_processes import Scene as Apart

import podlink
from podlink import Code, Part
from podlink.kv_transfer import Transfers

pytestmark = OWN_TIMER


@pytest.fixture
def scene():
    with linked_nodes("tcp") as nodes:
        yield Scene(*nodes)


@pytest.fixture
def apart():
    with contextlib.closing(Apart("tcp", "allocated")) as made:
        yield made


@pytest.fixture
def storm():
    with raising(KeyboardInterrupt) as made:
        yield made


def collect(node, count):
    ended = []
    eventually(lambda: ended.extend(node.completed()) or len(ended) >= count)
    return ended


def one_of_each(scene):
    scene.hold()
    scene.hold("unwanted")
    peer, cache = scene.peer, scene.cache
    return {
        "link": scene.node.start_link(scene.owner.address, TIMEOUT),
        "claim": peer.start_claim("key", TIMEOUT),
        "decline": peer.start_decline("unwanted", TIMEOUT),
        "renew": peer.renew(["key"], LONG, TIMEOUT),
        "pull_held": scene.pull(keep=True),
        "pull": peer.pull("full", [2], cache, [2], TIMEOUT),
        "pull_parts": peer.pull_parts(
            [Part(cache, [3], remote="full", remote_blocks=[3])], TIMEOUT
        ),
        "push": peer.push(cache, [7], "window", [7], TIMEOUT),
    }


def check_results(results):
    results.pop("link").check(TIMEOUT)
    assert results.pop("claim") == (2,)
    assert set(results.values()) == {None}


def test_every_kind_comes_once_as_the_same_object(scene):
    assert scene.node.completed() == []
    started, failing = one_of_each(scene), scene.peer.start_claim("absent", TIMEOUT)
    ended = collect(scene.node, len(started) + 1)
    assert sorted(map(id, ended)) == sorted(map(id, [*started.values(), failing]))
    assert all(transfer.done() for transfer in ended)
    assert scene.node.completed() == scene.owner.completed() == []
    with raises(Code.NOT_FOUND, 'claim hold "absent"'):
        failing.result()
    check_results({kind: transfer.result() for kind, transfer in started.items()})


def test_await_gives_the_result_and_leaves_the_transfer_to_be_listed(scene):
    async def main():
        return dict(zip(started, await asyncio.gather(*started.values()), strict=True))

    started = one_of_each(scene)
    check_results(asyncio.run(main()))
    assert set(collect(scene.node, len(started))) == set(started.values())


def test_a_running_transfer_is_listed_only_when_it_ends(scene):
    waiting, cancelled = (scene.peer.start_claim("key", TIMEOUT, wait=True) for _ in range(2))
    assert not waiting.done(0.05) and scene.node.completed() == []
    assert cancelled.cancel() and collect(scene.node, 1) == [cancelled]
    assert error_of(cancelled.result).code == Code.CANCELLED
    scene.hold()
    assert collect(scene.node, 1) == [waiting]


def test_transfers_that_end_within_their_call_are_listed_too():
    with linked_nodes() as (far, near, peer):
        numbered(far, "kv")
        cache = zeros(near, 1000)
        pulls = [peer.pull("kv", [1], cache, [block], TIMEOUT) for block in range(1000)]
        ended = collect(near, 1000)
        assert len(ended) == 1000 and set(ended) == set(pulls)


def test_dropped_transfers_go_on_but_are_neither_kept_nor_listed(scene):
    watched = scene.pull(wait=True, readers=2)
    assert scene.node.completed() == []
    dropped = [weakref.ref(watched), weakref.ref(scene.pull(wait=True, readers=2))]
    del watched
    gc.collect()
    assert [reference() for reference in dropped] == [None, None]
    scene.hold()
    assert scene.release() == ("key", "pulled")
    assert scene.node.completed() == []


def test_threads_that_poll_share_the_transfers_out(scene, background):
    def poll():
        while len(ended) < len(renewals):
            ended.extend(scene.node.completed())

    ended, renewals = [], [scene.peer.renew(["key"], LONG, TIMEOUT) for _ in range(600)]
    for polling in [background(poll) for _ in range(3)]:
        polling.result(TIMEOUT)
    assert len(ended) == len(renewals) and set(ended) == set(renewals)


def test_a_links_result_is_one_peer_that_outlives_the_transfer(scene):
    with podlink.Node() as node:
        link = node.start_link(scene.owner.address, TIMEOUT)
        peer = link.result()
        assert link.result() is peer
        del link
        gc.collect()
        cache = zeros(node)
        peer.pull("full", [4], cache, [0], TIMEOUT).wait()
        assert cache.tensors[1][0, 0] == 1004


def test_a_link_that_cannot_be_made_says_where_to(node):
    with unused_address() as address:
        assert address in str(error_of(node.start_link(address, 0.05).result))
        cancelled, left = node.start_link(address, None), node.start_link(address, None)
        assert cancelled.cancel() and error_of(cancelled.result).code == Code.CANCELLED
        assert not left.done()
        node.close()
        assert left.done(TIMEOUT) and "closed" in str(error_of(left.result))
    with podlink.Node() as other, raises(Code.INVALID_ARGUMENT, "no port"):
        other.start_link("no port").result()


def test_nothing_waits_for_a_frozen_peer(apart):
    apart.other("node.hold('frozen', cache, [0], 3600.0)")
    with podlink.Node(fabric="tcp") as stranger:
        with apart.other.frozen():
            started = [
                stranger.start_link(apart.other.address, None),
                apart.peer.start_claim("frozen", None),
                apart.peer.start_decline("later", None, remember=True),
                apart.peer.renew(["frozen"], LONG, None),
            ]
            assert apart.node.completed() == stranger.completed() == []
            assert not any(transfer.done() for transfer in started)
        assert [transfer.result() for transfer in started][1:] == [(1,), None, None]


@EXACT_RETURNS
@pytest.mark.parametrize(
    "start", ["pull_parts", "pull_held", "start_claim", "start_decline", "renew", "start_link"]
)
def test_what_an_interrupted_call_had_started_is_cancelled_and_never_listed(
    apart, storm, stack, start
):
    first, options = {
        "pull_parts": ([Part(apart.cache, [0], remote="kv", remote_blocks=[0])], {}),
        "pull_held": ("key", {"cache": {apart.cache: [0]}, "wait": True}),
        "renew": (["key"], {}),
        "start_link": (stack.enter_context(unused_address()), {}),
    }.get(start, ("key", {}))
    method, returned = getattr(apart.node if start == "start_link" else apart.peer, start), []
    with apart.other.frozen():
        for _ in storm.lasting(100):
            if transfer := storm.call(method, first, timeout=None, **options):
                transfer.cancel()
                returned.append(transfer)
        eventually(lambda: not apart.node.stats()["caches"]["transfers"])
    assert set(collect(apart.node, len(returned))) == set(returned)


@EXACT_RETURNS
def test_an_interrupted_completed_loses_no_transfer_and_repeats_none(scene, storm):
    for _ in storm.lasting(300):
        started, ended = [scene.peer.renew(["key"], LONG, TIMEOUT) for _ in range(4)], []
        started[0].wait()
        for _ in range(10):
            ended += storm.call(scene.node.completed, within=5e-5) or []
        for transfer in started:
            transfer.wait()
        ended += collect(scene.node, len(started) - len(ended))
        assert sorted(map(id, ended)) == sorted(map(id, started))


@EXACT_RETURNS
def test_an_interrupted_result_can_be_asked_for_again(scene, storm):
    scene.hold_both()
    for _ in storm.lasting(100):
        claim = scene.peer.start_claim("key", TIMEOUT)
        link = scene.node.start_link(scene.owner.address, TIMEOUT)
        for transfer in claim, link:
            transfer.wait()
            storm.call(transfer.result, within=3e-5)
        assert claim.result() == (3, 1)
        link.result().check(TIMEOUT)


def test_a_transfer_may_be_dropped_while_completed_looks_at_it(scene, monkeypatch):
    """As by another thread, or by the collector."""
    renewals = [scene.peer.renew([]) for _ in range(3)]
    watch, unraisable = Transfers._watch, []
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    monkeypatch.setattr(Transfers, "_watch", lambda *given: (watch(*given), renewals.pop(0)))
    scene.peer._node.completed()
    assert not renewals and not unraisable
