"""Runs the tests in recipes/ in processes of their own, in a namespace with only loopback.

Those import a framework once and fork their ranks, so they must not have used podlink themselves.
"""

from pathlib import Path

import pytest
from helpers import EXAMPLES
from isolated import run_python

pytestmark = pytest.mark.timeout(1800)


def run_tests(*frameworks, **environment):
    files = [Path(__file__).parent / "recipes" / f"under_{name}.py" for name in frameworks]
    # Three tests that hang still end within the time-out above.
    run_python("-m", "pytest", "-p", "no:cacheprovider", "--maxfail=3", *files, **environment)


def test_trainer_accelerate_and_lightning(monkeypatch):
    from huggingface_hub import snapshot_download

    monkeypatch.syspath_prepend(EXAMPLES / "recipes")
    from worker import MODEL

    snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "vocab.txt"])
    run_tests("trainer", "accelerate", "lightning", "loader", HF_HUB_OFFLINE="1")


def test_keras_and_jax():
    run_tests("keras", "jax")
