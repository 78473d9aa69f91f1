"""The example for plain ctypes works without the package, and agrees with the headers."""

import ctypes
import os
import runpy
import signal
import subprocess
import sys

import c_abi
import manual
import pytest
from c_headers import FUNCTIONS, mismatch
from helpers import ROOT, TIMEOUT, Script, run, run_script, unused_address

from podlink._ffi.native import library_path

PATH = ROOT / "bindings/ctypes/examples/core_calls.py"
# Python then finds nothing but its standard library.
BARE = ("-I", "-S")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(PATH))


def test_it_makes_the_four_core_calls():
    *lines, failure = run(sys.executable, *BARE, PATH, library_path()).splitlines()
    assert lines == [
        "QueueRequest: the first, so compute it",
        "QueueRequest: a duplicate",
        "OnRequestFinished: [4, 2]",
        "OnRequestFinished: [4, 2]",
        "TaskRunnerGetNext: [0, 0]",
        "PodlinkTaskRunnerGetNextWithin: [1, 1]",
        "PodlinkTaskRunnerGetNextWithin: [2, 4]",
        "HandleLinkReq: link gave 0, and its entry 0",
        "HandleLinkReq: unlink gave 0, and its entry 0",
    ]
    assert failure.startswith("PodlinkHandleLinkReq: 7, entry 0, unlink from cluster 101 at")
    assert failure.endswith("there is no such link")


def test_the_pages_program_runs():
    [(_, program)] = manual.blocks(ROOT / "docs/ctypes.md", "py")
    run_script(program, flags=BARE, env={"LD_LIBRARY_PATH": os.path.dirname(library_path())})


def test_its_signatures_are_those_of_the_headers(example):
    functions = {function.name: function for function in FUNCTIONS}
    for name, types in example["SIGNATURES"].items():
        pairs = zip(types, (functions[name].result, *functions[name].parameters), strict=True)
        wrong = [p.type for ctype, p in pairs if mismatch(ctype, p)]
        assert wrong == (["PodlinkNodeOptions"] if name == "PodlinkNodeCreate" else []), name


def test_its_fields_lie_where_the_headers_put_them(example):
    facts = c_abi.describe()
    for name in (
        "Error",
        "Bytes",
        "Tensor",
        "Batch",
        "BatchList",
        "NodeOptions",
        "GetElementResult",
    ):
        for field, ctype in example[name]._fields_:
            if field not in ("kind", "bits"):  # the two halves of `dtype`
                place = f"{getattr(example[name], field).offset} +{ctypes.sizeof(ctype)},"
                assert facts[f"field Podlink{name}.{field}"].startswith(place), (name, field)


# Each says when it is about to wait for what never comes.
WAITS = {
    "an element": """
with created(library().PodlinkSourceCreate, -2) as source:
    with created(library().TaskRunnerCreate, None, None, source) as runner:
        print("waiting", flush=True)
        wait_for_next(runner)
""",
    "a link": """
def link_request(operation, remote_id, _, pack=link_request):
    print("waiting", flush=True)
    request = pack(operation, remote_id, sys.argv[3])
    return request[:8] + struct.pack("<Q", 2**62) + request[16:]
link_two_nodes()
""",
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(wait):
    start = """
import sys
__name__ = "example"
exec(open(sys.argv[2]).read())
"""
    with unused_address() as address:
        child = Script(start + WAITS[wait], library_path(), PATH, address, flags=BARE)
        try:
            assert child.read_line() == "waiting"
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(0.2)
            child.send_signal(signal.SIGINT)
            assert child.wait(TIMEOUT) == -signal.SIGINT
        finally:
            child.close()
