"""The workers and trainers of a soak. Each has a node on each fabric, and keeps a journal."""

import contextlib
import dataclasses
import faulthandler
import itertools
import logging
import queue
import random
import signal
import threading
import time
import traceback
import warnings

import contents
import numpy as np
from contents import BLOCK_BYTES, MOST_BLOCKS, TENSORS, WEIGHTS, digest, digest_blocks, payload
from ledger import Journal
from processes import PATIENCE, eventually

import podlink

FABRICS = ("tcp", "shm")
MODES = {
    "first-come": {},
    "coordinated": {"consumers": 2},
    "cross-trainer": {"cache_bytes": 4 << 20},
}
CALLS = ("pull", "push", "hold", "step", "compile")
WORK = list(itertools.product(FABRICS, [*MODES, *CALLS]))

# A slot has room for any one transfer. A push that was not fenced may land late, so they rotate.
SLOTS = 16
PATIENT = 30.0
POISON = 0xEE


@dataclasses.dataclass
class Setting:
    """What all processes share. The last two are in shared memory."""

    seed: int
    directory: str
    secret: str
    peer_timeout: float
    last_ended: object  # the latest round that has been told to end
    progress: object  # successes, for each of WORK


def round_of(id):
    return int(id.partition("/")[0])


def slot_blocks(slot, id):
    return range(slot * MOST_BLOCKS, slot * MOST_BLOCKS + len(contents.blocks(id)))


def slotted_cache(node, name, slots):
    return node.allocate_cache(name, TENSORS, (slots * MOST_BLOCKS, BLOCK_BYTES), "uint8")


def fill(cache, numbers, id):
    for tensor, weights in zip(cache.tensors, WEIGHTS, strict=True):
        tensor[numbers.start : numbers.stop] = weights[contents.blocks(id)]


def poison(cache, numbers):
    for tensor in cache.tensors:
        tensor[numbers.start : numbers.stop] = POISON


def received(name, data):
    return {"form": "payload", "name": name, "digest": digest(data)}


class Actor:
    def __init__(self, setting, who, listen):
        faulthandler.register(signal.SIGUSR1)
        self.setting, self.who, self.round = setting, who, 0
        self.journal = Journal(setting.directory, who)
        logging.getLogger("podlink").setLevel(logging.DEBUG)
        logging.getLogger("podlink").addFilter(
            lambda record: self.journal.write("log", self.round, text=record.getMessage())
        )
        options = {"peer_timeout": setting.peer_timeout, "checksums": True}
        self.nodes = {
            fabric: podlink.Node(listen, fabric, setting.secret, **options) for fabric in FABRICS
        }

    def in_thread(self, work, *arguments):
        def run():
            try:
                work(*arguments)
            except Exception:
                self.journal.write("trouble", self.round, text=traceback.format_exc())

        thread = threading.Thread(target=run, name=f"{work.__name__}{arguments}", daemon=True)
        thread.start()
        return thread

    def has_ended(self, round):
        return self.setting.last_ended.value >= round

    def stats(self):
        return {fabric: node.stats() for fabric, node in self.nodes.items()}


class Worker(Actor):
    """Serves feeds, caches, a master and a pod."""

    def __init__(self, setting, who):
        super().__init__(setting, who, "127.0.0.1:0")
        self.feeds, self.holds = [], {}
        for node in self.nodes.values():
            self._serve_caches(node)
            node.serve_master(podlink.Master({"f": self._step}))
            node.host_pod([1, 1], cache_bytes=128 << 20)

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
        eventually(lambda: not self.holds, "the holds to end")

    def _batches(self, feed, round):
        for index in itertools.count():
            if self.has_ended(round):
                return
            if index % 6 == 5:
                time.sleep(0.3)
            self.journal.write("made", round, feed=feed, index=index)
            yield self.who, index, payload(f"{feed}/{self.who}/{index}")

    def _effect(self, what, id, **more):
        self.journal.write("effect", round_of(id), what=what, id=id, **more)

    def _step(self, id, data):
        self._effect("run", id, **received(id, data))
        return payload(f"{id}/result")

    def _serve_caches(self, node):
        # Peers on this host map an allocated cache, and read a registered one out of the process.
        if self.who.startswith("worker0"):
            weights = node.allocate_cache("weights", TENSORS, WEIGHTS.shape[1:], "uint8")
            for tensor, values in zip(weights.tensors, WEIGHTS, strict=True):
                tensor[:] = values
        else:
            node.register_cache("weights", list(WEIGHTS))
        inbox, held = slotted_cache(node, "inbox", 2 * SLOTS), slotted_cache(node, "held", SLOTS)
        free = queue.LifoQueue()  # the block that was released last is reused first
        for slot in range(SLOTS):
            free.put(slot)

        def prefill(key, lease):
            slot = free.get(timeout=PATIENT)
            fill(held, slot_blocks(slot, key), key)
            self._effect("held", key)
            self.holds[key] = node, slot
            node.hold(key, held, slot_blocks(slot, key), lease)

        def take_events():
            while event := node.next_cache_event():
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
        self.in_thread(take_events)


class Trainer(Actor):
    """Reads every feed and makes every kind of call, each on a thread of its own."""

    def __init__(self, setting, who, addresses):
        super().__init__(setting, who, None)
        warnings.simplefilter("ignore", podlink.WorkerLostWarning)
        self.rank, self.life = map(int, who.removeprefix("trainer").split("."))
        self.addresses, self.threads = addresses, []
        self.clients = {
            fabric: [Client(self, fabric, worker) for worker in range(len(addresses[fabric]))]
            for fabric in FABRICS
        }

    def begin(self, round, restarted=False):
        self.round = round
        for fabric, work in WORK:
            if work in CALLS:
                self.threads.append(self.in_thread(self._keep_calling, round, fabric, work))
            elif not (restarted and work == "coordinated"):
                self.threads.append(self.in_thread(self._read, round, fabric, work))

    def finish(self):
        while self.threads:
            self.threads.pop().join()

    def recover(self):
        """Replaces what a lost peer took with it, so that the next round owes no error."""
        for clients in self.clients.values():
            for client in clients:
                until_it_works(client.bind)

    def cut(self, fabric, worker):
        self.clients[fabric][worker].peer.reconnect()

    def is_up(self, fabric, worker):
        return self.clients[fabric][worker].peer.stats()["state"] == "up"

    def _succeeded(self, fabric, work):
        self.setting.progress[WORK.index((fabric, work))] += 1

    def _read(self, round, fabric, mode):
        feed, slow, error = f"{round}/{fabric}/{mode}", self.rank == 0, None
        options = {
            "coordinated": {"consumer": self.rank},
            "cross-trainer": {"trainer": f"trainer{self.rank}"},
        }.get(mode, {})
        node, workers = self.nodes[fabric], self.addresses[fabric]
        self.journal.write("opened", round, feed=feed, slow=slow)
        with node.read(
            feed, workers, timeout=PATIENT, connect_timeout=PATIENT, **options
        ) as reader:
            try:
                for worker, index, data in reader:
                    got = received(f"{feed}/{worker}/{index}", data)
                    self.journal.write("got", round, feed=feed, worker=worker, index=index, **got)
                    self._succeeded(fabric, mode)
                    data[:] = POISON  # which nobody else may see
                    if slow:
                        time.sleep(0.004)
            except podlink.Error as failure:
                error = described(failure)
                if failure.code == podlink.Code.DEADLINE_EXCEEDED:
                    raise
        self.journal.write("ended", round, feed=feed, error=error, missed=reader.missed)

    def _keep_calling(self, round, fabric, work):
        rng = random.Random(f"{self.setting.seed}/{round}/{self.who}/{fabric}/{work}")
        for number in itertools.count():
            if self.has_ended(round):
                return
            client = self.clients[fabric][number % len(self.clients[fabric])]
            # Both trainers compile the same keys.
            id = f"{round}/{fabric}/{work}/{'' if work == 'compile' else self.who}/{number}"
            timeout = rng.uniform(0.0002, 0.02) if rng.random() < 0.2 else PATIENT
            with contextlib.suppress(podlink.Error):  # the journal has it
                getattr(client, work)(id, timeout)
                self._succeeded(fabric, work)
            time.sleep(rng.uniform(0, 0.3))


def described(error):
    return f"{error.code.name}: {error}"


def until_it_works(work):
    deadline = time.monotonic() + PATIENCE / 2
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
        node, address = trainer.nodes[fabric], trainer.addresses[fabric][worker]
        # A bit that is flipped in a link's very first handshake may be an error.
        self.peer = until_it_works(lambda: node.link(address, PATIENT))
        self.master = node.connect_master(address, PATIENT)
        self.pod = node.join_pod(address, PATIENT, cache_bytes=1 << 20)
        self.caches = {work: slotted_cache(node, None, 1) for work in ("pull", "push", "hold")}
        self.poisoned = dict.fromkeys(self.caches, 0)
        self.slots = itertools.cycle(range(SLOTS // 2))
        self.bind()

    def bind(self):
        for name in ("weights", "inbox"):
            self.peer.open_cache(name, PATIENT)
        self._open_session()

    def _open_session(self):
        self.session = self.master.create_session("input i\ninput x\ny = f(i, x)", timeout=PATIENT)

    @contextlib.contextmanager
    def _call(self, id, timeout, effect=None, may_fail=()):
        """Writes down the call that its body makes, with what the body adds to the dict."""
        more, error, start = {}, None, time.monotonic()
        try:
            yield more
        except podlink.Error as failure:
            error = described(failure)
            raise
        finally:
            more |= {"start": start, "end": time.monotonic(), "timeout": timeout, "error": error}
            more["may_fail"] = [*may_fail, *["DEADLINE_EXCEEDED"] * (timeout < PATIENT)]
            self.journal.write(
                "call", round_of(id), id=id, worker=self.worker, effect=effect, **more
            )

    @contextlib.contextmanager
    def _rebinding(self, name):
        try:
            yield
        except podlink.Error as error:
            if error.code == podlink.Code.FAILED_PRECONDITION:
                self.peer.open_cache(name, PATIENT)
            raise

    def _fetch(self, work, id, start):
        """Pulls into poisoned blocks, which nothing may have touched since the last pull ended."""
        cache, numbers = self.caches[work], slot_blocks(0, id)
        if not all(np.all(tensor[: self.poisoned[work]] == POISON) for tensor in cache.tensors):
            self.journal.write("trouble", round_of(id), text=f"a write passed the fence: {id}")
        try:
            start(cache, numbers).wait()
            return {"form": "blocks", "name": id, "digest": digest_blocks(cache.tensors, numbers)}
        finally:
            poison(cache, numbers)
            self.poisoned[work] = len(numbers)

    def pull(self, id, timeout):
        def start(cache, numbers):
            return self.peer.pull("weights", contents.blocks(id), cache, numbers, timeout)

        with self._rebinding("weights"), self._call(id, timeout) as call:
            call |= self._fetch("pull", id, start)

    def push(self, id, timeout):
        cache, numbers = self.caches["push"], slot_blocks(0, id)
        slot = self.trainer.rank * SLOTS + self.trainer.life % 2 * SLOTS // 2 + next(self.slots)
        fill(cache, numbers, id)
        with self._rebinding("inbox"), self._call(id, timeout, "tagged"):
            self.peer.push(cache, numbers, "inbox", slot_blocks(slot, id), timeout, tag=id).wait()
        with self._rebinding("inbox"), self._call(id, PATIENT) as call:
            stored = self.peer.call("inspect", slot, id, timeout=PATIENT)
            # It fails if the worker has restarted, whose blocks would say nothing of the push.
            self.peer.pull("inbox", [0], cache, [0], PATIENT).wait()
            call |= {"form": "blocks", "name": id, "digest": stored}

    def hold(self, id, timeout):
        """The time-out is the lease, which then races with the pull."""

        def start(cache, numbers):
            return self.peer.pull_held(id, cache, numbers, PATIENT)

        with self._call(id, PATIENT, "held"):
            self.peer.call("prefill", id, timeout, timeout=PATIENT)
        with self._call(id, PATIENT, "pulled", ["ABORTED"] * (timeout < PATIENT)) as call:
            call |= self._fetch("hold", id, start)

    def step(self, id, timeout):
        try:
            with self._call(id, timeout, "run") as call:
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
        with self._call(id, PATIENT, "compiled") as call:
            call |= received(id, self.pod.compile_if_absent(id, compile_it, PATIENT))
