"""The module of docs/go.md builds and runs outside the repository, as its reader would run it."""

import os

import manual
from helpers import ROOT, run

PAGE = ROOT / "docs/go.md"


def test_the_go_example(tmp_path):
    module = tmp_path / "trainer"
    module.mkdir()
    (tmp_path / "podlink").symlink_to(ROOT)
    for language, name in {"gomod": "go.mod", "go": "main.go"}.items():
        ((_, text),) = manual.blocks(PAGE, language)
        (module / name).write_text(text)
    go = os.environ.get("GO", "go")
    run(go, "mod", "tidy", cwd=module)
    ((_, output),) = manual.blocks(PAGE, "text")
    assert run(go, "run", ".", cwd=module) == output
