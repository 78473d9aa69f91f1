"""Programs that run PyTorch: a DataLoader that forks, a source that computes at exit, and C++."""

import pytest
from cpp_host import build_and_run, wheel
from helpers import run_script

FORKING = """
import sys, podlink, torch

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


COMPUTING = """
import time, torch, podlink

def batches():
    x = torch.rand(300, 300)
    while True:
        end = time.monotonic() + 1
        while time.monotonic() < end:
            y = x @ x
        yield y

node = podlink.Node()
node.serve("slow", batches())
next(node.read("slow", node.address))
"""


@pytest.mark.parametrize("when", ["after an epoch", "in mid-epoch"])
def test_a_forking_loader_serves_and_exit_is_clean(when):
    run_script(FORKING, when, flags=["-Wignore"])


def test_exit_is_clean_while_the_source_is_inside_pytorch():
    run_script(COMPUTING, flags=["-Wignore"])


@pytest.mark.timeout(900)
def test_cpp_tensors_convert(tmp_path):
    torch = wheel("torch")
    libraries = [torch / "lib/libtorch_cpu.so", torch / "lib/libc10.so"]
    build_and_run(
        tmp_path, ["torch_host.cc"], ["-std=c++20", "-isystem", torch / "include"], libraries
    )
