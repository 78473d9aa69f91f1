"""Each way of installing gives a package that works outside the checkout."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import capture
from installing import ENVIRONMENT, copy_checkout, run

import podlink

USE = """
import numpy, podlink
from podlink._ffi import native
with podlink.Node(listen="127.0.0.1:0", fabric="tcp") as worker, podlink.Node() as trainer:
    trainer.link(worker.address).check()
print(native.library_path())
"""

pytestmark = pytest.mark.timeout(900)


def pip_install(source, target):
    return [sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, source]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("source") / "pod link")


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """`build` makes the sdist, and then the wheel from that alone."""
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, checkout)
    [built] = dist.glob("*.whl")
    return built


def test_the_wheel_is_small_and_tagged_for_its_platform(wheel):
    assert wheel.name.startswith(f"podlink-{podlink.__version__}-py3-none-")
    assert wheel.stem.endswith(os.uname().machine)
    assert wheel.stat().st_size < 10_000_000
    assert {"podlink/libpodlink.so", "podlink/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    for python in [*pyenv.glob(f"{version}.*/bin/python"), shutil.which(f"python{version}")]:
        if python and capture(python, "-V").returncode == 0:
            return python
    pytest.skip(f"Python {version} is not installed")


@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_the_wheel_installs_without_go_or_a_compiler(wheel, version, tmp_path):
    run(find_python(version), "-m", "venv", tmp_path)
    programs = tmp_path / "bin"
    run(programs / "pip", "install", wheel, PATH=str(programs))
    assert run(programs / "python", "-c", USE).startswith(str(tmp_path))
    assert "works" in run(programs / "podlink", "doctor", "shm")


@pytest.mark.parametrize(
    "source", [Path.as_posix, lambda path: f"git+{path.as_uri()}"], ids=["path", "git"]
)
def test_installing_from_source(checkout, source, tmp_path):
    run(*pip_install(source(checkout), tmp_path))
    assert run(sys.executable, "-c", USE, PYTHONPATH=str(tmp_path)).startswith(str(tmp_path))


def test_a_missing_go_gives_a_plain_message(checkout, tmp_path):
    environment = ENVIRONMENT | {"GO": str(tmp_path / "go")}
    done = capture(*pip_install(checkout, tmp_path), env=environment)
    assert done.returncode != 0
    assert "building needs Go 1.26 or later" in done.stderr
    assert "Traceback" not in done.stderr
