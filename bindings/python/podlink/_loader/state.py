"""A loader's state_dict. It is a stored format: docs/dataloader.md says what it promises."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from podlink._ffi.native import invalid
from podlink._loader import progress, randomness
from podlink._loader.progress import History, Layout, Progress, Stream
from podlink.errors import Code, Error

FORMAT = "podlink.torch.DataLoader"
VERSION = 1

_WHAT = "load a DataLoader's state"


def _identity(loader: Any) -> dict[str, Any]:
    dataset, dealer = loader.dataset, progress.distributed_sampler(loader)
    iterable = isinstance(dataset, IterableDataset)
    return {
        "class": type(dataset).__name__,
        # An iterable's length may be that of a rank's share.
        "length": None if iterable else progress.length_of(dataset),
        "shuffle_seed": int(dealer.seed) if dealer is not None and dealer.shuffle else None,
    }


def save(loader: Any, *, finished: bool, ahead: bool) -> dict[str, Any]:
    """With `ahead`, the batch that was returned last counts as still to come."""
    history: History = loader._history
    latest = history.latest
    # Until the sampler has drawn, it may need any of the global generators.
    known = latest is not None and (latest.drawn or latest.streams or history.loaded is not None)
    unused = randomness.GLOBALS.keys() - history.used if known else set()

    def plain(snapshot: randomness.Snapshot) -> Any:
        return randomness.to_plain({k: v for k, v in snapshot.items() if k not in unused})

    written = None
    if latest is not None:
        bare = dataclasses.replace(latest, at_iter={}, at_next={})
        if ahead and history.last is not None and not latest.finished:
            bare = bare.without(*history.last)
        written = dataclasses.asdict(bare)
        written["finished"] |= finished
        if not written["finished"]:
            written |= {"at_iter": plain(latest.at_iter), "at_next": plain(latest.at_next)}
    return {
        "format": FORMAT,
        "version": VERSION,
        "dataset": _identity(loader),
        "generators": plain(randomness.capture(progress.sources_of(loader))),
        "pass": written,
    }


def own(loader: Any, states: Any) -> Any:
    """This rank's state, if it is given those of all ranks."""
    if isinstance(states, (list, tuple)) and states:
        return states[progress.rank_and_world_size(loader)[0] % len(states)]
    return states


def load(loader: Any, state: Any) -> History:
    """Sets the generators and returns the loader's new history, or fails and changes nothing."""
    rank = progress.rank_and_world_size(loader)[0]
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise invalid(f"{_WHAT}: {state!r:.80} is not from DataLoader.state_dict")
    if state.get("version") != VERSION:
        raise invalid(
            f"{_WHAT}: it has version {state.get('version')!r}, but this release reads {VERSION}"
        )
    sources = progress.sources_of(loader)
    try:
        identity, generators = dict(state["dataset"]), randomness.from_plain(state["generators"])
        latest = state["pass"] and _read_pass(state["pass"])
        with randomness.borrowed(sources):
            for snapshot in [generators, *([latest.at_iter, latest.at_next] if latest else [])]:
                randomness.restore(sources, snapshot)
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise invalid(f"{_WHAT}: it is damaged ({type(error).__name__}: {error})") from None
    _check_identity(identity, _identity(loader), progress.distributed_sampler(loader) is not None)
    if latest:
        _adapt(latest, loader, rank)
    randomness.restore(sources, generators)
    used = {*generators, *(latest.at_iter if latest else ())} & randomness.GLOBALS.keys()
    return History(latest, used, progress.epochs_in(sources))


def _read_pass(written: Mapping[str, Any]) -> Progress:
    if missing := {field.name for field in dataclasses.fields(Progress)} - written.keys():
        raise KeyError(min(missing))
    read = Progress(**written)
    read.layout = Layout(**written["layout"])
    read.streams = [Stream(**stream) for stream in written["streams"]]
    read.at_iter, read.at_next = map(randomness.from_plain, (read.at_iter, read.at_next))
    read.early = list(read.early)
    counts = [read.seed, read.drawn, read.taken, read.dealt, read.turn, *read.early]
    for count in counts + [stream.taken for stream in read.streams]:
        if type(count) is not int or count < 0:
            raise ValueError(f"{count!r} is not a count")
    if read.taken > read.drawn:
        raise ValueError(f"{read.taken} batches were taken of {read.drawn}")
    return read


def _check_identity(theirs: dict[str, Any], ours: dict[str, Any], dealt: bool) -> None:
    for name, value in ours.items():
        # A job of one rank may well have no DistributedSampler.
        if name == "shuffle_seed" and (not dealt or theirs.get(name) is None):
            continue
        if theirs.get(name) != value:
            raise Error(
                Code.FAILED_PRECONDITION,
                f"{_WHAT}: it is of another data set, whose {name} is {theirs.get(name)!r} and"
                f" not {value!r}",
            )


def _adapt(latest: Progress, loader: Any, rank: int) -> None:
    """Makes a pass this rank's, in this loader's layout."""
    theirs, ours = latest.layout, progress.layout_of(loader)
    if latest.rank != rank:
        latest.rank, latest.digest = rank, None
        for stream in latest.streams:
            stream.digest = None
            if not latest.finished:
                stream.ended_with = None  # this rank's may be longer
    if latest.finished or theirs == ours:
        return
    if not (theirs.distributed_sampler and ours.distributed_sampler) or latest.early:
        changes = [
            f"{name} is {value} in the state and {getattr(ours, name)} here"
            for name, value in vars(theirs).items()
            if value != getattr(ours, name)
        ]
        raise Error(
            Code.FAILED_PRECONDITION,
            f"{_WHAT}: it is from mid-epoch, and {', '.join(changes)}. Only a DistributedSampler's"
            " epoch, read in order, can be dealt anew",
        )
    latest.dealt += latest.taken * (theirs.batch_size or 1) * theirs.world_size
    latest.layout = ours
    latest.drawn = latest.taken = latest.digest = 0
    latest.exhausted = False
