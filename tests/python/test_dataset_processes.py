"""Data sets whose workers are real processes, which are killed, frozen and restarted."""

import itertools
import os
import signal
import time
import warnings

import numpy as np
import pytest
from helpers import TIMEOUT, eventually, raises
from processes import Process

import podlink
from podlink import Code

LENGTH, SPLITS = 200, 4
pytestmark = pytest.mark.filterwarnings("ignore::podlink.WorkerLostWarning")


class Worker:
    """Both of its data sets have the batches 0 to LENGTH - 1, in that order."""

    def __init__(self, listen="127.0.0.1:0", fatal=None):
        def make_batch(epoch, index):
            if index == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.001)
            return np.full(1 << 18, index, np.int32)

        def read_split(epoch, split):
            return (make_batch(epoch, index) for index in range(split, LENGTH, SPLITS))

        self.node = podlink.Node(listen)
        self.served = [
            self.node.serve_dataset("indexes", make_batch, length=LENGTH),
            self.node.serve_dataset("splits", read_split, splits=SPLITS),
        ]

    def address(self):
        return self.node.address

    def leave(self):
        for served in self.served:
            served.drain()
        self.node.close()


@pytest.fixture(params=["indexes", "splits"])
def job(request, stack, fabric):
    """Starts workers, and opens their data set once it has heard from them all."""

    def start(count, connect_timeout=TIMEOUT, **options):
        workers = [stack.enter_context(Process(Worker, **options)) for _ in range(count)]
        # No session ends within a test, so none can pass by waiting for that.
        node = stack.enter_context(podlink.Node(fabric=fabric, peer_timeout=10 * TIMEOUT))
        addresses = [worker.call("address") for worker in workers]
        data = node.dataset(
            request.param, addresses, timeout=TIMEOUT, connect_timeout=connect_timeout, prefetch=2
        )
        eventually(lambda: {each["state"] for each in data.stats()["workers"]} == {"reading"})
        return data, workers

    return start


def check(batches):
    """The batches are kept until now, so this also shows that they outlive their workers."""
    assert [(batch.min(), batch.max()) for batch in batches] == [(i, i) for i in range(LENGTH)]


def test_a_killed_worker_costs_nothing_but_a_warning(job):
    data, (first, _) = job(2)
    batches = iter(data)
    got = list(itertools.islice(batches, 30))
    first.kill()
    eventually(lambda: data.stats()["losses"] == 1)
    with pytest.warns(podlink.WorkerLostWarning) as warned:
        got += batches
        check(data)
    assert [warning.filename for warning in warned] == [__file__]
    check(got)


@pytest.mark.parametrize("fault", [Process.freeze, lambda worker: worker.call("leave")])
def test_a_worker_that_freezes_or_leaves_is_not_waited_for(job, fault):
    data, (first, _) = job(2)
    batches = iter(data)
    got = list(itertools.islice(batches, 30))
    fault(first)
    check([*got, *batches])
    check(data)
    assert data.stats()["losses"] == 0


def test_the_only_worker_restarts_in_mid_epoch(job, stack):
    data, (worker,) = job(1)
    address, batches, got = worker.call("address"), iter(data), []
    for _ in range(4):  # more deaths than condemn a batch, but under different ones
        got += itertools.islice(batches, 30)
        worker.kill()
        worker = stack.enter_context(Process(Worker, address))
    check([*got, *batches])


def test_a_batch_that_kills_its_workers_is_reported(job):
    data, _ = job(4, fatal=42)
    got = []
    with raises(Code.ABORTED, "(batch 42|batch 10 of split 2) kills the workers"):
        got.extend(batch[0] for batch in data)
    assert got == list(range(42))


def test_a_batch_that_kills_both_workers_is_reported_and_a_third_may_make_it(job, stack):
    data, _ = job(2, connect_timeout=0.2, fatal=42)
    batches, got = iter(data), []
    with raises(Code.ABORTED, "(batch 42|batch 10 of split 2) of epoch 0 seems to kill"):
        got.extend(batches)
    data.set_addresses(stack.enter_context(Process(Worker)).call("address"))
    eventually(lambda: data.stats()["workers"][0]["state"] == "reading")
    check([*got, *batches])


def test_a_long_wait_for_a_worker_is_explained(stack, node):
    worker = stack.enter_context(Process(Worker, fatal=0))
    data = node.dataset("indexes", worker.call("address"), timeout=TIMEOUT)
    warnings.filterwarnings("error", ".*no worker left")
    with pytest.raises(podlink.WorkerLostWarning, match="owed batch 0 of epoch 0"):
        list(data)
