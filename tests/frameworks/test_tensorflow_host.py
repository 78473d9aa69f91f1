import pytest
from cpp_host import build_and_run, wheel


@pytest.mark.timeout(900)
def test_cpp_classes_share_a_program_with_tensorflow(tmp_path):
    tensorflow = wheel("tensorflow")
    flags = ["-DNDEBUG", "-DEIGEN_MAX_ALIGN_BYTES=64", "-isystem", tensorflow / "include"]
    flags += ["-Wno-deprecated-declarations"]  # TensorFlow says that of its own macros
    sources = ["tensorflow_host.cc", "tensorflow_ported.cc"]
    build_and_run(tmp_path, sources, flags, [tensorflow / "libtensorflow_framework.so.2"])
