"""Transfers of byte ranges between KV caches."""

import numpy as np
import pytest
from helpers import linked_nodes, raises

from podlink import Code


@pytest.fixture
def ends(fabric):
    with linked_nodes(fabric) as (far, near, peer):
        served = far.allocate_cache("kv", 3, (4, 4), "int16")
        for index, tensor in enumerate(served.tensors):
            tensor.view("uint8").flat = np.arange(32) + 100 * index
        yield far, served, peer, near.register_cache(None, [np.zeros(6, "uint8")])


def test_pull_and_push(ends):
    far, served, peer, cache = ends
    peer.pull_ranges("kv", cache, [(29, 0, 3), (1, 4, 2)], remote_layers=range(1, 2)).wait()
    assert cache.tensors[0].tolist() == [129, 130, 131, 0, 101, 102]

    columns = np.array([[4, 0], [0, 3], [2, 1]], "uint32")
    peer.push_ranges(cache, "kv", columns.T, remote_layers=range(1), tag="done").wait()
    assert far.next_cache_event().tag == "done"
    assert served.tensors[0].view("uint8")[0, :5].tolist() == [101, 102, 2, 129, 4]


def test_mistakes(ends):
    _, _, peer, cache = ends
    for code, ranges in [
        (Code.INVALID_ARGUMENT, [0, 0, 1]),
        (Code.INVALID_ARGUMENT, [(0, 0, 1), (0, 1)]),
        (Code.INVALID_ARGUMENT, [(0, 0, 1.0)]),
        (Code.INVALID_ARGUMENT, None),
        (Code.OUT_OF_RANGE, [(0, 0, 7)]),
        (Code.OUT_OF_RANGE, [(31, 0, 2)]),
        (Code.OUT_OF_RANGE, np.array([(2**63, 0, 1)], "uint64")),
    ]:
        with raises(code):
            peer.pull_ranges("kv", cache, ranges, remote_layers=range(1)).wait()
    peer.pull_ranges("kv", cache, [], remote_layers=range(1)).wait()
    assert not cache.tensors[0].any()
