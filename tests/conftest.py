"""Makes the checkout's package importable in the processes that tests start."""

import os
from pathlib import Path

PACKAGES = Path(__file__).resolve().parents[1] / "bindings" / "python"

os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(PACKAGES), os.environ.get("PYTHONPATH")])
)
