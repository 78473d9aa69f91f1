"""For tests that build a copy of the project as a user would."""

import os
import shutil

import helpers

ENVIRONMENT = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PODLINK_LIBRARY")}


def run(*command, cwd="/", **variables):
    return helpers.run(*command, cwd=cwd, env=ENVIRONMENT | variables).strip()


def copy_checkout(copy):
    """Makes a repository of the files as they stand, with no build outputs."""
    unwanted = shutil.ignore_patterns(".git", "out", "dist", "*_cache", "__pycache__", ".venv")
    shutil.copytree(helpers.ROOT, copy, ignore=unwanted)
    run("git", "init", "--initial-branch=main", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "copy", cwd=copy)
    return copy
