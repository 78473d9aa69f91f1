"""Feeds: batches served by workers and read by trainers."""

import contextlib
import ctypes
import functools
import itertools
import operator
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_uint64
from typing import Any, TypeVar

from podlink._batch.decoding import decode_list
from podlink._batch.encoding import CBatch, CBatchList
from podlink._batch.uploading import Allocator, Upload
from podlink._ffi.blocking import Draining, micros, timed_out, watch
from podlink._ffi.handle import CBytes, Handle, Resource, fetch_json, owning
from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import HANDLE, Sized, function, integer, invalid, library, text
from podlink._source.pump import Pump
from podlink.errors import Code, Error

_T = TypeVar("_T")

_AHEAD = 4  # how many batches a reader has on its device, or on their way there
_Ids = c_uint64 * _AHEAD


class _ServeOptions(Sized):
    _fields_ = [
        ("consumers", c_int64),
        ("cache_bytes", c_int64),
        ("prefetch_elements", c_int64),
        ("prefetch_bytes", c_int64),
    ]


class _ReadOptions(Sized):
    _fields_ = [
        ("consumer", c_int32),
        ("has_consumer", c_bool),
        ("allow_lost_workers", c_bool),
        ("trainer", c_char_p),
        ("connect_timeout_us", c_int64),
    ]


_serve = function(
    "PodlinkNodeServe", HANDLE, c_char_p, HANDLE, POINTER(_ServeOptions), POINTER(HANDLE)
)
_wait = function("PodlinkFeedWait", HANDLE, c_int32, c_int64, HANDLE)
_close = function("PodlinkFeedClose", HANDLE)
_feed_stats = function("PodlinkFeedStats", HANDLE, POINTER(CBytes))
_read = function(
    "PodlinkNodeRead",
    HANDLE,
    c_char_p,
    POINTER(c_char_p),
    c_size_t,
    POINTER(_ReadOptions),
    POINTER(HANDLE),
)
_peek = function(
    "PodlinkReaderPeek", HANDLE, c_int64, HANDLE, POINTER(CBatchList), POINTER(c_int64)
)
_peek_ahead = function(
    "PodlinkReaderPeekAhead",
    HANDLE,
    c_int64,
    HANDLE,
    POINTER(c_uint64),
    POINTER(c_uint64),
    c_size_t,
    POINTER(CBatchList),
    POINTER(c_int64),
)
_reader_stats = function("PodlinkReaderStats", HANDLE, POINTER(CBytes))


@functools.cache
def _take() -> Any:
    """PodlinkReaderTake, which runs for every batch: it keeps the GIL and converts nothing."""
    return ctypes.PyDLL("", handle=library()._handle).PodlinkReaderTake


@functools.cache
def _take_id() -> Any:
    """PodlinkReaderTakeId, in the same way."""
    return ctypes.PyDLL("", handle=library()._handle).PodlinkReaderTakeId


def _wait_for_result(call: Callable[[int, int], _T], timeout: float | None) -> _T:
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


def _seconds_to(deadline: float | None) -> float | None:
    if deadline is None:
        return None
    return min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)


def _peek_batches(reader: Handle, timeout_us: int, cancellation: int) -> tuple[list[Any], int]:
    """The next batches, which are not yet taken, and how often a worker has been lost."""
    batches, losses = CBatchList(), c_int64()
    _peek(reader, timeout_us, cancellation, batches, losses)
    return decode_list(batches) if batches.count else [], losses.value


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


class _WithStats(Draining):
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


class Feed(_WithStats):
    """A feed that a node serves, from Node.serve. It lasts until it or its node is closed.

    Closing it stops its iterator. Readers that have not seen the end count the worker as lost.
    """

    _fetch_stats = staticmethod(_feed_stats)

    def __init__(self, node: Resource, name: str, handle: Handle, pump: Pump) -> None:
        self._node = node
        self._name = name
        self._handle = handle
        self._pump = pump

    @property
    def name(self) -> str:
        return self._name

    def wait(self, timeout: float | None = None, *, readers: int = 1) -> None:
        """Returns once the feed has been read to its end, so that the worker may exit.

        Pass the number of `readers` if one may start after the others have finished: it would find
        no worker. If the iterator failed, this raises Error once the readers have been told.
        """
        count = integer(readers, "readers", 0, 2**31 - 1)
        try:
            _wait_for_result(functools.partial(_wait, self._handle, count), timeout)
        except Error as error:
            if error.code in (Code.DEADLINE_EXCEEDED, Code.CANCELLED) or is_interrupt(error):
                raise
            raise error from self._pump.failure

    def __repr__(self) -> str:
        return f"<podlink.Feed {self.name!r}{', closed' * self.closed}>"


class Reader(_WithStats):
    """An iterator over a feed, from Node.read. Several threads may share it.

    Closing it, or dropping it as `break` does in `for batch in node.read(...)`, gives back the
    batches that it has not returned. Those that it has stay valid, and may be written to.
    """

    _fetch_stats = staticmethod(_reader_stats)

    def __init__(self, node: Resource, name: str, handle: Handle, timeout: float | None) -> None:
        self._node = node
        self._name = name
        self._handle = handle
        self._timeout = timeout
        self._refilling = threading.RLock()
        self._refills = 0
        self._ready: Iterator[Any] = iter(())
        self._losses = 0
        self._ended_on: int | None = None  # the thread that saw the end first
        self._resumed = False  # iter() was called again in mid-stream, as islice() does
        # For adapters. A batch is converted before it is taken, so that an exception loses none.
        self._convert: Callable[[Any], Any] | None = None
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
            left = _seconds_to(deadline)
            if not self._refilling.acquire(timeout=-1 if left is None else left):
                raise Error(
                    Code.DEADLINE_EXCEEDED,
                    f"wait for a batch of feed {self._name!r}: the deadline passed",
                )
            if self._refills == refills:
                self._peek_next(_seconds_to(deadline))
        finally:
            # Only the lock knows whether it was taken before a handler's exception.
            try:  # noqa: SIM105 (suppress() would run handlers before the release)
                self._refilling.release()
            except RuntimeError:
                pass

    def _peek_next(self, timeout: float | None) -> None:
        ended, losses = self._peek(timeout)
        if losses > self._losses:
            self._warn_of_losses()
        if ended:
            if self._ended_on is None:
                self._check_end()
                self._ended_on = threading.get_ident()
            raise StopIteration

    def _peek(self, timeout: float | None) -> tuple[bool, int]:
        """Returns whether the feed has ended, and how often a worker has been lost."""
        refills, self._ready = self._refills, iter(())
        peeked, losses = _wait_for_result(functools.partial(_peek_batches, self._handle), timeout)
        ended = not peeked
        taking = _taking(
            self._handle, list(map(self._convert, peeked)) if self._convert else peeked
        )
        if self._refills == refills:  # or a signal handler has read from this reader meanwhile
            self._ready, self._refills = taking, refills + 1
        return ended, losses

    def _check_end(self) -> None:
        if again := [worker["address"] for worker in self.stats()["workers"] if worker["reread"]]:
            self._on_reread(
                f"read feed {self._name!r}: this node had read it to its end at"
                f" {', '.join(again)}, and no new feed of that name has come, so it had no batches"
            )

    def _warn_of_losses(self) -> None:
        stats = self.stats()
        new, self._losses = stats["losses"] - self._losses, stats["losses"]
        for loss in stats["last_losses"][-new:]:
            warnings.warn(loss, WorkerLostWarning, stacklevel=5)

    @property
    def name(self) -> str:
        return self._name

    @property
    def missed(self) -> int:
        """How many batches left a cross-trainer cache before this trainer came to them."""
        return int(self.stats()["missed"])

    def close(self) -> None:
        """Gives back the batches that were not returned. Closing again does nothing."""
        super().close()
        self._ready = iter(())

    def __repr__(self) -> str:
        return f"<podlink.Reader {self.name!r}{', closed' * self.closed}>"


class _DeviceReader(Reader):
    """A reader that uploads the batches which are next in line, before it takes them."""

    def __init__(
        self, node: Resource, name: str, handle: Handle, timeout: float | None, allocator: Allocator
    ) -> None:
        super().__init__(node, name, handle, timeout)
        self._allocator = allocator
        self._uploads: dict[int, Upload] = {}  # by the ids of their batches
        self._first = 0
        handle.on_close(self._uploads.clear)

    def __next__(self) -> Any:
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        while True:
            self._refill(deadline)
            for batch in self._taking_first(deadline):
                return batch

    def _peek(self, timeout: float | None) -> tuple[bool, int]:
        known, ids, fresh, losses = (
            _Ids(*list(self._uploads)[:_AHEAD]),
            _Ids(),
            CBatchList(),
            c_int64(),
        )
        finalizer = owning(fresh)

        def peek(timeout_us: int, cancellation: int) -> object:
            _peek_ahead(self._handle, timeout_us, cancellation, known, ids, _AHEAD, fresh, losses)
            return finalizer  # it must outlive this call, which an interrupt may leave running

        _wait_for_result(peek, timeout)
        for gone in self._uploads.keys() - ids:
            self._uploads.pop(gone, None)
        new = [each for each in ids if each and each not in known]
        batches = (CBatch * fresh.count).from_address(fresh.batches or 0)
        for each, batch in zip(new, batches, strict=True):
            try:
                self._uploads[each] = Upload(batch, finalizer, self._allocator)
            except Exception as error:
                if each == ids[0] or is_interrupt(error):
                    raise
                break  # there may be memory for it by its turn
        self._first = ids[0]
        self._refills += 1
        return not ids[0], losses.value

    def _taking_first(self, deadline: float | None) -> Iterator[Any]:
        """Like _taking. It yields nothing if another thread or reader has got the batch."""
        if (upload := self._uploads.get(first := self._first)) is None:
            return iter(())
        try:
            _wait_for_result(upload.wait, _seconds_to(deadline))
        except Error as error:
            if not (timed_out(error) or is_interrupt(error)):
                self._uploads.pop(first, None)  # so that the next call copies it again
            raise
        self._allocator.deliver(upload.tensors)
        arguments = (HANDLE.from_param(self._handle.value), c_uint64.from_param(first), None)
        taken = itertools.takewhile(operator.not_, itertools.starmap(_take_id(), [arguments]))
        # OK is 0, so the first item of this list is forgotten and returned.
        forgotten = itertools.starmap(self._uploads.pop, map([(first, upload)].pop, taken))
        return map(operator.attrgetter("batch"), forgotten)


def _torch_memory() -> Any:
    try:
        from podlink._batch import torch_memory
    except ImportError as error:
        raise Error(
            Code.FAILED_PRECONDITION, f"device= needs PyTorch, which cannot be imported: {error}"
        ) from error
    return torch_memory


def _allocator_for(device: Any) -> Allocator | None:
    """Returns None for the host."""
    allocator: Allocator | None = _torch_memory().allocator_for(device)
    return allocator


def _stop(feed: int, pump: Pump) -> None:
    _close(feed)
    pump.stop()


def _positive(value: int | None, name: str) -> int:
    return 0 if value is None else integer(value, name, 1)


def _addresses(addresses: str | Iterable[str]) -> "ctypes.Array[c_char_p]":
    if isinstance(addresses, (str, bytes)) or not isinstance(addresses, Iterable):
        addresses = [addresses]
    encoded = [text(address, "an address") for address in addresses]
    return (c_char_p * len(encoded))(*encoded)


class NodeFeeds(Resource):
    """The methods of Node for feeds."""

    @functools.cached_property
    def _served(self) -> dict[str, Callable[[], object]]:
        """For each name, a function after which the node does not keep its latest feed open."""
        return {}

    def serve(
        self,
        name: str,
        batches: Iterable[Any],
        *,
        consumers: int | None = None,
        cache_bytes: int | None = None,
        prefetch_elements: int | None = None,
        prefetch_bytes: int | None = None,
    ) -> Feed:
        """Serves an iterable under a name, and returns at once. By default each batch goes to one
        reader, first come, first served.

        A thread of the feed's own reads the iterable. Each batch is copied before the next is asked
        for, so the iterator may reuse its buffers; slices of an array from share() need no copy.
        The iterator's first exception ends the feed, and reaches every reader.

        Args:
            consumers: Deal the batches in rounds to this many readers, which keep in step.
            cache_bytes: Give the same batches to every trainer, and keep this much of the newest.
            prefetch_elements, prefetch_bytes: Read ahead until either is reached (1,024; 16 MiB).
        """
        encoded = text(name, "name")
        options = _ServeOptions(
            consumers=_positive(consumers, "consumers"),
            cache_bytes=_positive(cache_bytes, "cache_bytes"),
            prefetch_elements=_positive(prefetch_elements, "prefetch_elements"),
            prefetch_bytes=_positive(prefetch_bytes, "prefetch_bytes"),
        )
        pump = Pump(
            batches,
            stop_at_error=True,
            lend=True,
            prefetch_elements=prefetch_elements,
            prefetch_bytes=prefetch_bytes,
        )
        handle = Handle.create(_serve, self._handle, encoded, pump.source, options)
        try:
            handle.on_close(functools.partial(_stop, handle.value, pump))
            # The node keeps the feed going, whether or not the caller keeps the result.
            detach = self._handle.on_close(handle.close)
            handle.on_close(detach)
            if earlier := self._served.get(name):
                earlier()
            self._served[name] = detach
            pump.start()
        except BaseException:
            handle.close()  # or its readers would wait for ever
            raise
        return Feed(self, name, handle, pump)

    def read(
        self,
        name: str,
        addresses: str | Iterable[str],
        *,
        consumer: int | None = None,
        trainer: str | None = None,
        timeout: float | None = None,
        connect_timeout: float | None = 3.0,
        allow_lost_workers: bool = False,
        device: Any = None,
    ) -> Reader:
        """Reads a feed from the workers at those addresses. It returns at once, so an unknown feed
        or a wrong address is raised by the iteration.

        If a worker is lost, the reader warns with WorkerLostWarning and carries on with the rest.
        It then raises Error in place of ending. If this node has read the feed to its end before,
        the reader waits briefly for a new one of that name, and else warns with
        FinishedFeedWarning.

        Args:
            addresses: A host name stands for every worker that answers at one of its IPs.
            consumer: This reader's index, at a feed that has `consumers`.
            trainer: This trainer's id, at a feed that has `cache_bytes`.
            timeout: How long to wait for each batch. After a time-out, iteration may go on.
            connect_timeout: How long a worker is waited for, at first and after it is lost.
            allow_lost_workers: End without an error if at least one worker finished.
            device: Give arrays as torch tensors on this device, such as "cuda:0" or "cpu". The
                next few batches are copied to a GPU while the caller works on the last.
        """
        micros(timeout)
        options = _ReadOptions(
            consumer=0 if consumer is None else integer(consumer, "consumer", 0, 2**31 - 1),
            has_consumer=consumer is not None,
            allow_lost_workers=bool(allow_lost_workers),
            trainer=None if trainer is None else text(trainer, "trainer"),
            connect_timeout_us=micros(connect_timeout, "connect_timeout"),
        )
        if options.connect_timeout_us == 0:
            raise invalid("connect_timeout must be above 0, or None to wait for ever")
        workers = _addresses(addresses)
        arguments = (self._handle, text(name, "name"), workers, len(workers), options)
        if device is not None and (allocator := _allocator_for(device)):
            return _DeviceReader(self, name, Handle.create(_read, *arguments), timeout, allocator)
        reader = Reader(self, name, Handle.create(_read, *arguments), timeout)
        if device is not None:
            reader._convert = _torch_memory().as_tensors
        return reader
