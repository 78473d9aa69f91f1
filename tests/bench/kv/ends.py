"""Each contender's code at one end of a transfer. Every end lives in a process of its own."""

import ctypes
import dataclasses
import mmap
import os
import socket
import threading
import time
from ctypes import c_int32, c_int64, c_void_p

import numpy as np
from harness import OUT

import podlink

POOL_BYTES = 512 << 20
TIMEOUT = 120.0
SOCKETS = 2  # as many as podlink has for large messages
THREADS = min(len(os.sched_getaffinity(0)), 8)  # as many as podlink copies with


@dataclasses.dataclass(frozen=True)
class Job:
    """Shuffled lists that every process can derive for itself."""

    block_bytes: int
    count: int
    seed: int
    push: bool = False

    def lists(self):
        """The source's blocks and the destination's."""
        random, blocks = np.random.default_rng(self.seed), POOL_BYTES // self.block_bytes
        return random.permutation(blocks)[: self.count], random.permutation(blocks)[: self.count]

    def far_and_near(self):
        return self.lists()[:: -1 if self.push else 1]

    @property
    def nbytes(self):
        return self.block_bytes * self.count


class _Work(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("destination", "source", "to", "from_")),
        ("count", c_int64),
        ("block_bytes", c_int64),
        ("threads", c_int32),
        ("pid", c_int32),
        ("sockets", c_int32 * 8),
    ]


def new_pool():
    """Memory as NumPy allocates it, in huge pages where the system has them."""
    pool = mmap.mmap(-1, POOL_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        pool.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pool, np.uint8)


def remarks_of(node):
    """What podlink has to say about the path that it took."""
    fell_back = node.stats()["metrics"]["counters"]["kv_fallbacks_total"]
    return ["process_vm_readv is forbidden here, so podlink used a socket"] if fell_back else []


class End:
    """The near end starts transfers, and the far end only serves.

    A contender gives `offer`, `accept`, `start` and `finish`.
    """

    def __init__(self):
        self.raw = ctypes.CDLL(str(OUT / "raw"))
        self.raw.pattern_check.restype = c_int64
        self.pool = new_pool()
        # Where Yama is on, this lets the harness's other processes read this one.
        set_tracer = 0x59616D61
        ctypes.CDLL(None).prctl(set_tracer, ctypes.c_ulong(os.getppid()), 0, 0, 0)

    @property
    def base(self):
        return self.pool.ctypes.data

    def fill(self):
        self.raw.pattern_fill(c_void_p(self.base), c_int64(POOL_BYTES // 8))

    def work(self, job, **fields):
        source, destination = job.lists()
        work = _Work(self.base, self.base, destination.ctypes.data, source.ctypes.data)
        work.count, work.block_bytes, work.kept = job.count, job.block_bytes, (source, destination)
        for name, value in fields.items():
            setattr(work, name, value)
        return work

    def check(self, job):
        if wrong := self.raw.pattern_check(ctypes.byref(self.work(job))):
            raise AssertionError(f"{type(self).__name__} left {wrong} wrong words in {job}")

    def assist(self, job, one_by_one):
        """The far end's part in a job, for the one contender that has no server."""

    def move(self, job):
        """Returns the seconds until the job was submitted, and until it was done."""
        far, near = job.far_and_near()
        begun = time.perf_counter()
        transfer = self.start(job.push, far, near)
        submitted = time.perf_counter()
        self.finish(transfer)
        return submitted - begun, time.perf_counter() - begun

    def pull(self, far, near):
        self.finish(self.start(False, far, near))

    def pull_each(self, job, sizes):
        """Pulls the job's blocks in lists of these sizes, one after another, and times each."""
        far, near = (np.split(blocks, np.cumsum(sizes)[:-1]) for blocks in job.lists())
        seconds, clock, pull = np.ones(len(sizes)), time.perf_counter, self.pull
        for i, (far_blocks, near_blocks) in enumerate(zip(far, near, strict=True)):
            begun = clock()
            pull(far_blocks, near_blocks)
            seconds[i] = clock() - begun
        return seconds


class Podlink(End):
    def __init__(self, fabric, allocated):
        super().__init__()
        # The harness freezes a contender between its turns.
        self.node = podlink.Node(fabric=fabric, peer_timeout=3600)
        self.allocated, self.cache = allocated, None

    def offer(self, block_bytes):
        shape = (POOL_BYTES // block_bytes, block_bytes)
        if self.cache and self.cache.shape == shape:
            return self.node.address
        if self.cache:
            self.cache.close()
        if self.allocated:
            self.cache = self.node.allocate_cache("kv", 1, shape, "uint8")
            self.pool = self.cache.tensors[0]
        else:
            self.cache = self.node.register_cache("kv", [self.pool.reshape(shape)])
        return self.node.address

    def accept(self, address, near):
        if near:
            self.peer = self.node.link(address, TIMEOUT)
            self.peer.open_cache("kv", TIMEOUT)

    def start(self, push, far, near):
        if push:
            return self.peer.push(self.cache, near, "kv", far, TIMEOUT)
        return self.peer.pull("kv", far, self.cache, near, TIMEOUT)

    def finish(self, transfer):
        transfer.wait()

    def pull(self, far, near):
        self.peer.pull("kv", far, self.cache, near, TIMEOUT).wait()

    def remarks(self):
        return remarks_of(self.node)


class Mooncake(End):
    QUEUE = 100_000  # it fails batches that are much longer

    def __init__(self):
        from mooncake.engine import TransferEngine

        super().__init__()
        self.engine = TransferEngine()
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert self.engine.register_memory(self.base, POOL_BYTES) == 0

    def offer(self, block_bytes):
        self.block_bytes = block_bytes
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.base

    def accept(self, offer, near):
        self.peer, self.far_base = offer

    def _arguments(self, far, near):
        size = self.block_bytes
        addresses = (self.base + near * size).tolist(), (self.far_base + far * size).tolist()
        return self.peer, *addresses, [size] * len(far)

    def start(self, push, far, near):
        engine = self.engine
        submit = engine.batch_transfer_async_write if push else engine.batch_transfer_async_read
        if len(far) > self.QUEUE:
            self.finish(self.start(push, far[self.QUEUE :], near[self.QUEUE :]))
            far, near = far[: self.QUEUE], near[: self.QUEUE]
        batch = submit(*self._arguments(far, near))
        assert batch != 0
        return batch

    def finish(self, batch):
        assert self.engine.get_batch_transfer_status([batch]) == 0

    def pull(self, far, near):
        assert self.engine.batch_transfer_sync_read(*self._arguments(far, near)) == 0


class Nixl(End):
    def __init__(self, parameters):
        from nixl_cu12 import nixl_agent, nixl_agent_config

        super().__init__()
        config = nixl_agent_config(enable_prog_thread=True, enable_listen_thread=False, backends=[])
        self.agent, self.peer = nixl_agent(f"pid{os.getpid()}", config), None
        self.agent.create_backend("UCX", parameters)
        self.agent.register_memory([(self.base, POOL_BYTES, 0, "")], "DRAM")

    def offer(self, block_bytes):
        self.block_bytes = block_bytes
        return self.agent.get_agent_metadata(), self.base

    def _table(self, owner, base):
        table = np.zeros((POOL_BYTES // self.block_bytes, 3), np.uint64)
        table[:, 0], table[:, 1] = (
            range(base, base + POOL_BYTES, self.block_bytes),
            self.block_bytes,
        )
        return self.agent.prep_xfer_dlist(owner, table, "DRAM")

    def accept(self, offer, near):
        self.peer = self.peer or self.agent.add_remote_agent(offer[0])
        if near:
            self.near = self._table("NIXL_INIT_AGENT", self.base)
            self.far = self._table(self.peer, offer[1])

    def start(self, push, far, near):
        lists = (self.near, near.astype(np.int32), self.far, far.astype(np.int32))
        transfer = self.agent.make_prepped_xfer("WRITE" if push else "READ", *lists)
        return transfer, self.agent.transfer(transfer)

    def finish(self, started):
        transfer, state = started
        deadline = time.monotonic() + TIMEOUT
        while state == "PROC" and time.monotonic() < deadline:
            os.sched_yield()  # its own threads need the cores
            state = self.agent.check_xfer_state(transfer)
        assert state == "DONE", state
        self.agent.release_xfer_handle(transfer)


class Raw(End):
    """A limit. It has no direction, so its near end is always the destination."""

    def run(self, function, work, *arguments):
        if error := getattr(self.raw, function)(ctypes.byref(work), *arguments):
            raise OSError(error, f"{function}: {os.strerror(error)}")

    def timed(self, function, work):
        begun = time.perf_counter()
        self.run(function, work)
        return (time.perf_counter() - begun,) * 2

    def offer(self, block_bytes):
        return os.getpid(), self.base

    def accept(self, offer, near):
        self.far_pid, self.far_base = offer


class Memcpy(Raw):
    def __init__(self):
        super().__init__()
        self.source = None

    def accept(self, offer, near):
        if near and self.source is None:
            self.fill()
            self.source, self.pool = self.pool, new_pool()

    def move(self, job):
        work = self.work(job, source=self.source.ctypes.data, threads=THREADS)
        return self.timed("raw_copy", work)


class ProcessRead(Raw):
    def move(self, job):
        work = self.work(job, source=self.far_base, pid=self.far_pid, threads=THREADS)
        return self.timed("raw_read_process", work)


class Sockets(Raw):
    def __init__(self):
        super().__init__()
        self.listener, self.sockets = socket.create_server(("127.0.0.1", 0)), []

    def offer(self, block_bytes):
        return self.listener.getsockname()

    def accept(self, address, near):
        while len(self.sockets) < SOCKETS:
            self.sockets.append(
                socket.create_connection(address) if near else self.listener.accept()[0]
            )
            self.sockets[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.sockets[-1].setsockopt(
                socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno"
            )  # as ours

    def work(self, job):
        descriptors = (c_int32 * 8)(*(each.fileno() for each in self.sockets))
        return super().work(job, sockets=descriptors, threads=SOCKETS)

    def assist(self, job, one_by_one):
        def serve(work):
            self.sockets[0].recv(1)
            self.run("raw_pong" if one_by_one else "raw_send", work)

        threading.Thread(target=serve, args=(self.work(job),), daemon=True).start()

    def move(self, job):
        work = self.work(job)
        self.sockets[0].send(b"\0")
        return self.timed("raw_receive", work)

    def pull_each(self, job, sizes):
        work, seconds = self.work(job), np.ones(job.count)
        self.sockets[0].send(b"\0")
        self.run("raw_ping", work, c_void_p(seconds.ctypes.data))
        return seconds
