"""Ways in which a feed could hang, or hand over too little with no error."""

import concurrent.futures
import contextlib
import gc
import itertools
import logging
import queue
import random
import signal
import threading
import time
import warnings

import pytest
from feed_actors import LARGE, SMALL, Remote, numbered, numbers
from helpers import TIMEOUT, eventually

import podlink
from podlink import Code
from podlink._training import epochs
from podlink.cli import _status


def test_readers_that_decode_slowly_get_each_batch_without_sending_it_again(node):
    feed = node.serve("f", numbered(0, 12, LARGE, pause=0.15))

    def train(_):
        reader = node.read("f", node.address, timeout=TIMEOUT)
        reader._convert = lambda batch: time.sleep(0.1) or batch
        return numbers(reader)

    with concurrent.futures.ThreadPoolExecutor() as threads, warnings.catch_warnings():
        warnings.simplefilter("ignore", podlink.FinishedFeedWarning)
        assert sorted(itertools.chain(*threads.map(train, range(3)))) == list(range(12))
    assert feed.stats()["returned"] <= 6


def test_threads_that_share_a_reader_time_out_together(node):
    inbox = queue.SimpleQueue()
    node.serve("f", iter(inbox.get, None))
    reader, threads = node.read("f", node.address, timeout=1), 30

    def wait(_):
        with pytest.raises(podlink.Error) as raised:
            next(reader)
        return raised.value.code

    start = time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        assert set(pool.map(wait, range(threads))) == {Code.DEADLINE_EXCEEDED}
    assert time.monotonic() - start < threads / 2, "one after another would take a second each"
    inbox.put(7)
    inbox.put(None)
    assert list(reader) == [7]


@pytest.mark.timeout(300, method="thread")  # the usual method takes SIGALRM
@pytest.mark.parametrize("items", [SMALL, LARGE])
@pytest.mark.parametrize(
    "interrupt", [KeyboardInterrupt(), TimeoutError(), podlink.Error(Code.DEADLINE_EXCEEDED, "own")]
)
def test_an_exception_from_a_signal_handler_loses_no_batch(node, items, interrupt):
    count = 50_000 if items == SMALL else 1500
    worker = Remote().serve(0, count, items)
    reader, got = node.read("f", worker.address, timeout=TIMEOUT), []
    armed, raised, caught = False, 0, 0

    def handler(*_):
        nonlocal armed, raised
        if armed:
            armed, raised = False, raised + 1
            raise interrupt.with_traceback(None)

    gc.collect()  # Python drops an exception that lands in the finalizer of older garbage
    earlier = signal.signal(signal.SIGALRM, handler)
    try:
        while len(got) < count and caught < 100 * count:
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                for batch in reader:
                    got += [batch]  # no call, so no handler runs before this is done
                armed = False
                break
            except type(interrupt) as error:
                assert error is interrupt
                caught += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
        worker.kill()
    assert numbers(got) == list(range(count))
    assert 0 < caught <= raised


def test_a_trainer_that_is_back_before_the_next_epoch_waits_for_it(node):
    def work():
        for epoch in range(3):
            worker.serve("f", [epoch] * 10).wait(TIMEOUT)
            time.sleep(0.05)

    with podlink.Node() as worker, concurrent.futures.ThreadPoolExecutor() as pool:
        serving = pool.submit(work)
        for epoch in range(3):
            assert list(node.read("f", worker.address, connect_timeout=TIMEOUT)) == [epoch] * 10
        serving.result(TIMEOUT)


def test_reading_a_finished_feed_again_warns_but_coming_late_does_not(node):
    node.serve("f", range(3))
    assert list(node.read("f", node.address)) == [0, 1, 2]
    with pytest.warns(podlink.FinishedFeedWarning, match=node.address) as caught:
        assert list(node.read("f", node.address, connect_timeout=1)) == []
    assert [warning.filename for warning in caught] == [__file__]
    with podlink.Node() as late, warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(late.read("f", node.address)) == []


def test_a_second_pass_over_one_reader_warns_but_reading_it_in_pieces_does_not(node):
    node.serve("whole", range(5))
    node.serve("pieces", range(5))
    whole, pieces = node.read("whole", node.address), node.read("pieces", node.address)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(whole) == [0, 1, 2, 3, 4]
        assert list(iter(lambda: list(itertools.islice(pieces, 2)), [])) == [[0, 1], [2, 3], [4]]
    for reader in (whole, pieces):
        with pytest.warns(podlink.FinishedFeedWarning, match="this reader has ended"):
            assert list(reader) == []


class Indexed:
    """A map-style source of ten whose fifth item fails."""

    def __init__(self, failure):
        self.failure = failure

    def __len__(self):
        return 10

    def __getitem__(self, index):
        if index == 4:
            raise self.failure
        return index


class Short:
    def __len__(self):
        return 10

    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (Indexed(IndexError("no label")), "IndexError: no label"),
        (Indexed(StopIteration()), "Indexed of length 10 ended after 4"),
        (Short(), "Short of length 10 ended after 4"),
    ],
)
def test_a_sized_source_that_ends_early_has_failed(node, source, cause):
    node.serve("f", source)
    got = []
    with pytest.raises(podlink.Error, match=cause):
        got.extend(node.read("f", node.address))
    assert got == [0, 1, 2, 3]


def test_a_length_that_is_only_an_estimate_can_be_hidden(node):
    node.serve("f", iter(Short()))
    assert list(node.read("f", node.address)) == [0, 1, 2, 3]


def test_a_map_style_source_ends_at_its_length(node):
    class Slices:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return "abcd"[2 * index : 2 * index + 2]

    node.serve("f", Slices())
    assert list(itertools.islice(node.read("f", node.address), 5)) == ["ab", "cd"]


def test_a_failed_source_does_not_look_healthy(node, caplog):
    def read_record():
        raise ValueError("bad record")

    feed = node.serve("f", (read_record() for _ in range(1)))
    eventually(lambda: any(r.levelno == logging.ERROR for r in caplog.records))
    assert "bad record" in caplog.text
    with pytest.raises(podlink.Error, match=r"(?s)bad record.*test_feed_safety.*in read_record"):
        next(node.read("f", node.address))
    with pytest.raises(podlink.Error):
        feed.wait(TIMEOUT)
    assert not feed.stats()["finished"]
    report = _status.render(None, {**node.stats(), "rates": _status._rates(None, node.stats())})
    assert "failed: ValueError: bad record" in report
    assert "sources failed" in report


def test_a_sources_own_time_out_is_not_one_after_which_reading_may_go_on(node):
    stalled = threading.Event()
    node.serve("inner", iter(stalled.wait, True))
    outer = node.serve("outer", node.read("inner", node.address, timeout=0.05))
    for end in (lambda: next(node.read("outer", node.address)), outer.wait):
        with pytest.raises(podlink.Error, match='feed "inner": the deadline passed') as raised:
            end()
        assert raised.value.code == Code.ABORTED
    stalled.set()


def test_a_time_out_names_the_consumers_that_have_not_come(node):
    node.serve("f", range(9), consumers=3)
    reader = node.read("f", node.address, consumer=1, timeout=0.2)

    def names_them():
        with pytest.raises(podlink.Error) as raised:
            next(reader)
        return "consumers 0, 2 of 3 have not come" in str(raised.value)

    eventually(names_them)


class Part:
    def __init__(self, **parts):
        self.__dict__.update(parts)

    def __iter__(self):
        return iter(())


class Shuffling(Part):
    def set_epoch(self, epoch):
        self.epoch = epoch
        with contextlib.suppress(AttributeError):
            self.follower.set_epoch(epoch + 100)


def test_every_part_of_a_loader_is_told_the_epoch():
    parts = [Shuffling() for _ in range(4)]
    follower = Shuffling()
    loader = Part(
        any_name=Part(inner=parts[0]),
        several=Part(datasets=[Part(data=[1]), parts[1]], by_name={"a": parts[2]}),
        wrapper=Shuffling(follower=follower, sampler=parts[3]),
    )
    parts[0].cycle = loader
    epochs.set_epoch(loader, 7)
    assert [part.epoch for part in [*parts, loader.wrapper, follower]] == [7, 7, 7, 7, 7, 107]
