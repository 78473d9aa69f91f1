"""Interprets the PTX of the copy kernel, which the stand-in replaces with C."""

import operator
import re
import struct

import numpy as np
import pytest
from helpers import ROOT

SOURCE = re.sub(r"//.*", "", (ROOT / "engine/cuda/copy.ptx").read_text())
THREADS = int(re.search(r"\.reqntid (\d+)", SOURCE)[1])
BODY = re.findall(r"\w+:|[^;\s][^;]*(?=;)", SOURCE[SOURCE.index("{") + 1 :])
ARITHMETIC = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "add": operator.add,
    "or": operator.or_,
    "and": operator.and_,
    "shl": operator.lshift,
    "mad": lambda a, b, c: a * b + c,
}
TABLE = 64


def thread(spaces, block, index):
    """Runs one thread, and yields at each barrier."""
    values = {"%tid.x": index, "%ctaid.x": block, "table": 0, "entry": 0}

    def value(operand):
        return sum(int(x) if x.isdigit() else values[x] for x in operand.split("+"))

    at = 0
    while True:
        line, at = BODY[at], at + 1
        if line[0] == "." or line[-1] == ":" or (line[0] == "@" and not values["%p"]):
            continue
        name, *operands = re.findall(r"[%\w.+]+", line.removeprefix("@%p"))
        verb, *modifiers = name.split(".")
        widths = [int(bits) for bits in re.findall(r"\.[ub](\d+)", name)]
        if verb == "ret":
            return
        if verb == "bar":
            yield
        elif verb == "bra":
            at = BODY.index(operands[0] + ":")
        elif verb == "setp":
            values[operands[0]] = getattr(operator, modifiers[0])(*map(value, operands[1:]))
        elif verb in ("ld", "st"):
            address, size = value(operands.pop(-1 if verb == "ld" else 0)), widths[0] // 8
            assert address % (size * len(operands)) == 0, f"misaligned: {line}"
            for i, register in enumerate(operands):
                place = spaces[modifiers[0]][address + i * size :][:size]
                assert len(place) == size, f"out of range: {line}"
                if verb == "ld":
                    values[register] = int.from_bytes(place, "little")
                else:
                    place[:] = values[register].to_bytes(size, "little")
        else:
            bits = widths[0] * (2 if "wide" in modifiers else 1)
            values[operands[0]] = ARITHMETIC[verb](*map(value, operands[1:])) % 2**bits


@pytest.mark.parametrize("size", [1, 16, 257, 4096, 12288, 12304, 16384, 28688, 32768])
@pytest.mark.parametrize("skew", [(0, 0), (8, 0), (0, 1)], ids=str)
def test_the_kernel_copies_its_entry_and_nothing_else(size, skew):
    to, source = 256 + skew[0], 40_000 + skew[1]
    memory = bytearray(np.random.default_rng(size).bytes(source + size))
    struct.pack_into("3Q", memory, TABLE + 2 * 24, to, source, size)
    want = memory[:to] + memory[source:] + memory[to + size :]
    spaces = {"param": struct.pack("Q", TABLE), "shared": bytearray(24), "global": memory}
    spaces = {name: memoryview(space) for name, space in spaces.items()}
    # Backwards, so that a missing barrier lets threads read the entry before it is there.
    running = [thread(spaces, 2, index) for index in reversed(range(THREADS))]
    while running:
        running = [each for each in running if next(each, "ended") != "ended"]
    assert memory == want
