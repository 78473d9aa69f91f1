"""Strides, slices, parts and shared holds work with the first release, or say why not."""

import numpy as np
import pytest

pytestmark = pytest.mark.timeout(300, func_only=True)


@pytest.fixture
def contents(old, new, fabric):
    """Links both ways, and gives what the old cache and the new one are to hold."""
    addresses = [side.open({"fabric": fabric}) for side in (old, new)]
    assert new.link(addresses[0]) == old.link(addresses[1]) == fabric
    yield np.random.default_rng(0).integers(0, 1 << 31, (2, 3, 48, 4, 16, 64), np.int32)
    old.close()
    new.close()


def assert_too_old(side, method, *arguments):
    code, _, message = side.failure(method, *arguments)
    assert code == "UNIMPLEMENTED" and "runs an older release" in message, message


@pytest.mark.parametrize("memory", ["allocated", "registered"])
def test_a_strided_cache_pulls_slices_and_selections_from_the_release(old, new, contents, memory):
    theirs, ours = contents
    old.make_cache(memory, theirs)
    new.make_strided_cache(ours)
    new.pull(range(47, 7, -1), range(40), {})
    ours[:, :40] = theirs[:, 47:7:-1]

    slices = {"local_slice": np.s_[:2, 8:], "remote_slice": np.s_[2:, ::-2]}
    new.pull([5, 1], [40, 41], slices)
    ours[:, [40, 41], :2, 8:] = theirs[:, [5, 1], 2:, ::-2]

    parts = [
        {"blocks": [42], "remote_blocks": [2]},
        {"blocks": [43], "remote_blocks": [3], **slices},
    ]
    new.move_parts("pull_parts", parts)
    ours[:, 42], ours[:, 43, :2, 8:] = theirs[:, 2], theirs[:, 3, 2:, ::-2]

    old.hold("key", [9, 8, 7])
    assert new.start("start_claim", "key", {}) == (3,)
    new.pull_held("key", [44, 45], {"select": [2, 0], **slices})
    ours[:, [44, 45], :2, 8:] = theirs[:, [7, 9], 2:, ::-2]
    assert old.event() == ("released", "key", "pulled")
    assert np.array_equal(new.contents(), ours)

    old.hold("unwanted", [0])
    new.start("start_decline", "unwanted", {})
    assert old.event() == ("released", "unwanted", "declined")


def test_the_release_cannot_use_a_strided_cache(old, new, contents):
    old.make_cache("registered", contents[0])
    new.make_strided_cache(contents[1])
    new.hold("key", [0])
    assert_too_old(old, "pull", [0], [0], {})
    assert_too_old(old, "push", [0], [0], {})
    assert_too_old(old, "pull_held", "key", [0])
    assert_too_old(new, "push", [0], [0], {})
    assert np.array_equal([old.contents(), new.contents()], contents)


def test_the_release_cannot_read_a_hold_of_two_caches_but_can_decline_it(old, new, contents):
    old.make_cache("registered", contents[0])
    new.make_cache("registered", contents[1])
    new.hold_twice("key", [0])
    assert_too_old(old, "claim", "key")
    assert_too_old(old, "pull_held", "key", [0])
    assert np.array_equal(old.contents(), contents[0])
    old.decline("key")
    assert new.event() == ("released", "key", "declined")


def test_what_the_release_cannot_serve_leaves_its_hold_and_its_cache_alone(old, new, contents):
    old.make_cache("registered", contents[0])
    new.make_cache("registered", contents[1])
    old.hold("key", [0])
    for options in {"readers": 2}, {"wait": True}:
        assert_too_old(new, "pull_held", "key", [0], options)
    for options in {"readers": 2}, {"remember": True}:
        assert_too_old(new, "start", "start_decline", "key", options)
    assert_too_old(new, "start", "start_claim", "key", {"wait": True})
    assert_too_old(new, "start", "renew", ["key"], {})
    assert_too_old(new, "push", [0], [0], {"local_slice": 0, "remote_slice": 1})
    parts = [{"blocks": [block], "remote_blocks": [block]} for block in range(2)]
    assert_too_old(new, "move_parts", "push_parts", parts)
    assert np.array_equal([old.contents(), new.contents()], contents)
    new.pull_held("key", [0])
    assert old.event() == ("released", "key", "pulled")
