"""The prefill and decode example, with distilgpt2."""

import re
import sys

import pytest
from helpers import EXAMPLES, run

EXAMPLE = EXAMPLES / "prefill_decode.py"

pytestmark = pytest.mark.timeout(900)


def run_example(*arguments):
    output = run(sys.executable, EXAMPLE, *arguments)
    assert output.count("equal to a one-process run") == 2, output
    return output


def test_tokens_equal_those_of_one_process():
    assert run_example().count("over shm") == 2


def test_tokens_are_the_same_when_the_connection_is_cut_in_mid_pull():
    output = run_example("--cut")
    cuts = re.findall(r"cut the connection with (\d+) of (\d+) blocks", output)
    assert len(cuts) == 2 and all(0 < int(arrived) < int(total) for arrived, total in cuts), output
    assert int(re.search(r"calls sent again: (\d+)", output)[1]) >= 2
