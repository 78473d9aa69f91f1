"""Trains with DDP from length-bucketed feeds, first uncoordinated and then coordinated.

    torchrun --nproc-per-node 2 ddp_bucketed.py

A step of DDP lasts as long as its slowest rank. A coordinated feed gives all ranks batches of one
length at each step, so none waits. Both runs read the same batches. Each rank is a worker as well
as a trainer. On several hosts, set the same PODLINK_SECRET on each.
"""

import argparse
import itertools
import os
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import podlink
from podlink.torch import FeedDataset, exchange_addresses

BUCKETS = (16, 64, 256, 1024)  # the lengths that sequences are padded to
BATCH_SIZE = 16
WORDS, CLASSES, WIDTH = 64, 4, 128
PAD = 0


def sequences(random):
    """Generated text, in which the class is the word that is used most."""
    while True:
        length = int(np.exp(random.uniform(np.log(8), np.log(BUCKETS[-1]))))
        label = random.integers(CLASSES)
        words = random.integers(1, WORDS, length)
        words[random.random(length) < 0.3] = 1 + label
        yield words, label


def bucketed(seed, ranks):
    """Yields batches in runs of `ranks` with one length. Each run becomes a round."""
    waiting = {bucket: [] for bucket in BUCKETS}
    for words, label in sequences(np.random.default_rng(seed)):
        bucket = next(bucket for bucket in BUCKETS if len(words) <= bucket)
        waiting[bucket].append((np.pad(words, (0, bucket - len(words))), label))
        if len(waiting[bucket]) == ranks * BATCH_SIZE:
            run, waiting[bucket] = waiting[bucket], []
            for rank in range(ranks):
                rows, labels = zip(*run[rank::ranks], strict=True)
                yield {"words": np.stack(rows), "labels": np.array(labels)}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())
        self.decide = nn.Linear(WIDTH, CLASSES)

    def forward(self, words):
        mask = (words != PAD).unsqueeze(-1)
        return self.decide((self.encode(words) * mask).sum(1) / mask.sum(1))


def train(dataset, steps):
    """Returns the seconds that a step took, and each step's batch number, length and loss."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Classifier())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    model(torch.ones(BATCH_SIZE, BUCKETS[-1], dtype=torch.long)).sum().backward()  # warm up
    log = []
    dist.barrier()
    start = time.perf_counter()
    # An uncoordinated feed does not end on the same step for all, so the steps are counted.
    for number, batch in itertools.islice(dataset, steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch["words"]), batch["labels"])
        loss.backward()
        optimizer.step()
        log.append((number, batch["words"].shape[1], loss.item()))
    dist.barrier()
    return (time.perf_counter() - start) / steps, torch.tensor(log, dtype=torch.float64)


def report(name, seconds, log):
    logs = [torch.empty_like(log) for _ in range(dist.get_world_size())]
    dist.all_gather(logs, log)
    numbers, lengths, losses = torch.stack(logs).unbind(-1)  # each by rank and step
    same = (lengths == lengths[0]).all(0).double().mean()
    if dist.get_rank() == 0:
        print(
            f"{name:<14} {seconds * 1e3:6.1f} ms a step; {len(numbers.unique())} distinct batches;"
            f" one length in {same:.0%} of steps;"
            f" loss {losses[:, 0].mean():.3f} to {losses[:, -10:].mean():.3f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100, help="from each worker")
    rounds = parser.parse_args().rounds

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    one_host = int(os.environ["LOCAL_WORLD_SIZE"]) == ranks
    steps = rounds * ranks
    # Made ahead, so that the step times are the trainers' alone.
    numbers = range(rank * steps, (rank + 1) * steps)
    batches = list(zip(numbers, bucketed(rank, ranks), strict=False))
    seconds = {}
    with podlink.Node(listen="127.0.0.1:0" if one_host else "0.0.0.0:0") as node:
        node.serve("uncoordinated", batches)
        node.serve("coordinated", batches, consumers=ranks)
        addresses = exchange_addresses(node)
        for name, consumer in (("uncoordinated", None), ("coordinated", rank)):
            dataset = FeedDataset(name, addresses, node=node, consumer=consumer)
            seconds[name], log = train(dataset, steps)
            report(name, seconds[name], log)
    if rank == 0:
        gain = seconds["uncoordinated"] / seconds["coordinated"]
        print(f"coordinated reads are {gain:.2f}x as fast")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
