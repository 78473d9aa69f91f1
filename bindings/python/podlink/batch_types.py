"""Lets batches hold types of your own."""

from collections.abc import Callable
from typing import Any, TypeVar

from podlink._batch import instances, registry
from podlink._batch.structure import PLAIN
from podlink._dlpack import type_name
from podlink._ffi.native import invalid

_T = TypeVar("_T")


def register_type(
    cls: type[_T],
    split: Callable[[_T], Any] | None = None,
    join: Callable[[Any], _T] | None = None,
    *,
    name: str | None = None,
    whole: bool = False,
) -> type[_T]:
    """Lets batches hold a class's instances. Call it in the sender and in the receiver.

    With no functions, an instance travels as its attributes, and is rebuilt without `__init__`.
    It returns the class, so it serves as a decorator. Subclasses need calls of their own, and a
    later call replaces an earlier one.

    Args:
        split: From an instance to its parts, which are anything that a batch can hold.
        join: From the parts to an instance. They come from a peer, so check what matters.
        name: What both sides call the type. By default it is the class's module and name.
        whole: The parts arrive with torch tensors as torch tensors, and neither `as_tensors` nor
            `device=` converts them. It needs the two functions.
    """
    if not isinstance(cls, type):
        raise invalid(f"register a type: {cls!r:.80} is not a class")
    action = f"register {type_name(cls)}"
    if cls in PLAIN:
        raise invalid(f"{action}: it is one of a batch's plain forms, which cannot be changed")
    if name is None:
        name = instances.default_name(cls)
    elif not isinstance(name, str) or not name:
        raise invalid(f"{action}: name must be a str that is not empty, not {name!r:.80}")
    if callable(split) and callable(join):
        registry.add_functions(cls, name, split, join, whole)
    elif split is not None or join is not None or whole:
        raise invalid(f"{action}: give both split and join, as functions")
    elif not registry.add_class(cls, name):
        raise invalid(
            f"{action}: its attributes are not all of it, since it has __del__ or a part in C;"
            " give split and join functions"
        )
    return cls
