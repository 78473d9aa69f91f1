"""A short soak, and proof that its ledger notices what it is meant to."""

import itertools

import pytest
from contents import digest, payload
from ledger import Audit
from soak import BURSTS, SLOW_RATE, SMALL_FAULTS, UPSETS, SoakError, soak
from soak import ROUNDS as KINDS
from soak_actors import BURST, WORK


def test_a_short_soak_keeps_every_promise():
    rounds = sorted(set(KINDS))
    report = soak(40 * len(rounds), seed=1, peer_timeout=6.0, rounds=rounds, round_faults=40)
    assert set(report["faults"]) >= {*UPSETS, *BURSTS, *SMALL_FAULTS} - {"black_hole"}
    assert len(report["successes"]) == len(WORK) and all(report["successes"].values())
    assert report["seen"]["fabric_checksum_failures_total"]
    assert report["seen"]["rpc_calls_resent_total"]
    assert report["seen"]["interrupted reads of feeds"]
    assert report["seen"]["interrupted passes"]
    assert report["seen"]["epochs"] and report["seen"]["dataset_orders_reasked_total"]
    assert (
        report["seen"]["resumes after a kill"] and report["seen"]["resumes on another world size"]
    )
    assert report["seen"]["interrupted waits for events"]
    assert report["bytes"]["sent in slow rounds"] >= report["bytes"]["delivered in slow rounds"] > 0


def test_a_failure_prints_its_seed():
    with pytest.raises(SoakError, match="--seed 1234"):
        soak(1, seed=1234, peer_timeout=-1)


SHARED, ROUNDS, CACHED = "1/tcp/first-come", "1/tcp/coordinated", "1/tcp/cross-trainer"
WORKER, SLOW, FAST = "worker0.1", "trainer0.1", "trainer1.1"
LINK, STEP_BYTES = {"fabric": "tcp", "worker": "worker0"}, 10 << 20


def entry(kind, who, **fields):
    return {"kind": kind, "round": 1, "who": who, "at": 0, **fields}


def got(feed, who, index):
    content = {"form": "payload", "name": str(index), "digest": digest(payload(str(index)))}
    return entry("got", who, feed=feed, worker=WORKER, index=index, **content)


def sound_round():
    entries = []
    for feed in (SHARED, ROUNDS, CACHED):
        entries += [entry("made", WORKER, feed=feed, index=index) for index in range(12)]
        for rank, who in enumerate([SLOW, FAST]):
            share = range(12) if feed == CACHED else range(rank, 12, 2)
            entries += [entry("opened", who, feed=feed, slow=who == SLOW)]
            entries += [got(feed, who, index) for index in share]
            entries += [entry("ended", who, feed=feed, error=None, missed=0)]
    outcome = {"start": 0, "end": 1, "timeout": 1, "error": None, "may_fail": []}
    entries += [entry("call", SLOW, id="s", nbytes=STEP_BYTES, effect="run", **outcome, **LINK)]
    entries += [entry("call", SLOW, id="p", nbytes=0, effect="tagged", **outcome, **LINK)]
    entries += [entry("kept", SLOW, form="payload", name="0", digest=digest(payload("0")))]
    effects = [("run", "s"), ("tagged", "p"), ("compiled", "k"), ("held", "h"), ("released", "h")]
    return entries + [entry("effect", WORKER, what=what, id=id) for what, id in effects]


def first(entries, **fields):
    return next(entry for entry in entries if fields.items() <= entry.items())


def drop(**fields):
    return lambda entries: entries.remove(first(entries, **fields))


def repeat(**fields):
    return lambda entries: entries.append(first(entries, **fields))


def change(where, **fields):
    return lambda entries: first(entries, **where).update(fields)


def add(*more):
    return lambda entries: entries.extend(more)


def upset(role, killed=()):
    pairs = itertools.product(["trainer0", "trainer1"], ["worker0", "worker1"])
    return entry("upset", "soak", pairs=[pair for pair in pairs if role in pair], killed=killed)


def swap_rounds(entries):
    one, other = (entries.index(got(ROUNDS, SLOW, index)) for index in (0, 2))
    entries[one], entries[other] = entries[other], entries[one]


def repeats_after_a_loss(count):
    again = range(100, 100 + count)
    made = [entry("made", WORKER, feed=SHARED, index=index) for index in again]
    return add(
        upset("trainer0"), *made, *(got(SHARED, who, i) for who in (SLOW, FAST) for i in again)
    )


def losses_with_a_killed_trainer(count):
    made = [entry("made", WORKER, feed=SHARED, index=100 + index) for index in range(count)]
    return add(upset("trainer0", [SLOW]), *made)


def traffic(*faults, times=1, more=0):
    """The meter shows what was delivered, so many times, and more."""

    def meter(entries):
        batches = [payload(entry["name"]) for entry in entries if entry["kind"] == "got"]
        count = times * (STEP_BYTES + sum(map(len, batches))) + more
        entries += [*faults, entry("traffic", "soak", count=count, **LINK)]

    return meter


def broke(at, trainer="trainer0"):
    return entry("broke", "soak", trainer=trainer, start=at, end=at, **LINK)


SERVED = entry("served", WORKER, fabric="tcp", batch="indexed/0/0")
EACH = 2 << 20
A_BURST = entry("abandoned", SLOW, each=EACH, rate=SLOW_RATE, start=0, end=0.2, **LINK)

BROKEN = {
    "a lost batch": (drop(kind="got", feed=SHARED), "lost"),
    "a lost round": (drop(kind="got", feed=ROUNDS, index=11), "lost"),
    "an uncounted miss": (drop(kind="got", feed=CACHED), "lost"),
    "two batches lost with a trainer": (losses_with_a_killed_trainer(2), "lost"),
    "a silent end": (add(upset("worker0", [WORKER])), "ended in silence"),
    "a step that never ran": (drop(what="run"), "lost"),
    "a lost event": (drop(what="tagged"), "lost"),
    "a leaked hold": (drop(what="released"), "lost"),
    "a repeated batch": (repeat(kind="got", feed=SHARED), "repeated"),
    "a repeated round": (repeat(kind="got", feed=ROUNDS), "repeated"),
    "a repeated cached batch": (repeat(kind="got", feed=CACHED), "repeated"),
    "more repeats than were in hand": (repeats_after_a_loss(13), "repeated"),
    "a step that ran twice": (repeat(what="run"), "repeated"),
    "a second compilation": (repeat(what="compiled"), "repeated"),
    "a second release": (repeat(what="released"), "repeated"),
    "a wrong byte": (change({"kind": "got"}, digest=digest(payload("0") ^ 1)), "wrong bytes"),
    "a held batch that changed": (change({"kind": "kept"}, digest=0), "wrong bytes"),
    "a batch from nowhere": (add(got(SHARED, SLOW, 99)), "nobody made"),
    "consumers out of step": (swap_rounds, "out of step"),
    "a late call": (change({"kind": "call"}, end=5), "past its deadline"),
    "a needless error": (change({"kind": "call"}, error="UNAVAILABLE: x"), "never lost"),
    "a feed that fails": (change({"kind": "ended"}, error="UNAVAILABLE: x"), "no worker died"),
    "everything sent twice": (traffic(times=2), "wasted"),
    "a step sent again after its answer": (traffic(broke(5), more=STEP_BYTES), "wasted"),
    "a step sent again for another's break": (
        traffic(broke(1, "trainer1"), more=STEP_BYTES),
        "wasted",
    ),
    "a step sent twice more for one break": (traffic(broke(1), more=2 * STEP_BYTES), "wasted"),
    "a data set's batches sent twice": (
        traffic(*[SERVED] * 1000, more=2000 * len(payload(SERVED["batch"]))),
        "wasted",
    ),
    "timed-out work that crosses whole": (traffic(A_BURST, more=BURST * EACH), "wasted"),
    "batches recalled back and forth": (
        add(entry("returned", "soak", count=13, **LINK)),
        "back and forth",
    ),
}


@pytest.mark.parametrize(("damage", "finding"), BROKEN.values(), ids=BROKEN)
def test_the_ledger_finds(damage, finding):
    damage(entries := sound_round())
    assert finding in "\n".join(Audit(entries).problems)


@pytest.mark.parametrize(
    "event",
    [
        add(),
        repeats_after_a_loss(12),
        losses_with_a_killed_trainer(1),
        traffic(),
        traffic(broke(1), more=STEP_BYTES),
        traffic(*[SERVED] * 1000, more=1000 * len(payload(SERVED["batch"]))),
        traffic(A_BURST, more=4 * EACH),
        add(entry("returned", "soak", count=12, **LINK)),
    ],
)
def test_the_ledger_allows_what_the_guarantees_allow(event):
    event(entries := sound_round())
    assert Audit(entries).problems == []
