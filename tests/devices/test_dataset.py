"""Data sets that are read onto a device, with DeviceArray in place of PyTorch's memory."""

import numpy as np
import pytest
from helpers import TIMEOUT, eventually
from test_feed import LARGE, SMALL, allocator, number_of, numbers, worker  # noqa: F401 (fixtures)

import podlink

COUNT = 12


@pytest.fixture(params=["length", "splits"])
def open_data(request, worker, fabric, allocator, stack):  # noqa: F811
    """Its batches are numbered from 0, through all epochs."""

    def make_batch(epoch, index):
        return np.full(LARGE if index % 5 == 0 else SMALL, epoch * COUNT + index, np.int64)

    def read_split(epoch, split):
        return (make_batch(epoch, index) for index in range(split, COUNT, 3))

    worker.serve_dataset("length", make_batch, length=COUNT)
    worker.serve_dataset("splits", read_split, splits=3)
    trainer = stack.enter_context(podlink.Node(fabric=fabric))
    return lambda: trainer.dataset(request.param, worker.address, device=0, timeout=TIMEOUT)


def test_every_epoch_arrives_on_the_device_in_order(open_data):
    data = open_data()
    assert number_of(next(iter(data))) == 0
    assert [int(batch.read()[0]) for _ in range(2) for batch in data] == list(range(2 * COUNT))


def test_a_state_does_not_count_what_was_only_uploaded(open_data, allocator):  # noqa: F811
    data, resumed = open_data(), open_data()
    with iter(data) as batches:
        assert numbers(batches, 5) == list(range(5))
    resumed.load_state_dict(data.state_dict())
    assert numbers(resumed) == list(range(5, COUNT))
    eventually(lambda: allocator.live() == 0)
