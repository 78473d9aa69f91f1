"""Data sets under Accelerate, on two ranks. test_recipes.py runs this."""

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from jobs import assert_same_batches, failure, kill_and_resume, on_ranks, serving, worker
from torch.utils.data import DataLoader
from torch_jobs import LocalSamples, watched

import podlink
from podlink.torch import Batches, FeedDataset, Samples

import with_accelerate  # isort: skip

STEPS = 10


@watched
def on_local_data():
    accelerator = Accelerator(cpu=True)
    model, optimizer = with_accelerate.prepared_model(accelerator)
    train, val = accelerator.prepare(
        DataLoader(LocalSamples("train"), worker.BATCH_SIZE, drop_last=True),
        DataLoader(LocalSamples("val"), worker.BATCH_SIZE),
    )
    scores = []
    for _ in range(3):
        for batch in train:
            with_accelerate.learn(accelerator, model, optimizer, batch)
        scores.append(with_accelerate.accuracy(accelerator, model, val))
    return model, scores


def test_the_recipe_sees_what_accelerate_sees_on_local_data(tmp_path):
    reference = on_ranks(on_local_data)
    killed, resumed, made = kill_and_resume(watched(with_accelerate.main), tmp_path / "saved", 16)
    assert_same_batches(reference, killed, resumed, saved_at=14, killed_at=16)
    for whole, rest in zip(reference, resumed, strict=True):
        weights, scores = whole.result
        assert rest.result == (weights, scores[1:])
    assert min(made) == (1, 2 * (14 - STEPS))


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_prepared_loader_of_samples_gives_what_a_local_one_gives(ranks):
    def passes(samples, drop_last, even_batches):
        config = DataLoaderConfiguration(even_batches=even_batches)
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        loader = accelerator.prepare(DataLoader(samples, worker.BATCH_SIZE, drop_last=drop_last))
        peeked = next(iter(loader))
        parts = [[peeked], loader, loader, accelerator.skip_first_batches(loader, 1)]
        return [[x.tolist() for x, _ in part] for part in parts]

    def run(address):
        for name in worker.SAMPLES:
            for options in [(False, True), (True, True), (False, False)]:
                remote = Samples(name, [address], batch_size=worker.BATCH_SIZE)
                assert passes(remote, *options) == passes(LocalSamples(name), *options)

    with serving() as served:
        on_ranks(run, served.address, ranks=ranks)


def test_a_stream_resumes_from_what_rank_0_stored(tmp_path):
    def run(address):
        accelerator = Accelerator(cpu=True)
        first, second = (Batches("stream", [address], steps=6) for _ in range(2))
        accelerator.register_for_checkpointing(first)
        batches = iter(first)
        for _ in range(4):
            next(batches)
        accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()
        accelerator = Accelerator(cpu=True)
        accelerator.register_for_checkpointing(second)
        accelerator.load_state(tmp_path)
        rest = [x.tolist() for x, _ in batches]
        assert len(rest) == 2 and [x.tolist() for x, _ in second] == rest

    with serving() as served:
        on_ranks(run, served.address)


def prepared(data, dispatch):
    config = DataLoaderConfiguration(dispatch_batches=dispatch)
    loader = DataLoader(data, None if dispatch is None else 1)
    return Accelerator(cpu=True, dataloader_config=config).prepare(loader)


def test_what_is_already_divided_is_not_sharded_again():
    def run(address):
        batches, data = Batches("train", [address]), podlink.Node().dataset("train", [address])
        accelerator = Accelerator(cpu=True)
        assert accelerator.prepare(batches, data) == (batches, data)
        assert len(list(batches)) == STEPS
        unprepared = Samples("train", [address], batch_size=8)
        unprepared.set_epoch(0)
        return {
            "would shard it a second time": failure(list, prepared(batches, False)),
            "second time": failure(lambda: list(prepared(batches, None))),
            "podlink.torch.Batches": failure(list, prepared(data, False)),
            "which is another's": failure(list, DataLoader(unprepared, 8)),
        }

    with serving() as served:
        for rank in on_ranks(run, served.address):
            for expected, message in rank.result.items():
                assert expected in message


@pytest.mark.parametrize(
    ("ranks", "how", "warned"),
    [
        (2, False, [True, True]),
        (2, None, [True, False]),
        (2, "alone", [False] * 2),
        (1, None, [False]),
    ],
)
def test_a_feed_that_is_sharded_again_gives_a_warning(ranks, how, warned):
    def run():
        Accelerator(cpu=True)
        node = podlink.Node()
        node.serve("feed", torch.ones(8, 2))
        feed = FeedDataset("feed", [node.address])
        assert list(DataLoader(feed, None) if how == "alone" else prepared(feed, how))

    outcomes = on_ranks(run, ranks=ranks)
    assert ["a second time" in "".join(rank.warnings) for rank in outcomes] == warned
