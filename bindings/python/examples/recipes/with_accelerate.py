"""Trains with Accelerate. Kill it, and run it again to resume.

python worker.py 127.0.0.1:7000 &
torchrun --nproc-per-node 2 with_accelerate.py checkpoints 127.0.0.1:7000
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device, set_seed
from torch import nn
from torch.utils.data import DataLoader
from worker import BATCH_SIZE

from podlink.torch import Batches, Samples


def prepared_model(accelerator):
    set_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    return accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.02))


def learn(accelerator, model, optimizer, batch):
    x, y = send_to_device(batch, accelerator.device)
    accelerator.backward(nn.functional.cross_entropy(model(x), y))
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def accuracy(accelerator, model, val):
    model.eval()
    right = [accelerator.gather_for_metrics(model(x).argmax(-1) == y) for x, y in val]
    model.train()
    return torch.cat(right).double().mean().item()


def main(folder, *workers):
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model, optimizer = prepared_model(accelerator)

    train = Batches("train", workers)  # it is already this rank's share, so it is not prepared
    accelerator.register_for_checkpointing(train)
    val = accelerator.prepare(
        DataLoader(Samples("val", workers, batch_size=BATCH_SIZE), BATCH_SIZE)
    )
    if Path(folder).exists():
        accelerator.load_state(folder)

    scores = []
    for _ in range(train.epoch, 3):
        for step, batch in enumerate(train, 1):
            learn(accelerator, model, optimizer, batch)
            if step % 4 == 0:
                accelerator.save_state(folder)
        scores.append(accuracy(accelerator, model, val))
    accelerator.end_training()
    return model, scores


if __name__ == "__main__":
    print("accuracy after each epoch:", main(*sys.argv[1:])[1])
