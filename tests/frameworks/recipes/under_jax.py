"""Data sets under JAX. test_recipes.py runs this."""

from jobs import BATCHES, LocalBatches, assert_same_batches, kill_and_resume, on_ranks, see

import with_jax  # isort: skip


def watched(run):
    learn, accuracy = with_jax.learn, with_jax.accuracy

    def recorded_learn(weights, x, y):
        see("train", x.tolist())
        return learn(weights, x, y)

    def recorded_accuracy(weights, val):
        return accuracy(weights, (see("val", x.tolist()) or (x, y) for x, y in val))

    def wrapped(*arguments):
        with_jax.learn, with_jax.accuracy = recorded_learn, recorded_accuracy
        weights, scores = run(*arguments)
        return weights.tolist(), scores

    return wrapped


@watched
def on_local_data():
    train, weights, scores = LocalBatches("train"), with_jax.first_weights(), []
    for epoch in range(3):
        train.set_epoch(epoch)
        for x, y in train:
            weights = with_jax.learn(weights, x, y)
        scores.append(with_jax.accuracy(weights, LocalBatches("val")))
    return weights, scores


def test_the_recipe_sees_what_the_same_loop_sees_on_local_data(tmp_path):
    steps = BATCHES["train"]
    reference = on_ranks(on_local_data, ranks=1)
    killed, resumed, made = kill_and_resume(watched(with_jax.main), tmp_path, steps + 10, ranks=1)
    assert_same_batches(reference, killed, resumed, saved_at=steps + 8, killed_at=steps + 10)
    weights, scores = reference[0].result
    assert resumed[0].result == (weights, scores[1:])
    assert min(made) == (1, 8)
