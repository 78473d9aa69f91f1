"""podlink under torchrun and Ray."""

import json
import re
import tempfile

import pytest
from helpers import EXAMPLES
from isolated import run_python

pytestmark = pytest.mark.timeout(900)


def torchrun(*arguments):
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29500"]
    return run_python("-m", "torch.distributed.run", *launch, *arguments)


def test_ddp_gets_one_length_a_step_from_a_coordinated_feed():
    output = torchrun(EXAMPLES / "ddp_bucketed.py", "--rounds=20")
    pattern = r"(\w+) +[\d.]+ ms a step; (\d+) distinct.* in (\d+)% .* loss ([\d.]+) to ([\d.]+)"
    runs = {name: list(map(float, figures)) for name, *figures in re.findall(pattern, output)}
    assert list(runs) == ["uncoordinated", "coordinated"]
    for batches, _, first_loss, last_loss in runs.values():
        assert batches == 80
        assert last_loss < first_loss / 4
    assert runs["uncoordinated"][1] < runs["coordinated"][1] == 100
    assert "as fast" in output


EXCHANGE = """
import json, pathlib, sys, podlink, torch.distributed as dist
from podlink.torch import exchange_addresses

dist.init_process_group("gloo")
rank = dist.get_rank()
with podlink.Node("0.0.0.0:0", secret="s") as node:
    node.serve("rank", [rank], cache_bytes=1000)
    everyone = exchange_addresses(node)
    readers = [node.read("rank", a, trainer=str(rank), connect_timeout=120) for a in everyone]
    found = {
        "ranks": [next(reader) for reader in readers],
        "everyone": everyone,
        "one": exchange_addresses(node if rank else None, host="localhost"),
    }
pathlib.Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(found))
dist.destroy_process_group()
"""


def test_one_call_gives_every_rank_addresses_that_it_can_dial(tmp_path):
    (tmp_path / "exchange.py").write_text(EXCHANGE)
    torchrun(tmp_path / "exchange.py", tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first["ranks"] == [0, 1]
    assert first["one"] == ["", first["everyone"][1].replace("127.0.0.1", "localhost")]


def test_ray_actors_learn_every_batch_once_though_two_are_restarted():
    with tempfile.TemporaryDirectory() as folder:  # short enough for the paths of Ray's sockets
        output = run_python(EXAMPLES / "ray_actors.py", RAY_TMPDIR=folder)
    assert "pass 2:" in output
    assert "workers restarted: 1\n" in output
    assert re.search("trainers restarted: [12]\n", output)
    assert "2000 of 2000 batches were learnt exactly once" in output
    assert "weights [3.0, -2.0, 0.5]" in output


def test_a_data_set_on_pre_empted_ray_actors_gives_the_batches_of_an_undisturbed_run():
    with tempfile.TemporaryDirectory() as folder:
        output = run_python(EXAMPLES / "ray_dataset.py", RAY_TMPDIR=folder)
    runs = re.findall(r"(\S+) run: (\d+) batches from (\d+) processes, digest (\w+)", output)
    (calm, count, processes, digest), (disturbed, *figures) = runs
    assert (calm, disturbed, count) == ("undisturbed", "pre-empted", "300")
    assert figures[::2] == [count, digest]
    assert int(processes) <= 2 < int(figures[1])
    assert "the same weights: [3.0, -2.0, 0.5]" in output
