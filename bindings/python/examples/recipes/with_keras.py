"""Trains with Keras. Kill it, and run it again to resume after the last whole epoch.

python worker.py 127.0.0.1:7000 &
python with_keras.py checkpoints 127.0.0.1:7000
"""

import sys

import keras
import tensorflow as tf

import podlink
from podlink.tf import as_dataset

SPEC = (tf.TensorSpec([None, 4], tf.float32), tf.TensorSpec([None], tf.int64))


def fit(folder, train, val, set_epoch):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input([4]), keras.layers.Dense(16, "relu"), keras.layers.Dense(2, "softmax")]
    )
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["acc"])
    callbacks = [
        keras.callbacks.BackupAndRestore(folder),
        # Keras tells a tf.data.Dataset nothing of the epoch that it resumes at.
        keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: set_epoch(epoch)),
    ]
    history = model.fit(
        train, validation_data=val, epochs=3, shuffle=False, callbacks=callbacks, verbose=0
    )
    return model, history.history["val_acc"]


def main(folder, *workers):
    with podlink.Node(listen=None) as node:
        train, val = node.dataset("train", workers), node.dataset("val", workers)
        return fit(folder, as_dataset(train, SPEC), as_dataset(val, SPEC), train.set_epoch)


if __name__ == "__main__":
    print("accuracy after each epoch:", main(*sys.argv[1:])[1])
