"""Lightning resumes a DataLoader from a checkpoint at the last step of an epoch."""

import contextlib

import lightning
import pytest
import torch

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


def fit(kind, folder, limit, steps=None):
    torch.manual_seed(0)
    model = Model(steps)
    trainer = lightning.Trainer(
        max_epochs=3,
        limit_train_batches=limit,
        logger=False,
        enable_progress_bar=False,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=limit)],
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
