"""A sweep's table, JSON file and plot."""

import dataclasses
import itertools
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from crossrank.bench import report
from crossrank.bench.perf.settings import Measurement, Result, Settings, spare_bits

# Heading, unit and width.
_CASE_COLUMNS = [("size", "(B)", 11), ("count", "(elements)", 13), ("type", "", 9), ("redop", "", 7), ("root", "", 7)]
_SPREAD_COLUMNS = [("min", "(us)", 9), ("max", "(us)", 9), ("p99", "(us)", 9), ("cv", "(%)", 6)]


def header(settings: Settings, ranks: Sequence[str]) -> str:
    s, columns = settings, _columns(settings)
    case_width = sum(width + 1 for *_, width in _CASE_COLUMNS)
    place_width = sum(width + 1 for *_, width in columns[len(_CASE_COLUMNS) :]) // 2
    lines = [
        f" crossrank perf {s.name}: nRanks {len(ranks)} minBytes {s.sizes[0]} maxBytes {s.sizes[-1]}"
        f" warmup iters: {s.warmup_iterations} iters: {s.iterations} agg iters: {s.operations}"
        f" validation: {s.checks} graph: {s.graph_replays} algorithm: {s.algorithm or 'automatic'}",
        *_notes(settings),
        "",
        " Using devices",
        *(f"  Rank {rank:2} {where}" for rank, where in enumerate(ranks)),
        "",
        (" " * case_width + "out-of-place".center(place_width) + "in-place".center(place_width)).rstrip(),
        _line([heading for heading, _, _ in columns], settings) + "timestamp".rjust(21) * s.timestamps,
        _line([unit for _, unit, _ in columns], settings).rstrip(),
    ]
    return "\n".join("#" + line for line in lines)


def row(result: Result, settings: Settings) -> str:
    cells = [str(cell) for cell in (result.size, result.count, result.type, result.redop, result.root)]
    for place in _places([result]):
        figures = [place.host_time if settings.host_time else place.time, place.algbw, place.busbw]
        cells += [*(f"{figure:.2f}" for figure in figures), "N/A" if place.wrong is None else str(place.wrong)]
        cells += [f"{figure:.2f}" for figure in dataclasses.astuple(place.spread)] if place.spread else []
    return " " + _line(cells, settings) + time.strftime("  %Y-%m-%d %H:%M:%S") * settings.timestamps


def footer(results: Sequence[Result], settings: Settings) -> str:
    wrong = count_wrong(results)
    verdict = f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}"
    speed = "" if settings.least_bandwidth is None else " FAILED" if too_slow(results, settings) else " OK"
    return f"{verdict}\n# Avg bus bandwidth    : {_average_busbw(results):g}{speed}"


def too_slow(results: Sequence[Result], settings: Settings) -> bool:
    """nccl-tests allows a tenth less than was asked for."""
    return settings.least_bandwidth is not None and _average_busbw(results) < 0.9 * settings.least_bandwidth


def count_wrong(results: Sequence[Result]) -> int:
    return sum(place.wrong or 0 for place in _places(results))


def write_json(path: Path, settings: Settings, results: Sequence[Result], num_ranks: int, machine: str) -> None:
    document = {
        "machine": machine,
        "ranks": num_ranks,
        "settings": {**dataclasses.asdict(settings), "sizes": list(settings.sizes)},
        "results": [dataclasses.asdict(result) for result in results],
        "out_of_bounds": count_wrong(results),
        "average_bus_bandwidth": _average_busbw(results),
    }
    path.write_text(json.dumps(document, indent=1) + "\n")


def write_plot(path: Path, settings: Settings, results: Sequence[Result], num_ranks: int, machine: str) -> None:
    """Time and bus bandwidth against size, with the median over repeated sweeps."""

    def label(result: Result) -> str:
        return " ".join(str(word) for word in (result.type, result.redop, result.root) if word not in ("none", -1))

    figure = report.new_figure(11, 4.5)
    figure.suptitle(f"{settings.name} on {num_ranks} ranks\n{machine}", fontsize="medium")
    for axes, field, title in zip(figure.subplots(1, 2), ("time", "busbw"), ("time (µs)", "busbw (GB/s)"), strict=True):
        for name, series in itertools.groupby(sorted(results, key=lambda r: (label(r), r.size)), label):
            by_size = {size: list(same) for size, same in itertools.groupby(series, lambda r: r.size)}
            for place, style in ("out_of_place", "o-"), ("in_place", "x--"):
                values = [statistics.median(getattr(getattr(r, place), field) for r in rs) for rs in by_size.values()]
                axes.plot(list(by_size), values, style, label=f"{name}, {place.replace('_', ' ')}")
        axes.set_xscale("symlog", base=2, linthresh=1)
        axes.set(xlabel="size (bytes)", ylabel=title, yscale="log" if field == "time" else "linear")
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize="small")
    figure.savefig(path, dpi=120)


def _notes(s: Settings) -> list[str]:
    notes = [f" The ranks run in groups, by rank {s.split.operation} {s.split.operand}"] if s.split else []
    if any(spare_bits(type, op) for type in s.types for op in s.ops):
        notes.append(" min, max and avg of uint32 and uint64 run on the signed kernels, with data on which they agree")
    return notes


def _columns(settings: Settings) -> list[tuple[str, str, int]]:
    time = "cputime" if settings.host_time else "time"
    place = [(time, "(us)", 10), ("algbw", "(GB/s)", 7), ("busbw", "(GB/s)", 7), ("#wrong", "", 6)]
    return _CASE_COLUMNS + 2 * (place + _SPREAD_COLUMNS if settings.per_iteration else place)


def _line(cells: Sequence[str], settings: Settings) -> str:
    return " ".join(cell.rjust(width) for cell, (*_, width) in zip(cells, _columns(settings), strict=True))


def _places(results: Sequence[Result]) -> list[Measurement]:
    return [place for result in results for place in (result.out_of_place, result.in_place)]


def _average_busbw(results: Sequence[Result]) -> float:
    return statistics.fmean(place.busbw for place in _places(results))
