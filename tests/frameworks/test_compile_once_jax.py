"""One process runs XLA, and three others run its output."""

import json
import os
import subprocess
import sys

from helpers import EXAMPLES

import podlink

EXAMPLE = EXAMPLES / "compile_once_jax.py"
ON_CPU = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}


def check(reports):
    assert sorted(report["xla_compilations"] for report in reports) == [0, 0, 0, 1]
    assert all(report["error_against_numpy"] < 1e-3 for report in reports)


def test_the_example_compiles_in_one_of_four_processes():
    output = subprocess.check_output([sys.executable, EXAMPLE], env=ON_CPU, text=True)
    check([json.loads(line) for line in output.splitlines()])


def test_xla_itself_shows_that_the_other_three_never_compile(tmp_path):
    with podlink.Node() as node:
        pod = node.host_pod([1] * 4)
        workers = [
            subprocess.Popen(
                [sys.executable, EXAMPLE, "--join", pod.address, "--seed", str(i)],
                env={**ON_CPU, "XLA_FLAGS": f"--xla_dump_to={tmp_path / str(i)}"},
                stdout=subprocess.PIPE,
            )
            for i in range(4)
        ]
        reports = [json.loads(worker.communicate()[0]) for worker in workers]
        cache = pod.stats()["cache"]
    check(reports)
    assert (cache["compilations"], cache["hits"]) == (1, 3)
    # XLA dumps a module as it starts to optimise it.
    optimised = [any(tmp_path.glob(f"{i}/*before_optimizations*")) for i in range(4)]
    assert optimised == [report["xla_compilations"] == 1 for report in reports]
