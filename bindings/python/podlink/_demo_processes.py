"""The demo's child processes. Each runs a generator, and its parent collects what that yields."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from podlink.errors import Code, Error

SPAWN = multiprocessing.get_context("spawn")


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(pipe: Any, role: Callable[..., Iterator[object]], *arguments: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C, and ends this process
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        for result in role(*arguments):
            pipe.send(result)
    except Error as error:
        pipe.send(error)


@contextlib.contextmanager
def _one_thread_for_matrices() -> Iterator[None]:
    """For new processes. NumPy's threads spin, which stalls processes that share their cores."""
    before = dict(os.environ)
    names = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    os.environ.update(dict.fromkeys(names, "1"))
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]
        os.environ.update(before)


class Child:
    def __init__(self, role: Callable[..., Iterator[object]], *arguments: object) -> None:
        self.pipe, far_end = SPAWN.Pipe(duplex=False)
        self.process = SPAWN.Process(target=_run, args=(far_end, role, *arguments))
        with _one_thread_for_matrices():
            self.process.start()
        far_end.close()

    def close(self) -> None:
        """Sends SIGKILL, unless it has ended."""
        self.process.kill()
        self.process.join()
        self.pipe.close()


def exit_codes(children: Sequence[Child], timeout: float) -> list[int | None]:
    """Waits until one has ended, and returns the codes of those that have."""
    ready = multiprocessing.connection.wait([c.process.sentinel for c in children], timeout)
    ended = [child.process for child in children if child.process.sentinel in ready]
    for process in ended:
        process.join()
    return [process.exitcode for process in ended]


def gather(children: Sequence[Child]) -> list[Any]:
    """The next result of each. One that fails is noticed even while the others wait for it."""
    results = {}
    waiting: dict[Any, Child] = {child.pipe: child for child in children}
    while waiting:
        child = waiting.pop(multiprocessing.connection.wait(waiting)[0])
        try:
            results[child] = child.pipe.recv()
        except EOFError:
            raise Error(Code.UNAVAILABLE, f"process {child.process.pid} died") from None
        if isinstance(results[child], Error):
            raise results[child]
    return [results[child] for child in children]
