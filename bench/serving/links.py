"""`--link`: what joins the stages of a benchmark, such as `tcp,loss=0.5%,mbps=20`."""

import argparse
import math
import re
from typing import NamedTuple

from bench.serving.router import Path

OPTIONS = {"delay": ("mbps",), "tcp": ("loss", "mbps", "queue-ms", "congestion")}
MOST_LOSS = 0.2


class LinkSpec(NamedTuple):
    text: str  # As it was typed. It names the link in tables and results.
    is_tcp: bool
    loss: float = 0.0
    mbps: float | None = None
    queue_ms: float = Path.queue_ms
    congestion: str | None = None

    def path(self, rtt_ms: float) -> Path:
        return Path(rtt_ms=rtt_ms, loss=self.loss, mbps=self.mbps, queue_ms=self.queue_ms)


def parse_link(text: str) -> LinkSpec:
    kind, *parts = (part.strip() for part in text.split(","))
    if kind not in OPTIONS:
        raise argparse.ArgumentTypeError(f"a link is delay or tcp, not {kind!r}")
    options = {}
    for part in parts:
        name, _, value = part.partition("=")
        if name not in OPTIONS[kind] or name in options:
            raise argparse.ArgumentTypeError(f"{part!r}: {kind} takes {'=, '.join(OPTIONS[kind])}=, each once")
        options[name] = value
    if "queue-ms" in options and "mbps" not in options:
        raise argparse.ArgumentTypeError("packets queue only where there is a rate; give mbps= with queue-ms=")
    if not re.fullmatch(r"\w+", options.get("congestion", "any")):
        raise argparse.ArgumentTypeError("congestion= takes the name of a congestion control, such as cubic")
    return LinkSpec(
        text=",".join([kind, *parts]),
        is_tcp=kind == "tcp",
        loss=_loss(options.get("loss", "0%")),
        mbps=_positive("mbps", options["mbps"]) if "mbps" in options else None,
        queue_ms=_positive("queue-ms", options["queue-ms"]) if "queue-ms" in options else Path.queue_ms,
        congestion=options.get("congestion"),
    )


def _loss(text: str) -> float:
    share = _number(text.removesuffix("%")) / 100
    if not text.endswith("%") or not 0 <= share <= MOST_LOSS:
        raise argparse.ArgumentTypeError(f"loss= is a percentage up to {MOST_LOSS:.0%}, such as 0.5%, not {text!r}")
    return share


def _positive(name: str, text: str) -> float:
    if not 0 < _number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{name}= is a number above zero, not {text!r}")
    return float(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
