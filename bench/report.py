"""The rows of a benchmark: as a table, and as `driver-result.json`."""

import dataclasses
import importlib.metadata
import json
import platform
import statistics
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from bench.client import Measurement
from engine.stage.cores import usable_cores

FORMAT = 1


@dataclasses.dataclass
class Row:
    workload: str
    rtt_ms: float | None  # None for a server that we did not start.
    strategy: str
    repeats: list[list[Measurement]] = dataclasses.field(default_factory=list)  # One measurement for each prompt.

    def speeds(self) -> list[float]:
        """Tokens per second in each repeat. A reply's first token belongs to its prefill."""
        totals = [(sum(m.tokens - 1 for m in run), sum(m.decode_seconds for m in run)) for run in self.repeats]
        return [tokens / seconds if seconds else 0.0 for tokens, seconds in totals]

    def total(self, timing: str) -> int:
        return sum(measurement.timings.get(timing, 0) for run in self.repeats for measurement in run)

    def texts(self) -> list[list[str]]:
        return [[measurement.text for measurement in run] for run in self.repeats]


def summarise(rows: list[Row]) -> list[dict[str, Any]]:
    plain_rows = {(row.workload, row.rtt_ms): row for row in rows if row.strategy == "off"}
    summaries = []
    for row in rows:
        every = [measurement for run in row.repeats for measurement in run]
        plain, trips, drafts = (
            plain_rows.get((row.workload, row.rtt_ms)),
            row.total("round_trips"),
            row.total("draft_n"),
        )
        # Neighbouring runs share the machine's noise, so the ratio is taken within each repeat.
        ratios = [ours / its for ours, its in zip(row.speeds(), plain.speeds(), strict=True) if its] if plain else []
        summaries.append(
            {
                "workload": row.workload,
                "rtt_ms": row.rtt_ms,
                "strategy": row.strategy,
                "tokens_per_second": statistics.median(row.speeds()),
                "tokens_per_second_by_repeat": row.speeds(),
                "against_plain": statistics.median(ratios) if ratios else None,
                "same_text_as_plain": row.texts() == plain.texts() if plain else None,
                "tokens_per_trip": sum(m.tokens - 1 for m in every) / trips if trips else None,
                "acceptance": row.total("draft_n_accepted") / drafts if drafts else None,
                "first_token_ms": 1000 * statistics.median(m.first_token_seconds for m in every),
                "tokens": sum(m.tokens for m in every),
            }
        )
    return summaries


def table(summaries: list[dict[str, Any]]) -> Table:
    forms = {
        "workload": ("workload", "{}"),
        "rtt_ms": ("RTT ms", "{:g}"),
        "strategy": ("strategy", "{}"),
        "tokens_per_second": ("tok/s", "{:.1f}"),
        "range": ("range", "{0[0]:.1f}-{0[1]:.1f}"),
        "against_plain": ("vs off", "{:.2f}x"),
        "tokens_per_trip": ("tok/trip", "{:.2f}"),
        "acceptance": ("accepted", "{:.0%}"),
        "first_token_ms": ("TTFT ms", "{:.0f}"),
        "same_text_as_plain": ("same text", "{}"),
    }
    result = Table(*(heading for heading, _ in forms.values()), box=None, pad_edge=False)
    for summary in summaries:
        speeds = summary["tokens_per_second_by_repeat"]
        values = summary | {"range": (min(speeds), max(speeds))}
        result.add_row(
            *(Text("" if values[name] is None else form.format(values[name])) for name, (_, form) in forms.items())
        )
    return result


def replies(rows: list[Row]) -> dict[str, list[dict[str, Any]]]:
    """What the first target said, for `bench.simulate` to replay."""
    firsts = {row.workload: row for row in reversed(rows)}
    return {
        name: [{"messages": m.messages, "reply": m.text} for run in row.repeats for m in run]
        for name, row in reversed(firsts.items())
    }


def write(path: Path, facts: dict[str, Any]) -> None:
    machine = {"processor": _processor(), "cores": usable_cores(), "system": platform.system()}
    versions = {"python": platform.python_version(), "jax": importlib.metadata.version("jax")}
    result = {"format": FORMAT, "machine": machine, "versions": versions}
    path.write_text(json.dumps(result | facts, indent=2) + "\n", encoding="utf-8")


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
