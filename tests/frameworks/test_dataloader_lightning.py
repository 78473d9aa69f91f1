"""Lightning resumes a DataLoader from its checkpoints."""

import contextlib

import lightning
import pytest
import torch
from dataloader_sets import Shuffled
from lightning.pytorch.callbacks import ModelCheckpoint

from podlink.torch import DataLoader


class Model(lightning.LightningModule):
    def __init__(self, steps):
        super().__init__()
        self.weight, self.steps, self.seen = torch.nn.Parameter(torch.zeros(())), steps, []

    def training_step(self, batch, index):
        if self.global_step == self.steps:
            raise InterruptedError
        self.seen.append((self.current_epoch, batch.tolist()))
        return self.weight * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(kind, folder, limit, steps=None, every=None):
    torch.manual_seed(0)
    model = Model(steps)
    trainer = lightning.Trainer(
        max_epochs=3,
        limit_train_batches=limit,
        logger=False,
        enable_progress_bar=False,
        callbacks=[ModelCheckpoint(folder, every_n_train_steps=every or limit)],
    )
    with contextlib.suppress(InterruptedError):
        trainer.fit(model, kind(range(12), 2, True), ckpt_path=next(folder.glob("*"), None))
    return model.seen


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("limit", [6, 4])
def test_the_next_epoch_is_whole_and_in_its_own_order(tmp_path, limit):
    whole = fit(torch.utils.data.DataLoader, tmp_path / "torch", limit)
    assert fit(DataLoader, tmp_path / "ours", limit, limit + 1) == whole[: limit + 1]
    assert fit(DataLoader, tmp_path / "ours", limit) == whole[limit:]


class Unsized:
    def __iter__(self):
        return iter(torch.randperm(12).tolist())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("limit", "every"), [(None, 2), (None, 6), (4, 4)])
@pytest.mark.parametrize(
    "kind",
    [
        lambda *_: DataLoader(Shuffled(12), 2),
        lambda *_: DataLoader(Shuffled(12), 2, num_workers=2),
        lambda *_: DataLoader(range(12), 2, sampler=Unsized(), num_workers=1),
    ],
)
def test_the_batch_that_it_reads_ahead_of_a_loader_with_no_length_is_kept(
    tmp_path, kind, limit, every
):
    whole = fit(kind, tmp_path / "whole", limit, every=every)
    assert fit(kind, tmp_path / "cut", limit, every + 1, every) == whole[: every + 1]
    assert fit(kind, tmp_path / "cut", limit, every=every) == whole[every:]
