"""Asks workers for batches: on the trainer's thread, or ahead of it on others."""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from podlink._batch.kinds import objects
from podlink._ffi.threads import Thread, unblock_signals
from podlink._pass import put_keys
from podlink.datasets import Dataset
from podlink.errors import Code, Error

# What a worker answers. The batch comes last.
Message = tuple[Any, ...]


class Requests:
    """A pass that is given its keys, where Dataset.read would draw them when it saw fit."""

    def __init__(self, reader: Dataset, *, of_splits: bool, own_workers: bool) -> None:
        self._pass, self._timeout, self._of_splits = iter(reader), reader._timeout, of_splits
        self._unsent: list[tuple[int, Any]] = []
        self._added, self._own_workers = 0, own_workers

    def add(self, key: Any) -> None:
        self._unsent.append((self._added, key))
        self._added += 1

    def _send(self, unsent: list[tuple[int, Any]], timeout: float | None) -> None:
        keys = [key for _, key in unsent]
        put_keys(self._pass._handle, unsent[0][0], keys, self._of_splits, timeout)

    def send_soon(self) -> None:
        """Sends the keys once there is a worker, so that it is busy before the first next()."""

        def send(unsent: list[tuple[int, Any]]) -> None:
            with contextlib.suppress(Error):  # next() sends them again, and reports
                self._send(unsent, None)

        if self._unsent:
            Thread("keys", send, self._unsent.copy()).start()

    def __iter__(self) -> "Requests":
        return self

    def __next__(self) -> Message:
        if self._unsent:
            self._send(self._unsent, self._timeout)
            self._unsent.clear()
        before = objects.reading.set(self._own_workers)
        try:
            message: Message = next(self._pass)
        finally:
            objects.reading.reset(before)
        return message

    def close(self) -> None:
        self._pass._handle.close()


class InTurn:
    """One message from each source in turn. Unlike a generator, it goes on after an exception."""

    def __init__(self, sources: list[Iterator[Message]]) -> None:
        self._sources = sources

    def __iter__(self) -> "InTurn":
        return self

    def __next__(self) -> Message:
        while self._sources:
            for message in self._sources[0]:
                self._sources.append(self._sources.pop(0))
                return message
            del self._sources[0]
        raise StopIteration


class Numbered:
    """Requests for single batches, whose answers begin with the numbers that they were given."""

    def __init__(self, requests: Requests) -> None:
        self._requests = requests
        self.owed: collections.deque[int] = collections.deque()

    def add(self, numbered: tuple[int, Any]) -> None:
        self._requests.add(numbered[1])
        self.owed.append(numbered[0])

    def __iter__(self) -> "Numbered":
        return self

    def __next__(self) -> Message:
        message = next(self._requests)
        return self.owed.popleft(), *message


def answers(asked: Numbered, keys: "queue.SimpleQueue[Any]", most: int) -> Iterator[Message]:
    """Asks for up to `most` of the keys at a time, until one is None. It is a lane for Ahead."""
    while True:
        while not asked.owed or (len(asked.owed) < most and not keys.empty()):
            if (key := keys.get()) is None:
                keys.put(None)  # for the other lanes
                return
            asked.add(key)
        yield next(asked)


class Ahead:
    """Reads each lane on a thread, up to `depth` messages ahead, and gives them as they come."""

    def __init__(self, lanes: list[Iterator[Message]], depth: int, timeout: float | None) -> None:
        self._timeout, self._running = timeout, len(lanes)
        self._rooms = [threading.Semaphore(depth) for _ in lanes]
        self._arrived: queue.SimpleQueue[tuple[threading.Semaphore, Any]] = queue.SimpleQueue()
        self._failure: BaseException | None = None
        for lane, room in zip(lanes, self._rooms, strict=True):
            Thread("loader", self._read, lane, room).start()

    def _read(self, lane: Iterator[Message], room: threading.Semaphore) -> None:
        unblock_signals()
        try:
            while room.acquire() and self._failure is None:
                self._arrived.put((room, next(lane)))
        except Exception as end:
            self._arrived.put((room, end))

    def __iter__(self) -> "Ahead":
        return self

    def __next__(self) -> Message:
        while self._running and self._failure is None:
            try:
                room, message = self._arrived.get(timeout=self._timeout)
            except queue.Empty:
                raise Error(Code.DEADLINE_EXCEEDED, "no batch has come") from None
            if isinstance(message, tuple):
                room.release()
                return message
            if isinstance(message, StopIteration):
                self._running -= 1
            else:
                self._failure = message
        raise self._failure or StopIteration

    def close(self) -> None:
        self._failure = Error(Code.CANCELLED, "the pass is closed")
        for room in self._rooms:
            room.release()


def converted(lane: Iterator[Message], convert: Callable[[Any], Any]) -> Iterator[Message]:
    return map(lambda message: (*message[:-1], convert(message[-1])), lane)  # noqa: C417
