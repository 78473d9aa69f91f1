"""A data set as a map of samples, for frameworks that make the loader and divide it themselves.

Accelerate deals whole batches to the ranks in turn, as podlink does. So a loader that asks for the
samples in order asks for just the batches that this rank's reader has fetched ahead.
"""

import contextlib
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from podlink._ffi.native import integer, invalid
from podlink._training import callers
from podlink._training.view import View
from podlink.datasets import Addresses
from podlink.errors import Code, Error
from podlink.node import Node


class Samples(View, torch.utils.data.Dataset):  # type: ignore[misc]
    """All the samples of a data set, for Hugging Face's Trainer and for `accelerator.prepare`.

    Its loader must ask for them in order, with the workers' batch size, and set the epoch before
    each pass. A batch is a list of samples, or columns in mappings and tuples.

    Args:
        batch_size: The samples in each of the workers' batches. The last may have fewer.
        length: The samples in an epoch. By default the last batch is fetched to count them.
        node: The node to read through. By default it opens one that only dials, when first used.
        options: Those of Node.dataset, except `remainder`. `rank` and `world_size` come from
            torch.distributed unless they are given. Splits need `steps`.
    """

    def __init__(
        self,
        name: str,
        addresses: Addresses,
        *,
        batch_size: int,
        length: int | None = None,
        node: Node | None = None,
        **options: Any,
    ) -> None:
        if "remainder" in options:
            raise invalid(
                f"data set {name!r}: Samples takes no remainder; its loader pads or drops"
            )
        super().__init__(name, addresses, node=node, remainder="uneven", **options)
        self._batch_size = integer(batch_size, "batch_size", 1)
        self._length = None if length is None else integer(length, "length", 0)
        self._served: dict[str, Any] | None = None
        self._chosen_epoch = 0  # the reader's own goes on when a pass ends
        self._pass: Any = None
        self._next_step: int | None = None  # of the loader's pass. None until it sets an epoch
        self._last_alone: tuple[tuple[int, int], list[Any]] | None = None

    @property
    def epoch(self) -> int:
        """The epoch that the samples are of."""
        return self._chosen_epoch

    def set_epoch(self, epoch: int) -> None:
        """Starts a pass over that epoch. Accelerate's loaders call it."""
        self._chosen_epoch = integer(epoch, "epoch", 0)
        self._end_pass()
        self._next_step = 0

    def __len__(self) -> int:
        size, count = self._batch_size, self._count_batches()
        if self._is_stream():
            return count * size
        if self._length is None:
            self._length = count and (count - 1) * size + len(self._read_alone(count - 1))
        if -(-self._length // size) != count:
            raise invalid(
                f"data set {self._name!r}: the workers have {count} batches, which does not fit"
                f" {self._length} samples with batch_size={size}"
            )
        return self._length

    def __getitem__(self, index: int) -> Any:
        if callers.in_loader():  # it would open a reader for each batch, and never change the epoch
            raise self._misuse("give it to a loader directly, with the workers' batch_size")
        return self._sample(index)

    def _sample(self, index: int) -> Any:
        number, row = divmod(range(len(self))[operator.index(index)], self._batch_size)
        return self._checked(number, self._read_alone(number))[row]

    def __getitems__(self, indexes: Sequence[int]) -> list[Any]:
        callers.refuse_loader_worker(self._name)
        self._check_order(indexes)
        rank, world_size = self._rank
        number, row = divmod(indexes[0], self._batch_size)
        samples = []
        if row == 0 and number % world_size == rank:
            samples = self._checked(number, self._read_in_turn(number // world_size))
        elif number > world_size:
            raise self._misuse(
                f"rank {rank} of {world_size} was asked for batch {number}, which is another's."
                " Pass the loader to accelerator.prepare. If ranks share a model, give rank and"
                " world_size"
            )
        # Accelerate fills the last step up with the first samples of the epoch.
        return samples[: len(indexes)] + list(map(self._sample, indexes[len(samples) :]))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_pass": None, "_last_alone": None}

    def _close_data(self) -> None:
        self._end_pass()
        super()._close_data()

    def _end_pass(self) -> None:
        batches, self._pass = self._pass, None
        if batches is not None:
            batches.close()

    def _misuse(self, message: str) -> Error:
        return Error(Code.FAILED_PRECONDITION, f"read {self._name!r}: {message}")

    def _is_stream(self) -> bool:
        if self._served is None:
            self._served = self._opened().describe()
        return self._served["splits"] is not None

    def _count_batches(self) -> int:
        """Those of all ranks in an epoch."""
        data = self._opened()
        if self._is_stream() and self._options.get("steps") is None:
            raise self._misuse("Samples needs steps= for splits, since its loader needs a length")
        if self._options.get("steps") is not None:
            return len(data) * self._rank[1]
        assert self._served is not None
        return int(self._served["length"])

    def _check_order(self, indexes: Sequence[int]) -> None:
        length, size = len(self), self._batch_size
        if any(index != (indexes[0] + i) % length for i, index in enumerate(indexes)):
            raise self._misuse(
                "its loader asks for the samples out of order. Let the workers shuffle, and use"
                ' shuffle=False, or train_sampling_strategy="sequential" with Trainer. With'
                " Lightning, use podlink.torch.Batches"
            )
        if len(indexes) > size or (len(indexes) < size and indexes[-1] != length - 1):
            raise self._misuse(
                f"its loader's batch size is {len(indexes)}, and the workers' is {size}. With"
                " Trainer, set per_device_train_batch_size and per_device_eval_batch_size"
            )

    def _read_in_turn(self, step: int) -> list[Any]:
        if self._next_step is None or step < self._next_step:
            raise self._misuse(
                "nothing has set the epoch of this pass. Pass the loader to accelerator.prepare, or"
                " call set_epoch before each pass. With Lightning, use podlink.torch.Batches"
            )
        if self._pass is None or step != self._next_step:
            self._end_pass()
            self._pass, self._next_step = self._pass_from(self._opened(), step), step
        batch = next(self._pass)
        self._next_step = step + 1
        return self._samples_of(batch)

    def _read_alone(self, number: int) -> list[Any]:
        """Any batch, through a reader of its own, so that this rank's keeps what it has ahead."""
        key = (self.epoch, number)
        if self._last_alone is None or self._last_alone[0] != key:
            world_size = self._rank[1] if self._is_stream() else self._count_batches()
            step, rank = divmod(number, world_size)
            with self._open(rank, world_size, prefetch=1) as data:
                with contextlib.closing(self._pass_from(data, step)) as batches:
                    self._last_alone = key, self._samples_of(next(batches))
        return self._last_alone[1]

    def _pass_from(self, data: Any, step: int) -> Any:
        if not self._is_stream():
            data.set_epoch(self.epoch, step=step)
            return iter(data)
        data.set_epoch(self.epoch)
        batches = iter(data)
        for _ in itertools.islice(batches, step):  # the frameworks store no state for it
            pass
        return batches

    def _samples_of(self, batch: Any) -> list[Any]:
        try:
            return _rows(batch)
        except (TypeError, ValueError) as error:
            raise invalid(
                f"read {self._name!r}: a batch must be a list of samples, or columns of one length"
                f" in mappings and tuples: {error}"
            ) from None

    def _checked(self, number: int, samples: list[Any]) -> list[Any]:
        expected = min(self._batch_size, len(self) - number * self._batch_size)
        if len(samples) != expected:
            raise invalid(
                f"read {self._name!r}: batch {number} of epoch {self.epoch} has {len(samples)}"
                f" samples, but should have {expected}, of {len(self)} with"
                f" batch_size={self._batch_size}"
            )
        return samples


def _rows(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        rows = _rows(tuple(batch.values()))
        return [dict(zip(batch, row, strict=True)) for row in rows]
    if isinstance(batch, tuple):
        return list(map(getattr(batch, "_make", tuple), zip(*map(_rows, batch), strict=True)))
    if isinstance(batch, (str, bytes)):
        raise TypeError(f"{batch!r:.40} is not a column")
    return list(batch)
