"""Injects seeded faults into feeds, KV transfers, steps and compilation, and audits a ledger.

Two workers and two trainers are linked over tcp, through relays, and over shm. A run is a series
of rounds, each with feeds of its own. Links must outlast the round's small faults with no error
at all. Three rounds in four also have one upset, which a peer does not outlast.

The seed fixes the faults and the calls. The machine decides how they interleave.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import itertools
import json
import random
import secrets
import signal
import sys
import tempfile
import time

from ledger import Audit, Journal, Journals
from processes import CONTEXT, Process, eventually
from relay import DOWN, UP, Relay
from soak_actors import FABRICS, WORK, Setting, Trainer, Worker

WORKERS, TRAINERS = ("worker0", "worker1"), ("trainer0", "trainer1")
PAIRS = list(itertools.product(TRAINERS, WORKERS))
Link = collections.namedtuple("Link", "trainer worker fabric")

SMALL_FAULTS = {
    "cut_tcp": 22,
    "cut_shm": 22,
    "flip_bit": 22,
    "delay": 10,
    "stall": 14,
    "pause": 9.8,
    "black_hole": 0.2,
}
UPSETS = ["kill_worker", "kill_trainer"] * 3 + ["freeze_worker", "freeze_trainer", "partition"]


class SoakError(Exception):
    pass


class Soak:
    def __init__(self, seed, peer_timeout, stack):
        self.rng, self.stack = random.Random(seed), stack
        self.setting = Setting(
            seed,
            stack.enter_context(tempfile.TemporaryDirectory(prefix="podlink-soak-")),
            secrets.token_hex(),
            peer_timeout,
            CONTEXT.RawValue("q", 0),
            CONTEXT.RawArray("q", len(WORK)),
        )
        self.journals, self.entries, self.recent = Journals(self.setting.directory), [], []
        self.journal, self.round = Journal(self.setting.directory, "soak"), 0
        self.faults, self.excused, self.counters = (collections.Counter() for _ in range(3))
        self.relays = {
            (trainer, worker, fabric): stack.enter_context(Relay())
            for (trainer, worker), fabric in itertools.product(PAIRS, FABRICS)
        }
        self.processes, self.lives = {}, collections.Counter()
        stack.callback(self._kill_all)
        for role in WORKERS + TRAINERS:
            self._start(role)

    def _kill_all(self):
        for process in self.processes.values():
            process.kill()

    def _who(self, role):
        return f"{role}.{self.lives[role]}"

    def _start(self, role):
        self.lives[role] += 1
        if role in TRAINERS:
            addresses = {f: [self.relays[role, w, f].address for w in WORKERS] for f in FABRICS}
            self.processes[role] = Process(Trainer, self.setting, self._who(role), addresses)
        else:
            self.processes[role] = Process(Worker, self.setting, self._who(role))
            self._route(role, self.processes[role].call("addresses"))

    def _route(self, worker, addresses):
        for trainer, fabric in itertools.product(TRAINERS, FABRICS):
            self.relays[trainer, worker, fabric].target = addresses.get(fabric)

    def _tell(self, roles, method, *arguments):
        for role in roles:
            self.processes[role].start(method, *arguments)
        return [self.processes[role].result() for role in roles]

    def _note(self, kind, who, **fields):
        self.journal.write(kind, self.round, who=who, **fields)

    def _flows(self, link, rng):
        """One of the flows of a link's relay, or all."""
        whole, pick = rng.random() < 0.5, rng.random()
        flows = eventually(self.relays[link].flows, f"{link} to be dialed")
        return flows if whole else [flows[int(pick * len(flows))]]

    def cut_tcp(self, link, rng):
        self.relays[link].cut(self._flows(link, rng))

    def cut_shm(self, link, rng):
        self.processes[link.trainer].call("cut", link.fabric, WORKERS.index(link.worker))

    def flip_bit(self, link, rng):
        offset = int(2 ** rng.uniform(0, 16))  # as often in a head as in a payload
        self.relays[link].flip(rng.choice([UP, DOWN]), offset, rng.randrange(8))

    def delay(self, link, rng):
        self.relays[link].delay(rng.uniform(0.001, 0.01), rng.uniform(0.02, 0.2))

    def stall(self, link, rng):
        self.relays[link].stall(rng.uniform(0.01, 0.2), self._flows(link, rng))

    def black_hole(self, link, rng):
        """Only heartbeats can end this stall."""
        self._await_link(link)
        relay, flows = self.relays[link], self._flows(link, rng)
        relay.swallow(flows)
        eventually(lambda: not set(relay.flows()) & set(flows), "heartbeats to find a stall")

    def pause(self, _, rng):
        self._freeze(rng.choice(WORKERS + TRAINERS), rng.uniform(0.002, 0.06))

    def _await_link(self, link):
        trainer, worker = self.processes[link.trainer], WORKERS.index(link.worker)
        eventually(lambda: trainer.call("is_up", link.fabric, worker), f"{link} to come back")

    def _strike(self, link, faults):
        """A fault may hit a link that is still coming back, but not so many that it is lost."""
        for number, (fault, rng) in enumerate(faults):
            time.sleep(rng.uniform(0, 0.1))
            if link and number % 2 == 0:
                self._await_link(link)
            self._note("fault", "soak", fault=fault, link=link)
            getattr(self, fault)(link, rng)

    def _inject(self, count):
        """Injects small faults: in a seeded order on each link, and on all links at once."""
        plans = collections.defaultdict(list)
        for fault in self.rng.choices(list(SMALL_FAULTS), list(SMALL_FAULTS.values()), k=count):
            link = Link(*self.rng.choice(PAIRS), "shm" if fault == "cut_shm" else "tcp")
            rng = random.Random(self.rng.random())
            plans[None if fault == "pause" else link].append((fault, rng))
            self.faults[fault] += 1
        with concurrent.futures.ThreadPoolExecutor(len(self.relays) + 1) as threads:
            list(threads.map(self._strike, plans, plans.values()))

    def _freeze(self, role, seconds):
        start = time.monotonic()
        self.processes[role].freeze()
        time.sleep(seconds)
        self.processes[role].thaw()
        self._note("frozen", self._who(role), start=start, end=time.monotonic())

    def _upset(self, roles, killed=()):
        pairs = [pair for pair in PAIRS if set(roles) <= set(pair)]
        self._note("upset", "soak", pairs=pairs, killed=[self._who(role) for role in killed])

    def _kill(self, role):
        self._upset([role], killed=[role])
        self._count(role)
        if role in WORKERS:
            self._route(role, {})
        self.processes[role].kill()
        self._start(role)

    def kill_worker(self):
        self._kill(role := self.rng.choice(WORKERS))
        self.processes[role].call("begin", self.round)

    def kill_trainer(self):
        self._kill(role := self.rng.choice(TRAINERS))
        self.processes[role].call("begin", self.round, restarted=True)

    def _outage(self):
        """Near the peer time-out, where the two sides may disagree about a loss, or past it."""
        return self.setting.peer_timeout * self.rng.uniform(0.9, 1.5)

    def freeze_worker(self):
        self._upset([role := self.rng.choice(WORKERS)])
        self._freeze(role, self._outage())

    def freeze_trainer(self):
        self._upset([role := self.rng.choice(TRAINERS)])
        self._freeze(role, self._outage())

    def partition(self):
        self._upset(pair := self.rng.choice(PAIRS))
        self.relays[(*pair, "tcp")].partition(seconds := self._outage())
        time.sleep(seconds)

    def _await_progress(self, before, but=None):
        """Waits for a success of every kind of work, on both fabrics."""

        def idle():
            return [
                work
                for work, then, now in zip(WORK, before, self.setting.progress, strict=True)
                if now == then and work[1] != but
            ]

        try:
            eventually(lambda: not idle())
        except TimeoutError:
            raise TimeoutError(f"no progress in {idle()}") from None
        return list(self.setting.progress)

    def run_round(self, count, upset):
        self.round += 1
        progress = list(self.setting.progress)
        self._tell(WORKERS, "begin", self.round)
        self._tell(TRAINERS, "begin", self.round)
        progress = self._await_progress(progress)
        self._inject(early := count // 2)
        progress = self._await_progress(progress)
        if upset and count:
            self._note("fault", "soak", fault=upset)
            getattr(self, upset)()
            self.faults[upset] += 1
            early += 1
        self._inject(count - early - (last := count // 10))
        self._await_progress(progress, but="coordinated" if upset else None)
        self.setting.last_ended.value = self.round
        self._inject(last)  # these fall on the feeds as they end
        self._tell(TRAINERS, "finish")
        if upset:
            self._tell(TRAINERS, "recover")
        self._tell(WORKERS, "finish")

    def audit(self, through):
        """Audits the rounds up to one. A round's last entries may be written during the next."""
        self.entries += self.journals.news()
        self.recent = self.entries
        due = [entry for entry in self.entries if entry["round"] <= through]
        self.entries = [entry for entry in self.entries if entry["round"] > through]
        audit = Audit(due)
        self.excused += audit.excused
        if audit.problems:
            heading = f"{len(audit.problems)} problems in round {through}, {audit.of['upset']}"
            raise SoakError("\n  ".join([heading, *audit.problems[:20]]))

    def _count(self, role):
        for stats in self.processes[role].call("stats").values():
            self.counters.update(stats["metrics"]["counters"])

    def run(self, faults, round_faults, upsets):
        for start in range(0, faults, round_faults):
            self.run_round(min(round_faults, faults - start), next(upsets))
            self.audit(self.round - 1)
            if self.round % 10 == 0:
                print(f"{self.faults.total()} faults", file=sys.stderr, flush=True)
        self.run_round(0, None)
        self.audit(self.round - 1)
        self.audit(self.round)
        for role in self.processes:
            self._count(role)

    def keep_evidence(self, kind, error, _):
        """After a failure, saves the last rounds' entries. After a hang, shows all threads too."""
        if kind is None:
            return
        entries = sorted([*self.recent, *self.journals.news()], key=lambda entry: entry["at"])
        with tempfile.NamedTemporaryFile("w", prefix="podlink-soak-", delete=False) as kept:
            kept.writelines(json.dumps(entry) + "\n" for entry in entries)
        print(f"the ledger of the last rounds is in {kept.name}", file=sys.stderr)
        for process in self.processes.values() if kind is TimeoutError else ():
            process.signal(signal.SIGUSR1)
            time.sleep(0.2)

    def report(self):
        evidence = (
            "link_reconnections_total",
            "link_peers_lost_total",
            "fabric_checksum_failures_total",
            "fabric_handshakes_refused_total",
            "rpc_calls_resent_total",
            "rpc_response_cache_hits_total",
        )
        flipped = sum(relay.flipped for relay in self.relays.values())
        return {
            "faults": dict(self.faults.most_common()),
            "successes": {
                " ".join(work): n for work, n in zip(WORK, self.setting.progress, strict=True)
            },
            "seen": {"bits flipped": flipped} | {name: self.counters[name] for name in evidence},
            "allowed by the guarantees": dict(self.excused),
        }


def upsets_in_turn(rng):
    while True:
        rounds = [*UPSETS, None, None, None]
        yield from rng.sample(rounds, len(rounds))


def soak(faults, seed, peer_timeout=4.0, upsets=None, round_faults=125):
    """Returns the run's figures, or raises SoakError with the seed."""
    try:
        with contextlib.ExitStack() as stack:
            run = Soak(seed, peer_timeout, stack)
            stack.push(run.keep_evidence)
            run.run(
                faults, round_faults, itertools.cycle(upsets) if upsets else upsets_in_turn(run.rng)
            )
            return run.report()
    except Exception as error:
        raise SoakError(f"FAILED with --seed {seed}: {type(error).__name__}: {error}") from error


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9))
    parser.add_argument("--peer-timeout", type=float, default=4.0, help="more on a slow machine")
    parser.add_argument("--upsets", nargs="+", choices=set(UPSETS), help="one a round, in turn")
    arguments, start = parser.parse_args(), time.monotonic()
    print(f"seed {arguments.seed}", flush=True)
    try:
        report = soak(**vars(arguments))
    except SoakError as error:
        sys.exit(str(error))
    for heading, figures in report.items():
        print(f"\n{heading}", *(f"  {n:9,}  {name}" for name, n in figures.items()), sep="\n")
    print(f"\npassed: {arguments.faults:,} faults in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
