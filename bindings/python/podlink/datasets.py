"""A trainer's side of a data set."""

import functools
import json
import logging
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t
from typing import Any, NoReturn

import numpy as np

from podlink import _device_reader
from podlink._ffi.blocking import micros
from podlink._ffi.handle import CBytes, Handle, fetch_json
from podlink._ffi.native import HANDLE, Sized, function, integer, invalid, text
from podlink._ffi.threads import Thread, unblock_signals
from podlink._pass import DevicePass, Keys, Pass
from podlink.dataset_serving import NodeServedDatasets
from podlink.errors import Code, Error
from podlink.feed_reader import (
    Losses,
    WithStats,
    connect_micros,
    encode_addresses,
    wait_for_result,
)

Addresses = str | Iterable[str] | Callable[[], str | Iterable[str]]


class _Options(Sized):
    _fields_ = [
        ("rank", c_int32),
        ("world_size", c_int32),
        ("remainder", c_int32),
        ("interleave", c_int32),
        ("steps", c_int64),
        ("prefetch", c_int64),
        ("connect_timeout_us", c_int64),
    ]


_REMAINDERS = ("drop", "pad", "uneven")
_POLL_SECONDS = 0.5

_LIST = (POINTER(c_char_p), c_size_t)
_WAIT = (c_int64, HANDLE)
_open = function(
    "PodlinkNodeOpenDataset", HANDLE, c_char_p, *_LIST, POINTER(_Options), POINTER(HANDLE)
)
_set_addresses = function("PodlinkDatasetSetAddresses", HANDLE, *_LIST)
_begin = function("PodlinkDatasetBegin", HANDLE, POINTER(HANDLE))
_describe = function("PodlinkDatasetDescribe", HANDLE, *_WAIT, POINTER(CBytes))
_length = function("PodlinkDatasetLength", HANDLE, *_WAIT, POINTER(c_int64))
_epoch = function("PodlinkDatasetEpoch", HANDLE, POINTER(c_int64))
_set_epoch = function("PodlinkDatasetSetEpoch", HANDLE, c_int64)
_seek = function("PodlinkDatasetSeek", HANDLE, c_int64, c_int64, *_WAIT)
_state = function("PodlinkDatasetState", HANDLE, *_WAIT, POINTER(CBytes))
_load_state = function("PodlinkDatasetLoadState", HANDLE, c_char_p, c_size_t, *_WAIT)
_stats = function("PodlinkDatasetStats", HANDLE, POINTER(CBytes))


def _plain(value: Any) -> Any:
    """Undoes what a checkpoint's format may have made of a state's dicts and numbers."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    raise invalid(f"load a state: it has a {type(value).__name__}, which state_dict never gives")


class Dataset(WithStats):
    """The batches of one rank, from Node.dataset. Each iter() is a pass over an epoch.

    A pass starts its epoch afresh, or once at a loaded position. One that reaches its end advances
    `epoch`. len() is the rank's steps in a whole epoch. What needs a worker's word, such as len(),
    waits for one as a pass does.
    """

    _fetch_stats = staticmethod(_stats)
    batch_sampler = None  # Lightning expects it beside `sampler`

    def __init__(
        self, node: "NodeDatasets", name: str, handle: Handle, timeout: float | None, device: Any
    ) -> None:
        self._node = node
        self._name = name
        self._handle = handle
        self._timeout = timeout
        self._losses = Losses()
        self._warnings = 0
        self._latest: Callable[[], Pass | None] = lambda: None
        self._has_sampler_epoch = False
        self._allocator = None if device is None else _device_reader.allocator_for(device)
        # For adapters. A batch is converted before it is taken, so that an exception loses none.
        self._convert: Callable[[Any], Any] | None = None
        if device is not None and self._allocator is None:
            self._convert = _device_reader.load_torch_memory().as_tensors

    @property
    def name(self) -> str:
        return self._name

    def __iter__(self) -> Pass:
        arguments = (self, self._name, Handle.create(_begin, self._handle), self._timeout)
        begun = DevicePass(*arguments, self._allocator) if self._allocator else Pass(*arguments)
        begun._convert, begun._losses = self._convert, self._losses
        self._latest = weakref.ref(begun)
        self._warn()
        return begun

    def _warn(self) -> None:
        """Passes on the engine's warning of the last call, since the log is silent by default."""
        stats = self.stats()
        if stats["warnings"] > self._warnings:
            self._warnings = stats["warnings"]
            warnings.warn(stats["last_warning"], RuntimeWarning, stacklevel=3)

    def read(self, keys: Iterable[Any]) -> Pass:
        """A pass over a keyed data set, whose function gets key i with index or split i.

        A key is any value that a batch may be. They are read a little ahead of need, by the thread
        that iterates. At a loaded position the earlier ones are read and dropped.
        """
        supply = Keys(keys)
        begun = iter(self)
        begun._keys = supply
        return begun

    def __len__(self) -> int:
        steps = c_int64()
        wait_for_result(lambda *wait: _length(self._handle, *wait, steps), self._timeout)
        if steps.value < 0:
            raise TypeError(
                f"data set {self._name!r} has no len(), since its splits or keys decide how many"
                " batches there are; for splits, steps= fixes that"
            )
        return steps.value

    def __bool__(self) -> bool:
        return True  # or `if data:` would wait for a worker

    def __getitem__(self, _index: object) -> NoReturn:
        """Without it, a loader of torch's would say only that this is not subscriptable."""
        raise Error(
            Code.FAILED_PRECONDITION,
            f"data set {self._name!r} has no items by index, and is already a rank's share of whole"
            " batches. Iterate over it in place of a DataLoader, as over podlink.torch.Batches."
            " With Hugging Face's Trainer or accelerator.prepare, use podlink.torch.Samples",
        )

    @property
    def sampler(self) -> "_Sampler":
        """What Lightning tells the epoch."""
        return _Sampler(self)

    def describe(self) -> dict[str, Any]:
        """What the workers serve: its `length` or `splits`, `version` and `keyed`."""
        return wait_for_result(
            functools.partial(fetch_json, _describe, self._handle), self._timeout
        )

    @property
    def epoch(self) -> int:
        """The epoch that is being read, or between passes the one that is next."""
        _epoch(self._handle, epoch := c_int64())
        return epoch.value

    def set_epoch(self, epoch: int, step: int | None = None) -> None:
        """Chooses the epoch of the next pass. If it is that already, a loaded position is kept.

        Args:
            step: Start at this step of the rank, in a data set with a length.
        """
        number = integer(epoch, "epoch", 0)
        if step is None:
            _set_epoch(self._handle, number)
        else:
            seek = functools.partial(_seek, self._handle, number, integer(step, "step", 0))
            wait_for_result(seek, self._timeout)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches that the latest pass has returned. It is plain JSON."""
        state = wait_for_result(functools.partial(fetch_json, _state, self._handle), self._timeout)
        self._warn()
        return state

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Has the next pass start at a state. That of another data set is refused.

        With a length, any rank's state resumes on any world size. With splits, one resumes only its
        own rank, and a list of all ranks' states resumes on any world size.
        """
        encoded = json.dumps(state, default=_plain).encode()
        load = functools.partial(_load_state, self._handle, encoded, len(encoded))
        wait_for_result(load, self._timeout)

    def set_addresses(self, addresses: str | Iterable[str]) -> None:
        """Replaces the workers' addresses, even in mid-pass."""
        workers = encode_addresses(addresses)
        _set_addresses(self._handle, workers, len(workers))

    def __repr__(self) -> str:
        return f"<podlink.Dataset {self.name!r}{', closed' * self.closed}>"


class _Sampler:
    """Lightning begins its first pass for training before it says which epoch it resumes at."""

    def __init__(self, data: Dataset) -> None:
        self._data = data

    def set_epoch(self, epoch: int) -> None:
        data = self._data
        begun = None if data._has_sampler_epoch else data._latest()
        if begun is None or begun.closed:
            data.set_epoch(epoch)
        elif begun._refills and operator.length_hint(data, -1) < 0:
            raise Error(
                Code.FAILED_PRECONDITION,
                f"train on data set {data.name!r}: Lightning reads ahead of a loader that has no"
                " length, and so would resume at the wrong batch; give steps=",
            )
        elif epoch != data.epoch:
            data.set_epoch(epoch)
            if not begun._refills:
                begun._replace(Handle.create(_begin, data._handle))
        data._has_sampler_epoch = True


def _follow(dataset: int, name: str, addresses: Callable[[], Any], closed: threading.Event) -> None:
    """Keeps a data set's addresses current. If the function fails, the last ones stay."""
    unblock_signals()
    failing = False
    while not closed.wait(_POLL_SECONDS):
        try:
            workers = encode_addresses(addresses())
            _set_addresses(dataset, workers, len(workers))
            failing = False
        except Exception:
            if not (failing or closed.is_set()):
                message = "could not get the addresses of data set %r; keeping the last ones"
                logging.getLogger("podlink").warning(message, name, exc_info=True)
            failing = True


class NodeDatasets(NodeServedDatasets):
    """The methods of Node for data sets."""

    def dataset(
        self,
        name: str,
        addresses: Addresses,
        *,
        rank: int = 0,
        world_size: int = 1,
        remainder: str = "drop",
        steps: int | None = None,
        interleave: int = 8,
        prefetch: int | None = None,
        timeout: float | None = None,
        connect_timeout: float | None = 60.0,
        device: Any = None,
    ) -> Dataset:
        """Opens a data set at its workers, and returns at once.

        Its batches and their order do not depend on the workers. What one fails to make is asked of
        another, with a WorkerLostWarning if it has died.

        Args:
            addresses: A list, a host name that stands for a worker at each of its IPs, or a
                function that returns the current list. That is called twice a second, on a thread.
            rank, world_size: Rank r of W gets the indexes or the splits r, r + W and so on.
            remainder: For the last batches of a length, if there are fewer than ranks: "drop" them,
                "pad" with the first ones, or take "uneven" steps.
            steps: The length of every pass over splits. A rank that runs out repeats its splits.
            interleave: How many splits a rank reads in turn.
            prefetch: The most batches made ahead, for each thread of a worker or each open split.
            timeout: How long to wait for each batch. After a time-out, the pass may go on.
            connect_timeout: How long to wait for the first worker, and for another once a batch
                seems to have killed them all.
            device: Give arrays as torch tensors on this device, as in Node.read.
        """
        micros(timeout)
        if remainder not in _REMAINDERS:
            raise invalid(f'remainder must be "drop", "pad" or "uneven", not {remainder!r}')
        options = _Options(
            rank=integer(rank, "rank", 0, 2**31 - 1),
            world_size=integer(world_size, "world_size", 1, 2**31 - 1),
            remainder=_REMAINDERS.index(remainder),
            interleave=integer(interleave, "interleave", 1, 2**31 - 1),
            steps=0 if steps is None else integer(steps, "steps", 1),
            prefetch=0 if prefetch is None else integer(prefetch, "prefetch", 1),
            connect_timeout_us=connect_micros(connect_timeout),
        )
        workers = encode_addresses(addresses() if callable(addresses) else addresses)
        encoded = text(name, "name")
        handle = Handle.create(_open, self._handle, encoded, workers, len(workers), options)
        if callable(addresses):
            closed = threading.Event()
            handle.on_close(closed.set)
            Thread("addresses", _follow, handle.value, name, addresses, closed).start()
        return Dataset(self, name, handle, timeout, device)
