"""Workers and trainers as Ray actors. One of each crashes, and every batch is still learnt once.

    python ray_actors.py

Ray places the actors, restarts them and carries addresses. podlink carries the batches. A restarted
actor has lost its state and may have moved, so the driver keeps the weights and the list of batches
that are in them, and serves the rest in another pass.
"""

import collections
import os
import secrets

import numpy as np
import ray

import podlink

TRUE_WEIGHTS = np.array([3.0, -2.0, 0.5])
BATCHES, WORKERS, TRAINERS = 2000, 2, 2
FATAL_TO_TRAINER, FATAL_TO_WORKER = 11, 1500  # batch numbers
MAX_PASSES = 10


def open_node(listen, secret):
    return podlink.Node(listen, secret=secret, peer_timeout=4)


@ray.remote(max_restarts=-1, max_task_retries=-1)
class Worker:
    def __init__(self, secret):
        self.node = open_node(f"{ray.util.get_node_ip_address()}:0", secret)

    def serve(self, name, numbers, crash_at):
        self.node.serve(name, self.batches(numbers, crash_at), prefetch_elements=8)
        return self.node.address

    def batches(self, numbers, crash_at):
        for number in numbers:
            if number == crash_at:
                os._exit(1)
            x = np.random.default_rng(number).normal(size=(64, 3))
            yield {"number": number, "x": x, "y": x @ TRUE_WEIGHTS}

    def restarted(self):
        return ray.get_runtime_context().was_current_actor_reconstructed


@ray.remote(max_restarts=-1, max_task_retries=-1)
class Trainer:
    def __init__(self, secret):
        self.node = open_node(None, secret)

    def train(self, name, addresses, weights, crash_at):
        """Returns new weights, and the numbers of the batches that went into them."""
        learnt = []
        try:
            for batch in self.node.read(name, addresses, connect_timeout=10):
                if batch["number"] == crash_at and not self.restarted():
                    os._exit(1)
                weights = weights - 0.001 * batch["x"].T @ (batch["x"] @ weights - batch["y"])
                learnt.append(batch["number"])
        except podlink.Error as error:
            # This comes in place of the end, once the other workers have been read.
            if error.code != podlink.Code.UNAVAILABLE:
                raise
        return weights, learnt

    def restarted(self):
        return ray.get_runtime_context().was_current_actor_reconstructed


def main():
    ray.init(include_dashboard=False)
    secret = secrets.token_hex()
    workers = [Worker.remote(secret) for _ in range(WORKERS)]
    trainers = [Trainer.remote(secret) for _ in range(TRAINERS)]

    weights, learnt = np.zeros(3), collections.Counter()
    for attempt in range(MAX_PASSES):
        if not (left := [number for number in range(BATCHES) if number not in learnt]):
            break
        name = f"pass {attempt + 1}"
        print(f"{name}: {len(left)} batches to learn", flush=True)
        fatal = (FATAL_TO_WORKER, FATAL_TO_TRAINER) if attempt == 0 else (None, None)
        addresses = ray.get(
            [w.serve.remote(name, left[i::WORKERS], fatal[0]) for i, w in enumerate(workers)]
        )
        results = ray.get([t.train.remote(name, addresses, weights, fatal[1]) for t in trainers])
        if any(shares := [len(numbers) for _, numbers in results]):
            weights = np.average([new for new, _ in results], axis=0, weights=shares)
        for _, numbers in results:
            learnt.update(numbers)

    for kind, actors in (("workers", workers), ("trainers", trainers)):
        print(f"{kind} restarted: {sum(ray.get([actor.restarted.remote() for actor in actors]))}")
    once = sum(count == 1 for count in learnt.values())
    print(f"{once} of {BATCHES} batches were learnt exactly once")
    print("weights", weights.round(2).tolist())
    ray.shutdown()


if __name__ == "__main__":
    main()
