"""podlink.torch.DataLoader under Lightning and Accelerate. test_recipes.py runs this."""

import itertools

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from jobs import failure, from_step, on_ranks, worker
from torch.utils.data import DistributedSampler
from torch_jobs import LocalSamples, watched

import podlink.torch

import with_lightning  # isort: skip

STEPS = 11


@watched
def under_lightning(folder, kind, save_every=4, **options):
    train = kind(LocalSamples("train"), worker.BATCH_SIZE, shuffle=True, **options)
    val = kind(LocalSamples("val"), worker.BATCH_SIZE, **options)
    model, scores = with_lightning.fit(folder, train, val, save_every)
    assert type(model.trainer.train_dataloader) is kind
    assert model.trainer.train_dataloader.num_workers == train.num_workers
    return model, scores


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return on_ranks(under_lightning, tmp_path_factory.mktemp("torch"), torch.utils.data.DataLoader)


WORKER = {"num_workers": 1}


@pytest.mark.parametrize(
    ("options", "save_every", "saved_at"),
    [
        pytest.param(WORKER, 4, 16, id="in mid-epoch"),
        pytest.param(WORKER, None, STEPS, id="after an epoch"),
        pytest.param({}, STEPS, STEPS, id="at its last step, with no workers"),
        pytest.param({**WORKER, "persistent_workers": True}, STEPS, STEPS, id="at its last step"),
    ],
)
def test_lightning_deals_it_to_the_ranks_and_resumes_it(
    reference, tmp_path, options, save_every, saved_at
):
    def run():
        return under_lightning(tmp_path, podlink.torch.DataLoader, save_every, **options)

    killed, resumed = on_ranks(run, kill_after=18), on_ranks(run)
    for whole, first, second in zip(reference, killed, resumed, strict=True):
        assert first.seen + from_step(whole.seen, 18) == whole.seen
        assert from_step(second.seen, 0) == from_step(whole.seen, saved_at)
        assert second.result[0] == whole.result[0]


class Absent(LocalSamples):
    def __getitem__(self, index):
        raise AssertionError("only the remote worker has the samples")


def test_lightning_keeps_its_remote_workers(reference, tmp_path):
    def run():
        node = podlink.Node()
        for name in worker.SAMPLES:
            podlink.torch.serve_dataset(node, LocalSamples(name), name=name)

        def loader(name, **options):
            remote = {"workers": [node.address], "dataset_name": name}
            return podlink.torch.DataLoader(Absent(name), worker.BATCH_SIZE, **remote, **options)

        return with_lightning.fit(tmp_path, loader("train", shuffle=True), loader("val"))

    assert [rank.seen for rank in on_ranks(watched(run))] == [rank.seen for rank in reference]


def test_accelerate_resumes_one_that_it_has_not_prepared(tmp_path):
    def run():
        accelerator = Accelerator(cpu=True)
        samples = LocalSamples("train")

        def loader(kind):
            return kind(samples, worker.BATCH_SIZE, sampler=DistributedSampler(samples))

        def ids(batches):
            return [x.tolist() for x, _ in batches]

        first, second = loader(podlink.torch.DataLoader), loader(podlink.torch.DataLoader)
        accelerator.register_for_checkpointing(first)
        first.sampler.set_epoch(2)
        batches = iter(first)
        taken = ids(next(batches) for _ in range(4))
        accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()

        accelerator = Accelerator(cpu=True)
        accelerator.register_for_checkpointing(second)
        accelerator.load_state(tmp_path)
        whole = loader(torch.utils.data.DataLoader)
        whole.sampler.set_epoch(second.sampler.epoch)
        assert second.sampler.epoch == 2 and taken + ids(second) == ids(whole)

    on_ranks(run)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, length=23):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index, torch.rand(())


class Counting(torch.utils.data.IterableDataset):
    def __init__(self, length=23):
        self.length = length

    def __iter__(self):
        return ((index, torch.zeros(())) for index in range(self.length))


def prepared(kind, dataset, config, **options):
    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))
    shuffle = not isinstance(dataset, Counting)
    _, loader = accelerator.prepare(torch.nn.Linear(1, 1), kind(dataset, 4, shuffle, **options))
    return accelerator, loader


CASES = [
    (Noisy, {}),
    (Noisy, {"split_batches": True}),
    (Noisy, {"use_seedable_sampler": True}),
    (Noisy, {"dispatch_batches": True}),
    (Counting, {}),
    (Counting, {"dispatch_batches": False}),
]


@pytest.mark.parametrize("ranks", [1, 2])
def test_accelerate_prepares_it_as_it_does_torchs(ranks):
    def train(kind, dataset, config, **options):
        accelerator, loader = prepared(kind, dataset, config, **options)
        accelerator.gradient_accumulation_steps = 2
        seen = []
        for each in (loader, loader, skip_first_batches(loader, 1)):
            assert type(each.base_dataloader) is kind
            for ids, _ in each:
                with accelerator.accumulate():
                    gathered = accelerator.gather_for_metrics(ids)
                    seen.append((ids.tolist(), gathered.tolist(), accelerator.sync_gradients))
        return seen

    def run():
        node = podlink.Node()
        podlink.torch.serve_dataset(node, Noisy())
        for make, config in CASES:
            dataset = make()
            expected = train(torch.utils.data.DataLoader, dataset, config, **WORKER)
            assert train(podlink.torch.DataLoader, dataset, config, **WORKER) == expected
            if isinstance(dataset, Noisy):
                remote = {"workers": [node.address]}
                assert train(podlink.torch.DataLoader, range(23), config, **remote) == expected

    on_ranks(run, ranks=ranks)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_prepared_loader_resumes_from_save_state(tmp_path, ranks):
    def train(make, config, options, folder, save_at=None):
        dataset = make(22)  # Accelerate pads an odd dispatch from the first batch of its pass
        accelerator, loader = prepared(podlink.torch.DataLoader, dataset, config, **options)
        unread = accelerator.prepare(podlink.torch.DataLoader(dataset, 4))
        accelerator.register_for_checkpointing(loader, unread)
        if save_at is None:
            accelerator.load_state(folder)
        seen = []
        while loader.iteration < 3:
            for ids, noise in loader:
                seen.append((ids.tolist(), noise.tolist(), torch.rand(()).item()))  # as dropout
                if len(seen) == save_at:
                    accelerator.save_state(folder)
                    accelerator.wait_for_everyone()
        return seen

    def run():
        steps = [6 // ranks + 1, 2 * 6 // ranks]  # in mid-epoch, and at an epoch's last step
        for number, (case, step) in enumerate(itertools.product(CASES, steps)):
            options = {} if number % 4 == 3 else {**WORKER, "persistent_workers": True}
            whole = train(*case, options, tmp_path / str(number), step)
            assert train(*case, options, tmp_path / str(number)) == whole[step:], (case, step)

    on_ranks(run, ranks=ranks)


def test_skipping_keeps_the_augmentation_and_the_remote_workers():
    def run():
        Accelerator(cpu=True)
        node = podlink.Node()
        podlink.torch.serve_dataset(node, Noisy())

        def noise(skip):
            torch.manual_seed(0)
            loader = podlink.torch.DataLoader(range(23), 4, workers=[node.address])
            return [values.tolist() for _, values in skip(loader)]

        assert noise(lambda loader: skip_first_batches(loader, 2)) == noise(list)[2:]

    on_ranks(run, ranks=1)


def test_what_accelerate_would_lose_is_refused():
    def run():
        kind, config = podlink.torch.DataLoader, {"dispatch_batches": False}
        message = failure(lambda: prepared(kind, Counting(), config, workers=["127.0.0.1:1"]))
        assert "every rank would get every sample" in message
        accelerator, loader = prepared(torch.utils.data.DataLoader, Noisy(), {})
        assert type(loader.base_dataloader) is torch.utils.data.DataLoader
        next(iter(loader := kind(Noisy())))
        loader.load_state_dict(loader.state_dict())
        assert "would lose the state" in failure(accelerator.prepare, loader)

    on_ranks(run)
