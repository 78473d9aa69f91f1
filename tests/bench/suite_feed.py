"""Feeds beside tf.data service, torch's DataLoader and memcpy."""

import contextlib

from feed import contenders
from harness import (
    HERE,
    Process,
    Sample,
    Target,
    awake,
    compile_c,
    cpu_seconds,
    summarize,
    take_turns,
    thaw,
)

FABRICS = ("shm", "tcp")
TF, MEMCPY, ONE_MEMCPY = "tf.data service", "memcpy, 2 threads", "memcpy, 1 thread"
LOADERS = {"DataLoader, 1 worker": 1, "DataLoader, 2 workers": 2}
SHARED = ", from share()"
FIRST_COME, IN_C = "first come first served", "C to C"
# For each mode: the options of serve, and those of each reader.
MODES = {
    FIRST_COME: ({}, [{}]),
    "coordinated, 2 consumers": ({"consumers": 2}, [{"consumer": 0}, {"consumer": 1}]),
    "cross-trainer, 256 MiB cache": ({"cache_bytes": 256 << 20}, [{"trainer": "only"}]),
}


class Field(contextlib.ExitStack):
    """The contenders for one size of batch, each in processes of its own."""

    def __init__(self, settings, nbytes, unit):
        super().__init__()
        self.settings, self.nbytes, self.unit = settings, nbytes, unit
        self.loops = str(compile_c(HERE / "feed" / "loops.c", "-shared", "-fPIC"))
        self.turns, self.notes = {}, []

    def start(self, *arguments):
        return self.enter_context(Process(*arguments))

    def enter(self, name, consumers, pids, lead_in, count):
        pids = [*pids, *(consumer.pid for consumer in consumers)]

        def turn():
            before = cpu_seconds(*pids)
            with awake(*pids):
                for consumer in consumers:
                    consumer.start("turn", lead_in, count)
                starts, ends = zip(*[consumer.result() for consumer in consumers], strict=True)
            rate = count * len(consumers) / (max(ends) - min(starts))
            value = rate * self.nbytes / 1e9 if self.unit == "GB/s" else rate
            moved = (lead_in + count) * len(consumers) * self.nbytes
            return Sample(value, cpu_seconds(*pids) - before, moved)

        self.turns[name] = turn

    def enter_podlink(self, modes, lead_in, count, shared=False, fabrics=FABRICS):
        worker = self.start(contenders.Worker, self.nbytes, self.loops, shared)
        for mode in modes:
            for fabric in fabrics:
                name = f"{mode} {fabric}"
                if mode == IN_C:
                    where = (self.nbytes, fabric, name, worker.call("serve_from_c", name))
                    trainers = [self.start(contenders.TrainerInC, *where, self.loops)]
                else:
                    serving, readers = MODES[mode]
                    where = (self.nbytes, fabric, name, worker.call("serve", name, serving))
                    trainers = [
                        self.start(contenders.Trainer, *where, reading, len(readers))
                        for reading in readers
                    ]
                label = f"podlink {fabric}{SHARED * shared}"
                self.enter((mode, label), trainers, [worker.pid], lead_in, count // len(trainers))

    def can_run(self, module):
        if reason := self.settings.why_not(module):
            self.notes.append(f"no {module}: {reason}")
        return not reason

    def enter_tf(self, lead_in, count):
        if self.can_run("tensorflow"):
            servers = self.start(contenders.TfServers)
            trainer = self.start(contenders.TfTrainer, self.nbytes, servers.call("target"))
            self.enter(TF, [trainer], [servers.pid], lead_in, count)

    def enter_dataloaders(self, lead_in, count):
        for name, workers in LOADERS.items() if self.can_run("torch") else ():
            trainer = self.start(contenders.DataLoaderTrainer, self.nbytes, workers)
            pids = trainer.call("pids")
            self.callback(trainer.call, "stop")
            self.callback(thaw, trainer.pid, *pids)  # runs first
            self.enter(name, [trainer], pids, lead_in, count)

    def enter_memcpy(self, count):
        copier = self.start(contenders.Memcpy, self.nbytes, self.loops)
        for name, threads in ((MEMCPY, 2), (ONE_MEMCPY, 1)):

            def turn(threads=threads):
                before = cpu_seconds(copier.pid)
                start, end = copier.call("turn", threads, count)
                moved = count * self.nbytes
                return Sample(moved / (end - start) / 1e9, cpu_seconds(copier.pid) - before, moved)

            self.turns[name] = turn

    def rows(self, size, modes, targets):
        """Every mode meets the same turns of the others. tf.data service is in its plain mode."""
        samples = take_turns(self.turns, self.settings.turns)
        others = {name: taken for name, taken in samples.items() if isinstance(name, str)}
        for mode in modes:
            ours = {key[1]: taken for key, taken in samples.items() if key[0] == mode}
            yield summarize(work(size, mode), self.unit, ours | others, targets(mode), self.notes)


def work(size, mode):
    return f"Feed, {size}, {mode}"


def large_targets(mode):
    if mode == IN_C:
        return [Target("podlink shm", MEMCPY)]
    return [
        Target("podlink shm", MEMCPY, at_least=0.6),
        Target("podlink shm", ONE_MEMCPY),
        Target("podlink shm", TF, at_least=8),
        Target("podlink tcp", TF, at_least=3),
        Target("podlink shm", list(LOADERS), at_least=2),
        *(Target(f"podlink {fabric}{SHARED}", TF) for fabric in FABRICS),
    ]


def small_targets(mode):
    at_least = 100 if mode == FIRST_COME else None
    return [Target(f"podlink {fabric}", TF, at_least) for fabric in FABRICS]


def run(settings):
    if modes := [mode for mode in (*MODES, IN_C) if settings.wants(work("4 MiB", mode))]:
        with Field(settings, 4 << 20, "GB/s") as field:
            field.enter_podlink(modes, 64, 256)
            field.enter_podlink([mode for mode in modes if mode != IN_C], 64, 256, shared=True)
            field.enter_tf(64, 256)
            field.enter_dataloaders(8, 64)
            field.enter_memcpy(256)
            yield from field.rows("4 MiB", modes, large_targets)
    if modes := [mode for mode in (*MODES, IN_C) if settings.wants(work("1 KiB", mode))]:
        with Field(settings, 1 << 10, "elements/s") as field:
            field.enter_podlink(modes, 8_000, 100_000)
            field.enter_tf(200, 1_500)
            yield from field.rows("1 KiB", modes, small_targets)
