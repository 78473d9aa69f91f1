"""A transfer whose task is cancelled, or whose caller is interrupted, writes no more."""

import asyncio
import contextlib
import signal
import sys

import pytest
from helpers import error_of
from storms import EXACT_RETURNS, OWN_TIMER, raising
from test_kv_processes import EVERYTHING, POISON, Scene

from podlink import Code

pytestmark = OWN_TIMER


@pytest.fixture(scope="module")
def scene():
    with contextlib.closing(Scene("tcp", "allocated")) as made:
        made.other("node.hold('key', cache, range(512), 3600.0)")
        yield made


def in_flight(scene):
    return scene.node.stats()["caches"]["transfers"]


async def cancelled_at_once(task):
    task.cancel()
    await task


async def cancelled_twice(transfer):
    task = asyncio.ensure_future(transfer)
    for _ in range(2):
        await asyncio.sleep(0.01)
        task.cancel()
    await task


async def in_a_group_that_fails(transfer):
    with contextlib.suppress(ExceptionGroup):  # noqa: F821
        async with asyncio.TaskGroup() as group:
            group.create_task(transfer)
            raise ValueError


async def with_no_time(transfer):
    async with asyncio.timeout(0):
        await transfer


async def left_to_the_loops_end(transfer):
    asyncio.get_running_loop().call_soon(asyncio.ensure_future, transfer)


NEW = pytest.mark.skipif(sys.version_info < (3, 11), reason="came with Python 3.11")
WAYS = {
    "wait_for": lambda transfer: asyncio.wait_for(transfer, 0),
    "ensure_future": lambda transfer: cancelled_at_once(asyncio.ensure_future(transfer)),
    "create_task": lambda transfer: cancelled_at_once(asyncio.create_task(transfer)),
    "gather": lambda transfer: cancelled_at_once(asyncio.gather(transfer)),
    "twice": cancelled_twice,
    "shutdown": left_to_the_loops_end,
    "timeout": pytest.param(with_no_time, marks=NEW),
    "TaskGroup": pytest.param(in_a_group_that_fails, marks=NEW),
}
STARTS = {
    "pull": Scene.pull,
    "push": Scene.push,
    "pull_held": lambda scene: scene.peer.pull_held("key", scene.cache, EVERYTHING, 60, keep=True),
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_task_that_is_cancelled_ends_its_transfer_first(scene, way, start):
    async def main():
        with contextlib.suppress(asyncio.CancelledError, asyncio.TimeoutError):
            await way(transfer)

    with scene.other.frozen():
        transfer = start(scene)
        asyncio.run(main())
        ended = transfer.done()
        scene.data.fill(POISON)
    scene.drain()
    assert ended and error_of(transfer.wait).code == Code.CANCELLED
    assert (scene.data == POISON).all()


def test_several_tasks_may_run_one_transfer(scene):
    async def main():
        transfer = scene.pull()
        return await asyncio.gather(*(asyncio.create_task(transfer) for _ in range(3)))

    scene.data.fill(POISON)
    assert asyncio.run(main()) == [None] * 3
    assert not (scene.data == POISON).all()


@pytest.fixture
def storm():
    with raising(KeyboardInterrupt) as made:
        yield made


@EXACT_RETURNS
@pytest.mark.parametrize("start", ["pull", "pull_held", "pull_ranges"])
def test_a_transfer_that_was_never_returned_is_cancelled(scene, storm, start):
    method = getattr(scene.peer, start)
    arguments = {
        "pull": ("kv", EVERYTHING, scene.cache, EVERYTHING),
        "pull_held": ("key", scene.cache, EVERYTHING),
        "pull_ranges": ("kv", scene.cache, [(0, 0, 8)]),
    }[start]
    with scene.other.frozen():
        for _ in storm.lasting(100):
            if transfer := storm.call(method, *arguments, 60):
                transfer.cancel()
            if left := in_flight(scene):
                break
    assert not left


def test_an_interrupted_wait_cancels_a_transfer_unless_the_caller_has_kept_it(scene, storm):
    with scene.other.frozen():
        kept = scene.pull()
        for transfers in [kept], [scene.pull()]:
            storm.armed = True
            signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
            with pytest.raises(KeyboardInterrupt) as caught:
                transfers.pop().wait()
            signal.setitimer(signal.ITIMER_REAL, 0)
        left = in_flight(scene)
    assert caught.tb and left == 1
    kept.wait()
