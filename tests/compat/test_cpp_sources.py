"""The first release's C++ programs compile against this checkout's headers."""

import os

import commits
import pytest
from conftest import RELEASE
from helpers import ROOT, run


@pytest.mark.timeout(900)
def test_the_released_examples_and_tests_compile():
    try:
        tree = commits.build(RELEASE) / "bindings/cpp"
    except commits.NoSuchCommit as error:
        pytest.skip(f"NOT TESTED against the release: {error}")
    sources = [*tree.glob("examples/*.cc"), *tree.glob("tests/*_test.cc")]
    assert len(sources) == 10
    flags = ["-std=c++17", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
    includes = [f"-I{ROOT}/include", f"-I{ROOT}/bindings/cpp/include"]
    run(os.environ.get("CXX", "c++"), *flags, *includes, *sources)
