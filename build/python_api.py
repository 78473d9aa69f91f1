"""Prints docs/python-api.md, from the package's signatures and docstrings."""

import ast
import copy
import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

MODULES = {
    "podlink": "[feeds](feeds.md), [KV caches](kv-cache.md), [holds](kv-holds.md), "
    "[links](links.md), [masters](master.md), [pods](pod.md), "
    "the [response cache](response-cache.md) and [task runners](task-runners.md)",
    "podlink.torch": "[frameworks](frameworks.md) and the [recipes](recipes.md)",
    "podlink.tf": "the [recipes](recipes.md#keras-and-tfdata)",
    "podlink.mooncake": "[SGLang](sglang.md)",
    "podlink.prometheus": "[monitoring](monitoring.md)",
    "podlink.pod_state": "[pod state](pod-state.md)",
    "podlink.llm_datadist": "[LLM-DataDist](llm-datadist.md)",
}
PREFACE = """\
# Python reference

Every public name, with its signature. `help(name)` has the whole docstring, and the package is
typed. An object with `close()` also has `closed`, and is a context manager. Except in
`podlink.llm_datadist` and `podlink.mooncake`, times are in seconds and every failure is a
`podlink.Error`.

`make format` writes this page from the source.
"""
_OPTIONAL = (
    "prometheus_client",
    "prometheus_client.utils",
    "tensorflow",
    "torch",
    "torch.autograd",
    "torch.utils.data",
    "torch.utils.data._utils",
    "torch.utils.data._utils.collate",
    "torch.utils.data._utils.pin_memory",
    "torch.utils.data.dataloader",
    "torch.utils.data.graph_settings",
)


def stand_in_for_optional_packages() -> None:
    """So that the page does not depend on what is installed."""
    for name in _OPTIONAL:
        sys.modules[name] = package = mock.MagicMock()
        data, base = package.utils.data, type("Base", (), {})
        data.DataLoader = data.Dataset = data.IterableDataset = package.registry.Collector = base


def is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").split(".")[0] == "podlink"


def summary(value: Any) -> str:
    return " ".join((ast.get_docstring(definition(value)) or "").split("\n\n")[0].split())


@functools.cache
def definition(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def returned(function: Any) -> str:
    annotation = definition(function).returns
    text = ast.unparse(annotation).replace("'", "") if annotation else "None"
    return "" if text == "None" else f" -> {text}"


def signature(function: Any, *, bound: bool) -> str:
    arguments = copy.deepcopy(definition(function).args)
    if bound:
        (arguments.posonlyargs or arguments.args).pop(0)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(arguments)}){returned(function)}"


def fields(kind: type) -> list[str]:
    """Those of a dataclass or named tuple, with their defaults."""
    return [
        ast.unparse(line.target) + (f"={default(line.value)}" if line.value else "")
        for base in reversed(kind.__mro__)
        if is_ours(base)
        for line in definition(base).body
        if isinstance(line, ast.AnnAssign) and not ast.unparse(line.target).startswith("_")
    ]


def default(value: ast.expr) -> str:
    return "..." if isinstance(value, ast.Call) else ast.unparse(value)


def is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


def constructor(kind: type) -> str:
    if is_record(kind):
        return f"({', '.join(fields(kind))})"
    initializer = next((vars(c)["__init__"] for c in kind.__mro__ if "__init__" in vars(c)), None)
    if not is_ours(initializer):
        return ""
    private = re.search(r"[Hh]andle|\b_?C[A-Z]", ast.unparse(definition(initializer).args))
    return "" if private else signature(initializer, bound=True)


def attributes(kind: type) -> list[str]:
    """Those that its methods assign or its body declares, unless its constructor shows them."""
    if is_record(kind):
        return []
    body = definition(kind).body
    names = [ast.unparse(line.target) for line in body if isinstance(line, ast.AnnAssign)]
    names += [
        node.attr
        for node in ast.walk(definition(kind))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    ]
    return [
        name
        for name in dict.fromkeys(names)
        if not name.startswith("_") and not isinstance(getattr(kind, name, None), property)
    ]


def members(kind: type, described: Collection[type]) -> Iterator[tuple[str, str]]:
    found: dict[str, Any] = {}
    for base in kind.__mro__:
        if base in described:
            yield base.__name__, "The base class, whose methods it has."
            break
        if is_ours(base):
            found |= {name: value for name, value in vars(base).items() if name not in found}
    if names := attributes(kind):
        yield "`, `".join(names), ""
    for name, value in found.items():
        if name.startswith("_") or name == "closed":
            continue
        if isinstance(value, (property, functools.cached_property)):
            getter = value.fget if isinstance(value, property) else value.func
            yield name + returned(getter).replace(" ->", ":"), summary(getter)
        elif isinstance(value, (staticmethod, classmethod)):
            call = signature(value.__func__, bound=isinstance(value, classmethod))
            yield f"{kind.__name__}.{name}{call}", summary(value.__func__)
        elif inspect.isfunction(value):
            yield name + signature(value, bound=True), summary(value)


def item(code: str, text: str) -> str:
    return f"- `{code}`" + (f": {text}" if text else "")


def describe_class(name: str, kind: type, others: Collection[type]) -> Iterator[str]:
    yield f"\n### {name}\n"
    if issubclass(kind, enum.Enum):
        yield f"{summary(kind)} {', '.join(f'`{key}`' for key in kind.__members__)}".strip()
        return
    call = constructor(kind)
    yield ": ".join(filter(None, [call and f"`{kind.__name__}{call}`", summary(kind)]))
    if listed := [item(*member) for member in members(kind, set(others) - {kind})]:
        yield from ["", *listed]


def public_names(module: ModuleType) -> list[str]:
    if hasattr(module, "__all__"):
        return list(module.__all__)
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (getattr(value, "__module__", None) == module.__name__ or isinstance(value, str))
    ]


def describe_module(module: ModuleType) -> Iterator[str]:
    yield f"\n## {module.__name__}\n\nSee {MODULES[module.__name__]}."
    values = {name: getattr(module, name) for name in public_names(module)}
    simple = [
        item(name + signature(value, bound=False), summary(value))
        if inspect.isfunction(value)
        else item(f"{name} = {value!r}", "")
        for name, value in values.items()
        if not isinstance(value, (type, ModuleType))
    ]
    yield from simple and ["", *simple]
    for name, value in values.items():
        if isinstance(value, type) and name != value.__name__:
            yield f"\n### {name}\n\nAnother name for `{value.__name__}`."
        elif isinstance(value, type):
            yield from describe_class(
                name, value, [v for v in values.values() if isinstance(v, type)]
            )


def unlisted_classes(modules: list[ModuleType]) -> dict[str, type]:
    """Those in the package's other public modules, by full name."""
    listed = [getattr(module, name) for module in modules for name in public_names(module)]
    names = [found.name for found in pkgutil.iter_modules(modules[0].__path__, "podlink.")]
    return {
        f"{name}.{key}": kind
        for name in names
        if "._" not in name
        for key, kind in vars(importlib.import_module(name)).items()
        if isinstance(kind, type) and kind.__module__ == name and kind not in listed
    }


def describe_mentioned(page: str, classes: dict[str, type]) -> Iterator[str]:
    """The classes that the page's signatures and summaries lead to."""
    for name, kind in classes.items():
        if re.search(rf"\b{kind.__name__}\b", page) or issubclass(kind, enum.Enum):
            lines = list(describe_class(name, kind, ()))
            yield from lines
            rest = {key: other for key, other in classes.items() if other is not kind}
            yield from describe_mentioned("\n".join([page, *lines]), rest)
            return


def main() -> None:
    stand_in_for_optional_packages()
    modules = [importlib.import_module(name) for name in MODULES]
    page = "\n".join(line for module in modules for line in describe_module(module))
    others = describe_mentioned(page, unlisted_classes(modules))
    print(PREFACE + page, "\n## Types that the calls above use", *others, sep="\n")


if __name__ == "__main__":
    main()
