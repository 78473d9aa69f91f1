"""A data set as a loader, which divides its batches among the ranks itself."""

import json
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from podlink._pass import Pass
from podlink._training import callers
from podlink._training.ranks import gather_bytes, is_distributed
from podlink._training.view import View
from podlink.datasets import Addresses, Dataset
from podlink.errors import Code, Error
from podlink.node import Node


class Batches(View, torch.utils.data.IterableDataset):  # type: ignore[misc]
    """This rank's batches of a data set, in torch tensors. Use it in place of a DataLoader.

    It can be made before torch.distributed is set up, and sent to other processes, where it starts
    at its epoch or at a position that was loaded. Lightning sets its epoch and keeps its state.

    Args:
        node: The node to read through. By default it opens one that only dials, when first used.
        options: Those of Node.dataset, such as `remainder`. `rank` and `world_size` come from
            torch.distributed unless they are given.
    """

    batch_sampler = None  # Lightning expects it beside `sampler`

    def __init__(
        self,
        name: str,
        addresses: Addresses,
        *,
        node: Node | None = None,
        **options: Any,
    ) -> None:
        super().__init__(name, addresses, node=node, **options)
        self._loaded: Any = None  # a state that no pass has gone on from

    def __len__(self) -> int:
        return len(self._opened())

    def __iter__(self) -> Iterator[Any]:
        callers.refuse_loader_worker(self._name)
        if callers.accelerate_wrappers():  # every rank comes here, though only one may read
            raise self._misuse(
                "Accelerate would shard it a second time, and choose its epoch. Iterate over it as"
                " it is, with accelerator.register_for_checkpointing. With Trainer or"
                " accelerator.prepare, use podlink.torch.Samples"
            )
        return _LatePass(self)

    @property
    def sampler(self) -> Any:
        """What Lightning tells the epoch."""
        return self._opened().sampler

    def state_dict(self) -> Any:
        """The position. With splits it lists every rank's, so all ranks must call it together."""
        data = self._opened()
        state, (rank, world_size) = data.state_dict(), self._rank
        if not is_distributed() or world_size == 1 or data.describe()["splits"] is None:
            return state
        # Lightning and Accelerate store only what rank 0 returns.
        gathered = gather_bytes(json.dumps([rank, state]).encode())
        by_rank = dict(map(json.loads, gathered))  # ranks that share a model share a state
        return [by_rank[rank] for rank in sorted(by_rank)]

    def load_state_dict(self, state: Any) -> None:
        """Starts the next pass at a position from any rank, of a job of any size."""
        self._opened().load_state_dict(state)
        self._loaded = state

    def _start(self, data: Dataset) -> None:
        if self._loaded is not None:
            data.load_state_dict(self._loaded)
        super()._start(data)

    def _misuse(self, problem: str) -> Error:
        return Error(Code.FAILED_PRECONDITION, f"read {self._name!r} as Batches: {problem}")

    def _begin(self) -> Pass:
        # This is not checked in iter(), where Lightning would hide the error behind one of its own.
        if callers.in_loader() and callers.in_lightning("fetchers"):
            raise self._misuse(
                "a DataLoader hides its epoch and its state; pass it to Lightning itself"
            )
        data = self._opened()
        by_default = "remainder" not in self._options and callers.in_lightning("evaluation_loop")
        if by_default and (left := (data.describe()["length"] or 0) % self._rank[1]):
            warnings.warn(
                f"evaluate on {self._name!r}: {left} of its batches will be dropped, since they do"
                f' not divide among {self._rank[1]} ranks; give remainder="uneven"',
                RuntimeWarning,
                stacklevel=3,
            )
        return iter(data)


class _LatePass:
    """Begins when it is first read, since frameworks make iterators before they set the epoch.

    A generator would do that too, but would seem complete after an error.
    """

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._pass: Pass | None = None
        self._closed = False

    def __iter__(self) -> "_LatePass":
        return self

    def __next__(self) -> Any:
        if self._pass is None:
            if self._closed:
                raise StopIteration
            self._pass = self._batches._begin()
        self._batches._loaded = None
        return next(self._pass)

    def close(self) -> None:
        self._closed = True
        if self._pass is not None:
            self._pass.close()
