"""Starts a loader's worker processes, and replaces those that die.

With fork, the trainer forks one template, which forks the workers. A replacement so gets the data
set as the first worker did, whatever the trainer has done since. With the other start methods a
thread of the trainer starts the workers itself, since forking may be what the user must avoid.

A child reports to its parent in JSON, on a pipe. Anything that comes the other way means "stop".
"""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import json
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from podlink._ffi.forking import spare_copy
from podlink._ffi.threads import Thread, unblock_signals

# {"worker": id, "address": "host:port"} or {"failure": text}
Report = dict[str, Any]

# How long a worker that is told to stop may take over its current batch, as in torch.
STOP_SECONDS = 5.0
_MOST_FAILED_STARTS = 3
_POLL_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1


class Parent:
    """A child's view of the process that started it."""

    def __init__(self, pipe: Connection, pid: int | None) -> None:
        self.pipe = pipe
        self._pid = pid or os.getppid()

    def report(self, report: Report) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send_bytes(json.dumps(report).encode())

    def is_gone(self) -> bool:
        """The pipe does not show this while another of the parent's children has inherited it."""
        return os.getppid() != self._pid

    def wait_for_stop(self) -> None:
        while not (self.pipe.poll(_POLL_SECONDS) or self.is_gone()):
            pass


Main = Callable[[Parent], None]


@dataclasses.dataclass
class _Child:
    process: Any
    pipe: Connection
    has_reported: bool = False


def _enter(
    main: Main, parent: int | None, pipe: Connection, parents_end: Connection | None
) -> None:
    if parents_end is not None:
        parents_end.close()
    # Ctrl-C reaches the whole group, and is the trainer's to act on. Unlike SIG_IGN, a handler
    # does not pass to the programs that a data set runs.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    main(Parent(pipe, parent))


class _Family:
    """The children of one process."""

    def __init__(self, context: Any, mains: list[Main], report: Callable[[Report], None]) -> None:
        self._context, self._mains, self._report = context, mains, report
        self._children: dict[int, _Child] = {}
        self._failed_starts = [0] * len(mains)

    def start(self) -> None:
        for number in range(len(self._mains)):
            self._start(number)

    def _start(self, number: int) -> None:
        ours, theirs = self._context.Pipe()
        method = self._context.get_start_method()
        inherited = ours if method == "fork" else None
        # A child that asked for its parent might be too late, and get the one that adopted it.
        parent = None if method == "forkserver" else os.getpid()
        process = self._context.Process(
            target=_enter, args=(self._mains[number], parent, theirs, inherited), daemon=True
        )
        with theirs:
            process.start()
        self._children[number] = _Child(process, ours)

    def tend(self, stop: Connection, is_orphan: Callable[[], bool] = bool) -> None:
        """Passes reports on and replaces the dead, until `stop` can be read."""
        try:
            while not is_orphan():
                pipes = [child.pipe for child in self._children.values()]
                if stop in wait([stop, *pipes], _POLL_SECONDS):
                    return
                for number in list(self._children):
                    self._check(number)
        except Exception as error:
            self._report({"failure": f"a DataLoader worker could not be replaced: {error}"})
            wait([stop], STOP_SECONDS)

    def _check(self, number: int) -> None:
        child = self._children[number]
        try:
            while child.pipe.poll():
                self._report(json.loads(child.pipe.recv_bytes()))
                child.has_reported = True
            if child.process.is_alive():
                return
        except (EOFError, OSError):
            pass
        _end(self._children.pop(number), _POLL_SECONDS)
        self._failed_starts[number] = 0 if child.has_reported else self._failed_starts[number] + 1
        if self._failed_starts[number] < _MOST_FAILED_STARTS:
            self._start(number)
            return
        self._report(
            {
                "failure": f"DataLoader worker (pid {child.process.pid}) exited unexpectedly as it"
                f" started, {_MOST_FAILED_STARTS} times in a row: {_fate(child.process.exitcode)}"
            }
        )

    def stop(self, patience: float) -> None:
        for child in self._children.values():
            with contextlib.suppress(OSError):
                child.pipe.send_bytes(b"")
        deadline = time.monotonic() + patience
        while self._children:
            _end(self._children.popitem()[1], max(0.0, deadline - time.monotonic()))


def _end(child: _Child, patience: float) -> None:
    child.process.join(patience)
    child.process.kill()
    child.process.join()
    child.pipe.close()


def _fate(exit_code: int | None) -> str:
    if exit_code is not None and exit_code < 0:
        return f"killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exit status {exit_code}"


def _template(mains: list[Main], parent: Parent) -> None:
    multiprocessing.current_process().daemon = False  # a daemon may have no children
    gc.freeze()  # or each worker's collector would copy the pages of the trainer's objects
    bound: list[Main] = [functools.partial(_die_with_parent, main) for main in mains]
    family = _Family(multiprocessing.get_context("fork"), bound, parent.report)
    try:
        family.start()
        family.tend(parent.pipe, parent.is_gone)
    finally:
        family.stop(0.0 if parent.is_gone() else STOP_SECONDS)


def _die_with_parent(main: Main, parent: Parent) -> None:
    multiprocessing.current_process().daemon = True
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if not parent.is_gone():
        main(parent)


class Processes:
    """Starts a process for each of `mains`."""

    def __init__(self, context: Any, mains: list[Main], report: Callable[[Report], None]) -> None:
        if context.get_start_method() == "fork":
            spare_copy()
            mains = [functools.partial(_template, mains)]
        self._family = _Family(context, mains, report)
        self._stop, self._stopper = multiprocessing.Pipe(duplex=False)
        self._thread = Thread("loader", self._run)
        try:
            self._family.start()
        except BaseException:
            self._family.stop(0.0)
            raise

    def tend(self) -> None:
        """From here on, a thread replaces those that die and calls `report`."""
        self._thread.start()

    def _run(self) -> None:
        unblock_signals()  # replacements inherit the mask
        try:
            self._family.tend(self._stop)
        finally:
            self._family.stop(STOP_SECONDS + 1)

    def close(self) -> None:
        self._stopper.send_bytes(b"")
        if self._thread.ident is None:
            self._family.stop(0.0)
        elif self._thread is not threading.current_thread():  # as it may be for the collector
            self._thread.join()
