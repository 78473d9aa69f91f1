"""Keeps state sound when a signal handler raises. Such an exception is called an interrupt.

CPython runs a handler on the main thread: as a Python function begins, after a call returns, and
on a jump (in 3.11 and later, only a backward one). It runs none while a `for` fetches an item, in
a `return`, or on the way into an `except` or a `finally`. So a clean-up is certain if it is the
first call there, and is not itself written in Python. Only in 3.10 can a second signal cut it off.
"""

import _thread
import functools
import itertools
import queue
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

_T = TypeVar("_T")


def is_interrupt(exception: BaseException) -> bool:
    """Whether an exception that was just caught is an interrupt, and so must pass unchanged.

    A handler may raise any type, even podlink.Error. So this looks in the traceback for a function
    that was given a frame as an argument, as a handler is.
    """
    if not isinstance(exception, Exception):
        return True
    below = exception.__traceback__ and exception.__traceback__.tb_next
    for frame, _ in traceback.walk_tb(below):
        for value in list(frame.f_locals.values()):
            if type(value[-1] if type(value) is tuple and value else value) is FrameType:
                return True
    return False


class Finalizer:
    """When it is collected, calls a function, which must not be written in Python.

    A handler's exception in a __del__ written in Python is lost, and the rest of the __del__ too.
    """

    __slots__ = ("__del__",)

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.__del__: Callable[[], object] = functools.partial(function, *arguments)

    def detach(self) -> None:
        self.__del__ = tuple


def pop_each(items: deque[_T]) -> Iterator[_T]:
    """Pops items from the left. In a `for`, no interrupt comes between a pop and its assignment."""
    return map(deque.popleft, itertools.takewhile(bool, itertools.repeat(items)))


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def shielded(work: Callable[[], object]) -> None:
    """Does short work that an interrupt must not cut in two, such as starting a thread.

    On the main thread it costs a new thread, and raises RuntimeError if none can start.
    """
    if not on_main_thread():
        work()
        return
    outcome: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            work()
            outcome.put(None)
        except BaseException as failure:
            outcome.put(failure)

    _thread.start_new_thread(run, ())
    if failure := outcome.get():
        raise failure
