"""What `podlink serve` serves: the arrays of files, or the results of a function."""

import argparse
import dataclasses
import functools
import glob
import importlib
import inspect
import os
import re
import resource
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from podlink._ffi.native import PACKAGE_PREFIX, invalid
from podlink._files.samples import Samples
from podlink._files.shuffle import Shuffle
from podlink._training.epochs import epoch_of
from podlink.cli._options import first_given
from podlink.cli._output import Progress
from podlink.errors import Error

DEFAULT_BATCH_SIZE = 32

_FUNCTION = re.compile(r"(.+\.py|\w+(?:\.\w+)*)\s*:\s*(\w+(?:\.\w+)*)(?:\(\))?")
_FILE_OPTIONS = ("batch_size", "arrays", "shuffle", "seed", "drop_last", "shard")


@dataclasses.dataclass
class FeedSource:
    description: str
    batches_of: Callable[[int], Iterable[Any]]  # an epoch


@dataclasses.dataclass
class DatasetSource:
    description: str
    function: Callable[[int, int], Any]
    length: int | None
    splits: int | None
    version: str


def open_feed(arguments: argparse.Namespace) -> FeedSource:
    if function := _function_named(arguments):
        return _function_feed(*function, arguments.epochs or 1)
    return _Files(arguments).as_feed()


def open_dataset(arguments: argparse.Namespace) -> DatasetSource:
    if function := _function_named(arguments):
        return _function_dataset(*function, arguments)
    if flag := first_given(arguments, ("length", "splits")):
        raise invalid(f"{flag} is for a function; a file's length follows from --batch-size")
    return _Files(arguments).as_dataset()


def _function_named(arguments: argparse.Namespace) -> tuple[str, str] | None:
    """The module and the attribute, or None for files."""
    for word in arguments.source:
        if os.path.exists(word):
            typed, match = word, None
        else:
            match = _FUNCTION.fullmatch(typed := word.strip())
        if match is None:
            if typed.endswith(".py"):
                raise invalid(f"name the function that makes the batches, as in '{typed}:batches'")
        elif len(arguments.source) > 1:
            raise invalid(f"a function such as {typed!r} must be the only source")
        elif flag := first_given(arguments, _FILE_OPTIONS):
            raise invalid(f"{flag} is for files; {typed!r} makes its own batches")
        else:
            return match[1], match[2]
    return None


def _paths(word: str) -> list[str]:
    """A pattern reaches us whole where no shell runs the command, as in a container."""
    if os.path.exists(word):
        return [word]
    return sorted(glob.glob(os.path.expanduser(word.strip()))) or [word.strip()]


class _Files:
    """Files, and how the options cut them into batches."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        paths = [path for word in arguments.source for path in _paths(word)]
        self._name = repr(paths[0]) + (f" and {len(paths) - 1} more" if paths[1:] else "")
        wanted = None
        if arguments.arrays is not None:
            wanted = [name.strip() for name in arguments.arrays.split(",")]
        if len(paths) > 1:  # each that is not loaded stays open
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        try:
            self._samples = Samples(paths, wanted)
        except Error as error:
            raise invalid(error.message) from None
        index, shards = arguments.shard or (0, 1)
        self._rows = rows = range(index, len(self._samples), shards)
        self._size = size = arguments.batch_size or DEFAULT_BATCH_SIZE
        self._count = (len(rows) + (0 if arguments.drop_last else size - 1)) // size
        if not self._count:
            raise invalid(f"{len(rows)} samples of {self._name} make no batch of {size}")
        if arguments.seed is not None and not arguments.shuffle:
            raise invalid("--seed has no effect without --shuffle")
        self._description = f"{len(rows)} samples of {self._name} in {self._count} batches"

    def _in_order(self, _epoch: int, index: int) -> Any:
        part = self._rows[index * self._size : (index + 1) * self._size]
        return self._samples.take(slice(part.start, part.stop, part.step))

    def as_feed(self) -> FeedSource:
        rows, size, seed = self._rows, self._size, self._arguments.seed

        def batches_of(epoch: int) -> Iterator[Any]:
            if not self._arguments.shuffle:
                return (self._in_order(epoch, index) for index in range(self._count))
            random = np.random.default_rng(None if seed is None else (seed, epoch))
            order = random.permutation(len(rows))
            picks = (order[start : start + size] for start in range(0, self._count * size, size))
            return (self._samples.take(pick * rows.step + rows.start) for pick in picks)

        return FeedSource(self._description, batches_of)

    def as_dataset(self) -> DatasetSource:
        seed = self._arguments.seed or 0
        shuffle = Shuffle(len(self._samples), self._size, seed)

        def shuffled(epoch: int, index: int) -> Any:
            return self._samples.take(shuffle.rows(epoch, index))

        # It has all that decides a batch. Checkpoints hold it, so its wording must not change.
        version = (
            f"{len(self._samples)} samples ({self._content()}) in {self._count} batches of"
            f" {self._size}, " + (f"seed {seed}" if self._arguments.shuffle else "in order")
        )
        function = shuffled if self._arguments.shuffle else self._in_order
        return DatasetSource(self._description, function, self._count, None, version)

    def _content(self) -> str:
        if self._arguments.version:
            return f"{self._arguments.version}, arrays {self._samples.layout_digest()}"
        with Progress(f"reading {self._name}") as progress:
            return f"content {self._samples.digest(progress.update)}"


def describe_failure(exception: BaseException) -> str:
    """An exception of the user's code in one line, with where it was raised."""
    text = f"{type(exception).__name__}: {exception}"
    not_the_users = ("<", PACKAGE_PREFIX, os.path.dirname(importlib.__file__))
    for frame in reversed(traceback.extract_tb(exception.__traceback__)):
        if not frame.filename.startswith(not_the_users):
            return f"{text} (at {frame.filename}:{frame.lineno})"
    return text


def _import(module: str) -> object:
    folder = Path.cwd()
    if module.endswith(".py"):
        file = Path(os.path.expanduser(module))
        if not file.is_file():
            raise FileNotFoundError(f"there is no file {module!r}")
        folder, module = file.resolve().parent, file.stem
        if module in sys.modules:
            raise ImportError(f"a module named {module!r} is loaded already; rename the file")
    sys.path.insert(0, str(folder))
    return importlib.import_module(module)


def _load(module: str, attribute: str) -> tuple[str, Any]:
    name = f"{module}:{attribute}"
    try:
        return name, functools.reduce(getattr, attribute.split("."), _import(module))
    except Exception as error:
        raise invalid(f"load {name!r}: {describe_failure(error)}") from None


def _refuses(function: Any, count: int) -> bool:
    """Whether it is known that a call with so many arguments would fail."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return True
    except ValueError:
        pass  # compiled code has no signature
    return False


def _function_dataset(module: str, attribute: str, arguments: argparse.Namespace) -> DatasetSource:
    length, splits = arguments.length, arguments.splits
    if length is None and splits is None:
        raise invalid("a function needs --length or --splits to be a data set")
    name, target = _load(module, attribute)
    unit = "split" if splits else "index"
    if _refuses(target, 2):
        raise invalid(f"{name!r} must be a function that takes (epoch, {unit})")
    if length and inspect.isgeneratorfunction(target):
        raise invalid(
            f"{name!r} yields batches, so it needs --splits; with --length it returns one"
        )
    size = f"{splits} splits" if splits else f"{length} batches"
    return DatasetSource(f"{name!r} in {size}", target, length, splits, arguments.version or "")


def _function_feed(module: str, attribute: str, epochs: float) -> FeedSource:
    name, target = _load(module, attribute)
    if _refuses(target, 0) and not _refuses(target, 2):
        raise invalid(f"{name!r} takes two arguments; for a data set, add --length or --splits")
    if isinstance(target, Iterator) and epochs != 1:
        raise invalid(f"{name!r} can be read only once; for --epochs, name a function")

    def make() -> Any:
        try:
            batches = target() if callable(target) else target
        except Exception as error:
            raise invalid(f"call {name!r}: {describe_failure(error)}") from None
        iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        if not iterable or isinstance(batches, (str, bytes, dict)):
            raise invalid(f"{name!r} gives a {type(batches).__name__}, not an iterable of batches")
        return batches

    first = [make()]  # now, so that a mistake shows before a trainer comes
    return FeedSource(repr(name), lambda epoch: epoch_of(first.pop() if first else make(), epoch))
