"""What the Python tests share: waiting, errors, child processes, addresses and nodes.

The shared fixtures are in conftest.py.
"""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import podlink
from podlink._ffi.native import library_path

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "bindings" / "python" / "examples"

# For a wait that should succeed. It only stops a hang, so it is ample on a busy machine.
TIMEOUT = 120


def eventually(condition, what="the condition", timeout=TIMEOUT):
    """Polls until condition() is true, and returns that value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.002)
    return result


def raises(code, match=None):
    """pytest.raises for a podlink.Error with that code."""
    return pytest.raises(podlink.Error, match=match, check=lambda error: error.code == code)


def error_of(call, *arguments, **options):
    """The podlink.Error that a call must raise."""
    with pytest.raises(podlink.Error) as caught:
        call(*arguments, **options)
    return caught.value


def capture(*command, **options):
    """Runs a command, and returns its exit code and text in a CompletedProcess."""
    return subprocess.run(command, capture_output=True, text=True, **options)


def run(*command, **options):
    """Runs a command that must succeed, and returns its output."""
    done = capture(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_script(source, *arguments, flags=(), timeout=TIMEOUT, **options):
    """Runs Python source that must succeed with nothing on stderr, and returns its output."""
    command = [sys.executable, *flags, "-c", source, *map(str, arguments)]
    done = capture(*command, timeout=timeout, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


class Script(subprocess.Popen):
    """Python source that runs beside the test, which talks to it in lines.

    Leaving `with` closes its input and waits for it. close() kills it.
    """

    def __init__(self, source, *arguments, flags=(), **options):
        command = [sys.executable, *flags, "-c", source, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__(command, **pipes, **options)

    def write_line(self, line):
        print(line, file=self.stdin, flush=True)

    def read_line(self):
        return self.stdout.readline().strip()

    @contextlib.contextmanager
    def frozen(self):
        self.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)
        yield
        self.send_signal(signal.SIGCONT)

    def close(self):
        with self:
            self.kill()


def link_flags():
    """What a compiler needs to link a program with the library under test."""
    return [library_path(), f"-Wl,-rpath,{os.path.dirname(library_path())}"]


def own_network():
    """The words that run a command in a new network namespace. Without one the test is skipped."""
    unshare = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user may not make a network namespace")
    return unshare


def free_port(host="127.0.0.1"):
    with socket.create_server((host, 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def unused_address():
    """An address that refuses connections. It stays bound, so that no other process takes it."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


@functools.cache
def hccl_standin():
    """Builds the stand-in for the vendor's library, and returns its path."""
    run("make", "-s", "standin", cwd=ROOT)
    return str(ROOT / "out" / "hccl" / "libhccd.so")


@contextlib.contextmanager
def linked_nodes(fabric="auto"):
    """A far node, a near one, and the near one's peer."""
    with podlink.Node(fabric=fabric) as far, podlink.Node(fabric=fabric) as near:
        yield far, near, near.link(far.address, TIMEOUT)


def counter(stats, name):
    """One counter from a node's statistics."""
    return stats["metrics"]["counters"].get(name, 0)
