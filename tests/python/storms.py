"""Timer signals whose handler raises at a random point of a call."""

import contextlib
import gc
import itertools
import random
import signal
import sys

import pytest

# pytest-timeout's usual way takes the timer.
OWN_TIMER = pytest.mark.timeout(300, method="thread")
EXACT_RETURNS = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="Python 3.10 runs handlers between a return and its caller"
)


class Storm:
    """Raises inside podlink only, so that a test's own books stay right."""

    def __init__(self, make):
        self.make, self.count = make, 0
        self.armed = self.raised = self.spared = None

    def handle(self, _, frame):
        caller = frame
        while caller and not caller.f_globals["__name__"].startswith("podlink"):
            caller = caller.f_back
        if caller and self.armed and frame.f_code is not self.spared:
            self.armed, self.raised = False, self.make()
            raise self.raised

    def call(self, function, *arguments, within=1e-4, **options):
        """Returns the result, or None after an interrupt, which must come out as it went in."""
        result = caught = self.raised = None
        self.armed = True
        signal.setitimer(signal.ITIMER_REAL, 1e-6 + within * random.random())
        try:
            result = function(*arguments, **options)
        except BaseException as exception:
            if self.raised is None:
                raise
            caught = exception
        finally:
            self.armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
        assert caught is self.raised
        self.count += caught is not None
        return result

    def lasting(self, interrupts):
        """Counts rounds until that many interrupts have landed."""
        return itertools.takewhile(lambda _: self.count < interrupts, itertools.count())


@contextlib.contextmanager
def raising(make):
    storm = Storm(make)
    earlier = signal.signal(signal.SIGALRM, storm.handle)
    gc.disable()  # the finalizers of other tests' garbage would swallow interrupts
    try:
        yield storm
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
