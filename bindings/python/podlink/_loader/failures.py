"""Carries a worker's exception to the trainer as text, and raises it there as its own type."""

import traceback
from collections.abc import Iterator
from typing import Any

from podlink._batch.instances import default_name
from podlink.errors import Code, Error

Failure = dict[str, Any]


class LoaderError(Error, RuntimeError):
    """Raised where torch's loader would raise RuntimeError."""


class _Verbatim(str):
    """KeyError shows its argument's repr, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


def describe(exception: BaseException, where: str) -> Failure:
    trace = "".join(traceback.format_exception(exception))
    return {
        "types": [default_name(kind) for kind in type(exception).__mro__],
        "message": f"Caught {type(exception).__name__} in {where}.\nOriginal {trace}",
        "code": int(exception.code) if isinstance(exception, Error) else int(Code.UNKNOWN),
    }


def _descendants(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for child in type.__subclasses__(kind):
        yield from _descendants(child)


def rebuild(failure: Failure) -> Exception:
    """The nearest type that this process has already, and that can be made from a message."""
    message, names = str(failure["message"]), failure["types"]
    known = {default_name(kind): kind for kind in _descendants(Exception)}
    for kind in filter(None, map(known.get, names)):
        if kind in (Exception, StopIteration):  # the latter would end the epoch
            break
        if kind is Error:
            return Error(failure["code"], message)
        try:
            exception = kind(_Verbatim(message) if issubclass(kind, KeyError) else message)
            if not isinstance(exception, StopIteration):
                return exception
        except Exception:
            continue
    return LoaderError(Code.UNKNOWN, message, str(names[0]).partition(":")[2])
