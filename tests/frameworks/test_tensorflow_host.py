import pytest
from cpp_host import COMPILER, HEADERS, build_and_run, wheel
from helpers import run


def test_podlink_hpp_includes_all_but_the_optional_headers():
    used = run(*COMPILER, "-MM", "-xc++", HEADERS / "podlink.hpp").split()
    left_out = sorted(header.name for header in HEADERS.iterdir() if str(header) not in used)
    datasets = ["dataset.hpp", "dataset_serving.hpp", "dataset_tasks.hpp"]
    assert left_out == ["absl.hpp", *datasets, "tensorflow.hpp", "torch.hpp"]


def test_the_abseil_header_stands_alone_and_needs_no_exceptions():
    flags = ["-isystem", wheel("tensorflow") / "include", "-fno-exceptions", "-fsyntax-only"]
    run(*COMPILER, *flags, "-xc++", HEADERS / "absl.hpp")


@pytest.mark.timeout(900)
def test_cpp_classes_share_a_program_with_tensorflow(tmp_path):
    tensorflow = wheel("tensorflow")
    flags = ["-DNDEBUG", "-DEIGEN_MAX_ALIGN_BYTES=64", "-isystem", tensorflow / "include"]
    flags += ["-Wno-deprecated-declarations"]  # TensorFlow says that of its own macros
    sources = ["tensorflow_host.cc", "tensorflow_ported.cc"]
    build_and_run(tmp_path, sources, flags, [tensorflow / "libtensorflow_framework.so.2"])
