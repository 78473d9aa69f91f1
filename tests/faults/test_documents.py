"""The pages on guarantees and limits agree with the tests and the code."""

import importlib
import re

import pytest
from helpers import ROOT

UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "ms": 10**6, "s": 10**9}
STANDARD = {"time.Second": 10**9, "time.Millisecond": 10**6, "math.MaxInt32": 2**31 - 1}
GO_FILES = [path for top in ("capi", "engine", "hccl") for path in (ROOT / top).rglob("*.go")]
LIMITS = re.findall(
    r"\| ([\d,]+) ?(\w*) \| `([\w.]+)` \|$", (ROOT / "docs/limits.md").read_text(), re.M
)


def test_every_test_that_the_guarantees_name_exists():
    page = (ROOT / "docs/guarantees.md").read_text()
    sources = "".join(path.read_text() for path in [*GO_FILES, *(ROOT / "tests").rglob("*.py")])
    named = set(re.findall(r"`((?:test_|Test)\w+)`", page))
    assert len(named) > 40
    assert named - set(re.findall(r"^(?:def|func) (\w+)\(", sources, re.M)) == set()


def constant(name, package=None):
    if name in STANDARD:
        return STANDARD[name]
    if name.startswith("PODLINK_"):
        headers = "".join(path.read_text() for path in (ROOT / "include").rglob("*.h"))
        return int(re.search(rf"#define {name} (\d+)", headers)[1])
    if "." in name:
        package, name = name.rsplit(".", 1)
    if "._" in f".{package}":  # a private module of Python
        return getattr(importlib.import_module(f"podlink.{package}"), name)
    files = [path for path in GO_FILES if path.parent.name == package and "_test" not in path.name]
    source = "".join(path.read_text() for path in files)
    (expression,) = re.findall(rf"^(?:const |\t){name} += ([^/\n]+)", source, re.M)
    # gofmt leaves out the spaces around an operator that binds tighter than its neighbours.
    expression = re.sub(r"(\w+<<\w+)", r"(\1)", expression)
    return eval(re.sub(r"[A-Za-z][\w.]*", lambda m: str(constant(m[0], package)), expression))


def test_every_row_of_the_limits_is_checked():
    rows = re.findall(r"^\| (?!What ).*", (ROOT / "docs/limits.md").read_text(), re.M)
    assert len(rows) == len(LIMITS)


@pytest.mark.parametrize(("number", "unit", "name"), LIMITS, ids=[row[2] for row in LIMITS])
def test_a_documented_limit_is_the_one_in_the_code(number, unit, name):
    assert int(number.replace(",", "")) * UNITS[unit] == constant(name)
