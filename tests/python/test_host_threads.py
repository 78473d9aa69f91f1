"""podlink's threads in a Python process: they take no signals, and keep within limits."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import TIMEOUT, Script
from test_host_process import FLAGS, run, source

import podlink

needs_root = pytest.mark.skipif(os.getuid(), reason="only root can become a user of its own")


@pytest.fixture(autouse=True)
def no_threads_of_numpy(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")


def test_signals_that_are_blocked_after_use_stay_pending():
    run("""
        import signal, time
        server, client = podlink.Node(), podlink.Node(fabric="tcp")
        server.expose("f", lambda: 1)
        feed = server.serve("f", itertools.count())
        peer = client.link(server.address, 60)
        assert peer.call("f") == 1
        def takes_signals(task):
            status = open(f"/proc/self/task/{task}/status").read()
            return not int(status.split("SigBlk:")[1].split()[0], 16) >> signal.SIGTERM - 1 & 1
        numbers = {signal.SIGTERM, signal.SIGINT, signal.SIGCHLD, signal.SIGPROF, signal.SIGRTMIN}
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        while any(map(takes_signals, os.listdir("/proc/self/task"))):  # until the source waits
            time.sleep(0.01)
        for number in numbers:
            os.kill(os.getpid(), number)
            peer.check(60)
            assert signal.sigtimedwait(numbers, 0).si_signo == number
    """)


def test_children_of_the_users_code_have_the_programs_signal_mask():
    printed = run("""
        import signal, subprocess
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
        def mask_of_child():
            return subprocess.check_output(["grep", "SigBlk", "/proc/self/status"], text=True)
        with podlink.Node() as server, podlink.Node(fabric="tcp") as client:
            server.expose("mask", mask_of_child)
            server.serve("masks", (mask_of_child() for _ in range(3)))
            masks = [client.link(server.address, 60).call("mask") for _ in range(5)]
            print(*{*masks, *client.read("masks", server.address)}, end="")
    """)
    assert printed == "SigBlk:\t0000000000000001\n"


AS_A_USER = """
        import resource, time
        import podlink._master.callee
        def limit(threads):
            resource.setrlimit(resource.RLIMIT_NPROC, (threads, threads))
            os.setuid(100_000 + os.getpid())
"""

SERVER = """
        node = podlink.Node(peer_timeout=60)
        node.expose("slow", lambda: time.sleep(0.05))
        def start_own(count):
            for _ in range(count):
                threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        node.expose("start_own", start_own)
        print(node.address, flush=True)
"""


def assert_burst_is_served_and_leaves_room(server):
    with podlink.Node(fabric="tcp", peer_timeout=TIMEOUT) as node, ThreadPoolExecutor(150) as pool:
        peer = node.link(server.read_line(), TIMEOUT)
        server.read_line()
        calls = [pool.submit(peer.call, "slow", timeout=TIMEOUT) for _ in range(300)]
        assert [call.result() for call in calls] == [None] * 300
        peer.call("start_own", 10, timeout=TIMEOUT)
        with pytest.raises(podlink.Error, match="can't start new thread"):
            peer.call("start_own", 100, timeout=TIMEOUT)
        assert set(pool.map(lambda _: peer.call("slow", timeout=TIMEOUT), range(150))) == {None}


def serving(restriction):
    script = (
        f"{AS_A_USER}{SERVER}        {restriction}\n        print(flush=True); sys.stdin.read()"
    )
    return Script(source(script), flags=FLAGS)


@needs_root
def test_a_burst_of_calls_queues_under_the_users_limit():
    with serving("limit(64)") as server:
        assert_burst_is_served_and_leaves_room(server)


@pytest.fixture
def cgroup():
    """A new group below our own, with a limit of 64 threads."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        parent = Path("/sys/fs/cgroup", controllers, own.lstrip("/"))
        if controllers in ("pids", "") and os.access(parent / "cgroup.procs", os.W_OK):
            (group := parent / f"podlink-test-{os.getpid()}").mkdir()
            try:
                if (group / "pids.max").exists():
                    (group / "pids.max").write_text("64")
                    yield group
                    return
            finally:
                group.rmdir()
    pytest.skip("this user cannot make a cgroup that limits threads")


def test_a_burst_of_calls_queues_under_a_cgroups_limit(cgroup):
    with serving(f"os.write(os.open('{cgroup}/cgroup.procs', os.O_WRONLY), b'0')") as server:
        assert_burst_is_served_and_leaves_room(server)


@needs_root
def test_calls_that_wait_for_one_another_at_the_limit_fail_and_do_not_hang():
    printed = run(f"""{AS_A_USER}
        podlink._master.callee._THREAD_TIMEOUT = 0.5
        node = podlink.Node(fabric="tcp")
        peer = node.link(node.address, 60)
        node.expose("down", lambda depth: depth and peer.call("down", depth - 1))
        limit(40)
        try:
            peer.call("down", 100)
        except podlink.Error as error:
            print(error.code.name, "limit on threads" in str(error))
        print(peer.call("down", 1))
    """)
    assert printed == "RESOURCE_EXHAUSTED True\n0\n"


@needs_root
def test_loading_at_the_limit_gives_an_error():
    printed = run("""
        import resource
        library = open(podlink._ffi.native.library_path(), "rb").read()
        os.write(copy := os.memfd_create("library"), library)  # for a user who cannot read it
        resource.setrlimit(resource.RLIMIT_NPROC, (4, 4))
        os.setuid(100_000 + os.getpid())
        podlink._ffi.native.library_path = lambda: f"/proc/self/fd/{copy}"
        try:
            podlink.Node()
        except podlink.Error as error:
            print(error.code.name, "limit on threads" in str(error))
    """)
    assert printed == "RESOURCE_EXHAUSTED True\n"


@needs_root
@pytest.mark.parametrize("processors", ["", "64"])
def test_links_and_transfers_go_on_when_the_host_has_used_up_the_limit(monkeypatch, processors):
    monkeypatch.setenv("GOMAXPROCS", processors)
    printed = run(f"""{AS_A_USER}
        server, full, sums = podlink.Node(peer_timeout=60), threading.Event(), []
        server.register_cache("c", [np.ones((64, 65536), "uint8")])
        def pull():
            full.wait()
            with podlink.Node(None, "tcp", peer_timeout=60) as node:
                cache = node.allocate_cache(None, 1, (64, 65536), "uint8")
                node.link(server.address, 60).pull("c", range(64), cache, range(64), 60).wait()
                sums.append(int(cache.tensors[0].sum()))
        pullers = [threading.Thread(target=pull) for _ in range(40)]
        for puller in pullers:
            puller.start()
        limit(1)
        full.set()
        for puller in pullers:
            puller.join()
        print(len(sums), *set(sums))
    """)
    assert printed == f"40 {64 * 65536}\n"


def test_loading_raises_the_soft_limit_on_descriptors():
    run("""
        import resource
        hard = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 4096)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        podlink.Node()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard - 1, hard)
    """)


HANDLER = """
#include <signal.h>
volatile int handled;
static void handle(int number) {
  volatile char frame[50000];
  for (unsigned i = 0; i < sizeof frame; i++) frame[i] = number;
  handled++;
}
void install(void) { signal(SIGALRM, handle), signal(SIGPROF, handle); }
"""


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="a later handler needs SA_ONSTACK here")
@pytest.mark.parametrize("loaded_first", [False, True])
def test_a_plain_handler_may_be_set_before_or_after_loading(tmp_path, loaded_first):
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "handler.so"]
    subprocess.run(build, input=HANDLER, text=True, check=True)
    run(f"""
        import ctypes, signal
        if {loaded_first}:
            podlink.Node().close()
        (handler := ctypes.CDLL("{tmp_path}/handler.so")).install()
        for timer in signal.ITIMER_REAL, signal.ITIMER_PROF:
            signal.setitimer(timer, 0.001, 0.001)
        with podlink.Node() as server, podlink.Node(fabric="tcp") as client:
            server.serve("f", itertools.count())
            for expected, got in enumerate(client.read("f", server.address)):
                assert got == expected and client.stats()["links"]
                if ctypes.c_int.in_dll(handler, "handled").value > 1000:
                    break
    """)
