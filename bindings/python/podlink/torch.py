"""Feeds, data sets and a loader for PyTorch. `import podlink` alone does not import torch."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from podlink._batch.torch_memory import as_tensors, check_device
from podlink._ffi.native import integer, invalid
from podlink._loader.loader import DataLoader
from podlink._loader.remote import serve_dataset
from podlink._training.addresses import make_record, resolve
from podlink._training.batches import Batches
from podlink._training.callers import accelerate_wrappers, refuse_loader_worker
from podlink._training.epochs import epoch_name, serve_in_turn, set_epoch
from podlink._training.ranks import gather_bytes, is_distributed, own_rank
from podlink._training.samples import Samples
from podlink.errors import Code, Error
from podlink.feeds import Feed
from podlink.node import Node

__all__ = [
    "Batches",
    "DataLoader",
    "FeedDataset",
    "Samples",
    "as_tensors",
    "exchange_addresses",
    "serve_dataset",
    "serve_epochs",
]


def serve_epochs(
    node: Node,
    name: str,
    batches: Iterable[Any] | Callable[[int], Iterable[Any]],
    epochs: int | None,
    *,
    first_epoch: int = 0,
    readers: int = 1,
    **options: Any,
) -> None:
    """Serves one pass after another for FeedDataset, and returns when the last has been read.

    Args:
        batches: A DataLoader or another iterable, or a function from an epoch to one. Every
            `set_epoch` is called: its own, and those of its samplers and data sets.
        epochs: The epoch to stop before, or None never to stop.
        first_epoch: Where to start, as after a checkpoint.
        readers: The number of trainers. An epoch stays until so many have seen its end.
        options: Those of Node.serve.
    """
    first = integer(first_epoch, "first_epoch", 0)
    end = None if epochs is None else integer(epochs, "epochs", first)
    if isinstance(batches, Iterator) and end != first + 1:
        raise invalid(
            f"serve {name!r}: a {type(batches).__name__} can be read only once; pass a DataLoader,"
            " or a function from an epoch to its batches"
        )

    def serve(epoch: int) -> Feed:
        source = (
            batches if isinstance(batches, Iterable) or not callable(batches) else batches(epoch)
        )
        set_epoch(source, epoch)
        return node.serve(epoch_name(name, epoch), source, **options)

    numbers = itertools.count(first) if end is None else range(first, end)
    serve_in_turn(map(serve, numbers), integer(readers, "readers", 1))


def _refuse_reread(message: str) -> None:
    raise Error(
        Code.FAILED_PRECONDITION,
        f"{message}. An epoch can be read only once: go on to the next, or serve this one again",
    )


def _ignore(_message: str) -> None:
    """The rest of an epoch may well be empty."""


def _warn_of_second_sharding(name: str) -> None:
    wrappers, (_, world_size) = accelerate_wrappers(), own_rank()
    if "IterableDatasetShard" in wrappers:
        loss = "each rank throws away all but its share of the batches that it takes"
    elif "DataLoaderDispatcher" in wrappers and world_size > 1:
        loss = "only rank 0 reads, so batches that are meant for another rank are never read"
    else:
        return
    warnings.warn(
        f"read {name!r}: a feed is already divided among its readers, and Accelerate shards it a"
        f" second time: {loss}. Keep a FeedDataset's loader out of accelerator.prepare. With"
        " Trainer, serve a data set and use podlink.torch.Samples",
        RuntimeWarning,
        stacklevel=3,
    )


class FeedDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """A feed as a dataset of whole batches of torch tensors, in place or on a GPU.

    Iterate over it directly, or through `DataLoader(dataset, batch_size=None)`. Each complete pass
    is an epoch. One that is left early gives back what it has not yielded, and the next goes on
    from there. A pass over an epoch that its node has read to the end raises Error.

    Args:
        node: The node to read through. By default the dataset opens one that only dials, when it
            is first read, and until then it may be sent to other processes.
        connect_timeout: How long to wait for a worker, and for its next epoch.
        device: A GPU to deliver the batches on, ahead of need, as in Node.read.
        options: The others of Node.read, such as `consumer`.
    """

    def __init__(
        self,
        name: str,
        addresses: str | Iterable[str],
        *,
        node: Node | None = None,
        connect_timeout: float | None = 60.0,
        device: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._name = name
        self._addresses = [addresses] if isinstance(addresses, str) else list(addresses)
        self._node = node
        self._options = {"connect_timeout": connect_timeout, **options}
        self._device = None if device is None else check_device(device)
        self._epoch = 0
        self._unfinished: int | None = None  # an epoch that was begun, and not read to its end

    @property
    def epoch(self) -> int:
        """The epoch that the next pass reads."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses that epoch. If an earlier one was left unfinished, its rest is discarded."""
        self._epoch = integer(epoch, "epoch", 0)

    def __iter__(self) -> Iterator[Any]:
        refuse_loader_worker(self._name)
        _warn_of_second_sharding(self._name)
        epoch, unfinished = self._epoch, self._unfinished
        if unfinished == epoch:
            rest = self._read(epoch, _ignore, self._device)
            for first in rest:
                yield first
                yield from rest
                return
            epoch += 1  # the last pass had every batch, and only did not ask for the end
        elif unfinished is not None and unfinished < epoch:
            for _ in self._read(unfinished, _ignore, None):  # or the workers would not go on
                pass
        yield from self._read(epoch, _refuse_reread, self._device)

    def _read(self, epoch: int, on_reread: Callable[[str], None], device: Any) -> Iterator[Any]:
        if self._node is None:
            self._node = Node(listen=None)
        name = epoch_name(self._name, epoch)
        with self._node.read(name, self._addresses, device=device, **self._options) as reader:
            reader._convert, reader._on_reread = as_tensors, on_reread
            for batch in reader:
                self._unfinished = epoch
                yield batch
        self._epoch, self._unfinished = max(self._epoch, epoch + 1), None


def exchange_addresses(
    node: Node | None, group: "torch.distributed.ProcessGroup | None" = None, *, host: str = ""
) -> list[str]:
    """Every rank's address, by rank. It is a collective: all ranks of the group must call it.

    A rank with no node, or one that only dials, gives "".

    Args:
        host: The name or IP by which the others reach this rank. For a node that listens on every
            interface, the default is this host's IP on the way to $MASTER_ADDR.
    """
    if not is_distributed():
        raise Error(
            Code.FAILED_PRECONDITION,
            "exchange addresses: call torch.distributed.init_process_group first",
        )
    if torch.distributed.get_rank(group) < 0:
        raise invalid("exchange addresses: this rank is not in the group")
    return resolve(gather_bytes(make_record("" if node is None else node.address, host), group))
