"""The example whose executor is ONNX Runtime."""

import runpy
import subprocess
import sys

import numpy as np
import onnx.parser
import pytest
from helpers import EXAMPLES

import podlink
from podlink import Code

EXAMPLE = EXAMPLES / "onnx_executor.py"

COUNTER = """
<ir_version: 8, opset_import: ["" : 17]>
counter (int64 turns, bool go, float start) => (float total) {
    total = Loop(turns, go, start)
    <body = turn (int64 i, bool going, float before) => (bool on, float after) {
        on = Identity(going)
        after = Add(before, start)
    }>
}"""


@pytest.mark.parametrize("fabric", ["shm", "tcp"])
def test_results_through_a_remote_master_equal_a_direct_run(fabric):
    printed = subprocess.check_output([sys.executable, EXAMPLE, fabric], text=True, timeout=240)
    assert printed.count("the remote step equals the direct run") == 3


def test_mistakes_get_their_codes_and_a_limit_stops_the_runtime():
    client = podlink.Master(executor=runpy.run_path(EXAMPLE)["OnnxExecutor"]()).client()
    session = client.create_session(onnx.parser.parse_model(COUNTER).SerializeToString())

    def count(turns, fetch="total", **options):
        feeds = {"turns": np.array(turns), "go": np.array(True), "start": np.array(1, np.float32)}
        return client.run_step(session, feeds, fetch, **options)[fetch]

    for code, call in (
        (Code.INVALID_ARGUMENT, lambda: client.create_session(b"junk")),
        (Code.NOT_FOUND, lambda: count(1, "nowhere")),
        (Code.DEADLINE_EXCEEDED, lambda: count(2**62, timeout=0.2)),
    ):
        with pytest.raises(podlink.Error) as raised:
            call()
        assert raised.value.code == code
    assert count(4) == 5
