"""Builds and runs a GoogleTest program that has both podlink and a framework in it."""

import importlib.util
import os
from pathlib import Path

from helpers import ROOT, link_flags, run

HEADERS = ROOT / "bindings/cpp/include/podlink"
COMPILER = [os.environ.get("CXX", "c++"), "-std=c++17", "-Wall", "-Wextra", "-Werror", "-pthread"]
COMPILER += [f"-I{ROOT}/include", f"-I{HEADERS.parent}"]


def wheel(name):
    return Path(importlib.util.find_spec(name).origin).parent


def build_and_run(folder, sources, flags, libraries):
    """Adds a file that is compiled without the framework's flags, and so without its headers."""
    tests = ROOT / "bindings/cpp/tests"
    run(*COMPILER, "-c", tests / "plain_file.cc", cwd=folder)
    linked = [*link_flags(), "-lgtest_main", "-lgtest"]
    for library in libraries:
        linked += [library, f"-Wl,-rpath,{library.parent}"]
    run(*COMPILER, *flags, "plain_file.o", *(tests / s for s in sources), *linked, cwd=folder)
    run(folder / "a.out", "--gtest_brief=1", timeout=240)
