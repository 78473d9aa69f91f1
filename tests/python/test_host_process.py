"""podlink as a guest in a Python process: import, fork, exit and Ctrl-C."""

import itertools
import os
import sys
import textwrap

import pytest
from helpers import TIMEOUT, capture, run_script

PRELUDE = """
import itertools, os, socket, sys, threading
import numpy as np
import podlink

def in_child(work):
    if (child := os.fork()) == 0:
        work()
        sys.exit(0)  # runs the exit handlers that it inherited
    assert os.waitpid(child, 0)[1] == 0

def silent_address(held=[]):
    held.append(socket.create_server(("127.0.0.1", 0)))
    return f"127.0.0.1:{held[-1].getsockname()[1]}"
"""


FLAGS = ["-Wignore::DeprecationWarning"]


def source(script):
    return PRELUDE + textwrap.dedent(script)


def run(script):
    return run_script(source(script), flags=FLAGS)


def test_import_loads_nothing_so_forked_children_work():
    run("""
        assert "libpodlink" not in open("/proc/self/maps").read()
        assert not {"ml_dtypes", "torch", "prometheus_client"} & set(sys.modules)
        assert threading.active_count() == 1
        def link():
            with podlink.Node() as a, podlink.Node(fabric="tcp") as b:
                b.link(a.address, 60).check(60)
        in_child(link)
        link()
    """)


@pytest.mark.parametrize("fabric", ["tcp", "shm"])
def test_a_child_forked_after_use_is_told_to_spawn_and_harms_nothing(fabric):
    printed = run(f"""
        server, client = podlink.Node(), podlink.Node(fabric={fabric!r})
        peer = client.link(server.address, 60)
        def misuse():
            for call in podlink.Node, client.stats, peer.check, lambda: client.link(peer.address):
                try:
                    call()
                except podlink.Error as error:
                    print(error.code.name, "spawn" in str(error))
            client.close()
        in_child(misuse)
        peer.check(60)
        assert peer.stats()["reconnections"] == 0
    """)
    assert printed == "FAILED_PRECONDITION True\n" * 4


def test_a_missing_library_is_named():
    printed = run("""
        os.environ["PODLINK_LIBRARY"] = "/nowhere/libpodlink.so"
        try:
            podlink.Node()
        except podlink.Error as error:
            print(error)
    """)
    assert "/nowhere/libpodlink.so" in printed
    assert "PODLINK_LIBRARY" in printed


# A C exit handler that takes 60 ms gives stray threads the time to run into a finished interpreter.
BUSY_AT_EXIT = """
import ctypes, warnings
warnings.simplefilter("ignore", podlink.WorkerLostWarning)
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(60_000), None)
server, client = podlink.Node(), podlink.Node(fabric="shm")
peer = client.link(server.address, 60)
server.serve("endless", itertools.repeat(np.ones(1 << 17)))
server.serve("stuck", iter(threading.Event().wait, None))
reader = client.read("endless", server.address)
held = next(reader)
server.expose("echo", lambda value: value)
caches = [node.allocate_cache("kv", 2, (64, 4096), "uint8") for node in (server, client)]
pods = server.host_pod([1]), client.join_pod(server.address, 60)
def until_closed(work):
    try:
        while True:
            work()
    except podlink.Error:
        pass
for work in (
    peer.reconnect,
    lambda: client.link(silent_address(), None),
    lambda: next(reader),
    lambda: peer.call("echo", held),
    lambda: peer.pull("kv", range(64), caches[1], range(64)).wait(),
    lambda: pods[1].compile_if_absent(os.urandom(8).hex(), lambda: b"program"),
):
    threading.Thread(target=until_closed, args=(work,), daemon=True).start()
"""


@pytest.mark.parametrize(
    "closed",
    [(), ("server",), ("client",), *itertools.permutations(["server", "client", "reader"])],
    ids="-".join,
)
def test_exit_is_silent_and_clean_in_any_order_of_closing(closed):
    assert (
        run(BUSY_AT_EXIT + "".join(f"{name}.close()\n" for name in closed) + "assert held.all()")
        == ""
    )


# Each case is code that prepares, and then a call that blocks.
BLOCKED_CALLS = {
    "link": ("", "node.link(silent_address(), None)"),
    "remote_stats": ("", "node.remote_stats(silent_address(), None)"),
    "check": ("peer = frozen_peer(node)", "peer.check(None)"),
    "unlink": ("peer = frozen_peer(node)", "peer.unlink(timeout=None)"),
    "join_pod": ("", "node.join_pod(other.address, None)"),
    "compile_if_absent": (
        "host = other.host_pod([1]); pod = node.join_pod(other.address, 60); hold_key(host)",
        "pod.compile_if_absent('key', bytes)",
    ),
    "rpc_lookup": ("", "podlink.pod_state.RpcLookup(silent_address(), 0).lookup('key:0')"),
    "close": ("peer = frozen_peer(node)", "node.close()"),
    "read": ("reader = node.read('absent', other.address, connect_timeout=None)", "next(reader)"),
    "transfer_wait": (
        "peer = frozen_peer(node); cache = node.allocate_cache(None, 1, (1,), 'int8')",
        "peer.pull('kv', [0], cache, [0], None).wait()",
    ),
    "open_cache": ("peer = frozen_peer(node)", "peer.open_cache('kv', None)"),
    "claim": ("peer = frozen_peer(node)", "peer.claim('key', None)"),
    "next_cache_event": ("", "node.next_cache_event()"),
    "call": ("other.expose('f', never); peer = node.link(other.address, 60)", "peer.call('f')"),
    "connect_master": ("", "node.connect_master(silent_address(), None)"),
    "local_step": (
        "master = podlink.Master({'f': never}).client(); session = master.create_session('n: f()')",
        "master.run_step(session, targets='n')",
    ),
    "get_next": (
        "runner = podlink.FirstComeFirstServedTaskRunner(iter(never, 0))",
        "runner.get_next()",
    ),
    "feed_wait": ("", "node.serve(f'unread{attempt}', [1]).wait()"),
}

CTRL_C = """
import atexit, signal, subprocess, time

def frozen_peer(node):
    script = "import podlink; node = podlink.Node(); print(node.address, flush=True); input()"
    process = subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, text=True)
    atexit.register(process.kill)
    peer = node.link(process.stdout.readline(), 60)
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    return peer

def never(*arguments):
    threading.Event().wait()

def hold_key(pod):
    threading.Thread(target=pod.compile_if_absent, args=("key", never), daemon=True).start()
    while not pod.stats()["cache"]["compiling"]:
        time.sleep(0.001)

def press_ctrl_c():
    global pressed
    pressed = time.monotonic()
    os.kill(os.getpid(), signal.SIGINT)

# Up to three tries, so that one stall of a busy machine is forgiven.
for attempt in range(3):
    node, other = podlink.Node(fabric="tcp", peer_timeout=60), podlink.Node()
    {prepare}
    threading.Timer(0.2, press_ctrl_c).start()
    try:
        {call}
        sys.exit("the call did not block")
    except KeyboardInterrupt:
        if time.monotonic() - pressed < 0.2:
            break
else:
    sys.exit("the interrupt came too late")
podlink.Node().link(other.address, 60).check(60)
"""


@pytest.mark.parametrize(("prepare", "call"), BLOCKED_CALLS.values(), ids=BLOCKED_CALLS)
def test_ctrl_c_interrupts_a_blocked_call_within_200_ms(prepare, call):
    run(CTRL_C.format(prepare=prepare, call=call))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may read another thread's timer slack")
def test_the_librarys_threads_have_the_hosts_timer_slack():
    run("""
        with podlink.Node(fabric="tcp"):
            threads = os.listdir("/proc/self/task")
            slacks = {open(f"/proc/{thread}/timerslack_ns").read() for thread in threads}
            assert len(threads) > 8 and len(slacks) == 1, slacks
    """)


@pytest.mark.parametrize(
    ("at_start", "set_later", "processors"),
    [
        ({}, {}, 2),
        ({"PODLINK_TUNING": "off"}, {}, 1),
        ({}, {"PODLINK_TUNING": "off"}, 1),
        ({"GOMAXPROCS": "1"}, {}, 1),
        ({}, {"GOMAXPROCS": "1"}, 1),
    ],
)
def test_tuning_adds_a_processor_unless_it_is_off_or_gomaxprocs_is_set(
    monkeypatch, at_start, set_later, processors
):
    monkeypatch.delenv("PODLINK_TUNING", raising=False)
    monkeypatch.delenv("GOMAXPROCS", raising=False)
    script = f"""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.environ.update({set_later})
        podlink.Node()
        traces, trace_end = os.pipe()
        os.dup2(trace_end, 2)
        reader = open(traces)
        print([reader.readline() for _ in range(3)][-1])  # the first may have been begun earlier
    """
    traced = {**os.environ, **at_start, "GODEBUG": "schedtrace=10"}
    done = capture(sys.executable, "-c", source(script), env=traced, timeout=TIMEOUT)
    assert f" gomaxprocs={processors} " in done.stdout, done.stderr
