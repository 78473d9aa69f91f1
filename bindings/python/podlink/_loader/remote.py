"""Workers that the user runs, and that serve any number of loaders."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset, default_collate, default_convert
from torch.utils.data._utils import worker as torch_worker

from podlink._ffi.native import integer, invalid
from podlink._loader import collation, randomness
from podlink._loader.making import BatchOrder, Maker, StreamOrder
from podlink._loader.progress import length_of
from podlink.dataset_serving import ServedDataset
from podlink.errors import Code, Error
from podlink.node import Node

DEFAULT_NAME = "loader"
MOST_STREAMS = 1024  # that a reader can interleave

_PROTOCOL = "DataLoader 1"
_COLLATES = ", with collate_fn"

# The generators and the worker info belong to the process, so its data sets take turns.
_turn = threading.RLock()


def _is_custom(collate_fn: object) -> bool:
    return collate_fn not in (None, default_collate, default_convert)


@contextlib.contextmanager
def _as_worker(info: object) -> Iterator[None]:
    with _turn, randomness.borrowed(randomness.GLOBALS):
        before, torch_worker._worker_info = torch_worker._worker_info, info
        collation.take_over()
        try:
            yield
        finally:
            collation.give_back()
            torch_worker._worker_info = before


def serve_dataset(
    node: Node,
    dataset: Any,
    collate_fn: Callable[[Any], Any] | None = None,
    *,
    name: str = DEFAULT_NAME,
    worker_init_fn: Callable[[int], object] | None = None,
    num_workers: int | None = None,
    version: str = "",
) -> ServedDataset:
    """Serves a torch data set to each DataLoader that has this node among its `workers`.

    It returns at once. The loaders choose the samples, and batches are made one at a time.

    Args:
        name: What the loaders give as `dataset_name`.
        num_workers: For an iterable data set, what get_worker_info() says: the number of parts
            that it is read in. The default is 1. It is the same on all workers.
        version: Any text. Workers that disagree on it are refused.
    """
    version = f"{_PROTOCOL}{_COLLATES * _is_custom(collate_fn)}; {version}"
    if not isinstance(dataset, IterableDataset):
        if num_workers is not None:
            raise invalid(f"serve {name!r}: num_workers is only for an iterable data set")
        maker = Maker(dataset, collate_fn, worker_init_fn)

        def batch(epoch: int, index: int, key: Any) -> Any:
            with _as_worker(getattr(maker, "info", None)):
                if not hasattr(maker, "info"):  # on the thread that makes the batches
                    maker.start(0, 1, 0)
                return maker.batch(BatchOrder(*key))

        length = length_of(dataset) or 0
        return node.serve_dataset(name, batch, length=length, version=version, keyed=True)

    def stream(epoch: int, split: int, key: Any) -> Iterator[Any]:
        order = StreamOrder(*key)
        own = Maker(copy.deepcopy(dataset), collate_fn, worker_init_fn)
        with _as_worker(None):
            own.start(order.worker, order.workers, order.seed)
        pieces = own.stream(order)
        state: randomness.Snapshot = {}
        while True:
            with _as_worker(own.info):
                randomness.restore(randomness.GLOBALS, state)
                piece = next(pieces, None)
                state = randomness.capture(randomness.GLOBALS)
            if piece is None:
                return
            yield piece

    splits = integer(1 if num_workers is None else num_workers, "num_workers", 1, MOST_STREAMS)
    return node.serve_dataset(name, stream, splits=splits, version=version, keyed=True)


def check_offer(offer: dict[str, Any], name: str, loader: Any) -> None:
    """Refuses workers whose batches are not those that the loader would make itself."""
    protocol = offer["version"].partition(";")[0]
    iterable, length = isinstance(loader.dataset, IterableDataset), length_of(loader.dataset)
    if protocol.removesuffix(_COLLATES) != _PROTOCOL:
        problem = "it is not served by podlink.torch.serve_dataset, or by another release's"
    elif iterable != (offer["splits"] is not None):
        kinds = ["map-style", "iterable"]
        problem = f"it is {kinds[not iterable]} at the workers, but {kinds[iterable]} here"
    elif iterable and loader.num_workers not in (0, offer["splits"]):
        problem = f"num_workers is {offer['splits']} at the workers, but {loader.num_workers} here"
    elif not iterable and length not in (None, offer["length"]):
        problem = f"it has {offer['length']} samples at the workers, but {length} here"
    elif _is_custom(loader.collate_fn) and not protocol.endswith(_COLLATES):
        problem = "the workers collate, and have no collate_fn; give it to serve_dataset"
    else:
        return
    raise Error(Code.FAILED_PRECONDITION, f"read data set {name!r}: {problem}")
