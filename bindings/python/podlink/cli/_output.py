"""What the commands print: safe text, figures, tables and a progress bar."""

import os
import shutil
import sys
from collections.abc import Iterable, Sequence

_BAR_CELLS = 24
_ERASE_LINE = "\r\x1b[K"


def printable(value: object) -> str:
    """One line with no control character, so that a peer's text cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    power = 0
    while value >= step and power < len(units) - 1:
        value, power = value / step, power + 1
    return f"{value:.0f} {units[power]}" if value >= 100 else f"{value:.3g} {units[power]}"


def size(nbytes: float) -> str:
    return _scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def rate(bytes_per_second: float) -> str:
    return _scaled(bytes_per_second, 1000, ("B/s", "kB/s", "MB/s", "GB/s"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s"))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Indented lines with the columns aligned, or none if there is no row."""
    cells = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return lines if len(lines) > 1 else []


class Progress:
    """A bar on stderr, if that is a terminal. Leaving its `with` block erases it."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._shown = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"

    def update(self, fraction: float) -> None:
        bar = "#" * round(min(fraction, 1) * _BAR_CELLS)
        line = f"{self._label} [{bar:.<{_BAR_CELLS}}] {min(fraction, 1):4.0%}"
        self._draw(line[: shutil.get_terminal_size().columns - 1])

    def _draw(self, line: str) -> None:
        if self._shown:
            print(_ERASE_LINE + line, end="", file=sys.stderr, flush=True)

    def __enter__(self) -> "Progress":
        self.update(0)
        return self

    def __exit__(self, *exception: object) -> None:
        self._draw("")
