"""Runs a command in a network namespace that has only loopback.

torchrun and Ray listen on every interface, and Ray may report its use.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_NO_NAMESPACE = 77
_SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "RAY_ADDRESS": "local",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
}


def run_python(*arguments, **environment):
    """Returns what Python printed. The test fails if it did, or is skipped with no namespace."""
    import pytest

    # A pipe would stay open for as long as any stray descendant lives.
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = subprocess.Popen(
            [sys.executable, __file__, *map(str, arguments)],
            env={**os.environ, **_SETTINGS, **environment},
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            process.wait()
        finally:
            _end_group(process)
            output, errors = _text_of(stdout), _text_of(stderr)
            print(output, errors)  # pytest shows this after a failure, and after a time-out too
    if process.returncode == _NO_NAMESPACE:
        pytest.skip(errors)
    assert process.returncode == 0
    return output


def _end_group(process):
    process.terminate()  # torchrun and Ray then end their own processes
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(30)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _text_of(file):
    file.seek(0)
    return file.read()


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "bench"))
    from run import isolate

    if reason := isolate():
        print(reason, file=sys.stderr)
        sys.exit(_NO_NAMESPACE)
    os.execv(sys.executable, [sys.executable, *(a for a in sys.argv[1:] if a != "--inside")])
