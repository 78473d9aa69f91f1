"""Programs that were built against a release keep working with later libraries."""

import re
import shutil

import c_abi
import pytest
from c_headers import INCLUDE
from helpers import ROOT
from installing import copy_checkout, run


@pytest.fixture(scope="module")
def today():
    return c_abi.describe()


def test_the_headers_keep_the_recorded_interface(today):
    assert list(c_abi.breaks(c_abi.recorded(), today)) == []


def test_each_version_is_recorded(today):
    version = "define PODLINK_VERSION"
    assert c_abi.recorded()[version] == today[version], "run `make abi`"


def describe_edited(folder, header, before, after):
    path = shutil.copytree(INCLUDE, folder / "include") / "podlink" / header
    assert before in path.read_text()
    path.write_text(path.read_text().replace(before, after))
    return c_abi.describe(folder / "include")


@pytest.mark.parametrize(
    ("header", "before", "after", "finding"),
    [
        ("core.h", "PodlinkPing(", "PodlinkPong(", "function PodlinkPing is gone"),
        ("feed.h", "int32_t readers", "int64_t readers", "function PodlinkFeedWait was"),
        ("log.h", "const char *text, ", "", "typedef PodlinkLogFn was"),
        ("core.h", "NOT_FOUND = 5", "NOT_FOUND = 55", "enum PODLINK_NOT_FOUND was 5, and is 55"),
        ("core.h", "INT64_C(-1)", "INT64_C(-2)", "define PODLINK_FOREVER was"),
        ("kv.h", "first_layer, end_layer", "end_layer, first_layer", "Options.end_layer was"),
        ("kv.h", "int32_t access;", "float access;", "field PodlinkCacheOptions.access was"),
        ("link.h", "#pragma pack(push, 1)", "#pragma pack(push, 8)", "struct PodlinkLinkEntry was"),
        ("core.h", "} PodlinkBytes;", "size_t more; } PodlinkBytes;", "struct PodlinkBytes was"),
        ("kv.h", "} PodlinkSlice;", "int64_t more; } PodlinkSlice;", "struct PodlinkSlice was"),
        ("kv.h", "int32_t device;", "int32_t device, more;", "more is new, but lies within"),
    ],
)
def test_a_break_is_found(today, header, before, after, finding, tmp_path):
    edited = describe_edited(tmp_path, header, before, after)
    assert finding in "\n".join(c_abi.breaks(today, edited))


def test_additions_and_growth_pass_and_the_least_size_stays(today, tmp_path):
    more = """int64_t more; } PodlinkServeOptions;
        enum { PODLINK_MORE = 1 };
        PODLINK_API void PodlinkMore(void);"""
    edited = describe_edited(tmp_path, "feed.h", "} PodlinkServeOptions;", more)
    assert {"enum PODLINK_MORE", "function PodlinkMore"} < edited.keys() - today.keys()
    assert list(c_abi.breaks(today, edited)) == []
    least = "least PodlinkServeOptions"
    assert c_abi.merge(today, edited)[least] == today[least] != edited[least]


@pytest.mark.timeout(900)
def test_todays_programs_work_once_every_struct_has_grown(today, tmp_path):
    future = copy_checkout(tmp_path / "future")
    least = "".join(f"{key}: {fact}\n" for key, fact in today.items() if key.startswith("least "))
    (future / "capi/abi.txt").write_text(c_abi.HEADING + least)
    grown = 0
    for header in future.glob("include/podlink/*.h"):
        text, count = re.subn(
            r"(?s)(size_t struct_size;.*?)\n\}", r"\1\n  int64_t later;\n}", header.read_text()
        )
        header.write_text(text)
        grown += count
    assert grown == least.count("\n")
    run("sh", future / "build/library.sh", tmp_path / "libpodlink.so.0")

    for test in sorted(ROOT.glob("tests/c/*_test.c")):
        program = tmp_path / test.stem
        run("cc", f"-I{INCLUDE}", "-pthread", test, tmp_path / "libpodlink.so.0", "-o", program)
        run(program, cwd=ROOT, LD_LIBRARY_PATH=str(tmp_path))
