"""podlink.torch.DataLoader under Lightning and Accelerate. test_recipes.py runs this."""

import pytest
import torch
from accelerate import Accelerator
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


def test_accelerate_refuses_to_rebuild_it_and_resumes_it_as_it_is(tmp_path):
    def run():
        accelerator = Accelerator(cpu=True)
        samples = LocalSamples("train")

        def loader(kind):
            return kind(samples, worker.BATCH_SIZE, sampler=DistributedSampler(samples))

        def ids(batches):
            return [x.tolist() for x, _ in batches]

        first, second = loader(podlink.torch.DataLoader), loader(podlink.torch.DataLoader)
        assert "Leave it out of prepare" in failure(accelerator.prepare, first)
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
