"""The data sets of the DataLoader's tests."""

import random

import numpy as np
import torch
from torch.utils import data


class Numbers(data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        return key


class Augmented(Numbers):
    def __getitem__(self, key):
        return key, torch.rand(()).item(), random.random(), np.random.random()


class Shuffled(data.IterableDataset):
    """Each worker shuffles a share of its own size."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        info = data.get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        share = [n for n in range(self.length) if min(n % 5, workers - 1) == worker]
        for place in torch.randperm(len(share)).tolist():
            yield share[place]


def plain(batch):
    if isinstance(batch, (list, tuple)):
        return [plain(item) for item in batch]
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


def epochs(loader, count):
    return [[plain(batch) for batch in loader] for _ in range(count)]
