"""Trains a model twice, and compares the weights. The second time, a worker and both trainers are
killed.
"""

import argparse
import collections
import contextlib
import signal
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from podlink import _demo_roles as roles
from podlink._demo_processes import SPAWN, Child, exit_codes, gather
from podlink._demo_roles import EPOCHS, TRAINERS, WORKERS, Plan, Trainer, Training
from podlink._demo_task import Dataset, Model, dataset_from, default_dataset
from podlink.errors import Code, Error

_BATCH = 16
_LEAST_STEPS, _MOST_STEPS = 30, 100  # in an epoch


class _Job:
    """The workers, and the trainers that come and go. `stack` ends them all."""

    def __init__(self, stack: contextlib.ExitStack, plan: Plan, *data: object) -> None:
        self._stack, self.plan = stack, plan
        self.doom = SPAWN.Semaphore(0)
        self.workers = [self._start(roles.work, plan, *data, self.doom) for _ in range(WORKERS)]
        self.addresses = gather(self.workers)
        self.checkpoints = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def start_trainers(self, role: Callable[..., Iterator[object]], *more: object) -> list[Child]:
        ends = [self._stack.enter_context(end) for end in SPAWN.Pipe()]
        trainers = [Trainer(self.plan, self.addresses, rank, end) for rank, end in enumerate(ends)]
        return [self._start(role, trainer, *more) for trainer in trainers]

    def _start(self, *arguments: Any) -> Child:
        return self._stack.enter_context(contextlib.closing(Child(*arguments)))


def _say(topic: str, finding: str) -> None:
    print(f"{topic:<10} {finding}", flush=True)


def _require_once(what: str, arrivals: list[tuple[int, int]], contents: Sequence[int]) -> None:
    counts = collections.Counter(number for number, _ in arrivals)
    missing = sum(number not in counts for number in range(len(contents)))
    repeated = len(arrivals) - len(counts)
    changed = len(set(arrivals) - set(enumerate(contents)))
    if missing or repeated or changed:
        raise Error(
            Code.DATA_LOSS, f"{what}: {missing} lost, {repeated} repeated, {changed} changed"
        )


def _checksum(run: Training) -> str:
    return f"{zlib.crc32(run.model.weights.tobytes()):08x}"


def _require_same_weights(reference: Training, runs: list[Training]) -> None:
    for run in runs:
        if run.model.weights.tobytes() != reference.model.weights.tobytes():
            sums = f"checksum {_checksum(run)}, not {_checksum(reference)}"
            raise Error(Code.DATA_LOSS, f"the weights differ from those of run 1: {sums}")


def _speed(transfers: list[tuple[float, float, list[tuple[int, int]]]]) -> str:
    starts, ends, shares = zip(*transfers, strict=True)
    arrivals = [arrival for share in shares for arrival in share]
    sums = [roles.read_through(roles.large_batch())] * roles.LARGE_BATCHES
    _require_once("large batches", arrivals, sums)
    rate = len(arrivals) * roles.LARGE_BYTES / (max(ends) - min(starts)) / 1e9
    return f"{rate:.2f} GB/s: {len(arrivals)} batches of 4 MiB, with every cache line read"


def _train_with_faults(job: _Job, model: Model) -> list[Training]:
    plan = job.plan
    job.doom.release()
    trainers = job.start_trainers(Trainer.train, model, job.checkpoints)
    step = gather(trainers)[0].step
    if (codes := exit_codes(job.workers, roles.TIMEOUT)) != [-signal.SIGKILL]:
        raise Error(Code.INTERNAL, f"one worker should have been killed, but the exits are {codes}")
    batch = f"batch {plan.fatal_batch} of {plan.steps * TRAINERS}"
    _say("run 2", f"a worker was killed (SIGKILL) while it made {batch}; the other took over")
    for trainer in trainers:
        trainer.close()
    saved = plan.checkpoint_step
    _say("", f"both trainers were killed at step {step}; new ones resume from step {saved}")
    return gather(job.start_trainers(Trainer.train, model, job.checkpoints))


def _run(data: Dataset, fabric: str) -> None:
    total = len(data.samples)
    _say("data", f"{data.description}: {total} samples of shape {data.samples.shape[1:]}")
    held_out = np.random.default_rng(0).permutation(total) < max(1, total // 5)
    samples, model = data.samples[~held_out], Model(data)
    steps = min(max(_LEAST_STEPS, len(samples) // (_BATCH * TRAINERS)), _MOST_STEPS)
    with contextlib.ExitStack() as stack:
        job = _Job(stack, Plan(fabric, steps), samples, data.classes[~held_out])
        trainers = job.start_trainers(Trainer.train_and_measure, model)
        _say("processes", f"{WORKERS} workers and {TRAINERS} trainers")
        reference = gather(trainers)[0]
        _say("fabric", ", ".join(sorted(reference.fabrics)))
        _say("run 1", f"{EPOCHS} epochs of {steps} steps, undisturbed")
        speed = _speed(gather(trainers))
        runs = _train_with_faults(job, model)

    _require_same_weights(reference, runs)
    _say("weights", f"the same in both runs, bit for bit (checksum {_checksum(reference)})")
    arrivals = [arrival for run in runs for arrival in run.arrivals]
    _require_once("samples", arrivals, roles.fingerprints(samples) * EPOCHS)
    _say("delivery", f"each of {len(samples)} training samples was learnt exactly once per epoch")
    correct = runs[0].model.predict(data.samples[held_out]) == data.classes[held_out]
    _say("accuracy", f"{correct.mean():.1%} on {len(correct)} {data.task}")
    _say("speed", speed)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the demo, and returns 0, or 1 if a check failed, or 2 if the data cannot be used."""
    parser = argparse.ArgumentParser(prog="podlink demo", description=__doc__)
    parser.add_argument(
        "--data", metavar="FILE", help="a .npy or .npz file (default: scikit-learn's digits)"
    )
    parser.add_argument(
        "--fabric", choices=["auto", "shm", "tcp"], default="auto", help="(default: auto)"
    )
    arguments = parser.parse_args(argv)
    data = None
    try:
        data = default_dataset() if arguments.data is None else dataset_from(arguments.data)
        _run(data, arguments.fabric)
    except Error as error:
        print(f"podlink demo: {error}", file=sys.stderr)
        return 2 if data is None else 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
