"""Data sets under TensorFlow and Keras. test_recipes.py runs this."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import BATCHES, LocalBatches, assert_same_batches, kill_and_resume, on_ranks, see

import podlink
from podlink.tf import as_dataset

import with_keras  # isort: skip


def watched(run):
    """Records what a model is given, as its step runs: tf.data may have read further."""

    def recording(kind, step):
        def recorded(model, batch):
            tf.numpy_function(lambda x: see(kind, x.tolist()), [batch[0]], [])
            return step(model, batch)

        return recorded

    def wrapped(*arguments):
        keras.Model.train_step = recording("train", keras.Model.train_step)
        keras.Model.test_step = recording("val", keras.Model.test_step)
        model, scores = run(*arguments)
        return [weights.tolist() for weights in model.get_weights()], scores

    return wrapped


@watched
def on_local_data(folder):
    def dataset(batches):
        made = tf.data.Dataset.from_generator(
            lambda: iter(batches), output_signature=with_keras.SPEC
        )
        return made.apply(tf.data.experimental.assert_cardinality(len(batches)))

    train, val = LocalBatches("train"), LocalBatches("val")
    return with_keras.fit(folder, dataset(train), dataset(val), train.set_epoch)


def test_the_recipe_sees_what_keras_sees_on_local_data(tmp_path):
    steps = BATCHES["train"]
    reference = on_ranks(on_local_data, tmp_path / "local", ranks=1)
    killed, resumed, made = kill_and_resume(
        watched(with_keras.main), tmp_path / "podlink", steps + 5, ranks=1
    )
    assert_same_batches(reference, killed, resumed, saved_at=steps, killed_at=steps + 5)
    weights, scores = reference[0].result
    assert resumed[0].result == (weights, scores[1:])
    assert min(made) == (1, 0)


def in_a_fork(test):
    """Gives a test a function that serves a data set and reads it."""

    def run():
        node = podlink.Node()

        def dataset(function, name="data", **options):
            node.serve_dataset(name, function, **options)
            return node.dataset(name, [node.address])

        test(dataset)

    def wrapped():
        on_ranks(run, ranks=1)

    return wrapped


def numbers(epoch, index):
    return np.array([10 * epoch + index])


@in_a_fork
def test_a_position_survives_the_look_at_a_batch_and_counts_what_was_taken(dataset):
    data = dataset(numbers, length=5)
    batches = iter(as_dataset(data))
    assert [int(next(batches)[0]) for _ in range(2)] == [0, 1]
    data.load_state_dict(data.state_dict())
    resumed = as_dataset(data)
    assert len(resumed) == 5
    assert [[int(x[0]) for x in resumed] for _ in range(2)] == [[2, 3, 4], [10, 11, 12, 13, 14]]


@in_a_fork
def test_keras_trains_whole_epochs_after_a_resumed_one(dataset):
    data = dataset(lambda *_: (np.ones((2, 1)), np.ones(2)), length=5)
    data.set_epoch(0, step=3)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(as_dataset(data), epochs=3, shuffle=False, verbose=0)
    assert int(model.optimizer.iterations) == 2 + 5 + 5


@in_a_fork
def test_types_and_structures_are_found(dataset):
    def split(_epoch, _split):
        for rows in (2, 1):
            pair = [np.ones((rows, 3), tf.bfloat16.as_numpy_dtype), np.zeros(rows, bool)]
            yield {
                "pair": pair,
                "names": [["a", "b"]] * rows,
                "words": np.array(["bc"] * rows),
                "n": rows,
            }

    batches = as_dataset(dataset(split, splits=1))
    assert batches.element_spec == {
        "pair": (tf.TensorSpec([None, 3], tf.bfloat16), tf.TensorSpec([None], tf.bool)),
        "names": tf.TensorSpec([None, 2], tf.string),
        "words": tf.TensorSpec([None], tf.string),
        "n": tf.TensorSpec([], tf.int64),
    }
    assert [b["words"].numpy().tolist() for b in batches] == [[b"bc", b"bc"], [b"bc"]]


@in_a_fork
def test_an_exception_in_the_worker_is_not_taken_for_the_end(dataset):
    batches = as_dataset(dataset(lambda _, index: np.array([1 // (2 - index)]), length=4))
    with pytest.raises(tf.errors.UnknownError, match="ZeroDivisionError"):
        list(batches)


@in_a_fork
def test_a_strategy_does_not_shard_it_again(dataset):
    from tensorflow.python.distribute.input_ops import auto_shard_dataset

    shard = auto_shard_dataset(as_dataset(dataset(numbers, length=4)), 2, 0)
    assert [int(x[0]) for x in shard] == [0, 1, 2, 3]
