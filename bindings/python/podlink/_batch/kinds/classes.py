"""Users' own classes: dataclasses, enums, mappings, and subclasses of the plain forms."""

import collections
import copy
import dataclasses
import enum
import functools
import operator
import types
from collections.abc import Mapping, MutableMapping
from typing import Any

from podlink._batch import instances
from podlink._batch.kind import Convert, Kind, Lacking, Split, lacking
from podlink._dlpack.frameworks import loaded_class

_PLAIN: tuple[Any, ...] = (dict, list, tuple, int, float, complex, str, bytes)
_FACTORIES = {each.__name__: each for each in (*_PLAIN, bool, set)}
_MAX_LITERALS = 64


def not_loaded(name: str) -> Lacking:
    return lacking(
        name,
        "this process has not loaded that class. Import its module before reading, or call"
        " podlink.register_type(cls, name=...) with one name on both sides",
    )


def _remake(value: Any, convert: Convert) -> Any:
    cls: type = type(value)
    if (base := instances.base_of(cls)) is None:  # it can only be a mapping
        return convert(dict(value))
    done: dict[int, Any] = {}

    def once(item: Any) -> Any:
        """An item that is also an attribute stays one object."""
        if id(item) not in done:
            done[id(item)] = convert(item), item
        return done[id(item)][0]

    if base is dict:
        items = (
            collections.OrderedDict.items
            if isinstance(value, collections.OrderedDict)
            else dict.items
        )
        made = instances.make(cls, {key: once(item) for key, item in items(value)})
    elif base in (list, tuple):
        made = instances.make(cls, [once(item) for item in value])
    elif base in (object, types.SimpleNamespace):
        made = instances.make(cls)
    else:
        return value
    if instances.own_dict(value) is value:
        object.__setattr__(made, "__dict__", made)
    held = instances.attributes(value)
    return instances.set_attributes(made, {name: once(item) for name, item in held.items()})


# Dataclasses, and the ordinary classes that users have registered


def _is_record(cls: Any) -> bool:
    return (
        instances.base_of(cls) in (object, types.SimpleNamespace)
        and (
            dataclasses.is_dataclass(cls)
            or issubclass(cls, types.SimpleNamespace)
            or instances.has_name(cls)
        )
        and not hasattr(cls, "__dlpack__")
    )


@functools.lru_cache(maxsize=1024)
def _fields(cls: type) -> list[str]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return sorted(field.name for field in fields)


def _split_record(value: Any, exact: bool) -> Split:
    cls: type = type(value)
    return [instances.name_of(cls), _fields(cls)], instances.attributes(value)


def _join_record(detail: Any, attributes: Any) -> Any:
    name, fields = detail
    if (cls := instances.find(name)) is None:
        raise not_loaded(name)
    if not _is_record(cls):
        raise lacking(name, "this process has not called podlink.register_type for it")
    if fields != _fields(cls):
        raise lacking(
            name,
            f"its fields are {fields!r:.200} at the sender and {_fields(cls)} here; run the same"
            " code on both sides",
        )
    return instances.set_attributes(instances.make(cls), attributes)


# Enums


def _plain_value(member: Any) -> Any:
    """What a member is as a number, a string or the like. Any other goes by its name."""
    if isinstance(member, enum.Flag):
        return member._value_
    if isinstance(member, (str, bytes)):
        return member[:]
    return next((base(member) for base in _PLAIN if isinstance(member, base)), member._name_)


def _split_member(member: Any, exact: bool) -> Split:
    # A number may mean another member where the receiver's code differs, so its name goes too.
    is_plain = isinstance(member, _PLAIN)
    name = member._name_ if is_plain or isinstance(member, enum.Flag) else None
    return [instances.name_of(type(member)), name, is_plain], _plain_value(member)


def _join_member(detail: Any, value: Any) -> Any:
    name, member_name, is_plain = detail
    cls = instances.find(name)
    if cls is not None and issubclass(cls, enum.Enum):
        member = cls._member_map_.get(member_name := member_name or value)
        if member is None and issubclass(cls, enum.Flag) and type(value) is int:
            member = vars(enum.Flag)["_missing_"].__func__(cls, value)  # a union of members
            if type(member_name) is str and member._name_ not in (None, member_name):
                member = None
        if member is not None and _plain_value(member) == value:
            return member
    if is_plain:
        return value
    if cls is None:
        raise not_loaded(name)
    raise lacking(name, f"here it has no such member as {member_name!r:.80}")


# Mappings, and subclasses of the plain forms. They travel in their plain form, which is what a
# receiver gets if it lacks the class. So all else that they store must fit into the note.


def _is_subclass(cls: type) -> bool:
    return instances.base_of(cls) in _PLAIN or issubclass(cls, Mapping)


def _is_literal(value: Any, room: int = _MAX_LITERALS) -> bool:
    """Whether it is small, and JSON gives it back as it is."""
    if type(value) is dict and set(map(type, value)) <= {str}:
        return all(map(_is_literal, value)) and _is_literal(list(value.values()), room)
    if type(value) is list:
        return len(value) <= room and all(_is_literal(x, room // (len(value) + 1)) for x in value)
    if type(value) is str:
        return len(value) <= 256 and value.isprintable()
    return (
        value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 2**64)
    )


def _holder(mapping: Any, attributes: dict[str, Any]) -> str | None:
    """The attribute in which a mapping keeps its items, as UserDict does in `data`."""
    for name, held in attributes.items():
        if (
            type(held) is dict
            and list(held) == list(mapping)
            and all(map(operator.is_, held.values(), mapping.values()))
        ):
            return name
    return None


def _describe_mapping(mapping: Any, attributes: dict[str, Any], exact: bool) -> Any:
    """Takes out of `attributes` what the items give back. None if they cannot give the mapping."""
    detail: dict[str, Any] = {}
    if not isinstance(mapping, dict):
        items = attributes.pop(holder := _holder(mapping, attributes) or "", None)
        if items is None:
            return None
        detail["holder"] = holder
    elif not _shows_its_items(items := mapping):
        return None
    if instances.own_dict(mapping) is mapping:
        detail["own_dict"] = True
    if same := [k for k, item in attributes.items() if dict.get(items, k, attributes) is item]:
        detail["mirrored"] = same
        for name in same:
            del attributes[name]
    if isinstance(mapping, collections.defaultdict) and (
        factory := attributes.pop("default_factory")
    ):
        if factory not in _FACTORIES.values():
            return None
        detail["factory"] = factory.__name__
    encoding = loaded_class("transformers.tokenization_utils_base", "BatchEncoding")
    if isinstance(mapping, encoding) and not exact:
        attributes["_encodings"] = None  # the tokenizer's own objects cost more than the batch
    return detail


def _shows_its_items(mapping: dict[Any, Any]) -> bool:
    """A dict that shows other items than it stores, as a multi-dict does, cannot be refilled."""
    return len(mapping) == dict.__len__(mapping) and all(
        dict.get(mapping, key, mapping) is item for key, item in mapping.items()
    )


def _split_subclass(value: Any, exact: bool) -> Split:
    cls: type = type(value)
    if (base := instances.base_of(cls)) not in (object, *_PLAIN):
        return None
    if base in (list, tuple) and type(value).__iter__ is not base.__iter__:
        return None  # what it shows may not be what it stores
    attributes, detail = instances.attributes(value), {}
    if isinstance(value, Mapping):
        # Programs count on being able to change what they receive.
        if not (exact or isinstance(value, MutableMapping) or instances.has_name(cls)):
            return None
        if (detail := _describe_mapping(value, attributes, exact)) is None:
            return None
    detail["class"] = instances.name_of(cls)
    if not attributes:
        return detail, value
    if _is_literal(attributes):
        return {**detail, "attributes": attributes}, value
    if not (exact or instances.has_name(cls)):
        return None
    return {**detail, "apart": True}, {"value": _plain_copy(value), "attributes": attributes}


def _plain_copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value.items())
    cls: type = type(value)
    return value[:] if isinstance(value, (str, bytes)) else instances.base_of(cls)(value)


def _fits(cls: type, value: Any, detail: dict[str, Any]) -> bool:
    base = instances.base_of(cls)
    if "holder" in detail:
        return base is object and issubclass(cls, Mapping) and type(value) is dict
    if base is tuple and "apart" not in detail:
        return isinstance(value, tuple) and (
            getattr(cls, "_fields", ()) == getattr(value, "_fields", ())
        )
    return base in _PLAIN and type(value) is base and not issubclass(cls, enum.Enum)


def _join_subclass(detail: Any, value: Any) -> Any:
    # The detail is remembered, and serves every batch of this structure.
    attributes = copy.deepcopy(detail["attributes"]) if "attributes" in detail else {}
    if "apart" in detail:
        value, attributes = value["value"], value["attributes"]
    cls = instances.find(detail["class"])
    if cls is None or not _fits(cls, value, detail):
        if "apart" in detail:
            raise not_loaded(detail["class"])
        return value
    instance = instances.make(cls, value)
    if "holder" in detail:
        attributes[detail["holder"]] = value
    if "own_dict" in detail:
        object.__setattr__(instance, "__dict__", instance)
    if "factory" in detail:
        attributes["default_factory"] = _FACTORIES[detail["factory"]]
    for name in detail.get("mirrored", ()):
        attributes[name] = value[name]
    return instances.set_attributes(instance, attributes) if attributes else instance


KINDS = [
    Kind("enum", lambda cls: issubclass(cls, enum.Enum), _split_member, _join_member),
    Kind("subclass", _is_subclass, _split_subclass, _join_subclass, _remake),
    Kind("dataclass", _is_record, _split_record, _join_record, _remake),
]
