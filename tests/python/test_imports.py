"""The package's imports point one way."""

import ast
import graphlib
import pickle
from pathlib import Path

import pytest

import podlink

PACKAGE = Path(podlink.__file__).parent


def import_graph(package):
    """What each module imports, also inside a function or under TYPE_CHECKING."""
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}

    def imported(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            return [name if name in files else node.module for name in names]
        return []

    return {
        module: {name for node in ast.walk(ast.parse(path.read_text())) for name in imported(node)}
        & files.keys()
        for module, path in files.items()
    }


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_no_modules_import_one_another():
    graph = import_graph(PACKAGE)
    assert "podlink.local_master" in graph["podlink.master"]
    assert cycle_in(graph) == []


def test_no_subpackages_import_one_another():
    def part(module):
        return ".".join(module.split(".")[:2])

    parts = {}
    for module, imports in import_graph(PACKAGE).items():
        parts.setdefault(part(module), set()).update({*map(part, imports)} - {part(module)})
    assert "podlink._ffi" in parts["podlink._batch"]
    assert cycle_in(parts) == []


@pytest.mark.parametrize(
    "hidden",
    ["def f():\n    from p import a", "if TYPE_CHECKING:\n    from p.a import A", "import p.a"],
)
def test_a_hidden_cycle_is_found(tmp_path, hidden):
    (package := tmp_path / "p").mkdir()
    (package / "a.py").write_text("from p.b import f")
    (package / "b.py").write_text(hidden)
    assert set(cycle_in(import_graph(package))) == {"p.a", "p.b"}


@pytest.mark.parametrize("name", ["Tensor", "ExtendedArray"])
def test_the_types_that_old_pickles_name_are_still_there(name):
    assert pickle.loads(f"cpodlink._dlpack\n{name}\n.".encode()).__name__ == name
