"""Exceptions from a signal handler, at any point of a wait on the main thread."""

import collections
import itertools
import signal


class Interrupt(KeyboardInterrupt):
    pass


class Interrupter:
    """It must be made and used on the main thread, the only one on which Python runs handlers."""

    def __init__(self, rng):
        self.counts, self._rng, self._armed = collections.Counter(), rng, False
        signal.signal(signal.SIGALRM, self._raise)

    def _raise(self, *_):
        if self._armed:
            self._armed = False
            raise Interrupt

    def through(self, what, iterator):
        """Yields an iterator's items, and asks again each time that it is interrupted."""
        while True:
            taken, ended = [], False
            while not (taken or ended):
                # As often within the microseconds of a call as within a long wait.
                delay = 10 ** self._rng.uniform(-5, -0.7)
                try:
                    try:
                        self._armed = True
                        signal.setitimer(signal.ITIMER_REAL, delay)
                        # No bytecode, and so no handler, runs between the return and the store.
                        taken.extend(itertools.islice(iterator, 1))
                        ended = not taken
                    finally:
                        self._armed = False
                        signal.setitimer(signal.ITIMER_REAL, 0)
                except Interrupt:
                    self.counts[what] += 1
            if ended:
                return
            yield taken.pop()
