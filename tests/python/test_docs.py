"""The manual's examples run, its links lead somewhere, and its Python reference is current.

A block marked `py` is not run. Pages that import a framework run in tests/frameworks.
"""

import os
import re
import subprocess
import sys
import urllib.parse

import manual
import pytest
from helpers import ROOT, link_flags, run
from manual import PAGES

COMPILERS = {
    "c": [os.environ.get("CC", "cc"), "-std=c11"],
    "cpp": [os.environ.get("CXX", "c++"), "-std=c++17", f"-I{ROOT / 'bindings/cpp/include'}"],
}
PROGRAMS = [
    pytest.param(language, code, id=f"{page.name}:{line}")
    for page in PAGES
    for language in COMPILERS
    for line, code in manual.blocks(page, language)
    if re.search(r"\bint main\(", code)
]


@pytest.mark.parametrize("page", manual.python_pages(with_frameworks=False), ids=lambda p: p.name)
def test_python_examples(page, tmp_path):
    manual.run_page(page, tmp_path)


@pytest.mark.parametrize(("language", "code"), PROGRAMS)
def test_c_and_cpp_programs(language, code, tmp_path):
    source = tmp_path / f"example.{language}"
    source.write_text(code)
    flags = ["-Wall", "-Wextra", "-Werror", "-pthread", f"-I{ROOT / 'include'}"]
    run(*COMPILERS[language], *flags, source, *link_flags(), cwd=tmp_path)
    run(tmp_path / "a.out", cwd=tmp_path, timeout=280)


def anchors(page):
    headings = re.findall(r"^#+ +(.*)", manual.prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    text = re.sub(r"`[^`\n]*`", "code", manual.prose(page))
    for link in re.findall(r"\]\(([^)\s]+)", text) + re.findall(r'(?:src|href)="([^"]+)"', text):
        url = urllib.parse.urlsplit(link)
        target = page.parent / urllib.parse.unquote(url.path) if url.path else page
        if url.scheme:
            continue
        has_anchor = url.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and url.fragment not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert list(broken_links(page)) == []


def test_the_checks_find_what_is_wrong(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`, c\n[1](#a-b-c) [2](page.md#d) [`3`](absent.md) `f[0](x)`\n"
        "```python\nx = 1\n```\n```py\nunseen\n```\n- Then\n  ```python\n  assert x == 2\n  ```\n"
    )
    assert list(broken_links(page)) == ["page.md#d", "absent.md"]
    with pytest.raises(AssertionError, match=r"(?s)line 11.*assert x == 2"):
        manual.run_page(page, tmp_path)


def test_the_python_reference_is_current():
    current = subprocess.check_output([sys.executable, ROOT / "build/python_api.py"], text=True)
    assert (ROOT / "docs/python-api.md").read_text() == current, "run `make format`"
