"""For tests that build a copy of the project as a user would."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PODLINK_LIBRARY")}


def run(*command, cwd="/", **variables):
    done = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def copy_checkout(copy):
    """Makes a repository of the files as they stand, with no build outputs."""
    unwanted = shutil.ignore_patterns(".git", "out", "dist", "*_cache", "__pycache__", ".venv")
    shutil.copytree(ROOT, copy, ignore=unwanted)
    run("git", "init", "--initial-branch=main", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "copy", cwd=copy)
    return copy
