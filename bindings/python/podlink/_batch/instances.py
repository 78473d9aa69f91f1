"""Finds classes that are already loaded, and makes instances with none of the classes' own code."""

import collections
import contextlib
import functools
import sys
import types
import weakref
from typing import Any

# Built-in types whose constructors only store what they are given.
_BASES = (object, dict, list, tuple, int, float, complex, str, bytes)
_STANDARD = (collections.OrderedDict, collections.defaultdict)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # a class statement sets only the second

_names: dict[type, str] = {}
_named: dict[str, type] = {}
# Classes that no module leads to, such as a function's own, once this process has sent them.
_sent: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def default_name(cls: type) -> str:
    """A process that multiprocessing spawns has its parent's __main__ as __mp_main__."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def give_name(cls: type, name: str) -> None:
    _names[cls], _named[name] = name, cls


def has_name(cls: type) -> bool:
    """Whether the user has registered it."""
    return cls in _names


def name_of(cls: type) -> str:
    name = _names.get(cls) or default_name(cls)
    if find(name) is not cls:
        _sent[name] = cls
    return name


def find(name: str) -> Any:
    """The class of that name, or None. It reads only dicts: a lazy module's getattr imports."""
    if name in _named:
        return _named[name]
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    if not issubclass(type(found), types.ModuleType):
        return _sent.get(name)
    scope = object.__getattribute__(found, "__dict__")
    for part in path.split("."):
        if not issubclass(type(found := scope.get(part)), type):
            return _sent.get(name) or find_unlisted(name)
        scope = vars(found)
    return found


_qualname = vars(type)["__qualname__"].__get__  # which no metaclass can intercept


@functools.lru_cache(maxsize=256)
def find_unlisted(name: str) -> type | None:
    """The latest class of that name, such as a function's own that a forked worker has sent."""
    found, seen, classes = None, {id(object)}, [object]
    qualified = name.partition(":")[2]
    for cls in classes:
        if _qualname(cls) == qualified and default_name(cls) == name:
            found = cls
        for child in type.__subclasses__(cls):
            if id(child) not in seen:
                seen.add(id(child))
                classes.append(child)
    return found


@functools.lru_cache(maxsize=1024)
def base_of(cls: type) -> Any:
    """The built-in type that allocates a class's instances, or None if that is not safe.

    It is not if they have state in C, or a finalizer, which would run on what a peer sent.
    """
    if any("__del__" in vars(each) for each in cls.__mro__):
        return None
    for each in cls.__mro__:
        if each in _BASES or each is types.SimpleNamespace:
            return each
        if each not in _STANDARD and (
            each.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) != _HEAP_TYPE
            or isinstance(vars(each).get("__new__"), types.BuiltinFunctionType)
        ):
            break
    return None


def make(cls: Any, contents: Any = None) -> Any:
    """An instance with no attributes. `contents` is what it holds as a dict, tuple or the like."""
    base = base_of(cls)
    if base in (object, types.SimpleNamespace):
        return base.__new__(cls)
    if base not in (dict, list):
        return base.__new__(cls, contents)
    instance = base.__new__(cls)
    if issubclass(cls, collections.OrderedDict):
        for key, item in contents.items():
            collections.OrderedDict.__setitem__(instance, key, item)
    else:
        base.__init__(instance, contents)
    return instance


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for each in reversed(cls.__mro__)
        for name, slot in vars(each).items()
        if type(slot) is types.MemberDescriptorType and name not in ("__dict__", "__weakref__")
    }


def own_dict(instance: Any) -> dict[str, Any] | None:
    has_one = type(instance).__dictoffset__
    return object.__getattribute__(instance, "__dict__") if has_one else None


def attributes(instance: Any) -> dict[str, Any]:
    """What an instance stores, in slots and in its dict."""
    found = {}
    cls: type = type(instance)
    for name, slot in _slots(cls).items():
        with contextlib.suppress(AttributeError):  # it was never set
            found[name] = slot.__get__(instance)
    if (stored := own_dict(instance)) and stored is not instance:
        found.update(stored)
        found.pop("__orig_class__", None)  # typing's record of Box[int](...)
    return found


def set_attributes(instance: Any, values: dict[str, Any]) -> Any:
    cls: type = type(instance)
    slots, stored = _slots(cls), own_dict(instance)
    for name, value in values.items():
        if name in slots:
            slots[name].__set__(instance, value)
        elif stored is None or type(name) is not str:
            raise ValueError(f"a {cls.__qualname__} cannot have the attribute {name!r:.80}")
        else:
            stored[name] = value
    return instance
