"""Builds another commit of this repository, and starts processes that run it."""

import contextlib
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class NoSuchCommit(Exception):
    """The checkout has no history, or its history lacks the commit."""


def build(revision: str) -> Path:
    """Returns the root of a built copy of a commit, under out/commits."""
    git = ["git", "-C", ROOT]
    try:
        commit = subprocess.check_output(
            [*git, "rev-parse", "-q", "--verify", "--end-of-options", f"{revision}^{{commit}}"],
            text=True,
        )
    except (FileNotFoundError, subprocess.CalledProcessError):
        raise NoSuchCommit(f"git finds no commit {revision!r} in {ROOT}") from None
    tree = ROOT / "out" / "commits" / commit.strip()
    if not tree.exists():
        tree.parent.mkdir(parents=True, exist_ok=True)
        files = subprocess.check_output([*git, "archive", tree.name])
        unfinished = Path(tempfile.mkdtemp(dir=tree.parent))
        subprocess.run(["tar", "-x", "-C", unfinished], input=files, check=True)
        unfinished.rename(tree)
    subprocess.run(["make", "-s", "-C", tree], check=True)
    return tree


@contextlib.contextmanager
def spawning_from(tree: Path) -> Iterator[None]:
    """Makes the processes that are spawned in the block import a tree's package.

    By the end of the block, each must have loaded that tree's library and no other.
    """
    earlier = set(multiprocessing.active_children())
    sys.path.insert(0, packages := str(tree / "bindings" / "python"))
    try:
        yield
    finally:
        sys.path.remove(packages)
    for child in set(multiprocessing.active_children()) - earlier:
        mappings = Path(f"/proc/{child.pid}/maps").read_text().splitlines()
        loaded = {line.split(maxsplit=5)[-1] for line in mappings if "libpodlink" in line}
        if loaded != {str((tree / "out" / "libpodlink.so").resolve())}:
            raise RuntimeError(f"a process that should run the library of {tree} has {loaded}")
