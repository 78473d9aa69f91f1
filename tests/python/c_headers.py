"""What the public headers declare, for tests that cover every function."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

INCLUDE = Path(__file__).resolve().parents[2] / "include"
HEADERS = sorted(INCLUDE.glob("podlink/*.h"))


def preprocess(include, *flags):
    umbrella = include / "podlink" / "podlink.h"
    return subprocess.check_output(["cc", "-E", "-P", *flags, f"-I{include}", umbrella], text=True)


SOURCE = preprocess(INCLUDE)
HANDLE_KINDS = set(re.findall(r"typedef PodlinkHandle (\w+);", SOURCE))
CALLBACK_TYPES = set(re.findall(r"typedef [\w *]+\(\s*\*(Podlink\w+)\)", SOURCE))
SIZED_STRUCTS = set(re.findall(r"struct (\w+) \{\s*size_t struct_size;", SOURCE))


class Parameter(NamedTuple):
    name: str
    type: str  # without const and stars
    stars: int
    is_const: bool = False

    @property
    def is_callback(self):
        return self.type == "callback" or self.type in CALLBACK_TYPES

    @property
    def is_handle(self):
        return not self.stars and self.type in {"PodlinkHandle", *HANDLE_KINDS}


class Function(NamedTuple):
    name: str
    result: Parameter
    parameters: list[Parameter]


def _parameter(text):
    if inline_callback := re.search(r"\(\*(\w+)\)", text):
        return Parameter(inline_callback[1], "callback", 0)
    *type_words, name = re.findall(r"\w+", re.sub(r"\bconst\b|\[.*\]", "", text))
    stars = text.count("*") + text.count("[")
    return Parameter(name, " ".join(type_words), stars, "const" in text.split())


def _function(head, parameters):
    result = _parameter(head)
    listed = [] if parameters == "void" else re.split(r",(?![^(]*\))", parameters)
    return Function(result.name, result, [_parameter(text) for text in listed])


def parse_functions(source):
    declarations = re.findall(r'visibility\("default"\)\)\)([^(;]+)\(([^;]*)\);', source)
    return [_function(*declaration) for declaration in declarations]


FUNCTIONS = parse_functions(SOURCE)


@functools.cache
def sizes():
    """The compiler's size of every type that a function names."""
    named = {p.type for f in FUNCTIONS for p in (f.result, *f.parameters)}
    types = sorted(name for name in named - {"void", "callback"} if not name.startswith("struct "))
    prints = "".join(f'printf("%zu\\n", sizeof({name}));' for name in types)
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "sizes")
        subprocess.run(
            ["cc", f"-I{INCLUDE}", "-xc", "-", "-o", program],
            input=f"#include <stdio.h>\n#include <podlink/podlink.h>\nint main() {{ {prints} }}",
            text=True,
            check=True,
        )
        return dict(zip(types, map(int, subprocess.check_output([program]).split()), strict=True))


def mismatch(ctype, parameter):
    """Whether a ctypes argument differs in size from the header's, or what it points to does."""
    if ctype is None or (parameter.type, parameter.stars) == ("void", 0):
        return ctype is not None or parameter.type != "void"
    if not parameter.stars and not parameter.is_callback:
        return ctypes.sizeof(ctype) != sizes()[parameter.type]
    if issubclass(ctype, ctypes._Pointer) and parameter.stars == 1 and parameter.type in sizes():
        return ctypes.sizeof(ctype._type_) != sizes()[parameter.type]
    return ctypes.sizeof(ctype) != ctypes.sizeof(ctypes.c_void_p)
