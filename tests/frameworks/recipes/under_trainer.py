"""Data sets under Hugging Face's Trainer, on two ranks. test_recipes.py runs this."""

import functools

import torch
import transformers
from jobs import assert_same_batches, failure, kill_and_resume, on_ranks, serving, worker
from torch_jobs import LocalSamples, watched

import podlink
from podlink.torch import Batches, FeedDataset, Samples

import with_trainer  # isort: skip

# These load on first use, which would be once in each fork.
assert transformers.Trainer and transformers.BertForSequenceClassification
STEPS = 11


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(worker.MODEL)


def reviews(ids):
    return worker.reviews(tokenizer(), ids)


def review(i):
    return {key: column[0] for key, column in reviews([i]).items()}


def test_the_recipe_sees_what_trainer_sees_on_local_data(tmp_path):
    local = LocalSamples("train", review), LocalSamples("val", review)
    reference = on_ranks(watched(with_trainer.fit), tmp_path / "local", *local)
    killed, resumed, made = kill_and_resume(
        watched(with_trainer.main), tmp_path / "podlink", 16, make=reviews
    )
    assert_same_batches(reference, killed, resumed, saved_at=14, killed_at=16)
    assert [rank.result for rank in resumed] == [rank.result for rank in reference]
    scores = resumed[0].result[1]
    assert len(scores) == 3 and scores[-1] > 0.9
    # The last step of epoch 1 is filled up from its first two batches.
    assert {batch for batch in made if batch < (1, 2 * (14 - STEPS))} == {(1, 0), (1, 1)}


class Linear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def forward(self, x, labels):
        logits = self.layer(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def collate(samples):
    return dict(zip(["x", "labels"], torch.utils.data.default_collate(samples), strict=True))


def trainer(folder, data, **arguments):
    arguments = {"train_sampling_strategy": "sequential", "max_steps": 8, **arguments}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, save_steps=2, **arguments)
    return transformers.Trainer(Linear(), arguments, collate, data, data)


def test_every_evaluation_has_each_sample_once(tmp_path):
    def run(address):
        val = Samples("val", [address], batch_size=8)
        job = trainer(tmp_path, val)
        x, y = worker.points(worker.sample_ids("val", 0))
        for _ in range(2):
            result = job.predict(val)
            assert result.label_ids.tolist() == y.tolist()
            expected = job.model(torch.tensor(x), torch.tensor(y))["logits"]
            torch.testing.assert_close(torch.tensor(result.predictions), expected)

    with serving() as served:
        on_ranks(run, served.address)


def test_a_stream_resumes(tmp_path):
    @watched
    def run(folder, address):
        job = trainer(folder, Samples("stream", [address], batch_size=8, steps=5), seed=0)
        folder.mkdir(exist_ok=True)
        job.train(transformers.trainer_utils.get_last_checkpoint(folder))
        return job.model, []

    with serving() as served:
        reference = on_ranks(run, tmp_path / "whole", served.address)
    killed, resumed, _ = kill_and_resume(run, tmp_path / "killed", 7)
    assert_same_batches(reference, killed, resumed, saved_at=6, killed_at=7)
    assert len({str(batch) for rank in reference for batch in rank.seen}) == 16


def test_what_would_give_wrong_batches_is_refused(tmp_path):
    def run(address):
        def samples(name="train", **options):
            return Samples(name, [address], **{"batch_size": 8, **options})

        node = podlink.Node()
        jobs = {
            "train_sampling_strategy": trainer(
                tmp_path, samples(), train_sampling_strategy="random"
            ).train,
            "batch size is 4, and the workers' is 8": trainer(
                tmp_path, samples(), per_device_eval_batch_size=4
            ).evaluate,
            "21 batches, which does not fit 80": lambda: len(samples(length=80)),
            "needs steps=": lambda: len(samples("stream")),
            "use podlink.torch.Samples": trainer(tmp_path, Batches("train", [address])).train,
            "podlink.torch.Samples": trainer(tmp_path, node.dataset("train", [address])).train,
        }
        return {expected: failure(job) for expected, job in jobs.items()}

    with serving() as served:
        for rank in on_ranks(run, served.address):
            for expected, message in rank.result.items():
                assert expected in message


def test_a_feed_that_trainer_shards_again_gives_a_warning(tmp_path):
    def run():
        node = podlink.Node()
        node.serve("feed", (LocalSamples("val")[i] for i in range(32)))
        feed = FeedDataset("feed", [node.address])
        trainer(tmp_path, feed, accelerator_config={"dispatch_batches": False}).evaluate()

    for rank in on_ranks(run):
        assert any("shards it a second time" in message for message in rank.warnings)
