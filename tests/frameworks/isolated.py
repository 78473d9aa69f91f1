"""Runs a command in a network namespace that has only loopback.

torchrun and Ray listen on every interface, and Ray may report its use.
"""

import contextlib
import os
import signal
import subprocess
import sys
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

    with subprocess.Popen(
        [sys.executable, __file__, *map(str, arguments)],
        env={**os.environ, **_SETTINGS, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate()
        finally:
            process.terminate()  # torchrun and Ray then end their own processes
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode == _NO_NAMESPACE:
        pytest.skip(errors)
    assert process.returncode == 0, output + errors
    return output


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "bench"))
    from run import isolate

    if reason := isolate():
        print(reason, file=sys.stderr)
        sys.exit(_NO_NAMESPACE)
    os.execv(sys.executable, [sys.executable, *(a for a in sys.argv[1:] if a != "--inside")])
