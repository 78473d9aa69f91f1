"""Compiling once across real processes, which are cut off, frozen, interrupted and killed."""

import json
import signal
import zlib

import pytest
from helpers import TIMEOUT, Script, eventually

import podlink

MIB, GIB = 1 << 20, 1 << 30

# Evaluates the expression on each line of its input, and prints the outcome as JSON.
WORKER = """
import json, os, sys, threading, zlib, podlink
compilations = 0

def say(value):
    print(json.dumps(value), flush=True)

def ask(key, size=1000, *, gated=False, view=False):
    def compile_fn():
        global compilations
        compilations += 1
        if gated:
            say("compiling")
            eval(input())
        unit = os.urandom(min(size, 1_000_003))  # every compilation gives other bytes
        return (unit * -(-size // len(unit)))[:size] if size < 2**28 else bytearray_of(unit, size)
    program = (pod.compile_if_absent_view if view else pod.compile_if_absent)(key, compile_fn)
    return [len(program), zlib.crc32(program)]

def bytearray_of(unit, size):
    program = bytearray(size)
    for start in range(0, size, len(unit)):
        program[start : start + len(unit)] = unit[: size - start]
    return program

def counter(name):
    return node.stats()["metrics"]["counters"][name]

def cut_when(name, nbytes):
    peer = node.link(pod.address, 60)
    def watch():
        while counter(name) < nbytes:
            threading.Event().wait(0.002)
        peer.reconnect()
    threading.Thread(target=watch, daemon=True).start()

def peak_memory():
    line = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024

while line := sys.stdin.readline():
    try:
        say(eval(line))
    except podlink.Error as error:
        say({"code": error.code.name, "type": error.type, "message": error.message})
    except KeyboardInterrupt:
        say("interrupted")
"""


class Worker(Script):
    def __init__(self):
        super().__init__(WORKER)

    def send(self, expression):
        self.write_line(expression)
        return self

    def answer(self):
        return json.loads(self.read_line())

    def run(self, expression):
        return self.send(expression).answer()

    def start_compiling(self, key, size=1000):
        """Leaves the worker inside compile_fn, until it is sent another expression."""
        assert self.run(f"ask({key!r}, {size}, gated=True)") == "compiling"


@pytest.fixture
def spawn():
    workers = []

    def spawn(count, pod, **node_options):
        started = [Worker() for _ in range(count)]
        workers.extend(started)
        for worker in started:
            worker.send(f"((node := podlink.Node(**{node_options!r})), (pod := {pod}), True)[2]")
        assert [worker.answer() for worker in started] == [True] * count
        return started

    yield spawn
    for worker in workers:
        worker.close()


class Host:
    def __init__(self, node, spawn, **pod_options):
        self.node, self._spawn = node, spawn
        self.pod = node.host_pod([8, 8], **pod_options)

    def members(self, count, fabric="auto"):
        return self._spawn(count, f"node.join_pod({self.pod.address!r}, 60)", fabric=fabric)

    def figure(self, name):
        return self.pod.stats()["cache"][name]

    def await_waiters(self, count):
        eventually(lambda: self.figure("waiting") == count)


@pytest.fixture
def host(spawn):
    with podlink.Node(peer_timeout=TIMEOUT) as node:
        yield Host(node, spawn)


def agreed(workers):
    """The one program that all the workers report."""
    answers = [worker.answer() for worker in workers]
    assert isinstance(answers[0], list) and answers == answers[:1] * len(workers), answers
    return answers[0]


def compilations(workers):
    return sum(worker.run("compilations") for worker in workers)


def digest(program):
    return [len(program), zlib.crc32(program)]


def test_eight_processes_cause_one_compilation_and_get_the_same_bytes(host):
    workers = host.members(4, "shm") + host.members(4, "tcp")
    sizes = [1, 5 * MIB + 1, 3 * MIB]
    for size in sizes:
        program = agreed([worker.send(f"ask('key {size}', {size})") for worker in workers])
        assert program == digest(host.pod.compile_if_absent(f"key {size}", pytest.fail))
    assert compilations(workers) == len(sizes)

    workers[-1].start_compiling("all wait", 5 * MIB)
    for worker in workers[:-1]:
        worker.send("ask('all wait')")
    host.await_waiters(7)
    workers[-1].send("None")
    assert agreed(workers)[0] == 5 * MIB
    assert compilations(workers) == len(sizes) + 1


@pytest.mark.parametrize("fabric", ["shm", "tcp"])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
def test_one_waiter_takes_over_from_a_compiler_that_is(spawn, fate, fabric):
    with podlink.Node(peer_timeout=3) as node:
        host = Host(node, spawn)
        first, *waiters = host.members(4, fabric)
        first.start_compiling("key")
        for waiter in waiters:
            waiter.send("ask('key')")
        host.await_waiters(3)
        first.send_signal(fate)
        program = agreed(waiters)
        assert (compilations(waiters), host.figure("takeovers")) == (1, 1)
        if fate == signal.SIGINT:
            assert first.answer() == "interrupted"
            assert first.run("ask('key')") == program


def test_a_frozen_compiler_that_wakes_gets_the_bytes_that_the_others_have(spawn):
    with podlink.Node(peer_timeout=3) as node:
        host = Host(node, spawn)
        frozen, heir = host.members(2)
        frozen.start_compiling("key", 2000)
        frozen.send_signal(signal.SIGSTOP)
        program = heir.run("ask('key', 1000)")
        frozen.send_signal(signal.SIGCONT)
        assert frozen.run("None") == program and program[0] == 1000
        assert frozen.run("counter('pod_late_results_total')") == 1
        assert digest(host.pod.compile_if_absent("key", pytest.fail)) == program


def test_a_compiler_that_dies_in_mid_upload_leaves_no_part_of_its_program(spawn):
    with podlink.Node(peer_timeout=3) as node:
        host = Host(node, spawn)
        (heir,) = host.members(1)

        def received():
            return node.stats()["metrics"]["counters"]["rpc_received_bytes_total"]

        # On a busy machine the upload can win the race with the kill, and is then whole.
        for key in "abcde":
            (first,) = host.members(1, "tcp")
            first.start_compiling(key, GIB // 2)
            heir.send(f"ask({key!r}, 1000)")
            host.await_waiters(1)
            before = received()
            first.send("None")
            eventually(lambda before=before: received() > before + MIB)
            first.kill()
            if (size := heir.answer()[0]) != GIB // 2:
                break
        assert size == 1000
        eventually(lambda: host.pod.stats()["leases"] == 0)


def test_a_compile_error_reaches_every_process_and_is_not_cached(host):
    workers = host.members(3)
    workers[0].start_compiling("key")
    for waiter in workers[1:]:
        waiter.send("ask('key')")
    host.await_waiters(2)
    workers[0].send("int('no such op')")
    for worker in workers:
        failure = worker.answer()
        assert failure["type"] == "ValueError" and "no such op" in failure["message"]
    agreed([worker.send("ask('key')") for worker in workers])
    assert compilations(workers) == 2


@pytest.mark.parametrize("fabric", ["shm", "tcp"])
def test_cut_connections_cost_neither_the_turn_nor_a_place_in_the_queue(host, fabric):
    workers = host.members(2, fabric)
    workers[0].start_compiling("key", 5 * MIB)
    workers[1].send("cut_when('rpc_calls_total', counter('rpc_calls_total') + 1) or ask('key')")
    eventually(lambda: host.node.stats()["metrics"]["counters"]["rpc_response_cache_hits_total"])
    workers[0].send("node.link(pod.address, 60).reconnect()")
    assert agreed(workers)[0] == 5 * MIB
    assert (compilations(workers), host.figure("takeovers")) == (1, 0)


def test_members_carry_on_with_a_host_that_was_killed_and_restarted(spawn):
    (first_host,) = spawn(1, "node.host_pod([8])")
    address = first_host.run("pod.address")
    reader, waiter = spawn(2, f"node.join_pod({address!r}, {TIMEOUT})")
    assert first_host.run("ask('old')") == reader.run("ask('old')")
    first_host.start_compiling("new")
    waiter.send("ask('new')")
    with podlink.Node() as observer:
        eventually(lambda: observer.remote_stats(address, 60)["pod"]["pods"][0]["cache"]["waiting"])
    first_host.close()

    (second_host,) = spawn(1, "node.host_pod([4])", listen=address)
    assert waiter.answer() == second_host.run("ask('new')")
    assert second_host.run("ask('old')") == reader.run("ask('old')")
    assert reader.run("[counter('pod_host_restarts_total'), pod.devices_per_host]") == [1, [4]]


def test_a_host_that_stays_dead_is_named(spawn):
    (host,) = spawn(1, "node.host_pod([8])")
    address = host.run("pod.address")
    (member,) = spawn(1, f"node.join_pod({address!r}, 2)", peer_timeout=2)
    host.close()
    failure = member.run("ask('key')")
    assert failure["code"] == "UNAVAILABLE" and address in failure["message"]


def test_programs_of_1_gib_stay_within_the_budget_and_survive_cuts(spawn):
    (host,) = spawn(1, f"node.host_pod([8], cache_bytes={GIB})", peer_timeout=TIMEOUT)
    join = f"node.join_pod({host.run('pod.address')!r}, {TIMEOUT})"
    compiler, far = spawn(2, join, fabric="tcp", peer_timeout=TIMEOUT)
    (near,) = spawn(1, join, fabric="shm", peer_timeout=TIMEOUT)
    mapped = "node.stats()['memory']['mapped_bytes']"

    compiler.run(f"cut_when('rpc_sent_bytes_total', {GIB // 2})")
    far.run(f"cut_when('rpc_received_bytes_total', {GIB // 2})")
    program = compiler.run(f"ask('first', {GIB}, view=True)")
    assert program[0] == GIB
    assert agreed([w.send("ask('first', view=True)") for w in (host, far, near)]) == program

    for worker, traffic in [(compiler, "rpc_sent_bytes_total"), (far, "rpc_received_bytes_total")]:
        assert worker.run("counter('rpc_calls_resent_total')") > 0
        assert worker.run(f"counter({traffic!r})") < GIB + 32 * MIB
    for worker in (host, compiler, far, near):
        assert worker.run("peak_memory()") < GIB + 200 * MIB  # one copy each
    assert near.run("counter('pod_fetched_without_copy_bytes_total')") == GIB
    assert near.run(mapped) < 32 * MIB

    near.run("pod.close()")  # its copy is the host's memory
    assert compiler.run(f"ask('second', {GIB}, view=True)") != program
    eventually(lambda: host.run(mapped) < GIB + 32 * MIB)
    cache = host.run("pod.stats()")["cache"]
    assert (cache["bytes"], cache["evictions"]) == (GIB, 1)
