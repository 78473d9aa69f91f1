"""Masters and exposed functions across real processes, with cut connections and kills."""

import contextlib
import random
import signal
import subprocess

import numpy as np
import pytest
from helpers import TIMEOUT, Script, eventually

import podlink
from podlink import Code

GRAPH = "input n\nheld = hold(n)\ncounted = count(n)\nwait: wait()"

# It prints its address, and then a line for each thing that its functions see.
SERVER = """
import os, sys, threading, podlink
ledger, released = [], threading.Event()

def say(line):
    os.write(1, f"{line}\\n".encode())

def count(n):
    ledger.append(int(n[0]))
    return n + 1

def hold(n):
    say("holding")
    released.wait()
    return count(n)

def wait():
    say("waiting")
    call = podlink.current_call()
    call.wait()
    try:
        call.check()
    except podlink.Error as error:
        say(error.code.name)

node = podlink.Node(sys.argv[1], sys.argv[2], peer_timeout=float(sys.argv[3]))
functions = {"count": count, "hold": hold, "wait": wait}
node.serve_master(podlink.Master(functions))
for name, function in (functions | {"ledger": lambda: ledger, "release": released.set}).items():
    node.expose(name, function)
say(node.address)
sys.stdin.read()
"""


@pytest.fixture
def spawn(stack):
    return lambda *arguments: stack.enter_context(
        contextlib.closing(Script(*arguments, stderr=subprocess.PIPE))
    )


class Remote:
    """Runs the server's functions either as steps or as plain calls."""

    def __init__(self, spawn, fabric, way, peer_timeout=TIMEOUT):
        self.server = spawn(SERVER, "127.0.0.1:0", fabric, peer_timeout)
        self.address, self.way = self.server.read_line(), way
        self.node = podlink.Node(fabric=fabric, peer_timeout=peer_timeout)
        self.peer = self.node.link(self.address, TIMEOUT)
        self.client = self.node.connect_master(self.address)
        self.session = self.client.create_session(GRAPH)

    def run(self, function, *n, **options):
        if self.way == "call":
            return self.peer.call(function, *n, **options)
        if not n:
            return self.client.run_step(self.session, targets=function, **options)
        fetch = {"hold": "held", "count": "counted"}[function]
        return self.client.run_step(self.session, {"n": n[0]}, fetch, **options)[fetch]

    def stats(self):
        return self.node.remote_stats(self.address, TIMEOUT)


@pytest.fixture(params=["step", "call"])
def remote(request, spawn, fabric):
    remote = Remote(spawn, fabric, request.param)
    with remote.node:
        yield remote


def test_a_lost_reply_comes_from_the_response_cache(remote, background):
    held = background(remote.run, "hold", np.array([7]))
    assert remote.server.read_line() == "holding"
    remote.peer.reconnect()
    eventually(lambda: remote.stats()["metrics"]["counters"]["rpc_response_cache_hits_total"])
    remote.peer.call("release")
    assert held.result(TIMEOUT).tolist() == [8]
    assert remote.peer.call("ledger") == [7]


def test_steps_run_once_through_many_cuts(remote, background):
    def steps(first):
        chance = random.Random(first)
        for n in range(first, first + 40):
            if chance.random() < 0.15:
                remote.peer.reconnect()  # in the middle of the other threads' steps
            size = chance.choice([1, 1 << 17])
            assert np.array_equal(remote.run("count", np.full(size, n)), np.full(size, n + 1))

    for done in [background(steps, first) for first in range(0, 160, 40)]:
        done.result(TIMEOUT)
    assert sorted(remote.peer.call("ledger")) == list(range(160))
    assert remote.peer.stats()["reconnections"]


def test_cancellation_and_deadline_reach_the_running_step(remote, background):
    cancellation = podlink.Cancellation()
    waiting = background(remote.run, "wait", cancellation=cancellation)
    assert remote.server.read_line() == "waiting"
    remote.peer.reconnect()
    cancellation.cancel()
    assert (waiting.exception(TIMEOUT).code, remote.server.read_line()) == (
        Code.CANCELLED,
        "CANCELLED",
    )

    remote.peer.call("ledger")
    assert background(remote.run, "wait", timeout=1.5).exception().code == Code.DEADLINE_EXCEEDED
    assert [remote.server.read_line(), remote.server.read_line()] == [
        "waiting",
        "DEADLINE_EXCEEDED",
    ]


def test_a_killed_master_fails_its_step_and_its_next_incarnation_does_not_run_it(
    remote, spawn, fabric, background
):
    held = background(remote.run, "hold", np.array([1]))
    assert remote.server.read_line() == "holding"
    remote.server.kill()
    remote.server.wait()
    assert spawn(SERVER, remote.address, fabric, TIMEOUT).read_line() == remote.address
    error = held.exception(TIMEOUT)
    assert error.code == Code.UNAVAILABLE and remote.address in str(error)

    with pytest.raises(podlink.Error, match="restarted") as raised:
        remote.client.run_step(remote.session, targets="wait")
    assert raised.value.code == Code.ABORTED
    remote.session = remote.client.create_session(GRAPH)
    remote.run("count", np.array([2]))
    assert remote.peer.call("ledger") == [2]


CLIENT = f"""
import sys, podlink
client = podlink.Node(fabric=sys.argv[2], peer_timeout=2).connect_master(sys.argv[1], {TIMEOUT})
client.run_step(client.create_session({GRAPH!r}), targets="wait")
"""


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_clients_step_is_cancelled_and_its_session_closed(spawn, fabric, fault):
    server = spawn(SERVER, "127.0.0.1:0", fabric, 2)
    address = server.read_line()
    client = spawn(CLIENT, address, fabric)
    assert server.read_line() == "waiting"
    client.send_signal(fault)
    assert server.read_line() in ("UNAVAILABLE", "CANCELLED")
    with podlink.Node(fabric=fabric) as node:
        eventually(lambda: node.remote_stats(address, TIMEOUT)["master"]["sessions"] == 0)


# A slow exit handler gives threads the time to come back into a finished interpreter.
BUSY_AT_EXIT = """
import contextlib, ctypes, itertools, threading, time, podlink
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(200_000), None)
server, node, entered = podlink.Node(), podlink.Node(fabric="tcp"), threading.Semaphore(0)

def stubborn():
    entered.release()
    while True:
        with contextlib.suppress(BaseException):
            time.sleep(0.02)

def until_closed(work):
    with contextlib.suppress(podlink.Error):
        while True:
            work()

server.expose("stubborn", stubborn)
server.expose("echo", lambda x: x)
peer, local = node.link(server.address, 60), podlink.Master({"stubborn": stubborn}).client()
session = local.create_session("n: stubborn()")
for work in (
    lambda: peer.call("echo", 1),
    lambda: peer.call("stubborn"),
    lambda: local.run_step(session, targets="n"),
):
    threading.Thread(target=until_closed, args=(work,), daemon=True).start()
entered.acquire(), entered.acquire()
"""


def test_exit_is_clean_while_functions_run(spawn):
    for process in [spawn(BUSY_AT_EXIT) for _ in range(3)]:
        assert (process.communicate(timeout=TIMEOUT), process.returncode) == (("", ""), 0)


CTRL_C_IN_LOCAL_STEPS = """
import signal, podlink
signal.signal(signal.SIGALRM, signal.default_int_handler)
client = podlink.Master({"f": lambda: None}).client()
session = client.create_session("n: f()")
for attempt in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001 + attempt * 1e-6)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            client.run_step(session, targets="n")
        for _ in range(1000):
            client.run_step(session, targets="n")
        raise SystemExit("an interrupt was lost")
    except KeyboardInterrupt:
        pass
"""


def test_ctrl_c_is_not_lost_wherever_in_a_local_step_it_comes(spawn):
    process = spawn(CTRL_C_IN_LOCAL_STEPS)
    assert (process.communicate(timeout=TIMEOUT), process.returncode) == (("", ""), 0)
