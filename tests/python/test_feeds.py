"""The Python face of feeds, within one process."""

import concurrent.futures
import gc
import itertools
import json
import queue
import threading
import time

import numpy as np
import pytest
from feed_actors import LARGE, numbered, numbers
from helpers import TIMEOUT, eventually

import podlink
from podlink import Code


def test_a_feed_lasts_without_its_object_and_is_counted(node):
    node.serve("f", numbered(0, 50))
    gc.collect()
    reader = node.read("f", node.address)
    assert numbers(reader) == list(range(50))
    assert next(reader, "end") == "end"
    stats = json.loads(json.dumps(node.stats()))
    assert [(feed["name"], feed["taken"]) for feed in stats["feeds"]["served"]] == [("f", 50)]
    assert stats["metrics"]["counters"]["feed_batches_read_total"] == 50
    assert stats["metrics"]["counters"]["feed_served_bytes_total"] == 50 * 32


@pytest.mark.parametrize(
    ("serving", "reading"),
    [({}, {}), ({"consumers": 1}, {"consumer": 0}), ({"cache_bytes": 99}, {"trainer": "a"})],
)
def test_a_name_serves_one_epoch_after_another(node, serving, reading):
    for epoch in ([], [1, 2], [3]):
        feed = node.serve("f", epoch, **serving)
        assert list(node.read("f", [node.address], **reading)) == epoch
        feed.wait(TIMEOUT)
    feed.close()
    assert feed.stats()["finished"]


def test_a_source_that_blocks_holds_nothing_back(node):
    inbox = queue.SimpleQueue()
    node.serve("f", iter(inbox.get, None))
    reader = node.read("f", node.address, timeout=0.02)
    with pytest.raises(podlink.Error) as raised:
        next(reader)
    assert raised.value.code == Code.DEADLINE_EXCEEDED
    reader.close()

    reader = node.read("f", node.address, timeout=TIMEOUT)
    for burst in ([1], [2, 3, 4], list(np.arange(999).reshape(-1, 1)), [5]):
        for item in burst:
            inbox.put(item)
        assert list(itertools.islice(reader, len(burst))) == burst
    inbox.put(None)
    assert list(reader) == []


def test_runs_of_like_arrays_survive_every_change_of_kind(node):
    kinds = [((), "f2"), ((3, 5), "i8"), ((5, 3), "i8"), ((5, 3), "f8"), ((7,), ">i2"), ((0,), "?")]
    batches = [
        np.full(shape[::-1], i, dtype).T
        for length in (1, 16, 17, 18, 700)
        for shape, dtype in kinds
        for i in range(length)
    ]
    node.serve("f", batches)
    for got, sent in zip(node.read("f", node.address), batches, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
        assert type(got) is np.ndarray


def test_closing_does_not_wait_for_each_blocked_iterator(node):
    inbox = queue.SimpleQueue()
    feeds = [node.serve(f"f{i}", iter(inbox.get, None)) for i in range(100)]
    start = time.monotonic()
    node.close()
    assert time.monotonic() - start < 15, "a quarter of a second each would be 25"
    for feed in feeds:
        assert feed.closed
        inbox.put(None)


def test_threads_can_share_a_reader(node):
    node.serve("f", numbered(0, 20_000))
    reader = node.read("f", node.address)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        shares = threads.map(numbers, [reader] * 4)
    assert sorted(itertools.chain(*shares)) == list(range(20_000))


def test_two_trainers_in_one_process_keep_their_writes(node):
    node.serve("f", numbered(0, 9, LARGE), cache_bytes=2**30)
    held = list(node.read("f", node.address, trainer="a"))
    for batch in held:
        batch[:] = -1
    assert numbers(node.read("f", node.address, trainer="b")) == list(range(9))


@pytest.mark.parametrize("closing", ["feed", "node"])
def test_closing_stops_the_generator(node, closing):
    stopped = threading.Event()

    def endless():
        try:
            yield from itertools.count()
        finally:
            stopped.set()

    feed = node.serve("f", endless())
    eventually(lambda: feed.stats()["produced"])
    {"feed": feed, "node": node}[closing].close()
    assert stopped.wait(TIMEOUT)
    assert feed.closed


def test_closing_a_reader_ends_a_blocked_iteration(node):
    reader = node.read("absent", node.address, connect_timeout=None)
    threading.Timer(0.05, reader.close).start()
    for _ in range(2):
        with pytest.raises(podlink.Error, match="reader is closed"):
            next(reader)


def test_the_worker_gets_its_iterators_exception_as_a_cause(node):
    failure = ValueError("bad record")
    feed = node.serve("f", numbered(0, 0, failure=failure))
    with pytest.raises(podlink.Error, match="ValueError: bad record"):
        next(node.read("f", node.address))
    with pytest.raises(podlink.Error) as raised:
        feed.wait(TIMEOUT)
    assert raised.value.__cause__ is failure


def test_iteration_may_go_on_after_one_workers_error(node):
    with podlink.Node() as other:
        other.serve("f", [1], consumers=1)
        node.serve("f", numbered(0, 9))
        reader, got, errors = node.read("f", [other.address, node.address]), [], 0
        while errors < 2:
            with pytest.raises(podlink.Error, match="coordinated"):
                got.extend(reader)
            errors += 1
        assert numbers(got) == list(range(9))


def test_faults_name_their_cause(node):
    node.serve("objects", [np.array([{}])])
    node.serve("sweep", [1], cache_bytes=99)
    with podlink.Node() as gone:
        nowhere = gone.address
    for name, address, code, cause in [
        ("objects", node.address, Code.INVALID_ARGUMENT, "object"),
        ("sweep", node.address, Code.FAILED_PRECONDITION, "read it with a trainer id"),
        ("swep", node.address, Code.NOT_FOUND, '"swep".*"sweep"'),
        ("sweep", nowhere, Code.UNAVAILABLE, nowhere),
    ]:
        with pytest.raises(podlink.Error, match=cause) as raised:
            next(node.read(name, address, connect_timeout=1))
        assert raised.value.code == code


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda n: n.serve("", [1]), "name"),
        (lambda n: n.serve("f", 5), "iterable"),
        (lambda n: n.serve("f", numbered), "call it first"),
        (lambda n: n.serve("f", [1], consumers=0), "consumers is 0"),
        (lambda n: n.serve("f", [1], consumers=2, cache_bytes=9), "both"),
        (lambda n: [n.serve("f", [1]), n.serve("f", [1])], "already"),
        (lambda n: n.read("f", []), "0 addresses"),
        (lambda n: n.read("f", [8000]), "must be a str"),
        (lambda n: n.read("f", "no port"), "no port"),
        (lambda n: n.read("f", n.address, consumer=-1), "consumer is -1"),
        (lambda n: n.read("f", n.address, trainer=""), "empty"),
        (lambda n: n.read("f", n.address, consumer=0, trainer="a"), "both"),
        (lambda n: n.read("f", n.address, timeout=-1), "timeout"),
        (lambda n: n.read("f", n.address, connect_timeout=0), "connect_timeout"),
    ],
)
def test_a_bad_argument_is_refused_at_once(node, mistake, complaint):
    with pytest.raises(podlink.Error, match=complaint):
        mistake(node)
