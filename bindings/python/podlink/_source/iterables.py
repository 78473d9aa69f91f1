"""Reads a user's iterable so that an end which comes too early is an error."""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from podlink._ffi.native import invalid
from podlink.errors import Code, Error


def length_of(source: object) -> int | None:
    """len(source), if it has one. A DataLoader, for one, has the method and may still refuse."""
    if isinstance(source, Sized):
        with contextlib.suppress(TypeError, OverflowError, NotImplementedError):
            return len(source)
    return None


def begin(source: Any) -> Iterator[Any]:
    """iter(source), except that an IndexError below a map-style source's length is no end."""
    if isinstance(source, Iterable):
        return iter(source)
    if not hasattr(source, "__getitem__"):
        hint = "; call it first" if callable(source) else ""
        raise invalid(f"a source must be iterable, not a {type(source).__name__}{hint}")
    length = length_of(source)
    return iter(source) if length is None else map(source.__getitem__, range(length))


def to_full_length(source: object, iterator: Iterator[Any]) -> Iterator[Any]:
    """The values of begin(source), and then an Error if they were fewer than its length.

    It goes on after an exception, if the iterator does.
    """
    # Calling iter() again would restart an object that is its own iterator.
    repeated = itertools.repeat(iterator)
    if isinstance(source, Iterator) or not isinstance(source, Sized):
        return map(next, repeated)  # an iterator may have been begun already
    asked = itertools.count()

    def check() -> Iterator[Any]:
        given, length = next(asked) - 1, length_of(source) or 0
        if given < length:
            raise Error(
                Code.DATA_LOSS,
                f"a {type(source).__name__} of length {length} ended after {given} batches. An"
                " IndexError or StopIteration may have escaped from its code; if the length is"
                " only an estimate, pass iter() of it",
            )
        yield from ()

    counted = map(operator.itemgetter(1), zip(asked, repeated, strict=False))
    return itertools.chain(map(next, counted), check())
