"""A node that takes no columns, as in C or an earlier release, gets a tensor for each value."""

import random

import pytest
from test_columns import LARGE, assert_identical, random_value

import podlink
from podlink import node
from podlink._batch import columns, decoding

ROWS = [list(range(row - 9, row + 503)) for row in range(4)]
VALUES = [
    {"ids": ROWS, "mask": [[1] * 512] * 4, "weights": [[0.5] * 512] * 4},
    ["", "é\ud800", "\0", "x" * 100_000] * 3,
    *(random_value(random.Random(seed)) for seed in range(40)),
]


@pytest.fixture(params=["shm", "tcp"])
def nodes(request, monkeypatch):
    """A usual node, and one that does not take columns."""
    network_options = node._network_options

    def without_columns(*arguments):
        options = network_options(*arguments)
        options.columns = False
        return options

    with podlink.Node(fabric=request.param) as usual:
        monkeypatch.setattr(node, "_network_options", without_columns)
        with podlink.Node(fabric=request.param) as plain:
            yield usual, plain


@pytest.fixture
def columns_unknown(monkeypatch):
    """Any columns that arrive in this process are refused."""

    def refuse(*arguments):
        raise ValueError(columns.NODE)

    decoding._cached_plan.cache_clear()
    monkeypatch.setattr(columns, "reader", refuse)


@pytest.mark.usefixtures("columns_unknown")
@pytest.mark.parametrize(
    ("serving", "reading"),
    [({}, {}), ({"consumers": 1}, {"consumer": 0}), ({"cache_bytes": 1 << 30}, {"trainer": "t"})],
)
def test_a_feed(nodes, serving, reading):
    usual, plain = nodes
    usual.serve("feed", VALUES, **serving)
    assert_identical(list(plain.read("feed", usual.address, **reading)), VALUES)


@pytest.mark.usefixtures("columns_unknown")
def test_light_batches_do_not_overfill_a_delivery(nodes):
    usual, plain = nodes
    values = [0] * 2000 + [[True] * 2000] * 40  # the reader's credit grows on the first
    usual.serve("feed", values)
    assert list(plain.read("feed", usual.address)) == values


@pytest.mark.usefixtures("columns_unknown")
def test_arguments_and_results(nodes):
    usual, plain = nodes
    with plain.expose("equal", lambda x: x == VALUES[0]), usual.expose("get", lambda: VALUES[0]):
        assert usual.link(plain.address).call("equal", VALUES[0]) is True
        assert_identical(plain.link(usual.address).call("get"), VALUES[0])


@pytest.mark.usefixtures("columns_unknown")
def test_only_a_node_that_takes_columns_and_a_batch_of_too_many_values_get_them(nodes):
    usual, plain = nodes
    for reader, value in ((usual, VALUES[0]), (plain, LARGE["tokens"]())):
        with usual.serve(reader.address, [value]), pytest.raises(podlink.Error, match="update"):
            next(reader.read(reader.address, usual.address))
