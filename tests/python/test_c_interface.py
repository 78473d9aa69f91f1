"""Holds for every function that the headers declare, whichever part it belongs to."""

import ctypes
import gc
import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
from c_headers import FUNCTIONS, HEADERS, INCLUDE, mismatch
from helpers import capture

import podlink
from podlink._ffi import native


def test_the_library_exports_what_the_headers_declare_and_nothing_else():
    listing = subprocess.check_output(
        ["nm", "-D", "--defined-only", native.library_path()], text=True
    )
    exported = sorted(line.split()[-1] for line in listing.splitlines())
    assert exported == sorted(function.name for function in FUNCTIONS)
    assert {"QueueRequest", "OnRequestFinished", "HandleLinkReq", "TaskRunnerGetNext"} < {*exported}


def test_the_library_has_its_soname_and_the_packages_version():
    assert "[libpodlink.so.0]" in subprocess.check_output(
        ["readelf", "-d", native.library_path()], text=True
    )
    assert native.raw_function("PodlinkVersion", ctypes.c_char_p)().decode() == podlink.__version__


def test_podlink_h_includes_every_part():
    umbrella = (INCLUDE / "podlink" / "podlink.h").read_text()
    assert [h.name for h in HEADERS if f'"podlink/{h.name}"' not in umbrella] == ["podlink.h"]


def test_pythons_declarations_agree_with_the_headers():
    for module in pkgutil.walk_packages(podlink.__path__, "podlink."):
        if "function(" in Path(module.module_finder.find_spec(module.name).origin).read_text():
            importlib.import_module(module.name)
    functions = {function.name: function for function in FUNCTIONS}
    declarations = [value for value in gc.get_objects() if type(value) is native.Declaration]
    assert declarations
    for declared in declarations:
        function = functions[declared.name]
        assert len(declared.arguments) == len(function.parameters), function.name
        pairs = zip(
            (declared.result, *declared.arguments),
            (function.result, *function.parameters),
            strict=True,
        )
        assert [p.name for ctype, p in pairs if mismatch(ctype, p)] == [], function.name


@pytest.mark.parametrize(
    "way",
    [
        "null_pointers",
        "extreme_numbers",
        "bad_handles",
        "double_release",
        "short_struct_size",
        "first_fields",
        "fields_of_arrays",
        "close_racing_with_use",
        "readers_that_are_passes",
        "forked_child",
    ],
)
def test_every_function_survives(way):
    script = Path(__file__).with_name("c_misuse.py")
    done = capture(sys.executable, script, way, timeout=240)
    calls = done.stdout.splitlines()
    assert calls, done.stderr
    assert done.returncode == 0, f"in {calls[-1]}:\n{done.stderr[:4000]}"
