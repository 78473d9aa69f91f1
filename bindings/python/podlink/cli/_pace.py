"""The part of `podlink status` that says whether a trainer waits, and for which worker."""

from collections.abc import Iterator
from typing import Any

from podlink._training.pace import Reading, Serving, Worker, readings, servings
from podlink.cli._output import duration, printable, table

_Stats = dict[str, Any]

_WAITING = 0.05  # the share of its time from which a trainer is said to wait
_SLOWER = 2  # than the best, which makes a worker slow
_ENOUGH_BATCHES = 10  # to compare workers by
_NOTABLE_SECONDS = 0.001  # for a batch; a source that takes less holds nobody up


def pace(before: _Stats | None, after: _Stats, where: str = "") -> list[str]:
    """Lines on the time between two snapshots, or on all of it if there is only one."""
    lines: list[str] = []
    read = {(each.kind, each.id): each for each in readings(before or {})}
    for reading in readings(after):
        lines += _reading(read.get((reading.kind, reading.id)), reading)
    served = {(each.kind, each.id): each for each in servings(before or {})}
    seconds = after["uptime_seconds"] - (before["uptime_seconds"] if before else 0)
    for serving in servings(after):
        lines.append(_serving(served.get((serving.kind, serving.id)), serving, seconds, where))
    return lines


def _subject(verb: str, each: Reading | Serving, where: str = "") -> str:
    kind = "data set" if each.kind == "dataset" else "feed"
    return printable(f"  {verb} {kind} {each.name}{where}:")


def _serving(earlier: Serving | None, now: Serving, seconds: float, where: str) -> str:
    batches = now.batches - (earlier.batches if earlier else 0)
    spent = now.source_seconds - (earlier.source_seconds if earlier else 0)
    line = f"{_subject('serving', now, where)} in its source {spent / seconds:.0%} of the time,"
    line += f" {batches / seconds:,.1f} batches/s"
    if not batches:
        batches, spent = now.batches, now.source_seconds
    return line + (f", {duration(spent / batches)} each" if batches else "")


def _reading(earlier: Reading | None, now: Reading) -> Iterator[str]:
    subject = _subject("reading", now)
    if not now.elapsed_seconds:
        yield f"{subject} the trainer has not asked for a batch yet"
        return
    if idle := earlier is not None and earlier.elapsed_seconds >= now.elapsed_seconds:
        earlier = None
    seconds = now.elapsed_seconds - (earlier.elapsed_seconds if earlier else 0)
    share = min(1, (now.wait_seconds - (earlier.wait_seconds if earlier else 0)) / seconds)
    batches = now.batches - (earlier.batches if earlier else 0)
    verdict = "the trainer WAITS FOR DATA" if share >= _WAITING else "the workers keep up; it waits"
    if idle:
        verdict = "not at present; the trainer waited"
    overall = f" ({now.wait_share:.0%} overall)" if earlier else ""
    speed = f"{batches / seconds:,.1f} batches/s"
    yield f"{subject} {verdict} {share:.0%} of the time{overall}, {speed}"

    lately = {
        address: _since(earlier.workers.get(address), worker, seconds) if earlier else worker
        for address, worker in now.workers.items()
    }
    # A few batches in a short time say less than all of them do.
    enough = any(worker.batches >= _ENOUGH_BATCHES for worker in lately.values())
    notes = _notes(lately if enough else now.workers, waits=share >= _WAITING)
    rows = (
        [
            address,
            worker.state,
            f"{lately[address].batches_per_second:,.1f}",
            f"{worker.batches_per_second:,.1f}",
            duration(cost) if (cost := _cost(lately[address]) or _cost(worker)) else "-",
            notes.get(address, ""),
        ]
        for address, worker in now.workers.items()
    )
    header = ("WORKER", "STATE", "BATCHES/S", "OVERALL", "SOURCE/BATCH", "")
    yield from ("  " + line for line in table(header, rows))


def _since(earlier: Worker | None, now: Worker, seconds: float) -> Worker:
    if earlier is None or earlier.batches > now.batches:
        return now
    batches = now.batches - earlier.batches
    spent = now.source_seconds and now.source_seconds - (earlier.source_seconds or 0)
    return Worker(now.state, batches, batches / seconds, spent)


def _cost(worker: Worker) -> float:
    """The time in its source for one batch, or 0 if that is not known."""
    return (worker.source_seconds or 0) / worker.batches if worker.batches else 0


def _notes(workers: dict[str, Worker], *, waits: bool) -> dict[str, str]:
    """What marks the slow workers. Rates say how fast they can be only while the trainer waits."""
    best_cost = min(filter(None, map(_cost, workers.values())), default=0)
    best_rate = max((worker.batches_per_second for worker in workers.values()), default=0)
    notes = {}
    for address, worker in workers.items():
        if not (worker.state == "reading" or (worker.state == "finished" and worker.batches)):
            continue
        if cost := _cost(worker):
            if cost >= max(_SLOWER * best_cost, _NOTABLE_SECONDS):
                notes[address] = f"SLOW: {cost / best_cost:,.1f} times the best"
        elif waits and worker.batches_per_second * _SLOWER < best_rate:
            notes[address] = f"SLOW: {worker.batches_per_second / best_rate:.0%} of the best"
    return notes
