"""Data sets under Lightning, on two ranks. test_recipes.py runs this."""

import os

import lightning
import pytest
import torch
from jobs import (
    LocalBatches,
    assert_same_batches,
    failure,
    from_step,
    kill_and_resume,
    on_ranks,
    serving,
    worker,
)
from torch.utils.data import DataLoader, DistributedSampler
from torch_jobs import watched

import podlink
from podlink.torch import Batches, Samples

import with_lightning  # isort: skip

STEPS = 10


class InOrder(DistributedSampler):
    """Passes Lightning's epoch on to the data set, and repeats no batch to fill a step."""

    def __init__(self, batches, drop_last):
        super().__init__(batches, 2, int(os.environ["RANK"]), shuffle=False, drop_last=drop_last)

    def set_epoch(self, epoch):
        self.dataset.set_epoch(epoch)

    def __len__(self):
        return len(list(iter(self)))

    def __iter__(self):
        return (i for step, i in enumerate(super().__iter__()) if i == 2 * step + self.rank)


def local(name):
    batches = LocalBatches(name)
    return DataLoader(batches, None, sampler=InOrder(batches, drop_last=name == "train"))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    def run(folder):
        model, scores = with_lightning.fit(folder, local("train"), local("val"))
        x, y = map(torch.tensor, worker.points(worker.sample_ids("val", 0)))
        assert scores[-1] == pytest.approx(int((model.layers(x).argmax(-1) == y).sum()) / 37)
        return model, scores

    outcomes = on_ranks(watched(run), tmp_path_factory.mktemp("local"))
    for rank in outcomes:
        rank.seen.pop()  # the whole of "val", from just above
    return outcomes


def test_the_recipe_sees_what_lightning_sees_on_local_data(reference, tmp_path):
    assert [kind for kind, _ in reference[0].seen[:3]] == ["val", "val", "train"]
    killed, resumed, made = kill_and_resume(watched(with_lightning.main), tmp_path, 18)
    assert_same_batches(reference, killed, resumed, saved_at=16, killed_at=18)
    for whole, rest in zip(reference, resumed, strict=True):
        weights, scores = whole.result
        assert rest.result == (weights, scores[1:])
    assert min(made) == (1, 2 * (16 - STEPS))
    assert not any("will be dropped" in text for text in resumed[0].warnings)


def views(name, address, **options):
    return Batches(name, [address], **options)


def datasets(name, address, **options):
    ranks = {"rank": int(os.environ["RANK"]), "world_size": 2}
    return podlink.Node().dataset(name, [address], device="cpu", **ranks, **options)


@pytest.mark.parametrize("open_data", [views, datasets])
@pytest.mark.parametrize("save_every", [None, STEPS], ids=["after an epoch", "at its last step"])
def test_a_checkpoint_between_epochs_resumes_with_the_next(
    reference, tmp_path, open_data, save_every
):
    @watched
    def run(folder, address):
        train, val = open_data("train", address), open_data("val", address, remainder="uneven")
        return with_lightning.fit(folder, train, val, save_every)

    _, resumed, made = kill_and_resume(run, tmp_path, 2 * STEPS + 2)
    for whole, rest in zip(reference, resumed, strict=True):
        assert from_step(rest.seen, 0) == from_step(whole.seen, 2 * STEPS)
        assert rest.result[0] == whole.result[0]
    if open_data is views:  # a Dataset fetches as soon as Lightning makes an iterator
        assert min(made) == (2, 0)


def test_a_stream_resumes_from_what_rank_0_stored(tmp_path):
    @watched
    def run(folder, address):
        train, val = views("stream", address, steps=7), views("stream", address, remainder="uneven")
        return with_lightning.fit(folder, train, val)

    with serving() as served:
        whole = on_ranks(run, tmp_path / "whole", served.address)
    killed, resumed, _ = kill_and_resume(run, tmp_path / "killed", 14)
    assert_same_batches(whole, killed, resumed, saved_at=12, killed_at=14)


def fit(train, val=None, **options):
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False, **options
    )
    trainer.fit(model := with_lightning.Classifier(), train, val)
    return model, model.scores


@pytest.mark.parametrize("open_data", [views, datasets])
def test_short_epochs_and_validations_within_them_have_lightnings_epoch(open_data):
    @watched
    def run(open_data):
        options = {"limit_train_batches": 4, "val_check_interval": 2, "devices": 2}
        return fit(open_data("train"), open_data("train"), **options)

    with serving() as served:
        remote = on_ranks(run, lambda name: open_data(name, served.address))
    if open_data is views:
        assert any("1 of its batches will be dropped" in text for text in remote[0].warnings)
    assert [rank.seen for rank in remote] == [rank.seen for rank in on_ranks(run, local)]


def test_what_would_resume_at_the_wrong_batch_is_refused():
    def run(address):
        samples = Samples("train", [address], batch_size=8)
        return {
            "pass it to Lightning itself": failure(fit, DataLoader(views("train", address), None)),
            "use podlink.torch.Batches": failure(fit, DataLoader(samples, 8)),
            "give steps=": failure(fit, views("stream", address)),
        }

    with serving() as served:
        (rank,) = on_ranks(run, served.address, ranks=1)
    for expected, message in rank.result.items():
        assert expected in message
