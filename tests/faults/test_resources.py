"""Nothing grows with use, nothing is left behind, and a tight system is no obstacle."""

import gc
import itertools
import os
import resource
import signal
import time

from contents import WEIGHTS
from helpers import TIMEOUT, counter
from hosts import NEW_MOUNTS, Host, isolated_host, start_host
from processes import Process, status_of

# How far a figure may lie above what it was after the warm-up. A leak of one in each cycle, or of
# 200 bytes in each transfer, is far beyond these.
LEEWAY = {
    "goroutines": 4,
    "threads": 8 + 2 * os.cpu_count(),
    "descriptors": 4,
    "mappings": 60 + 8 * os.cpu_count(),
    "pooled bytes": 4 << 20,
    "resident bytes": 16 << 20,
}


def usage(host):
    gc.collect()
    stats, status = host.node.stats(), status_of("self")
    with open("/proc/self/maps") as maps:
        return {
            "goroutines": stats["goroutines"],
            "threads": int(status["Threads"]),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "mappings": len(maps.readlines()),
            "pooled bytes": stats["memory"]["mapped_bytes"],
            "resident bytes": int(status["RssAnon"].split()[0]) << 10,
        }


def assert_flat(hosts, work, count):
    work(count // 10)
    before = [host.call("run", usage) for host in hosts]
    for _ in range(10):
        work(count // 10)
    deadline = time.monotonic() + 30  # pools give idle memory back after some seconds
    while True:
        grown = [
            (name, then[name], now[name])
            for then, now in zip(before, [host.call("run", usage) for host in hosts], strict=True)
            for name, leeway in LEEWAY.items()
            if now[name] > then[name] + leeway
        ]
        if not grown or time.monotonic() > deadline:
            assert grown == []
            return
        time.sleep(0.2)


def add_small_cache(host):
    host.cache = host.node.allocate_cache("small", 1, (64, 256), "uint8")


def transfer(host, address, count):
    peer, cache = host.node.link(address, TIMEOUT), host.cache
    for _ in range(count // 50):
        pulls = [peer.pull("small", [i], cache, [i], TIMEOUT) for i in range(25)]
        pushes = [peer.push(cache, [i], "small", [i], TIMEOUT) for i in range(25, 50)]
        for started in pulls + pushes:
            started.wait()


def pair(stack, fabric):
    hosts = [start_host(stack, fabric=fabric) for _ in range(2)]
    for host in hosts:
        host.call("run", add_small_cache)
    return hosts


def test_nothing_grows_over_100_000_transfers(stack, fabric):
    client, server = hosts = pair(stack, fabric)
    assert_flat(hosts, lambda count: client.call("run", transfer, server.address, count), 100_000)
    stats = client.call("stats")
    assert sum(counter(stats, f"kv_{way}_succeeded_total") for way in ("pull", "push")) == 110_000


def link_and_unlink(host, address, count):
    """Each link maps the peer's cache or streams from it, so that it has something to give back."""
    with host.node.allocate_cache(None, len(WEIGHTS), WEIGHTS.shape[1:], "uint8") as cache:
        for _ in range(count):
            with host.node.link(address, TIMEOUT) as peer:
                peer.pull("inbox", [0], cache, [0], TIMEOUT).wait()
                peer.unlink(timeout=TIMEOUT)


def test_nothing_grows_over_1000_links_and_unlinks(stack, fabric):
    client, server = hosts = pair(stack, fabric)
    assert_flat(hosts, lambda n: client.call("run", link_and_unlink, server.address, n), 1000)
    assert server.call("stats")["link_handler"]["linked"]["succeeded"] == 1100


def serve_without_end(host):
    host.node.serve("f", itertools.repeat(WEIGHTS[0, :3]))


def read_and_call(host, address, count):
    peer, master = host.node.link(address, TIMEOUT), host.node.connect_master(address, TIMEOUT)
    with host.node.join_pod(address, TIMEOUT) as pod:
        for cycle in range(count):
            with host.node.read("f", address, connect_timeout=TIMEOUT) as reader:
                batch = next(reader)
                if cycle % 10 == 0:
                    peer.reconnect()
            session = master.create_session("input x\ny = echo(x)", timeout=TIMEOUT)
            master.run_step(session, {"x": batch}, ["y"], timeout=TIMEOUT)
            master.close_session(session, timeout=TIMEOUT)
            pod.compile_if_absent("key", lambda: b"program", TIMEOUT)


def test_nothing_grows_over_300_readers_sessions_and_programs_with_cuts(stack, fabric):
    client, server = hosts = pair(stack, fabric)
    server.call("run", serve_without_end)
    assert_flat(hosts, lambda n: client.call("run", read_and_call, server.address, n), 300)


def isolated_files(stack, shm_options):
    return isolated_host(
        stack,
        NEW_MOUNTS,
        "mount --make-rprivate /",
        f"mount -t tmpfs -o {shm_options} tmpfs /dev/shm",
    )


def test_a_tiny_dev_shm_makes_no_difference(stack):
    client, server = (isolated_files(stack, "size=4k,nr_inodes=1") for _ in range(2))
    client.call("open")
    client.call("use_everything", server.call("open"))
    for stats in (client.call("stats"), server.call("stats")):
        assert (stats["links"][0]["fabric"], stats["memory"]["share_failures"]) == ("shm", 0)


def limit_file_size(host):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # as in a C host; Python ignores it
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


def test_without_shared_memory_bytes_are_copied_and_that_is_reported(stack):
    client, server = (stack.enter_context(Process(Host)) for _ in range(2))
    for host in (client, server):
        host.call("run", limit_file_size)
    client.call("open")
    client.call("use_everything", server.call("open"))
    assert server.call("stats")["memory"]["share_failures"] > 0


def files_in_use(pid):
    """Every path that a process has open or mapped, and those of its Unix sockets."""
    descriptors = {os.readlink(entry) for entry in os.scandir(f"/proc/{pid}/fd")}
    with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/net/unix") as sockets:
        shared = {row[5] for row in map(str.split, maps) if row[1].endswith("s")}
        bound = {row[-1] for row in map(str.split, sockets) if f"socket:[{row[6]}]" in descriptors}
    return descriptors | shared | bound


def work_in(host, directory):
    os.chdir(directory)
    os.environ.update(dict.fromkeys(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"], str(directory)))


def test_sigkill_leaves_no_file(stack, tmp_path):
    client, server = hosts = [stack.enter_context(Process(Host)) for _ in range(2)]
    before = set()
    for host in hosts:
        host.call("run", work_in, tmp_path)
        before |= files_in_use(host.pid)
    client.call("open")
    client.call("use_everything", server.call("open"))
    used = (files_in_use(client.pid) | files_in_use(server.pid)) - before
    assert any("memfd:podlink" in name for name in used)
    assert any(name.startswith("@podlink") for name in used)
    for host in hosts:
        host.kill()
    files = [name for name in used if name.startswith("/") and not name.startswith("/sys/")]
    assert list(filter(os.path.exists, files)) == []
    assert list(tmp_path.iterdir()) == []
