"""A forked child keeps what it inherited as it was, and keeps its own writes."""

import ctypes
import os
import subprocess
import threading

import numpy as np
import pytest
from helpers import TIMEOUT, eventually
from hosts import start_host

import podlink

# A pack, a loan, and a loan of huge pages.
SIZES = [30 << 10, 256 << 10, 4 << 20]


def numbered(size, n):
    return [np.full(size, n % 251, np.uint8) for _ in range(3)]


def serve(host, size):
    host.node.serve("f", (numbered(size, n) for n in range(10**9)))
    host.node.expose("numbered", numbered)


def feed(host, address, size):
    return host.node.read("f", address, timeout=TIMEOUT, connect_timeout=TIMEOUT)


def calls(host, address, size):
    peer = host.node.link(address, TIMEOUT)
    return (peer.call("numbered", size, n, timeout=TIMEOUT) for n in range(10**9))


def runner(host, address, size):
    with podlink.FirstComeFirstServedTaskRunner(numbered(size, n) for n in range(10**9)) as source:
        while True:
            yield source.get_next().element


class Child:
    """A forked child that answers `question` when it is asked."""

    def __init__(self, question, first=lambda: None):
        (asked, self._ask), (self._answer, answer) = os.pipe(), os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.dup2(asked, 0), os.dup2(answer, 1)
                os.closerange(3, 1 << 16)
                first()
                os.read(0, 1)
                os.write(1, repr(question()).encode())
            finally:
                os._exit(0)
        self._pid = pid
        os.close(asked), os.close(answer)

    def ask(self):
        os.write(self._ask, b"?")
        os.close(self._ask)
        os.waitpid(self._pid, 0)
        with open(self._answer) as answer:
            return answer.read()


def values_in(arrays):
    return np.unique(np.concatenate(arrays)).tolist()


def skip(batches, count):
    for _ in range(count):
        next(batches)


def become_a_daemon():
    if os.fork():
        os._exit(0)


def drop_after_fork(host, receive, address, size, first=lambda: None):
    batches = receive(host, address, size)
    skip(batches, 7)
    held = next(batches)
    child = Child(lambda: values_in(held), first)
    held[0][:] = 200
    held.clear()
    skip(batches, 240 if size < 1 << 20 else 40)
    return child.ask()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("receive", [feed, calls, runner])
def test_a_forked_child_keeps_a_batch_that_its_parent_changes_and_drops(pair, receive, size):
    trainer, worker = pair
    worker.call("run", serve, size)
    assert trainer.call("run", drop_after_fork, receive, worker.address, size) == "[7]"


def test_so_does_a_grandchild_whose_parent_has_exited(stack):
    trainer, worker = start_host(stack), start_host(stack)
    worker.call("run", serve, SIZES[1])
    arguments = feed, worker.address, SIZES[1], become_a_daemon
    assert trainer.call("run", drop_after_fork, *arguments) == "[7]"


def fork_and_close(host, address):
    held = next(feed(host, address, 0))
    host.child = Child(lambda: values_in(held))
    held.clear()
    host.node.close()


def read_on(host, address):
    skip(feed(host, address, 0), 200)


def ask(host):
    return host.child.ask()


def test_a_child_keeps_its_batch_when_the_parent_closes_its_node(stack):
    first, second, worker = (start_host(stack) for _ in range(3))
    worker.call("run", serve, SIZES[1])
    first.call("run", fork_and_close, worker.address)
    second.call("run", read_on, worker.address)
    assert first.call("run", ask) == "[0]"


def scribble(arrays):
    for array in arrays:
        (ctypes.c_char * array.nbytes).from_address(array.ctypes.data)[:2] = b"ab"
    return values_in(arrays)


def write_in_child(host, receive, address, size):
    batches = receive(host, address, size)
    skip(batches, 7)
    held = [*next(batches), podlink.share(np.full(size, 7, np.uint8))]
    return Child(lambda: scribble(held)).ask(), values_in(held)


@pytest.mark.parametrize("size", SIZES[:2])
@pytest.mark.parametrize("receive", [feed, calls])
def test_a_forked_childs_writes_stay_in_the_child(pair, receive, size):
    trainer, worker = pair
    worker.call("run", serve, size)
    assert trainer.call("run", write_in_child, receive, worker.address, size) == (
        "[7, 97, 98]",
        [7],
    )


def write_to_a_cache_in_child(host):
    blocks = [host.inbox.tensors[0].reshape(-1)]
    Child(lambda: scribble(blocks)).ask()
    return values_in(blocks)


def test_an_allocated_cache_stays_shared_with_a_forked_child(stack):
    assert start_host(stack).call("run", write_to_a_cache_in_child) == [0, 97, 98]


def fork_at_every_batch(host, address):
    """Some children outlive the batch, and others call exec and live on."""
    host.reader, host.programs, before = feed(host, address, 0), [], None
    for n in range(200):
        batch = next(host.reader)
        if n % 10 == 0:
            host.programs.append(
                subprocess.Popen(["cat"], stdin=-1, preexec_fn=threading.enumerate)
            )
        child = Child(list)
        del batch
        child.ask()
        before = before or len(os.listdir("/proc/self/fd"))
    return len(os.listdir("/proc/self/fd")) - before - len(host.programs)


def mapped_bytes(host):
    return host.call("stats")["memory"]["mapped_bytes"]


def test_loans_go_back_once_a_child_exits_or_calls_exec(stack):
    trainer, worker = start_host(stack), start_host(stack)
    worker.call("run", serve, 2 << 20)
    assert trainer.call("run", fork_at_every_batch, worker.address) < 10
    eventually(lambda: mapped_bytes(worker) < 140 << 20, "the worker to get its memory back")
