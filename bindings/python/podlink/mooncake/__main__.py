"""Runs a command in which `mooncake.engine` is podlink's, also for the processes it starts."""

import argparse
import os
import signal
import sys
from pathlib import Path

_CANNOT_RUN, _NOT_FOUND = 126, 127  # as in a shell


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m podlink.mooncake", description=__doc__)
    parser.add_argument("command", help="such as vllm or sglang")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on unchanged")
    command = sys.argv[1:]
    parser.parse_args(command[:1])

    first = str(Path(__file__).with_name("_path"))
    path = os.pathsep.join(filter(None, [first, os.environ.get("PYTHONPATH")]))
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": path})
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        print(f"podlink.mooncake: cannot run {command[0]!r}: {reason}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN


if __name__ == "__main__":
    sys.exit(main())
