"""podlink's DataLoader beside torch's."""

import collections
import dataclasses
import inspect
import itertools
import multiprocessing
import os
import random
import signal
import sqlite3
import threading

import numpy as np
import pytest
import torch
from dataloader_sets import Augmented, Numbers, Shuffled, epochs, plain
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

import podlink
from podlink.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Eager(data.Sampler):
    """Draws in iter() itself, which torch calls twice for the first pass of its workers."""

    def __iter__(self):
        return iter(torch.randperm(23).tolist())


class Endless(data.Sampler):
    def __iter__(self):
        while True:
            yield from torch.randperm(5).tolist()


class ManyAtOnce(Numbers):
    def __getitems__(self, keys):
        return [100 + key for key in keys]


class Echo:
    def __getitem__(self, key):
        return repr(key)


def generator():
    return torch.Generator().manual_seed(3)


def outcome(kind, make, most=None):
    """Three epochs, with a model that draws from the global generator at each step."""
    torch.manual_seed(1)
    dataset, options = make()
    loader, seen = kind(dataset, **options), []
    for epoch in range(3):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in itertools.islice(loader, most):
            seen.append((epoch, plain(batch), torch.rand(()).item()))
    return seen


CASES = {
    "shuffled": lambda: (Numbers(23), {"batch_size": 4, "shuffle": True}),
    "generator": lambda: (
        Numbers(23),
        {"batch_size": 4, "shuffle": True, "drop_last": True, "generator": generator()},
    ),
    "eager sampler": lambda: (Numbers(23), {"batch_size": 4, "sampler": Eager()}),
    "endless sampler": lambda: (Numbers(23), {"batch_size": 2, "sampler": Endless()}),
    "distributed": lambda: (
        Numbers(23),
        {"batch_size": 3, "sampler": data.DistributedSampler(Numbers(23), 2, 1)},
    ),
    "any keys": lambda: (
        Echo(),
        {"batch_sampler": [["a", (1, 2)], [slice(3), None, 2.5]]},
    ),
    "unbatched": lambda: (Numbers(7), {"batch_size": None, "shuffle": True}),
    "getitems": lambda: (ManyAtOnce(9), {"batch_size": 4, "collate_fn": lambda x: {"sum": sum(x)}}),
    "empty": lambda: (Numbers(0), {}),
    "data pipe": lambda: (
        IterableWrapper(range(9)).shuffle().sharding_filter(),
        {"batch_size": 2, "shuffle": True},
    ),
    "iterable": lambda: (Shuffled(17), {"batch_size": 2}),
    "iterable, drop_last": lambda: (Shuffled(17), {"batch_size": 2, "drop_last": True}),
    "iterable, unbatched": lambda: (Shuffled(5), {"batch_size": None}),
}
WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 3, "persistent_workers": True, "prefetch_factor": 1},
}


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("case", CASES)
def test_batches_and_draws_are_those_of_torch(case, workers):
    def make():
        dataset, options = CASES[case]()
        return dataset, options | WORKERS[workers]

    most = 9 if case == "endless sampler" else None
    assert outcome(DataLoader, make, most) == outcome(data.DataLoader, make, most)


@pytest.mark.parametrize("most", [1, 3, 6])
def test_passes_that_are_left_early_use_a_generator_as_torchs_do(most):
    def make():
        return Numbers(24), {
            "batch_size": 4,
            "shuffle": True,
            "generator": generator(),
            "num_workers": 2,
        }

    assert outcome(DataLoader, make, most) == outcome(data.DataLoader, make, most)


def test_it_has_torchs_arguments_and_attributes():
    def parameters(kind):
        return [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]

    theirs = parameters(data.DataLoader)
    assert parameters(DataLoader)[: len(theirs)] == theirs
    ours = DataLoader[int](range(10), 4, num_workers=1)
    assert isinstance(ours, data.DataLoader)
    assert vars(data.DataLoader(range(10), 4, num_workers=1)).keys() <= vars(ours).keys()
    assert len(ours) == len(iter(ours)) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "sampler": [0]},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"num_workers": -1},
        {"timeout": 1},
    ],
)
def test_it_refuses_what_torch_refuses(options):
    with pytest.raises((ValueError, AssertionError)) as theirs:
        iter(data.DataLoader(range(3), **options))
    with pytest.raises(theirs.type):
        iter(DataLoader(range(3), **options))


def test_augmentation_depends_on_the_seed_epoch_batch_and_rank_alone():
    def run(seed=0, **options):
        torch.manual_seed(seed)
        return epochs(DataLoader(Augmented(8), 2, **options), 2)

    first, second = expected = run()
    assert run(num_workers=1) == run(num_workers=3) == expected
    persistent = run(num_workers=2, persistent_workers=True)
    assert persistent[0] == first
    ranks = [run(sampler=data.DistributedSampler(range(8), 2, r, False))[0] for r in (0, 1)]
    passes = [first, second, persistent[1], run(seed=1)[0], ranks[1]]
    drawn = [x for batches in passes for _, *columns in batches for c in columns for x in c]
    assert len(set(drawn)) == len(drawn)


@pytest.mark.parametrize("again", [False, True])
def test_batches_keep_their_types_and_can_be_changed_and_kept(again):
    @dataclasses.dataclass
    class Record:
        tensor: object
        array: object

    Pair = collections.namedtuple("Pair", "left right")

    def collate(keys):
        big = torch.full((1 << 18,), keys[0], dtype=torch.bfloat16)
        return Pair(Record(data.default_collate([big, big]), np.array(keys)), ("text", None))

    kept = []
    for batch in DataLoader(range(40), collate_fn=collate, num_workers=2):
        batch.left.tensor += 1
        kept.append(batch)
    for number, batch in enumerate(kept):
        assert (type(batch), type(batch.left), batch.right) == (Pair, Record, ("text", None))
        assert type(batch.left.array) is np.ndarray
        assert torch.equal(batch.left.tensor, torch.full((2, 1 << 18), number + 1).bfloat16())


def test_large_samples_are_stacked_as_torch_stacks_them():
    wide = torch.arange(3 << 17).view(3, 1 << 17)
    complex_ = torch.complex(wide.float(), wide.float())
    samples = [wide, wide + 1, wide, wide.t().contiguous().t(), wide, wide.int()]
    samples += [complex_, complex_.conj(), wide.bool(), ~wide.bool(), wide.numpy(), wide.numpy()]
    pairs = zip(
        *[kind(samples, 2, num_workers=1) for kind in (DataLoader, data.DataLoader)], strict=True
    )
    for ours, theirs in list(pairs):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


def test_a_change_to_the_data_set_reaches_new_workers_only():
    for persistent, second in [(False, [[5], [6]]), (True, [[0], [1]])]:
        dataset = [0, 1]
        loader = DataLoader(dataset, num_workers=1, persistent_workers=persistent)
        assert epochs(loader, 1) == [[[0], [1]]]
        dataset[:] = [5, 6]
        assert epochs(loader, 1) == [second]


def test_each_worker_has_its_own_info_and_data_set():
    class Parts(data.IterableDataset):
        def __iter__(self):
            info = data.get_worker_info()
            assert info.dataset is self
            return iter([(self.part, info.id, info.num_workers, info.seed, random.random())])

    def init(worker):
        data.get_worker_info().dataset.part = 10 * worker

    def make():
        return Parts(), {"num_workers": 3, "worker_init_fn": init}

    assert outcome(DataLoader, make) == outcome(data.DataLoader, make)


def test_the_users_code_runs_on_the_main_thread_of_a_worker():
    class Timed(Numbers):
        def __getitem__(self, key):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            return self.database.execute("select ?", (key,)).fetchone()[0]

    def init(worker):
        data.get_worker_info().dataset.database = sqlite3.connect(":memory:")

    assert epochs(DataLoader(Timed(2), 2, num_workers=1, worker_init_fn=init), 1) == [[[0, 1]]]


class Picky(LookupError):
    def __init__(self, one, two):
        super().__init__(one, two)


def test_an_exception_arrives_as_its_own_type_and_the_pass_goes_on():
    class Local(Exception):
        pass

    raised = [KeyError("k"), Local("l"), Picky(1, 2), StopIteration(), podlink.Error(5, "e")]
    arrive = [KeyError, Local, LookupError, RuntimeError, podlink.Error]

    class Failing(Numbers):
        def __getitem__(self, key):
            if key < len(raised):
                raise raised[key]
            return key

    batches = iter(DataLoader(Failing(6), num_workers=2))
    for kind in arrive:
        with pytest.raises(kind, match=r"(?s)in DataLoader worker.*\n +raise raised"):
            next(batches)
    assert plain(list(batches)) == [[5]]


@pytest.mark.parametrize("dataset", [Numbers(4), Shuffled(4)])
def test_a_worker_init_fn_that_fails_is_reported(dataset):
    with pytest.raises(ZeroDivisionError, match="worker process"):
        list(DataLoader(dataset, num_workers=2, worker_init_fn=lambda worker: 1 / 0))
    with pytest.raises(RuntimeError, match=r"exited unexpectedly.*exit status 7"):
        list(DataLoader(dataset, num_workers=2, worker_init_fn=lambda worker: os._exit(7)))


class Held(Numbers):
    """Sample 0 waits until it is let go."""

    def __init__(self, length):
        super().__init__(length)
        self.go = multiprocessing.Event()

    def __getitem__(self, key):
        if key == 0:
            self.go.wait()
        return key


def test_a_time_out_loses_nothing():
    dataset = Held(3)
    batches = iter(DataLoader(dataset, num_workers=1, timeout=0.2))
    with pytest.raises(RuntimeError, match=r"timed out after 0.2 seconds"):
        next(batches)
    dataset.go.set()
    seen = []
    while len(seen) < 3:
        try:
            seen.append(next(batches).item())
        except RuntimeError as error:
            assert "timed out" in str(error)
    assert seen == [0, 1, 2]


def test_out_of_order_a_slow_batch_holds_up_no_other():
    dataset = Held(12)
    batches = iter(DataLoader(dataset, num_workers=2, in_order=False))
    first = [next(batches).item() for _ in range(6)]
    dataset.go.set()
    assert 0 not in first
    assert sorted(first + [batch.item() for batch in batches]) == list(range(12))


def test_batches_are_pinned_ahead_of_need(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda x: (x.item(), threading.current_thread().name)
    )
    for dataset in (Numbers(5), Shuffled(5)):
        values, threads = zip(*DataLoader(dataset, num_workers=2, pin_memory=True), strict=True)
        assert sorted(values) == list(range(5))
        assert threading.current_thread().name not in threads
    assert [value for value, _ in DataLoader(Numbers(2), pin_memory=True)] == [0, 1]
