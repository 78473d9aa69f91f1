"""Feeds between real processes, on each fabric that joins them."""

import concurrent.futures
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from feed_actors import LARGE, SMALL, Remote, number_of, numbers
from helpers import EXAMPLES, TIMEOUT, eventually, free_port, run

import podlink

ENDLESS = 2**40
# Long enough that a busy machine loses no live peer, short enough to wait for.
PEER_TIMEOUT = 3.0

both_sizes = pytest.mark.parametrize("items", [SMALL, LARGE], ids=["small", "large"])


@pytest.fixture
def spawn(stack, fabric):
    return lambda **options: stack.enter_context(Remote(fabric=fabric, **options))


@pytest.fixture
def node(fabric):
    with podlink.Node(fabric=fabric) as node:
        yield node


def read(node, *workers, **options):
    options.setdefault("connect_timeout", TIMEOUT)
    return node.read("f", [worker.address for worker in workers], timeout=TIMEOUT, **options)


def test_each_batch_reaches_one_trainer_while_connections_are_cut(spawn, node, fabric):
    workers = [spawn().serve(0, 20_000), spawn().serve(20_000, 20_300, LARGE)]
    peers = [node.link(worker.address, TIMEOUT) for worker in workers]
    other, reader, mine = spawn(), read(node, *workers), []
    for turn in range(6):
        mine += numbers(reader, 300)
        peers[turn % 2].reconnect()
    other.call("read", [worker.address for worker in workers])
    other.start("take")
    peers[0].reconnect()
    mine += numbers(reader)
    assert sorted(mine + other.result()) == list(range(20_300))
    assert node.stats()["link_handler"]["reconnections"] >= 2
    assert {worker["fabric"] for worker in reader.stats()["workers"]} == {fabric}
    for worker in workers:
        worker.call("wait", readers=2)
        worker.exit()


def test_neither_a_slow_worker_nor_a_frozen_one_holds_up_the_others(spawn, node):
    slow, frozen, fast = (
        spawn().serve(0, 1, SMALL, 3600),
        spawn().serve(0, 1),
        spawn().serve(5, 999),
    )
    frozen.freeze()
    assert numbers(read(node, slow, frozen, fast), 994) == list(range(5, 999))


@both_sizes
def test_a_reader_that_stops_early_gives_back_the_rest(spawn, node, items):
    worker, got = spawn().serve(0, 900, items), []
    for batch in read(node, worker):
        got.append(number_of(batch))
        if len(got) == 333:
            break
    assert worker.call("stats")["readers"] == 0
    with read(node, worker) as reader:
        got += numbers(reader, 111)
    trainer = spawn()
    trainer.call("read", worker.address)
    got += trainer.call("take", 222)
    trainer.exit()  # with its reader open
    assert got + numbers(read(node, worker)) == list(range(900))


def test_a_trainer_that_stops_iterating_keeps_nothing_from_the_others(spawn, node):
    worker, idle = spawn().serve(0, 2000), spawn()
    idle.call("read", worker.address)
    first = idle.call("take", 1000)
    assert sorted(first + numbers(read(node, worker))) == list(range(2000))
    assert idle.call("take") == []


def test_a_killed_trainers_batches_go_to_another(spawn, node):
    worker, doomed = spawn(peer_timeout=PEER_TIMEOUT).serve(0, 5000), spawn()
    doomed.call("read", worker.address)
    first = doomed.call("take", 2345)
    eventually(lambda: worker.call("stats")["taken"] == 2345)
    doomed.kill()
    assert sorted(first + numbers(read(node, worker))) == list(range(5000))


def test_a_trainer_killed_in_its_step_has_reported_that_batch(spawn, node):
    worker, doomed = spawn(peer_timeout=PEER_TIMEOUT).serve(0, 40, LARGE), spawn()
    doomed.call("read", worker.address)
    doomed.start("take_and_die", 5, 0.02)
    doomed.join()
    assert sorted(numbers(read(node, worker))) == list(range(5, 40))


@both_sizes
def test_held_batches_stall_nothing_and_outlive_their_worker(spawn, node, items):
    worker = spawn().serve(0, 600, items, prefetch_elements=2)
    held = list(read(node, worker))
    worker.call("wait")
    worker.exit()
    node.close()
    assert [number_of(batch) for batch in held] == list(range(600))
    held[0][:] = 7
    assert [number_of(batch) for batch in held[:2]] == [7, 1]


@both_sizes
def test_trainers_share_batches_made_once_but_not_their_writes(spawn, node, items):
    worker, vandal = spawn().serve(0, 60, items, cache_bytes=2**30), spawn()
    vandal.call("read", worker.address, trainer="vandal")
    vandal.call("overwrite", 60)
    for batch in read(node, worker, trainer="neighbour"):
        batch[:] = -2
    reader = read(node, worker, trainer="last")
    assert (numbers(reader), reader.missed) == (list(range(60)), 0)
    assert worker.call("stats")["produced"] == 60


def test_a_late_trainer_sees_how_many_it_missed(spawn, node):
    workers = [spawn().serve(at, at + 100, LARGE, cache_bytes=8 * LARGE * 11) for at in (0, 100)]
    assert sorted(numbers(read(node, *workers, trainer="early"))) == list(range(200))
    with read(node, *workers, trainer="late") as late:
        assert sorted(numbers(late)) == [*range(90, 100), *range(190, 200)]
    assert late.missed == 180


def test_consumers_hold_one_round_of_one_worker_and_end_together(spawn, node):
    shapes = [(0, 3001), (4000, 4050, LARGE), (5000, 5007, SMALL, 0.03)]
    workers = [spawn().serve(*shape, consumers=2) for shape in shapes]
    other = spawn()
    other.call("read", [worker.address for worker in reversed(workers)], consumer=1)
    other.start("take")
    reader = read(node, *workers, consumer=0)
    mine = numbers(reader, 100)
    node.link(workers[0].address).reconnect()
    mine += numbers(reader)
    assert [number + 1 for number in mine] == other.result()
    assert sorted(mine) == [*range(0, 3000, 2), *range(4000, 4050, 2), *range(5000, 5006, 2)]
    assert [worker.call("stats")["dropped"] for worker in workers] == [1, 0, 1]


def test_a_killed_consumer_is_named(spawn, node):
    worker, doomed = spawn(peer_timeout=PEER_TIMEOUT).serve(0, ENDLESS, consumers=2), spawn()
    reader = read(node, worker, consumer=0)
    doomed.call("read", worker.address, consumer=1)
    doomed.call("take", 3)
    doomed.kill()
    with pytest.raises(podlink.Error, match=f"consumer 1 .*pid {doomed.pid}"):
        numbers(reader)


def test_a_killed_worker_is_reported_and_the_rest_are_read(spawn, fabric):
    doomed, sound = spawn().serve(1000, ENDLESS, SMALL, 0.01), spawn().serve(0, 1000)
    with podlink.Node(fabric=fabric, peer_timeout=PEER_TIMEOUT) as node:
        for worker in (doomed, sound):
            node.link(worker.address, TIMEOUT)
        reader, got = read(node, doomed, sound, connect_timeout=0.5), []
        eventually(lambda: all(w["state"] == "reading" for w in reader.stats()["workers"]))
        doomed.kill()
        eventually(lambda: reader.stats()["losses"] == 1)
        with pytest.warns(podlink.WorkerLostWarning, match=doomed.address):
            with pytest.raises(podlink.Error, match=doomed.address) as raised:
                got.extend(map(number_of, reader))
    assert raised.value.code == podlink.Code.UNAVAILABLE
    assert got == list(range(1000))


def test_a_restarted_worker_is_read_as_a_new_one(spawn, node):
    first = spawn().serve(100, ENDLESS)
    reader = read(node, first, allow_lost_workers=True)
    numbers(reader, 1)
    first.kill()
    spawn(listen=first.address).serve(0, 5)
    with pytest.warns(podlink.WorkerLostWarning):
        assert numbers(reader)[-5:] == list(range(5))


@pytest.mark.filterwarnings("ignore::podlink.WorkerLostWarning")
def test_consumers_stay_in_step_when_a_worker_is_killed(spawn, fabric):
    doomed, sound = spawn().serve(1000, ENDLESS, consumers=2), spawn().serve(0, 1000, consumers=2)
    with podlink.Node(fabric=fabric, peer_timeout=PEER_TIMEOUT) as node:
        readers = [read(node, doomed, sound, consumer=i, allow_lost_workers=True) for i in (0, 1)]
        steps = [[number_of(next(reader)) for reader in readers] for _ in range(20)]
        doomed.kill()
        eventually(lambda: all(reader.stats()["losses"] for reader in readers))
        with concurrent.futures.ThreadPoolExecutor() as threads:
            steps += zip(*threads.map(numbers, readers), strict=True)
    assert all(second == first + 1 for first, second in steps)
    assert [first for first, _ in steps if first < 1000] == list(range(0, 1000, 2))


def test_an_iterators_exception_arrives_after_its_batches(spawn, node):
    worker = spawn().serve(0, 3, SMALL, 0, KeyError("no such record"))
    reader = read(node, worker)
    assert numbers(reader, 3) == [0, 1, 2]
    for attempt in (lambda: next(reader), lambda: next(reader), lambda: worker.call("wait")):
        with pytest.raises(podlink.Error, match="KeyError: 'no such record'") as raised:
            attempt()
        assert raised.value.type == "KeyError"


def assorted():
    grid = np.arange(120_000).reshape(300, 400)
    types = [*"?bBhHiIlLefdgFDG", ">i4", "S3", "U2", "M8[s]", "m8[ms]", "i2,f8"]
    types += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    return [
        *[np.ones((2, 3), dtype) for dtype in types],
        *[np.zeros((0, 4)), np.array(1.5), grid.T, grid[::7, ::-3]],
        {"x": (grid, [1, 2.5, None]), "name": "café", "raw": b"\0"},
        (),
        None,
    ]


def test_batches_of_every_kind_arrive_in_their_own_form(spawn, node):
    got = list(read(node, spawn().serve(source=assorted)))
    np.testing.assert_equal(got, assorted())
    for ours, theirs in zip(got, assorted(), strict=True):
        assert isinstance(ours, type(theirs))
        if isinstance(theirs, np.ndarray):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)


def test_the_example_learns_from_a_worker_that_starts_late():
    address, example = f"127.0.0.1:{free_port()}", [sys.executable, EXAMPLES / "feed.py"]
    with subprocess.Popen([*example, "trainer", address], stdout=subprocess.PIPE) as trainer:
        run(*example, "worker", address, timeout=TIMEOUT)
        assert trainer.communicate(timeout=TIMEOUT)[0] == b"learnt [3.0, -2.0, 0.5]\n"
