"""A torch DataLoader forks its workers after podlink is in use."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys, torch, podlink

worker, trainer = podlink.Node(), podlink.Node(fabric="shm")
peer = trainer.link(worker.address, 60)
samples = torch.utils.data.TensorDataset(torch.arange(512))
loader = torch.utils.data.DataLoader(samples, 4, num_workers=2, multiprocessing_context="fork")
for epoch in range(2):
    worker.serve(f"epoch {epoch}", loader)
    seen = [int(i) for (batch,) in trainer.read(f"epoch {epoch}", worker.address) for i in batch]
    assert seen == list(range(512))
assert peer.stats()["reconnections"] == 0

if sys.argv[1] == "in mid-epoch":
    worker.serve("unfinished", loader, prefetch_elements=2)
    next(trainer.read("unfinished", worker.address))
"""


@pytest.mark.parametrize("when", ["after an epoch", "in mid-epoch"])
def test_it_serves_as_a_source_and_exit_is_clean(when):
    command = [sys.executable, "-Wignore", "-c", SCRIPT, when]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
