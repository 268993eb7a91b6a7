"""Draws docs/speed.png from the README's table of speeds."""

import re
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]


def main() -> None:
    rows = re.findall(r"^\| (.+) \| (CPU|CUDA) \| (.+) \| (.+)× \|$", (ROOT / "README.md").read_text("utf-8"), re.M)
    figure = Figure((10, 0.6 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, (*_, speeds) in enumerate(rows):
        ends = [float(number) for number in re.findall(r"[\d.]+", speeds)]
        axes.plot(ends, [index] * len(ends), color="gray")
        axes.scatter(ends, [index] * len(ends), c=["tab:red" if end < 1 else "tab:blue" for end in ends], zorder=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="crossrank's speed over the peer's", ylim=(len(rows) - 0.5, -0.5))
    axes.set_xticks(ticks := [0.25, 0.5, 1, 2, 4, 8], [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(rows)), [f"{job} ({device})" for job, device, *_ in rows])
    axes.secondary_yaxis("right").set_yticks(range(len(rows)), [peer.replace("`", "") for *_, peer, _ in rows])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.savefig(ROOT / "docs" / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
