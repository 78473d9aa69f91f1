"""What the registry knows about a family of types: how to take a value apart, and rebuild it."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from podlink._dlpack.frameworks import loaded_class
from podlink.errors import Code, Error

Split = tuple[Any, Any] | None  # a detail and the parts, or None for a value that needs no note
Convert = Callable[[Any], Any]


class Exact:
    """Wraps a value that must arrive as it is: torch tensors as such, and NumPy arrays as such.

    The receiver gets the value, and not the wrapper.
    """

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


@dataclasses.dataclass(frozen=True)
class Kind:
    """An entry of the registry. Its name and what `split` gives are a format: see docs/batches.md.

    Attributes:
        split: From a value, and whether it is sent exactly, to a detail that JSON can hold and
            the parts that travel. Parts that are the value itself travel in its plain form.
        join: From the detail and the parts, neither of which is trusted, to the value.
        remake: Copies a value with a function applied to what it holds. Without it a value is
            whole: its parts are sent exactly, and nothing converts the arrays among them.
    """

    name: str
    matches: Callable[[type], bool]
    split: Callable[[Any, bool], Split]
    join: Callable[[Any, Any], Any]
    remake: Callable[[Any, Convert], Any] | None = None


def whole(name: str, matches: Callable[[type], bool], split: Convert, join: Convert) -> Kind:
    """A kind with no detail."""
    return Kind(name, matches, lambda value, _: (None, split(value)), lambda _, parts: join(parts))


def only(*classes: type) -> Callable[[type], bool]:
    return classes.__contains__


def one_of(module: str, *names: str) -> Callable[[type], bool]:
    """Like only, for classes of a module that the program may never import."""
    return lambda cls: any(cls is loaded_class(module, name) for name in names)


def derived_from(module: str, *names: str) -> Callable[[type], bool]:
    """Like one_of, with their subclasses."""
    return lambda cls: any(issubclass(cls, loaded_class(module, name)) for name in names)


def expect(part: Any, cls: type) -> Any:
    if not isinstance(part, cls):
        raise ValueError(f"a {type(part).__name__} stands in place of a {cls.__name__}")
    return part


def check_names(names: str) -> None:
    """Keys and attributes must not give a rebuilt object the means to point NumPy at an address."""
    if "array_interface__" in names:
        raise ValueError("a key or an attribute is named after the array interface")


def if_exact(value: Any, exact: bool) -> Split:
    """The split of a type that programs count on getting in its plain form."""
    return (None, value) if exact else None


class Lacking(Error):
    """A batch is sound, but this process has not loaded what it takes to rebuild it."""


def lacking(what: str, way_out: str) -> Lacking:
    return Lacking(Code.FAILED_PRECONDITION, f"a batch holds a {what:.200}, but {way_out}")


def library(module: str, what: str) -> Any:
    """A module that the program has imported. No peer can make it import one."""
    if (found := sys.modules.get(module)) is None:
        raise lacking(what, f"this process has not imported {module}; import it before reading")
    return found
