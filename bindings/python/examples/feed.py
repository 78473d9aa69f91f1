"""A worker and a trainer. Run each in its own terminal, in either order:

python feed.py worker 127.0.0.1:7001
python feed.py trainer 127.0.0.1:7001 [more workers...]
"""

import sys

import numpy as np

import podlink

WEIGHTS = np.array([3.0, -2.0, 0.5])


def batches():
    random = np.random.default_rng()
    for _ in range(500):
        x = random.normal(size=(64, 3))
        yield {"x": x, "y": x @ WEIGHTS}


def worker(address):
    with podlink.Node(listen=address) as node:
        node.serve("train", batches()).wait()


def trainer(*addresses):
    weights = np.zeros(3)
    with podlink.Node() as node:
        for batch in node.read("train", addresses, connect_timeout=60):
            weights -= 0.001 * batch["x"].T @ (batch["x"] @ weights - batch["y"])
    print("learnt", weights.round(2).tolist())


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("worker", "trainer"):
        sys.exit(__doc__)
    {"worker": worker, "trainer": trainer}[sys.argv[1]](*sys.argv[2:])
