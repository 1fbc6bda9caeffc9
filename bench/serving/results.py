"""A benchmark's rows, and `driver-result.json`."""

import collections
import dataclasses
import importlib.metadata
import json
import platform
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench.serving.client import Measurement
from engine import __version__
from engine.cli.client import Json, without_password
from engine.errors import SettingsError
from engine.stage.hardware.cores import usable_cores

FORMAT = 1
SECRET_FLAGS = ("--api-key", "--url-key")
HEADINGS = {"model": "model", "split": "split", "link": "link", "concurrency": "requests", "window": "window"}


class Place(NamedTuple):
    """Where a row is in the matrix."""

    workload: str = ""
    model: str | None = None
    split: str | None = None
    rtt_ms: float | None = None  # None for a server that we did not start.
    server: str | None = None  # The name of such a one.
    concurrency: int = 1
    strategy: str = ""
    window: int | None = None  # If it is fixed.
    link: str | None = None  # As `--link` gave it.
    row_width: int | None = None  # If rows were padded to that of a wider model.


@dataclasses.dataclass
class ResultRow:
    place: Place
    repeats: list[list[Measurement]]  # One measurement for each prompt.
    # What the server's metrics rose by.
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @property
    def is_plain(self) -> bool:
        return self.place.strategy.rpartition(" ")[2] == "off"

    def speeds(self) -> list[float]:
        """Tokens per second in each repeat. A reply's first token belongs to its prefill."""
        totals = [(sum(m.tokens - 1 for m in run), sum(m.decode_seconds for m in run)) for run in self.repeats]
        return [tokens / seconds if seconds else 0.0 for tokens, seconds in totals]

    def total(self, timing: str) -> int:
        return sum(measurement.timings.get(timing, 0) for run in self.repeats for measurement in run)

    def texts(self) -> list[list[str]]:
        return [[measurement.text for measurement in run] for run in self.repeats]

    def by_source(self, metric: str) -> collections.Counter[str]:
        counts = collections.Counter[str]()
        for name, count in self.counts.items():
            if found := re.match(rf'farstage_{metric}_total.*source="(\w+)"', name):
                counts[found[1]] += round(count)
        return +counts


def assemble(rows: Sequence[ResultRow], servers: Sequence[Json], long_prompts: Sequence[Json], given: Json) -> Json:
    """`model`, `stages`, `concurrency` and `replies` are those of the first server, for `bench.simulate`."""
    plain = {row.place._replace(strategy=""): row for row in rows if row.is_plain}
    firsts = {row.place.workload: row for row in reversed(rows)}
    packages = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")}
    return {
        "format": FORMAT,
        "machine": {"processor": _processor(), "cores": usable_cores(), "system": platform.system()},
        "versions": {"farstage": __version__, "python": platform.python_version(), **packages},
        "arguments": _without_secrets(sys.argv[1:]),
        "model": servers[0]["model"] if servers else None,
        "stages": servers[0]["stages"] if servers else 2,
        "link_mbps": float(given["link_mbps"]) if "link_mbps" in given else None,
        "concurrency": given["concurrency"][0],
        "pause_seconds": given["pause"],
        "servers": servers,
        "long_prompts": long_prompts,
        "rows": [_summary(row, plain.get(row.place._replace(strategy="", window=None))) for row in rows],
        "replies": {
            name: [{"messages": m.messages, "reply": m.text} for run in row.repeats for m in run]
            for name, row in reversed(firsts.items())
        },
    }


def read(path: Path) -> Json:
    """A file, or the folder that holds it. Rows that lack a part of their place get the file's own."""
    path = path / "driver-result.json" if path.is_dir() else path
    try:
        result = json.loads(path.read_bytes())
        version = result["format"]
        if version != FORMAT:
            raise SettingsError(f"{path} has format {version}, and needs a newer Farstage")
        splits = {server["rtt_ms"]: server["summary"].partition(" ")[0] for server in result["servers"]}
        for row in result["rows"]:
            ours = row["rtt_ms"] is not None
            known = Place(model=result.get("model") if ours else None, split=splits.get(row["rtt_ms"]))
            row |= known._replace(concurrency=result.get("concurrency", 1))._asdict() | row
            row["tokens_per_second_by_repeat"] = [float(speed) for speed in row["tokens_per_second_by_repeat"]]
        return dict(result)
    except SettingsError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SettingsError(f"{path} is not a driver-result.json of bench.run") from None


def varying(rows: Sequence[Json]) -> dict[str, str]:
    """The parts of a place that tell these rows apart, each with its heading."""
    ours = [row for row in rows if row["rtt_ms"] is not None] or rows
    varied = {name for name in HEADINGS if len({row[name] for row in ours}) > 1}
    if any(row["link"] for row in ours):
        varied.add("link")
    return {name: heading for name, heading in HEADINGS.items() if name in varied}


def conditions(result: Json) -> str:
    """What a reader must know of how the figures came about, if there is anything."""
    sentences = []
    if width := next((row["row_width"] for row in result["rows"] if row["row_width"]), None):
        sentences.append(
            f"Rows are padded to {width:,} values on the link; the text and the compute are the model's own."
        )
    if result.get("pause_seconds"):
        sentences.append(f"Each turn follows {result['pause_seconds']:g} s of silence.")
    return " ".join(sentences)


def _summary(row: ResultRow, plain: ResultRow | None) -> Json:
    every = [measurement for run in row.repeats for measurement in run]
    trips = row.total("round_trips")
    drafts = row.total("draft_n")
    # Neighbouring runs share the machine's noise, so the ratio is taken within each repeat.
    ratios = [ours / its for ours, its in zip(row.speeds(), plain.speeds(), strict=True) if its] if plain else []
    proposed = row.by_source("drafts_proposed")
    accepted = row.by_source("drafts_accepted")
    counted = ("early_rejects", "window_grows", "window_shrinks")
    return row.place._asdict() | {
        "tokens_per_second": statistics.median(row.speeds()),
        "tokens_per_second_by_repeat": row.speeds(),
        "against_plain": statistics.median(ratios) if ratios else None,
        "same_text_as_plain": row.texts() == plain.texts() if plain else None,
        "tokens_per_trip": sum(m.tokens - 1 for m in every) / trips if trips else None,
        "acceptance": row.total("draft_n_accepted") / drafts if drafts else None,
        "drafts_by_source": {name: {"proposed": n, "accepted": accepted[name]} for name, n in proposed.most_common()},
        **{name: round(row.counts[f"farstage_{name}_total"]) if drafts and proposed else None for name in counted},
        "first_token_ms": 1000 * statistics.median(m.first_token_seconds for m in every),
        "tokens": sum(m.tokens for m in every),
    }


def _without_secrets(arguments: Sequence[str]) -> list[str]:
    shown = ["…" if before in SECRET_FLAGS else own for before, own in zip(["", *arguments], arguments, strict=False)]
    return [re.sub(f"^({'|'.join(SECRET_FLAGS)})=.*", r"\1=…", without_password(each)) for each in shown]


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
