"""How far a loader has come, and how its sampler is brought there again."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from podlink._loader import digest, randomness
from podlink._loader.randomness import Snapshot, Sources
from podlink._training.ranks import is_distributed
from podlink.errors import Code, Error


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


@dataclasses.dataclass
class Layout:
    """How an epoch is cut into ranks and batches."""

    world_size: int
    batch_size: int | None
    batches: int | None
    num_workers: int | None  # only of an iterable data set, whose order depends on it
    distributed_sampler: bool


@dataclasses.dataclass
class Stream:
    """What one worker id has given of an iterable data set."""

    began_with: str | None = None  # StreamOrder.randomness
    ended_with: str | None = None
    taken: int = 0
    digest: int | None = 0  # None if it is another rank's


@dataclasses.dataclass
class Progress:
    """One pass. Its fields are part of the stored state's format."""

    seed: int
    shared_seed: int | None
    reuse: int | None  # how many passes the seed has served before; None if each draws its own
    rank: int
    layout: Layout
    # The generators, before the sampler's iter() and before its first next().
    at_iter: Snapshot = dataclasses.field(default_factory=dict)
    at_next: Snapshot = dataclasses.field(default_factory=dict)
    drawn: int = 0
    digest: int | None = 0  # of what was drawn; None if that was another rank's
    exhausted: bool = False
    taken: int = 0  # the batches before this one have been returned,
    early: list[int] = dataclasses.field(default_factory=list)  # and these later ones too
    dealt: int = 0  # samples that all ranks had taken before the layout changed
    streams: list[Stream] = dataclasses.field(default_factory=list)
    turn: int = 0
    finished: bool = False

    def take(self, index: int) -> None:
        self.early.append(index)
        while self.taken in self.early:
            self.early.remove(self.taken)
            self.taken += 1

    def without(self, place: int, digest: int) -> "Progress":
        """A copy from before the last batch was taken. The arguments are History.last."""
        before = copy.deepcopy(self)
        if before.streams:
            stream, before.turn = before.streams[place], place
            stream.taken, stream.digest = stream.taken - 1, digest
        else:
            before.early = [i for i in (*range(place, self.taken), *self.early) if i != place]
            before.taken = min(self.taken, place)
        return before

    def seed_of(self, index: int) -> int:
        return randomness.derive_seed(self.seed, self.reuse or 0, self.rank, self.dealt, index)


@dataclasses.dataclass
class History:
    """What a loader remembers. It outlives the iterators, and keeps no worker alive."""

    latest: Progress | None = None
    used: set[str] = dataclasses.field(default_factory=set)  # the global generators that matter
    # The samplers' epochs as they were loaded, until a pass has gone on from that state.
    loaded: Snapshot | None = None
    # The batch that `latest` returned last: its index, or its stream and that one's former digest.
    last: tuple[int, int] | None = None

    def resumes(self, now: Snapshot) -> bool:
        """Whether the next pass is the rest of `latest`. A sampler's new epoch says it is not."""
        if self.loaded is None or self.latest is None or self.latest.finished:
            return False
        return all(now.get(name) == epoch for name, epoch in self.loaded.items())


def sources_of(loader: Any) -> dict[str, randomness.Source]:
    """All that may decide what the trainer's process draws."""
    sources = dict(randomness.GLOBALS)
    if own := randomness.source_of(loader.generator):
        sources["generator"] = own
    if not isinstance(loader.dataset, IterableDataset):
        return sources | randomness.sources_in(loader._index_sampler, "sampler")
    return (
        sources
        if loader._has_workers
        else sources | randomness.sources_in(loader.dataset, "dataset")
    )


def epochs_in(sources: Sources) -> Snapshot:
    return {name: source.get() for name, source in sources.items() if name.endswith(".epoch")}


def rank_and_world_size(loader: Any) -> tuple[int, int]:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    for part in (sampler, loader.batch_sampler):
        rank, world_size = getattr(part, "rank", None), getattr(part, "num_replicas", None)
        if isinstance(rank, int) and isinstance(world_size, int):
            return rank, world_size
    if is_distributed():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def layout_of(loader: Any) -> Layout:
    world_size = rank_and_world_size(loader)[1]
    if isinstance(loader.dataset, IterableDataset):
        return Layout(world_size, loader.batch_size, None, loader.num_workers, False)
    size = getattr(loader.batch_sampler, "batch_size", None)
    size = size if type(size) is int else None
    dealt = distributed_sampler(loader) is not None
    return Layout(world_size, size, length_of(loader._index_sampler), None, dealt)


def distributed_sampler(loader: Any) -> Any:
    """The loader's DistributedSampler, if each batch is a run of its samples."""
    sampler = loader._index_sampler
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    return sampler if isinstance(sampler, DistributedSampler) else None


def deal_rest(loader: Any, dealt: int) -> Iterable[Any]:
    """This rank's keys for the samples after `dealt`, padded or cut as DistributedSampler would."""
    sampler = distributed_sampler(loader)
    whole = copy.copy(sampler)
    whole.rank, whole.num_replicas = 0, 1
    whole.num_samples = whole.total_size = len(sampler.dataset)
    order, ranks = list(whole), sampler.num_replicas
    left = max(0, len(order) - dealt)
    end = dealt + left + (-(left % ranks) if sampler.drop_last else -left % ranks)
    own = [order[place % len(order)] for place in range(dealt + sampler.rank, end, ranks)]
    if (batches := loader.batch_sampler) is None:
        return own
    return BatchSampler(own, batches.batch_size, batches.drop_last)  # type: ignore[no-any-return]


class Draws:
    """Draws a sampler's keys, or an iterable's batches, so that they can be drawn again."""

    def __init__(self, history: History, progress: Progress, sources: Sources) -> None:
        self._history, self._progress, self._sources = history, progress, sources
        self.waiting: collections.deque[tuple[int, Any]] = collections.deque()  # with their indexes

    def begin(self, items: Iterator[Any], before: Snapshot) -> None:
        self._items, self._progress.at_iter = items, before
        self._note_use(before)

    def _note_use(self, before: Snapshot) -> None:
        for name in randomness.GLOBALS.keys() - self._history.used:
            if not randomness.same(before[name], self._sources[name].get()):
                self._history.used.add(name)

    def draw(self) -> bool:
        """Adds one to `waiting`, or returns False at the end."""
        progress = self._progress
        if progress.exhausted:
            return False
        if first := not progress.drawn:
            progress.at_next = randomness.capture(self._sources)
        try:
            item = next(self._items)
        except StopIteration:
            progress.exhausted = True
            return False
        finally:
            if first:
                self._note_use(progress.at_next)
        if progress.digest is not None:
            progress.digest = digest.fold(progress.digest, item)
        self.waiting.append((progress.drawn, item))
        progress.drawn += 1
        return True

    def replay(self, begin: Callable[[], Iterator[Any]]) -> bool:
        """Draws all that was drawn before, and says whether it came out the same."""
        progress, folded, count = self._progress, 0, 0
        with randomness.borrowed(self._sources):
            randomness.restore(self._sources, progress.at_iter)
            self._items = begin()
            randomness.restore(self._sources, progress.at_next)
            for index, item in zip(
                range(progress.drawn + progress.exhausted), self._items, strict=False
            ):
                folded, count = digest.fold(folded, item), index + 1
                if index >= progress.taken and index not in progress.early:
                    self.waiting.append((index, copy.deepcopy(item)))  # a sampler may reuse it
        if progress.digest is None:
            progress.exhausted &= count <= progress.drawn
            progress.digest, progress.drawn = folded, count
        return (folded, count) == (progress.digest, progress.drawn)


def unrepeatable_sampler() -> Error:
    return Error(
        Code.FAILED_PRECONDITION,
        "resume a DataLoader: its sampler does not repeat the order of the state. Give it the same"
        " seed and arguments; one that draws in mid-epoch needs a generator of its own",
    )


def other_streams(theirs: int, ours: int) -> Error:
    return Error(
        Code.FAILED_PRECONDITION,
        f"resume a DataLoader: num_workers is {theirs} in the state, but {ours} at the workers",
    )
