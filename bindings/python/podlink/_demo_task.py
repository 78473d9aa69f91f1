"""The demo's data set, and the small model that is fitted to it."""

import dataclasses
import re

import numpy as np
from numpy.lib import recfunctions

from podlink._dlpack import NDArray, dtypes
from podlink._ffi.native import invalid
from podlink._files.arrays import load_arrays

_MAX_CLASSES = 1000
_MAX_INPUTS = 4096
_HIDDEN = 384
_SAMPLE_FOR_SCALE = 2048
_LEAST_VARIANCE = 0.1
_RATE = 0.03
_MOMENTUM = 0.9


@dataclasses.dataclass
class Dataset:
    description: str
    samples: NDArray
    classes: NDArray
    task: str = "held-out samples"


def default_dataset() -> Dataset:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        random = np.random.default_rng(0)
        classes = random.integers(10, size=2000)
        samples = random.normal(size=(10, 64))[classes] + 2 * random.normal(size=(2000, 64))
        return Dataset("GENERATED clusters, since scikit-learn is not installed", samples, classes)
    digits = load_digits()
    return Dataset("scikit-learn's handwritten digits", digits.images, digits.target)


def dataset_from(path: str) -> Dataset:
    """The largest array of numbers is the samples, and one with a value for each the labels."""
    arrays = {key: _plain(array) for key, array in load_arrays(path).items() if array.ndim}
    numeric = [key for key, array in arrays.items() if array.dtype.kind in "biufc" and array.size]
    if not numeric:
        types = {key: str(array.dtype) for key, array in arrays.items()}
        raise invalid(f"the demo needs an array of numbers, but {path!r} has {types}")
    key = max(numeric, key=lambda key: (arrays[key].size, not _sounds_like_labels(key)))
    samples = arrays.pop(key)
    if len(samples) < 2:
        raise invalid(f"the demo needs at least 2 samples, but {path!r} has shape {samples.shape}")

    fitting = [k for k, a in arrays.items() if len(a) == len(samples) and _holds_labels(k, a)]
    if not fitting:
        task = "held-out samples (no labels, so the task is: is a sample's mean above the median?)"
        return Dataset(path, samples, _above_median(_inputs(samples).mean(axis=1)), task)
    name = max(fitting, key=_sounds_like_labels)
    description, labels = f"{path}, {key!r} with the labels {name!r}", arrays[name]
    labels = labels.reshape(-1) if labels.size == len(labels) else labels.argmax(axis=1)
    values, classes = np.unique(labels, return_inverse=True)
    if len(values) <= min(_MAX_CLASSES, max(10, len(samples) // 2)):
        return Dataset(description, samples, classes)
    task = "held-out samples (labels are not classes, so the task is: is one above the median?)"
    return Dataset(description, samples, _above_median(classes), task)


def _plain(array: NDArray) -> NDArray:
    """Turns a record's numeric fields into an axis, and bfloat16 and the like into float32."""
    if dtypes.code_of(array.dtype) in dtypes.EXTENDED and array.dtype.kind != "c":
        return array.astype(np.float32)
    fields = [name for name in array.dtype.names or () if array[name].dtype.kind in "biuf"]
    return np.asarray(recfunctions.structured_to_unstructured(array[fields])) if fields else array


def _sounds_like_labels(key: str) -> bool:
    return re.search(r"(^|_)y($|_)|label|target|class", key.lower()) is not None


def _holds_labels(key: str, array: NDArray) -> bool:
    one_hot = array.ndim == 2 and array.size > 0 and array.dtype.kind in "biuf"
    return array.size == len(array) or (one_hot and _sounds_like_labels(key))


def _above_median(values: NDArray) -> NDArray:
    return np.asarray(values > np.median(values), np.int64)


def _inputs(samples: NDArray) -> NDArray:
    flat = samples.reshape(len(samples), -1)
    flat = flat[:, :: -(-flat.shape[1] // _MAX_INPUTS)].real.astype(np.float64)
    return np.asarray(np.nan_to_num(flat).clip(-1e100, 1e100))


class Model:
    """Softmax regression on random ReLU features, trained by gradient descent with momentum.

    Its weights depend on every batch, and on their order.
    """

    def __init__(self, data: Dataset) -> None:
        some = _inputs(data.samples[:: -(-len(data.samples) // _SAMPLE_FOR_SCALE)])
        self._mean = some.mean(axis=0)
        scale = (some - self._mean).std() * some.shape[1] ** 0.5 or 1.0
        random = np.random.default_rng(0)
        self._projection = random.normal(size=(some.shape[1], _HIDDEN)) / scale
        self._bias = random.normal(size=_HIDDEN)
        # Features of about equal variance are learnt in a few epochs.
        hidden = self._hidden(some)
        self._offset = hidden.mean(axis=0)
        covariance = np.cov(hidden, rowvar=False) + _LEAST_VARIANCE * np.eye(_HIDDEN)
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
        # All that training changes: the weights, and then their velocity.
        self.parameters = np.zeros((2, _HIDDEN, data.classes.max() + 1))

    @property
    def weights(self) -> NDArray:
        return np.asarray(self.parameters[0])

    def _hidden(self, inputs: NDArray) -> NDArray:
        return np.asarray(((inputs - self._mean) @ self._projection + self._bias).clip(0, 1e6))

    def _features(self, samples: NDArray) -> NDArray:
        return np.asarray((self._hidden(_inputs(samples)) - self._offset) @ self._whitening)

    def gradient(self, samples: NDArray, classes: NDArray) -> NDArray:
        if not len(samples):
            return np.zeros_like(self.weights)
        features = self._features(samples)
        scores = features @ self.weights
        errors = np.exp(scores - scores.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(classes)), classes] -= 1
        return np.asarray(features.T @ errors / len(classes))

    def descend(self, gradient: NDArray) -> None:
        weights, velocity = self.parameters
        velocity[...] = _MOMENTUM * velocity + gradient
        weights -= _RATE * velocity

    def predict(self, samples: NDArray) -> NDArray:
        return np.asarray((self._features(samples) @ self.weights).argmax(axis=1))
