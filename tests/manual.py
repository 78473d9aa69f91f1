"""Reads README.md and the pages in docs/, and runs their examples."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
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


def run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr


def run_python(page, folder):
    script = folder / f"{page.name}.py"
    script.write_text(python_of(page))
    run([sys.executable, script], folder)
