"""Benchmark results as Markdown tables, JSON and plots."""

import dataclasses
import json
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from crossrank.errors import require_extra
from crossrank.runtime.resources import limits


@dataclass(frozen=True)
class Row:
    case: str
    ours: float
    peers: Mapping[str, float] = field(default_factory=dict)
    floor: float | None = None  # the best that the hardware allows
    note: str = ""

    @staticmethod
    def of(case: str, times: Mapping[str, float], floor: float | None = None, note: str = "") -> "Row":
        """From a result of `timing.compare` in which our candidate is named "ours"."""
        return Row(case, times["ours"], {name: time for name, time in times.items() if name != "ours"}, floor, note)


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Row]
    note: str = ""
    unit: str = "µs"  # more is better in a unit that ends in "/s"

    def speedup(self, row: Row) -> float | None:
        """Over the row's best peer."""
        rate = self.unit.endswith("/s")
        return min((row.ours / peer if rate else peer / row.ours for peer in row.peers.values()), default=None)

    @property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.peers))

    def __str__(self) -> str:
        speedups = [self.speedup(row) for row in self.rows]
        columns = {
            self.unit: [row.case for row in self.rows],
            "crossrank": [_figure(row.ours) for row in self.rows],
            **{name: [_figure(row.peers.get(name)) for row in self.rows] for name in self.peers},
            "speedup": [f"{speedup:.2f}×" if speedup else "" for speedup in speedups],
            "floor": [_figure(row.floor) for row in self.rows],
            "note": [row.note for row in self.rows],
        }
        notes = [self.note] if self.note else []
        if len(known := [speedup for speedup in speedups if speedup]) > 1:
            notes.append(f"Geometric mean of the speedups: {statistics.geometric_mean(known):.2f}×.")
        shown = {heading: cells for heading, cells in columns.items() if any(cells)}
        return "\n\n".join([f"### {self.title}", _markdown(shown, left=(self.unit, "note")), *notes])


def machine(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        hardware = f"{limits.usable_cores()} cores of {model[1] if model else platform.machine()}"
    return ", ".join([hardware, *(f"{name} {version(name)}" for name in ("torch", "triton", "numba"))])


def byte_size(num_bytes: int) -> str:
    shift = next(
        shift for shift in (30, 20, 10, 0) if num_bytes >> shift and num_bytes % (1 << shift) == 0 or not shift
    )
    return f"{num_bytes >> shift} {('B', 'KiB', 'MiB', 'GiB')[shift // 10]}"


def write_report(folder: Path, suite: str, tables: Sequence[Table], hardware: str) -> None:
    """SUITE.md, SUITE.json and SUITE.png."""
    records = [dataclasses.asdict(table) for table in tables]
    for table, record in zip(tables, records, strict=True):
        record["rows"] = [{**dataclasses.asdict(row), "speedup": table.speedup(row)} for row in table.rows]
    (folder / f"{suite}.json").write_text(json.dumps({"machine": hardware, "tables": records}, indent=1) + "\n")
    text = [f"## {suite}", hardware, *map(str, tables), f"![{suite}]({suite}.png)\n"]
    (folder / f"{suite}.md").write_text("\n\n".join(text), encoding="utf-8")
    _plot(tables).savefig(folder / f"{suite}.png", dpi=120)


def new_figure(width: float, height: float) -> Any:
    return require_extra("matplotlib.figure", "plots").Figure((width, height), layout="constrained")


def _plot(tables: Sequence[Table]) -> Any:
    heights = [1.2 + 0.3 * len(table.rows) for table in tables]
    figure = new_figure(10, sum(heights))
    for axes, table in zip(
        figure.subplots(len(tables), squeeze=False, height_ratios=heights).flat, tables, strict=True
    ):
        series: list[tuple[str, str, list[float | None]]] = [("crossrank", "o", [row.ours for row in table.rows])]
        series += [(name, "x", [row.peers.get(name) for row in table.rows]) for name in table.peers]
        for name, marker, values in [*series, ("floor", "|", [row.floor for row in table.rows])]:
            if any(values):
                axes.plot(values, range(len(values)), marker, label=name, markersize=8)
        axes.set_yticks(range(len(table.rows)), [row.case for row in table.rows])
        axes.set(title=table.title, xscale="log", xlabel=table.unit, ylim=(len(table.rows) - 0.5, -0.5))
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    return figure


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _markdown(columns: Mapping[str, Sequence[str]], left: Sequence[str]) -> str:
    padded = []
    for heading, cells in columns.items():
        width = max(3, len(heading), *map(len, cells))
        pad, rule = (str.ljust, "-" * width) if heading in left else (str.rjust, "-" * (width - 1) + ":")
        padded.append([pad(cell, width) for cell in (heading, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))
