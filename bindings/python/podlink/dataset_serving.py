"""A worker's side of a data set."""

import ctypes
import functools
from collections.abc import Callable, Iterable
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_int64, c_size_t, c_uint16
from typing import Any

from podlink._ffi.handle import CBytes, Handle, Resource
from podlink._ffi.native import HANDLE, Sized, function, integer, invalid, text
from podlink._source.tasks import Maker
from podlink.feed_reader import WithStats, wait_for_result


class _Spec(Sized):
    _fields_ = [
        ("count", c_int64),
        ("splits", c_bool),
        ("keyed", c_bool),
        ("threads", c_int32),
        ("version", c_char_p),
    ]


_serve = function("PodlinkNodeServeDataset", HANDLE, c_char_p, POINTER(_Spec), POINTER(HANDLE))
_delegate = function("PodlinkNodeDelegateDataset", HANDLE, c_char_p, POINTER(c_uint16), c_size_t)
_drain = function("PodlinkServedDatasetDrain", HANDLE, c_int64, HANDLE)
_stats = function("PodlinkServedDatasetStats", HANDLE, POINTER(CBytes))


class ServedDataset(WithStats):
    """A data set that a node serves, from Node.serve_dataset. It lasts until it or its node is
    closed. Readers then ask their other workers.
    """

    _fetch_stats = staticmethod(_stats)

    def __init__(self, node: Resource, name: str, handle: Handle) -> None:
        self._node = node
        self._name = name
        self._handle = handle

    @property
    def name(self) -> str:
        return self._name

    def drain(self, timeout: float | None = None) -> None:
        """Takes no more work, makes and delivers what it has accepted, and closes."""
        if not self.closed:
            wait_for_result(functools.partial(_drain, self._handle), timeout)
            self.close()

    def __repr__(self) -> str:
        return f"<podlink.ServedDataset {self.name!r}{', closed' * self.closed}>"


class NodeServedDatasets(Resource):
    """The methods of Node that serve data sets."""

    def serve_dataset(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        length: int | None = None,
        splits: int | None = None,
        version: str | int = "",
        keyed: bool = False,
        threads: int = 1,
    ) -> ServedDataset:
        """Serves a data set under a name, and returns at once.

        The function must give the same for the same arguments, on every worker, and may be called
        more than once with them. What it gives is copied before it is called again.

        Args:
            length: The batches of an epoch. `function(epoch, index)` returns one.
            splits: The parts of an epoch. `function(epoch, split)` yields any number of batches.
            version: Anything that changes when the batches do. Workers and states must agree on it.
            keyed: The function gets a third argument: a key from the reader, as in Dataset.read.
            threads: How many calls may run at once, on threads of podlink's own.
        """
        if not callable(function):
            raise invalid(
                f"serve data set {name!r}: a {type(function).__name__} is not a function of an"
                " epoch and an index; for a sequence, pass `lambda epoch, index: batches[index]`"
            )
        served = self._offer_dataset(name, length, splits, version, keyed, threads)
        try:
            Maker(served._handle.value, function).start(threads)
        except BaseException:
            served._handle.close()
            raise
        return served

    def _offer_dataset(
        self,
        name: str,
        length: int | None,
        splits: int | None,
        version: str | int = "",
        keyed: bool = False,
        threads: int = 1,
    ) -> ServedDataset:
        """Serves a data set whose tasks the caller must have a Maker run."""
        if length is not None and splits is None:
            count = integer(length, "length", 0)
        elif splits is not None and length is None:
            count = integer(splits, "splits", 0)
        else:
            raise invalid(f"serve data set {name!r}: give either length or splits")
        spec = _Spec(
            count=count,
            splits=splits is not None,
            keyed=bool(keyed),
            threads=integer(threads, "threads", 1, 2**31 - 1),
            version=text(str(version) if isinstance(version, int) else version, "version"),
        )
        handle = Handle.create(_serve, self._handle, text(name, "name"), spec)
        try:
            handle.close_with(self._handle)
        except BaseException:
            handle.close()
            raise
        return ServedDataset(self, name, handle)

    def delegate_dataset(self, name: str, ports: Iterable[int] | None) -> None:
        """Has the readers of a name at this node use the workers on other ports of its host.

        It is for a supervisor of several processes. Call it again to change them, or with None to
        stop.
        """
        numbers = [integer(port, "a port", 1, 65535) for port in ports or ()]
        listed = None if ports is None else (ctypes.c_uint16 * (len(numbers) + 1))(*numbers)
        _delegate(self._handle, text(name, "name"), listed, len(numbers))
