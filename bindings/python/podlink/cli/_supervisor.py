"""`podlink serve --processes`: keeps several workers of a data set running behind one address."""

import argparse
import contextlib
import ctypes
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import time
from typing import Any

from podlink._ffi.native import invalid
from podlink.cli import _dataset_worker
from podlink.cli._dataset_worker import Offer, Terminated
from podlink.cli._options import open_node
from podlink.cli._output import printable
from podlink.errors import Code, Error
from podlink.node import Node

MAX_FAILED_STARTS = 5  # in a row, of one worker

_CHILD = (
    "import sys; sys.path[:] = sys.argv[3:]; import podlink.cli._supervisor as m; m.run_child()"
)
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.05
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0  # before a restart; it doubles while workers die young
_YOUNG_SECONDS = 10.0
_EXIT_SECONDS = 5.0  # what a worker gets beyond the time to drain


def _say(news: str) -> None:
    with contextlib.suppress(OSError):  # the workers matter more than a log that nobody reads
        print(f"podlink serve: {printable(news)}", file=sys.stderr)


class _Child:
    """One worker process. It gets the arguments through a socket, and answers once there."""

    def __init__(self, settings: bytes) -> None:
        self.started = time.monotonic()
        self.offer: Offer | None = None
        self.failure: Error | None = None
        self._unsent, self._answer = settings, b""
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            words = [str(theirs.fileno()), str(os.getpid()), *sys.path]
            # In a session of its own it does not hear Ctrl-C, and can be ended with its children.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CHILD, *words],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid

    def converse(self) -> None:
        """Sends and receives what it can without waiting, until there is an offer or a failure."""
        if self.offer or self.failure:
            return
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while self._unsent:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
            while received := self._socket.recv(1 << 16):
                self._answer += received
        if self._answer.endswith(b"\n"):
            code, content = json.loads(self._answer)
            if code == Code.OK:
                self.offer = Offer(**content)
            else:
                self.failure = Error(code, content)

    def has_exited(self) -> bool:
        """It is not reaped yet, so that the id of its group cannot pass to another process."""
        return bool(os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def terminate(self) -> None:
        os.kill(self.pid, signal.SIGTERM)

    def end(self) -> str:
        """Kills what is left of it and of its own children, and says how it ended."""
        os.killpg(self.pid, signal.SIGKILL)
        self._socket.close()
        code = self._process.wait()
        return f"exited with code {code}" if code >= 0 else f"died ({signal.strsignal(-code)})"


@dataclasses.dataclass
class _Slot:
    """The place of one worker, across its restarts."""

    child: _Child | None = None
    due: float = 0.0  # when to start the next
    pause: float = 0.0
    failed_starts: int = 0


class _Supervisor:
    def __init__(self, node: Node, arguments: argparse.Namespace) -> None:
        self._node, self._name = node, arguments.name
        self._slots = [_Slot() for _ in range(arguments.processes)]
        self._settings = _settings(arguments, node.address)
        self._offer: Offer | None = None  # the first worker's, which all must match
        self._ports: list[int] = []
        self._announced = False

    def _children(self) -> list[_Child]:
        return [slot.child for slot in self._slots if slot.child]

    def step(self) -> None:
        for slot in list(self._slots):
            if slot.child:
                self._check(slot, slot.child)
            elif time.monotonic() >= slot.due:
                try:
                    slot.child = _Child(self._settings)
                except OSError as error:
                    self._note_failed_start(slot, Error(Code.RESOURCE_EXHAUSTED, str(error)))
        offers = [child.offer for child in self._children() if child.offer]
        if (ports := [int(offer.address.rpartition(":")[2]) for offer in offers]) != self._ports:
            self._node.delegate_dataset(self._name, ports)
            self._ports = ports
        if not self._announced and len(offers) == len(self._slots):
            self._announced = True
            description = f"{offers[0].description}, in {len(offers)} processes"
            Offer(self._node.address, description, offers[0].version).announce(self._name)

    def _check(self, slot: _Slot, child: _Child) -> None:
        exited = child.has_exited()  # first, so that its last words are heard
        child.converse()
        failure = child.failure or self._mismatch(child.offer)
        if not (exited or failure):
            return
        slot.child = None
        ending = f"worker process {child.pid} {child.end()}"
        if failure or not child.offer:
            failure = failure or Error(Code.UNAVAILABLE, f"{ending} while it started")
            self._note_failed_start(slot, failure)
            return
        _say(f"{ending}; starting another")
        slot.failed_starts = 0
        if time.monotonic() - child.started > _YOUNG_SECONDS:
            slot.pause = 0.0
        self._schedule(slot)

    def _mismatch(self, offer: Offer | None) -> Error | None:
        self._offer = first = self._offer or offer
        if not (offer and first) or offer.version == first.version:
            return None
        return Error(
            Code.FAILED_PRECONDITION,
            f"the files have changed: they were {first.version!r}, and are {offer.version!r}",
        )

    def _schedule(self, slot: _Slot) -> None:
        slot.due = time.monotonic() + slot.pause
        slot.pause = min(max(_FIRST_PAUSE, 2 * slot.pause), _LONGEST_PAUSE)

    def _note_failed_start(self, slot: _Slot, failure: Error) -> None:
        if not self._announced:
            raise failure
        slot.failed_starts += 1
        if slot.failed_starts < MAX_FAILED_STARTS:
            _say(f"a worker cannot start, and is tried again: {failure}")
            self._schedule(slot)
            return
        self._slots = [other for other in self._slots if other is not slot]
        verdict = f"a worker failed to start {MAX_FAILED_STARTS} times"
        if not self._slots:
            raise Error(Code.UNAVAILABLE, f"{verdict}, and none is left: {failure}")
        _say(f"{verdict}, which leaves {len(self._slots)}: {failure}")

    def drain(self, seconds: float) -> None:
        for child in self._children():
            child.terminate()
        deadline = time.monotonic() + seconds + _EXIT_SECONDS
        while not all(map(_Child.has_exited, self._children())) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        for child in self._children():
            child.end()


def _settings(arguments: argparse.Namespace, address: str) -> bytes:
    """The workers' arguments. A command line would show the secret to every user."""
    secret = arguments.secret_file
    own = {"listen": f"{address.rpartition(':')[0]}:0", "secret_file": secret and secret.hex()}
    return json.dumps({**vars(arguments), **own}).encode() + b"\n"


def run(arguments: argparse.Namespace) -> None:
    """Serves until SIGTERM, and then drains."""
    if arguments.fabric == "hccl":
        raise invalid("--processes does not work with --fabric hccl; run a worker for each device")
    with (
        open_node(arguments, "127.0.0.1:0") as node,
        contextlib.closing(_Supervisor(node, arguments)) as supervisor,
    ):
        with contextlib.suppress(Terminated):
            while True:
                supervisor.step()
                time.sleep(_POLL_SECONDS)
        supervisor.drain(_dataset_worker.drain_seconds(arguments))


def run_child() -> None:
    descriptor, parent = map(int, sys.argv[1:3])
    # The kernel does this even to a worker that is frozen, or stuck with the GIL.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        return
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with socket.socket(fileno=descriptor) as line, _dataset_worker.ending_at_sigterm():

        def answer(code: Code, content: Any) -> None:
            line.sendall(json.dumps([code, content]).encode() + b"\n")

        line.set_inheritable(False)
        with line.makefile("rb") as lines:
            arguments = argparse.Namespace(**json.loads(lines.readline()))
        arguments.secret_file = arguments.secret_file and bytes.fromhex(arguments.secret_file)
        try:
            _dataset_worker.run(arguments, lambda offer: answer(Code.OK, dataclasses.asdict(offer)))
        except Error as error:
            answer(error.code, error.message)
