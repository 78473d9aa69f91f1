import gc
import itertools
import os
import queue
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import error_of, eventually, run_script

import podlink
from podlink import CachingTaskRunner, Code, RoundRobinTaskRunner, TaskRunner
from podlink import FirstComeFirstServedTaskRunner as FcfsRunner


def drain(runner):
    while not (result := runner.get_next(timeout=30)).end_of_sequence:
        yield result.element


@pytest.fixture
def gate():
    """A queue whose `items` block until something is put."""
    gate = queue.Queue()
    gate.items = iter(gate.get, "end")
    yield gate
    gate.put("end")


@pytest.fixture(autouse=True)
def no_thread_is_left():
    def pumps():
        return {t for t in threading.enumerate() if t.name in ("podlink-source", "podlink-flush")}

    before = pumps()
    yield
    gc.collect()
    eventually(lambda: pumps() <= before)


def test_elements_keep_their_form_and_the_end_repeats():
    with FcfsRunner([{"x": np.arange(3), "y": ("a", 2.5)}, None]) as runner:
        first, second, *ends = [runner.get_next() for _ in range(4)]
    assert first.element["x"].tolist() == [0, 1, 2]
    assert first.element["x"].flags.writeable
    assert first.element["y"] == ("a", 2.5)
    assert (second.element, second.element_index, second.end_of_sequence) == (None, 1, False)
    assert [(end.end_of_sequence, end.element_index) for end in ends] == [(True, 2), (True, 3)]


def test_threads_get_each_element_once():
    with FcfsRunner(range(5000)) as runner, ThreadPoolExecutor(10) as pool:
        shares = list(pool.map(lambda _: list(drain(runner)), range(10)))
    assert sorted(itertools.chain(*shares)) == list(range(5000))


@pytest.mark.parametrize("items", [4, 100_000])
def test_a_source_may_reuse_its_buffer(items):
    def refill():
        buffer = np.empty(items, np.int32)
        for i in range(50):
            buffer[:] = i
            yield buffer

    with FcfsRunner(refill()) as runner:
        assert [(a.min(), a.max()) for a in drain(runner)] == [(i, i) for i in range(50)]


def test_elements_made_before_the_source_blocks_arrive(gate):
    with FcfsRunner(gate.items) as runner:
        for burst in range(3):
            for i in range(20):
                gate.put((burst, i))
            assert [runner.get_next(timeout=30).element for _ in range(20)] == [
                (burst, i) for i in range(20)
            ]
        assert runner.get_next(allow_skip=True).skip
        gate.put("end")


def test_an_exception_reaches_one_caller_and_reading_goes_on():
    class Flaky:
        def __iter__(self):
            self.values = iter(["1", "two", "3"])
            return self

        def __next__(self):
            return int(next(self.values))

    with FcfsRunner(Flaky()) as runner:
        assert runner.get_next().element == 1
        with pytest.raises(podlink.Error, match="ValueError: invalid literal.*'two'") as caught:
            runner.get_next()
        assert list(drain(runner)) == [3]
    assert (caught.value.code, caught.value.type) == (Code.UNKNOWN, "ValueError")
    assert isinstance(caught.value.__cause__, ValueError)


@pytest.mark.parametrize("code", [Code.CANCELLED, Code.DEADLINE_EXCEEDED, Code.OUT_OF_RANGE])
def test_a_source_chooses_its_code(code):
    def failing():
        yield 1
        raise podlink.Error(code, "scripted")

    with FcfsRunner(failing()) as runner:
        assert runner.get_next().element == 1
        assert error_of(runner.get_next).code == code


def test_a_value_that_cannot_be_sent_is_an_error_in_its_place():
    with FcfsRunner([1, np.array([object()]), 3]) as runner:
        assert runner.get_next().element == 1
        assert error_of(runner.get_next).code == Code.INVALID_ARGUMENT
        assert list(drain(runner)) == [3]


def test_prefetch_is_bounded():
    counter = itertools.count()
    with FcfsRunner(counter, prefetch_elements=4) as runner:
        eventually(lambda: runner.stats()["prefetched_elements"] >= 4)
        time.sleep(0.05)
    assert next(counter) <= 12


def test_a_call_that_times_out_consumes_nothing(gate):
    with FcfsRunner(gate.items) as runner:
        assert error_of(runner.get_next, timeout=0.12).code == Code.DEADLINE_EXCEEDED
        gate.put(7)
        eventually(lambda: runner.stats()["produced"] == 1)
        assert runner.get_next(timeout=0).element == 7
        gate.put("end")


@pytest.mark.parametrize("stop", ["cancel", "close"])
def test_stopping_wakes_a_waiter_though_the_source_is_stuck(gate, stop):
    with FcfsRunner(gate.items) as runner, ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(error_of, runner.get_next)
        eventually(lambda: runner.stats()["waiting"] == 1)
        getattr(runner, stop)()
        assert waiter.result(30).code == Code.CANCELLED


def test_a_forgotten_runner_closes_its_generator():
    closed = threading.Event()

    def endless():
        try:
            yield from itertools.count()
        finally:
            closed.set()

    source = endless()
    assert FcfsRunner(source).get_next().element == 0
    assert closed.wait(30)


def test_trainers_share_a_read_only_window():
    with CachingTaskRunner(([np.int64(i).reshape(1)] for i in itertools.count()), 150) as runner:
        fast = [runner.get_next(trainer_id="fast").element[0] for _ in range(10)]
        slow = runner.get_next(trainer_id="slow")
        assert error_of(runner.get_next).code == Code.INVALID_ARGUMENT
        stats = runner.stats()
    assert (stats["hits"], stats["misses"], stats["window_bytes"]) == (1, 10, 150)
    assert np.concatenate(fast).tolist() == list(range(10))
    assert slow.element_index == 7
    assert np.shares_memory(slow.element[0], fast[7])
    assert not fast[7].flags.writeable


def test_consumers_read_in_rounds_until_the_source_ends():
    def consume(index):
        got = [runner.get_next(consumer_index=index, round_index=r).element for r in range(30)]
        return got, error_of(runner.get_next, consumer_index=index, round_index=30).code

    with RoundRobinTaskRunner(range(92), 3) as runner, ThreadPoolExecutor(2) as pool:
        others = pool.map(consume, [1, 2])
        results = [consume(0), *others]
    assert results == [(list(range(i, 90, 3)), Code.FAILED_PRECONDITION) for i in range(3)]


def test_rounds_stop_reading_at_the_first_exception():
    values = iter(["1", "two", "3"])
    with RoundRobinTaskRunner(map(int, values), 1) as runner:
        assert runner.get_next().element == 1
        assert [error_of(runner.get_next, round_index=r).code for r in (1, 2)] == [Code.UNKNOWN] * 2
    assert list(values) == ["3"]


def test_a_round_without_data_is_skipped(gate):
    with RoundRobinTaskRunner(gate.items, 1) as runner:
        assert runner.get_next(allow_skip=True).skip
        gate.put(5)
        assert runner.get_next().skip
        assert runner.get_next(round_index=1).element == 5
        gate.put("end")


@pytest.mark.parametrize("options", [{}, {"use_cross_trainer_cache": True}])
def test_an_element_that_races_with_ctrl_c_is_not_lost(gate, options):
    def interrupt():
        eventually(lambda: runner.stats()["waiting"] == 1)
        os.kill(os.getpid(), signal.SIGINT)
        gate.put(7)

    with TaskRunner.create(gate.items, **options) as runner:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            runner.get_next(trainer_id="a", timeout=60)
        assert runner.get_next(trainer_id="a", timeout=30).element == 7
        gate.put("end")


@pytest.mark.parametrize("options", [{}, {"num_consumers": 2}])
def test_ctrl_c_withdraws_a_call(gate, options):
    def interrupt():
        eventually(lambda: runner.stats()["waiting"] == 1)
        os.kill(os.getpid(), signal.SIGINT)

    with TaskRunner.create(gate.items, **options) as runner:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            runner.get_next(timeout=60)
        eventually(lambda: runner.stats()["waiting"] == 0)
        gate.put("end")


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, FcfsRunner),
        ({"use_cross_trainer_cache": True}, CachingTaskRunner),
        ({"num_consumers": 1, "use_cross_trainer_cache": True}, RoundRobinTaskRunner),
    ],
)
def test_create_chooses(options, kind):
    with TaskRunner.create(itertools.count(4), **options) as runner:
        assert type(runner) is kind
        assert runner.get_next(trainer_id="a").element == 4


def test_bad_arguments_are_refused():
    assert error_of(TaskRunner.create, [1, 2], num_consumers=2).code == Code.FAILED_PRECONDITION
    assert error_of(TaskRunner.create, iter([]), num_consumers=0).code == Code.INVALID_ARGUMENT
    assert error_of(FcfsRunner, lambda: 1).code == Code.INVALID_ARGUMENT
    assert error_of(FcfsRunner, [], prefetch_bytes=0).code == Code.INVALID_ARGUMENT
    with FcfsRunner([]) as runner:
        assert error_of(runner.get_next, round_index=2**63).code == Code.INVALID_ARGUMENT
    assert error_of(runner.get_next).code == Code.INVALID_ARGUMENT


def test_exit_with_open_runners_is_clean():
    program = """
import itertools, threading, podlink
busy = podlink.FirstComeFirstServedTaskRunner(itertools.count())
stuck = podlink.FirstComeFirstServedTaskRunner(iter(threading.Event().wait, True))
print(busy.get_next().element)
"""
    assert run_script(program) == "0\n"


def test_exit_stops_podlinks_threads_whatever_their_names_and_no_others():
    program = """
import atexit, threading, time
stopped, source_stopped, running = [], threading.Event(), threading.Barrier(3)

@atexit.register  # before podlink's, so that it runs after them
def report():
    source_stopped.wait(30)
    print(stopped)

import podlink

def work(who):
    try:
        running.wait()
        while True:
            time.sleep(0.001)
    except SystemExit:
        stopped.append(who)

def source():
    threading.current_thread().name = "loader"
    work("source")
    source_stopped.set()
    yield

runner = podlink.FirstComeFirstServedTaskRunner(source())
threading.Thread(target=work, args=("user",), name="podlink-mine", daemon=True).start()
running.wait()
"""
    assert run_script(program) == "['source']\n"
