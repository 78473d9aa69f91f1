"""Seeds, saves and restores whatever decides a loader's order and its augmentation."""

import base64
import contextlib
import functools
import hashlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

Snapshot = dict[str, Any]


class Source(NamedTuple):
    """A random generator, or the `epoch` of a sampler."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


Sources = Mapping[str, Source]

GLOBALS: Sources = {
    "torch": Source(torch.default_generator.get_state, torch.default_generator.set_state),
    "random": Source(random.getstate, random.setstate),
    "numpy": Source(functools.partial(np.random.get_state, legacy=False), np.random.set_state),
}


def derive_seed(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "big")


def seed_globals(seed: int) -> None:
    # torch.manual_seed takes a hundred times as long, to leave a note for each kind of device.
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    # torch uses the low half, with which NumPy would draw the same bits. A list takes far longer.
    np.random.seed(seed >> 32)


def source_of(value: object) -> Source | None:
    if isinstance(value, torch.Generator):
        return Source(value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Source(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return Source(functools.partial(value.get_state, legacy=False), value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Source(lambda: bits.state, functools.partial(setattr, bits, "state"))
    return None


def sources_in(part: Any, path: str, depth: int = 4) -> dict[str, Source]:
    """The generators and epochs that a sampler or a data set has, or the samplers inside it."""
    found = {}
    for name, value in getattr(part, "__dict__", {}).items():
        if source := source_of(value):
            found[f"{path}.{name}"] = source
        elif name == "epoch" and type(value) is int:
            assign = getattr(part, "set_epoch", functools.partial(setattr, part, name))
            found[f"{path}.epoch"] = Source(functools.partial(getattr, part, name), assign)
        elif depth and (name.endswith("sampler") or isinstance(value, torch.utils.data.Sampler)):
            found |= sources_in(value, f"{path}.{name}", depth - 1)
    return found


def capture(sources: Sources) -> Snapshot:
    return {name: source.get() for name, source in sources.items()}


def restore(sources: Sources, snapshot: Snapshot) -> None:
    for name, state in snapshot.items():
        if name in sources:
            sources[name].set(state)


@contextlib.contextmanager
def borrowed(sources: Sources) -> Iterator[None]:
    """Leaves the sources as they were."""
    before = capture(sources)
    try:
        yield
    finally:
        restore(sources, before)


def to_plain(value: Any) -> Any:
    """A snapshot in the types of JSON."""
    if isinstance(value, torch.Tensor):
        value = value.numpy()
        return {"tensor": base64.b64encode(value.tobytes()).decode()}
    if isinstance(value, np.ndarray):
        return {"array": base64.b64encode(value.tobytes()).decode(), "dtype": value.dtype.str}
    if isinstance(value, dict):
        return {name: to_plain(item) for name, item in value.items()}
    return [to_plain(item) for item in value] if isinstance(value, tuple) else value


def from_plain(value: Any) -> Any:
    match value:
        case {"tensor": str(data)}:
            return torch.frombuffer(bytearray(base64.b64decode(data)), dtype=torch.uint8)
        case {"array": str(data), "dtype": str(dtype)}:
            return np.frombuffer(base64.b64decode(data), dtype)
        case dict():
            return {name: from_plain(item) for name, item in value.items()}
        case list():
            return tuple(map(from_plain, value))
    return value


def same(one: Any, other: Any) -> bool:
    """Whether two states of a source are equal."""
    return bool(one == other if isinstance(one, tuple) else to_plain(one) == to_plain(other))
