"""The shared fixtures, and the PYTHONPATH of the processes that tests start."""

import concurrent.futures
import contextlib
import os
import signal

import pytest
from helpers import ROOT

import podlink

os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT / "bindings" / "python"), os.environ.get("PYTHONPATH")])
)
# A shell's background job ignores Ctrl-C, and so would the tests and their children.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture(params=["shm", "tcp"])
def fabric(request):
    return request.param


@pytest.fixture
def node():
    with podlink.Node() as opened:
        yield opened


@pytest.fixture
def background():
    """Runs a call on another thread, and returns its future. A call that hangs is left behind."""
    threads = concurrent.futures.ThreadPoolExecutor(8)
    yield threads.submit
    threads.shutdown(wait=False)
