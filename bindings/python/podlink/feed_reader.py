"""Reads a feed or a pass: the iterator, its warnings, and waits that an interrupt cannot harm."""

import contextlib
import ctypes
import functools
import itertools
import operator
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from ctypes import POINTER, c_char_p, c_int64
from typing import Any, TypeVar

from podlink._batch.decoding import decode_list
from podlink._batch.encoding import CBatchList
from podlink._ffi.blocking import Draining, micros, timed_out, watch
from podlink._ffi.handle import CBytes, Handle, Resource, fetch_json, owning
from podlink._ffi.native import HANDLE, function, invalid, library, per_library, text
from podlink.errors import Code, Error

_T = TypeVar("_T")
_Self = TypeVar("_Self", bound="Batches")

_peek = function(
    "PodlinkReaderPeek", HANDLE, c_int64, HANDLE, POINTER(CBatchList), POINTER(c_int64)
)
_reader_stats = function("PodlinkReaderStats", HANDLE, POINTER(CBytes))


@per_library
def _take() -> Any:
    """PodlinkReaderTake, which runs for every batch: it keeps the GIL and converts nothing."""
    return ctypes.PyDLL("", handle=library()._handle).PodlinkReaderTake


def wait_for_result(call: Callable[[int, int], _T], timeout: float | None) -> _T:
    """Runs call(timeout_us, cancellation), which loses nothing if it is interrupted."""
    results: list[_T] = []
    expiry = ""

    def attempt(timeout_us: int, cancellation: int) -> bool:
        nonlocal expiry
        try:
            results.append(call(timeout_us, cancellation))
        except Error as error:
            if not timed_out(error):
                raise
            expiry = error.message
        return bool(results)

    if not watch(attempt, timeout):
        raise Error(Code.DEADLINE_EXCEEDED, expiry)
    return results.pop()


def seconds_to(deadline: float | None) -> float | None:
    if deadline is None:
        return None
    return min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)


def encode_addresses(addresses: str | Iterable[str]) -> "ctypes.Array[c_char_p]":
    if isinstance(addresses, (str, bytes)) or not isinstance(addresses, Iterable):
        addresses = [addresses]
    encoded = [text(address, "an address") for address in addresses]
    return (c_char_p * len(encoded))(*encoded)


def connect_micros(connect_timeout: float | None) -> int:
    if not (result := micros(connect_timeout, "connect_timeout")):
        raise invalid("connect_timeout must be above 0, or None to wait for ever")
    return result


def _peek_batches(reader: Handle, timeout_us: int, cancellation: int) -> tuple[list[Any], int]:
    """The next batches, which are not yet taken, and how often a worker has been lost."""
    batches, losses = CBatchList(), c_int64()
    finalizer = owning(batches)  # it comes first, in case an interrupt follows the call
    _peek(reader, timeout_us, cancellation, batches, losses)
    return decode_list(batches, finalizer) if batches.count else [], losses.value


def _taking(reader: Handle, peeked: list[Any]) -> Iterator[Any]:
    """Takes each batch as it is asked for, and stops at one that has gone to another reader.

    No bytecode runs between taking a batch and yielding it, so no thread or signal comes between.
    """
    arguments = (HANDLE.from_param(reader.value), None)
    codes = itertools.starmap(_take(), itertools.repeat(arguments, len(peeked)))
    return map(peeked.pop, itertools.takewhile(operator.not_, codes))  # OK is 0, the first index


class WorkerLostWarning(RuntimeWarning):
    """A reader has lost a worker, and carries on with the others."""


class FinishedFeedWarning(RuntimeWarning):
    """A feed was read again after its end, and had no batches."""


def _warn_of_reread(message: str) -> None:
    warnings.warn(message, FinishedFeedWarning, stacklevel=6)


class WithStats(Draining):
    """An object whose statistics can still be read once it is closed."""

    _fetch_stats: Callable[..., None]
    _last_stats: dict[str, Any] | None = None

    def stats(self) -> dict[str, Any]:
        """The object's counters, in a dict that json.dumps accepts."""
        return self._last_stats or fetch_json(self._fetch_stats, self._handle)

    def close(self) -> None:
        with contextlib.suppress(Error):  # closed already, or in a forked child
            self._last_stats = self.stats()
        super().close()


class Losses:
    """How many lost workers the user has been warned of."""

    count = 0


class Batches(WithStats):
    """An iterator over a PodlinkReader. Several threads may share it."""

    _kind: str
    _users_stack_level = 5  # as seen from _warn_of_losses
    _fetch_stats = staticmethod(_reader_stats)

    def __init__(self, node: Resource, name: str, handle: Handle, timeout: float | None) -> None:
        self._node = node
        self._name = name
        self._handle = handle
        self._timeout = timeout
        self._refilling = threading.RLock()
        self._refills = 0
        self._ready: Iterator[Any] = iter(())
        self._losses = Losses()
        # For adapters. A batch is converted before it is taken, so that an exception loses none.
        self._convert: Callable[[Any], Any] | None = None

    def __iter__(self: _Self) -> _Self:
        return self

    def __next__(self) -> Any:
        # Nothing is called between taking a batch and returning it. Python runs signal handlers
        # at calls, and an exception from one would lose the batch.
        for batch in self._ready:
            return batch
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        while True:
            self._refill(deadline)
            for batch in self._ready:
                return batch

    def _refill(self, deadline: float | None) -> None:
        """Peeks at new batches, unless another thread does so first."""
        refills = self._refills
        try:
            left = seconds_to(deadline)
            if not self._refilling.acquire(timeout=-1 if left is None else left):
                raise Error(
                    Code.DEADLINE_EXCEEDED,
                    f"wait for a batch of {self._kind} {self._name!r}: the deadline passed",
                )
            if self._refills == refills:
                self._peek_next(seconds_to(deadline))
        finally:
            # Only the lock knows whether it was taken before a handler's exception.
            try:  # noqa: SIM105 (suppress() would run handlers before the release)
                self._refilling.release()
            except RuntimeError:
                pass

    def _peek_next(self, timeout: float | None) -> None:
        ended, losses = self._peek(timeout)
        if losses > self._losses.count:
            self._warn_of_losses()
        if ended:
            self._check_end()
            raise StopIteration

    def _peek(self, timeout: float | None) -> tuple[bool, int]:
        """Returns whether it has ended, and how often a worker has been lost."""
        refills, self._ready = self._refills, iter(())
        peeked, losses = wait_for_result(functools.partial(_peek_batches, self._handle), timeout)
        ended = not peeked
        taking = _taking(
            self._handle, list(map(self._convert, peeked)) if self._convert else peeked
        )
        if self._refills == refills:  # or a signal handler has read from this reader meanwhile
            self._ready, self._refills = taking, refills + 1
        return ended, losses

    def _check_end(self) -> None:
        """Runs whenever the end is found."""

    def _warn_of_losses(self) -> None:
        stats = self.stats()
        new, self._losses.count = stats["losses"] - self._losses.count, stats["losses"]
        for loss in stats["last_losses"][-new:]:
            warnings.warn(loss, WorkerLostWarning, stacklevel=self._users_stack_level)

    def close(self) -> None:
        """Gives back the batches that were not returned. Closing again does nothing."""
        super().close()
        self._ready = iter(())


class Reader(Batches):
    """An iterator over a feed, from Node.read. Several threads may share it.

    Closing it, or dropping it as `break` does in `for batch in node.read(...)`, gives back the
    batches that it has not returned. Those that it has stay valid, and may be written to.
    """

    _kind = "feed"

    def __init__(self, node: Resource, name: str, handle: Handle, timeout: float | None) -> None:
        super().__init__(node, name, handle, timeout)
        self._ended_on: int | None = None  # the thread that saw the end first
        self._resumed = False  # iter() was called again in mid-stream, as islice() does
        self._on_reread: Callable[[str], None] = _warn_of_reread

    def __iter__(self) -> "Reader":
        if self._ended_on != threading.get_ident():
            self._resumed = self._refills > 0
        elif self._resumed:
            self._resumed = False  # a loop over islice() stops at its first empty piece
        else:
            message = f"read feed {self._name!r}: this reader has ended, and has no more batches"
            warnings.warn(message, FinishedFeedWarning, stacklevel=2)
        return self

    def _check_end(self) -> None:
        if self._ended_on is not None:
            return
        if again := [worker["address"] for worker in self.stats()["workers"] if worker["reread"]]:
            self._on_reread(
                f"read feed {self._name!r}: this node had read it to its end at"
                f" {', '.join(again)}, and no new feed of that name has come, so it had no batches"
            )
        self._ended_on = threading.get_ident()

    @property
    def name(self) -> str:
        return self._name

    @property
    def missed(self) -> int:
        """How many batches left a cross-trainer cache before this trainer came to them."""
        return int(self.stats()["missed"])

    def __repr__(self) -> str:
        return f"<podlink.Reader {self.name!r}{', closed' * self.closed}>"
