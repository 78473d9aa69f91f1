"""What the processes of a soak wrote down, and whether that keeps podlink's promises.

A process is named `ROLE.INCARNATION`. An entry is a dict with `kind`, `round` and `who`:

    made       feed, index                 a worker's iterator is about to yield a batch
    opened     feed, slow                  a trainer starts to read
    got        feed, worker, index         its iterator returned a batch
    kept                                   it looked again at a batch that it had held
    ended      feed, error, missed         its iterator ended
    served     fabric, batch               a worker's function is about to give a data set's batch
    began      run, dataset, world_size, options, epoch, resumes   a job starts, or resumes
    took       run, fabric, rank, name     a rank's pass returned a batch, or ended
    call       id, fabric, worker, nbytes, start, end, timeout, error, may_fail, effect
    effect     what, id                    a step ran, a tag came, a key was compiled, a hold ended
    frozen     start, end                  `who` was stopped for this long
    upset      pairs, killed               a fault that these (trainer, worker) roles cannot outlast
    broke      fabric, worker, trainer, start, end     a fault broke this link's connection
    abandoned  fabric, worker, each, rate, start, end  a burst of large calls on a slow link
    traffic    fabric, worker, count       the bytes that went to and from a worker in the round
    returned   fabric, worker, count       the batches that came back to it untaken
    usage      before, now                 what the idle process held at first, and after the round
    log, fault                             only for whoever reads a failure
    trouble    text                        something that should never happen

Any entry may add `form`, `name` and `digest`, for bytes that it received.
"""

import collections
import json
import os
import time

from contents import expected_digest
from soak_order import check_order
from soak_traffic import delivered_and_allowed, role
from soak_usage import growth

# A push waits this long past its deadline for the fence, and a step for its verdict.
GRACE = 1.0
# A busy machine may leave a thread without a core for this long.
SCHEDULING = 2.0
# A trainer has four deliveries of a worker in hand. Each is 4 ms of work for each of its node's
# three readers, which is three steps of a slow trainer.
IN_HAND = {True: 4 * 3, False: 4 * 1024}


class Journal:
    """One process's entries. Each is one write, so SIGKILL loses none that was made."""

    def __init__(self, directory, who):
        self.who = who
        self._file = os.open(os.path.join(directory, who), os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def write(self, kind, round, **fields):
        entry = {"at": time.monotonic(), "kind": kind, "round": round, "who": self.who, **fields}
        os.write(self._file, json.dumps(entry).encode() + b"\n")


class Journals:
    """Reads all the journals in a directory as they grow."""

    def __init__(self, directory):
        self._directory, self._offsets = directory, collections.Counter()

    def news(self):
        for file in os.scandir(self._directory):
            if file.stat().st_size > self._offsets[file.name]:
                with open(file, "rb") as journal:
                    journal.seek(self._offsets[file.name])
                    *lines, _unfinished = journal.read().split(b"\n")
                self._offsets[file.name] += sum(len(line) + 1 for line in lines)
                yield from map(json.loads, lines)


def grouped(entries, key):
    groups = collections.defaultdict(list)
    for entry in entries:
        groups[entry[key]].append(entry)
    return groups


def batch_of(entry):
    return entry.get("worker", entry["who"]), entry["index"]


class Audit:
    """Checks the entries of one round. `problems` lists every broken promise."""

    def __init__(self, entries):
        self.of = grouped(entries, "kind")
        self.killed = {who for upset in self.of["upset"] for who in upset["killed"]}
        self.parted = {tuple(pair) for upset in self.of["upset"] for pair in upset["pairs"]}
        self.excused, self.traffic, self.seen = (collections.Counter() for _ in range(3))
        self.problems = [f"{entry['who']}: {entry['text']}" for entry in self.of["trouble"]]
        for entry in entries:
            self._check_bytes(entry)
        self._check_calls()
        by_feed = {
            kind: grouped(self.of[kind], "feed") for kind in ("made", "opened", "got", "ended")
        }
        for feed in by_feed["opened"]:
            self._check_feed(feed, *(entries[feed] for entries in by_feed.values()))
        self._check_jobs()
        for meter in self.of["traffic"]:
            self._check_traffic(meter)
        for meter in self.of["returned"]:
            self._check_recalls(meter)
        for meter in self.of["usage"]:
            if grown := growth(meter["before"], meter["now"]):
                self.problems.append(f"grown: {meter['who']}, from and to: {grown}")

    def _was_parted(self, trainer, worker):
        return (role(trainer), role(worker)) in self.parted

    def _check_bytes(self, entry):
        if "digest" in entry and entry["digest"] != expected_digest(entry["form"], entry["name"]):
            self.problems.append(f"wrong bytes: {entry}")

    def _check_jobs(self):
        runs = {began["run"]: began for began in self.of["began"]}
        for run, took in grouped(self.of["took"], "run").items():
            if problem := check_order(runs, run, took):
                self.problems.append(problem)
            self.seen["epochs"] += sum((e["rank"], e["name"]) == (0, None) for e in took)
            if (began := runs[run])["resumes"]:
                earlier = runs[began["resumes"][0]]
                resized = earlier["world_size"] != began["world_size"]
                self.seen["resumes on another world size"] += resized
                self.seen["resumes after a kill"] += earlier["who"] != began["who"]

    def _check_traffic(self, meter):
        sent, fabric, worker = meter["count"], meter["fabric"], meter["worker"]
        delivered, allowed = delivered_and_allowed(self.of, fabric, worker)
        self.traffic.update(delivered=delivered, sent=sent, allowed=allowed)
        if sent > allowed:
            self.problems.append(
                f"wasted: {sent:,} bytes went to and from {worker} over {fabric} to deliver "
                f"{delivered:,}, and the faults allow {allowed:,}"
            )

    def _check_recalls(self, meter):
        feed = f"{meter['round']}/{meter['fabric']}/first-come"
        made = [
            e for e in self.of["made"] if (e["feed"], role(e["who"])) == (feed, meter["worker"])
        ]
        if meter["count"] > len(made):
            self.problems.append(f"recalled back and forth: {len(made)} batches of {feed}: {meter}")

    def _check_calls(self):
        effects = collections.Counter((entry["what"], entry["id"]) for entry in self.of["effect"])
        for (what, id), count in effects.items():
            if count > 1 and what == "compiled" and self.parted:
                self.excused["compiled again after a loss"] += 1
            elif count > 1:
                self.problems.append(f"repeated: {id} was {what} {count} times")
        for entry in self.of["effect"]:
            unreleased = entry["what"] == "held" and not effects["released", entry["id"]]
            if unreleased and entry["who"] not in self.killed:
                self.problems.append(f"lost: the hold {entry['id']} was never released")
        for call in self.of["call"]:
            self._check_deadline(call)
            if call["error"] is None:
                worker_died = role(call["worker"]) in map(role, self.killed)
                if call["effect"] and not effects[call["effect"], call["id"]] and not worker_died:
                    self.problems.append(f"lost: it succeeded, but nothing happened: {call}")
            elif self._was_parted(call["who"], call["worker"]):
                self.excused["calls that failed with a lost peer"] += 1
            elif call["error"].partition(":")[0] in call["may_fail"]:
                self.excused["calls that were given too little time"] += 1
            else:
                self.problems.append(f"failed though its peer was never lost: {call}")

    def _check_deadline(self, call):
        frozen = sum(
            max(0, min(call["end"], stop["end"]) - max(call["start"], stop["start"]))
            for stop in self.of["frozen"]
            if stop["who"] == call["who"]
        )
        if call["end"] - call["start"] - frozen > call["timeout"] + GRACE + SCHEDULING:
            self.problems.append(f"past its deadline: {call}")

    def _check_feed(self, feed, made, opened, got, ended):
        made = set(map(batch_of, made))
        if invented := set(map(batch_of, got)) - made:
            self.problems.append(f"wrong batches: nobody made {sorted(invented)[:5]} of {feed}")
        for end in ended:
            self._check_end(feed, end, got)
        slow = {role(entry["who"]): entry["slow"] for entry in opened}
        mode = feed.split("/")[-1]
        if mode == "coordinated":
            self._check_rounds(feed, made, opened, got, ended)
        elif mode == "first-come":
            self._check_repeats(feed, got, slow)
            self._check_losses(feed, made, got, slow)
        else:
            for trainer in slow:
                own = [entry for entry in got if role(entry["who"]) == trainer]
                self._check_repeats(feed, own, slow)
                self._check_missed(feed, trainer, made, own, ended)

    def _check_end(self, feed, end, got):
        workers = {entry["worker"] for entry in got if entry["who"] == end["who"]}
        if workers & self.killed and not end["error"]:
            self.problems.append(f"lost: {feed} ended in silence though a worker died: {end}")
        abandoned = feed.endswith("coordinated") and self.parted
        bereft = any(role(who).startswith("worker") for who in self.killed)
        if end["error"] and not (abandoned or bereft):
            self.problems.append(f"failed though no worker died: {end}")

    def _check_repeats(self, feed, got, slow):
        """Only what a trainer took and could not report, before it was lost, may come again."""
        takers = collections.defaultdict(list)
        for entry in got:
            takers[batch_of(entry)].append(entry["who"])
        unreported = collections.Counter()
        for (worker, index), names in takers.items():
            if len(names) == 1:
                continue
            parted = [name for name in names if self._was_parted(name, worker)]
            if len(names) > 2 or not parted:
                self.problems.append(f"repeated: {worker} {index} of {feed} reached {names}")
                continue
            self.excused["batches repeated after a loss"] += 1
            unreported[all(slow[role(name)] for name in parted), worker] += 1
        for (is_slow, worker), count in unreported.items():
            if count > IN_HAND[is_slow]:
                self.problems.append(f"repeated: {count} batches of {worker} in {feed}")

    def _check_losses(self, feed, made, got, trainers):
        missing = {batch for batch in made - set(map(batch_of, got)) if batch[0] not in self.killed}
        # A killed trainer may have been handed one batch that it had yet to write down.
        if len(missing) > len([who for who in self.killed if role(who) in trainers]):
            self.problems.append(f"lost: {len(missing)} of {feed}, such as {sorted(missing)[:5]}")

    def _check_missed(self, feed, trainer, made, own, ended):
        if any(role(who) == trainer for who in self.killed):
            return  # its count of missed batches died with it
        missed = sum(end["missed"] for end in ended if role(end["who"]) == trainer)
        missing = made - set(map(batch_of, own))
        owed = [batch for batch in missing if batch[0] not in self.killed]
        if not len(owed) <= missed <= len(missing):
            self.problems.append(f"lost: {trainer} lacks {len(owed)} of {feed}, missed {missed}")

    def _check_rounds(self, feed, made, opened, got, ended):
        taken = grouped(got, "who")
        consumers = sorted(entry["who"] for entry in opened)
        steps = []
        for rank, who in enumerate(consumers):
            batches = list(map(batch_of, taken[who]))
            if any(index % len(consumers) != rank for _, index in batches):
                self.problems.append(f"wrong batches: {who} got another consumer's in {feed}")
            if len(set(batches)) < len(batches):
                self.problems.append(f"repeated: {who} got a round of {feed} twice")
            steps.append([(worker, index // len(consumers)) for worker, index in batches])
        if any(len(set(step)) > 1 for step in zip(*steps, strict=False)):
            self.problems.append(f"wrong batches: the consumers of {feed} fell out of step")
        sizes = collections.Counter((worker, index // len(consumers)) for worker, index in made)
        whole = {round for round, size in sizes.items() if size == len(consumers)}
        for end in ended:
            missing = whole - set(steps[consumers.index(end["who"])])
            if missing and not end["error"]:
                self.problems.append(f"lost: {end['who']} lacks {sorted(missing)[:5]} of {feed}")
