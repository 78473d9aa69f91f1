"""Four processes run one JAX function, and only one of them compiles it.

    python compile_once_jax.py

This process hosts the pod. Each worker traces the function, which is cheap, and asks the pod for
the executable under a hash of the traced program. Whichever asks first runs XLA.

JAX unpickles a serialised executable, so share a pod only with processes that you trust.
"""

import argparse
import hashlib
import json
import subprocess
import sys

import numpy as np

import podlink


def load_or_compile(pod, function, *arguments):
    """Returns `function` as an executable for arguments of these shapes and types."""
    import jax
    import jaxlib
    from jax.experimental import serialize_executable

    lowered = jax.jit(function).lower(*arguments)
    # The key must cover all that the executable depends on.
    target = (jax.__version__, jaxlib.__version__, jax.devices()[0].device_kind)
    key = hashlib.sha256(repr((target, lowered.as_text())).encode()).hexdigest()
    program = pod.compile_if_absent(
        key, lambda: serialize_executable.serialize(lowered.compile())[0]
    )
    return serialize_executable.deserialize_and_load(program, lowered.in_tree, lowered.out_tree)


def model(layers, x, tanh):
    for weights in layers:
        x = tanh(x @ weights)
    return x


def work(address, seed):
    import jax

    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda e, *_, **__: events.append(e))
    layers = list(np.random.default_rng(0).normal(0, 0.2, (8, 64, 64)).astype(np.float32))
    batch = np.random.default_rng(seed).normal(size=(32, 64)).astype(np.float32)

    with podlink.Node(listen=None) as node:
        pod = node.join_pod(address)
        run = load_or_compile(pod, lambda w, x: model(w, x, jax.numpy.tanh), layers, batch)
    error = np.abs(np.asarray(run(layers, batch)) - model(layers, batch, np.tanh)).max()
    compilations = events.count("/jax/core/compile/backend_compile_duration")
    print(json.dumps({"xla_compilations": compilations, "error_against_numpy": float(error)}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--join", metavar="ADDRESS", help="be one worker of the pod hosted there")
    parser.add_argument("--seed", type=int, default=1, help="picks a worker's batch")
    options = parser.parse_args()
    if options.join:
        return work(options.join, options.seed)

    with podlink.Node() as node:
        pod = node.host_pod(devices_per_host=[1, 1, 1, 1])
        command = [sys.executable, __file__, "--join", pod.address, "--seed"]
        workers = [
            subprocess.Popen([*command, str(seed)], stdout=subprocess.PIPE, text=True)
            for seed in range(1, 5)
        ]
        for worker in workers:
            print(worker.communicate()[0], end="")
        return int(any(worker.returncode for worker in workers))


if __name__ == "__main__":
    sys.exit(main())
