"""The `podlink` command."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from podlink import __version__, demo
from podlink.cli import _bench, _doctor, _serve, _status
from podlink.cli._output import printable
from podlink.errors import Code, Error

__all__ = ["main"]

_COMMANDS = {"serve": _serve, "bench": _bench, "status": _status, "doctor": _doctor}
_FAILED, _MISTAKE, _SIGNALLED = 1, 2, 128

_EPILOG = """\
`podlink COMMAND --help` describes a command.

Exit codes: 0 success, 1 the work failed, 2 a mistake in the arguments or files,
130 Ctrl-C, 143 SIGTERM (but 0 if that drains a data set)."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISTAKE, f"{self.prog}: {printable(message)}\nSee `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = _Parser(
        prog="podlink",
        description="Moves tensors between the processes of an ML job.",
        epilog=_EPILOG,
        formatter_class=layout,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"podlink {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    commands.add_parser("demo", help="Trains through kills, and compares the weights.")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=module.SUMMARY,
            epilog=module.DETAILS,
            formatter_class=layout,
            allow_abbrev=False,
        )
        module.add_arguments(command)
    return parser


def _terminate(number: int, _frame: object) -> NoReturn:
    """Unwinds, so that peers are told and child processes end."""
    raise SystemExit(_SIGNALLED + number)


def _run(words: list[str]) -> int:
    if words[:1] == ["demo"]:
        return demo.main(words[1:])
    parser = _parser()
    arguments = parser.parse_args(words)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return _MISTAKE
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except Error as error:
        print(f"podlink {arguments.command}: {printable(error)}", file=sys.stderr)
        return _MISTAKE if error.code == Code.INVALID_ARGUMENT else _FAILED
    except MemoryError:
        print(f"podlink {arguments.command}: out of memory", file=sys.stderr)
        return _FAILED


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command on the main thread, and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    earlier = signal.signal(signal.SIGTERM, _terminate)
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + signal.SIGPIPE
    finally:
        signal.signal(signal.SIGTERM, earlier)
