"""Renders the benchmark's results as a Markdown table and a chart."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path

from harness import Figure, Ratio, Row

HEADER = "| Work | Median (interquartile range; CPU s/GB) | Ratios |\n|---|---|---|"


def save(rows: Sequence[Row], machine: dict[str, object], file: Path) -> None:
    described = {"machine": machine, "rows": [dataclasses.asdict(row) for row in rows]}
    file.write_text(json.dumps(described, indent=1) + "\n")


def load(file: Path) -> list[Row]:
    return [
        Row(
            row["work"],
            row["unit"],
            {name: Figure(**figure) for name, figure in row["figures"].items()},
            [Ratio(**ratio) for ratio in row["ratios"]],
            row["notes"],
        )
        for row in json.loads(file.read_text())["rows"]
    ]


def number(value: float) -> str:
    """Three significant digits, with no exponent."""
    places = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{round(value, places):,.{max(places, 0)}f}"


def _figure(name: str, figure: Figure, unit: str) -> str:
    details = [f"{number(figure.p25)} to {number(figure.p75)}"] if figure.p25 != figure.p75 else []
    if figure.cpu_seconds_per_gb:
        details.append(number(figure.cpu_seconds_per_gb))
    return f"{name}: {number(figure.median)} {unit}" + f" ({'; '.join(details)})" * bool(details)


def _ratio(ratio: Ratio, row: Row) -> str:
    text = f"{number(ratio.value)}" + (f"x {ratio.against}" if ratio.against else f" {row.unit}")
    if len({other.of for other in row.ratios}) > 1:
        text = f"{ratio.of}: {text}"
    if ratio.met is None:
        return text
    bound = f"≥ {ratio.at_least:g}" if ratio.at_least is not None else f"≤ {ratio.at_most:g}"
    return f"{text} ({bound}: {'met' if ratio.met else '**missed**'})"


def line(row: Row) -> str:
    cells = [
        [row.work, *(f"*{note}*" for note in row.notes)],
        [_figure(name, figure, row.unit) for name, figure in row.figures.items()],
        [_ratio(ratio, row) for ratio in row.ratios],
    ]
    return "| " + " | ".join("<br>".join(cell).replace("|", r"\|") for cell in cells) + " |"


def table(rows: Sequence[Row]) -> str:
    return "\n".join([HEADER, *map(line, rows)]) + "\n"


def draw(rows: Sequence[Row], file: Path) -> bool:
    """Draws a panel for each row of rates, and says whether there were any."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure as Canvas

    rows = [row for row in rows if row.unit.endswith("/s") and len(row.figures) > 1]
    if not rows:
        return False
    columns = min(3, len(rows))
    lines = math.ceil(len(rows) / columns)
    canvas = Canvas(figsize=(4.6 * columns, 1.9 * lines), layout="constrained")
    for i, row in enumerate(rows):
        panel = canvas.add_subplot(lines, columns, i + 1)
        names, figures = list(row.figures), list(row.figures.values())
        bars = panel.barh(
            names,
            [figure.median for figure in figures],
            xerr=[[f.median - f.p25 for f in figures], [f.p75 - f.median for f in figures]],
            color=["#1f6feb" if name.startswith("podlink") else "#adb5bd" for name in names],
        )
        panel.bar_label(bars, [number(figure.median) for figure in figures], padding=3, size=8)
        panel.set_title(f"{row.work} ({row.unit})", size=9, loc="right")
        panel.tick_params(labelsize=8, length=0)
        panel.set_xticks([])
        panel.margins(x=0.18)
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "podlink"}):
        canvas.savefig(file, metadata={"Date": None})
    return True
