"""Batches onto a GPU: a feed's device= beside torch's DataLoader with pin_memory.

Both have the same number of worker processes, which go round the same ready-made batches. Ordinary
arrays are copied into shared memory for each use. Shared ones lie there already: from
podlink.share() for the feed, and from share_memory_() for the DataLoader.
"""

import contextlib
import itertools
import shutil
import statistics
import subprocess
import sys
import time

import numpy as np

import podlink

DEVICE = "cuda:0"
WORKERS = 4
SHAPES = [(28, 3, 224, 224), (256, 3, 224, 224)]
POOL_BYTES = 128 << 20  # in each worker
TARGET = 3
WARM_UP_BATCHES, CHECKED_BATCHES = 24, 8
TURNS, TURN_SECONDS = 5, 0.15
TIMEOUT = 60


def make_pool(shape):
    """Batch n is the first plus n, and starts with that number."""
    first = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    first.flat[0] = 0
    return first + np.arange(POOL_BYTES // first.nbytes, dtype=np.uint8).reshape(-1, 1, 1, 1, 1)


def work():
    """A worker of the feeds. For each line that it reads, it serves one and prints its address."""
    with podlink.Node() as node, contextlib.ExitStack() as earlier:
        for line in sys.stdin:
            earlier.close()
            shared, *shape = map(int, line.split())
            pool = podlink.share(make_pool(shape)) if shared else make_pool(shape)
            earlier.enter_context(node.serve("images", itertools.cycle(pool)))
            print(node.address, flush=True)


def rate(torch, batches, first):
    """The median GB/s of some turns. The bytes are checked outside them."""

    def check(batch):
        assert (batch.device, batch.dtype) == (first.device, first.dtype)
        number = int(batch.view(-1)[0])
        assert torch.equal(batch, first + number), "a batch has wrong bytes"
        return number

    for _ in itertools.islice(batches, WARM_UP_BATCHES):
        pass
    rates = []
    for _ in range(TURNS):  # nothing comes between them, so none starts with a full queue
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < TURN_SECONDS:
            last, count = next(batches), count + 1
        torch.cuda.synchronize()
        rates.append(count * first.numel() / (time.perf_counter() - start) / 1e9)
    checked = itertools.chain([last], itertools.islice(batches, CHECKED_BATCHES))
    assert len(set(map(check, checked))) > 1, "all batches are the same"
    return statistics.median(rates)


def feed_rate(torch, workers, shape, shared, first):
    for worker in workers:
        print(int(shared), *shape, file=worker.stdin, flush=True)
    addresses = [worker.stdout.readline().strip() for worker in workers]
    with podlink.Node(listen=None) as node:
        with node.read("images", addresses, device=DEVICE, timeout=TIMEOUT) as reader:
            return rate(torch, reader, first)


def loader_rate(torch, pool, shared, first):
    """Returns None if /dev/shm is too small for the DataLoader, whose workers would crash."""
    if shutil.disk_usage("/dev/shm").free < 4 * WORKERS * pool[0].nbytes + pool.nbytes:
        return None
    ready = [torch.from_numpy(batch).share_memory_() for batch in pool] if shared else pool

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            return itertools.cycle(ready)

    loader = torch.utils.data.DataLoader(
        Batches(),
        batch_size=None,
        num_workers=WORKERS,
        pin_memory=True,
        persistent_workers=True,
        multiprocessing_context="fork",
        timeout=TIMEOUT,
    )
    return rate(torch, (batch.to(DEVICE, non_blocking=True) for batch in loader), first)


def measure():
    """A dict for each case: its `name`, the GB/s of `podlink` and of its `baseline`, their `ratio`
    and its `target`. The baseline and the ratio are None if the DataLoader cannot run."""
    rows = []
    with contextlib.ExitStack() as stack:
        command = [sys.executable, __file__, "--worker"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(WORKERS)]
        for worker in workers:
            stack.callback(worker.kill)  # a forked worker of the DataLoader may hold its input open
        import torch  # not in the feeds' workers, which would start slowly

        for shape in SHAPES:
            pool = make_pool(shape)
            first = torch.from_numpy(pool[0]).to(DEVICE)
            for shared in (False, True):
                ours = feed_rate(torch, workers, shape, shared, first)
                theirs = loader_rate(torch, pool, shared, first)
                size, kind = round(first.numel() / 2**20), "shared" if shared else "ordinary"
                rows.append(
                    {
                        "name": f"Feed to the GPU, {size} MiB, {kind} arrays",
                        "podlink": ours,
                        "baseline": theirs,
                        "ratio": theirs and ours / theirs,
                        "target": TARGET,
                    }
                )
    return rows


def describe(row):
    ours = f"{row['name']}: {row['podlink']:.1f} GB/s"
    if row["baseline"] is None:
        return f"{ours}; /dev/shm is too small for the DataLoader"
    verdict = "met" if row["ratio"] >= row["target"] else "missed"
    return (
        f"{ours}; DataLoader {row['baseline']:.1f} GB/s;"
        f" {row['ratio']:.2f}x (target {row['target']}x: {verdict})"
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["--worker"]:
        work()
    else:
        print(*map(describe, measure()), sep="\n")
