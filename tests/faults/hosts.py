"""A node that offers every service, and a use of each that checks its bytes."""

import ctypes
import itertools
import os
import subprocess
import threading

import numpy as np
import pytest
from contents import BLOCKS, NOISE, WEIGHTS, digest
from helpers import TIMEOUT
from processes import Process

import podlink

BATCHES = 4
LARGE = NOISE[: 1 << 20]
NEW_MOUNTS, NEW_NETWORK = 0x20000, 0x40000000


class Host:
    """Runs in a Process. It opens its node on demand, so that it can be restricted first."""

    def open(self, *arguments, **options):
        self.node = node = podlink.Node(*arguments, **options)
        node.register_cache("weights", list(WEIGHTS))
        self.inbox = node.allocate_cache("inbox", len(WEIGHTS), WEIGHTS.shape[1:], "uint8")
        node.expose("inbox", self._empty_inbox)
        node.expose("serve", self._serve)
        node.serve_master(podlink.Master({"echo": lambda x: x}))
        self.pod = node.host_pod([1])
        return node.address

    def _serve(self, name):
        self.node.serve(name, [LARGE] * BATCHES)

    def _empty_inbox(self):
        found = digest(*self.inbox.tensors)
        for tensor in self.inbox.tensors:
            tensor[:] = 0
        return found

    def run(self, function, *arguments, **options):
        return function(self, *arguments, **options)

    def stats(self):
        return self.node.stats()

    def use_everything(self, address):
        assert_everything_works(self.node, address)

    def unshare(self, kinds):
        if ctypes.CDLL(None, use_errno=True).unshare(kinds):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def shell(self, *commands):
        for command in commands:
            if (done := subprocess.run(command.split(), capture_output=True, text=True)).returncode:
                raise OSError(f"{command}: {done.stderr}")


def start_host(stack, *arguments, **options):
    host = stack.enter_context(Process(Host))
    host.address = host.call("open", *arguments, **options)
    return host


def isolated_host(stack, kinds, *commands):
    """A Host in namespaces of its own. They have no name, so they end with its process."""
    host = stack.enter_context(Process(Host))
    try:
        host.call("unshare", kinds)
        host.call("shell", *commands)
    except OSError as error:
        pytest.skip(f"this user cannot make and set up namespaces: {error}")
    return host


def taken_at(host):
    return host.feed.stats()["taken"]


_numbers = itertools.count()


def _fresh_name():
    return f"{os.getpid()}/{next(_numbers)}"


def read_feed(node, address):
    node.link(address, TIMEOUT).call("serve", name := _fresh_name(), timeout=TIMEOUT)
    batches = list(node.read(name, address, timeout=TIMEOUT, connect_timeout=TIMEOUT))
    return len(batches) == BATCHES and all(np.array_equal(batch, LARGE) for batch in batches)


def pull(node, address):
    with node.allocate_cache(None, len(WEIGHTS), WEIGHTS.shape[1:], "uint8") as cache:
        peer = node.link(address, TIMEOUT)
        peer.pull("weights", range(BLOCKS), cache, range(BLOCKS), TIMEOUT).wait()
        return np.array_equal(cache.tensors, WEIGHTS)


def push(node, address):
    with node.register_cache(None, list(WEIGHTS)) as cache:
        peer = node.link(address, TIMEOUT)
        peer.push(cache, range(BLOCKS), "inbox", range(BLOCKS), TIMEOUT).wait()
        return peer.call("inbox", timeout=TIMEOUT) == digest(WEIGHTS)


def run_step(node, address):
    master = node.connect_master(address, TIMEOUT)
    session = master.create_session("input x\ny = echo(x)", timeout=TIMEOUT)
    echoed = master.run_step(session, {"x": LARGE}, ["y"], timeout=TIMEOUT)["y"]
    master.close_session(session, timeout=TIMEOUT)
    return np.array_equal(echoed, LARGE)


def share_program(node, address):
    """Hands a program in, and fetches it as another member."""
    key = _fresh_name()
    for compile_it in (lambda: LARGE, lambda: b"compiled twice"):
        with node.join_pod(address, TIMEOUT) as pod:
            program = pod.compile_if_absent(key, compile_it, TIMEOUT)
    return program == LARGE.tobytes()


SERVICES = {"feed": read_feed, "pull": pull, "push": push, "step": run_step, "pod": share_program}


def assert_everything_works(node, address):
    for name, use in SERVICES.items():
        assert use(node, address), f"wrong bytes from the {name}"


def silence():
    """An iterable that yields one batch, and then neither another nor its end."""
    yield 0
    threading.Event().wait()
