"""Contenders as pairs of processes, and the settings that each runs with."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping

from harness import HERE, Process, Row, Sample, Settings, awake, compile_c, cpu_seconds, freeze

from kv import ends
from kv.ends import POOL_BYTES, Job

ALLOCATED, REGISTERED, TCP = "podlink shm", "podlink shm, registered", "podlink tcp"
MEMCPY, PROCESS_READ, SOCKETS = "memcpy", "process_vm_readv", "raw sockets"

_MOONCAKE = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TCP_ADMISSION_TIMEOUT_MS": "60000",
    "MC_LOG_LEVEL": "ERROR",
}
_UCX = {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR"}
_UNWANTED = (
    "MC_USE_TENT",
    "MC_USE_TEV1",
    "MC_TCP_PROTO",
    "NIXL_ETCD_ENDPOINTS",
    "NIXL_TELEMETRY_EXPORTER",
)


@dataclasses.dataclass(frozen=True)
class Contender:
    end: type
    arguments: tuple = ()
    module: str | None = None  # of a peer
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    forked: bool = False


def mooncake(**settings: object) -> Contender:
    tuned = {f"MC_TCP_{name}": str(value) for name, value in settings.items()}
    return Contender(ends.Mooncake, (), "mooncake", _MOONCAKE | tuned)


def nixl(**settings: object) -> Contender:
    tuned = {f"UCX_{name}": str(value) for name, value in settings.items()}
    # With its default handling of errors, UCX leaves shared memory aside.
    parameters = {"ucx_error_handling_mode": "none"}
    return Contender(ends.Nixl, (parameters,), "nixl_cu12", _UCX | tuned)


# No one setting is the best for all work, so each peer runs with several.
TCP_PEERS = {
    "Mooncake (4 lanes)": mooncake(SLICE_SIZE=1 << 20),
    "Mooncake (16 lanes)": mooncake(SLICE_SIZE=1 << 20, LANES_PER_PEER=16),
    "NIXL tcp (defaults)": nixl(TLS="tcp"),
    "NIXL tcp (1 MiB segments)": nixl(TLS="tcp", TCP_TX_SEG_SIZE="1m", TCP_RX_SEG_SIZE="1m"),
}
PEERS = {
    "NIXL shm (defaults)": nixl(TLS="sm,self,tcp"),
    "NIXL shm (256 KiB segments)": nixl(TLS="sm,self,tcp", MM_SEG_SIZE="256k", MM_FIFO_SIZE=256),
    **TCP_PEERS,
}
CONTENDERS = {
    ALLOCATED: Contender(ends.Podlink, ("shm", True)),
    REGISTERED: Contender(ends.Podlink, ("shm", False)),
    TCP: Contender(ends.Podlink, ("tcp", False)),
    MEMCPY: Contender(ends.Memcpy),
    PROCESS_READ: Contender(ends.ProcessRead),
    SOCKETS: Contender(ends.Sockets),
    **PEERS,
}


def with_best_settings(row: Row) -> Row:
    """Leaves each peer in a row once. Its settings are what its name has in brackets."""
    best = max if row.unit.endswith("/s") else min
    peers = sorted(name for name in row.figures if " (" in name)
    for _, group in itertools.groupby(peers, lambda name: name.partition(" (")[0]):
        names = list(group)
        names.remove(best(names, key=lambda name: row.figures[name].median))
        for name in names:
            del row.figures[name]
    return row


class Pair:
    """A contender's two ends. They are frozen between turns, since some peers spin when idle."""

    def __init__(self, contender: Contender, stack: contextlib.ExitStack) -> None:
        def start() -> Process:
            options = {"environment": contender.environment, "forked": contender.forked}
            end = Process(contender.end, *contender.arguments, **options)
            freeze(end.pid)
            return stack.enter_context(end)

        self.near, self.far = start(), start()
        self._directed = not issubclass(contender.end, ends.Raw)
        self._seeds = itertools.count()
        self._block_bytes, self._push = 0, False

    def awake(self) -> contextlib.AbstractContextManager[None]:
        return awake(self.near.pid, self.far.pid)

    def prepare(self, block_bytes: int, push: bool = False) -> None:
        """Cuts the pools into blocks, and moves them all once, so that every page is in use."""
        self._block_bytes, self._push = block_bytes, push and self._directed
        with self.awake():
            near, far = (end.call("offer", block_bytes) for end in (self.near, self.far))
            self.near.call("accept", far, True)
            self.far.call("accept", near, False)
            (self.near if self._push else self.far).call("fill")
        self.move(POOL_BYTES // block_bytes)

    def run(self, method: str, count: int, *arguments: object):
        """Returns what the near end's method gives, and the CPU seconds that both ends used."""
        return self._run(method, self._job(Job, self._block_bytes, count), *arguments)

    def _job(self, kind: type[Job], block_bytes: int, count: int) -> Job:
        return kind(block_bytes, count, next(self._seeds), self._push)

    def _run(self, method: str, job: Job, *arguments: object):
        with self.awake():
            self.far.call("assist", job, method != "move")
            before = cpu_seconds(self.near.pid, self.far.pid)
            result = self.near.call(method, job, *arguments)
            used = cpu_seconds(self.near.pid, self.far.pid) - before
            (self.far if self._push else self.near).call("check", job)
        return result, used

    def remarks(self) -> list[str]:
        """What podlink has to say about the path that it took."""
        with self.awake():
            return self.near.call("remarks")

    def move(self, count: int) -> Sample:
        return self.move_as(Job, self._block_bytes, count * self._block_bytes)

    def move_as(self, kind: type[Job], block_bytes: int, nbytes: int) -> Sample:
        """Moves the blocks that this kind of job chooses."""
        (_, seconds), used = self._run("move", self._job(kind, block_bytes, nbytes // block_bytes))
        return Sample(nbytes / seconds / 1e9, used, nbytes)


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]


def prepare(pairs: dict[str, Pair], notes: list[str], block_bytes: int, push: bool = False) -> None:
    """Prepares each pair. A peer that fails is left out from then on, with a note."""
    for name, pair in list(pairs.items()):
        try:
            pair.prepare(block_bytes, push)
        except (RuntimeError, ConnectionError) as error:
            if name not in PEERS:
                raise
            del pairs[name]
            notes.append(f"{name} failed: {_last_line(error)}")


@contextlib.contextmanager
def started(
    settings: Settings, names: Iterable[str], contenders: Mapping[str, Contender] = CONTENDERS
) -> Iterator[tuple[dict[str, Pair], list[str]]]:
    """Starts those contenders that can run here, and gives notes on the others."""
    compile_c(HERE / "kv" / "raw.c", "-O3", "-shared", "-fPIC")
    for name in _UNWANTED:
        os.environ.pop(name, None)
    pairs, notes = {}, []
    with contextlib.ExitStack() as stack:
        for name in names:
            contender = contenders[name]
            reason = contender.module and settings.why_not(contender.module)
            try:
                if not reason:
                    pairs[name] = Pair(contender, stack)
            except RuntimeError as error:
                if not contender.module:
                    raise
                reason = _last_line(error)
            if reason:
                notes.append(f"{name.split()[0]} did not run: {reason}")
        yield pairs, list(dict.fromkeys(notes))
