"""The HCCL path on the stand-in library, beside a C loop that makes the same calls."""

import json
import os
import subprocess
from collections.abc import Iterator

from harness import ROOT, Row, Sample, Settings, Target, summarize

TARGETS = {
    "GB/s": Target("podlink", "C loop", at_least=0.9),
    "% of a core": Target("podlink", (), at_most=0.5),
}


def run(settings: Settings) -> Iterator[Row]:
    if not settings.wants("HCCL stand-in"):
        return
    subprocess.run(["make", "--silent", "out/hccl/loop"], cwd=ROOT, check=True)
    measured = subprocess.run(
        ["go", "run", "./tests/bench/hccl", f"-turns={5 * settings.turns}"],
        cwd=ROOT,
        env={**os.environ, "PODLINK_HCCL_LIBRARY": str(ROOT / "out" / "hccl" / "libhccd.so")},
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    for row in map(json.loads, measured.stdout.splitlines()):
        samples = {name: list(map(Sample, values)) for name, values in row["samples"].items()}
        work = f"HCCL stand-in, {row['work']}"
        yield summarize(work, row["unit"], samples, [TARGETS[row["unit"]]])
