"""podlink.torch.Batches and Samples in one process. test_recipes.py has them under frameworks."""

import collections
import pickle

import numpy as np
import pytest
import torch
from helpers import raises
from torch.utils.data import DataLoader

from podlink import Code, Error
from podlink.torch import Batches, Samples

Pair = collections.namedtuple("Pair", "x y")


@pytest.fixture
def view(node, stack):
    """Opens a view of five batches, each of which is [10 * epoch + index]."""
    node.serve_dataset("numbers", lambda epoch, index: np.array([10 * epoch + index]), length=5)

    def opened(kind=Batches, name="numbers", **options):
        stack.callback((made := kind(name, [node.address], **options)).close)
        return made

    return opened


def numbers(batches):
    return [batch.item() for batch in batches]


def test_a_plain_loader_reads_one_epoch_after_another(view):
    loader = DataLoader(view(), batch_size=None)
    assert [numbers(loader) for _ in range(2)] == [[0, 1, 2, 3, 4], [10, 11, 12, 13, 14]]


def test_a_view_that_was_used_before_there_were_ranks_takes_its_share(view, monkeypatch):
    batches = view()
    batches.set_epoch(1)
    assert len(batches) == 5 and next(iter(batches)) == 10
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert numbers(batches) == [11, 13]
    assert numbers(view(rank=0, world_size=3, remainder="uneven")) == [0, 3]


def test_a_copy_starts_at_the_epoch_or_at_a_loaded_position(view, stack):
    def copy(batches):
        stack.callback((copied := pickle.loads(pickle.dumps(batches))).close)
        return copied

    first, second = view(), view()
    numbers(first)
    next(iter(first))
    assert numbers(copy(first)) == [10, 11, 12, 13, 14]
    second.load_state_dict(first.state_dict())
    assert numbers(copy(second)) == numbers(second) == [11, 12, 13, 14]
    assert numbers(copy(second))[0] == 20


def test_an_error_does_not_end_the_pass(node, view):
    divisors = iter([0, 1])
    node.serve_dataset("flaky", lambda *_: np.array([1 // next(divisors, 1)]), length=1)
    batches = iter(view(name="flaky"))
    with pytest.raises(Error, match="ZeroDivisionError"):
        next(batches)
    assert numbers(batches) == [1]


@pytest.mark.parametrize("options", [{}, {"kind": Samples, "batch_size": 1}])
def test_a_loaders_worker_is_refused(view, options):
    with pytest.raises(Exception, match="use num_workers=0"):
        next(iter(DataLoader(view(**options), num_workers=1, multiprocessing_context="fork")))


def test_each_pass_over_samples_needs_an_epoch(view):
    samples = view(Samples, batch_size=1)
    with raises(Code.FAILED_PRECONDITION, "give it to a loader directly"):
        numbers(DataLoader(samples, batch_size=None))
    loader = DataLoader(samples, 1)
    for epoch in (3, 3, 0):
        with raises(Code.FAILED_PRECONDITION, "nothing has set the epoch"):
            numbers(loader)
        samples.set_epoch(epoch)
        assert numbers(loader) == numbers(samples) == list(range(10 * epoch, 10 * epoch + 5))


@pytest.mark.parametrize(
    ("batch", "last"),
    [
        ([{"a": 1}, {"a": 2}], {"a": 2}),
        ({"a": [[1], [2, 3]], "b": (np.arange(2), ["x", "y"])}, {"a": [2, 3], "b": (1, "y")}),
        (Pair(np.arange(2), np.arange(5, 7)), (1, 6)),
    ],
)
def test_a_batch_is_taken_apart(node, view, batch, last):
    node.serve_dataset("one", lambda *_: batch, length=1)
    samples = view(Samples, "one", batch_size=2)
    assert len(samples) == 2 and samples[-1] == last


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"a": [1, 2], "b": [1]}, "columns of one length"),
        ({"a": [1, 2], "b": "xy"}, "'xy' is not a column"),
        ({"a": [1, 2], "b": torch.tensor(1)}, "columns of one length"),
        ([1], "has 1 samples, but should have 2"),
        ([1, 2, 3], "has 3 samples, but should have 2"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(node, view, batch, message):
    node.serve_dataset("bad", lambda *_: batch, length=2)
    samples = view(Samples, "bad", batch_size=2, length=4)
    samples.set_epoch(0)
    with raises(Code.INVALID_ARGUMENT, message):
        list(DataLoader(samples, 2))
