"""Peers that die, freeze, come back or start late."""

import concurrent.futures
import itertools
import time

import pytest
from contents import BLOCKS, WEIGHTS
from helpers import TIMEOUT, counter, error_of, eventually
from hosts import SERVICES, assert_everything_works, silence, start_host, taken_at
from relay import DOWN, UP, Relay

import podlink
from podlink import Code

# Long enough that a busy machine loses no live peer. With the slack it is still below the default.
PEER_TIMEOUT, SLACK = 3.0, 5.0

pytestmark = pytest.mark.filterwarnings("ignore::podlink.WorkerLostWarning")


def failure(future):
    return error_of(future.result, TIMEOUT)


def serve(host, batches, *arguments, **options):
    host.feed = host.node.serve("f", batches(*arguments), **options)


@pytest.mark.parametrize(
    ("fault", "fabric"), [("kill", "shm"), ("freeze", "tcp"), ("freeze", "shm")]
)
def test_a_lost_peer_is_named_in_time_holds_up_no_other_and_is_linked_again(
    background, stack, fault, fabric
):
    sick, sound = (start_host(stack, fabric=fabric) for _ in range(2))
    relay = stack.enter_context(Relay(sick.address))  # keeps the address for the next incarnation
    node = stack.enter_context(podlink.Node(fabric=fabric, peer_timeout=PEER_TIMEOUT))
    sick.call("run", serve, silence)
    peer, master = node.link(relay.address, TIMEOUT), node.connect_master(relay.address, TIMEOUT)
    session = master.create_session("input x\ny = echo(x)", timeout=TIMEOUT)
    pod = node.join_pod(relay.address, PEER_TIMEOUT)
    reader = node.read("f", relay.address, connect_timeout=PEER_TIMEOUT)
    cache = node.allocate_cache(None, len(WEIGHTS), WEIGHTS.shape[1:], "uint8")
    assert next(reader) == 0

    start, relay.target = time.monotonic(), sick.address if fault == "freeze" else None
    getattr(sick, fault)()
    blocks = range(BLOCKS)
    stuck = [
        background(next, reader),
        background(peer.pull("weights", blocks, cache, blocks, None).wait),
        background(peer.push(cache, blocks, "inbox", blocks, None).wait),
        background(master.run_step, session, {"x": 1}, ["y"]),
        background(pod.compile_if_absent, "key", lambda: b""),
    ]
    healthy = background(assert_everything_works, node, sound.address)
    eventually(lambda: peer.stats()["state"] == "lost")
    assert time.monotonic() - start < PEER_TIMEOUT + SLACK
    healthy.result(TIMEOUT)
    for error in map(failure, stuck):
        assert error.code == Code.UNAVAILABLE and relay.address in str(error), error

    if fault == "freeze":
        sick.thaw()
    else:
        relay.target = start_host(stack, fabric=fabric).address
    eventually(lambda: peer.stats()["state"] == "up")
    assert_everything_works(node, relay.address)


def test_work_with_a_healthy_peer_does_not_wait_for_a_frozen_one(background, stack, fabric):
    frozen, sound = (start_host(stack, fabric=fabric, peer_timeout=3600) for _ in range(2))
    node = stack.enter_context(podlink.Node(fabric=fabric, peer_timeout=3600))
    peer = node.link(frozen.address, TIMEOUT)
    cache = node.register_cache(None, list(WEIGHTS))
    peer.open_cache("inbox", TIMEOUT)
    frozen.freeze()
    backlog = [peer.push(cache, [0], "inbox", [0], None) for _ in range(2000)]
    stuck = [background(use, node, frozen.address) for use in SERVICES.values()]
    assert_everything_works(node, sound.address)
    assert not any(work.done() for work in backlog + stuck)
    frozen.thaw()
    for transfer in backlog:
        transfer.wait(TIMEOUT)
    concurrent.futures.wait(stuck)


def test_every_service_waits_for_a_peer_that_starts_late(background, stack, fabric):
    relay, node = stack.enter_context(Relay()), stack.enter_context(podlink.Node(fabric=fabric))
    early = [background(use, node, relay.address) for use in SERVICES.values()]
    assert not concurrent.futures.wait(early, 0.3).done
    relay.target = start_host(stack, fabric=fabric).address
    assert all(work.result(TIMEOUT) for work in early)


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_redial_that_hangs_does_not_cost_the_link(stack, direction):
    relay = stack.enter_context(Relay(start_host(stack, fabric="tcp").address))
    node = stack.enter_context(podlink.Node(fabric="tcp"))
    peer = node.link(relay.address, TIMEOUT)
    relay.flip_in_next_socket(direction, 17, 3)  # the greeting seems to have 2,048 more bytes
    peer.reconnect()
    eventually(lambda: peer.stats()["reconnections"] == 1)
    assert (relay.flipped, node.stats()["link_handler"]["peers_lost"]) == (1, 0)


def test_children_forked_from_one_parent_are_different_nodes(stack):
    children = [start_host(stack) for _ in range(3)]
    assert len({child.call("stats")["cluster_id"] for child in children}) == 3


def take(host, address, count, pause=0.0, **options):
    if not hasattr(host, "reader"):
        host.reader = host.node.read("f", address, connect_timeout=TIMEOUT, **options)
    taken = []
    for batch in itertools.islice(host.reader, count):
        taken.append(batch)
        time.sleep(pause)
    return taken


def test_a_frozen_trainers_batches_go_to_another_and_not_to_it_too(stack, fabric):
    worker = start_host(stack, fabric=fabric, peer_timeout=PEER_TIMEOUT)
    trainer = start_host(stack, fabric=fabric, peer_timeout=PEER_TIMEOUT)
    node = stack.enter_context(podlink.Node(fabric=fabric))
    worker.call("run", serve, range, 300)
    before = trainer.call("run", take, worker.address, 10, 0.01)
    eventually(lambda: worker.call("run", taken_at) == 10)
    trainer.freeze()
    others = list(node.read("f", worker.address, connect_timeout=TIMEOUT))
    assert sorted(before + others) == list(range(300))
    trainer.thaw()
    eventually(lambda: counter(trainer.call("stats"), "feed_workers_lost_total"))
    assert trainer.call("run", take, worker.address, None) == []


def test_a_worker_that_was_only_out_of_reach_is_read_on_to_a_clean_end(stack):
    worker = start_host(stack, fabric="tcp", peer_timeout=PEER_TIMEOUT)
    relay = stack.enter_context(Relay(worker.address))
    node = stack.enter_context(podlink.Node(fabric="tcp", peer_timeout=PEER_TIMEOUT))
    worker.call("run", serve, range, 20_000)
    reader = node.read("f", relay.address, connect_timeout=TIMEOUT)
    got = list(itertools.islice(reader, 100))
    eventually(lambda: worker.call("run", taken_at) == 100)
    relay.partition()
    eventually(lambda: reader.stats()["losses"])
    relay.partition(0)
    with pytest.warns(podlink.WorkerLostWarning, match=relay.address):
        got += reader
    assert sorted(got) == list(range(20_000))


def test_a_consumer_that_loses_one_worker_is_named_and_is_told_as_soon(background, stack):
    options = {"fabric": "tcp", "peer_timeout": PEER_TIMEOUT}
    near, far = (start_host(stack, **options) for _ in range(2))
    relay = stack.enter_context(Relay(far.address))
    nodes = [stack.enter_context(podlink.Node(**options)) for _ in range(2)]
    for worker in (near, far):
        worker.call("run", serve, itertools.count, consumers=2)
    readers = [
        node.read("f", [near.address, address], consumer=rank, connect_timeout=TIMEOUT)
        for rank, (node, address) in enumerate(
            zip(nodes, [relay.address, far.address], strict=True)
        )
    ]
    assert next(readers[0]) + 1 == next(readers[1])
    relay.partition()
    start = time.monotonic()
    cut_off, other = map(failure, [background(sum, reader) for reader in readers])
    assert relay.address in str(cut_off) and "consumer 0" in str(other)
    assert time.monotonic() - start < PEER_TIMEOUT + 3 * SLACK
