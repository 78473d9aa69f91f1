"""The soak's data sets, and the order in which a job must get their batches. No podlink is used.

A job's ranks take turns: in each, every rank that has not seen the end of the epoch asks for one
batch. A run is a job from one start or resume to the next. A batch is known by its name.
"""

import collections
import dataclasses
import itertools
import random

from contents import SMALL

INDEXED = {"indexed": 23, f"{SMALL}indexed": 211, "keyed": 17}  # and their lengths
SPLITS = {"splits": 7, f"{SMALL}splits": 11}


def name_of(dataset, epoch, *place):
    return "/".join(map(str, [dataset, epoch, *place]))


def keys_of(epoch):
    return random.Random(epoch).sample(range(1000), INDEXED["keyed"])


def names_in_split(dataset, epoch, split):
    """Only the splits of small batches are never empty, and so can be read with steps=."""
    rng = random.Random(name_of(dataset, epoch, split))
    count = rng.randint(1, 40) if dataset.startswith(SMALL) else rng.randint(0, 6)
    return [name_of(dataset, epoch, split, position) for position in range(count)]


class _Indexes:
    """What is left of an epoch with a length, on some number of ranks."""

    def __init__(self, run, epoch, earlier=None):
        dataset, ranks, remainder = run["dataset"], run["world_size"], run["options"]["remainder"]
        places = keys_of(epoch) if dataset == "keyed" else range(INDEXED[dataset])
        whole = [name_of(dataset, epoch, place) for place in places]
        self.left = [name for name in whole if earlier is None or name in earlier.left]
        over = len(self.left) % ranks
        dealt = {
            "drop": self.left[: len(self.left) - over],
            "pad": self.left + whole[: -over % ranks],
            "uneven": self.left,
        }[remainder]
        self._shares = [iter(dealt[rank::ranks]) for rank in range(ranks)]
        self.left = set(self.left)

    def take(self, rank):
        self.left.discard(name := next(self._shares[rank], None))
        return name


@dataclasses.dataclass
class _Share:
    """A rank's splits in their turn, each as its number and the names that it has left."""

    splits: list
    step: int = 0
    repeating: bool = False


class _Splits:
    """What is left of an epoch of splits, on some number of ranks."""

    def __init__(self, run, epoch, earlier=None):
        self._dataset, self._epoch, self._options = run["dataset"], epoch, run["options"]
        self._ranks = ranks = run["world_size"]
        if earlier is None:
            self._shares = [_Share(self._dealt(rank)) for rank in range(ranks)]
        elif earlier._ranks == ranks:
            self._shares = earlier._shares
        else:
            left = sorted(s for old in earlier._shares if not old.repeating for s in old.splits)
            step = sum(old.step for old in earlier._shares) // ranks
            self._shares = [_Share(left[rank::ranks], step) for rank in range(ranks)]

    def _dealt(self, rank):
        return [
            (split, names_in_split(self._dataset, self._epoch, split))
            for split in range(rank, SPLITS[self._dataset], self._ranks)
        ]

    def take(self, rank):
        share, steps = self._shares[rank], self._options["steps"]
        while steps is None or share.step < steps:
            if not share.splits:
                if steps is None:
                    break
                share.splits, share.repeating = self._dealt(rank), True
            _, names = split = share.splits.pop(0)
            if names:
                share.splits.insert(self._options["interleave"] - 1, split)
                share.step += 1
                return names.pop(0)
        return None


class Job:
    """Plays a run. `runs` has the `began` entries, by their run."""

    def __init__(self, runs, run):
        self._run = run = runs[run]
        self._kind = _Splits if run["dataset"] in SPLITS else _Indexes
        if run["resumes"] is None:
            self._begin(run["epoch"])
            return
        earlier, turns = run["resumes"]
        earlier = Job(runs, earlier)
        collections.deque(itertools.islice(earlier.turns(), turns), 0)
        self._begin(earlier._epoch, earlier._left)

    def _begin(self, epoch, earlier=None):
        self._epoch, self._left = epoch, self._kind(self._run, epoch, earlier)
        self._reading = range(self._run["world_size"])

    def turns(self):
        """Yields each turn, as its ranks with the name that each gets, or None for the end."""
        while True:
            turn = [(rank, self._left.take(rank)) for rank in self._reading]
            self._reading = [rank for rank, name in turn if name]
            if not self._reading:
                self._begin(self._epoch + 1)
            yield turn


def check_order(runs, run, took):
    """Returns what is wrong with a run's `took` entries, or None."""
    got = [(entry["rank"], entry["name"]) for entry in took]
    due = itertools.chain.from_iterable(Job(runs, run).turns())
    for at, (one, wanted) in enumerate(zip(got, due, strict=False)):
        if one != wanted:
            earlier, later = ({name for _, name in part if name} for part in (got[:at], got[at:]))
            if one[1] in earlier:
                fault = "repeated"
            else:
                fault = "out of order" if wanted[1] in later else "lost"
            return f"{fault}: (rank, batch) {at} of {run} is {one}, not {wanted}: {runs[run]}"
    return None
