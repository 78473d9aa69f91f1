import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import eventually

import podlink
from podlink import Code, ResponseCache


class Answers(list):
    def __call__(self, tensor, is_dead, error):
        self.append((tensor, is_dead, error))

    @property
    def codes(self):
        return [error.code if error else Code.OK for _, _, error in self]


@pytest.fixture
def cache():
    with ResponseCache() as cache:
        yield cache


def test_duplicates_share_the_first_response(cache):
    answers, value = Answers(), np.arange(6.0).reshape(2, 3)
    assert [cache.queue_request(-1, step, answers) for step in (1, 2)] == [False, True]
    cache.on_request_finished(-1, value.T)
    cache.on_request_finished(-1, 99)
    value[:] = 0
    assert cache.queue_request(-1, 3, answers)
    assert cache.stats() == {"size": 1, "bytes": 48, "hits": 2, "evictions": 0}
    cache.clean_entries_for_step(2)
    assert cache.size() == 1
    cache.clean_entries_for_step(1)
    assert cache.size() == 0

    assert [(t.tolist(), *rest) for t, *rest in answers] == [
        ([[0, 3], [1, 4], [2, 5]], False, None)
    ] * 3
    assert np.shares_memory(answers[0][0], answers[2][0])
    assert not answers[0][0].flags.writeable


def test_errors_and_dead_tensors_are_replayed(cache):
    answers = Answers()
    cache.queue_request(0, 0, answers)
    cache.on_request_finished(0, is_dead=True, error=KeyError("x"))
    cache.queue_request(0, 0, answers)
    assert [(t, dead, e.type, str(e)) for t, dead, e in answers] == [
        (None, True, "KeyError", "KeyError: 'x'")
    ] * 2


def test_removed_requests_are_aborted_and_stale_tokens_ignored(cache):
    answers = Answers()
    stale = cache.claim(1, 1, answers)
    cache.erase_request_id(1)
    fresh = cache.claim(1, 1, answers)
    cache.on_request_finished(1, 10, token=stale)
    cache.on_request_finished(1, 20, token=fresh)
    cache.queue_request(2, 1, answers)
    cache.close()
    assert cache.queue_request(3, 1, answers)
    assert answers.codes == [Code.ABORTED, Code.OK, Code.ABORTED, Code.INVALID_ARGUMENT]
    assert answers[1][0] == 20


def test_a_refused_response_still_answers(cache):
    answers = Answers()
    cache.queue_request(1, 1, answers)
    with pytest.raises(podlink.Error, match="neither a NumPy array"):
        cache.on_request_finished(1, "text")
    assert answers.codes == [Code.INVALID_ARGUMENT]


def test_a_callback_may_raise_and_may_use_the_cache(cache):
    answers = Answers()
    cache.queue_request(1, 1, lambda *_: 1 / 0)
    cache.queue_request(1, 1, lambda *_: cache.erase_request_id(1))
    cache.queue_request(1, 1, answers)
    with pytest.raises(ZeroDivisionError):
        cache.on_request_finished(1, 5)
    assert (answers.codes, cache.size()) == ([Code.OK], 0)


def test_one_thread_computes_and_callbacks_stay_on_callers_threads(cache):
    threads = []

    def serve(attempt):
        request = attempt // 8
        if cache.queue_request(request, 0, lambda *_: threads.append(threading.current_thread())):
            return 0
        cache.on_request_finished(request, request)
        return 1

    with ThreadPoolExecutor(8, thread_name_prefix="caller") as pool:
        assert sum(pool.map(serve, range(800))) == 100
    assert [thread.name[:6] for thread in threads] == ["caller"] * 800


@pytest.mark.parametrize(("limit", "left"), [({"max_bytes": 16}, 3), ({"max_age": 0.01}, 1)])
def test_limits_evict_only_finished_entries(limit, left):
    with ResponseCache(**limit) as cache:
        for request in range(5):
            cache.queue_request(request, 0, Answers())
        for request in range(4):
            cache.on_request_finished(request, np.int64(request))
        eventually(lambda: cache.size() <= left)
        assert (cache.size(), cache.stats()["evictions"]) == (left, 5 - left)


def test_recent_ids_refuse_a_repeat():
    first, second = podlink.unique_request_id(), podlink.unique_request_id()
    with podlink.RecentRequestIds(1) as recent:
        for request in (first, 0, 0, second, first):
            recent.track_unique(request)
        with pytest.raises(podlink.Error, match="RecvTensor") as caught:
            recent.track_unique(first, "RecvTensor")
    assert caught.value.code == Code.ABORTED
