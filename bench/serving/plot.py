"""Tokens per second against round trip, with a panel for each workload."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bench.serving.results import varying
from engine.cli.client import Json

# Text stays text, so that the file is small, and nothing in it changes from run to run but the data.
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "farstage", "text.parse_math": False, "font.size": 10}


def plot(rows: Sequence[Json], path: Path, caption: str = "") -> None:
    """A server that we did not start has no round trip that we know, and is a level line."""
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    ours = [row for row in rows if row["rtt_ms"] is not None]
    rows = [row | {"split": row["split"] and _shape(row, ours)} for row in rows]
    shown = varying(rows)

    def label(row: Json) -> str:
        return ", ".join([row["strategy"], *(f"{heading} {row[name]}" for name, heading in shown.items() if row[name])])

    colours = dict(zip(dict.fromkeys(map(label, rows)), itertools.cycle(f"C{n}" for n in range(10)), strict=False))
    with matplotlib.rc_context(STYLE):
        figure = Figure((1.5 + 2.8 * len(workloads), 3.2), layout="constrained")
        for workload, axes in zip(workloads, figure.subplots(1, len(workloads), squeeze=False)[0], strict=True):
            for name, colour in colours.items():
                line = sorted(
                    (r for r in rows if (r["workload"], label(r)) == (workload, name)), key=lambda r: r["rtt_ms"] or 0
                )
                speeds = [row["tokens_per_second"] for row in line]
                rtts = [row["rtt_ms"] for row in line]
                if None in rtts:
                    axes.axhline(speeds[0], color=colour, linestyle="--", label=name)
                    continue
                axes.plot(rtts, speeds, "o-", color=colour, label=name)
                slowest = [min(row["tokens_per_second_by_repeat"]) for row in line]
                fastest = [max(row["tokens_per_second_by_repeat"]) for row in line]
                axes.vlines(rtts, slowest, fastest, color=colour)
            axes.set(title=workload, xlabel="round trip, ms", ylim=0, xticks=sorted({row["rtt_ms"] for row in ours}))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", alpha=0.3)
        figure.axes[0].set_ylabel("generated tok/s")
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
        if caption:
            figure.supxlabel(caption, fontsize=8)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _shape(row: Json, ours: Sequence[Json]) -> str:
    """Its split; or only how many stages it has, if a planned split differs from one round trip to the next."""
    stages = row["split"].count("+")
    alike = [other for other in ours if (other["model"], other["split"].count("+")) == (row["model"], stages)]
    everywhere = {other["rtt_ms"] for other in alike} == {o["rtt_ms"] for o in alike if o["split"] == row["split"]}
    return str(row["split"]) if everywhere else f"in {stages + 1}"
