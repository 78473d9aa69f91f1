"""A data set's workers as Ray actors that are pre-empted. The trainer's batches do not change.

    python ray_dataset.py

Ray replaces an actor that has died, at a new address. The reader learns of that from the function
that it has in place of a list of addresses, and asks again for whatever the dead worker owed.
"""

import contextlib
import hashlib
import os
import secrets
import sys

import numpy as np
import ray

import podlink

TRUE_WEIGHTS = np.array([3.0, -2.0, 0.5])
BATCHES, EPOCHS, WORKERS = 100, 3, 2


def make_batch(epoch, index):
    """Any worker must make the same batch of these two numbers, so they are the seed."""
    x = np.random.default_rng((epoch, index)).normal(size=(64, 3))
    return {"x": x, "y": x @ TRUE_WEIGHTS, "made_by": os.getpid()}


@ray.remote(max_restarts=-1, max_task_retries=-1)
class Worker:
    def __init__(self, secret):
        self.node = podlink.Node(f"{ray.util.get_node_ip_address()}:0", secret=secret)
        self.served = self.node.serve_dataset("train", make_batch, length=BATCHES, version="1")

    def address(self):
        return self.node.address

    def drain(self):
        """For a pre-emption that is announced: no batch is then made twice."""
        self.served.drain()

    def vanish(self):
        os._exit(1)


class Addresses:
    """Returns where the workers are now. It does not wait for one that Ray is replacing."""

    def __init__(self, workers):
        self.asked = {worker: worker.address.remote() for worker in workers}
        self.known = {}

    def __call__(self):
        for worker, answer in self.asked.items():
            if ray.wait([answer], timeout=0)[0]:
                self.known[worker] = ray.get(answer)
                self.asked[worker] = worker.address.remote()
        return list(self.known.values())


def pre_empt(*workers, announced=False):
    for worker in workers:
        if announced:
            ray.get(worker.drain.remote())
        with contextlib.suppress(ray.exceptions.RayActorError):
            ray.get(worker.vanish.options(max_task_retries=0).remote())


def train(title, node, workers, events):
    """Returns a digest of the batches in their order, and the weights."""
    weights, digest, makers, step = np.zeros(3), hashlib.sha256(), set(), 0
    # This trainer is so quick that with a deep prefetch it would have finished before any fault.
    with node.dataset("train", Addresses(workers), prefetch=4, connect_timeout=300) as data:
        for _ in range(EPOCHS):
            for batch in data:
                weights -= 0.001 * batch["x"].T @ (batch["x"] @ weights - batch["y"])
                digest.update(batch["x"].tobytes() + batch["y"].tobytes())
                makers.add(batch["made_by"])
                if (step := step + 1) in events:
                    events[step]()
    print(f"{title}: {step} batches from {len(makers)} processes, digest {digest.hexdigest()[:16]}")
    return digest.digest(), weights.tolist()


def main():
    ray.init(include_dashboard=False)
    secret = secrets.token_hex()
    workers = [Worker.remote(secret) for _ in range(WORKERS)]
    events = {
        30: lambda: pre_empt(workers[0], announced=True),
        90: lambda: pre_empt(workers[1]),
        170: lambda: pre_empt(*workers),
    }
    with podlink.Node(None, secret=secret) as node:
        expected = train("undisturbed run", node, workers, {})
        got = train("pre-empted run", node, workers, events)
    ray.shutdown()
    if got != expected:
        sys.exit("the runs differ")
    print("the same batches in the same order, and the same weights:", np.round(got[1], 2).tolist())


if __name__ == "__main__":
    main()
