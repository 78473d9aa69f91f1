"""This process's place in torch.distributed, and what it tells the other ranks."""

import os
from typing import Any

import torch


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def own_rank() -> tuple[int, int]:
    """The rank and the world size. Until there is a process group, they are the launcher's."""
    if is_distributed():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def gather_bytes(own: bytes, group: Any = None) -> list[bytes]:
    """Every rank's bytes, by rank. Tensors are gathered, since objects would be pickled."""
    distributed = torch.distributed
    # Such as "cpu:gloo,cuda:nccl".
    devices = [pair.partition(":")[0] for pair in distributed.get_backend_config(group).split(",")]
    device = "cpu" if "cpu" in devices else devices[0]

    def gather(values: list[int], dtype: Any) -> list[list[int]]:
        tensor = torch.tensor(values, dtype=dtype, device=device)
        tensors = [torch.empty_like(tensor) for _ in range(distributed.get_world_size(group))]
        distributed.all_gather(tensors, tensor, group)
        return [tensor.tolist() for tensor in tensors]

    sizes = [size for (size,) in gather([len(own)], torch.int64)]
    padded = gather(list(own.ljust(max(sizes))), torch.uint8)
    return [bytes(values[:size]) for values, size in zip(padded, sizes, strict=True)]
