"""The checks of arguments, and the warning for a setting that has no effect."""

import difflib
import inspect
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, SupportsIndex, TypeVar

from podlink.llm_datadist._status import BadValue, invalid, require

NONE = 2**64 - 1
INT32, UINT32, INT64 = (-(2**31), 2**31 - 1), (0, 2**32 - 1), (-(2**63), 2**63 - 1)

Check = Callable[[Any, str], Any]  # takes a value and its name, and returns what is to be kept
_T = TypeVar("_T")


def instance(value: _T, name: str, *kinds: type) -> _T:
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{name} must be a {wanted}, not {type(value).__name__}")
    return value


def number(value: SupportsIndex, name: str, least: int = 0, most: int = NONE) -> int:
    try:
        checked = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not least <= checked <= most:
        raise invalid(f"{name} is {checked}, but must be from {least} to {most}", BadValue)
    return checked


def numbers(values: Iterable[Any], name: str, least: int = 0, most: int = NONE) -> list[int]:
    try:
        checked = list(map(operator.index, values))
    except TypeError as error:
        raise TypeError(f"{name} must be a list of integers: {error}") from None
    for extreme in (min(checked), max(checked)) if checked else ():
        number(extreme, f"an item of {name}", least, most)
    return checked


def millis_to_micros(millis: int, name: str) -> int:
    return 1000 * number(millis, name, 1, INT32[1])


def copy_size(size: int) -> int:
    checked = number(size, "size", -1, INT64[1])
    require(checked, "size must be above 0, or -1 for the rest of the row")
    return checked


def block_copies(copy_block_info: Mapping[int, Iterable[int]]) -> list[tuple[int, int]]:
    """The source and the destination of each copy, in order."""
    return [
        (number(source, "a key of copy_block_info"), destination)
        for source, destinations in instance(copy_block_info, "copy_block_info", Mapping).items()
        for destination in numbers(destinations, "a value of copy_block_info")
    ]


def layer_range(layers: range, name: str, count: int = 2**16) -> range:
    instance(layers, name, range)
    require(
        layers.step == 1 and 0 <= layers.start < layers.stop <= count,
        f"{name} is {layers}, but must have step 1 and lie in range(0, {count})",
    )
    return layers


def layers_of(tensors: int, layers: range | None, per_layer: int, name: str) -> range:
    """Checks a range of layers against a cache's tensors. None is all of its layers."""
    require(
        tensors % per_layer == 0, f"a cache's {tensors} tensors do not make layers of {per_layer}"
    )
    count = tensors // per_layer
    return range(count) if layers is None else layer_range(layers, name, count)


def of_type(*kinds: type) -> Check:
    return lambda value, name: instance(value, name, *kinds)


def within(least: int, most: int) -> Check:
    return lambda value, name: number(value, name, least, most)


def optional(check: Check) -> Check:
    return lambda value, name: None if value is None else check(value, name)


def warn_no_effect(what: str, why: str) -> None:
    """Warns at the caller's own line. The logger would be silent in most scripts."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("podlink."):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{what} has no effect: {why}", stacklevel=level)


def warn_unknown(kind: str, name: str, known: Iterable[str]) -> None:
    hint = "".join(f"; is {near} meant?" for near in difflib.get_close_matches(name, known, 1, 0.8))
    warn_no_effect(f"{kind} {name}", f"podlink does not know it{hint}")


def warn_of_keywords(names: Iterable[str]) -> None:
    """For the keywords that a pull does not take."""
    for name in names:
        warn_unknown(
            "keyword", name, ["src_layer_range", "dst_layer_range", "tensor_num_per_layer"]
        )


class Checked:
    """Checks each assignment to an attribute, in a constructor too."""

    _checks: ClassVar[Mapping[str, Check]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._checks:
            value = self._checks[name](value, name)
        super().__setattr__(name, value)
