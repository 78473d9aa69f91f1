"""Trains with Lightning on two ranks. Kill it, and run it again to resume.

python worker.py 127.0.0.1:7000 &
python with_lightning.py checkpoints 127.0.0.1:7000
"""

import sys

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from podlink.torch import Batches


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.scores = []

    def training_step(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self.layers(x), y)

    def validation_step(self, batch):
        x, y = batch
        self.accuracy.update(self.layers(x), y)
        self.log("accuracy", self.accuracy)  # exact, however many samples each rank has

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.scores.append(self.trainer.callback_metrics["accuracy"].item())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def fit(folder, train, val, save_every=4):
    lightning.seed_everything(0)
    model = Classifier()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        max_epochs=3,
        callbacks=[ModelCheckpoint(folder, every_n_train_steps=save_every, save_last=True)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, train, val, ckpt_path="last")
    return model, model.scores


def main(folder, *workers):
    return fit(folder, Batches("train", workers), Batches("val", workers, remainder="uneven"))


if __name__ == "__main__":
    print("accuracy after each epoch:", main(*sys.argv[1:])[1])
