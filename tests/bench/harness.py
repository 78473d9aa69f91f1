"""What the suites share: contenders that take turns, ratios, helper processes and C programs.

A suite is a module `suite_NAME.py` whose `run(settings)` yields Rows. A C program `NAME.c` with no
such module is a suite too; see `rows_of_program`.
"""

import contextlib
import ctypes
import dataclasses
import importlib.util
import json
import multiprocessing
import os
import shlex
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
OUT = ROOT / "out" / "bench"


@dataclasses.dataclass(frozen=True)
class Settings:
    quick: bool = False
    trace: Path | None = None
    only: str = ""
    # Why the peers must not run, or None inside a network namespace that has only loopback.
    exposed: str | None = None

    @property
    def turns(self) -> int:
        return 3 if self.quick else 15

    def wants(self, work: str) -> bool:
        return self.only.lower() in work.lower()

    def why_not(self, module: str) -> str | None:
        """Why a peer cannot run here, or None if it can. Put the reason in the row's notes."""
        if importlib.util.find_spec(module) is None:
            return f"{module} is not installed"
        return self.exposed


@dataclasses.dataclass(frozen=True)
class Sample:
    """One turn of one contender. CPU time is that of all its processes together."""

    value: float
    cpu_seconds: float = 0.0
    nbytes: int = 0


@dataclasses.dataclass(frozen=True)
class Target:
    """A ratio to report: `of` over the best of `against` that ran. Bounds are optional."""

    of: str
    against: str | Sequence[str]
    at_least: float | None = None
    at_most: float | None = None


@dataclasses.dataclass
class Figure:
    median: float
    p25: float
    p75: float
    cpu_seconds_per_gb: float | None = None

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Figure":
        p25, median, p75 = np.percentile([sample.value for sample in samples], [25, 50, 75])
        gigabytes = sum(sample.nbytes for sample in samples) / 1e9
        cpu = sum(sample.cpu_seconds for sample in samples) / gigabytes if gigabytes else None
        return cls(float(median), float(p25), float(p75), cpu)


@dataclasses.dataclass
class Ratio:
    """With no `against`, the value is the contender's own figure, in the row's unit."""

    of: str
    against: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


@dataclasses.dataclass
class Row:
    """One piece of work. In a unit that ends in "/s" more is better, and otherwise less."""

    work: str
    unit: str
    figures: dict[str, Figure]
    ratios: list[Ratio] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


def take_turns(contenders: Mapping[str, Callable[[], object]], turns: int) -> dict[str, list]:
    """Warms each contender up once, then runs them in turn, so that drift hits all alike."""
    for contender in contenders.values():
        contender()
    results = {name: [] for name in contenders}
    for _ in range(turns):
        for name, contender in contenders.items():
            results[name].append(contender())
    return results


def summarize(
    work: str,
    unit: str,
    samples: Mapping[str, Sequence[Sample]],
    targets: Iterable[Target] = (),
    notes: Iterable[str] = (),
) -> Row:
    """Each ratio is the median of the ratios within a turn. With no `against` it is a bound."""
    row = Row(work, unit, {name: Figure.of(s) for name, s in samples.items()}, notes=list(notes))
    best = max if unit.endswith("/s") else min
    for target in targets:
        named = [target.against] if isinstance(target.against, str) else target.against
        rivals = [name for name in named if name in samples]
        if target.of not in samples or (target.against and not rivals):
            continue
        rival, value = "", row.figures[target.of].median
        if rivals:
            rival = best(rivals, key=lambda name: row.figures[name].median)
            pairs = zip(samples[target.of], samples[rival], strict=True)
            value = float(np.median([ours.value / theirs.value for ours, theirs in pairs]))
        row.ratios.append(Ratio(target.of, rival, value, target.at_least, target.at_most))
    return row


def compare(
    settings: Settings,
    work: str,
    unit: str,
    contenders: Mapping[str, Callable[[], Sample]],
    targets: Iterable[Target] = (),
    notes: Iterable[str] = (),
) -> Row:
    """Runs contenders in turn. Each times itself, and checks its bytes outside the timed part."""
    return summarize(work, unit, take_turns(contenders, settings.turns), targets, notes)


def cpu_seconds(*pids: int) -> float:
    """The CPU time that these processes have used so far, over all their threads."""
    # This is the clock that clock_getcpuclockid gives.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def freeze(*pids: int) -> None:
    """Stops a contender between its turns, where it might spin or work ahead."""
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)


def thaw(*pids: int) -> None:
    for pid in pids:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def awake(*pids: int) -> Iterator[None]:
    thaw(*pids)
    try:
        yield
    finally:
        freeze(*pids)


class Process:
    """An object in a process of its own: `Process(Class, *arguments).call("method", ...)`.

    `environment` is set before that process starts. A `forked` one shares the modules that this
    one has imported. Use it as a context manager.
    """

    def __init__(
        self,
        kind: type,
        *arguments: object,
        environment: Mapping[str, str] = {},
        forked: bool = False,
    ) -> None:
        context = multiprocessing.get_context("fork" if forked else "spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, kind, arguments))
        before = dict(os.environ)
        os.environ.update(environment)
        try:
            self._process.start()
        finally:
            os.environ.clear()
            os.environ.update(before)
        far_end.close()
        self.pid = self._process.pid
        try:
            self.result()
        except BaseException:
            self.close()
            raise

    def start(self, method: str, *arguments: object) -> None:
        self._pipe.send((method, arguments))

    def result(self, timeout: float = 300.0):
        if not self._pipe.poll(timeout):
            raise RuntimeError(f"process {self.pid} has not answered for {timeout} s")
        try:
            value, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"process {self.pid} died") from None
        if failure:
            raise RuntimeError(failure)
        return value

    def call(self, method: str, *arguments: object):
        self.start(method, *arguments)
        return self.result()

    def close(self) -> None:
        self._process.kill()  # some peers hang or crash in their own clean-up
        self._process.join()
        self._pipe.close()

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _serve(pipe, kind: type, arguments: tuple) -> None:
    set_parent_death_signal = 1  # a frozen process would not notice its closed pipe
    ctypes.CDLL(None).prctl(set_parent_death_signal, ctypes.c_ulong(signal.SIGKILL))
    try:
        served = kind(*arguments)
    except Exception:
        pipe.send((None, traceback.format_exc()))
        return
    pipe.send((None, None))
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send((getattr(served, method)(*arguments), None))
            except Exception:
                pipe.send((None, traceback.format_exc()))


def compile_c(source: Path, *flags: str) -> Path:
    """Builds a C file against the library, and returns the result."""
    OUT.mkdir(parents=True, exist_ok=True)
    built, libraries = OUT / source.stem, ROOT / "out"
    compiler = shlex.split(os.environ.get("CC", "cc"))
    options = ["-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread"]
    link = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-Wl,--as-needed", "-lpodlink", "-ldl"]
    files = [f"-I{ROOT / 'include'}", str(source), "-o", str(built)]
    subprocess.run([*compiler, *options, *files, *flags, *link], check=True)
    return built


def rows_of_program(program: Path, *arguments: str) -> Iterator[Row]:
    """Runs a program that interleaves its own cases, and prints one JSON object for each.

    An object has `name`, `median_ns`, `p25_ns` and `p75_ns`. It may add `baseline`, the name of
    another case, with the `ratio` to that and a `target` that the ratio must not exceed.
    """
    output = subprocess.run([program, *arguments], check=True, stdout=subprocess.PIPE, text=True)
    cases = {case["name"]: case for case in map(json.loads, output.stdout.splitlines())}
    baselines = {case.get("baseline") for case in cases.values()}

    def figure(name: str) -> Figure:
        return Figure(*(cases[name][key] for key in ("median_ns", "p25_ns", "p75_ns")))

    for name, case in cases.items():
        row = Row(name, "ns", {"podlink": figure(name)})
        if baseline := case.get("baseline"):
            row.figures[baseline] = figure(baseline)
            row.ratios.append(Ratio("podlink", baseline, case["ratio"], at_most=case.get("target")))
        if baseline or name not in baselines:
            yield row
