"""podlink.torch, and received batches in JAX and TensorFlow."""

import collections
import concurrent.futures
import functools
import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import TIMEOUT, run_script
from torch.utils.data import DataLoader, DistributedSampler

import podlink
from podlink._dlpack import dtypes
from podlink.torch import FeedDataset, as_tensors, exchange_addresses, serve_epochs

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def worker():
    with podlink.Node() as node:
        yield node


@pytest.fixture
def trainer():
    with podlink.Node(fabric="shm") as node:
        yield node


@pytest.fixture
def in_background(worker, background):
    return functools.partial(background, serve_epochs, worker)


def mapping_of(pointer):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= pointer < end:
                return line
    raise AssertionError(f"{pointer:x} is not mapped")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_a_dataset_yields_tensors_on_the_workers_shared_memory(worker, trainer, dtype):
    sent = torch.rand(512, 512).to(dtype)
    worker.serve("f", [{"x": sent}])
    (batch,) = DataLoader(FeedDataset("f", worker.address, node=trainer), batch_size=None)
    assert batch["x"].dtype == dtype
    assert torch.equal(batch["x"].float(), sent.float())
    assert "memfd" in mapping_of(batch["x"].data_ptr())
    assert batch["x"].zero_().float().sum() == 0


def test_bfloat16_needs_no_ml_dtypes(worker, trainer, monkeypatch):
    monkeypatch.setattr(dtypes, "ml_dtype", lambda name: None)
    worker.serve("f", [torch.full((3, 11), 1.5, dtype=torch.bfloat16)])
    (array,) = trainer.read("f", worker.address, connect_timeout=TIMEOUT)
    tensor = as_tensors(array)
    assert isinstance(array, podlink.Tensor)
    assert (tensor.dtype, tensor.sum()) == (torch.bfloat16, 49.5)
    assert tensor.data_ptr() == array.bits.ctypes.data


def test_the_form_is_kept_and_so_is_what_torch_cannot_hold(worker):
    lacking = [np.array(["a"]), np.ones(1, ">f4"), np.ones(1, ml_dtypes.float8_e3m4)]
    worker.serve("f", [(Pair(np.ones((0, 2)), torch.tensor(7)), {"k": [None, "text", 3]}, lacking)])
    ((pair, plain, kept),) = FeedDataset("f", [worker.address])
    assert (pair.left.size(), pair.right.dim(), pair.right.item()) == ((0, 2), 0, 7)
    assert plain == {"k": [None, "text", 3]}
    assert [array.dtype for array in kept] == [array.dtype for array in lacking]


def test_each_pass_is_an_epoch_of_the_loader(worker, in_background):
    sampler = DistributedSampler(range(40), num_replicas=1, rank=0)
    loader = DataLoader(
        range(40), 4, sampler=sampler, num_workers=2, multiprocessing_context="fork"
    )
    serving = in_background("f", loader, 3)
    dataset = FeedDataset("f", worker.address, connect_timeout=TIMEOUT)
    orders = [tuple(torch.cat(list(dataset)).tolist()) for _ in range(3)]
    serving.result(TIMEOUT)
    assert [sorted(order) for order in orders] == [list(range(40))] * 3
    assert (len(set(orders)), dataset.epoch) == (3, 3)


def test_a_pass_that_is_left_early_is_taken_up_again(worker, in_background):
    serving = in_background("f", lambda epoch: [(epoch, i) for i in range(5)], 9, first_epoch=7)
    dataset = FeedDataset("f", worker.address)
    dataset.set_epoch(7)
    assert next(iter(dataset)) == (7, 0)
    assert sorted(dataset) == [(7, i) for i in range(1, 5)]
    assert list(dataset) == [(8, i) for i in range(5)]
    serving.result(TIMEOUT)


def test_passes_of_counted_steps(worker, in_background):
    serving = in_background("f", lambda epoch: [(epoch, i) for i in range(5)], 4)
    dataset = FeedDataset("f", worker.address)
    for epoch in range(2):  # every batch, but never the end
        assert list(itertools.islice(dataset, 5)) == [(epoch, i) for i in range(5)]
    dataset.set_epoch(2)
    assert list(itertools.islice(dataset, 2)) == [(2, 0), (2, 1)]
    dataset.set_epoch(3)
    assert list(dataset) == [(3, i) for i in range(5)]
    serving.result(TIMEOUT)


@pytest.mark.parametrize("consumers", [None, 2])
def test_two_trainers_share_each_epoch_of_two_workers(worker, trainer, consumers):
    nodes = (worker, trainer)

    def serve(index):
        def batches(epoch):
            return [(epoch, i) for i in range(index, 40, 2)]

        serve_epochs(nodes[index], "f", batches, 8, readers=2, consumers=consumers)

    def train(rank):
        dataset = FeedDataset("f", [n.address for n in nodes], consumer=consumers and rank)
        return [list(dataset) for _ in range(8)]

    pool = concurrent.futures.ThreadPoolExecutor()
    serving, training = pool.map(serve, range(2)), pool.map(train, range(2))
    pool.shutdown(wait=False)
    for epoch, (first, second) in enumerate(zip(*training, strict=True)):
        assert sorted(first + second) == [(epoch, i) for i in range(40)]
    list(serving)


def test_a_late_trainer_holds_up_no_other_and_finds_its_epochs(worker, in_background):
    serving = in_background("f", range(3), 4, readers=2, cache_bytes=1000)
    for name in ("early", "late"):
        assert not serving.done()
        dataset = FeedDataset("f", worker.address, trainer=name)
        assert [list(dataset) for _ in range(4)] == [[0, 1, 2]] * 4
    serving.result(TIMEOUT)


def test_endless_coordinated_epochs_do_not_pile_up(worker, in_background):
    serving = in_background("f", range(5), None, consumers=2)
    ranks = [FeedDataset("f", worker.address, consumer=rank) for rank in range(2)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for _ in range(10):
            assert list(pool.map(list, ranks)) == [[0, 2], [1, 3]]
    assert len(worker.stats()["feeds"]["served"]) <= 3
    worker.close()
    assert isinstance(serving.exception(TIMEOUT), podlink.Error)


def test_an_iterator_cannot_make_two_epochs(worker):
    with pytest.raises(podlink.Error, match="only once"):
        serve_epochs(worker, "f", iter([1]), 2)


def test_loader_workers_are_refused_before_a_batch_is_taken(worker):
    worker.serve("f", range(3))
    dataset = FeedDataset("f", worker.address)
    with pytest.raises(Exception, match="use num_workers=0"):
        list(DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork"))
    assert list(dataset) == [0, 1, 2]


def test_a_dataset_can_be_sent_to_another_process(worker):
    worker.serve("f", range(3))
    assert list(pickle.loads(pickle.dumps(FeedDataset("f", worker.address)))) == [0, 1, 2]


def test_a_device_tensor_is_refused_at_both_ends_of_a_feed(worker):
    feed = worker.serve("f", [torch.ones(1), {"x": torch.ones(1, device="meta")}])
    batches = iter(FeedDataset("f", worker.address))
    assert next(batches).tolist() == [1]
    for end in (lambda: next(batches), lambda: feed.wait(TIMEOUT)):
        with pytest.raises(podlink.Error, match=r"on device meta.*\.cpu\(\)"):
            end()


def test_exchanging_addresses_needs_a_process_group(worker):
    with pytest.raises(podlink.Error, match="init_process_group"):
        exchange_addresses(worker)


def test_podlink_alone_imports_no_framework():
    check = "import sys, podlink.cli; assert not {'torch', 'jax', 'tensorflow'} & set(sys.modules)"
    run_script(check)


@pytest.mark.parametrize("fabric", ["shm", "tcp"])
@pytest.mark.parametrize("items", [3, 1001, 100_003], ids=["tiny", "packed", "large"])
def test_jax_and_tensorflow_take_a_feeds_batches_in_place(worker, fabric, items):
    """Both copy or fail where an array is not aligned, as within a pack it might not be."""
    import jax
    import tensorflow as tf

    worker.serve("f", [(np.ones(1, np.uint8), np.full(items, i, np.float32)) for i in range(20)])
    with podlink.Node(fabric=fabric) as trainer:
        arrays = [x for _, x in trainer.read("f", worker.address, connect_timeout=TIMEOUT)]
    assert len(arrays) == 20
    for i, array in enumerate(arrays):
        assert jax.dlpack.from_dlpack(array).unsafe_buffer_pointer() == array.ctypes.data
        tensor = tf.experimental.dlpack.from_dlpack(array.__dlpack__())
        array[0] += 1
        assert tf.reduce_sum(tensor).numpy() == i * items + 1


class Shifted(torch.utils.data.Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return 10 * self.epoch + index


def two_passes(worker, in_background, loader):
    serving = in_background("f", loader, 2)
    dataset = FeedDataset("f", worker.address, connect_timeout=TIMEOUT)
    passes = [torch.cat(list(dataset)).tolist() for _ in range(2)]
    serving.result(TIMEOUT)
    return passes


def test_a_nested_sampler_shuffles_each_epoch(worker, in_background):
    def order(epoch):
        sampler.set_epoch(epoch)
        return list(sampler)

    sampler = DistributedSampler(range(16), num_replicas=1, rank=0)
    loader = DataLoader(range(16), batch_sampler=torch.utils.data.BatchSampler(sampler, 4, False))
    assert two_passes(worker, in_background, loader) == [order(0), order(1)]


def test_nested_data_sets_are_told_the_epoch(worker, in_background):
    data = torch.utils.data.Subset(Shifted() + Shifted(), [0, 7])
    assert two_passes(worker, in_background, DataLoader(data, 2)) == [[0, 3], [10, 13]]


def test_persistent_workers_that_miss_the_epoch_are_warned_of(worker, in_background):
    loader = DataLoader(
        Shifted(), 2, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    with pytest.warns(RuntimeWarning, match="persistent_workers=False"):
        two_passes(worker, in_background, loader)


def test_an_epoch_that_was_read_to_its_end_is_refused_and_the_next_is_not(worker, in_background):
    serving = in_background("f", range(3), 2)
    dataset = FeedDataset("f", worker.address)
    assert list(dataset) == [0, 1, 2]
    dataset.set_epoch(0)
    with pytest.raises(podlink.Error, match="read only once"):
        list(dataset)
    dataset.set_epoch(1)
    assert list(dataset) == [0, 1, 2]
    serving.result(TIMEOUT)


def test_an_interrupt_while_a_batch_is_converted_loses_nothing(worker, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    worker.serve("f", [np.full(1, i) for i in range(3)])
    dataset = FeedDataset("f", worker.address)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "from_numpy", interrupt)
        list(dataset)
    assert torch.cat(list(dataset)).tolist() == [0, 1, 2]
