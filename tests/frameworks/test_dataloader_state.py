"""A DataLoader resumes from its state_dict."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from dataloader_sets import Augmented, Numbers, Shuffled, epochs, plain
from helpers import raises
from torch.utils import data

from podlink import Code
from podlink.torch import DataLoader

# Once an earlier test has started JAX, it warns at every fork.
pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:This DataLoader will create", "ignore:.*JAX is multithreaded"
)


class Mixed(data.Sampler):
    """Has an epoch and a generator of its own, and uses two global ones."""

    def __init__(self):
        self.epoch, self.own = 0, np.random.default_rng(random.getrandbits(9))

    def __iter__(self):
        self.epoch += 1
        order = np.roll(np.random.permutation(self.own.permutation(14)), self.epoch).tolist()
        return iter(random.sample(order, 14))


LOADERS = {
    "shuffled": lambda **more: DataLoader(Augmented(14), 2, True, **more),
    "generator": lambda **more: DataLoader(
        Augmented(14),
        2,
        True,
        generator=torch.Generator().manual_seed(random.getrandbits(9)),
        **more,
    ),
    "own sampler": lambda **more: DataLoader(Augmented(14), 2, sampler=Mixed(), **more),
    "iterable": lambda **more: DataLoader(Shuffled(14), 2, **more),
}


def seeded(seed, make, *arguments, **options):
    for each in (torch.manual_seed, random.seed, np.random.seed):
        each(seed)
    return make(*arguments, **options)


def through_json(loader):
    return json.loads(json.dumps(loader.state_dict()))


def state_after(loader, steps):
    batches = iter(loader)
    return plain(list(itertools.islice(batches, steps))), through_json(loader)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent"],
)
@pytest.mark.parametrize("kind", LOADERS)
def test_every_state_gives_the_rest_and_the_later_epochs(kind, options):
    loader = seeded(0, LOADERS[kind], **options)
    states, seen = {(0, 0): through_json(loader)}, []
    for epoch in range(3):
        seen.append([])
        for step, batch in enumerate(loader, 1):
            seen[-1].append(plain(batch))
            states[epoch, step] = through_json(loader)
        states[epoch + 1, 0] = through_json(loader)
    some = [(0, 0), (1, 0), (1, 1), (1, 5), (1, len(seen[1]))]
    for epoch, step in some if options else list(states)[:-1]:
        resumed = seeded(1, LOADERS[kind], **options)
        resumed.load_state_dict(states[epoch, step])
        assert through_json(resumed) == states[epoch, step]
        assert epochs(resumed, 3 - epoch) == [seen[epoch][step:], *seen[epoch + 1 :]]


def test_a_resumed_loader_makes_no_skipped_batch_and_keeps_its_place_until_it_is_read():
    class Refusing(Numbers):
        def __getitem__(self, key):
            assert key >= 6
            return key

    Refusing.__name__ = "Numbers"
    _, state = state_after(DataLoader(Numbers(10), 2, num_workers=1), 3)
    for options in ({}, {"num_workers": 2, "persistent_workers": True}):
        loader = DataLoader(Refusing(10), 2, **options)
        loader.load_state_dict(state)
        iter(loader)
        assert epochs(loader, 1) == [[[6, 7], [8, 9]]]


def test_the_models_draws_go_on_as_they_would_have():
    def train(loader, count):
        return [(plain(b), torch.rand(()).item()) for _ in range(count) for b in loader]

    loader = seeded(0, LOADERS["shuffled"], num_workers=1)
    batches = iter(loader)
    next(batches), torch.rand(9)
    state = loader.state_dict()
    expected = train(batches, 1) + train(loader, 1)
    resumed = seeded(1, LOADERS["shuffled"])
    resumed.load_state_dict(state)
    assert train(resumed, 2) == expected


def ranks(world_size, batch_size=2, drop_last=False):
    dataset = Numbers(29)
    return [
        DataLoader(
            dataset,
            batch_size,
            sampler=data.DistributedSampler(dataset, world_size, rank, drop_last=drop_last),
        )
        for rank in range(world_size)
    ]


def in_turn(each_ranks_batches):
    samples = [np.hstack(batches).tolist() for batches in each_ranks_batches]
    return [sample for row in zip(*samples, strict=True) for sample in row]


@pytest.mark.parametrize("drop_last", [False, True])
def test_any_ranks_state_resumes_on_any_world_size(drop_last):
    (whole,) = ranks(1)
    whole.sampler.set_epoch(4)
    order, seen, state = list(whole.sampler), [], None
    for world_size, batch_size, steps in [(2, 2, 2), (2, 2, 1), (3, 1, 2), (3, 1, 1), (3, 4, None)]:
        if steps is None:
            world_size = 5
        loaders = ranks(world_size, batch_size, drop_last)
        for loader in loaders:
            loader.load_state_dict(state) if state else loader.sampler.set_epoch(4)
        batches, states = zip(*[state_after(loader, steps) for loader in loaders], strict=True)
        seen, state = seen + in_turn(batches), states[-1]
    assert seen == (order[:26] if drop_last else order + order[:2])
    assert len(epochs(loaders[0], 1)[0]) == len(loaders[0])


def test_a_samplers_new_epoch_replaces_a_loaded_position():
    _, state = state_after(ranks(2)[0], 3)
    fresh, resumed = ranks(2)[0], ranks(2)[0]
    resumed.load_state_dict([state, state])
    for loader in (fresh, resumed):
        loader.sampler.set_epoch(1)
    assert epochs(resumed, 1) == epochs(fresh, 1)


def test_a_pass_out_of_order_resumes_with_what_is_missing():
    first, state = state_after(DataLoader(Numbers(30), num_workers=2, in_order=False), 11)
    resumed = DataLoader(Numbers(30))
    resumed.load_state_dict(state)
    assert sorted(first + epochs(resumed, 1)[0]) == [[n] for n in range(30)]


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    _, state = state_after(DataLoader(Numbers(10), 2, shuffle=True), 1)
    before = torch.manual_seed(5).get_state()
    for other, message in [
        (DataLoader(Numbers(11), 2), "length is 10 and not 11"),
        (DataLoader(Augmented(10), 2), "class is 'Numbers' and not 'Augmented'"),
        (DataLoader(Numbers(10), 3), "batch_size is 2 in the state and 3 here"),
    ]:
        with raises(Code.FAILED_PRECONDITION, message):
            other.load_state_dict(state)
    loader = DataLoader(Numbers(10), 2)
    for bad, message in [
        ({}, "is not from"),
        ([], "is not from"),
        (state | {"version": 2}, "version 2"),
        (state | {"pass": state["pass"] | {"taken": -1}}, "damaged"),
        (state | {"pass": {"seed": 1}}, "damaged"),
        (state | {"generators": {"torch": {"tensor": "AAAA"}}}, "damaged"),
    ]:
        with raises(Code.INVALID_ARGUMENT, message):
            loader.load_state_dict(bad)
    assert torch.equal(torch.get_rng_state(), before)
    loader.load_state_dict(state)
    with raises(Code.FAILED_PRECONDITION, "does not repeat the order"):
        iter(loader)


@pytest.mark.parametrize("kind", ["shuffled", "iterable"])
def test_a_state_of_version_1_resumes(kind):
    """The fixture holds states from step 3 of the second epoch, and the batches that followed."""
    stored = json.loads((Path(__file__).parent / "dataloader_states.json").read_text())[kind]
    loader = LOADERS[kind](num_workers=2)
    loader.load_state_dict(stored["state"])
    assert epochs(loader, 2) == stored["batches"]
