"""The prefill and decode example, with distilgpt2."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "bindings/python/examples/prefill_decode.py"

pytestmark = pytest.mark.timeout(900)


def run_example(*arguments):
    done = subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("equal to a one-process run") == 2, done.stdout
    return done.stdout


def test_tokens_equal_those_of_one_process():
    assert run_example().count("over shm") == 2


def test_tokens_are_the_same_when_the_connection_is_cut_in_mid_pull():
    output = run_example("--cut")
    cuts = re.findall(r"cut the connection with (\d+) of (\d+) blocks", output)
    assert len(cuts) == 2 and all(0 < int(arrived) < int(total) for arrived, total in cuts), output
    assert int(re.search(r"calls sent again: (\d+)", output)[1]) >= 2
