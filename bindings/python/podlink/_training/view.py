"""What the views of a data set for PyTorch share."""

from collections.abc import Iterator
from typing import Any

from podlink._ffi.native import integer, invalid
from podlink._training.ranks import own_rank
from podlink.datasets import Addresses, Dataset
from podlink.node import Node


class View:
    """Opens a data set when it is first needed. By then, frameworks have set up their ranks."""

    def __init__(
        self,
        name: str,
        addresses: Addresses,
        *,
        node: Node | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        if (rank is None) != (world_size is None):
            raise invalid(f"data set {name!r}: give both rank and world_size, or neither")
        self._name = name
        self._addresses = list(addresses) if isinstance(addresses, Iterator) else addresses
        self._given_node = node
        self._given_rank = None if rank is None or world_size is None else (rank, world_size)
        self._options = {"device": "cpu", **options}
        self._epoch = 0  # while no data set is open
        self._own_node: Node | None = None
        self._data: Dataset | None = None
        self._rank = (0, 1)  # the rank and world size of `_data`

    @property
    def epoch(self) -> int:
        """The epoch that the next pass reads."""
        return self._epoch if self._data is None else self._data.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses that epoch. The current one keeps a position that was loaded."""
        self._epoch = integer(epoch, "epoch", 0)
        if self._data is not None:
            self._data.set_epoch(epoch)

    def stats(self) -> dict[str, Any]:
        """Those of the Dataset that it reads."""
        return self._opened().stats()

    def close(self) -> None:
        """Lets go of the workers, until it is used again."""
        self._close_data()
        node, self._own_node = self._own_node, None
        if node is not None:
            node.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_epoch": self.epoch, "_own_node": None, "_data": None}

    def _close_data(self) -> None:
        data, self._epoch, self._data = self._data, self.epoch, None
        if data is not None:
            data.close()

    def _open(self, rank: int, world_size: int, **options: Any) -> Dataset:
        node = self._given_node or self._own_node
        if node is None:
            node = self._own_node = Node(listen=None)
        options = {**self._options, **options}
        return node.dataset(
            self._name, self._addresses, rank=rank, world_size=world_size, **options
        )

    def _start(self, data: Dataset) -> None:
        data.set_epoch(self._epoch)

    def _opened(self) -> Dataset:
        """This rank's reader. One that was opened before there were ranks is replaced."""
        rank = self._given_rank or own_rank()
        if self._data is None or rank != self._rank:
            self._close_data()
            data = self._open(*rank)
            self._start(data)
            self._data, self._rank = data, rank
        return self._data
