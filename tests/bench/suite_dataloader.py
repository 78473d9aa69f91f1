"""podlink's DataLoader against torch's, with the same data set and as many workers.

The rates are those of workers that are running. What it takes to start them has a row of its own.
"""

import contextlib
import functools
import io
import time

import numpy as np
from harness import Process, Sample, Target, compare

WORKERS = 2
OURS, THEIRS = "podlink", "torch DataLoader"


class Images:
    """Samples that cost nothing to make, and add up to 4 MiB."""

    batch_size, batches = 64, 500

    def __init__(self):
        import torch

        self.images = list(torch.rand(self.batch_size, (1 << 20) // self.batch_size))

    def __getitem__(self, key):
        return self.images[key % len(self.images)], key


class Volumes(Images):
    batch_size = 1


class Jpegs:
    batch_size, batches = 32, 32

    def __init__(self):
        from PIL import Image

        self.files = []
        for seed in range(16):
            noise = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
            Image.fromarray(noise).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __getitem__(self, key):
        import torch
        from PIL import Image

        image = Image.open(io.BytesIO(self.files[key % len(self.files)]))
        left, top = torch.randint(150, (2,)).tolist()
        crop = np.array(image.crop((left, top, left + 224, top + 224)))
        return torch.from_numpy(crop).permute(2, 0, 1), key


class Texts:
    batch_size, batches = 32, 100

    def __init__(self):
        from tokenizers import Tokenizer, models, pre_tokenizers, trainers

        random = np.random.default_rng(0)
        letters = list("etaoinshrdlucmfw")
        words = ["".join(random.choice(letters, random.integers(2, 10))) for _ in range(20_000)]
        self.texts = [" ".join(random.choice(words, 200)) for _ in range(256)]
        self.tokenizer = Tokenizer(models.BPE())
        self.tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        trainer = trainers.BpeTrainer(vocab_size=4000, show_progress=False)
        self.tokenizer.train_from_iterator(self.texts, trainer)
        self.tokenizer.enable_truncation(512)
        self.tokenizer.enable_padding(length=512)

    def __getitem__(self, key):
        import torch

        encoded = self.tokenizer.encode(self.texts[key % len(self.texts)])
        return torch.tensor(encoded.ids), key


class Nothing:
    batch_size, batches = 1, 2 * WORKERS

    def __getitem__(self, key):
        return np.zeros(1), key


class Trainer:
    def __init__(self, name):
        import torch

        import podlink.torch

        self.kind = podlink.torch.DataLoader if name == OURS else torch.utils.data.DataLoader

    def prepare(self, kind, persistent):
        import multiprocessing

        multiprocessing.set_start_method("fork", force=True)  # this process was spawned
        self.samples = range(kind.batch_size * kind.batches)
        options = {"num_workers": WORKERS, "persistent_workers": persistent}
        self.loader = self.kind(kind(), kind.batch_size, sampler=self.samples, **options)

    def epoch(self):
        keys = []
        start = time.perf_counter()
        for values, batch_keys in self.loader:
            flat = values.numpy().reshape(-1)
            flat[:: 4096 // flat.itemsize].max()  # a trainer reads every page
            keys += batch_keys.tolist()
        seconds = time.perf_counter() - start
        assert keys == list(self.samples)
        return seconds


def _rate(trainer, kind):
    return Sample(kind.batches / trainer.call("epoch"))


def _milliseconds(trainer, kind):
    return Sample(1e3 * trainer.call("epoch"))


# The work, its data set, a module that it needs, and the least ratio of the rates.
ROWS = [
    ("DataLoader, 4 MiB batches of one sample", Volumes, "torch", 4.0),
    ("DataLoader, 4 MiB batches of 64 samples", Images, "torch", 4.0),
    ("DataLoader, JPEG decoding", Jpegs, "PIL", 1.0),
    ("DataLoader, tokenising", Texts, "tokenizers", 1.0),
    ("DataLoader, starting and ending an epoch", Nothing, "torch", None),
]


def run(settings):
    rows = [row for row in ROWS if settings.wants(row[0]) and not settings.why_not(row[2])]
    if not rows or settings.why_not("torch"):
        return
    environment = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        trainers = {
            name: stack.enter_context(Process(Trainer, name, environment=environment))
            for name in (OURS, THEIRS)
        }
        for work, kind, _, at_least in rows:
            for trainer in trainers.values():
                trainer.call("prepare", kind, at_least is not None)
            measure, unit = (_rate, "batches/s") if at_least else (_milliseconds, "ms")
            contenders = {n: functools.partial(measure, t, kind) for n, t in trainers.items()}
            notes = [f"{WORKERS} {'persistent' if at_least else 'new'} workers"]
            yield compare(settings, work, unit, contenders, [Target(OURS, THEIRS, at_least)], notes)
