"""Objects in processes of their own, which can be frozen and killed."""

import contextlib
import multiprocessing
import os
import signal
import threading
import traceback
from pathlib import Path

from helpers import TIMEOUT, eventually

import podlink

# Importing podlink loads no library, so a child can be forked from a process that has done it.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["numpy", "podlink", "pytest"])


class Process:
    """Makes `kind(*arguments, **options)` in a new process, and calls its methods.

    If the object has a method `main`, that gets the main thread, and calls run on another.
    """

    context = CONTEXT

    def __init__(self, kind, *arguments, **options):
        self._turn = threading.Lock()
        self._pipe, far_end = self.context.Pipe()
        self._process = self.context.Process(
            target=_obey, args=(far_end, kind, arguments, options), daemon=True
        )
        self._process.start()
        far_end.close()
        self.pid = self._process.pid
        try:
            self.result()
        except BaseException:
            self.kill()
            raise

    def start(self, method, *arguments, **options):
        self._pipe.send((method, arguments, options))

    def result(self):
        if not self._pipe.poll(TIMEOUT):
            raise TimeoutError(f"process {self.pid} has not answered for {TIMEOUT} s")
        value, failure = self._pipe.recv()
        if failure:
            raise failure
        return value

    def call(self, method, *arguments, **options):
        with self._turn:
            self.start(method, *arguments, **options)
            return self.result()

    def signal(self, number):
        if self._process.is_alive():
            os.kill(self.pid, number)

    def freeze(self):
        self.signal(signal.SIGSTOP)
        eventually(lambda: status_of(self.pid)["State"].startswith("T"), "SIGSTOP")

    def thaw(self):
        self.signal(signal.SIGCONT)

    def join(self):
        """Waits for the process to end, and returns its exit code."""
        self._process.join(TIMEOUT)
        return self._process.exitcode

    def exit(self):
        """Lets the process end by itself, which it must do cleanly."""
        self._pipe.close()
        assert self.join() == 0

    def kill(self):
        self.signal(signal.SIGKILL)
        self._process.join()
        self._pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def status_of(pid):
    with open(f"/proc/{pid}/status") as lines:
        return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return not status_of(pid)["State"].startswith("Z")
    return False


def descendants(pid):
    children = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += map(int, listing.read_text().split())
    return {each for child in children for each in (child, *descendants(child))}


def _attempt(function, *arguments, **options):
    try:
        return function(*arguments, **options), None
    except (podlink.Error, OSError) as error:
        return None, error
    except Exception:
        return None, RuntimeError(traceback.format_exc())


def _obey(pipe, kind, arguments, options):
    target, failure = _attempt(kind, *arguments, **options)

    def answer():
        with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
            pipe.send((None, failure))
            while True:
                method, arguments, options = pipe.recv()
                pipe.send(_attempt(getattr(target, method), *arguments, **options))

    def answer_and_exit():
        answer()
        os._exit(0)

    if hasattr(target, "main"):
        threading.Thread(target=answer_and_exit, daemon=True).start()
        target.main()
    else:
        answer()
