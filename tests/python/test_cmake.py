"""Each way of using podlink from C and C++ builds programs outside the tree."""

import re
import shlex
import shutil
import sys

import pytest
from helpers import ROOT, capture
from installing import copy_checkout, run

from podlink import __version__ as VERSION

pytestmark = pytest.mark.timeout(900)


def configure_user(folder, **settings):
    shutil.copytree(ROOT / "tests/cmake", folder / "user")
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    return ["cmake", "-S", folder / "user", "-B", folder / "built", *defines]


def build_and_run(folder, programs=("use_c", "use_cpp"), **settings):
    run(*configure_user(folder, **settings))
    run("cmake", "--build", folder / "built", "--parallel", "2")
    assert [run(folder / "built" / name) for name in programs] == [VERSION] * len(programs)


def refusal(*command):
    done = capture(*command)
    assert done.returncode != 0
    return " ".join(done.stderr.split())


def changes(repository):
    return run("git", "status", "--porcelain", "--ignored", cwd=repository)


@pytest.fixture(scope="module")
def fetched(tmp_path_factory):
    """FetchContent's clone. The other ways build it too, as Go's cache knows cgo code by path."""
    folder = tmp_path_factory.mktemp("fetch")
    url = copy_checkout(folder / "origin").as_uri()
    build_and_run(folder, FETCH_URL=url, FETCH_TO=folder / "pod link")
    return folder / "pod link"


@pytest.fixture(scope="module")
def prefix(fetched, tmp_path_factory):
    """An installation that has moved, and whose build tree is gone."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "-S", fetched, "-B", folder / "built", "-DCMAKE_INSTALL_LIBDIR=lib")
    run("cmake", "--build", folder / "built")
    run("cmake", "--install", folder / "built", "--prefix", folder / "first")
    shutil.rmtree(folder / "built")
    return (folder / "first").rename(folder / "moved")


def test_fetch_content(fetched):
    assert changes(fetched) == ""


def test_add_subdirectory(fetched, tmp_path):
    generator = {"CMAKE_GENERATOR": "Ninja"} if shutil.which("ninja") else {}
    build_and_run(tmp_path, SUBDIRECTORY=fetched, **generator)
    assert changes(fetched) == ""


def test_the_installation_has_every_header_and_the_soname(fetched, prefix):
    headers = [*fetched.glob("include/podlink/*"), *fetched.glob("bindings/*/include/podlink/*")]
    assert {h.name for h in prefix.glob("include/podlink/*")} == {h.name for h in headers}
    library = prefix / f"lib/libpodlink.so.{VERSION}"
    soname = re.search(r"soname: \[(.*)\]", run("readelf", "-d", library, LC_ALL="C"))[1]
    for link in (soname, "libpodlink.so"):
        assert (prefix / "lib" / link).resolve() == library
    assert changes(fetched) == ""


def test_every_example_is_installed(fetched, prefix):
    installed = prefix / "share/podlink/examples"
    for binding in ("c", "cpp", "ctypes", "flowfunc"):
        names = {path.name for path in (fetched / "bindings" / binding / "examples").iterdir()}
        assert {path.name for path in (installed / binding).iterdir()} == names != set()


def test_the_installed_examples_work(prefix, tmp_path):
    examples = prefix / "share/podlink/examples"
    outputs = {
        "c_core_calls": "the request got 42\nits retry got 42\nelement 0\nelement 1\nelement 2\n"
        "the link gave 0\na second gave 8: entry 0, link to cluster 101",
        "cpp_datadist": "decoder: the row starts with 1.5",
        "flowfunc_link_handler": "link: 0\nunlink: 0",
    }
    settings = [
        f"-DCMAKE_PREFIX_PATH={prefix}",
        f"-DFLOW_FUNC_INCLUDE={ROOT / 'bindings/flowfunc/tests'}",
        *(f"-DCMAKE_{language}_FLAGS=-Wall -Wextra -Werror" for language in ("C", "CXX")),
    ]
    run("cmake", "-S", examples, "-B", tmp_path, *settings)
    run("cmake", "--build", tmp_path, "--parallel", "2", "--target", *outputs, "podlink_udf")
    for program, output in outputs.items():
        assert run(tmp_path / program, PODLINK_FABRIC="auto").startswith(output)
    assert "NODELETE" in run("readelf", "-d", tmp_path / "libpodlink_udf.so")
    script = examples / "ctypes/core_calls.py"
    assert "link gave 0" in run(sys.executable, "-IS", script, LD_LIBRARY_PATH=str(prefix / "lib"))


def test_find_package(prefix, tmp_path):
    build_and_run(tmp_path, CMAKE_PREFIX_PATH=prefix, WANTED_VERSION=VERSION)


def test_find_package_in_a_project_without_cpp(prefix, tmp_path):
    build_and_run(tmp_path, ["use_c"], CMAKE_PREFIX_PATH=prefix, C_ONLY="ON")


def test_find_package_refuses_another_major_version(prefix, tmp_path):
    command = configure_user(tmp_path, CMAKE_PREFIX_PATH=prefix, WANTED_VERSION="99")
    assert f"version: {VERSION}" in refusal(*command)


@pytest.mark.parametrize(
    ("compiler", "source"), [(["cc"], "use.c"), (["c++", "-std=c++17"], "use.cc")], ids=["c", "cpp"]
)
def test_pkg_config(prefix, compiler, source, tmp_path):
    search = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    assert run("pkg-config", "--modversion", "podlink", **search) == VERSION
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "podlink", **search))
    libdir = run("pkg-config", "--variable=libdir", "podlink", **search)
    shutil.copy(ROOT / "tests/cmake" / source, tmp_path)
    run(*compiler, source, *flags, f"-Wl,-rpath,{libdir}", cwd=tmp_path)
    assert run(tmp_path / "a.out") == VERSION


def test_a_missing_go_gives_a_plain_message(tmp_path):
    message = refusal("cmake", "-S", ROOT, "-B", tmp_path, f"-DPODLINK_GO={tmp_path}/go")
    assert "building needs Go 1.26 or later" in message


def test_the_makefile_survives_a_build_in_the_source_tree(tmp_path):
    copy = copy_checkout(tmp_path / "source")
    assert "cmake -B out/cmake" in refusal("cmake", "-S", copy, "-B", copy)
    assert (copy / "Makefile").read_bytes() == (ROOT / "Makefile").read_bytes()
