"""What `podlink serve` serves: the arrays of a file, or the result of a function."""

import argparse
import dataclasses
import functools
import importlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from podlink._ffi.native import PACKAGE_PREFIX, invalid
from podlink._files.arrays import ArrayFile
from podlink._training.epochs import epoch_of
from podlink.errors import Error

DEFAULT_BATCH_SIZE = 32

_FUNCTION = re.compile(r"(.+\.py|\w+(?:\.\w+)*)\s*:\s*(\w+(?:\.\w+)*)(?:\(\))?")
_FILE_OPTIONS = ("batch_size", "arrays", "shuffle", "seed", "drop_last", "shard")


@dataclasses.dataclass
class Source:
    description: str
    batches_of: Callable[[int], Iterable[Any]]  # an epoch


def open_source(arguments: argparse.Namespace) -> Source:
    typed = arguments.source
    if not os.path.exists(typed):
        typed = typed.strip()
    match = None if os.path.exists(typed) else _FUNCTION.fullmatch(typed)
    if match is None:
        if typed.endswith(".py"):
            raise invalid(f"name the function that makes the batches, as in '{typed}:batches'")
        return _file_source(typed, arguments)
    for option in _FILE_OPTIONS:
        if getattr(arguments, option) is not None:
            flag = "--" + option.replace("_", "-")
            raise invalid(f"{flag} is for files; {typed!r} makes its own batches")
    return _function_source(match[1], match[2], arguments.epochs)


def _file_source(path: str, arguments: argparse.Namespace) -> Source:
    try:
        file = ArrayFile(path)
        arrays = file.open(_select(file, arguments.arrays, path))
    except Error as error:
        raise invalid(error.message) from None
    total = _common_length(arrays, path)
    index, shards = arguments.shard or (0, 1)
    rows = range(index, total, shards)
    size = arguments.batch_size or DEFAULT_BATCH_SIZE
    starts = range(0, len(rows) - (size - 1 if arguments.drop_last else 0), size)
    if not starts:
        raise invalid(f"{len(rows)} samples of {path!r} make no batch of {size}")
    if arguments.seed is not None and not arguments.shuffle:
        raise invalid("--seed has no effect without --shuffle")
    bare = file.is_npy

    def batches_of(epoch: int) -> Iterator[Any]:
        seed = None if arguments.seed is None else (arguments.seed, epoch)
        order = np.random.default_rng(seed).permutation(len(rows)) if arguments.shuffle else None
        for start in starts:
            picked: Any
            if order is None:
                part = rows[start : start + size]
                picked = slice(part.start, part.stop, shards)
            else:
                picked = order[start : start + size] * shards + index
            batch = {key: a[picked] if a.ndim else a for key, a in arrays.items()}
            yield batch["data"] if bare else batch

    return Source(f"{len(rows)} samples of {path!r} in {len(starts)} batches", batches_of)


def _select(file: ArrayFile, names: str | None, path: str) -> list[str]:
    if names is None:
        if file.pickled and (others := [key for key in file.names if key not in file.pickled]):
            raise invalid(
                f"the array {file.pickled[0]!r} of {path!r} holds Python objects, and podlink"
                f" unpickles nothing; leave it out with --arrays {','.join(others)}"
            )
        return file.names
    wanted = list(dict.fromkeys(name.strip() for name in names.split(",")))
    if missing := [name for name in wanted if name not in file.names]:
        raise invalid(f"{path!r} has no array {missing[0]!r}, only {file.names}")
    return wanted


def _common_length(arrays: Mapping[str, Any], path: str) -> int:
    lengths = {key: len(array) for key, array in arrays.items() if array.ndim}
    if len(set(lengths.values())) > 1:
        raise invalid(
            f"the arrays of {path!r} differ in length: {lengths}; choose some with --arrays"
        )
    return next(iter(lengths.values()), 0)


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


def _function_source(module: str, attribute: str, epochs: int | None) -> Source:
    name = f"{module}:{attribute}"
    try:
        target: Any = functools.reduce(getattr, attribute.split("."), _import(module))
    except Exception as error:
        raise invalid(f"load {name!r}: {describe_failure(error)}") from None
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
    return Source(repr(name), lambda epoch: epoch_of(first.pop() if first else make(), epoch))
