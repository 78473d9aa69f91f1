"""Caches, and their contents as arrays."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from podlink._dlpack import NDArray
from podlink.llm_datadist._descriptions import CacheDesc
from podlink.llm_datadist._device import Device
from podlink.llm_datadist._status import instance, number, numbers, require


class Tensor:
    """One tensor of a cache, from get_cache_tensors."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def numpy(self, copy: bool = False) -> NDArray:
        """The cache's own memory, which may be written, or a copy of it."""
        array = np.asarray(self._array)
        return array.copy() if copy else array


class KvCache:
    """A cache, from allocate_cache or allocate_blocks_cache."""

    def __init__(
        self, cache_id: int, cache_desc: CacheDesc, per_device_tensor_addrs: list[list[int]]
    ) -> None:
        self.cache_id = cache_id
        self.cache_desc = cache_desc
        self.per_device_tensor_addrs = per_device_tensor_addrs
        self._devices: Sequence[Device] = ()
        self._deallocated = False

    @classmethod
    def create_cpu_cache(
        cls, cache_desc: CacheDesc, addrs: Sequence[int] | Sequence[Sequence[int]]
    ) -> "KvCache":
        """Describes the caller's own tensors for swap_blocks. The caller keeps them alive.

        `addrs` has an address for each tensor, or such a list for each device.
        """
        instance(cache_desc, "cache_desc", CacheDesc)
        nested: Any = addrs if addrs and isinstance(addrs[0], Sequence) else [addrs]
        checked = [numbers(addresses, "addrs", 1) for addresses in nested]
        for addresses in checked:
            require(
                len(addresses) == cache_desc.num_tensors,
                f"there are {len(addresses)} addrs, but {cache_desc.num_tensors} tensors",
            )
        return cls(-1, cache_desc, checked)

    def arrays(self, device: int = 0) -> list[Any]:
        """The tensors themselves, to read and write, as NumPy arrays. The original lacks this.

        They work with torch.from_dlpack, and stay valid after the cache is gone. A type that
        DLPack lacks comes as bytes, and bfloat16 without ml_dtypes as a podlink.Tensor.
        """
        require(
            self._devices, "arrays() is for a cache from allocate_cache or allocate_blocks_cache"
        )
        owner = self._devices[number(device, "device", 0, len(self._devices) - 1)]
        return [owner.get(self.cache_id, index) for index in range(self.cache_desc.num_tensors)]

    @property
    def _row_bytes(self) -> int:
        return self.cache_desc.size // self.cache_desc.batch_size

    def _rows(self, device: int) -> list[NDArray]:
        """Each tensor as rows of bytes."""
        rows = self.cache_desc.batch_size
        size = rows * self._row_bytes
        if self._devices:
            flat = [np.asarray(array).reshape(-1).view(np.uint8) for array in self.arrays(device)]
        else:
            at = (ctypes.c_uint8 * size).from_address
            flat = [np.asarray(at(address)) for address in self.per_device_tensor_addrs[device]]
        return [tensor[:size].reshape(rows, self._row_bytes) for tensor in flat]

    def __repr__(self) -> str:
        return f"KvCache(cache_id={self.cache_id}, cache_desc={self.cache_desc})"
