import json
import pickle
import re
import sys

import numpy as np
import pytest
from helpers import capture

import podlink
from podlink import _demo_task, demo
from podlink._files.arrays import load_arrays


def run_demo(*arguments):
    return capture(sys.executable, "-m", "podlink.demo", *arguments, timeout=240)


def accuracy(output):
    return float(re.search(r"accuracy +([\d.]+)%", output)[1])


def test_the_digits_are_learnt_alike_with_and_without_kills():
    result = run_demo()
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"fabric +shm\n", result.stdout)
    assert re.search(r"worker was killed.*\n.*trainers were killed", result.stdout)
    assert re.search(r"weights +the same in both runs, bit for bit", result.stdout)
    assert re.search(r"each of 1438 .* exactly once per epoch\n", result.stdout)
    assert re.search(r"speed +[\d.]+ GB/s", result.stdout)
    assert accuracy(result.stdout) > 95


def test_the_demo_fails_if_the_trainers_resume_one_step_late(tmp_path, monkeypatch, capsys):
    start_trainers = demo._Job.start_trainers

    def skip_a_step_and_start(job, *arguments):
        for path in job.checkpoints.iterdir():
            saved = json.loads(path.read_text())
            saved["data"]["done"] += 2
            path.write_text(json.dumps(saved))
        return start_trainers(job, *arguments)

    monkeypatch.setattr(demo._Job, "start_trainers", skip_a_step_and_start)
    np.savez(tmp_path / "data.npz", x=np.arange(600.0).reshape(200, 3), y=np.arange(200) % 4)
    assert demo.main(["--data", str(tmp_path / "data.npz")]) == 1
    output = capsys.readouterr()
    assert "the weights differ" in output.err
    assert "bit for bit" not in output.out


def test_the_weights_show_the_order_of_the_batches():
    def train(*order):
        model = _demo_task.Model(_demo_task.Dataset("", X, Y))
        for start in order:
            model.descend(model.gradient(X[start::3], Y[start::3]))
        return demo.Training(model)

    demo._require_same_weights(train(0, 1, 2), [train(0, 1, 2)])
    with pytest.raises(podlink.Error, match="the weights differ"):
        demo._require_same_weights(train(0, 1, 2), [train(0, 1, 2), train(0, 2, 1)])


def test_a_users_file_over_tcp(tmp_path):
    labels = np.arange(300) % 5
    samples = np.random.default_rng(0).normal(size=(300, 4, 3)) + 5 * labels[:, None, None]
    path = tmp_path / "my data.npz"
    names = np.array(list("abcde"))[labels]
    np.savez_compressed(path, kinds=names, pixels=np.asfortranarray(samples.astype(">f4")), seed=1)
    result = run_demo("--data", path, "--fabric", "tcp")
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"fabric +tcp\n", result.stdout)
    assert accuracy(result.stdout) > 95


def test_two_samples_without_labels_are_enough(tmp_path):
    np.save(tmp_path / "two.npy", np.array([np.nan, 1], ">f2"))
    result = run_demo("--data", tmp_path / "two.npy")
    assert (result.returncode, result.stderr) == (0, "")
    assert "no labels" in result.stdout


def test_without_scikit_learn_the_data_is_labelled_as_generated(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert "GENERATED" in _demo_task.default_dataset().description


X = np.arange(120.0).reshape(40, 3)
Y = np.arange(40) % 4


@pytest.mark.parametrize(
    ("arrays", "classes"),
    [
        ({"arr_0": X, "arr_1": Y}, Y),
        ({"x_test": X[:9], "y_test": Y[:9], "x_train": X, "y_train": Y}, Y),
        ({"index": np.arange(40), "X": X, "Label": Y[:, None]}, Y),
        ({"images": X, "labels": np.eye(4)[Y][:, :3]}, Y % 3),
        ({"X": X, "price": np.linspace(0, 1, 40)}, np.arange(40) >= 20),
        ({"table": np.rec.fromarrays(X.T)}, np.arange(40) >= 20),
    ],
)
def test_samples_and_labels_are_found_under_any_names(tmp_path, arrays, classes):
    np.savez(tmp_path / "data.npz", **arrays)
    data = _demo_task.dataset_from(str(tmp_path / "data.npz"))
    np.testing.assert_array_equal(data.samples, X)
    np.testing.assert_array_equal(data.classes, classes)


def test_arrays_are_loaded_in_native_byte_order(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(X.astype(">i4")))
    loaded = load_arrays(tmp_path / "a.npy")["data"]
    assert loaded.dtype == np.int32
    np.testing.assert_array_equal(loaded, X)


def cut_short(save):
    def write(file):
        save(file, X)
        file.truncate(150)

    return write


BAD_FILES = {
    "empty": (lambda file: None, "the file is empty"),
    "text": (lambda file: file.write(b"1,2,3\n"), "not a .npy or .npz"),
    "pickle": (lambda file: pickle.dump(X, file), "not a .npy or .npz"),
    "objects": (lambda file: np.save(file, np.array([{}, 1])), "Python objects"),
    "zipped objects": (lambda file: np.savez(file, a=np.array([{}, 1])), "Python objects"),
    "no arrays": (np.savez, "no NumPy arrays"),
    "no rows": (lambda file: np.save(file, X[:0]), "no samples"),
    "scalar": (lambda file: np.save(file, 1.0), "no samples"),
    "one row": (lambda file: np.save(file, X[:1]), "at least 2 samples"),
    "strings": (lambda file: np.save(file, np.array(["a", "b"])), "array of numbers"),
    "short npy": (cut_short(np.save), "cut short"),
    "short npz": (cut_short(np.savez_compressed), "cut short"),
}


@pytest.mark.parametrize(("write", "complaint"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_gets_a_plain_message(tmp_path, capsys, write, complaint):
    with open(tmp_path / "bad.npy", "wb") as file:
        write(file)
    assert demo.main(["--data", str(tmp_path / "bad.npy")]) == 2
    message = capsys.readouterr().err
    assert complaint in message
    assert "bad.npy" in message


@pytest.mark.parametrize(("name", "complaint"), [("absent", "No such file"), (".", "directory")])
def test_a_bad_path_gets_a_plain_message(tmp_path, capsys, name, complaint):
    assert demo.main(["--data", str(tmp_path / name)]) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arrivals", "complaint"),
    [
        ([(0, 7)], "1 lost"),
        ([(0, 7), (1, 8), (1, 8)], "1 repeated"),
        ([(0, 7), (1, 9)], "1 changed"),
    ],
)
def test_the_check_of_delivery_can_fail(arrivals, complaint):
    with pytest.raises(podlink.Error, match=complaint):
        demo._require_once("samples", arrivals, [7, 8])
