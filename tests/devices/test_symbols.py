"""engine/cuda against NVIDIA's own header and assembler."""

import os
import re
import shlex

import pytest
from helpers import ROOT, capture, run

pytestmark = pytest.mark.standin

TOOLKIT = ROOT / "out" / "cuda" / "nvidia" / "nvidia" / "cu13"
PTXAS = TOOLKIT / "bin" / "ptxas"
PACKAGE = ROOT / "engine" / "cuda"


@pytest.mark.parametrize("choose", [min, max], ids=["oldest", "newest"])
def test_the_kernel_assembles(choose, tmp_path):
    architecture = choose(map(int, re.findall(r"'sm_(\d+)'", run(PTXAS, "--help"))))
    options = [f"--gpu-name=sm_{architecture}", "--warning-as-error", "--warn-on-spills"]
    run(PTXAS, *options, PACKAGE / "copy.ptx", "-o", tmp_path / "copy.cubin")
    assert b"podlink_copy" in (tmp_path / "copy.cubin").read_bytes()


def complaints(checks):
    """What the compiler says to C that follows cuda.h."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    options = ["-fsyntax-only", "-Wall", "-Werror", "-isystem", TOOLKIT / "include", "-xc", "-"]
    prelude = "#include <cuda.h>\n#define QUOTE(x) #x\n#define EXPANDED(x) QUOTE(x)\n"
    done = capture(*compiler, *options, input=prelude + "\n".join(checks))
    return done.stderr if done.returncode else ""


def symbol_check(symbol):
    """The symbol is declared, and is the version that the header gives to its plain name."""
    plain = re.sub(r"_v\d+$", "", symbol)
    same = f'!__builtin_strcmp(EXPANDED({plain}), "{symbol}")'
    return f'_Static_assert(sizeof &{symbol} && {same}, "{symbol}");'


def constant_check(value, name):
    return f'_Static_assert((unsigned long long)({name}) == ({value}), "{name}");'


def test_the_symbols_are_those_of_the_header():
    source = (PACKAGE / "abi.go").read_text()
    symbols = re.findall(r'^\s*\w+:\s+"(cu\w+)",', source, re.MULTILINE)
    assert "cuInit" in symbols
    assert symbols == re.findall(r'"(cu[A-Z]\w+)"', source), "a symbol is outside the table"
    assert complaints(map(symbol_check, symbols)) == ""


def test_the_constants_are_those_of_the_header():
    source = (PACKAGE / "abi.go").read_text()
    constants = re.findall(r"=\s*(\S.*?)\s*// (CU\w+)$", source, re.MULTILINE)
    assert ("600", "CUDA_ERROR_NOT_READY") in constants
    assert len(constants) == len(re.findall(r"// CU(?:DA)?_\w+$", source, re.MULTILINE))
    assert complaints(constant_check(*constant) for constant in constants) == ""


def test_the_checks_refuse_what_they_should():
    assert not complaints([symbol_check("cuMemAlloc_v2"), constant_check(0, "CUDA_SUCCESS")])
    for stale in "cuMemAlloc", "cuMemAlloc_v3", "cuNothing":
        assert stale in complaints([symbol_check(stale)])
    assert "CUDA_SUCCESS" in complaints([constant_check(1, "CUDA_SUCCESS")])
