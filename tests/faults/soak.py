"""Injects seeded faults into feeds, KV transfers, steps and compilation, and audits a ledger.

Two workers and two trainers are linked over tcp, through relays, and over shm. A run is a series
of rounds, each with feeds of its own. Links must outlast the round's small faults with no error
at all. Every other round also has one upset, which a peer does not outlast.

The seed fixes the faults and the calls. The machine decides how they interleave.
"""

import argparse
import collections
import contextlib
import itertools
import random
import secrets
import signal
import sys
import tempfile
import time

from ledger import Audit, Journals
from processes import CONTEXT, Process, eventually
from relay import DOWN, UP, Relay
from soak_actors import FABRICS, WORK, Setting, Trainer, Worker

WORKERS, TRAINERS = ("worker0", "worker1"), ("trainer0", "trainer1")
PAIRS = list(itertools.product(TRAINERS, WORKERS))
ROUND_FAULTS = 50
# Every kind of work must succeed on both fabrics before more than this many faults have passed.
FAULTS_PER_SUCCESS = 25

SMALL_FAULTS = {
    "cut_tcp": 22,
    "cut_shm": 22,
    "flip_bit": 22,
    "delay": 10,
    "stall": 14,
    "pause": 9.7,
    "black_hole": 0.3,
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
        self.journals, self.entries = Journals(self.setting.directory), []
        self.round = 0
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
        self.entries.append({"kind": kind, "round": self.round, "who": who, **fields})

    def _live_flows(self):
        """A tcp relay, and one or all of its flows, once it has any."""
        relay = self.relays[(*self.rng.choice(PAIRS), "tcp")]
        whole, pick = self.rng.random() < 0.5, self.rng.random()
        flows = eventually(relay.flows, "a link to come back")
        return relay, flows if whole else [flows[int(pick * len(flows))]]

    def cut_tcp(self):
        relay, flows = self._live_flows()
        relay.cut(flows)

    def cut_shm(self):
        trainer, worker = self.rng.choice(PAIRS)
        self.processes[trainer].call("cut", "shm", WORKERS.index(worker))

    def flip_bit(self):
        relay, _ = self._live_flows()
        offset = int(2 ** self.rng.uniform(0, 17))  # as often in a head as in a payload
        relay.flip(self.rng.choice([UP, DOWN]), offset, self.rng.randrange(8))

    def delay(self):
        relay, _ = self._live_flows()
        relay.delay(self.rng.uniform(0.001, 0.01), self.rng.uniform(0.02, 0.2))

    def stall(self):
        relay, flows = self._live_flows()
        relay.stall(self.rng.uniform(0.01, 0.2), flows)

    def black_hole(self):
        """Only heartbeats can end this stall."""
        relay, flows = self._live_flows()
        relay.stall(flows=flows)
        eventually(lambda: not set(relay.flows()) & set(flows), "heartbeats to find a stall")

    def pause(self):
        self._freeze(self.rng.choice(WORKERS + TRAINERS), self.rng.uniform(0.002, 0.06))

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

    def _await_progress(self, before, upset):
        def idle():
            return [
                work
                for work, then, now in zip(WORK, before, self.setting.progress, strict=True)
                if now == then and not (upset and work[1] == "coordinated")
            ]

        try:
            eventually(lambda: not idle())
        except TimeoutError:
            raise SoakError(f"no progress in {idle()}") from None
        return list(self.setting.progress)

    def run_round(self, count, upset):
        self.round += 1
        plan = self.rng.choices(list(SMALL_FAULTS), list(SMALL_FAULTS.values()), k=count)
        if upset:
            plan[self.rng.randrange(count * 4 // 5 + 1)] = upset
        progress = list(self.setting.progress)
        self._tell(WORKERS, "begin", self.round)
        self._tell(TRAINERS, "begin", self.round)
        for number, fault in enumerate(plan):
            if number % FAULTS_PER_SUCCESS == 0 or fault == upset:
                progress = self._await_progress(progress, upset in plan[:number])
            if number > count * 9 // 10:  # the last faults fall on the feeds as they end
                self.setting.last_ended.value = self.round
            getattr(self, fault)()
            self.faults[fault] += 1
            time.sleep(self.rng.uniform(0, 0.03))
        self.setting.last_ended.value = self.round
        self._tell(TRAINERS, "finish")
        if upset:
            self._tell(TRAINERS, "recover")
        self._tell(WORKERS, "finish")

    def audit(self, through):
        """Audits the rounds up to one. A round's last entries may be written during the next."""
        self.entries += self.journals.news()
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

    def run(self, faults, upsets):
        try:
            for start in range(0, faults, ROUND_FAULTS):
                self.run_round(min(ROUND_FAULTS, faults - start), next(upsets))
                self.audit(self.round - 1)
                if self.round % 20 == 0:
                    print(f"{self.faults.total()} faults", file=sys.stderr, flush=True)
        except (SoakError, TimeoutError) as error:
            if "problems in round" not in str(error):
                self._show_threads()
            raise
        self.run_round(0, None)
        self.audit(self.round - 1)
        self.audit(self.round)
        for role in self.processes:
            self._count(role)

    def _show_threads(self):
        for process in self.processes.values():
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
        for upset in rng.sample(UPSETS, len(UPSETS)):
            yield from (None, upset)


def soak(faults, seed, peer_timeout=3.0, upsets=None):
    """Returns the run's figures, or raises SoakError with the seed."""
    try:
        with contextlib.ExitStack() as stack:
            run = Soak(seed, peer_timeout, stack)
            run.run(faults, itertools.cycle(upsets) if upsets else upsets_in_turn(run.rng))
            return run.report()
    except Exception as error:
        raise SoakError(f"FAILED with --seed {seed}: {error!s}") from error


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9))
    parser.add_argument("--peer-timeout", type=float, default=3.0, help="more on a slow machine")
    parser.add_argument("--upsets", nargs="+", choices=set(UPSETS), help="one a round, in turn")
    arguments, start = parser.parse_args(), time.monotonic()
    print(f"seed {arguments.seed}", flush=True)
    for heading, figures in soak(**vars(arguments)).items():
        print(f"\n{heading}", *(f"  {n:9,}  {name}" for name, n in figures.items()), sep="\n")
    print(f"\npassed: {arguments.faults:,} faults in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
