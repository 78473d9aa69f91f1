import functools
import sys
from pathlib import Path

import commits
import pytest
from side import Side

sys.path.append(str(commits.ROOT / "tests" / "bench"))
sys.path.append(str(commits.ROOT / "tests" / "devices"))

from harness import Process

RELEASE = "1a1ca74"


class Remote:
    """A Side in a process of its own, with the same methods."""

    def __init__(self, process):
        self.process = process

    def __getattr__(self, method):
        return functools.partial(self.process.call, method)


def running(tree):
    with pytest.MonkeyPatch.context() as patch, commits.spawning_from(tree):
        patch.delenv("PODLINK_LIBRARY", raising=False)
        patch.delenv("PODLINK_SECRET", raising=False)
        patch.setenv(
            "LD_LIBRARY_PATH", str(commits.ROOT / "out" / "cuda"), prepend=":"
        )  # the stand-in
        process = Process(Side)
    with process:
        assert Path(process.call("package")).is_relative_to(tree / "bindings")
        yield Remote(process)


@pytest.fixture(scope="session")
def old():
    try:
        tree = commits.build(RELEASE)
    except commits.NoSuchCommit as error:
        pytest.skip(f"NOT TESTED against the release: {error}; run `git fetch --unshallow`")
    yield from running(tree)


@pytest.fixture(scope="session")
def new():
    yield from running(commits.ROOT)


@pytest.fixture(params=["old server", "new server"])
def sides(request, old, new):
    """The side that listens and the side that dials."""
    yield (old, new) if request.param == "old server" else (new, old)
    old.close()
    new.close()


@pytest.fixture
def linked(sides, fabric):
    server, client = sides
    address = server.open({"fabric": fabric})
    client.open({"fabric": fabric})
    assert client.link(address) == fabric
    return sides
