"""`python -m podlink.mooncake COMMAND`, and where the engine's reasons go."""

import os
import signal
import sys

import pytest
from helpers import capture, run

ON_PODLINK = [sys.executable, "-m", "podlink.mooncake"]

PROGRAM = """
import multiprocessing, subprocess, sys

def report():
    from mooncake.engine import TransferEngine
    print(TransferEngine.__module__.split(".")[0], flush=True)

if __name__ == "__main__":
    report()
    if not sys.argv[1:]:
        subprocess.run([sys.executable, __file__, "child"], check=True)
        for method in "spawn", "forkserver":
            (child := multiprocessing.get_context(method).Process(target=report)).start()
            child.join()
"""
FAILING = """
from mooncake.engine import TransferEngine
engine = TransferEngine()
engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "")
engine.unregister_memory(4096)
"""


@pytest.fixture
def program(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    return path


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Puts another package called mooncake on the path."""
    (package := tmp_path / "site" / "mooncake").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "engine.py").write_text("class TransferEngine: pass")
    (package / "store.py").write_text("print('the store')")
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)


def test_every_process_of_the_program_gets_podlink(program):
    assert run(*ON_PODLINK, sys.executable, program).split() == ["podlink"] * 4


def test_only_the_engine_of_an_installed_mooncake_is_replaced(program, installed):
    assert run(*ON_PODLINK, sys.executable, program).split() == ["podlink"] * 4
    assert run(*ON_PODLINK, sys.executable, "-c", "import mooncake.store") == "the store\n"


def test_importing_it_replaces_nothing(installed):
    source = "import podlink.mooncake, mooncake.engine as e; print(e.TransferEngine.__module__)"
    assert run(sys.executable, "-c", source) == "mooncake.engine\n"


def test_the_command_takes_the_place_of_the_process():
    script = 'echo $PPID "$@"; grep SigIgn /proc/$$/status; exit 7'
    done = capture(*ON_PODLINK, "sh", "-c", script, "sh", "--help", "--", "-x")
    *words, _, ignored = done.stdout.split()
    assert (done.returncode, words) == (7, [str(os.getpid()), "--help", "--", "-x"])
    assert not int(ignored, 16) & 1 << signal.SIGPIPE - 1


def test_mistakes():
    absent, nothing = capture(*ON_PODLINK, "no-such-command"), capture(*ON_PODLINK)
    assert (absent.returncode, nothing.returncode) == (127, 2)
    assert "cannot run 'no-such-command': No such file" in absent.stderr
    assert "usage: python -m podlink.mooncake" in nothing.stderr


@pytest.mark.parametrize("setup", ["", "import logging; logging.basicConfig(format='%(message)s')"])
def test_a_reason_is_printed_once_whether_or_not_logging_is_set_up(setup):
    started, failed = capture(
        *ON_PODLINK, sys.executable, "-c", setup + FAILING
    ).stderr.splitlines()
    assert started.startswith("podlink.mooncake: the transfer engine listens on 127.0.0.1:")
    assert failed.endswith("unregistration failed: no registered region starts at 0x1000")
