"""The workers and trainers of a soak. Each has a node on each fabric, and keeps a journal."""

import concurrent.futures
import contextlib
import dataclasses
import faulthandler
import functools
import itertools
import logging
import mmap
import os
import queue
import random
import signal
import threading
import time
import traceback
import warnings

import contents
import numpy as np
from contents import (
    BLOCK_BYTES,
    MOST_BLOCKS,
    TENSORS,
    WEIGHTS,
    bytes_in_blocks,
    digest_blocks,
    payload,
    received,
)
from helpers import eventually
from ledger import Journal
from soak_datasets import KINDS, Sources, Training
from soak_interrupts import Interrupter
from soak_usage import usage

import podlink

FABRICS = ("tcp", "tls", "shm", "hccl")
MODES = {
    "first-come": {},
    "coordinated": {"consumers": 2},
    "cross-trainer": {"cache_bytes": 16 << 20},
}
CALLS = ("pull", "push", "hold", "step", "compile")
WORK = list(itertools.product(FABRICS, [*MODES, *KINDS, *CALLS]))

# A slot has room for any one transfer. A push that was not fenced may land late, so they rotate.
SLOTS = 16
LONG_TIMEOUT = 30.0
RETRY_TIMEOUT = 45.0
POISON = 0xEE
# A trainer holds on to this many batches, also past the end of their feed and of their worker.
HELD = 64
# A burst is this many calls of MOST_BLOCKS at once, which a slow link cannot carry in their time.
BURST, BURST_TIMEOUT = 48, 0.15


@dataclasses.dataclass
class Setting:
    """What all processes share. The last two are in shared memory."""

    seed: int
    directory: str  # of the journals
    checkpoints: str
    secret: str
    tls: dict  # node options
    standin: str  # for HCCL
    peer_timeout: float
    last_ended: object  # the latest round that has been told to end
    progress: object  # successes, for each of WORK


def round_of(id):
    return int(id.partition("/")[0])


def slot_blocks(slot, id):
    return range(slot * MOST_BLOCKS, slot * MOST_BLOCKS + len(contents.blocks(id)))


def size_of_blocks(id):
    return bytes_in_blocks(len(contents.blocks(id)))


def slotted_cache(node, name, slots, allocated=True):
    shape = (slots * MOST_BLOCKS, BLOCK_BYTES)
    if allocated:
        return node.allocate_cache(name, TENSORS, shape, "uint8")
    # Shared pages do not count as resident bytes when they are first written.
    pages = mmap.mmap(-1, bytes_in_blocks(shape[0]))
    return node.register_cache(name, list(np.ndarray((TENSORS, *shape), np.uint8, pages)))


def fill(cache, numbers, id):
    for tensor, weights in zip(cache.tensors, WEIGHTS, strict=True):
        tensor[numbers.start : numbers.stop] = weights[contents.blocks(id)]


def poison(cache, numbers):
    for tensor in cache.tensors:
        tensor[numbers.start : numbers.stop] = POISON


def pulled(id, cache, numbers):
    return {"form": "blocks", "name": id, "digest": digest_blocks(cache.tensors, numbers)}


def open_node(setting, fabric, who):
    listen, options = "127.0.0.1:0" if who.startswith("worker") else None, {"checksums": True}
    if fabric == "tls":
        fabric, options = "tcp", setting.tls  # which must find a flipped bit by itself
    elif fabric == "hccl":
        # Each node needs an IP of its own. To the stand-in it is only a name.
        os.environ["HCCD_STANDIN_NETWORK"] = os.path.basename(setting.directory)
        listen = f"127.0.{1 if listen else 2}.{1 + rank_and_incarnation(who)[0]}:7000"
        options |= {"hccl_library": setting.standin, "hccl_protocol": "podlink"}
    return podlink.Node(
        listen, fabric, setting.secret, peer_timeout=setting.peer_timeout, **options
    )


def rank_and_incarnation(who):
    role, incarnation = who.split(".")
    return int(role[-1]), int(incarnation)


class Actor:
    def __init__(self, setting, who):
        faulthandler.register(signal.SIGUSR1)
        self.setting, self.who, self.round = setting, who, 0
        self.rank, self.incarnation = rank_and_incarnation(who)
        self.rng = random.Random(f"{setting.seed}/{who}")
        self.interrupter = Interrupter(random.Random(self.rng.random()))
        self.for_main_thread = queue.Queue()
        self.journal = Journal(setting.directory, who)
        logging.getLogger("podlink").setLevel(logging.DEBUG)
        logging.getLogger("podlink").addFilter(
            lambda record: self.journal.write("log", self.round, text=record.getMessage())
        )
        self.nodes = {fabric: open_node(setting, fabric, who) for fabric in FABRICS}

    def main(self):
        while True:
            self._run(*self.for_main_thread.get())
            self.for_main_thread.task_done()

    def _run(self, work, *arguments):
        try:
            work(*arguments)
        except Exception:
            self.journal.write("trouble", self.round, text=traceback.format_exc())

    def in_thread(self, work, *arguments):
        name = f"{work.__name__}{arguments}"
        thread = threading.Thread(target=self._run, args=(work, *arguments), name=name, daemon=True)
        thread.start()
        return thread

    def interrupts(self):
        return self.interrupter.counts

    def has_ended(self, round):
        return self.setting.last_ended.value >= round

    def stats(self):
        return {fabric: node.stats() for fabric, node in self.nodes.items()}

    def usage(self):
        return usage(list(self.stats().values()))


class Worker(Actor):
    """Serves feeds, data sets, caches, a master and a pod."""

    def __init__(self, setting, who):
        super().__init__(setting, who)
        self.feeds, self.pods, self.holds = [], [], {}
        self.sources = {fabric: Sources(self, fabric) for fabric in FABRICS}
        interrupted = self.rng.choice(FABRICS)
        for fabric, node in self.nodes.items():
            self._serve_caches(node, fabric, fabric == interrupted)
            node.serve_master(podlink.Master({"f": self._step}))
            self.pods.append(node.host_pod([1, 1], cache_bytes=128 << 20))

    def addresses(self):
        return {fabric: node.address for fabric, node in self.nodes.items()}

    def begin(self, round):
        self.round = round
        for fabric, node in self.nodes.items():
            for mode, options in MODES.items():
                name = f"{round}/{fabric}/{mode}"
                batches = self._batches(name, round)
                self.feeds.append(node.serve(name, batches, prefetch_elements=16, **options))

    def finish(self):
        while self.feeds:
            self.feeds.pop().close()
        for key, (node, _) in list(self.holds.items()):
            node.withdraw(key)
        with contextlib.suppress(TimeoutError):  # the ledger names a hold whose end was lost
            eventually(lambda: not self.holds, timeout=LONG_TIMEOUT)

    def let_go(self):
        for pod in self.pods:  # which cache programs
            pod.close()

    def drain(self, fabric, dataset):
        self.in_thread(self.sources[fabric].drain, dataset, LONG_TIMEOUT)

    def _batches(self, feed, round):
        for index in itertools.count():
            if self.has_ended(round):
                return
            if index % 6 == 5:
                time.sleep(0.5)
            self.journal.write("made", round, feed=feed, index=index)
            yield self.who, index, payload(f"{feed}/{self.who}/{index}")

    def _effect(self, what, id, **more):
        self.journal.write("effect", round_of(id), what=what, id=id, **more)

    def _step(self, id, data):
        self._effect("run", id, **received(id, data))
        return payload(f"{id}/result")

    def _serve_caches(self, node, fabric, interrupted):
        # Peers on this host map an allocated cache, and read a registered one out of the process.
        if self.rank == 0:
            weights = node.allocate_cache("weights", TENSORS, WEIGHTS.shape[1:], "uint8")
            for tensor, values in zip(weights.tensors, WEIGHTS, strict=True):
                tensor[:] = values
        else:
            node.register_cache("weights", list(WEIGHTS))
        allocated = fabric in ("tcp", "shm")  # on all four, a restart would take twice as long
        inbox = slotted_cache(node, "inbox", 2 * SLOTS, allocated)
        held = slotted_cache(node, "held", SLOTS, allocated)
        free = queue.LifoQueue()  # the block that was released last is reused first
        for slot in range(SLOTS):
            free.put(slot)

        def prefill(key, lease):
            slot = free.get(timeout=LONG_TIMEOUT)
            fill(held, slot_blocks(slot, key), key)
            self._effect("held", key)
            self.holds[key] = node, slot
            node.hold(key, held, slot_blocks(slot, key), lease)

        def take_events(events):
            for event in events:
                if event.kind == "written":
                    self._effect("tagged", event.tag)
                    continue
                self._effect("released", event.key)
                if event.reason == "pulled":
                    self._effect("pulled", event.key)
                _, slot = self.holds.pop(event.key)
                poison(held, slot_blocks(slot, event.key))
                free.put(slot)

        node.expose("prefill", prefill)
        node.expose("inspect", lambda slot, id: digest_blocks(inbox.tensors, slot_blocks(slot, id)))
        node.expose("length", len)
        slotted_cache(node, "sink", 1)
        # iter(function, None) would compare each event in Python, where a handler can drop it.
        events = itertools.starmap(node.next_cache_event, itertools.repeat(()))
        if interrupted:
            events = self.interrupter.through("waits for events", events)
            self.for_main_thread.put((take_events, events))
        else:
            self.in_thread(take_events, events)


class Trainer(Actor):
    """Reads every feed and kind of data set, and makes every kind of call, each on its own thread.

    One feed or data set of each round is read on the main thread, and is interrupted all the time.
    """

    def __init__(self, setting, who, addresses):
        super().__init__(setting, who)
        warnings.simplefilter("ignore", podlink.WorkerLostWarning)
        self.addresses, self.threads = addresses, []
        self.held = [None] * HELD
        self.held_lock = threading.Lock()
        self.clients = {
            fabric: [Client(self, fabric, worker) for worker in range(len(addresses[fabric]))]
            for fabric in FABRICS
        }

    def begin(self, round, restarted=False):
        self.round = round
        modes = [mode for mode in MODES if not (restarted and mode == "coordinated")]
        feeds = [(self._read, round, *feed) for feed in itertools.product(FABRICS, modes)]
        jobs = [(self._train, round, *job) for job in itertools.product(FABRICS, KINDS)]
        what, among = [("reads of feeds", feeds), ("passes", jobs)][(round + self.rank) % 2]
        interrupted = among.pop(self.rng.randrange(len(among)))
        self.for_main_thread.put((*interrupted, functools.partial(self.interrupter.through, what)))
        self.threads += [self.in_thread(*work) for work in feeds + jobs]
        for calls in itertools.product(FABRICS, CALLS):
            self.threads.append(self.in_thread(self._keep_calling, round, *calls))

    def finish(self):
        self.for_main_thread.join()
        while self.threads:
            self.threads.pop().join()

    def let_go(self):
        for place in range(HELD):
            self._hold(place, None)
        for client in itertools.chain(*self.clients.values()):
            client.pod.close()

    def recover(self):
        """Replaces what a lost peer took with it, so that the next round owes no error."""
        for clients in self.clients.values():
            for client in clients:
                until_it_works(client.bind)

    def cut(self, fabric, worker):
        self.clients[fabric][worker].peer.reconnect()

    def abandon(self, fabric, worker, work, rate):
        self.clients[fabric][worker].abandon(self.round, work, rate)

    def is_up(self, fabric, worker):
        return self.clients[fabric][worker].peer.stats()["state"] == "up"

    def succeeded(self, fabric, work):
        self.setting.progress[WORK.index((fabric, work))] += 1

    def _train(self, round, fabric, kind, through=iter):
        Training(self, round, fabric, kind, LONG_TIMEOUT).train(through)

    def _read(self, round, fabric, mode, through=iter):
        feed, slow, error = f"{round}/{fabric}/{mode}", self.rank == 0, None
        options = {
            "coordinated": {"consumer": self.rank},
            "cross-trainer": {"trainer": f"trainer{self.rank}"},
        }.get(mode, {})
        node, workers = self.nodes[fabric], self.addresses[fabric]
        rng = random.Random(f"{self.setting.seed}/{feed}/{self.who}")
        self.journal.write("opened", round, feed=feed, slow=slow)
        with node.read(
            feed, workers, timeout=LONG_TIMEOUT, connect_timeout=LONG_TIMEOUT, **options
        ) as reader:
            try:
                for worker, index, data in through(reader):
                    got = received(name := f"{feed}/{worker}/{index}", data)
                    self.journal.write("got", round, feed=feed, worker=worker, index=index, **got)
                    self.succeeded(fabric, mode)
                    self.use(rng, name, data)
                    if slow:
                        time.sleep(0.004)
            except podlink.Error as failure:
                error = described(failure)
                if failure.code == podlink.Code.DEADLINE_EXCEEDED:
                    raise
        self.journal.write("ended", round, feed=feed, error=error, missed=reader.missed)

    def use(self, rng, name, data):
        if rng.random() < 0.1:
            self._hold(rng.randrange(HELD), (name, data))
        else:
            data[:] = POISON  # which nobody else may see

    def _hold(self, place, batch):
        with self.held_lock:
            earlier, self.held[place] = self.held[place], batch
        if earlier:
            self.journal.write("kept", self.round, **received(*earlier))

    def _keep_calling(self, round, fabric, work):
        rng = random.Random(f"{self.setting.seed}/{round}/{self.who}/{fabric}/{work}")
        for number in itertools.count():
            if self.has_ended(round):
                return
            client = self.clients[fabric][number % len(self.clients[fabric])]
            # Both trainers compile the same keys.
            id = f"{round}/{fabric}/{work}/{'' if work == 'compile' else self.who}/{number}"
            timeout = rng.uniform(0.0002, 0.02) if rng.random() < 0.2 else LONG_TIMEOUT
            with contextlib.suppress(podlink.Error):  # the journal has it
                getattr(client, work)(id, timeout)
                self.succeeded(fabric, work)
            time.sleep(rng.uniform(0, 0.5))


def described(error):
    return f"{error.code.name}: {error}"


def until_it_works(work):
    deadline = time.monotonic() + RETRY_TIMEOUT
    while True:
        try:
            return work()
        except podlink.Error:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


class Client:
    """One trainer's calls to one worker on one fabric."""

    def __init__(self, trainer, fabric, worker):
        self.trainer, self.journal, self.worker = trainer, trainer.journal, f"worker{worker}"
        self.fabric = fabric
        node, address = trainer.nodes[fabric], trainer.addresses[fabric][worker]
        # A bit that is flipped in a link's very first handshake may be an error.
        self.peer = until_it_works(lambda: node.link(address, LONG_TIMEOUT))
        self.master = node.connect_master(address, LONG_TIMEOUT)
        self.pod = node.join_pod(address, LONG_TIMEOUT, cache_bytes=1 << 20)
        self.caches = {work: slotted_cache(node, None, 1) for work in ("pull", "push", "hold")}
        self.poisoned = dict.fromkeys(self.caches, 0)
        self.scratch = slotted_cache(node, None, 1)
        self.slots = itertools.cycle(range(SLOTS // 2))
        self.bind()

    def bind(self):
        for name in ("weights", "inbox", "sink"):
            self.peer.open_cache(name, LONG_TIMEOUT)
        self._open_session()

    def _open_session(self):
        self.session = self.master.create_session(
            "input i\ninput x\ny = f(i, x)", timeout=LONG_TIMEOUT
        )

    @contextlib.contextmanager
    def _call(self, id, timeout, nbytes, effect=None, may_fail=()):
        """Writes down the call that its body makes, with what the body adds to the dict."""
        more, error, start = {"fabric": self.fabric, "nbytes": nbytes}, None, time.monotonic()
        try:
            yield more
        except podlink.Error as failure:
            error = described(failure)
            raise
        finally:
            more |= {"start": start, "end": time.monotonic(), "timeout": timeout, "error": error}
            more["may_fail"] = [*may_fail, *["DEADLINE_EXCEEDED"] * (timeout < LONG_TIMEOUT)]
            self.journal.write(
                "call", round_of(id), id=id, worker=self.worker, effect=effect, **more
            )

    @contextlib.contextmanager
    def _rebinding(self, name):
        try:
            yield
        except podlink.Error as error:
            if error.code == podlink.Code.FAILED_PRECONDITION:
                self.peer.open_cache(name, LONG_TIMEOUT)
            raise

    @contextlib.contextmanager
    def _destination(self, work, id):
        """Poisoned blocks, which nothing may have touched since the last pull ended."""
        cache, numbers = self.caches[work], slot_blocks(0, id)
        if not all(np.all(tensor[: self.poisoned[work]] == POISON) for tensor in cache.tensors):
            self.journal.write("trouble", round_of(id), text=f"a write passed the fence: {id}")
        try:
            yield cache, numbers
        finally:
            poison(cache, numbers)
            self.poisoned[work] = len(numbers)

    def pull(self, id, timeout):
        with self._rebinding("weights"), self._destination("pull", id) as into:
            with self._call(id, timeout, size_of_blocks(id)) as call:
                self.peer.pull("weights", contents.blocks(id), *into, timeout).wait()
                call |= pulled(id, *into)

    def push(self, id, timeout):
        cache, numbers = self.caches["push"], slot_blocks(0, id)
        slot = (
            self.trainer.rank * SLOTS + self.trainer.incarnation % 2 * SLOTS // 2 + next(self.slots)
        )
        fill(cache, numbers, id)
        with self._rebinding("inbox"), self._call(id, timeout, size_of_blocks(id), "tagged"):
            self.peer.push(cache, numbers, "inbox", slot_blocks(slot, id), timeout, tag=id).wait()
        with self._rebinding("inbox"), self._call(id, LONG_TIMEOUT, bytes_in_blocks(1)) as call:
            stored = self.peer.call("inspect", slot, id, timeout=LONG_TIMEOUT)
            # It fails if the worker has restarted, whose blocks would say nothing of the push.
            self.peer.pull("inbox", [0], cache, [0], LONG_TIMEOUT).wait()
            call |= {"form": "blocks", "name": id, "digest": stored}

    def hold(self, id, timeout):
        """The time-out is the lease, which then races with the pull."""
        with self._call(id, LONG_TIMEOUT, 0, "held"):
            self.peer.call("prefill", id, timeout, timeout=LONG_TIMEOUT)
        may_fail = ["ABORTED"] * (timeout < LONG_TIMEOUT)
        with self._destination("hold", id) as into:
            with self._call(id, LONG_TIMEOUT, size_of_blocks(id), "pulled", may_fail) as call:
                self.peer.pull_held(id, *into, LONG_TIMEOUT).wait()
                call |= pulled(id, *into)

    def step(self, id, timeout):
        nbytes = len(payload(id)) + len(payload(f"{id}/result"))
        try:
            with self._call(id, timeout, nbytes, "run") as call:
                feeds = {"i": id, "x": payload(id)}
                result = self.master.run_step(self.session, feeds, ["y"], timeout=timeout)
                call |= received(f"{id}/result", result["y"])
        except podlink.Error as error:
            if error.code != podlink.Code.DEADLINE_EXCEEDED:
                self._open_session()
            raise

    def compile(self, id, timeout):
        def compile_it():
            self.journal.write("effect", round_of(id), what="compiled", id=id)
            time.sleep(0.005)
            return payload(id)

        # A compiler that gave up on handing its program in would make a second compilation right.
        with self._call(id, LONG_TIMEOUT, len(payload(id)), "compiled") as call:
            call |= received(id, self.pod.compile_if_absent(id, compile_it, LONG_TIMEOUT))

    def abandon(self, round, work, rate):
        """Makes a burst of large calls that time out, and then one that must get through."""
        numbers, each = range(MOST_BLOCKS), bytes_in_blocks(MOST_BLOCKS)
        peer, cache = self.peer, self.scratch
        call = {
            "pull": lambda timeout: peer.pull("weights", numbers, cache, numbers, timeout).wait(),
            "push": lambda timeout: peer.push(cache, numbers, "sink", numbers, timeout).wait(),
            "step": lambda timeout: peer.call("length", contents.NOISE[:each], timeout=timeout),
        }[work]

        def journalled(timeout, nbytes):
            id = f"{round}/{self.fabric}/burst/{work}"
            with contextlib.suppress(podlink.Error), self._call(id, timeout, nbytes):
                call(timeout)

        burst = {"fabric": self.fabric, "worker": self.worker, "each": each, "rate": rate}
        together = threading.Barrier(BURST, lambda: burst.update(start=time.monotonic()))

        def give_up(_):
            together.wait()
            journalled(BURST_TIMEOUT, 0)  # the burst's entry accounts for its bytes

        with concurrent.futures.ThreadPoolExecutor(BURST) as threads:
            list(threads.map(give_up, range(BURST)))
            self.journal.write("abandoned", round, end=time.monotonic(), **burst)
        journalled(LONG_TIMEOUT, each)
