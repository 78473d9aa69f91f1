"""Keeps the engines inside a namespace, and lets vLLM run on a CPU, here and in its servers."""

import os
import signal
import sys
from pathlib import Path

import pytest
from helpers import ROOT
from servers import SETTINGS, is_isolated

_PLUGIN = str(Path(__file__).with_name("plugin"))

if not is_isolated():
    pytest.exit("run `make test-serving`, or pytest through tests/frameworks/isolated.py", 4)

os.environ.update(
    SETTINGS,
    PYTHONPATH=os.pathsep.join([_PLUGIN, os.environ["PYTHONPATH"]]),
    TORCH_COMPILE_DISABLE="1",  # even an eager instance would run a C++ compiler, for minutes
    VLLM_CACHE_ROOT=str(ROOT / "out" / "vllm-cache"),
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
sys.dont_write_bytecode = False
sys.path += [_PLUGIN, str(ROOT / "tests" / "faults")]
