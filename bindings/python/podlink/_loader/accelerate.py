"""Keeps a loader podlink's when Accelerate makes it again, and fits its state to the wrapper.

`prepare` and `skip_first_batches` copy a loader's arguments into a new one of torch's, and have no
hook for another class. So the name that they call stands for podlink's class for that one call.
"""

import warnings
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch

from podlink._loader import progress, randomness
from podlink._training.callers import frame_in
from podlink.errors import Code, Error

_MODULE = "accelerate.data_loader"
_COPIERS = ("prepare_data_loader", "skip_first_batches")
_EPOCH = "accelerate_epoch"  # a key of the stored state


def _frame_in(*functions: str) -> FrameType | None:
    return frame_in([_MODULE], *functions)


def _refusal(reason: str) -> Error:
    return Error(Code.FAILED_PRECONDITION, f"give podlink's DataLoader to Accelerate: {reason}")


def follow_copy(loader: Any, make: Callable[..., Any]) -> None:
    """If Accelerate is copying this loader's arguments, it will call `make` with them."""
    if (copier := _frame_in(*_COPIERS)) is None:
        return
    scope, history = copier.f_globals, loader._history
    if history.loaded is not None and history.latest and not history.latest.finished:
        raise _refusal(
            "a copy would lose the state that is loaded. Load it into the loader that prepare"
            " returns, which then needs no skip_first_batches"
        )
    if copier.f_locals.get("use_stateful_dataloader") or "DataLoaderAdapter" not in scope:
        reason = (
            "with use_stateful_dataloader, or before its release 0.34, Accelerate replaces"
            " podlink's DataLoader with a class that has other workers and another state"
        )
        if loader._remote is not None:
            raise _refusal(reason)
        warnings.warn(reason, RuntimeWarning, stacklevel=2)
        return

    def make_once(dataset: Any, **arguments: Any) -> Any:
        scope["DataLoader"] = torch.utils.data.DataLoader
        if _frame_in(*_COPIERS) is not copier:  # that copy failed, and this is another
            return torch.utils.data.DataLoader(dataset, **arguments)
        if loader._remote is not None and dataset is not loader.dataset:
            raise _refusal(
                "it would shard the iterable data set here, where remote workers do not see it, and"
                " every rank would get every sample. Leave dispatch_batches at its default"
            )
        return make(dataset, **arguments)

    scope["DataLoader"] = make_once


def skipped_batches(loader: Any) -> int:
    """How many batches skip_first_batches has cut off, which count for the others' seeds."""
    count, sampler = 0, loader._index_sampler
    while (type(sampler).__module__, type(sampler).__name__) == (_MODULE, "SkipBatchSampler"):
        count, sampler = count + sampler.skip_batches, sampler.batch_sampler
    return count


def saved(loader: Any, save: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The state, or what a prepared loader is to keep as its own before it reads ahead."""
    if (frame := _frame_in("_update_state_dict", "__init__")) is None:
        return save()
    wrapper, dealing = frame.f_locals["self"], _frame_in("_fetch_batches")
    if dealing is not None and dealing.f_locals["batches"]:  # it reads one for each rank
        return dict(wrapper.dl_state_dict)
    state = save()
    # These are out of date by the time that the state is stored, and save_state has them anyway.
    for name in randomness.GLOBALS:
        state["generators"].pop(name, None)
    if wrapper.end_of_dataloader:
        state["pass"]["finished"] = True
        loader._history.loaded = None  # a rank that is dispatched to has read nothing itself
    return state | {_EPOCH: vars(wrapper).get("iteration", 0) + wrapper.end_of_dataloader}


def note_load(loader: Any, state: Mapping[str, Any]) -> None:
    """A prepared loader sets the sampler's epoch before each pass, from a count of its own."""
    if (frame := _frame_in("load_state_dict")) is None:
        return
    wrapper = frame.f_locals["self"]
    wrapper.dl_state_dict = dict(state)
    if _EPOCH in state and "iteration" in vars(wrapper):
        wrapper.set_epoch(state[_EPOCH])
        loader._history.loaded = progress.epochs_in(progress.sources_of(loader))
