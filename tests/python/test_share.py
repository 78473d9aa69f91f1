"""Arrays that feeds send without a copy."""

import gc
import resource

import ml_dtypes
import numpy as np
import pytest
from helpers import TIMEOUT, eventually

import podlink
from podlink import Code

ROW_ITEMS = 150_008  # over a mebibyte, and not whole pages
MODES = [
    ({}, {}),
    ({"consumers": 1}, {"consumer": 0}),
    ({"cache_bytes": 1 << 26}, {"trainer": "a"}),
]


def rows(count=6):
    return np.arange(count * ROW_ITEMS).reshape(count, ROW_ITEMS)


def memory(node):
    return node.stats()["memory"]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24).reshape(2, 3, 4).T,
        np.arange(5, dtype=">i2"),
        np.arange(5).astype(ml_dtypes.bfloat16),
        np.array([(1, b"ab")], dtype=[("n", "i4"), ("text", "S3")]),
        np.array(7.5),
        np.empty((0, 3)),
    ],
)
def test_a_shared_array_is_an_equal_copy_that_nobody_can_change(array):
    shared = podlink.share(array)
    assert (shared.dtype, shared.shape) == (array.dtype, array.shape)
    assert shared.tobytes() == array.tobytes()
    assert not np.shares_memory(shared, array)
    for view in (shared, shared[...], shared.base):
        with pytest.raises(ValueError, match="WRITEABLE"):
            view.flags.writeable = True


@pytest.mark.parametrize(
    ("value", "cause"),
    [([1], "not a list"), (np.ma.array([1]), "not a MaskedArray"), (np.array([None]), "objects")],
)
def test_what_cannot_be_shared_is_named(value, cause):
    with pytest.raises(podlink.Error, match=cause) as refusal:
        podlink.share(value)
    assert refusal.value.code == Code.INVALID_ARGUMENT


@pytest.mark.parametrize("fabric", ["auto", "shm", "tcp"])
@pytest.mark.parametrize(("serving", "reading"), MODES)
def test_a_trainers_writes_reach_neither_the_array_nor_the_next_epoch(fabric, serving, reading):
    plain = rows()
    shared, order = podlink.share(plain), [0, 1, 1, 5, 0, 2]
    with podlink.Node(fabric=fabric) as worker, podlink.Node(fabric=fabric) as trainer:
        for _ in range(2):
            batches = ({"x": shared[i], "odd": shared[i, ::2], "few": shared[i, :3]} for i in order)
            feed = worker.serve("f", batches, **serving)
            reader = trainer.read("f", worker.address, timeout=TIMEOUT, **reading)
            for i, batch in zip(order, reader, strict=True):
                for name, part in (("x", plain[i]), ("odd", plain[i, ::2]), ("few", plain[i, :3])):
                    assert (batch[name] == part).all()
                    batch[name][:] = -1
            feed.wait(TIMEOUT)
    assert (shared == plain).all()


def test_batches_take_no_memory_and_keep_the_array_until_they_are_gone():
    with podlink.Node(fabric="shm") as worker, podlink.Node(fabric="shm") as trainer:
        shared = podlink.share(rows(40))
        size, before = shared.nbytes, memory(worker)["mapped_bytes"]
        feed = worker.serve("f", iter(shared))
        del shared
        batches = list(trainer.read("f", worker.address, timeout=TIMEOUT))
        feed.wait(TIMEOUT)
        feed.close()
        gc.collect()
        held = memory(worker)["mapped_bytes"]
        assert held < before + size / 4
        assert (np.array(batches) == rows(40)).all()
        del batches
        eventually(lambda: memory(worker)["mapped_bytes"] <= held - size)


def test_batches_are_aligned_wherever_their_slices_start():
    shared = podlink.share(rows(1)[0])
    with podlink.Node() as node:
        node.serve("f", (shared[start:] for start in range(9)))
        batches = list(node.read("f", node.address, timeout=TIMEOUT))
    assert [(batch[0], batch.ctypes.data % 64) for batch in batches] == [(i, 0) for i in range(9)]


def test_a_bare_runner_gets_a_copy_that_it_may_write_to():
    shared = podlink.share(rows())
    with podlink.FirstComeFirstServedTaskRunner(iter(shared)) as runner:
        runner.get_next().element[:] = -1
    assert (shared == rows()).all()


def test_without_shared_memory_the_array_is_served_by_copy():
    with podlink.Node() as node:
        limits, failures = resource.getrlimit(resource.RLIMIT_FSIZE), memory(node)["share_failures"]
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        try:
            shared = podlink.share(rows())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert memory(node)["share_failures"] == failures + 1
        node.serve("f", iter(shared))
        for batch, row in zip(node.read("f", node.address, timeout=TIMEOUT), rows(), strict=True):
            assert (batch == row).all()
            batch[:] = -1
        assert (shared == rows()).all()
