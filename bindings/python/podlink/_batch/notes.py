"""The notes on types that follow a structure's JSON. docs/batches.md specifies them.

They are spelled in white space, which is all that every release and every JSON parser skips. A
batch is encoded before its reader is known, and one that has no use for notes gets plain values.
"""

import collections
import functools
import itertools
import json
from typing import Any

import numpy as np

NOTED = "noted"  # (NOTED, note, node) stands in a tree until it is written

_HEADS = {"list": 1, "tuple": 1, "dict": 2, "namedtuple": 3}
_SPACES = b" \t\n\r"
_SPELLINGS = np.array(list(itertools.product(_SPACES, repeat=4)), np.uint8)  # by byte
_DIGITS = bytes.maketrans(_SPACES, bytes(range(4)))
_WEIGHTS = np.array([64, 16, 4, 1], np.uint8)

dumps = json.JSONEncoder(separators=(",", ":")).encode


def _spell(text: str) -> bytes:
    return _SPELLINGS[np.frombuffer(text.encode(), np.uint8)].tobytes()


_START = '["types"'
_SPELLED_START = _spell(_START)


def note(name: str, detail: Any = None) -> str:
    """It is text, since trees are cached by equality, and True equals 1."""
    return f'"{name}",{"null" if detail is None else dumps(detail)}'


@functools.lru_cache(maxsize=256)
def write(tree: Any) -> bytes:
    """The structure of a tree that has notes in it."""
    numbers = itertools.count()
    nodes: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)

    def plain(node: Any) -> Any:
        number, notes = next(numbers), []
        while type(node) is tuple and node[0] == NOTED:
            notes.append(node[1])
            node = node[2]
        if notes:
            nodes[tuple(notes)].append(number)
        head = _HEADS.get(node[0]) if type(node) is tuple else None
        return (*node[:head], *map(plain, node[head:])) if head else node

    text = dumps(plain(tree))
    groups = [f",[{dumps(at)},[{'],['.join(notes)}]]" for notes, at in nodes.items()]
    return text.encode() + _spell(f"{_START}{''.join(groups)}]")


def text_after(structure: bytes) -> bytes:
    """The JSON text of a structure's notes, which is empty if it has none."""
    spelled = structure[len(structure.rstrip(_SPACES)) :]
    if not spelled.startswith(_SPELLED_START):
        return b""
    digits = np.frombuffer(spelled.translate(_DIGITS), np.uint8).reshape(-1, 4)
    return bytes((digits @ _WEIGHTS).tobytes())


def read(text: bytes) -> dict[int, list[Any]]:
    """The notes of each node, outermost first, by the node's number."""
    groups = json.loads(text.decode())[1:] if text else []
    return {number: notes for numbers, *notes in groups for number in numbers}
