"""A result as people read it: a table in the terminal and in Markdown, and its comparison with another."""

import importlib.util
import json
import logging
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from bench.serving.results import Place, conditions, varying
from engine.cli.client import Json
from engine.errors import SettingsError

log = logging.getLogger(__name__)

Cells = list[dict[str, str]]  # Each row's, by heading.


def publish(folder: Path, result: Json) -> None:
    (folder / "driver-result.json").write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")
    tables = [_cells(result["rows"])]
    if result["long_prompts"]:
        tables.append(_long_prompt_cells(result["long_prompts"]))
    parts = [markdown(cells) for cells in tables]
    for cells in tables:
        show(cells)
    if caption := conditions(result):
        print(caption)
        parts.append(caption + "\n")
    (folder / "results.md").write_text("\n".join(parts), encoding="utf-8")
    if any(row["same_text_as_plain"] is False for row in result["rows"]):
        log.warning("warning: a strategy changed the text; `python -m bench.check` shows where, and by what margin")
    if importlib.util.find_spec("matplotlib"):
        from bench.serving.plot import plot

        plot(result["rows"], folder / "speed.svg", caption)
        log.info("wrote driver-result.json, results.md and speed.svg in %s", folder)
    else:
        log.info("wrote driver-result.json and results.md in %s; speed.svg needs `farstage[plot]`", folder)


def show(cells: Cells) -> None:
    table = Table(*cells[0], box=None, pad_edge=False)
    for row in cells:
        table.add_row(*(Text(re.sub("[\x00-\x1f\x7f-\x9f]", " ", cell)) for cell in row.values()))
    Console(width=None if sys.stdout.isatty() else 240).print(table)


def markdown(cells: Cells) -> str:
    def line(texts: Any) -> str:
        return "| " + " | ".join(re.sub(r"[\\|<*_`\[&]", r"\\\g<0>", " ".join(text.split())) for text in texts) + " |\n"

    return line(cells[0]) + "|---" * len(cells[0]) + "|\n" + "".join(line(row.values()) for row in cells)


def comparison(before: Json, after: Json) -> Cells:
    def key(row: Json) -> tuple[Any, ...]:  # A planned split may come out differently each time.
        stages = (row["split"] or "").count("+")
        apart = ["split", "server"]
        if row["rtt_ms"] is None:
            apart.append("model")  # Another server names its model as it likes.
        return stages, *(row[name] for name in Place._fields if name not in apart)

    exact = {(key(row), row["split"]): row for row in before["rows"]}
    near = {key(row): row for row in before["rows"]}
    pairs = []
    for row in after["rows"]:
        earlier = exact.get((key(row), row["split"])) or near.get(key(row))
        if earlier:
            pairs.append((earlier, row))
    if not pairs:
        raise SettingsError("the two results have no row in common")
    if lone := len(before["rows"]) + len(after["rows"]) - 2 * len(pairs):
        log.info("%d rows are in only one of them", lone)
    if before.get("machine") != after.get("machine"):
        log.warning("warning: they are from different machines")
    cells = _places([new for _, new in pairs])
    for own, pair in zip(cells, pairs, strict=True):
        old, new = (row["tokens_per_second_by_repeat"] for row in pair)
        own |= {"before": _speed(old), "after": _speed(new)}
        own["ratio"] = f"{statistics.median(new) / statistics.median(old):.2f}x" if statistics.median(old) else ""
        overlap = "yes" if min(old) <= max(new) and min(new) <= max(old) else "no"
        own["ranges overlap"] = overlap if min(len(old), len(new)) > 1 else "unknown: one repeat"
    return cells


def _cells(rows: Sequence[Json]) -> Cells:
    forms: dict[str, tuple[str, Callable[[Any], str]]] = {
        "tokens_per_second_by_repeat": ("tok/s (range)", _speed),
        "against_plain": ("vs off", "{:.2f}x".format),
        "first_token_ms": ("TTFT ms", "{:.0f}".format),
        "tokens_per_trip": ("tok/trip", "{:.2f}".format),
        "accepted": ("accepted", str),
        "early_rejects": ("rejects", str),
        "window_grows": ("grows", str),
        "window_shrinks": ("shrinks", str),
        "same_text_as_plain": ("same text", lambda same: "yes" if same else "NO"),
    }
    rows = [row | {"accepted": _acceptance(row)} for row in rows]
    return [
        own | {heading: "" if row[name] is None else form(row[name]) for name, (heading, form) in forms.items()}
        for own, row in zip(_places(rows), rows, strict=True)
    ]


def _long_prompt_cells(rows: Sequence[Json]) -> Cells:
    return [
        own | {"prompt tokens": str(row["prompt_tokens"]), "TTFT s": f"{row['first_token_seconds']:.1f}"}
        for own, row in zip(_places(rows), rows, strict=True)
    ]


def _places(rows: Sequence[Json]) -> Cells:
    shown = varying(rows)
    return [
        {"workload": row["workload"], "RTT ms": "" if row["rtt_ms"] is None else f"{row['rtt_ms']:g}"}
        | {"strategy": row["strategy"]}
        | {heading: str(row[name] or "") for name, heading in shown.items()}
        for row in rows
    ]


def _speed(speeds: Sequence[float]) -> str:
    median = f"{statistics.median(speeds):.1f}"
    if len(speeds) == 1:
        return median
    return f"{median} ({min(speeds):.1f}-{max(speeds):.1f})"


def _acceptance(row: Json) -> str:
    """Another server does not say whose drafts they were."""
    shares = [f"{name} {own['accepted'] / own['proposed']:.0%}" for name, own in row["drafts_by_source"].items()]
    return ", ".join(shares) or ("" if row["acceptance"] is None else f"{row['acceptance']:.0%}")
