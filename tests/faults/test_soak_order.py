"""The ledger's order of data sets is the specified one, and it notices any other."""

import itertools

import pytest
from contents import SMALL, payload, received
from ledger import Audit
from soak_order import INDEXED, SPLITS, Job, keys_of, names_in_split
from soak_usage import LEEWAY, MEMORY_LEEWAY

FIRST = {"kind": "began", "who": "trainer0.1", "run": "first", "epoch": 4, "resumes": None}


def runs(dataset, world_sizes, checkpoint=0, **options):
    """A job's first run, and one that resumes it after a kill."""
    options = {"remainder": "uneven", "interleave": 2, "steps": None} | options
    first = FIRST | {"dataset": dataset, "world_size": world_sizes[0], "options": options}
    second = {"who": "trainer0.2", "run": "second", "resumes": ["first", checkpoint]}
    return {"first": first, "second": first | second | {"world_size": world_sizes[-1]}}


def turns(of, run, count):
    return list(itertools.islice(Job(of, run).turns(), count))


def places(of, run, count):
    """Each turn as the names of its batches, without the data set's."""
    return [[name and name.partition("/")[2] for _, name in turn] for turn in turns(of, run, count)]


@pytest.mark.parametrize(
    ("remainder", "last"),
    [
        ("drop", [[None] * 3, ["5/0", "5/1", "5/2"]]),
        ("pad", [["4/22", "4/0", "4/1"], [None] * 3]),
        ("uneven", [["4/22", None, None], [None]]),
    ],
)
def test_indexes_are_dealt_anew_from_the_checkpoint(remainder, last):
    job = runs("indexed", [2, 3], 8, remainder=remainder)
    assert places(job, "first", 2) == [["4/0", "4/1"], ["4/2", "4/3"]]
    assert places(job, "second", 4) == [["4/16", "4/17", "4/18"], ["4/19", "4/20", "4/21"], *last]


def test_keys_come_in_their_own_order():
    assert places(runs("keyed", [1], 3), "second", 1) == [[f"4/{keys_of(4)[3]}"]]


@pytest.mark.parametrize("checkpoint", range(1, 6))
def test_each_batch_of_the_splits_comes_once_across_world_sizes(checkpoint):
    job = runs("splits", [2, 3], checkpoint)
    both = itertools.chain(*turns(job, "first", checkpoint), *turns(job, "second", 60))
    got = [name for _, name in both if name and name.startswith("splits/4/")]
    assert sorted(got) == [name for s in range(7) for name in names_in_split("splits", 4, s)]


def test_a_rank_takes_from_its_splits_in_turn_and_repeats_them_to_fill_its_steps():
    got = places(runs(f"{SMALL}splits", [3], steps=200), "first", 201)
    assert [turn[1] for turn in got[:4]] == ["4/1/0", "4/4/0", "4/1/1", "4/4/1"]
    assert [turn[0] for turn in got].count("4/0/0") > 1
    assert all(got[199]) and got[200] == [None] * 3


def took(of, run, count):
    return [
        {"kind": "took", "run": run, "rank": rank, "name": name}
        | (received(name, payload(name)) if name else {})
        for rank, name in itertools.chain(*turns(of, run, count))
    ]


def swap(entries, job):
    entries[0], entries[1] = entries[1] | {"rank": 0}, entries[0] | {"rank": entries[1]["rank"]}


def repeat(entries, job):
    entries.insert(2, entries[1])


def leave_out(entries, job):
    del entries[0]


def corrupt(entries, job):
    entries[0] |= received(entries[0]["name"], payload(entries[0]["name"]) ^ 1)


def end_early(entries, job):
    entries[1:] = [{"kind": "took", "run": "second", "rank": entries[1]["rank"], "name": None}]


def resume_late(entries, job):
    entries[:] = took(job | {"second": job["second"] | {"resumes": ["first", 3]}}, "second", 2)


def start_afresh(entries, job):
    entries[:] = took(job | {"second": job["second"] | {"resumes": None}}, "second", 1)


BROKEN = {
    swap: "out of order",
    repeat: "repeated",
    leave_out: "lost",
    corrupt: "wrong bytes",
    end_early: "lost",
    resume_late: "0 of second",
    start_afresh: "0 of second",
}


@pytest.mark.parametrize("dataset", [*INDEXED, *SPLITS])
@pytest.mark.parametrize(("damage", "finding"), BROKEN.items())
def test_the_ledger_finds_in_a_data_set(dataset, damage, finding):
    job = runs(dataset, [1] if dataset == "keyed" else [3, 2], 2)
    before, after = [*job.values(), *took(job, "first", 4)], took(job, "second", 4)
    assert Audit(before + after).problems == []
    damage(after, job)
    assert finding in "\n".join(Audit(before + after).problems)


@pytest.mark.parametrize(("figure", "leeway"), (LEEWAY | MEMORY_LEEWAY).items())
def test_the_ledger_finds_growth(figure, leeway):
    meter = {"kind": "usage", "who": "worker0.1", "before": {figure: 5}}
    assert Audit([meter | {"now": {figure: 5 + leeway}}]).problems == []
    assert figure in Audit([meter | {"now": {figure: 6 + leeway}}]).problems[0]
