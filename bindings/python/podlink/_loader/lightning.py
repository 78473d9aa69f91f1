"""What Lightning does not tell a loader that it saves and resumes. Only the stack shows it."""

from typing import Any

from podlink._training.callers import frame_in, lightning_modules


def _fit_loop_in(method: str) -> Any:
    frame = frame_in(lightning_modules("fit_loop"), method)
    return None if frame is None else frame.f_locals.get("self")


def saves_a_finished_epoch() -> bool:
    """It stops at len() or limit_train_batches without asking for the end of the pass."""
    loop = _fit_loop_in("on_save_checkpoint")
    return loop is not None and bool(loop.epoch_loop.batch_progress.is_last_batch)


def saves_with_a_batch_in_hand() -> bool:
    """It reads one batch ahead of a loader with no length, and has not trained on that one."""
    loop = _fit_loop_in("on_save_checkpoint")
    return loop is not None and bool(getattr(loop._data_fetcher, "batches", None))


def is_setting_up() -> bool:
    """The iterator that it makes then comes before the sampler's epoch, and may never be read."""
    return _fit_loop_in("setup_data") is not None
