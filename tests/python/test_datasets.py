"""Data sets from Python, with the workers in this process."""

import gc
import itertools
import json
import logging
import threading

import numpy as np
import pytest
from helpers import eventually, raises

import podlink
from podlink import Code


@pytest.fixture
def worker():
    with podlink.Node() as opened:
        yield opened


def where(epoch, index):
    return epoch, index


def counting(epoch, split):
    return ((epoch, split, i) for i in range(split))


def test_a_data_set_is_read_again_and_again(worker, fabric):
    def make_batch(epoch, index):
        return {"x": np.full((256, 256), index, np.float32), "epoch": epoch, "ids": [index] * 500}

    worker.serve_dataset("train", make_batch, length=7)
    with podlink.Node(fabric=fabric) as node:
        data = node.dataset("train", worker.address, rank=1, world_size=2)
        assert (len(data), bool(data), data.epoch) == (3, True, 0)
        assert next(iter(data))["ids"][0] == 1
        epochs = [list(data) for _ in range(2)]
    for epoch, batches in enumerate(epochs):
        for index, batch in zip([1, 3, 5], batches, strict=True):
            assert (batch["x"] == index).all()
            assert (batch["epoch"], batch["ids"]) == (epoch, [index] * 500)


@pytest.mark.parametrize("size", [16, 1 << 17])
def test_a_function_may_reuse_its_buffer_and_a_trainer_may_write(worker, node, size):
    buffer, shared = np.zeros(size, np.int32), podlink.share(np.arange(size))

    def make_batch(epoch, index):
        buffer[:] = index
        return buffer, shared

    worker.serve_dataset("train", make_batch, length=300)
    for index, (own, lent) in enumerate(node.dataset("train", worker.address)):
        assert (own == index).all() and lent[5] == 5
        lent[5] = -1


@pytest.mark.parametrize("kind", ["length", "splits"])
def test_small_arrays_may_change_their_form_at_any_batch(worker, node, kind):
    def make_batch(epoch, index):
        if index % 3001 == 3000:
            return {"odd": index}
        return np.full(1 + index // 7000, index, np.float32 if index % 5003 == 0 else np.int64)

    def read_split(epoch, split):
        return (make_batch(epoch, index) for index in range(30_000))

    function, count = (make_batch, 30_000) if kind == "length" else (read_split, 1)
    worker.serve_dataset("train", function, **{kind: count})
    got = list(node.dataset("train", worker.address))
    for batch, sent in zip(got, read_split(0, 0), strict=True):
        if isinstance(sent, dict):
            assert batch == sent
        else:
            assert (batch.dtype, batch.tolist()) == (sent.dtype, sent.tolist())


def test_splits_have_a_length_only_with_steps(worker, node):
    worker.serve_dataset("web", counting, splits=4, version=3)
    data = node.dataset("web", worker.address, interleave=1)
    assert data.describe() == {"length": None, "splits": 4, "version": "3", "keyed": False}
    assert list(data) == [(0, split, i) for split in range(4) for i in range(split)]
    with pytest.raises(TypeError, match="steps="):
        len(data)
    assert len(node.dataset("web", worker.address, steps=5)) == 5


def test_a_rank_whose_splits_are_empty_takes_its_steps_too(worker, node):
    worker.serve_dataset("web", counting, splits=3)
    data = node.dataset("web", worker.address, rank=0, world_size=3, steps=5)
    expected = [(0, 1, 0), (0, 2, 0), (0, 2, 1), (0, 1, 0), (0, 2, 0)]
    for step in range(5):
        assert list(itertools.islice(data, step)) == expected[:step]
        data.load_state_dict(data.state_dict())
        assert list(data) == expected[step:]
        data.set_epoch(0)


def test_a_worker_that_comes_back_changed_is_refused_until_it_goes(worker, node):
    with podlink.Node() as other:
        served = other.serve_dataset("train", where, length=3, version="a")
        data = node.dataset("train", other.address)
        assert len(data) == 3
        served.close()
        other.serve_dataset("train", where, length=3, version="b")
        with raises(Code.FAILED_PRECONDITION, 'version "a", but has come back with.*"b"'):
            list(data)
        worker.serve_dataset("train", where, length=3, version="a")
        data.set_addresses([other.address, worker.address])
    eventually(lambda: data.stats()["workers"][0]["state"] == "connecting")
    assert list(data) == [(0, 0), (0, 1), (0, 2)]


def test_a_split_that_is_left_is_closed(worker, node):
    closed = []

    def read_split(epoch, split):
        try:
            yield from itertools.count()
        finally:
            closed.append(split)

    served = worker.serve_dataset("web", read_split, splits=2)
    data = node.dataset("web", worker.address)
    assert list(itertools.islice(data, 4)) == [0, 0, 1, 1]
    eventually(lambda: sorted(closed) == [0, 1])
    kept = iter(data)
    assert [next(kept), next(kept)] == [0, 0]
    served.close()
    eventually(lambda: len(closed) == 4)


def raising(exception):
    def make_batch(epoch, index):
        if index == 5:
            raise exception
        return index

    return make_batch


def with_a_cause(epoch, index):
    try:
        return raising(KeyError("label"))(epoch, index)
    except KeyError as error:
        raise ValueError("bad row") from error


@pytest.mark.parametrize(
    ("make_batch", "match"),
    [
        (with_a_cause, r"(?s)ValueError: bad row.*followed from KeyError.*label.*raise exception"),
        (raising(ValueError("long " * 9999)), r"(?s)ValueError: long.*raise exception"),
        (raising(KeyError("label")), r"(?s)KeyError.*label.*raise exception"),
        (raising(StopIteration()), "StopIteration"),
        (raising(SystemExit(3)), "SystemExit"),
        (raising(podlink.Error(Code.DEADLINE_EXCEEDED, "its own")), "its own"),
        (lambda epoch, index: object() if index == 5 else index, "object"),
    ],
)
def test_a_failure_names_the_epoch_index_and_worker(worker, node, make_batch, match):
    worker.serve_dataset("train", make_batch, length=1000)
    data, got = node.dataset("train", worker.address), []
    data.set_epoch(2)
    with pytest.raises(podlink.Error, match=match) as caught:
        got.extend(data)
    assert got == [0, 1, 2, 3, 4]
    assert f'epoch 2 of data set "train": batch 5 failed at worker "{worker.address}"' in str(
        caught.value
    )
    assert (data.epoch, data.state_dict()["done"]) == (2, 5)


def test_a_split_that_ends_before_its_length_fails(worker, node):
    class Short:
        def __len__(self):
            return 3

        def __iter__(self):
            return iter([0])

    worker.serve_dataset("web", lambda epoch, split: Short(), splits=1)
    with raises(Code.DATA_LOSS, "batch 1 of split 0.*length 3"):
        list(node.dataset("web", worker.address))


def test_a_state_survives_what_checkpoints_do_to_it(worker, node):
    worker.serve_dataset("web", counting, splits=5)
    data = node.dataset("web", worker.address)
    batches = iter(data)
    next(batches)
    state, rest = data.state_dict(), list(batches)
    arrays = {**state, "epoch": np.int64(0), "rank": dict(state["rank"])}
    arrays["rank"]["left"] = np.array(state["rank"]["left"])
    for form in (json.loads(json.dumps(state)), (state,), arrays):
        data.load_state_dict(form)
        assert list(data) == rest
    with raises(Code.INVALID_ARGUMENT, "not the state of a data set"):
        data.load_state_dict({"model": state})
    with raises(Code.INVALID_ARGUMENT, "has a set"):
        data.load_state_dict({"epoch": {1}})


@pytest.mark.parametrize("kind", ["length", "splits"])
def test_a_peek_in_a_loop_leaves_the_state_with_the_loop(worker, node, kind):
    worker.serve_dataset("length", where, length=3)
    worker.serve_dataset("splits", counting, splits=3)
    data = node.dataset(kind, worker.address, steps=3 if kind == "splits" else None)
    for epoch in range(2):
        for batch in data:
            state = data.state_dict()
            next(iter(data))
            assert (data.state_dict(), data.epoch, batch[0]) == (state, epoch, epoch)
    assert (data.epoch, next(iter(data))[0]) == (2, 2)


def test_a_peek_does_not_skip_an_epoch_of_one_batch(worker, node):
    worker.serve_dataset("train", where, length=1)
    data = node.dataset("train", worker.address)
    assert [next(iter(data)), *data, *data] == [(0, 0), (0, 0), (1, 0)]


def test_a_peek_that_uses_up_a_loaded_position_is_warned_of(worker, node):
    worker.serve_dataset("train", where, length=4)
    data = node.dataset("train", worker.address)
    state = {**data.state_dict(), "done": 2}
    data.load_state_dict(state)
    assert next(iter(data)) == (0, 2)
    with pytest.warns(RuntimeWarning, match="repeats epoch 0 from its start") as warned:
        assert next(iter(data)) == (0, 0)
    assert [each.filename for each in warned] == [__file__]
    data.load_state_dict(state)
    assert list(data) == [(0, 2), (0, 3)]
    assert data.stats()["warnings"] == 1


def test_a_state_that_has_left_its_loop_is_warned_of(worker, node):
    worker.serve_dataset("train", where, length=4)
    data = node.dataset("train", worker.address)
    outer = iter(data)
    assert [next(outer), len(list(data)), next(outer)] == [(0, 0), 4, (0, 1)]
    with pytest.warns(RuntimeWarning, match="does not follow the pass over epoch 0"):
        assert data.state_dict()["epoch"] == 1


def test_a_pass_starts_at_a_chosen_step(worker, node):
    worker.serve_dataset("train", where, length=9)
    data = node.dataset("train", worker.address, rank=1, world_size=2)
    data.set_epoch(4, step=2)
    assert list(data) == [(4, 5), (4, 7)]
    with raises(Code.INVALID_ARGUMENT, "the step is 6"):
        data.set_epoch(4, step=6)


def test_keys_are_read_lazily_and_skipped_on_resuming(worker, node):
    worker.serve_dataset("train", lambda *arguments: arguments, length=0, keyed=True)
    data, keys = node.dataset("train", worker.address, prefetch=2), itertools.count(100)
    batches = data.read(keys)
    assert [next(batches), next(batches)] == [(0, 0, 100), (0, 1, 101)]
    assert next(keys) <= 104
    state = data.state_dict()
    data.load_state_dict(state)
    assert list(data.read(["a", "b", ("c", 1), [2, 3]])) == [(0, 2, ("c", 1)), (0, 3, [2, 3])]
    data.load_state_dict(state)
    with raises(Code.OUT_OF_RANGE, "keys end after 1"):
        list(data.read("a"))
    with raises(Code.FAILED_PRECONDITION, "keyed"):
        list(data)


@pytest.mark.parametrize("key", [[0, 0], np.zeros(2, int), np.zeros(1 << 14, int)])
def test_keys_may_reuse_their_memory(worker, node, key):
    def keys():
        for key[0] in range(50):
            yield {"rows": key}

    worker.serve_dataset("train", lambda epoch, index, key: key["rows"][0], length=0, keyed=True)
    assert list(node.dataset("train", worker.address).read(keys())) == list(range(50))


def test_keys_that_fail_do_not_pass_for_the_end(worker, node):
    worker.serve_dataset("train", lambda *arguments: arguments, length=0, keyed=True)
    batches = node.dataset("train", worker.address).read(1 // (5 - i) for i in range(9))
    with pytest.raises(ZeroDivisionError):
        list(batches)
    with raises(Code.ABORTED, "ZeroDivisionError"):
        list(batches)


def test_each_split_gets_its_key(worker, node):
    worker.serve_dataset("web", lambda epoch, split, key: key, splits=2, keyed=True)
    data = node.dataset("web", worker.address)
    assert list(data.read([[1, 2], [3]])) == [1, 3, 2]
    for keys in ([[1]], [[1]] * 3):
        with raises(Code.INVALID_ARGUMENT, "one for each of the 2 splits"):
            list(data.read(keys))


def test_a_function_gives_the_current_addresses(worker, node, caplog):
    worker.serve_dataset("train", where, length=3)
    answers = [[], OSError("no registry"), [worker.address]]

    def addresses():
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        if isinstance(answer, Exception):
            raise answer
        return answer

    with caplog.at_level(logging.WARNING, "podlink"):
        assert list(node.dataset("train", addresses)) == [(0, 0), (0, 1), (0, 2)]
    assert "no registry" in caplog.text
    gc.collect()
    eventually(lambda: "podlink-addresses" not in [each.name for each in threading.enumerate()])
    assert node.stats()["datasets"]["readers"] == []


def test_a_time_out_loses_nothing_and_names_the_worker(worker, node):
    go = threading.Event()
    worker.serve_dataset("train", lambda epoch, index: go.wait() and index, length=3)
    data = node.dataset("train", worker.address, timeout=0.2)
    eventually(lambda: data.stats()["workers"][0]["state"] == "reading")
    batches = iter(data)
    with raises(Code.DEADLINE_EXCEEDED, f'{worker.address}" owed batch 0'):
        next(batches)
    stats = data.stats()
    assert 0 < stats["wait_seconds"] <= stats["elapsed_seconds"]
    go.set()
    eventually(lambda: data.stats()["workers"][0]["batches"] >= 1)
    assert next(batches) == 0


def test_threads_make_batches_side_by_side(worker, node):
    together = threading.Barrier(3)
    worker.serve_dataset("t", lambda epoch, index: (together.wait(), index)[1], length=3, threads=3)
    assert list(node.dataset("t", worker.address, prefetch=1)) == [0, 1, 2]
    together.abort()


def test_a_wrong_secret_is_raised_at_once():
    with podlink.Node(secret="one" * 8) as worker, podlink.Node(secret="two" * 8) as node:
        worker.serve_dataset("train", where, length=1)
        with raises(Code.UNAUTHENTICATED, worker.address):
            list(node.dataset("train", worker.address, connect_timeout=None))


def test_mistakes_are_named(node):
    node.serve_dataset("taken", where, length=1)
    for arguments, options, match in [
        (("d", where), {}, "either length or splits"),
        (("d", where), {"length": 1, "splits": 1}, "either length or splits"),
        (("d", [1, 2]), {"length": 2}, "list is not a function"),
        (("d", where), {"length": -1}, "length"),
        (("", where), {"length": 1}, "name"),
    ]:
        with raises(Code.INVALID_ARGUMENT, match):
            node.serve_dataset(*arguments, **options)
    with raises(Code.ALREADY_EXISTS):
        node.serve_dataset("taken", where, length=1)
    for options, match in [
        ({"rank": 2, "world_size": 2}, "the rank is 2"),
        ({"remainder": "keep"}, "uneven"),
        ({"interleave": 0}, "interleave"),
    ]:
        with raises(Code.INVALID_ARGUMENT, match):
            node.dataset("d", node.address, **options)
