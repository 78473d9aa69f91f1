"""Exceptions from signal handlers, at any point of a pass over a data set."""

import functools
import gc
import itertools
import signal
import time

import numpy as np
import pytest
from helpers import TIMEOUT, eventually, linked_nodes, raises
from storms import EXACT_RETURNS, OWN_TIMER, raising

import podlink
from podlink import Code

pytestmark = [OWN_TIMER, EXACT_RETURNS]

LENGTH, SPLITS, END = 12, 3, "end"
KINDS = {
    "KeyboardInterrupt": KeyboardInterrupt,
    "podlink.Error": lambda: podlink.Error(Code.DEADLINE_EXCEEDED, "the handler's own"),
}
SHAPES = {
    "indexes": {"length": LENGTH},
    "keyed indexes": {"length": LENGTH, "keyed": True},
    "splits": {"splits": SPLITS},
    "keyed splits": {"splits": SPLITS, "keyed": True},
}


@pytest.fixture(params=KINDS.values(), ids=KINDS)
def storm(request):
    with raising(request.param) as made:
        yield made


def batch(epoch, index, key=None):
    return np.array([epoch, index if key is None else key])


def split(epoch, number, key=None):
    return (batch(epoch, i) for i in range(number if key is None else key, LENGTH, SPLITS))


def open_dataset(stack, shape, function=None, **options):
    """Returns it, and a function that begins a pass. Every shape has the same batches."""
    far, near, _ = stack.enter_context(linked_nodes("tcp"))
    far.serve_dataset("d", function or (split if "splits" in shape else batch), **shape)
    data = near.dataset("d", far.address, timeout=TIMEOUT, **options)
    if shape.get("keyed"):
        return data, functools.partial(data.read, range(shape.get("splits", LENGTH)))
    return data, data.__iter__


def until_it_returns(storm, function, within):
    """Each attempt is likelier to last."""
    for attempt in itertools.count():
        if (result := storm.call(function, within=within * 1.2**attempt)) is not None:
            return result


def next_of(batches):
    """Unlike next(), it lets no handler run in podlink's frames after the batch is returned."""
    for each in batches:
        return each.tolist()
    return END


@pytest.mark.parametrize("prefetch", [1, None])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_each_batch_comes_once_and_the_state_counts_those_returned(storm, stack, shape, prefetch):
    data, begin = open_dataset(stack, shape, prefetch=prefetch)
    states = [data.state_dict(), *(data.state_dict() for _ in begin())]
    for epoch, _ in enumerate(storm.lasting(400), 1):
        take, got = functools.partial(next_of, until_it_returns(storm, begin, 3e-5)), []
        while len(got) < LENGTH:
            if taken := storm.call(take, within=2e-4):
                got.append(taken)
            assert data.state_dict() == states[len(got)] | {"epoch": epoch}
        assert got == [[epoch, index] for index in range(LENGTH)]
        assert until_it_returns(storm, take, 1e-4) == END
        assert data.state_dict() == states[0] | {"epoch": epoch + 1}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_loaded_position_outlasts_interrupts(storm, stack, shape):
    data, begin = open_dataset(stack, shape)
    states = [data.state_dict() for _ in begin()]
    for number in storm.lasting(300):
        state = states[(step := number % (LENGTH - 1))]
        until_it_returns(storm, lambda state=state: [data.load_state_dict(state)], 1e-4)
        take = functools.partial(next_of, until_it_returns(storm, begin, 3e-5))
        assert until_it_returns(storm, data.state_dict, 3e-5) == state
        assert until_it_returns(storm, take, 1e-4) == [0, step + 1]


def test_a_batch_that_ends_a_long_wait_together_with_an_interrupt_is_kept(storm, stack):
    def slow(epoch, index):
        if epoch == 0:  # the next is still being made when the handler goes
            time.sleep(0.07)  # longer than the main thread waits by itself
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + 1e-4 * index)
        return batch(epoch, index)

    _, begin = open_dataset(stack, SHAPES["indexes"], slow, prefetch=1)
    take = functools.partial(next_of, begin())
    got = [until_it_returns(storm, take, 1e6) for _ in range(LENGTH + 1)]
    assert got == [*([0, index] for index in range(LENGTH)), END]


@pytest.mark.parametrize("storm", [KeyboardInterrupt], indirect=True)
@pytest.mark.parametrize("kind", ["data set", "feed"])
def test_an_interrupt_leaks_no_batch(storm, node, kind):
    def pooled():
        gc.collect()
        return node.stats()["memory"]["mapped_bytes"]

    before, large = pooled(), np.zeros(300_000, np.uint8)
    with linked_nodes("tcp") as (far, near, _):
        if kind == "feed":
            far.serve("f", itertools.repeat(large))
            batches = near.read("f", far.address)
        else:
            far.serve_dataset("d", lambda epoch, index: large, length=10**9)
            batches = iter(near.dataset("d", far.address))
        for _ in storm.lasting(500):
            storm.call(next, batches)
        batches.close()
    storm.raised = None
    # The process keeps one slab for small blocks.
    eventually(lambda: pooled() <= before + (4 << 20), "the batches to be released")


def test_keys_that_an_interrupt_has_ended_are_not_taken_for_complete(stack):
    def keys():
        yield from range(5)
        raise KeyboardInterrupt

    data, begin = open_dataset(stack, SHAPES["keyed indexes"], prefetch=1)
    batches, got = data.read(keys()), []
    with pytest.raises(KeyboardInterrupt):
        got.extend(batches)
    with raises(Code.ABORTED, "keys of this pass have failed"):
        next(batches)
    data.load_state_dict(data.state_dict())
    assert [each[1] for each in [*got, *begin()]] == list(range(LENGTH))
