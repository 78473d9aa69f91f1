"""What the tests under PyTorch's frameworks share."""

import hashlib

import torch
from jobs import see, worker


def watched(run):
    """Wraps a recipe: records what its model is given, and returns its weights and scores."""

    def record(module, inputs):
        is_words = isinstance(module, torch.nn.Embedding) and module.num_embeddings > 1000
        if is_words or getattr(module, "in_features", None) == 4:
            see("train" if module.training else "val", inputs[0].tolist())

    def wrapped(*arguments, **options):
        torch.nn.modules.module.register_module_forward_pre_hook(record)
        model, scores = run(*arguments, **options)
        weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
        return hashlib.sha256(weights).hexdigest(), scores

    return wrapped


def point(i):
    x, y = worker.points([i])
    return x[0], y[0]


class LocalSamples(torch.utils.data.Dataset):
    """A data set of the worker's, as a map of samples with no podlink in it."""

    def __init__(self, name, sample=point):
        self.name, self.sample, self.epoch = name, sample, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return worker.SAMPLES[self.name]

    def __getitem__(self, index):
        return self.sample(worker.sample_ids(self.name, self.epoch)[index])
