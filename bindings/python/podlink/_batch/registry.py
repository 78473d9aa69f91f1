"""The one table of the types that a batch can hold besides its plain forms."""

import enum
import functools
from typing import Any

from podlink._batch import instances
from podlink._batch.kind import Convert, Kind, Split, expect, lacking, only
from podlink._batch.kinds import (
    arrow,
    classes,
    frames,
    images,
    nested,
    objects,
    sparse,
    standard,
    tensors,
    times,
)

EACH = "each"  # one note for all the items of a list
_REGISTERED = "registered"

# The first that matches a class has it.
_FAMILIES = (standard, times, tensors, nested, sparse, images, arrow, frames, classes, objects)
_BUILT_IN = [kind for family in _FAMILIES for kind in family.KINDS]
_by_name = {kind.name: kind for kind in _BUILT_IN}

_users_by_class: dict[type, Kind] = {}
_users_by_name: dict[str, Kind] = {}


@functools.lru_cache(maxsize=1024)
def kind_of(cls: type) -> Kind | None:
    return _users_by_class.get(cls) or next((k for k in _BUILT_IN if k.matches(cls)), None)


def add_class(cls: type, name: str) -> bool:
    """Returns whether its instances can be rebuilt with no functions of the user's."""
    if instances.base_of(cls) is None and not issubclass(cls, enum.Enum):
        return False
    instances.give_name(cls, name)
    _users_by_class.pop(cls, None)
    kind_of.cache_clear()
    return True


def add_functions(cls: type, name: str, split: Convert, join: Convert, whole: bool) -> None:
    def take_apart(value: Any, exact: bool) -> Split:
        if (parts := split(value)) is value:
            raise ValueError("its split function returned the value itself")
        return name, parts

    def remake(value: Any, convert: Convert) -> Any:
        return join(convert(split(value)))

    _users_by_class[cls] = _users_by_name[name] = Kind(
        _REGISTERED,
        only(cls),
        take_apart,
        lambda _, parts: join(parts),
        None if whole else remake,
    )
    kind_of.cache_clear()


def join(name: str, detail: Any, parts: Any) -> Any:
    """Rebuilds a value from a note and parts that are not trusted."""
    if name == EACH:
        if (name := detail[0]) == EACH:
            raise ValueError("a note on each item is directly inside another")
        return [
            part if part is None else join(name, detail[1], part) for part in expect(parts, list)
        ]
    if name == _REGISTERED:
        if (kind := _users_by_name.get(detail)) is None:
            raise lacking(detail, "this process has not called podlink.register_type for it")
    elif (kind := _by_name.get(name)) is None:
        raise lacking(name, "this release of podlink does not know that type; update it")
    return kind.join(detail, parts)
