"""Rewrite the tables in the README and the docs from the result files in docs/results. Run it in a checkout."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from bench.serving import results
from bench.serving.links import parse_link
from engine.cli import flags
from engine.cli.client import Json

PAGES = "README.md", "docs/benchmarks.md", "docs/links.md", "docs/planning.md"
BLOCK = re.compile(r"(<!-- (\w+) of (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADINGS = {"copying": "Copying", "editing": "Editing code", "prose": "New prose"}


def main() -> None:
    flags.Parser("bench.tables", __doc__).parse_args()
    with flags.command():
        for page in PAGES:
            Path(page).write_text(regenerated(Path(), page), encoding="utf-8")


def regenerated(root: Path, page: str) -> str:
    """A table stands between `<!-- KIND of FILE -->` and `<!-- end -->`."""

    def block(found: re.Match[str]) -> str:
        opening, kind, file, closing = found.groups()
        return opening + KINDS[kind](root / "docs" / "results" / file) + closing

    return BLOCK.sub(block, (root / page).read_text(encoding="utf-8"))


def _printed(path: Path) -> str:
    """The table in what a command printed."""
    return "".join(line for line in path.read_text(encoding="utf-8").splitlines(keepends=True) if line.startswith("|"))


def _headline(path: Path) -> str:
    pairs = _against_plain(path)
    rtts = sorted({plain["rtt_ms"] for plain, _ in pairs})
    lines = []
    for workload, heading in HEADINGS.items():
        own = [pair for pair in pairs if pair[0]["workload"] == workload]
        lines.append([heading, *(f"{_speed(plain)} → **{_speed(guessed)}**" for plain, guessed in own)])
    return _table(["Round trip", *(f"{rtt:g} ms" for rtt in rtts)], lines)


def _speeds(path: Path) -> str:
    lines = [
        [
            plain["workload"],
            f"{plain['rtt_ms']:g}",
            _speed_and_range(plain),
            f"`{guessed['strategy']}`",
            _speed_and_range(guessed),
            f"{guessed['against_plain']:.2f}",
            f"{guessed['tokens_per_trip']:.2f}",
        ]
        for plain, guessed in _against_plain(path)
    ]
    return _table(["Workload", "RTT, ms", "`off`, tok/s", "Strategy", "tok/s", "Over `off`", "Tokens a trip"], lines)


def _peers(pattern: Path) -> str:
    """A line for each run with a `--url`: our speeds, and the best of the other servers'."""
    lines = {}
    for path in pattern.parent.glob(pattern.name):
        rows = results.read(path)["rows"]
        rtt_ms = rows[0]["rtt_ms"]
        lines[rtt_ms] = [f"{rtt_ms:g} ms"]
        for workload in HEADINGS:
            own = [row for row in rows if row["workload"] == workload]
            plain, guessed = (row for row in own if row["rtt_ms"] is not None)
            theirs = max(row["tokens_per_second"] for row in own if row["rtt_ms"] is None)
            lines[rtt_ms].append(f"{_speed(plain)} → **{_speed(guessed)}** ({_figure(theirs)})")
    return _table(["Round trip", *HEADINGS.values()], [lines[rtt_ms] for rtt_ms in sorted(lines)])


def _links(path: Path) -> str:
    """A line for each link, and in each cell the speed without speculation, with it, and their ratio."""
    result = results.read(path)
    pairs = _against_plain(path)
    long_prompts = {row["link"]: row for row in result["long_prompts"]}
    workloads = list(dict.fromkeys(plain["workload"] for plain, _ in pairs))
    lines = []
    for link in dict.fromkeys(plain["link"] for plain, _ in pairs):
        line = [_link_name(link)]
        for plain, guessed in pairs:
            if plain["link"] == link:
                line.append(f"{_speed(plain)} → **{_speed(guessed)}** ({guessed['against_plain']:.2f}x)")
        if long_prompts:
            line.append(f"{long_prompts[link]['first_token_seconds']:.1f} s")
        lines.append(line)
    headings = ["Link", *(HEADINGS.get(workload, workload) for workload in workloads)]
    if long_prompts:
        headings.append(f"First token after {result['long_prompts'][0]['prompt_tokens']:,} tokens")
    return _table(headings, lines)


def _kept(path: Path) -> str:
    """Each link's speeds with speculation, as shares of the first link's."""
    speeds: dict[str, dict[str, float]] = {}
    for _, guessed in _against_plain(path):
        speeds.setdefault(guessed["link"], {})[guessed["workload"]] = guessed["tokens_per_second"]
    first, *others = speeds
    lines = [
        [_link_name(link), *(f"{speeds[link][workload] / speed:.0%}" for workload, speed in speeds[first].items())]
        for link in others
    ]
    return _table(["Link", *(HEADINGS.get(workload, workload) for workload in speeds[first])], lines)


def _link_name(text: str) -> str:
    link = parse_link(text)
    parts = ["TCP" if link.is_tcp else "Delay line"]
    if link.congestion:
        parts.append(f"held to {link.congestion}")
    if link.loss:
        parts.append(f"{100 * link.loss:g}% loss")
    if link.mbps:
        parts.append(f"{link.mbps:g} Mbit/s")
    return ", ".join(parts)


def _against_plain(path: Path) -> list[tuple[Json, Json]]:
    """Each row that speculates, after the plain one that it ran beside."""
    rows = results.read(path)["rows"]
    place = operator.itemgetter("workload", "rtt_ms", "link")
    plain = {place(row): row for row in rows if row["strategy"] == "off"}
    return [(plain[place(row)], row) for row in rows if row["strategy"] != "off"]


def _speed(row: Json) -> str:
    return _figure(row["tokens_per_second"])


def _speed_and_range(row: Json) -> str:
    speeds = row["tokens_per_second_by_repeat"]
    return f"{_speed(row)} ({_figure(min(speeds))} to {_figure(max(speeds))})"


def _figure(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"


def _table(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    head = f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|\n"
    return head + "".join(f"| {' | '.join(line)} |\n" for line in lines)


KINDS: dict[str, Callable[[Path], str]] = {
    "table": _printed,
    "headline": _headline,
    "peers": _peers,
    "speeds": _speeds,
    "links": _links,
    "kept": _kept,
}
