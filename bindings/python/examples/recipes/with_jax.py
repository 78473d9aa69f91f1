"""Trains with JAX. Kill it, and run it again to resume.

python worker.py 127.0.0.1:7000 &
python with_jax.py checkpoints 127.0.0.1:7000
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import podlink


def first_weights():
    return jnp.zeros((4, 2))


@jax.jit
def learn(weights, x, y):
    def loss(weights):
        return -jax.nn.log_softmax(x @ weights)[jnp.arange(len(y)), y].mean()

    return weights - 0.1 * jax.grad(loss)(weights)


def accuracy(weights, val):
    return np.concatenate([(x @ weights).argmax(-1) == y for x, y in val]).mean().item()


def save(path, weights, train):
    """One file, replaced at once, so that the weights and the position always agree."""
    path.parent.mkdir(exist_ok=True)
    np.savez(new := path.with_stem("new"), weights=weights, data=json.dumps(train.state_dict()))
    new.replace(path)


def main(folder, *workers):
    with podlink.Node(listen=None) as node:
        train, val = node.dataset("train", workers), node.dataset("val", workers)
        weights, path = first_weights(), Path(folder, "last.npz")
        if path.exists():
            with np.load(path) as saved:
                weights = jnp.asarray(saved["weights"])
                train.load_state_dict(json.loads(saved["data"].item()))

        scores = []
        for _ in range(train.epoch, 3):
            for step, (x, y) in enumerate(train, 1):
                weights = learn(weights, x, y)
                if step % 4 == 0:
                    save(path, weights, train)
            scores.append(accuracy(weights, val))
        return weights, scores


if __name__ == "__main__":
    print("accuracy after each epoch:", main(*sys.argv[1:])[1])
