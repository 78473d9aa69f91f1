"""Finds out which loaders and frameworks are reading a data set.

They tell the data set nothing, so only the stack shows them.
"""

import inspect
from collections.abc import Iterator, Sequence
from types import FrameType

import torch

from podlink.errors import Code, Error


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_in(frame: FrameType, *modules: str) -> bool:
    return frame.f_globals.get("__name__") in modules


def frame_in(modules: Sequence[str], *functions: str) -> FrameType | None:
    """The innermost call of one of these functions of these modules."""
    for frame in _frames():
        if frame.f_code.co_name in functions and _is_in(frame, *modules):
            return frame
    return None


def lightning_modules(loop: str) -> tuple[str, str]:
    """A module of Lightning's loops, under both of the package's names."""
    return f"lightning.pytorch.loops.{loop}", f"pytorch_lightning.loops.{loop}"


def accelerate_wrappers() -> set[str]:
    """The classes of Accelerate's, and so of Trainer's, that are asking for a batch."""
    return {
        type(frame.f_locals.get("self")).__name__
        for frame in _frames()
        if _is_in(frame, "accelerate.data_loader")
    }


def in_loader() -> bool:
    """Whether a DataLoader of torch's is asking."""
    return any(_is_in(frame, "torch.utils.data._utils.fetch") for frame in _frames())


def in_lightning(loop: str) -> bool:
    """Whether a module of Lightning's loops is asking."""
    modules = lightning_modules(loop)
    return any(_is_in(frame, *modules) for frame in _frames())


def refuse_loader_worker(name: str) -> None:
    if torch.utils.data.get_worker_info() is not None:
        raise Error(
            Code.FAILED_PRECONDITION,
            f"read {name!r}: use num_workers=0. podlink already reads ahead, and a loader's"
            " worker would copy each batch and lose those that it holds at exit",
        )
