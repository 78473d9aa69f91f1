import importlib.util
import os
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT

from podlink._ffi.native import library_path


@pytest.mark.timeout(900)
def test_cpp_classes_share_a_program_with_tensorflow(tmp_path):
    tensorflow = Path(importlib.util.find_spec("tensorflow").origin).parent
    program = tmp_path / "host"
    compile_ = [
        os.environ.get("CXX", "c++"),
        "-std=c++17",
        "-DNDEBUG",
        "-DEIGEN_MAX_ALIGN_BYTES=64",
    ]
    compile_ += [f"-I{ROOT}/include", f"-I{ROOT}/bindings/cpp/include"]
    compile_ += ["-isystem", tensorflow / "include", ROOT / "bindings/cpp/tests/tensorflow_host.cc"]
    for library in (Path(library_path()), tensorflow / "libtensorflow_framework.so.2"):
        compile_ += [library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run([*compile_, "-o", program, "-MMD", "-MF", tmp_path / "used"], check=True)
    used = (tmp_path / "used").read_text()
    headers = [*ROOT.glob("include/podlink/*"), *ROOT.glob("bindings/cpp/include/podlink/*")]
    assert [h.name for h in headers if f"podlink/{h.name} " not in used.replace("\n", " ")] == []
    assert subprocess.check_output([program], timeout=120) == b"OK\n2.5 shared\n2.5 fed\n"
