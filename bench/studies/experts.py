"""Count the experts that the rows of a window share in a trained model. Nothing is timed."""

import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from bench.studies.routing import Choices, Router
from engine.chat.prompts.corpus import read_corpus
from engine.cli import flags
from engine.errors import SettingsError
from engine.planner.sharing import Routing, touched_evenly

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WIDTHS = 2, 4, 8, 16
LEAD = 32  # Tokens at the start of each text that are only context.
TOKENS = LEAD + 4 * WIDTHS[-1]
FORKS = range(LEAD, TOKENS, 2 * WIDTHS[-1])
PROBES = 8


def main() -> None:
    parser = flags.Parser("bench.experts", __doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help=f"a Hugging Face id or a folder (default: {MODEL})")
    add("--revision", default=None)
    add("--corpus", type=Path, nargs="+", required=True, metavar="FILE", help="prompts or conversations")
    add("--texts", type=flags.positive, default=24, metavar="N", help="evenly spaced in each file (default: 24 in all)")
    given = parser.parse_args()
    with flags.command():
        each = -(-given.texts // len(given.corpus))
        if each * len(given.corpus) < WIDTHS[-1]:
            raise SettingsError(f"--texts must be at least {WIDTHS[-1]}, the most requests in a window")
        corpora = {path: read_corpus(path, keep_answers=True) for path in given.corpus}
        router = Router(given.model, given.revision)
        texts = []
        for path, conversations in corpora.items():
            contents = [messages[-1].get("content") for messages in conversations]
            encoded = [router.encode(content) for content in contents if isinstance(content, str)]
            long = [tokens[:TOKENS] for tokens in encoded if len(tokens) >= TOKENS]
            if len(long) < each:
                raise SettingsError(f"{path} has {len(long)} texts of {TOKENS} tokens or more, and {each} are needed")
            texts += [long[number * len(long) // each] for number in range(each)]
        print(f"{given.model}: {len(texts)} texts of {TOKENS} tokens.\n")
        print("\n".join(report(_windows(router, texts))))


def _windows(router: Router, texts: Sequence[Sequence[int]]) -> dict[str, list[Choices]]:
    """Of each kind, at the greatest width."""
    widest = WIDTHS[-1]
    choose = random.Random(0)
    routed = [router.route(tokens, FORKS, branches=widest) for tokens in texts]
    return {
        "neighbours": [own.text[start : start + widest] for own in routed for start in range(LEAD, TOKENS, widest)],
        "siblings": [siblings for own in routed for siblings in own.siblings],
        "requests": [
            np.stack([own.text[choose.randrange(LEAD, TOKENS)] for own in choose.sample(routed, widest)])
            for _ in range(TOKENS)
        ],
        "random tokens": [router.route(choose.choices(range(router.vocab_size), k=widest)).text for _ in range(PROBES)],
    }


def report(windows: Mapping[str, Sequence[Choices]]) -> Iterator[str]:
    """The experts that a layer reads for a window's first rows, on average."""
    sample = next(iter(windows.values()))[0]
    experts = sample.shape[-1]
    routing = int(sample[0, 0].sum()), experts
    table = {
        kind: [float(np.mean([window[:rows].any(axis=0).mean() for window in own])) for rows in WIDTHS]
        for kind, own in windows.items()
    }
    table["an even choice"] = [touched_evenly(routing, rows) for rows in WIDTHS]
    yield f"| Experts read, of {experts} | {' | '.join(f'{rows} rows' for rows in WIDTHS)} | Exponent |"
    yield "|---" * (2 + len(WIDTHS)) + "|"
    for kind, shares in table.items():
        counts = " | ".join(f"{experts * share:.1f}" for share in shares)
        yield f"| {kind} | {counts} | {_exponent(routing, shares):.2f} |"


def _exponent(routing: Routing, shares: Sequence[float]) -> float:
    """The least-squares fit of `sharing.py`'s model, in logarithms."""
    even_rows = np.log1p(-np.array(shares)) / np.log1p(-touched_evenly(routing, 1))
    widths = np.log(WIDTHS)
    return float(widths @ np.log(even_rows) / (widths @ widths))
