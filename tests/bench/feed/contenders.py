"""The processes of the feed suite. Every source goes round one pool of rows, whose words all hold
the row's number, and every consumer reads each cache line of what it gets."""

import ctypes
import itertools
import time

import numpy as np

import podlink

POOL_BYTES = 512 << 20
WORDS_IN_A_LINE = 8
FROZEN_SECONDS = 3600  # the harness freezes a contender between its turns


def order_of(nbytes):
    return np.random.default_rng(0).permutation(POOL_BYTES // nbytes)


def make_pool():
    return np.empty(POOL_BYTES // 8, np.int64)


def fill(pool, nbytes):
    rows = pool.reshape(-1, nbytes // 8)
    rows[:] = np.arange(len(rows))[:, None]
    return rows


def endless(rows, order):
    return map(rows.__getitem__, itertools.cycle(order.tolist()))


def pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


def int64s(*values):
    return map(ctypes.c_int64, values)


class Worker:
    def __init__(self, nbytes, loops, shared):
        rows = fill(make_pool(), nbytes)
        self.rows, self.order = podlink.share(rows) if shared else rows, order_of(nbytes)
        self.node, self.loops = podlink.Node(peer_timeout=FROZEN_SECONDS), ctypes.CDLL(loops)

    def serve(self, name, options):
        self.node.serve(name, endless(self.rows, self.order), **options)
        return self.node.address

    def serve_from_c(self, name):
        arrays = map(pointer, (self.rows, self.order))
        shape = int64s(*self.rows.shape)
        assert not self.loops.serve_rows(self.node._handle, name.encode(), *arrays, *shape)
        return self.node.address


class Consumer:
    """Times a stretch of a stream, whose rows are `order` over and over."""

    def __init__(self, nbytes, order):
        self.nbytes, self.order, self.position = nbytes, order, 0

    def turn(self, lead_in, count):
        """The lead-in uses up what was prefetched. Returns when the timed part began and ended."""
        self.read(lead_in)
        start = time.monotonic()
        total = self.read(count)
        end = time.monotonic()
        self.check(lead_in, count, total)
        return start, end

    def check(self, lead_in, count, total):
        first = self.position + lead_in
        expected = self.order[np.arange(first, first + count + 1) % len(self.order)]
        self.position = first + count + 1
        assert total is None or total == expected[:-1].sum() * (self.nbytes // 64)
        following = np.asarray(next(self.batches))
        assert following.nbytes == self.nbytes and (following == expected[-1]).all()

    def read(self, count):
        batches = itertools.islice(self.batches, count)
        if self.nbytes > 4096:
            return sum(int(np.asarray(batch)[::WORDS_IN_A_LINE].sum()) for batch in batches)
        for batch in batches:
            batch.tobytes()  # the cheapest way for Python to read it all
        return None


class Trainer(Consumer):
    def __init__(self, nbytes, fabric, name, address, options, consumers=1):
        super().__init__(nbytes, order_of(nbytes)[options.get("consumer", 0) :: consumers])
        self.node = podlink.Node(listen=None, fabric=fabric, peer_timeout=FROZEN_SECONDS)
        self.batches = self.node.read(name, address, connect_timeout=60, **options)


class SharingTrainer(Trainer):
    """One of several readers of a first-come feed, which cannot know what row comes next."""

    def check(self, lead_in, count, total):
        following = next(self.batches)
        assert following.nbytes == self.nbytes and (following == following[0]).all()


class TrainerInC(Trainer):
    def __init__(self, nbytes, fabric, name, address, loops):
        super().__init__(nbytes, fabric, name, address, {})
        self.loops, self.reader = ctypes.CDLL(loops), self.batches
        self.batches = (batch[0] for batch in self.reader)

    def read(self, count):
        total = ctypes.c_int64()
        assert not self.loops.read_rows(self.reader._handle, *int64s(count), ctypes.byref(total))
        return total.value


class Memcpy:
    def __init__(self, nbytes, loops):
        self.rows, self.order = fill(make_pool(), nbytes), order_of(nbytes)
        self.copies, self.loops = fill(make_pool(), nbytes), ctypes.CDLL(loops)

    def turn(self, threads, count):
        arrays = map(pointer, (self.copies, self.rows, self.order))
        start = time.monotonic()
        self.loops.copy_rows(*arrays, *int64s(*self.rows.shape, count), threads)
        end = time.monotonic()
        assert (self.copies[:count, -1] == self.order[:count]).all()
        return start, end


class TfServers:
    def __init__(self):
        import tensorflow as tf

        service = tf.data.experimental.service
        self.dispatcher = service.DispatchServer()
        address = self.dispatcher.target.partition("://")[2]
        self.worker = service.WorkerServer(service.WorkerConfig(dispatcher_address=address))

    def target(self):
        return self.dispatcher.target


class TfTrainer(Consumer):
    """The worker makes the pool in slabs and caches it, so its rows are not shuffled."""

    def __init__(self, nbytes, target):
        import tensorflow as tf

        super().__init__(nbytes, np.arange(POOL_BYTES // nbytes))
        slabs, words = 128, nbytes // 8
        rows = POOL_BYTES // slabs // nbytes

        def make_slab(i):
            numbers = i * rows + tf.range(rows, dtype=tf.int64)
            return (
                tf.broadcast_to(numbers[:, None], [rows, words])
                if rows > 1
                else tf.fill([words], i)
            )

        dataset = tf.data.Dataset.range(slabs).map(make_slab).cache().repeat().skip(slabs)
        distribute = tf.data.experimental.service.distribute(
            "parallel_epochs", target, compression=None
        )
        dataset = (dataset.unbatch() if rows > 1 else dataset).apply(distribute)
        self.batches = iter(dataset.prefetch(tf.data.AUTOTUNE))

        @tf.function
        def read(batches, count):
            total = tf.constant(0, tf.int64)
            for _ in tf.range(count):
                total += tf.reduce_sum(next(batches))  # faster than a strided slice
            return total

        self.read = lambda count: int(read(self.batches, tf.constant(count))) // WORDS_IN_A_LINE


class DataLoaderTrainer(Consumer):
    def __init__(self, nbytes, workers):
        import multiprocessing

        import torch

        super().__init__(nbytes, order_of(nbytes))
        torch.set_num_threads(1)
        rows = fill(make_pool(), nbytes)

        class Rows(torch.utils.data.Dataset):
            def __getitem__(self, index):
                # The default collation of one row copies it straight into shared memory, once.
                return torch.from_numpy(rows[index])

        loader = torch.utils.data.DataLoader(
            Rows(),
            sampler=itertools.cycle(self.order.tolist()),
            num_workers=workers,
            multiprocessing_context="fork",
        )
        self.batches = (batch.numpy()[0] for batch in loader)
        self.children = multiprocessing.active_children

    def pids(self):
        self.turn(0, 1)
        return [child.pid for child in self.children()]

    def stop(self):
        self.batches.close()
