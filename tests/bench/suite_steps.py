"""What a master adds to the cost of a function: in one process and between two."""

import ctypes
import functools
import socket
import threading
import time
from ctypes import c_char_p, c_double, c_int, c_int64, c_void_p

import numpy as np
from harness import HERE, Process, Sample, Target, compare, compile_c, summarize, take_turns

import podlink

LOCAL_CALLS, REMOTE_CALLS = 50_000, 2_000
FABRICS = ("shm", "tcp")
ADDED = "step minus function"


def load(path):
    steps = ctypes.CDLL(str(path))
    for name, result, *arguments in (
        ("serve", c_char_p),
        ("open_session", c_void_p, c_char_p, c_char_p),
        ("time_bare_call", c_double, c_int),
        ("time_function", c_double, c_int),
        ("time_empty_step", c_double, c_void_p, c_int, c_int64),
        ("time_empty_callable", c_double, c_void_p, c_int),
        ("time_echo_step", c_double, c_void_p, c_int),
    ):
        getattr(steps, name).restype, getattr(steps, name).argtypes = result, arguments
    return steps


class Server:
    """A master in C, a function in Python, and a socket that echoes."""

    def __init__(self, library):
        self.master = load(library).serve()
        self.node = podlink.Node()
        self.node.expose("echo", lambda x: x)
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self.echo, daemon=True).start()

    def echo(self):
        connection, _ = self.listener.accept()
        while received := connection.recv(64):
            connection.send(received)

    def addresses(self):
        return self.master, self.node.address, self.listener.getsockname()


def timed(time_calls, *arguments, unit_ns=1):
    return lambda: Sample(time_calls(*arguments) / unit_ns)


def microseconds(call, count):
    def turn():
        start = time.perf_counter()
        for _ in range(count):
            call()
        return Sample((time.perf_counter() - start) / count * 1e6)

    return turn


def local_from_c(settings, work, steps):
    session = steps.open_session(steps.serve(), b"auto")
    contenders = {
        "podlink": timed(steps.time_empty_step, session, LOCAL_CALLS, 0),
        "the function alone": timed(steps.time_function, LOCAL_CALLS),
        "bare call": timed(steps.time_bare_call, LOCAL_CALLS),
        "as a callable": timed(steps.time_empty_callable, session, LOCAL_CALLS),
        "with a limit": timed(steps.time_empty_step, session, LOCAL_CALLS, 10**7),
        "with a tensor in and out": timed(steps.time_echo_step, session, LOCAL_CALLS),
    }
    samples = take_turns(contenders, settings.turns)
    pairs = zip(samples["podlink"], samples["the function alone"], strict=True)
    samples[ADDED] = [Sample(step.value - function.value) for step, function in pairs]
    targets = [Target(ADDED, (), at_most=1000), Target("podlink", "bare call")]
    return summarize(work, "ns", samples, targets)


def local_from_python(settings, work):
    with podlink.Master({"nothing": lambda: None, "echo": lambda x: x}) as master:
        client = master.client()
        session = client.create_session("input x\ny = echo(x)\nempty: nothing()")
        step = functools.partial(client.run_step, session)
        feeds = {"x": np.zeros(1 << 20, np.float32)}
        contenders = {
            "podlink": microseconds(lambda: step(targets="empty"), REMOTE_CALLS),
            "with 4 MiB in and out": microseconds(lambda: step(feeds, "y"), REMOTE_CALLS),
        }
        return compare(settings, work, "µs", contenders)


def remote(settings, steps, library):
    with Process(Server, library) as server:
        master, exposed, echo = server.call("addresses")
        with socket.create_connection(echo) as raw:
            ping_pong = microseconds(lambda: (raw.send(b"x"), raw.recv(64)), REMOTE_CALLS)
            for fabric in FABRICS:
                if not settings.wants(work := f"Empty step, another process, {fabric}"):
                    continue
                session = steps.open_session(master, fabric.encode())
                with podlink.Node(fabric=fabric) as node:
                    call = functools.partial(node.link(exposed).call, "echo")
                    large = functools.partial(call, np.zeros(1 << 20, np.float32))
                    contenders = {
                        "podlink": timed(
                            steps.time_empty_step, session, REMOTE_CALLS, 0, unit_ns=1000
                        ),
                        "socket ping-pong": ping_pong,
                        "Peer.call, Python to Python": microseconds(
                            functools.partial(call, 0), 500
                        ),
                        "the same with 4 MiB in and out": microseconds(large, 30),
                    }
                    yield compare(
                        settings, work, "µs", contenders, [Target("podlink", "socket ping-pong")]
                    )


def run(settings):
    library = compile_c(HERE / "steps" / "steps.c", "-shared", "-fPIC")
    steps = load(library)
    if settings.wants(work := "Empty step, local, from C"):
        yield local_from_c(settings, work, steps)
    if settings.wants(work := "Empty step, local, from Python"):
        yield local_from_python(settings, work)
    yield from remote(settings, steps, library)
