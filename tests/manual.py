"""Reads README.md and the pages in docs/, and runs their examples."""

import re
import sys

from helpers import ROOT, run

PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_FRAMEWORK = re.compile(
    r"^(import|from) (jax|onnx|ray|tensorflow|torch|podlink\.torch)", re.MULTILINE
)


def blocks(page, language):
    """Each block in that language, as the number of lines before it and its code."""
    text = page.read_text()
    return [
        (text.count("\n", 0, fence.start(3)), re.sub(rf"(?m)^{fence[1]}", "", fence[3]))
        for fence in _FENCE.finditer(text)
        if fence[2] == language
    ]


def prose(page):
    return _FENCE.sub("", page.read_text())


def python_of(page):
    """The page's `python` blocks as one program, with each line where it is on the page."""
    program = ""
    for line, code in blocks(page, "python"):
        program += "\n" * (line - program.count("\n")) + code
    return program


def python_pages(*, with_frameworks):
    programs = {page: python_of(page) for page in PAGES}
    return [
        page
        for page, program in programs.items()
        if program and bool(_FRAMEWORK.search(program)) == with_frameworks
    ]


def run_page(page, folder):
    script = folder / f"{page.name}.py"
    script.write_text(python_of(page))
    run(sys.executable, script, cwd=folder, timeout=280)
