"""Holds of several caches and for several readers, renewals, and readers that come early."""

import numpy as np
import pytest
from helpers import TIMEOUT, error_of, linked_nodes, raises
from kv_cases import End
from processes import Process
from test_kv import numbered, zeros

import podlink
from podlink import Code, Part

LONG = 10 * TIMEOUT


class Scene:
    """Block b of tensor t holds b + 1000 t in the owner's "full", and minus that in "window"."""

    def __init__(self, owner, node, peer):
        self.owner, self.node, self.peer = owner, node, peer
        self.full, self.window = numbered(owner, "full"), numbered(owner, "window")
        for tensor in self.window.tensors:
            tensor *= -1
        self.cache = zeros(node)

    def hold(self, key="key", lease=LONG):
        self.owner.hold(key, self.full, [5, 3], lease)

    def hold_both(self):
        self.owner.hold("key", {self.full: [5, 3, 6], self.window: [2]}, lease=LONG)

    def pull(self, cache=None, blocks=(0, 1), **options):
        return self.peer.pull_held("key", cache or self.cache, blocks, TIMEOUT, **options)

    def pull_parts(self, parts, **options):
        return self.peer.pull_held("key", parts, timeout=TIMEOUT, **options)

    def finish(self, how, readers):
        if how == "pull":
            self.pull(readers=readers).wait()
        else:
            self.peer.decline("key", TIMEOUT, readers=readers)

    def release(self):
        """The key and the reason of the only event."""
        event = self.owner.next_cache_event(TIMEOUT)
        assert event.kind == "released" and self.owner.next_cache_event(0) is None
        return event.key, event.reason

    def stands(self):
        self.peer.claim("key", TIMEOUT)
        return self.owner.next_cache_event(0) is None


@pytest.fixture
def scene(fabric):
    with linked_nodes(fabric) as nodes:
        yield Scene(*nodes)


def firsts(cache, count=4):
    return cache.tensors[1][:count, 0].tolist()


# Several caches


@pytest.mark.parametrize("by", ["order", "name", "index"])
def test_several_caches_end_in_one_release(scene, by):
    scene.hold_both()
    assert scene.peer.start_claim("key", TIMEOUT).result() == (3, 1)
    assert scene.peer.claim("key", TIMEOUT) == 4
    names = ("full", "window") if by == "name" else (None, None)
    full, window = (scene.node.allocate_cache(name, 2, (8, 3), "int32") for name in names)
    parts = {
        "order": {full: [0, 1, 2], window: [3]},
        "name": {window: [3], full: [0, 1, 2]},
        "index": [Part(window, [3], remote=1), Part(full, [0, 1, 2], remote=0)],
    }
    scene.pull_parts(parts[by]).wait()
    assert (firsts(full), firsts(window)) == ([1005, 1003, 1006, 0], [0, 0, 0, -1002])
    assert scene.release() == ("key", "pulled")


def test_a_pull_that_does_not_say_which_cache_keeps_the_hold(scene):
    scene.hold_both()
    misplaced = scene.node.allocate_cache("window", 2, (8, 3), "int32")
    for parts in {scene.cache: [0]}, {misplaced: [0, 1, 2], scene.cache: [0]}:
        with raises(Code.INVALID_ARGUMENT, "has 2 caches, and the pull does not say which"):
            scene.pull_parts(parts).wait()
    with raises(Code.OUT_OF_RANGE, "part 1: the hold has only 2 caches"):
        scene.pull_parts([Part(scene.cache, [0], remote=i) for i in (1, 2)]).wait()
    assert scene.stands() and not np.any([scene.cache.tensors, misplaced.tensors])


def test_closing_any_of_its_caches_withdraws_a_hold(scene):
    scene.hold_both()
    scene.window.close()
    assert scene.release() == ("key", "withdrawn")
    with raises(Code.ABORTED, "withdrawn"):
        scene.pull_parts([Part(scene.cache, [0, 1, 2], remote=0)]).wait()


def test_a_hold_with_one_bad_list_is_not_made(scene):
    with raises(Code.OUT_OF_RANGE, "cache 1: held block 8"):
        scene.owner.hold("key", {scene.full: [0], scene.window: [8]})
    with raises(Code.NOT_FOUND):
        scene.peer.claim("key", TIMEOUT)
    assert scene.owner.next_cache_event(0) is None


# In part, or not at all


def test_a_selection_reads_only_its_positions(scene):
    scene.owner.hold("key", scene.full, [5, 3, 6, 1], LONG)
    with raises(Code.OUT_OF_RANGE, "position 4 is selected, but the hold has 4 blocks"):
        scene.pull(select=[0, 4]).wait()
    scene.pull(blocks=[0, 1, 3], select=[3, 2, 3]).wait()
    assert firsts(scene.cache) == [1001, 1006, 0, 1001]
    assert scene.release() == ("key", "pulled")


@pytest.mark.parametrize("nothing", ["no parts", "no positions", "no held blocks"])
def test_a_pull_of_nothing_ends_the_hold(scene, nothing):
    scene.owner.hold("key", scene.full, [] if nothing == "no held blocks" else [5, 3], LONG)
    if nothing == "no parts":
        scene.pull_parts([]).wait()
    else:
        scene.pull(blocks=[], select=[] if nothing == "no positions" else None).wait()
    assert scene.release() == ("key", "pulled")
    assert not np.any(scene.cache.tensors)


def test_a_short_list_is_not_taken_for_a_selection(scene):
    scene.hold()
    for blocks in [], [0]:
        with raises(Code.INVALID_ARGUMENT, "the source list has 2 blocks"):
            scene.pull(blocks=blocks).wait()
    assert scene.stands()


# Several readers


@pytest.mark.parametrize(
    ("readers", "reason"),
    [("pull pull pull", "pulled"), ("decline pull", "declined"), ("pull decline", "declined")],
)
def test_a_hold_ends_with_its_last_reader(scene, readers, reason):
    scene.hold()
    for how in readers.split():
        assert scene.stands()
        scene.finish(how, len(readers.split()))
    assert scene.release() == ("key", reason)
    with raises(Code.ABORTED, reason):
        scene.pull(readers=2).wait()


def test_pulls_that_fail_or_keep_do_not_count(scene):
    scene.hold()
    scene.pull(readers=2, keep=True).wait()
    error_of(scene.pull(blocks=[0], readers=2).wait)
    scene.pull(readers=2).wait()
    assert scene.stands()
    scene.pull(readers=2).wait()
    assert scene.release() == ("key", "pulled")


def test_the_largest_number_of_readers_counts(scene):
    scene.hold()
    for readers in 3, 1, 2:
        assert scene.stands()
        scene.finish("pull", readers)
    assert scene.release() == ("key", "pulled")


def test_two_ranks_each_take_their_slice(scene, fabric, stack):
    scene.full.tensors[1][5] = [7, 8, 9]
    ranks = [stack.enter_context(podlink.Node(fabric=fabric)) for _ in range(2)]
    caches = [rank.allocate_cache(None, 2, (2, 1), "int32") for rank in ranks]
    pulls = [
        rank.link(scene.owner.address, TIMEOUT).pull_held(
            "key", cache, [0, 1], TIMEOUT, remote_slice=heads, readers=2, wait=True
        )
        for rank, cache, heads in zip(ranks, caches, (np.s_[:1], np.s_[2:]), strict=True)
    ]
    scene.hold()
    assert [pull.result() for pull in pulls] == [None, None]
    assert [firsts(cache) for cache in caches] == [[7, 1003], [9, 1003]]
    assert scene.release() == ("key", "pulled")


class Reader(End):
    def claim(self, key):
        return self.peer.claim(key, TIMEOUT)


def test_a_reader_that_dies_ends_the_holds_that_no_other_still_reads(fabric):
    with podlink.Node(fabric=fabric, peer_timeout=2) as owner, podlink.Node(fabric=fabric) as node:
        scene = Scene(owner, node, node.link(owner.address, TIMEOUT))
        with Process(Reader, fabric=fabric) as doomed:
            doomed.call("link", owner.address)
            for key in "key", "half pulled":
                scene.hold(key)
                assert doomed.call("claim", key) == scene.peer.claim(key, TIMEOUT) == 2
            scene.peer.pull_held("half pulled", [], timeout=TIMEOUT, readers=2).wait()
        assert scene.release() == ("half pulled", "peer_died")
        scene.pull().wait()
        assert scene.release() == ("key", "pulled")


# Leases


def outlive(scene, seconds):
    """Returns the keys that expire up to a hold that is made now."""
    scene.hold("clock", seconds)
    keys = iter(lambda: scene.owner.next_cache_event(TIMEOUT).key, "clock")
    return sorted(keys)


def test_renewed_holds_outlast_their_first_lease(scene):
    for lease in 0.1, 1, 10:  # on a busy machine the renewal may come too late
        for key in "key", "second", "forgotten":
            scene.hold(key, lease)
        scene.peer.renew(iter(["key", "never held", "second"]), LONG, TIMEOUT).wait()
        if (expired := outlive(scene, lease + 0.05)) == ["forgotten"]:
            break
        for key in {"key", "second"} - {*expired}:
            assert scene.owner.withdraw(key) and scene.release()
    assert expired == ["forgotten"]
    scene.pull().wait()
    assert scene.release() == ("key", "pulled")


def test_a_renewal_neither_shortens_a_hold_nor_brings_one_back(scene):
    scene.hold("expired", 0.001)
    assert scene.release() == ("expired", "expired")
    scene.hold()
    scene.peer.renew(["key"], 0.001, TIMEOUT).wait()
    scene.peer.renew(["expired"], LONG, TIMEOUT).wait()
    scene.peer.renew([], LONG, TIMEOUT).wait()
    assert outlive(scene, 0.05) == [] and scene.stands()
    with raises(Code.ABORTED, "expired"):
        scene.peer.claim("expired", TIMEOUT)


def test_a_renewed_hold_still_expires(scene):
    scene.hold(lease=0.1)
    scene.peer.renew(["key"], 0.2, TIMEOUT).wait()
    assert scene.release() == ("key", "expired")


# Readers that come early


def test_an_early_pull_and_claim_wait_for_the_hold(scene):
    with raises(Code.NOT_FOUND, "no hold with that key"):
        scene.pull().wait()
    claim = scene.peer.start_claim("key", TIMEOUT, wait=True)
    pull = scene.pull(wait=True, keep=True)
    assert not pull.done(0.05) and not claim.done()
    scene.hold()
    assert claim.result() == (2,) and pull.result() is None
    assert firsts(scene.cache) == [1005, 1003, 0, 0]


def test_an_early_pull_that_has_given_up_leaves_no_trace(scene):
    with raises(Code.DEADLINE_EXCEEDED, '"key"'):
        scene.peer.pull_held("key", scene.cache, [0, 1], 0.05, wait=True).wait()
    cancelled = scene.pull(wait=True)
    assert not cancelled.done(0.05) and cancelled.cancel()
    scene.hold()
    assert scene.stands()
    scene.pull(blocks=[2, 3]).wait()
    assert firsts(scene.cache) == [0, 0, 1005, 1003]


def test_a_pull_does_not_wait_for_a_hold_that_has_ended(scene):
    scene.hold()
    scene.owner.withdraw("key")
    with raises(Code.ABORTED, "withdrawn"):
        scene.pull(wait=True).wait()


def test_waiting_pulls_do_not_hold_up_others(scene):
    cache = zeros(scene.node, 300)
    pulls = [scene.peer.pull_held(f"{i}", cache, [i], TIMEOUT, wait=True) for i in range(300)]
    scene.hold()
    scene.pull().wait()
    for i in reversed(range(300)):
        scene.owner.hold(f"{i}", scene.full, [i % 8], LONG)
        pulls[i].wait()
    assert cache.tensors[0][:, 0].tolist() == [i % 8 for i in range(300)]


def test_an_early_decline_counts_once_and_only_if_it_is_to_be_remembered(scene):
    with raises(Code.NOT_FOUND):
        scene.peer.decline("key", TIMEOUT)
    scene.peer.decline("key", TIMEOUT, remember=True)
    assert scene.owner.next_cache_event(0) is None
    scene.hold()
    assert scene.release() == ("key", "declined")
    scene.hold()
    assert scene.stands()


def test_an_early_decline_leaves_the_hold_to_the_other_reader(scene):
    scene.peer.decline("key", TIMEOUT, readers=2, remember=True)
    pull = scene.pull(readers=2, wait=True)
    scene.hold()
    pull.wait()
    assert firsts(scene.cache) == [1005, 1003, 0, 0]
    assert scene.release() == ("key", "declined")


def test_closing_its_cache_ends_a_waiting_pull(scene):
    pull = scene.pull(wait=True)
    assert not pull.done(0.05)
    scene.cache.close()
    assert pull.done() and "closed" in str(error_of(pull.wait))
