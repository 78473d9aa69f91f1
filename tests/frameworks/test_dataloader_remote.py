"""A DataLoader with workers that the user runs."""

import itertools

import numpy as np
import pytest
import torch
from dataloader_sets import Augmented, Numbers, Shuffled, epochs, plain
from helpers import raises
from torch.utils import data

import podlink
from podlink._batch.kinds import objects
from podlink.torch import DataLoader, serve_dataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def nodes(stack):
    return [stack.enter_context(podlink.Node()) for _ in range(2)]


def serve(nodes, *arguments, **options):
    for node in nodes:
        serve_dataset(node, *arguments, **options)
    return [node.address for node in nodes]


def two_epochs(kind, *arguments, **options):
    return epochs(kind(*arguments, generator=torch.Generator().manual_seed(0), **options), 2)


def test_remote_workers_make_what_local_ones_would(nodes):
    addresses = serve(nodes, Augmented(21))
    expected = two_epochs(DataLoader, Augmented(21), 2, True, num_workers=1)
    assert two_epochs(DataLoader, range(21), 2, True, workers=addresses) == expected
    unordered = two_epochs(
        DataLoader, range(21), 2, True, workers=lambda: addresses, in_order=False
    )
    assert list(map(sorted, unordered)) == list(map(sorted, expected))


def test_an_iterable_comes_in_torchs_order(nodes):
    addresses = serve(nodes, Shuffled(40), num_workers=3, name="web")
    expected = two_epochs(data.DataLoader, Shuffled(40), 2, num_workers=3)
    assert two_epochs(DataLoader, Shuffled(0), 2, workers=addresses, dataset_name="web") == expected


@pytest.mark.parametrize("dataset", [Augmented(60), Shuffled(60)], ids=["map", "iterable"])
def test_a_pass_survives_a_worker_and_a_resume(nodes, dataset):
    addresses = serve(nodes, dataset, num_workers=3 if isinstance(dataset, Shuffled) else None)
    expected = two_epochs(DataLoader, dataset, 2, workers=addresses)
    loader, resumed = [
        DataLoader(dataset, 2, workers=addresses, generator=torch.Generator().manual_seed(seed))
        for seed in (0, 1)
    ]
    batches = iter(loader)
    first = plain(list(itertools.islice(batches, 4)))
    resumed.load_state_dict(loader.state_dict())
    nodes[0].close()
    assert first + plain(list(batches)) == expected[0]
    assert epochs(resumed, 2) == [expected[0][4:], expected[1]]


def test_the_workers_collate_and_may_have_a_secret():
    with podlink.Node(secret="a long secret of ours") as worker:
        with podlink.Node(None, secret="a long secret of ours") as node:
            addresses = serve([worker], Numbers(4), sum)
            loader = DataLoader(range(4), 2, workers=addresses, node=node, prefetch_factor=1)
            assert epochs(loader, 2) == [[1, 5]] * 2
            assert not node.closed


def test_another_data_set_is_refused(node):
    addresses = serve([node], Numbers(5))
    node.serve_dataset("plain", lambda epoch, index: index, length=5)
    for dataset, options, message in [
        (range(6), {}, "5 samples at the workers, but 6 here"),
        (Shuffled(5), {}, "map-style at the workers, but iterable here"),
        (range(5), {"collate_fn": sum}, "have no collate_fn"),
        (range(5), {"dataset_name": "plain"}, "not served by"),
    ]:
        with raises(podlink.Code.FAILED_PRECONDITION, message):
            list(DataLoader(dataset, workers=addresses, **options))


@pytest.mark.parametrize("keys", [[0, 0], np.zeros(2, int), torch.zeros(2, dtype=int)])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_sampler_may_reuse_its_keys(nodes, keys, is_remote):
    class Reusing:
        def __iter__(self):
            for first in range(0, 12, 2):
                keys[0], keys[1] = first, first + 1
                yield keys

    options = {"workers": serve(nodes, Numbers(12))} if is_remote else {"num_workers": 1}
    loader = DataLoader(Numbers(12), batch_sampler=Reusing(), **options)
    expected = np.arange(12).reshape(6, 2).tolist()
    assert epochs(loader, 1) == [expected]
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert epochs(loader, 1) == [expected[1:]]


class Ordinary:
    def __init__(self, samples):
        self.ids = torch.tensor(samples)


class Reduced(Ordinary):
    def __reduce__(self):
        return Reduced, (self.ids.tolist(),)


@pytest.mark.parametrize("in_order", [True, False])
def test_a_loaders_own_workers_send_an_ordinary_class(in_order):
    (batch,) = DataLoader(range(2), 2, num_workers=1, collate_fn=Ordinary, in_order=in_order)
    assert type(batch) is Ordinary and batch.ids.tolist() == [0, 1]
    with pytest.raises(podlink.Error, match="register_type"):
        list(DataLoader(range(2), num_workers=1, collate_fn=Reduced))


def test_no_other_peer_sends_an_ordinary_class(nodes):
    with pytest.raises(podlink.Error, match="register_type"):
        list(DataLoader(range(2), workers=serve(nodes, range(2), Ordinary)))

    def as_a_local_worker(samples):
        objects.sending.set(True)
        return Ordinary(samples)

    addresses = serve(nodes, range(2), as_a_local_worker, name="posing")
    with pytest.raises(podlink.Error, match="only a DataLoader's own workers"):
        list(DataLoader(range(2), workers=addresses, dataset_name="posing"))
