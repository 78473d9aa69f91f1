"""Runs podlink, its peers and the machine's limits on the same work.

Results go to out/bench: results.json, table.md and chart.svg.
"""

import argparse
import fcntl
import importlib
import importlib.util
import os
import platform
import socket
import struct
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import harness
import report
from harness import HERE, OUT, ROOT, Row, Settings
from kv.trace import TraceError, request_lengths

_PEER_SETTINGS = {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "2"}


def suites() -> list[str]:
    modules = {file.stem.removeprefix("suite_") for file in HERE.glob("suite_*.py")}
    return sorted(modules | {file.stem for file in HERE.glob("*.c")})


def rows_of(suite: str, settings: Settings) -> Iterator[Row]:
    if (HERE / f"suite_{suite}.py").exists():
        return importlib.import_module(f"suite_{suite}").run(settings)
    return harness.rows_of_program(harness.compile_c(HERE / f"{suite}.c"))


def isolate() -> str | None:
    """Starts again in a namespace with only loopback, since the peers listen on every interface.

    Returns None once inside one, or else the reason that there can be none.
    """
    if [name for _, name in socket.if_nameindex()] == ["lo"] or "--inside" in sys.argv:
        _raise_loopback()
        return None
    reason = ""
    for command in (["unshare", "--net"], ["unshare", "--net", "--map-root-user"]):
        try:
            trial = subprocess.run([*command, "true"], capture_output=True, text=True, check=False)
        except OSError as error:
            return f"no network namespace: {error}"
        if trial.returncode == 0:
            os.execvp(command[0], [*command, sys.executable, *sys.argv, "--inside"])
        reason = trial.stderr.strip()
    return f"no network namespace: {reason}"


def _raise_loopback() -> None:
    get_flags, set_flags, up, request = 0x8913, 0x8914, 1, struct.Struct("16sH22x")
    with socket.socket() as control:
        _, flags = request.unpack(fcntl.ioctl(control, get_flags, request.pack(b"lo", 0)))
        if not flags & up:
            fcntl.ioctl(control, set_flags, request.pack(b"lo", flags | up))


def machine() -> dict[str, object]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "processor": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "python": platform.python_version(),
    }


def render(rows: list[Row]) -> None:
    (OUT / "table.md").write_text(report.table(rows))
    if importlib.util.find_spec("matplotlib") is None:
        print("no chart: matplotlib is not installed", file=sys.stderr)
    elif not report.draw(rows, OUT / "chart.svg"):
        (OUT / "chart.svg").unlink(missing_ok=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(suites())} (default: all)")
    parser.add_argument("--quick", action="store_true", help="fewer turns")
    parser.add_argument("--only", default="", metavar="TEXT", help="only work so named")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="replay a Mooncake trace")
    parser.add_argument(
        "--render", nargs="+", type=Path, metavar="JSON", help="only render earlier results"
    )
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.suites) - set(suites())):
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(suites())}")
    if arguments.trace:
        try:
            request_lengths(arguments.trace)
        except TraceError as error:
            parser.exit(2, f"{error}\n")
    if not arguments.suites:
        arguments.suites = ["trace"] if arguments.trace else suites()
    return arguments


def main() -> int:
    arguments = parse_arguments()
    OUT.mkdir(parents=True, exist_ok=True)
    if arguments.render:
        render([row for file in arguments.render for row in report.load(file)])
        return 0
    settings = Settings(arguments.quick, arguments.trace, arguments.only, isolate())
    os.environ.update(_PEER_SETTINGS)
    sys.path.insert(1, str(ROOT / "bindings" / "python"))

    rows, broken = [], []
    print(report.HEADER)
    for suite in arguments.suites:
        try:
            for row in rows_of(suite, settings):
                rows.append(row)
                print(report.line(row).replace("<br>", "\n    "), flush=True)
        except Exception:
            traceback.print_exc()
            broken.append(suite)
    report.save(rows, machine(), OUT / "results.json")
    render(rows)
    verdicts = [ratio.met for row in rows for ratio in row.ratios if ratio.met is not None]
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met; see {OUT / 'table.md'}")
    if broken:
        print(f"these suites failed: {', '.join(broken)}", file=sys.stderr)
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
