"""The time of one request's transfer through vLLM's connectors: podlink's beside NIXL's.

vLLM has an environment of its own, which $SERVING_VENV names. The work is in connectors/.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import report
from harness import HERE, ROOT, Row

# For each request: its tokens, whether its blocks are shuffled, and the bound on podlink's time.
REQUESTS = {
    "2,048 tokens in shuffled blocks": (2048, True, 0.5),
    "2,048 tokens in consecutive blocks": (2048, False, 0.5),
    "128 tokens in shuffled blocks": (128, True, None),
}
_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # compiling its modules anew is most of vLLM's start
    "PYTHONPATH": os.pathsep.join(
        map(str, [HERE, ROOT / "bindings" / "python", ROOT / "tests" / "serving" / "plugin"])
    ),
    "VLLM_CACHE_ROOT": str(ROOT / "out" / "vllm-cache"),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def works(settings):
    """The requests that are wanted, by fabric and by the name of their row."""
    wanted = {}
    for fabric in ("shm", "tcp"):
        for name, request in REQUESTS.items():
            if settings.wants(work := f"vLLM's connector, {name}, {fabric}"):
                wanted.setdefault(fabric, {})[work] = request
    return wanted


def run(settings):
    if not works(settings):
        return
    python = Path(os.environ.get("SERVING_VENV", ROOT / "out" / "serving-venv"), "bin", "python")
    if reason := settings.exposed if python.exists() else f"there is no {python}":
        yield Row("vLLM's connector", "ms", {}, notes=[f"vLLM did not run: {reason}"])
        return
    with tempfile.NamedTemporaryFile() as rows:
        options = json.dumps({"quick": settings.quick, "only": settings.only})
        command = [python, "-m", "connectors.contest", rows.name, options]
        subprocess.run(command, env=os.environ | _ENVIRONMENT, check=True)
        yield from report.load(Path(rows.name))
