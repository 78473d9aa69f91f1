"""The binary interface of the headers, and what a change to it may do.

Run as a program, it records the interface in capi/abi.txt.
"""

import re
import subprocess
import tempfile
from pathlib import Path

import c_headers

BASELINE = c_headers.INCLUDE.parent / "capi" / "abi.txt"
HEADING = """\
# The released C interface on 64-bit Linux. `make abi` writes this file, and test_abi.py holds the
# headers to it. The library reads the `least` lines: a result's size in its first release.
"""
# The compiler spells the types, so no typedef can hide a change.
PRINTER = r"""
#include <cxxabi.h>
#include <stdio.h>
#include <typeinfo>
#define TYPE(x) abi::__cxa_demangle(typeid(x).name(), nullptr, nullptr, nullptr)
#define FUNCTION(f, names) printf("function " #f ": %s, named (" names ")\n", TYPE(decltype(f)));
#define TYPEDEF(T) printf("typedef " #T ": %s\n", TYPE(T));
#define ENUM(name) printf("enum " #name ": %lld\n", static_cast<long long>(name));
#define STRUCT(T) printf("struct " #T ": %zu bytes, aligned to %zu\n", sizeof(T), alignof(T));
#define LEAST(T) printf("least " #T ": %zu\n", sizeof(T));
#define FIELD(T, f) \
  printf("field " #T "." #f ": %zu +%zu, %s\n", offsetof(T, f), sizeof(T::f), \
         TYPE(decltype(T::f)));
"""


def _field_names(body):
    for declaration in body.split(";")[:-1]:
        if callback := re.search(r"\(\s*\*(\w+)\)", declaration):
            yield callback[1]
        else:
            for declarator in re.sub(r"\[.*?\]", "", declaration).split(","):
                yield re.findall(r"\w+", declarator)[-1]


def _statements(source):
    for function in c_headers.parse_functions(source):
        yield f'FUNCTION({function.name}, "{", ".join(p.name for p in function.parameters)}")'
    for name in re.findall(r"typedef [\w *(]+?\b(Podlink\w+)[);]", source):
        yield f"TYPEDEF({name})"
    for name, body in re.findall(r"struct (\w+) \{(.*?)\}", source, re.S):
        yield f"STRUCT({name})"
        fields = list(_field_names(body))
        if fields[0] == "struct_size":
            yield f"LEAST({name})"
        yield from (f"FIELD({name}, {field})" for field in fields)
    for body in re.findall(r"enum \w* ?\{(.*?)\}", source, re.S):
        yield from (f"ENUM({name})" for name in re.findall(r"(?:^|,)\s*(\w+)", body))


def parse(text):
    return dict(line.split(": ", 1) for line in text.splitlines() if not line.startswith("#"))


def describe(include=c_headers.INCLUDE):
    """Maps such as "field PodlinkTensor.rank" to what compiled programs rely on."""
    statements = "\n".join(_statements(c_headers.preprocess(include)))
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "describe")
        subprocess.run(
            ["c++", f"-I{include}", "-xc++", "-", "-o", program],
            input=f'#include "podlink/podlink.h"\n{PRINTER}int main() {{\n{statements}\n}}',
            text=True,
            check=True,
        )
        facts = parse(subprocess.check_output([program], text=True))
    macros = "\n".join(sorted(c_headers.preprocess(include, "-dM").splitlines()))
    for name, value in re.findall(r"#define (PODLINK_\w+) (\S.*)", macros):
        if name != "PODLINK_API":
            facts[f"define {name}"] = value
    return facts


def _number(fact):
    return int(fact.split()[0])


def _has_grown(name, old, new):
    before, after = old[f"struct {name}"], new[f"struct {name}"]
    return f"least {name}" in old and _number(after) > _number(before)


def breaks(old, new):
    """What in `new` would break a program that was built against `old`."""
    for key, before in old.items():
        kind, name = key.split()
        if key not in new:
            yield f"{key} is gone"
        elif new[key] == before or kind == "least" or name == "PODLINK_VERSION":
            continue
        elif kind != "struct" or not _has_grown(name, old, new):
            yield f"{key} was {before}, and is {new[key]}"
    for key in sorted(new.keys() - old.keys()):
        kind, name = key.split()
        struct = name.split(".")[0]
        # Padding is no room: old programs leave anything there, and struct_size would not change.
        size = old.get(f"struct {struct}")
        if kind == "field" and size and _number(new[key]) < _number(size):
            yield f"{key} is new, but lies within the released {_number(size)} bytes"


def merge(old, new):
    """`new`, in which each struct still has the least size that it ever had."""
    return {
        key: min(fact, old.get(key, fact), key=int) if key.startswith("least ") else fact
        for key, fact in new.items()
    }


def recorded():
    return parse(BASELINE.read_text())


if __name__ == "__main__":
    old, new = recorded(), describe()
    for line in breaks(old, new):
        print(f"breaks programs that are already built: {line}")
    BASELINE.write_text(HEADING + "".join(f"{k}: {v}\n" for k, v in merge(old, new).items()))
