"""Epochs as a series of feeds.

Each has a name of its own, so that a trainer which comes late still finds the epoch that it wants.
"""

import inspect
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from podlink._source.iterables import begin, to_full_length
from podlink.errors import Code, Error
from podlink.feeds import Feed


def epoch_name(name: str, epoch: int) -> str:
    return f"{name}/{epoch}" if epoch else name


def without_epoch(name: str) -> str:
    """Undoes epoch_name."""
    return re.sub(r"(?<=.)/[0-9]+\Z", "", name)


def set_epoch(source: object, epoch: int) -> None:
    """Calls every `set_epoch` in a loader: its own, its samplers' and its data sets'."""
    for part in _parts(source, {}):
        if _takes_epoch(part):
            part.set_epoch(epoch)
        # A DataLoader keeps its iterator only if it has persistent workers, and has started them.
        state = getattr(part, "__dict__", {})
        kept_copies = state.get("persistent_workers") and state.get("_iterator") is not None
        if kept_copies and any(map(_takes_epoch, _parts(part.dataset, {}))):
            warnings.warn(
                f"the set_epoch of {type(part.dataset).__name__} does not reach a loader's"
                " persistent workers, unless it keeps the epoch in shared memory; use"
                " persistent_workers=False",
                RuntimeWarning,
                stacklevel=2,
            )


def epoch_of(source: Iterable[Any], epoch: int) -> Iterator[Any]:
    """One pass over a source that has been told the epoch."""
    set_epoch(source, epoch)
    return to_full_length(source, begin(source))


def _takes_epoch(value: object) -> bool:
    return inspect.getattr_static(value, "set_epoch", None) is not None


def _is_part(value: object) -> bool:
    """Whether a value looks like a loader, a sampler or a data set, and not like data."""
    kind = type(value)
    reads = hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")
    return hasattr(kind, "set_epoch") or (reads and bool(getattr(value, "__dict__", None)))


def _parts(source: Any, seen: dict[int, object]) -> Iterator[Any]:
    """What a source is made of, under any names, and then the source.

    Inner parts come first, so that a wrapper which passes on an epoch of its own has the last word.
    """
    seen[id(source)] = source
    for value in list(getattr(source, "__dict__", {}).values()):
        members = value.values() if type(value) is dict else value
        several = type(value) in (list, tuple, dict) and _is_part(next(iter(members), None))
        for part in list(members) if several else [value]:
            if id(part) not in seen and _is_part(part):
                yield from _parts(part, seen)
    yield source


def serve_in_turn(feeds: Iterator[Feed], readers: int) -> None:
    """Takes each feed once the one before has been read, and returns when all have been.

    A finished feed stays until `readers` have seen its end, so a late one holds up no other.
    """
    kept: list[Feed] = []
    try:
        for feed in feeds:
            kept.append(feed)
            feed.wait()
            while len(kept) > 1 and _seen_by(kept[0], readers):
                kept.pop(0).close()
        for feed in kept:
            feed.wait(readers=readers)
    except BaseException:
        for feed in kept:
            feed.close()
        raise


def _seen_by(feed: Feed, readers: int) -> bool:
    try:
        feed.wait(0, readers=readers)
    except Error as error:
        if error.code != Code.DEADLINE_EXCEEDED:
            raise
        return False
    return True
