"""Serves the data sets of the recipes in this folder. Start as many as you like.

    python worker.py 127.0.0.1:7000          # "train" and "val": points, and their classes
    python worker.py 127.0.0.1:7000 --text   # or tokenised reviews, for with_trainer.py

A batch depends only on its epoch and index, so any worker can make any batch.
"""

import argparse
import functools
import threading

import numpy as np

import podlink

MODEL = "google/bert_uncased_L-2_H-128_A-2"
SAMPLES = {"train": 164, "val": 37}
BATCH_SIZE = 8

THINGS = ["film", "cast", "plot", "music", "last half hour", "opening scene"]
VERDICTS = [
    ["dull", "a mess", "far too slow", "awful"],
    ["great", "a joy", "very moving", "superb"],
]


def points(ids):
    x = np.stack([np.random.default_rng(i).standard_normal(4, np.float32) for i in ids])
    return x, (x[:, 0] > x[:, 1]).astype(np.int64)


def reviews(tokenizer, ids):
    texts = [f"Review {i}: the {THINGS[i // 8 % 6]} is {VERDICTS[i % 2][i // 2 % 4]}." for i in ids]
    return {**tokenizer(texts), "labels": [i % 2 for i in ids]}  # the trainer's collator pads them


def sample_ids(name, epoch):
    if name == "val":
        return list(range(1000, 1000 + SAMPLES[name]))
    return np.random.default_rng(epoch).permutation(SAMPLES[name]).tolist()


def make_batch(make, name, epoch, index):
    return make(sample_ids(name, epoch)[index * BATCH_SIZE : (index + 1) * BATCH_SIZE])


def serve(node, make):
    for name, samples in SAMPLES.items():
        function = functools.partial(make_batch, make, name)
        node.serve_dataset(name, function, length=-(-samples // BATCH_SIZE))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("address")
    parser.add_argument("--text", action="store_true")
    arguments = parser.parse_args()
    make = points
    if arguments.text:
        from transformers import AutoTokenizer

        make = functools.partial(reviews, AutoTokenizer.from_pretrained(MODEL))
    with podlink.Node(arguments.address) as node:
        serve(node, make)
        print("serving on", node.address, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
