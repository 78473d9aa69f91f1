"""Injects seeded faults into feeds, data sets, KV transfers, steps and pods, and audits a ledger.

Two workers and two trainers are linked over tcp and TLS, through relays, and over shm and hccl. A
run is a series of rounds, each with feeds of its own. Links must outlast the round's small faults
with no error at all. Most rounds also have one upset, which a peer does not outlast. In the others
the bytes that were sent are held to a bound. That is tightest in a slow round, where every relay is
throttled and delayed, and no connection breaks.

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
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the shared helpers

from certificates import tls_options
from helpers import eventually, hccl_standin
from ledger import Audit, Journal, Journals
from processes import CONTEXT, Process
from relay import DOWN, UP, Relay
from soak_actors import FABRICS, WORK, Setting, Trainer, Worker
from soak_order import INDEXED, SPLITS
from soak_usage import LEEWAY, MEMORY_LEEWAY, growth

WORKERS, TRAINERS = ("worker0", "worker1"), ("trainer0", "trainer1")
PAIRS = list(itertools.product(TRAINERS, WORKERS))
Link = collections.namedtuple("Link", "trainer worker fabric")

RELAYED, UNRELAYED = ("tcp", "tls"), ("shm", "hccl")

SMALL_FAULTS = {
    "cut": 20,
    "reconnect": 22,
    "flip_bit": 20,
    "delay": 8,
    "throttle": 8,
    "stall": 12,
    "pause": 9.8,
    "drain": 8,
    "black_hole": 0.2,
}
# A slow round has each burst once. Its other faults break no connection.
BURSTS = ["abandon_pulls", "abandon_pushes", "abandon_steps"]
HARMLESS_FAULTS = {fault: SMALL_FAULTS[fault] for fault in ("stall", "pause")}
SLOW_RATE = 16e6  # bytes a second
SETTLING = 30.0  # seconds in which an idle process must give back what it no longer needs
UPSETS = ["kill_worker", "kill_trainer"] * 3 + ["freeze_worker", "freeze_trainer", "partition"]
ROUNDS = [*UPSETS, *["plain", "slow"] * 3]


class SoakError(Exception):
    pass


class Soak:
    def __init__(self, seed, peer_timeout, stack):
        self.rng, self.stack = random.Random(seed), stack
        self.setting = Setting(
            seed,
            stack.enter_context(tempfile.TemporaryDirectory(prefix="podlink-soak-")),
            stack.enter_context(tempfile.TemporaryDirectory()),
            secrets.token_hex(),
            tls_options(stack.enter_context(tempfile.TemporaryDirectory()), "soak", trusted="soak"),
            hccl_standin(),
            peer_timeout,
            CONTEXT.RawValue("q", 0),
            CONTEXT.RawArray("q", len(WORK)),
        )
        self.journals, self.entries, self.recent = Journals(self.setting.directory), [], []
        self.journal, self.round = Journal(self.setting.directory, "soak"), 0
        self.faults, self.excused, self.counters = (collections.Counter() for _ in range(3))
        self.traffic = collections.defaultdict(collections.Counter)  # by the kind of round
        self.kinds = {}  # of each round
        # Over shm, a relay only keeps a worker's address the same from one incarnation to the next.
        self.relays = {
            Link(*pair, fabric): stack.enter_context(Relay())
            for pair, fabric in itertools.product(PAIRS, (*RELAYED, "shm"))
        }
        self.processes, self.incarnations = {}, collections.Counter()
        stack.callback(self._kill_all)
        for role in WORKERS + TRAINERS:
            self._start(role)
        self.first_usage = {role: self.processes[role].call("usage") for role in self.processes}

    def _kill_all(self):
        for process in self.processes.values():
            process.kill()

    def _who(self, role):
        return f"{role}.{self.incarnations[role]}"

    def _start(self, role):
        self.incarnations[role] += 1
        if role in TRAINERS:
            addresses = {
                f: [self.relays[role, w, f].address for w in WORKERS] for f in (*RELAYED, "shm")
            }
            addresses["hccl"] = [self.processes[w].call("addresses")["hccl"] for w in WORKERS]
            self.processes[role] = Process(Trainer, self.setting, self._who(role), addresses)
        else:
            self.processes[role] = Process(Worker, self.setting, self._who(role))
            self._route(role, self.processes[role].call("addresses"))

    def _route(self, worker, addresses):
        for link, relay in self.relays.items():
            if link.worker == worker:
                relay.target = addresses.get(link.fabric)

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

    def _note_break(self, link, start, end):
        self._note("broke", "soak", start=start, end=end, **link._asdict())

    @contextlib.contextmanager
    def _breaking(self, link):
        start = time.monotonic()
        yield
        self._note_break(link, start, time.monotonic())

    def cut(self, link, rng):
        with self._breaking(link):
            self.relays[link].cut(self._flows(link, rng))

    def reconnect(self, link, rng):
        with self._breaking(link):
            self.processes[link.trainer].call("cut", link.fabric, WORKERS.index(link.worker))

    def flip_bit(self, link, rng):
        offset = int(2 ** rng.uniform(0, 16))  # as often in a head as in a payload
        self.relays[link].flip(rng.choice([UP, DOWN]), offset, rng.randrange(8))

    def delay(self, link, rng):
        self.relays[link].delay(rng.uniform(0.001, 0.04), rng.uniform(0.02, 0.5))

    def throttle(self, link, rng):
        self.relays[link].throttle(10 ** rng.uniform(6, 8), rng.uniform(0.02, 0.5))

    def stall(self, link, rng):
        self.relays[link].stall(rng.uniform(0.01, 0.2), self._flows(link, rng))

    def black_hole(self, link, rng):
        """Only heartbeats can end this stall."""
        self._await_link(link)
        relay, flows = self.relays[link], self._flows(link, rng)
        with self._breaking(link):
            relay.swallow(flows)
            eventually(lambda: not set(relay.flows()) & set(flows), "heartbeats to find a stall")

    def _abandon(self, link, work):
        worker = WORKERS.index(link.worker)
        self.processes[link.trainer].call("abandon", link.fabric, worker, work, SLOW_RATE)

    def abandon_pulls(self, link, _):
        self._abandon(link, "pull")

    def abandon_pushes(self, link, _):
        self._abandon(link, "push")

    def abandon_steps(self, link, _):
        self._abandon(link, "step")

    def drain(self, link, rng):
        self.processes[link.worker].call("drain", link.fabric, rng.choice([*INDEXED, *SPLITS]))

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

    def _inject(self, faults):
        """Injects small faults: in a seeded order on each link, and on all links at once."""
        plans = collections.defaultdict(list)
        for fault in faults:
            fabric = self.rng.choice({"reconnect": UNRELAYED, "drain": FABRICS}.get(fault, RELAYED))
            link = Link(*self.rng.choice(PAIRS), fabric)
            rng = random.Random(self.rng.random())
            plans[None if fault == "pause" else link].append((fault, rng))
            self.faults[fault] += 1
        with concurrent.futures.ThreadPoolExecutor(len(PAIRS) * len(FABRICS) + 1) as threads:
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
        seconds = self._outage()
        for fabric in RELAYED:
            self.relays[(*pair, fabric)].partition(seconds)
        time.sleep(seconds)

    def _await_progress(self, before, but=None):
        """Waits for a success of every kind of work, on every fabric."""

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

    def _draw(self, weights, count):
        return self.rng.choices(list(weights), list(weights.values()), k=count)

    def _play(self, faults, upset=None):
        progress = list(self.setting.progress)
        self._tell(WORKERS, "begin", self.round)
        self._tell(TRAINERS, "begin", self.round)
        early, last = len(faults) // 2, len(faults) - len(faults) // 10
        progress = self._await_progress(progress)
        self._inject(faults[:early])
        progress = self._await_progress(progress)
        if upset:
            self._note("fault", "soak", fault=upset)
            getattr(self, upset)()
            self.faults[upset] += 1
        self._inject(faults[early:last])
        self._await_progress(progress, but="coordinated" if upset else None)
        self.setting.last_ended.value = self.round
        self._inject(faults[last:])  # these fall on the feeds as they end
        self._tell(TRAINERS, "finish")
        if upset:
            self._tell(TRAINERS, "recover")
        self._tell(WORKERS, "finish")

    def _read_meters(self):
        """Over shm there is no count of bytes to hold to a bound, since whole caches are lent."""
        meters = collections.Counter()
        for link, relay in self.relays.items():
            if link.fabric in RELAYED:
                meters["traffic", link.worker, link.fabric] += relay.carried
        for worker, nodes in zip(WORKERS, self._tell(WORKERS, "stats"), strict=True):
            counters = {fabric: stats["metrics"]["counters"] for fabric, stats in nodes.items()}
            for way in ("sent", "received"):
                meters["traffic", worker, "hccl"] += counters["hccl"][f"rpc_{way}_bytes_total"]
            for fabric in FABRICS:
                meters["returned", worker, fabric] = counters[fabric]["feed_batches_returned_total"]
        return meters

    def _is_quiet(self):
        """Whether the relays carry only heartbeats, for longer than a stall."""
        before = sum(relay.carried for relay in self.relays.values())
        time.sleep(0.25)
        return sum(relay.carried for relay in self.relays.values()) - before < 64 << 10

    @contextlib.contextmanager
    def _metered(self):
        eventually(self._is_quiet, "the last round's bytes to pass")
        start, before = time.monotonic(), self._read_meters()
        yield
        for (kind, worker, fabric), count in (self._read_meters() - before).items():
            self._note(kind, "soak", worker=worker, fabric=fabric, count=count)
        for link, relay in self.relays.items():
            for at in relay.flipped_at:  # which may be long after the fault
                if at >= start:
                    self._note_break(link, at, at)

    @contextlib.contextmanager
    def _slow_links(self):
        for relay in self.relays.values():
            relay.throttle(SLOW_RATE)
            relay.delay(self.rng.uniform(0.001, 0.03))
        yield
        for relay in self.relays.values():
            relay.throttle(SLOW_RATE, 0)
            relay.delay(0, 0)

    def _note_usage(self, figures):
        """Gives each process time to let go of what the round has left."""
        for role, process in self.processes.items():
            before, deadline = self.first_usage[role], time.monotonic() + SETTLING
            while True:
                now = {name: n for name, n in process.call("usage").items() if name in figures}
                if not growth(before, now) or time.monotonic() > deadline:
                    break
                time.sleep(0.1)
            self._note("usage", self._who(role), before=before, now=now)

    def run_round(self, count, kind):
        self.round += 1
        self.kinds[self.round] = kind
        if kind == "slow":
            faults = [*BURSTS, *self._draw(HARMLESS_FAULTS, count)]
            with self._metered(), self._slow_links():
                self._play(faults[:count])
        elif kind == "plain":
            with self._metered():
                self._play(self._draw(SMALL_FAULTS, count))
        else:
            self._play(self._draw(SMALL_FAULTS, count - 1), upset=kind)
        self._note_usage(LEEWAY)

    def audit(self, through):
        """Audits the rounds up to one. A round's last entries may be written during the next."""
        self.entries += self.journals.news()
        self.recent = self.entries
        due = [entry for entry in self.entries if entry["round"] <= through]
        self.entries = [entry for entry in self.entries if entry["round"] > through]
        audit = Audit(due)
        self.excused += audit.excused
        self.counters += audit.seen
        self.traffic[kind := self.kinds.get(through)] += audit.traffic
        if audit.problems:
            heading = f"{len(audit.problems)} problems in round {through} ({kind})"
            raise SoakError("\n  ".join([heading, *audit.problems[:20]]))

    def _count(self, role):
        for stats in self.processes[role].call("stats").values():
            self.counters.update(stats["metrics"]["counters"])
        for what, count in self.processes[role].call("interrupts").items():
            self.counters[f"interrupted {what}"] += count

    def run(self, faults, round_faults, kinds):
        for start in range(0, faults, round_faults):
            self.run_round(min(round_faults, faults - start), next(kinds))
            self.audit(self.round - 1)
            if self.round % 10 == 0:
                print(f"{self.faults.total()} faults", file=sys.stderr, flush=True)
        self.run_round(0, "plain")
        self._tell(TRAINERS + WORKERS, "let_go")
        self._note_usage(MEMORY_LEEWAY)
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
            "interrupted reads of feeds",
            "interrupted passes",
            "interrupted waits for events",
            "epochs",
            "resumes after a kill",
            "resumes on another world size",
            "dataset_batches_made_total",
            "dataset_batches_read_total",
            "dataset_orders_reasked_total",
            "dataset_workers_lost_total",
            "feed_batches_returned_total",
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
            "bytes": {
                f"{what} in {kind} rounds": nbytes
                for kind, traffic in self.traffic.items()
                for what, nbytes in traffic.items()
            },
            "allowed by the guarantees": dict(self.excused),
        }


def shuffled_rounds(rng):
    while True:
        yield from rng.sample(ROUNDS, len(ROUNDS))


def soak(faults, seed, peer_timeout=4.0, rounds=None, round_faults=125):
    """Returns the run's figures, or raises SoakError with the seed."""
    try:
        with contextlib.ExitStack() as stack:
            run = Soak(seed, peer_timeout, stack)
            stack.push(run.keep_evidence)
            kinds = itertools.cycle(rounds) if rounds else shuffled_rounds(run.rng)
            run.run(faults, round_faults, kinds)
            return run.report()
    except Exception as error:
        raise SoakError(f"FAILED with --seed {seed}: {type(error).__name__}: {error}") from error


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9))
    parser.add_argument("--peer-timeout", type=float, default=4.0, help="more on a slow machine")
    parser.add_argument("--rounds", nargs="+", choices=sorted(set(ROUNDS)), help="in turn")
    arguments, start = parser.parse_args(), time.monotonic()
    print(f"seed {arguments.seed}", flush=True)
    try:
        report = soak(**vars(arguments))
    except SoakError as error:
        sys.exit(str(error))
    for heading, figures in report.items():
        print(f"\n{heading}", *(f"  {n:14,}  {name}" for name, n in figures.items()), sep="\n")
    print(f"\npassed: {arguments.faults:,} faults in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
