"""Finds the frameworks that read an iterable data set through a loader.

They tell the data set nothing, so only the stack shows them.
"""

import inspect
from collections.abc import Iterator
from types import FrameType

import torch

from podlink.errors import Code, Error


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_in(frame: FrameType, *modules: str) -> bool:
    return str(frame.f_globals.get("__name__")).endswith(modules)


def accelerate_wrappers() -> set[str]:
    """The classes of Accelerate's, and so of Trainer's, that are asking for a batch."""
    return {
        type(frame.f_locals.get("self")).__name__
        for frame in _frames()
        if _is_in(frame, "accelerate.data_loader")
    }


def lightning_reads_a_loader() -> bool:
    """Whether Lightning is asking for a batch, with a DataLoader of torch's in between."""
    in_loader = False
    for frame in _frames():
        in_loader = in_loader or _is_in(frame, "torch.utils.data.dataloader")
        if _is_in(frame, "lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers"):
            return in_loader
    return False


def refuse_loader_worker(name: str) -> None:
    if torch.utils.data.get_worker_info() is not None:
        raise Error(
            Code.FAILED_PRECONDITION,
            f"read {name!r}: use num_workers=0. podlink already reads ahead, and a loader's"
            " worker would copy each batch and lose those that it holds at exit",
        )
