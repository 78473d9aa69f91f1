"""A DataLoader's processes: forks, deaths and interrupts."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
import types

import numpy as np
import pytest
import torch
from dataloader_sets import Augmented, Numbers, Shuffled, epochs, plain
from helpers import Script, eventually, raises
from processes import descendants, is_running, status_of
from torch.utils import data

import podlink
from podlink.torch import DataLoader

pytestmark = pytest.mark.filterwarnings(
    "error:an iterable", "ignore:This DataLoader will create", "ignore::podlink.WorkerLostWarning"
)


def with_pid(samples):
    """Such an object is not compared when a stream is replayed."""
    return types.SimpleNamespace(pid=os.getpid()), data.default_collate(samples)


def run(dataset, kill=None, **options):
    """Two epochs. `kill` is given the worker of the second one's third batch."""
    torch.manual_seed(0)
    loader, seen = DataLoader(dataset, 2, collate_fn=with_pid, num_workers=2, **options), []
    for epoch in range(2):
        for step, (maker, batch) in enumerate(loader):
            seen.append(plain(batch))
            if kill and (epoch, step) == (1, 2):
                kill(maker.pid)
    return seen


def kill_worker(pid):
    os.kill(pid, signal.SIGKILL)


def kill_template(pid):
    os.kill(int(status_of(pid)["PPid"]), 9)


@pytest.mark.parametrize("kill", [kill_worker, kill_template])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dataset", [Augmented(60), Shuffled(60)], ids=["map", "iterable"])
def test_a_killed_process_changes_nothing(dataset, persistent, kill):
    options = {"persistent_workers": persistent, "shuffle": isinstance(dataset, Augmented)}
    assert run(dataset, kill, **options) == run(dataset, **options)


def test_a_replacement_has_the_data_set_as_it_was_when_the_pass_began():
    for context in ("fork", "spawn"):
        dataset = list(range(12))
        batches = iter(
            DataLoader(dataset, collate_fn=with_pid, num_workers=1, multiprocessing_context=context)
        )
        first, _ = next(batches)
        dataset[:] = [-1] * 12
        kill_worker(first.pid)
        makers, rest = zip(*batches, strict=True)
        assert plain(rest) == [[n] for n in range(1, 12)]
        assert makers[-1] != first


class Counting(Numbers):
    def __init__(self, length, context):
        super().__init__(length)
        self.count, self.tensor = context.Value("i"), torch.zeros(length)

    def __getitem__(self, key):
        self.count.value += 1
        self.tensor[key] = 1
        return key


def test_forkserver_passes_on_what_torchs_would():
    context = multiprocessing.get_context("forkserver")
    dataset = Counting(4, context)
    loader = DataLoader(dataset, 4, num_workers=1, multiprocessing_context=context)
    assert epochs(loader, 1) == [[[0, 1, 2, 3]]]
    assert (dataset.count.value, dataset.tensor.sum()) == (4, 4)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_sample_that_kills_every_worker_is_reported(workers):
    class Deadly(Numbers):
        def __getitem__(self, key):
            return os._exit(1) if key == 5 else key

    seen = []
    with pytest.raises(RuntimeError, match=r"kills the workers.*\[4, 5\]"):
        for batch in DataLoader(Deadly(20), 2, num_workers=workers):
            seen.append(plain(batch))
    assert seen == [[0, 1], [2, 3]]


def test_an_iterable_that_does_not_repeat_itself_gives_a_warning():
    class Unseeded(data.IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(200).tolist())

    with pytest.warns(RuntimeWarning, match="other batches"):
        run(Unseeded(), kill_worker)


def test_no_process_or_descriptor_outlives_its_loader():
    def held():
        return descendants(os.getpid()), len(os.listdir("/proc/self/fd"))

    list(DataLoader(Numbers(2), num_workers=1))
    processes, descriptors = held()
    finished = iter(DataLoader(Numbers(4), num_workers=2))
    list(finished)
    next(iter(DataLoader(Numbers(40), num_workers=2)))
    loader = DataLoader(Numbers(4), num_workers=2, persistent_workers=True)
    list(loader)
    assert len(held()[0] - processes) == 3
    del loader, finished
    assert held()[0] <= processes
    eventually(lambda: held()[1] <= descriptors)


def test_a_worker_refuses_a_node_without_the_secret(node):
    loader = DataLoader(Numbers(4), num_workers=1, persistent_workers=True)
    list(loader)
    (address,) = loader._iterator._workers._addresses.values()
    with raises(podlink.Code.UNAUTHENTICATED):
        node.link(address)


def test_a_data_set_may_use_podlink_but_not_the_trainers_objects(node):
    class Asking(Numbers):
        def __getitem__(self, key):
            with podlink.Node(listen=None) as own:
                return (node if key else own).remote_stats(node.address, 60)["address"]

    batches = iter(DataLoader(Asking(2), None, num_workers=1))
    assert next(batches) == node.address
    with pytest.raises(podlink.Error, match="closed"):
        next(batches)


def test_a_data_set_may_expose_a_function_although_the_trainer_has(node):
    node.expose("double", lambda x: 2 * x)

    class Calling(Numbers):
        def __getitem__(self, key):
            with podlink.Node() as server, podlink.Node(listen=None) as own:
                server.expose("triple", lambda x: 3 * x)
                return own.link(server.address).call("triple", key, timeout=60)

    assert list(DataLoader(Calling(2), None, num_workers=1)) == [0, 3]


def test_a_trainer_may_itself_be_forked_from_a_busy_process(node):
    node.serve("busy", itertools.repeat(np.zeros(1 << 16)))
    stop = threading.Event()

    def read():
        with podlink.Node(listen=None, fabric="tcp") as other:
            for _ in itertools.takewhile(
                lambda _: not stop.is_set(), other.read("busy", node.address)
            ):
                pass

    def train():
        assert epochs(DataLoader(Numbers(4), 2, num_workers=2), 2) == [[[0, 1], [2, 3]]] * 2

    (reader := threading.Thread(target=read)).start()
    try:
        train()
        (trainer := multiprocessing.get_context("fork").Process(target=train)).start()
        trainer.join()
        assert trainer.exitcode == 0
    finally:
        stop.set()
        reader.join()


# It has no __main__ guard. Its loaders' processes inherit one another's pipes.
TRAINER = """
import os, time
from podlink.torch import DataLoader

def collate(keys):
    if keys == [1]:
        os.write(1, b"waiting\\n")
        time.sleep(1000)
    return keys

others = iter(DataLoader(range(9), num_workers=1, collate_fn=lambda keys: keys))
batches = iter(DataLoader(range(9), num_workers=1, collate_fn=collate))
try:
    next(others), next(batches)
    os.write(1, b"waiting\\n")
    next(batches)
except KeyboardInterrupt:
    print(len(list(others)), flush=True)
    time.sleep(1000)
"""


def test_ctrl_c_spares_the_workers_and_a_killed_trainer_takes_them_along():
    with contextlib.closing(Script(TRAINER, start_new_session=True)) as trainer:
        assert [trainer.read_line(), trainer.read_line()] == ["waiting"] * 2
        processes = descendants(trainer.pid)
        os.killpg(trainer.pid, signal.SIGINT)
        assert trainer.read_line() == "8"
        assert descendants(trainer.pid) < processes
        trainer.kill()
        eventually(lambda: not any(map(is_running, processes)))


# The loader's process begins only once the trainer is dead, and a bystander keeps its pipe open.
DIES_EARLY = """
import multiprocessing, os, sys, time
from podlink.torch import DataLoader

def wait_for_the_death():
    while os.getppid() == trainer:
        time.sleep(0.01)

trainer = os.getpid()
os.register_at_fork(after_in_child=wait_for_the_death)
batches = iter(DataLoader(range(9), num_workers=1))
if not os.fork():
    sys.stdin.read()
    os._exit(0)
print(multiprocessing.active_children()[0].pid, flush=True)
os.kill(trainer, 9)
"""


def test_a_trainer_that_is_killed_as_its_workers_start_takes_them_along():
    with Script(DIES_EARLY) as trainer:
        started = int(trainer.read_line())
        eventually(lambda: not is_running(started), "the loader's process to end")
