"""Instances of ordinary classes that nobody has registered, between a loader and its own workers.

Those run the trainer's own code. Any other peer may fill only the classes that are meant for it.
"""

from contextvars import ContextVar
from typing import Any

from podlink._batch import instances
from podlink._batch.kind import Kind, Split, lacking
from podlink._batch.kinds.classes import not_loaded

# Whether this thread is such a worker's, and whether it is reading from one.
sending = ContextVar("sending", default=False)
reading = ContextVar("reading", default=False)

# A class with one of these says that its attributes are not the way to copy it.
_COPYING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__")


def _is_ordinary(cls: type) -> bool:
    return (
        instances.base_of(cls) is object
        and not hasattr(cls, "__dlpack__")
        and not any(name in vars(each) for each in cls.__mro__[:-1] for name in _COPYING)
    )


def _split(value: Any, exact: bool) -> Split:
    if not (exact and sending.get()):
        return None
    return instances.name_of(type(value)), instances.attributes(value)


def _join(name: Any, attributes: Any) -> Any:
    if not reading.get():
        raise lacking(name, "only a DataLoader's own workers may send it without register_type")
    if (cls := instances.find(name)) is None or not _is_ordinary(cls):
        raise not_loaded(name)
    return instances.set_attributes(instances.make(cls), attributes)


KINDS = [Kind("object", _is_ordinary, _split, _join)]
