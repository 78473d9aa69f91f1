"""Handing a large program to a pod, fetching it, and small calls beside such a transfer."""

import contextlib
import itertools
import mmap
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from harness import Process, Sample, Target, compare, cpu_seconds

import podlink

# A host keeps programs in shareable memory, whose fresh pages cost far more than the copy.
LIMIT = "memcpy to new shared memory"


class Host:
    def __init__(self, cache_bytes):
        self.node = podlink.Node()
        self.node.host_pod([1], cache_bytes=cache_bytes)

    def address(self):
        return self.node.address


class Work:
    def __init__(self, size, host):
        self.program = np.random.default_rng(0).integers(0, 2**63, size // 8)
        self.host = host
        self.keys = map(str, itertools.count())

    def timed(self, get):
        cpu, start = cpu_seconds(0, self.host.pid), time.perf_counter()
        received = np.frombuffer(get(), np.int64)
        received[::512].sum()  # a page that is mapped lazily has not arrived yet
        seconds, cpu = time.perf_counter() - start, cpu_seconds(0, self.host.pid) - cpu
        assert np.array_equal(received, self.program)
        return Sample(self.program.nbytes / seconds / 1e9, cpu, self.program.nbytes)

    def copy(self):
        shared = np.frombuffer(mmap.mmap(-1, self.program.nbytes), np.int64)
        shared[:] = self.program
        return shared

    def publish(self, pod, key=None):
        return pod.compile_if_absent_view(key or next(self.keys), lambda: self.program)

    def hand_in(self, pod):
        return self.timed(partial(self.publish, pod))

    def fetch(self, pod):
        self.publish(pod, key := next(self.keys))  # which leaves no copy in the member
        return self.timed(partial(pod.compile_if_absent_view, key, bytes))

    def ask_again(self, pod, busy):
        """The 99th percentile of asking for a small program that the member has."""
        times = []
        pod.compile_if_absent_view("small", lambda: b"program")
        with ThreadPoolExecutor(1) as threads:
            other = threads.submit(partial(self.publish, pod) if busy else partial(time.sleep, 0.2))
            while not times or not other.done():
                start = time.perf_counter()
                pod.compile_if_absent_view("small", bytes)
                times.append(time.perf_counter() - start)
            other.result()
        return Sample(float(np.percentile(times, 99)) * 1e6)


def run(settings):
    size = (128 if settings.quick else 1024) << 20
    title = f"Pod, a program of {size >> 20} MiB"
    if not settings.wants(title):
        return
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(Process(Host, size + 1000))
        work, address, pods = Work(size, host), host.call("address"), {}
        for fabric in ("shm", "tcp"):
            node = stack.enter_context(podlink.Node(fabric=fabric))
            pods[f"podlink {fabric}"] = node.join_pod(address, cache_bytes=0)

        for what, turn in [("handed in", work.hand_in), ("fetched", work.fetch)]:
            contenders = {name: partial(turn, pod) for name, pod in pods.items()}
            contenders[LIMIT] = partial(work.timed, work.copy)
            targets = [Target(name, LIMIT) for name in pods]
            notes = ["one word of each page is read, and on shm nothing is copied"] * (
                what == "fetched"
            )
            yield compare(settings, f"{title}, {what}", "GB/s", contenders, targets, notes)

        contenders = {
            "beside it": partial(work.ask_again, pods["podlink tcp"], busy=True),
            "alone": partial(work.ask_again, pods["podlink tcp"], busy=False),
        }
        targets = [Target("beside it", "alone")]
        yield compare(settings, f"{title}: p99 of a small call on tcp", "µs", contenders, targets)
