"""Exceptions from signal handlers, at any point of a call."""

import gc
import itertools
import random
import signal
import threading
import time

import numpy as np
import pytest
from helpers import TIMEOUT, linked_nodes
from storms import EXACT_RETURNS, OWN_TIMER, raising

import podlink
from podlink import Code, llm_datadist
from podlink._ffi import blocking

pytestmark = OWN_TIMER

KINDS = {
    "KeyboardInterrupt": KeyboardInterrupt,
    "TimeoutError": TimeoutError,
    "RuntimeError": RuntimeError,
    "podlink.Error": lambda: podlink.Error(Code.DEADLINE_EXCEEDED, "the handler's own"),
}


@pytest.fixture(params=KINDS.values(), ids=KINDS)
def storm(request):
    with raising(request.param) as made:
        yield made


@pytest.fixture
def nodes():
    with linked_nodes("tcp") as made:
        yield made


def in_thread(function, *arguments, **options):
    thread = threading.Thread(target=function, args=arguments, kwargs=options, daemon=True)
    thread.start()
    return thread


def test_each_cache_event_comes_once_and_in_order(storm, nodes):
    node, keys = nodes[0], []
    cache = node.allocate_cache(None, 1, (1, 1), "uint8")
    for held in storm.lasting(500):
        node.hold(str(held), cache, [0])
        node.withdraw(str(held))
        if event := storm.call(node.next_cache_event, 0, within=3e-5):
            keys.append(event.key)
    keys += [event.key for event in iter(lambda: node.next_cache_event(0), None)]
    assert keys == [str(key) for key in range(held + 1)]


def test_an_event_that_ends_a_long_wait_together_with_an_interrupt_is_kept(storm, nodes):
    node = nodes[0]
    cache = node.allocate_cache(None, 1, (1, 1), "uint8")

    def both():
        time.sleep(0.07)
        node.withdraw("key")
        signal.setitimer(signal.ITIMER_REAL, 1e-6 + 1e-4 * random.random())

    for _ in range(10):
        node.hold("key", cache, [0])
        thread = in_thread(both)
        event = storm.call(node.next_cache_event, within=1e6)
        thread.join()
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert (event or node.next_cache_event(0)).key == "key"
        assert node.next_cache_event(0) is None


@pytest.mark.parametrize("options", [{}, {"use_cross_trainer_cache": True}], ids=["fcfs", "cache"])
def test_each_element_and_error_of_a_runner_comes_once_and_in_order(storm, options):
    def make(number):
        if number % 50 == 7:
            raise ValueError(number)
        return {"x": np.full(100, number)}

    def take(runner):
        try:
            return int(runner.get_next(trainer_id="a", timeout=TIMEOUT).element["x"][-1])
        except podlink.Error as error:
            if error.type != "ValueError":
                raise
            return error.__cause__.args[0]

    with podlink.TaskRunner.create(map(make, itertools.count()), **options) as runner:
        got = [storm.call(take, runner, within=6e-5) for _ in storm.lasting(1000)]
        got = [number for number in got if number is not None] + [take(runner)]
    assert got == list(range(len(got)))


def test_an_interrupted_round_can_be_asked_for_again(storm):
    with podlink.RoundRobinTaskRunner(itertools.count(), 1) as runner:
        index = 0
        for _ in storm.lasting(200):
            if result := storm.call(runner.get_next, round_index=index, within=3e-4):
                assert result.element == index
                index += 1


def test_every_outcome_reaches_its_own_call_and_no_thread_is_left_over(storm, nodes):
    far, _, peer = nodes
    far.expose("echo", lambda value: value)
    before = sum(thread.name == "podlink-call" for thread in threading.enumerate())
    for number in storm.lasting(300):
        shared = podlink.Cancellation() if number % 2 else None
        assert storm.call(peer.call, "echo", number, cancellation=shared, within=6e-4) in (
            number,
            None,
        )
    assert peer.call("echo", "last", timeout=TIMEOUT) == "last"
    assert sum(thread.name == "podlink-call" for thread in threading.enumerate()) < before + 20


def test_an_interrupt_as_a_thread_starts_is_not_taken_for_a_limit(storm, nodes, monkeypatch):
    for _ in storm.lasting(20):
        monkeypatch.setattr(blocking._proxies, "idle", [])
        storm.call(nodes[2].check, TIMEOUT, within=3e-4)
    nodes[2].check(TIMEOUT)


def test_dropping_an_object_swallows_no_interrupt(storm):
    with podlink.CompilationCache(1 << 20) as cache:
        uid = cache.compile_if_key_absent("key", lambda: b"program").uid
        for _ in storm.lasting(500):
            storm.call(lambda: cache.lookup(uid) and None, within=3e-5)
        storm.raised = None
        gc.collect()
        cache.release(uid)
        cache.mark_entry_for_eviction(uid)
        with pytest.raises(podlink.Error):  # no reference was leaked
            cache.lookup(uid)


def test_an_interrupted_close_can_be_repeated(storm, nodes):
    node = nodes[0]
    for _ in storm.lasting(200):
        exposure = node.expose("name", print)
        storm.call(exposure.close, within=6e-5)
        exposure.close()


@EXACT_RETURNS
def test_a_cache_that_was_never_returned_gives_its_name_back(storm, nodes):
    node = nodes[0]
    for _ in storm.lasting(200):
        if cache := storm.call(node.register_cache, "kv", [np.zeros(4)], within=2e-4):
            cache.close()
    assert not node.stats()["caches"]["caches"]


def test_a_turn_to_compile_is_given_up_while_the_traceback_lives(storm, nodes):
    far, near, _ = nodes
    with far.host_pod([1]) as host, near.join_pod(far.address, TIMEOUT) as member:
        for number in storm.lasting(200):
            pod, key = (host, member)[number % 2], str(number)
            storm.call(pod.compile_if_absent, key, lambda: b"program", within=8e-4)
            assert host.compile_if_absent(key, lambda: b"program", TIMEOUT) == b"program"


def test_an_interrupted_compilation_keeps_no_turn_and_no_reference(storm):
    with podlink.CompilationCache(1 << 20) as cache:
        for number in storm.lasting(300):
            arguments = (str(number), lambda: b"program")
            first = storm.call(cache.compile_if_key_absent, *arguments, within=4e-4)
            uid = cache.compile_if_key_absent(*arguments, timeout=TIMEOUT).uid
            for _ in range(2 if first else 1):
                cache.release(uid)
            cache.mark_entry_for_eviction(uid)  # refused if a manual reference is left


def test_a_response_reaches_every_callback_once(storm):
    def note(tensor, is_dead, error):
        answers.append(int(tensor))

    storm.spared = note.__code__
    with podlink.ResponseCache() as cache:
        for request in storm.lasting(500):
            answers = []
            for _ in range(3):
                cache.queue_request(request, 0, note)
            storm.call(cache.on_request_finished, request, request)
            cache.on_request_finished(request, request)
            assert answers == [request] * 3


def test_an_interrupted_claim_leaves_no_request_that_nobody_computes(storm):
    with podlink.ResponseCache() as cache:
        for request in storm.lasting(300):
            token = storm.call(cache.claim, request, 0, slice, within=2e-5)
            assert cache.queue_request(request, 0, slice) == (token is not None)


def test_a_local_step_lets_any_exception_of_a_handler_through(storm):
    with podlink.Master({"f": lambda: 5}) as master:
        client = master.client()
        session = client.create_session("n = f()")
        for _ in storm.lasting(1000):
            assert storm.call(client.run_step, session, fetches="n") in ({"n": 5}, None)


def test_a_local_call_that_waits_behind_a_slow_plan_can_be_interrupted(storm):
    planning, finish = threading.Event(), threading.Event()

    class Slow(podlink.Executor):
        def open(self, graph_def, config):
            return None

        def run(self, graph, step):
            return {}

        def plan(self, graph, feeds, fetches, targets):
            planning.set()
            finish.wait(TIMEOUT)

    with podlink.Master(executor=Slow()) as master:
        client = master.client()
        session = client.create_session()
        thread = in_thread(client.make_callable, session, targets="slow")
        planning.wait()
        for _ in storm.lasting(3):
            storm.call(client.run_step, session, targets="other", within=0.1)
        assert thread.is_alive()
        finish.set()
        thread.join()


@EXACT_RETURNS
def test_a_datadist_cache_that_was_never_returned_leaves_no_key(storm):
    node = llm_datadist.LLMDataDist(llm_datadist.LLMRole.MIX, 1)
    node.init(llm_datadist.LLMConfig(0).generate_options())
    caches = node.kv_cache_manager
    desc = llm_datadist.CacheDesc(1, (1, 4), llm_datadist.DataType.DT_INT32)
    for request in storm.lasting(200):
        keys = [llm_datadist.CacheKey(1, request)]
        cache = storm.call(caches.allocate_cache, desc, keys) or caches.allocate_cache(desc, keys)
        caches.deallocate_cache(cache)
        caches.remove_cache_key(keys[0])
    node.finalize()
