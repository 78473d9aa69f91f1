"""The logger "podlink.mooncake", which is never silent: a return code cannot carry a reason."""

import logging
import sys

logger = logging.getLogger("podlink.mooncake")


class _Unheard(logging.Handler):
    """Prints a record that no handler of the program's gets. vLLM handles only its own loggers."""

    def emit(self, record: logging.LogRecord) -> None:
        at: logging.Logger | None = logger
        while at is not None:
            if any(not isinstance(each, (_Unheard, logging.NullHandler)) for each in at.handlers):
                return
            at = at.parent if at.propagate else None
        try:
            print(record.getMessage(), file=sys.stderr)
        except (OSError, ValueError):
            self.handleError(record)


logger.addHandler(_Unheard())
