"""Fine-tunes a small BERT with Hugging Face's Trainer. Kill it, and run it again to resume.

python worker.py 127.0.0.1:7000 --text &
torchrun --nproc-per-node 2 with_trainer.py checkpoints 127.0.0.1:7000
"""

import os
import sys

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint
from worker import BATCH_SIZE, MODEL, SAMPLES

from podlink.torch import Samples


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()}


def fit(folder, train, val):
    arguments = transformers.TrainingArguments(
        folder,
        train_sampling_strategy="sequential",  # the workers shuffle
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        num_train_epochs=3,
        learning_rate=1e-3,
        eval_strategy="epoch",
        save_steps=7,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )
    transformers.set_seed(0)
    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(MODEL),
        arguments,
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL),
        train_dataset=train,
        eval_dataset=val,
        compute_metrics=accuracy,
    )
    os.makedirs(folder, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    scores = [entry for entry in trainer.state.log_history if "eval_accuracy" in entry]
    return trainer.model, [entry["eval_accuracy"] for entry in scores]


def main(folder, *workers):
    train = Samples("train", workers, batch_size=BATCH_SIZE, length=SAMPLES["train"])
    val = Samples("val", workers, batch_size=BATCH_SIZE, length=SAMPLES["val"])
    return fit(folder, train, val)


if __name__ == "__main__":
    print("accuracy after each epoch:", main(*sys.argv[1:])[1])
