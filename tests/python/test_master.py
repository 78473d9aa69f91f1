"""Masters from Python. Most tests run on a local master and, through a link, on every fabric."""

import gc
import math
import queue
import textwrap
import threading
import weakref

import numpy as np
import pytest
from helpers import TIMEOUT, linked_nodes, raises, run_script

import podlink
from podlink import Code, Device, Devices
from podlink._master.values import _loans

GRAPH = """
input a, b
sum = add(a, b)
same = identity(a)
low, high = split(a)
wait: wait()
broken = fail(a)
"""


class Host:
    """The functions of GRAPH, and what they saw."""

    def __init__(self):
        self.threads, self.waiting, self.reasons = [], queue.SimpleQueue(), queue.SimpleQueue()
        self.functions = {name: getattr(self, name) for name in ("identity", "wait", "fail")}
        self.functions |= {"add": np.add, "split": lambda a: np.split(a, 2)}

    def identity(self, value):
        self.threads.append(threading.current_thread())
        return value

    def wait(self):
        call = podlink.current_call()
        self.waiting.put(call)
        assert call.wait(TIMEOUT) and call.cancelled
        with pytest.raises(podlink.Error) as raised:
            call.check()
        self.reasons.put(raised.value.code)

    def fail(self, _):
        raise KeyError("no good")


@pytest.fixture(params=["local", "auto", "shm", "tcp"])
def connect(request):
    fabric = request.param.replace("local", "auto")
    with (
        podlink.Node(fabric=fabric, peer_timeout=TIMEOUT) as server,
        podlink.Node(fabric=fabric, peer_timeout=TIMEOUT) as caller,
    ):

        def connect(master, **options):
            server.serve_master(master, **options)
            prefix = "" if request.param == "local" else "tcp://"
            client = caller.connect_master(prefix + server.address, TIMEOUT)
            assert client.is_local == (request.param == "local")
            return client

        yield connect


@pytest.fixture
def host():
    return Host()


@pytest.fixture
def client(connect, host):
    with podlink.Master(host.functions) as master:
        yield connect(master)


def refused(code, match, call, *arguments, **options):
    with raises(code, match) as raised:
        call(*arguments, **options)
    return raised.value


def test_sessions_steps_callables_and_partial_runs(client):
    s, a = client.create_session(GRAPH), np.arange(4)
    got = client.run_step(s, {"b": 10, "a": a}, ["sum", "high"])
    assert {name: v.tolist() for name, v in got.items()} == {
        "sum": [10, 11, 12, 13],
        "high": [2, 3],
    }

    assert client.extend_session(s, "more = add(low, high)", 0) == 1
    refused(Code.ABORTED, "version 1, not 0", client.extend_session, s, "", 0)
    handle = client.make_callable(s, ["a"], ["more", "low"])
    assert [v.tolist() for v in client.run_callable(s, handle, [a])] == [[2, 4], [0, 1]]
    client.release_callable(s, handle)
    refused(Code.INVALID_ARGUMENT, "released", client.run_callable, s, handle, [a])

    run = client.partial_run_setup(s, ["a", "b"], ["low", "sum"])
    refused(Code.INVALID_ARGUMENT, "not been fed", client.run_step, s, {}, "low", partial_run=run)
    assert client.run_step(s, {"a": a * 2}, "low", partial_run=run)["low"].tolist() == [0, 2]
    gc.collect()
    assert client.run_step(s, {"b": 1}, "sum", partial_run=run)["sum"].tolist() == [1, 3, 5, 7]

    assert [device.type for device in client.list_devices(s).local] == ["CPU"]
    client.run_step(s, {"a": 1}, "same", request_id=5)
    refused(Code.ABORTED, "received before", client.run_step, s, {"a": 1}, "same", request_id=5)
    client.close_session(s)
    refused(Code.ABORTED, s, client.close_session, s)


def test_a_value_is_anything_that_a_batch_may_be(client):
    value = {"ids": np.arange(6).reshape(2, 3).T, "rest": ("é", b"\0", None, [1.5, np.zeros(0)])}
    got = client.run_step(client.create_session(GRAPH), {"a": value}, "same")["same"]
    assert repr(got) == repr(value)


def test_a_local_step_shares_its_thread_and_memory_and_a_remote_one_neither(client, host):
    s = client.create_session(GRAPH)
    for a in np.arange(3), np.arange(1 << 20):
        same = client.run_step(s, {"a": a}, "same")["same"]
        assert np.array_equal(a, same)
        assert np.shares_memory(a, same) == client.is_local
    assert (host.threads[0] is threading.current_thread()) == client.is_local
    assert client.is_local or host.threads[0].name == "podlink-step"


def test_lent_arrays_live_as_long_as_a_result_needs_them(host):
    client = podlink.Master(host.functions).client()
    s, a = client.create_session(GRAPH), np.arange(100_000)
    watched, same = weakref.ref(a), client.run_step(s, {"a": a}, "same")["same"]

    def is_alive():
        gc.collect()
        for _ in range(50 + len(_loans)):  # each step checks a few, those of other tests too
            client.run_step(s, {"a": 0}, "same")
        return watched() is not None

    del a
    assert is_alive() and same[-1] == 99_999
    del same
    assert not is_alive()


def test_a_read_only_feed_is_not_written_to():
    client = podlink.Master({"clear": lambda a: a.fill(0)}).client()
    frozen = np.frombuffer(b"\1\2", np.uint8)
    client.run_step(client.create_session("input a\nn: clear(a)"), {"a": frozen}, targets="n")
    assert frozen.tolist() == [1, 2]


def test_an_exception_arrives_with_its_type_and_text(client):
    s = client.create_session(GRAPH)
    error = refused(
        Code.UNKNOWN, '"fail": KeyError: .no good', client.run_step, s, {"a": 1}, "broken"
    )
    assert error.type == "KeyError"
    assert isinstance(error.__cause__, KeyError) == client.is_local
    client.extend_session(s, "x, y = identity(a)", 0)
    refused(Code.INVALID_ARGUMENT, "2 outputs.*return a tuple", client.run_step, s, {"a": 1}, "x")


def test_mistakes_are_named(client):
    s, bad = client.create_session(GRAPH), Code.INVALID_ARGUMENT
    refused(bad, "cycle", client.create_session, "x = add(x, x)")
    refused(bad, "graph_def must be bytes", client.create_session, 7)
    refused(bad, "feeds must be a dict", client.run_step, s, [1], "sum")
    refused(bad, "nothing is pickled", client.run_step, s, {"a": object()}, "same")
    refused(bad, "feeds must be a list", client.run_callable, s, 0, np.ones(2))
    refused(bad, "timeout", client.run_step, s, {"a": 1}, "same", timeout=-1)
    refused(bad, "podlink.Cancellation", client.reset, cancellation=threading.Event())
    refused(bad, "must be callable", podlink.Master, {"f": 3})
    refused(Code.FAILED_PRECONDITION, "not serving", podlink.current_call)


def test_a_cancellation_reaches_the_function_and_is_remembered(client, host, background):
    s, cancellation = client.create_session(GRAPH), podlink.Cancellation()
    step = background(client.run_step, s, targets="wait", cancellation=cancellation)
    call = host.waiting.get(timeout=TIMEOUT)
    assert not call.cancelled and call.time_left is None
    cancellation.cancel()
    assert step.exception(TIMEOUT).code == host.reasons.get(timeout=TIMEOUT) == Code.CANCELLED
    refused(Code.CANCELLED, "cancel", client.run_step, s, targets="wait", cancellation=cancellation)
    assert host.waiting.empty()
    assert client.run_step(s, {"a": 1}, "same") == {"same": 1}


@pytest.mark.parametrize("end", ["close_session", "reset"])
def test_closing_cancels_running_steps(client, host, background, end):
    s = client.create_session(GRAPH)
    steps = [background(client.run_step, s, targets="wait") for _ in range(3)]
    for _ in steps:
        host.waiting.get(timeout=TIMEOUT)
    getattr(client, end)(s)
    assert host.reasons.qsize() == 3
    assert [step.exception(TIMEOUT).code for step in steps] == [Code.CANCELLED] * 3


def test_the_default_time_out_applies_unless_the_call_has_its_own(connect):
    master = podlink.Master({"left": lambda: podlink.current_call().time_left})
    client = connect(master, default_timeout=1000)
    s = client.create_session("t = left()")
    left = [client.run_step(s, {}, "t", timeout=limit)["t"] for limit in (None, 5000, math.inf)]
    assert left == [pytest.approx(1000, abs=TIMEOUT), pytest.approx(5000, abs=TIMEOUT), None]
    refused(Code.DEADLINE_EXCEEDED, "deadline", client.run_step, s, {}, "t", timeout=0)


class Scaler(podlink.Executor):
    """Its graph is a factor, in digits."""

    def __init__(self):
        self.log = []

    def open(self, graph_def, config):
        return {"factor": int(graph_def), "config": config}

    def extend(self, graph, graph_def):
        graph["factor"] *= int(graph_def)

    def plan(self, graph, feeds, fetches, targets):
        self.log.append(("plan", feeds, fetches, targets))
        return len(self.log)

    def check_part(self, graph, step):
        if step.fetches and step.id not in graph and not step.feeds:
            raise podlink.Error(Code.INVALID_ARGUMENT, "feed x first")

    def run(self, graph, step):
        x = graph.setdefault(step.id, step.feeds.get("x"))
        step.metadata = graph["config"] + step.options
        return {"y": x * graph["factor"], "plan": step.plan}

    def end_step(self, graph, step_id):
        self.log.append(("end", graph.pop(step_id)))

    def close(self, graph):
        self.log.append(("close", len(graph)))

    def list_devices(self, device_filters, cluster):
        return Devices([], [Device(f"/job:{job}/device:NPU:0", "NPU", 8) for job in "ab"])

    def reset(self, containers, device_filters):
        self.log.append(("reset", containers, device_filters))


def test_an_executor_gets_every_call(connect):
    client = connect(podlink.Master(executor=(executor := Scaler())))
    assert refused(Code.UNKNOWN, "invalid literal", client.create_session, "x").type == "ValueError"
    s = client.create_session(b"3", config=b"c", device_filters=["/job:b"])
    assert client.list_devices(s) == ([("/job:b/device:NPU:0", "NPU", 8)], [])
    got = client.run_step(s, {"x": 2}, ["y", "plan"], options=b"o")
    assert (got, got.metadata) == ({"y": 6, "plan": 1}, b"co")
    client.extend_session(s, "10", 0)
    assert client.run_step(s, {"x": 4}, ["plan", "y"]) == {"y": 120, "plan": 1}
    refused(Code.NOT_FOUND, "'z'", client.run_step, s, {"x": 5}, "z")

    run = client.partial_run_setup(s, "x", ["y", "plan"])
    refused(Code.INVALID_ARGUMENT, "feed x first", client.run_step, s, {}, "y", partial_run=run)
    assert client.run_step(s, {"x": 7}, partial_run=run).metadata == b"c"
    assert client.run_step(s, {}, "y", partial_run=run) == {"y": 210}
    client.reset(["tables"], ["/job:a"])
    assert executor.log == [
        ("plan", ["x"], ["plan", "y"], []),
        ("end", 2),
        ("end", 4),
        ("plan", ["x"], ["z"], []),
        ("end", 5),
        ("end", 7),
        ("close", 2),
        ("reset", ["tables"], ["/job:a"]),
    ]


def test_a_minimal_executor_has_no_extensions_or_partial_runs():
    class Minimal(podlink.Executor):
        open = run = lambda *_: None

    client = podlink.Master(executor=Minimal()).client()
    s = client.create_session()
    assert client.run_step(s, targets="t") == {}
    refused(Code.UNIMPLEMENTED, "Minimal cannot extend", client.extend_session, s, "", 0)
    refused(Code.UNIMPLEMENTED, "partial runs", client.partial_run_setup, s, targets="t")


def test_the_sweep_closes_an_idle_session_on_a_python_thread():
    closed = queue.SimpleQueue()

    class Watched(Scaler):
        def close(self, graph):
            closed.put(threading.current_thread().name)

    master = podlink.Master(executor=Watched(), session_gc_seconds=0.01)
    master.client().create_session("1")
    assert closed.get(timeout=TIMEOUT) == "podlink-step"
    assert master.stats()["sessions_expired"] == 1


def test_registering_and_shutting_down(host):
    registry, master = podlink.LocalMaster, podlink.Master(host.functions)
    assert registry.lookup("trainer") is None
    assert registry.register("trainer", master)
    assert not registry.register("trainer", podlink.Master())
    client = podlink.Node(listen=None).connect_master("trainer")
    assert [registry.unregister("trainer"), registry.unregister("trainer")] == [True, False]
    s = client.create_session(GRAPH)
    master.close()
    refused(Code.UNAVAILABLE, "shut down", client.close_session, s)


@pytest.fixture(params=["auto", "shm", "tcp"])
def linked(request):
    with linked_nodes(request.param) as (server, _, peer):
        yield server, peer


def test_an_exposed_function(linked):
    server, peer = linked

    def join(prompt, ids):
        return {"text": prompt.upper(), "ids": ids[::-1]}

    with server.expose("join", join):
        got = peer.call("join", "hi", np.arange(3))
        assert (got["text"], got["ids"].tolist()) == ("HI", [2, 1, 0])
        assert (
            refused(Code.UNKNOWN, "missing 1 required", peer.call, "join", "").type == "TypeError"
        )
        refused(Code.ALREADY_EXISTS, "join", server.expose, "join", print)
    refused(Code.NOT_FOUND, '"join"', peer.call, "join")
    server.expose("exit", lambda: exec("raise SystemExit(3)"))
    assert refused(Code.UNKNOWN, "3", peer.call, "exit").type == "SystemExit"


def test_a_function_may_reuse_its_buffer_and_call_back(linked):
    server, peer = linked
    buffer = np.zeros(1 << 18)
    server.expose("fill", lambda n: (buffer.fill(n), buffer)[1])
    assert [set(result) for result in [peer.call("fill", n) for n in (1, 2)]] == [{1}, {2}]
    server.expose("factorial", lambda n: n * peer.call("factorial", n - 1) if n else 1)
    assert peer.call("factorial", 25, timeout=TIMEOUT) == math.factorial(25)


def test_a_collection_on_a_serving_thread_may_let_go_of_functions():
    script = """
        import gc
        import podlink
        from podlink._master import callee

        # The collector may run anywhere. Here it runs while a serving thread starts another.
        gc.disable()
        count_threads = callee._spare_threads
        callee._spare_threads = lambda spare: (gc.collect(), count_threads(spare))

        def depth(n):
            cycle = [podlink.Master({"f": print})]
            cycle.append(cycle)
            del cycle
            return 1 + peer.call("depth", n - 1) if n else 0

        with podlink.Node() as far, podlink.Node() as near:
            peer = near.link(far.address)
            far.expose("depth", depth)
            print(peer.call("depth", 20, timeout=30), len(callee._targets) < 20)
    """
    assert run_script(textwrap.dedent(script)).split() == ["20", "True"]


def test_closing_lets_go_of_the_functions():
    host, node = Host(), podlink.Node()
    node.expose("f", host.identity)
    node.serve_master(master := podlink.Master(host.functions))
    watched = weakref.ref(host)
    del host
    master.close()
    gc.collect()
    assert watched()
    node.close()
    gc.collect()
    assert not watched()
