"""Measure what coding agents depend on: follow-up turns, schemas, and stage 0's own time in a long context."""

import contextlib
import json
import os
import random
import statistics
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.serving.client import Client
from bench.serving.server import Server
from bench.serving.workloads import DOWNLOAD, INVENTORY, LIGHTHOUSE, NOTICE, SCORES
from engine.chat.prompts.corpus import Conversation, read_answers
from engine.chat.prompts.template import ChatTemplate
from engine.cli import flags
from engine.config.policy import resolve
from engine.config.sampling import Sampling
from engine.config.settings import HostSettings
from engine.config.speculation import Speculation
from engine.scheduler.request import Request
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.stats import Stats
from engine.speculation.build import speculation_library
from engine.speculation.cost_model import CostModel, knots_through
from engine.speculation.memory import Memories
from engine.text.generation import Generation
from engine.window import CPU_WINDOW_ROWS, LaneSettings, SegmentOutput, WindowOutput, pages_for
from models.checkpoint.checkpoint import Checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}, "job": {"type": "string"}}
PEOPLE = {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False}
SCHEMA = {"type": "array", "items": PEOPLE, "minItems": 8}
LIST_PEOPLE = 'List eight invented people as JSON, like [{"name": "Ann", "age": 30, "city": "Oslo", "job": "cook"}].'


def main() -> None:
    parser = flags.Parser("bench.agents", __doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help=f"default: {MODEL}")
    add("--cache-dir", type=Path, default=Path("~/.cache/farstage"), metavar="DIR")
    add("--rtt-ms", default="25", metavar="MS", help="between the two stages (default: 25)")
    add("--repeats", type=flags.positive, default=5, metavar="N", help="default: 5")
    add("--trace", type=Path, metavar="FILE", help="instead, say how much of each of its turns the cache would hold")
    add("--chat-template", type=Path, metavar="FILE", help="for --trace (default: the model's)")
    given = vars(parser.parse_args())
    with flags.command():
        if "trace" in given:
            checkpoint = Checkpoint(given["model"], given["cache_dir"].expanduser())
            return _cached_shares(ChatTemplate(checkpoint, given.get("chat_template")), read_answers(given["trace"]))
        _host_time(given["repeats"])
        arguments = [f"--model={given['model']}", f"--cache-dir={given['cache_dir']}", "--local-stages=2"]
        with (
            Server([*arguments, f"--link-rtt-ms={given['rtt_ms']}"]) as server,
            contextlib.closing(Client(server.url)) as client,
        ):
            _follow_up(client, given["repeats"])
            _schema(client, given["repeats"])


def _follow_up(client: Client, repeats: int) -> None:
    texts = [LIGHTHOUSE, INVENTORY, NOTICE, SCORES, DOWNLOAD] * 4
    first = [{"role": "user", "content": "\n\n".join(f"File {n}:\n{text}" for n, text in enumerate(texts))}]
    pairs = []
    for _ in range(repeats):
        fields = {"temperature": 0, "max_tokens": 48, "cache_salt": uuid.uuid4().hex}
        reply = {"role": "assistant", "content": client.measure(first, fields).text}
        again = [*first, reply, {"role": "user", "content": "Which of the files is about a lighthouse?"}]
        pairs.append(
            [client.measure(again, fields | {"cache_salt": salt}) for salt in (fields["cache_salt"], uuid.uuid4().hex)]
        )
    warm, cold = (statistics.median(each.first_token_seconds for each in column) for column in zip(*pairs, strict=True))
    ratios = [cold.first_token_seconds / warm.first_token_seconds for warm, cold in pairs]
    timings = pairs[0][0].timings
    same = all(warm.text == cold.text for warm, cold in pairs)
    print(f"follow-up of {timings['prompt_n']:,} tokens, {timings['cache_n']:,} cached: first token in {warm:.2f} s,")
    print(f"  cold {cold:.2f} s, {_spread(ratios)} sooner; same text: {same}")


def _schema(client: Client, repeats: int) -> None:
    messages = [{"role": "user", "content": LIST_PEOPLE}]
    form = {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}}
    for strategy in "off", "ngram":
        fields = {"temperature": 0, "max_tokens": 128, "speculation": strategy}
        ratios = []
        for _ in range(repeats):
            free, held = (client.measure(messages, fields | extra) for extra in ({}, form))
            ratios.append((held.tokens - 1) / held.decode_seconds / ((free.tokens - 1) / free.decode_seconds))
        print(f"decode speed with a schema over without, speculation {strategy}: {_spread(ratios)}")


def _host_time(repeats: int) -> None:
    for strategy in "off", "ngram":
        pairs = [[_seconds_per_token(context, strategy) for context in (1000, 100_000)] for _ in range(repeats)]
        short, long = (1e6 * statistics.median(column) for column in zip(*pairs, strict=True))
        times = f"{short:.0f} us at 1,000 tokens of context, {long:.0f} us at 100,000"
        print(f"stage 0's time per token, speculation {strategy}: {times}, {_spread([b / a for a, b in pairs])}")


def _seconds_per_token(context: int, strategy: str, count: int = 1000) -> float:
    """The scheduler, the proposers and the text, on a follow-up turn, against stages that answer at once."""
    text = _invented(context - 1000, seed=1) + _invented(1000 + count + 1, seed=0)  # Each context has the same end.
    costs = CostModel(knots_through({1: 0.022, CPU_WINDOW_ROWS: 0.148}), CPU_WINDOW_ROWS, link=0.025)
    library = speculation_library(HostSettings().cache_dir.expanduser())
    scheduler = Scheduler(
        lanes=1,
        pages=pages_for(2 * len(text)),
        prompt_rows=CPU_WINDOW_ROWS,
        costs=costs,
        clock=lambda: 0.0,
        stats=Stats(),
        memories=Memories(library) if library else None,
    )
    policy = resolve(Speculation.model_validate(strategy), False)
    for prompt, tokens in (text[: context - 16], 1), (text[:context], count):
        request = Request(prompt, tokens, frozenset(), LaneSettings(), policy)
        generation = Generation(request, Sampling(), lambda token: b"word ")
        began = 0.0
        scheduler.submit(request)
        while window := scheduler.next_window():
            positions = window.segments[0].positions[len(window.segments[0].positions) - window.segments[0].sampled :]
            answer = SegmentOutput([text[position + 1] for position in positions], [0.0] * len(positions))
            seconds = costs.compute(window.rows, 0)
            for update in scheduler.on_output(WindowOutput(window.id, [answer], [seconds]), seconds + costs.link):
                generation.advance(update, 1.0)
                began = began or (time.process_time() if update.tokens else 0.0)
                if not update.finish:
                    ended = time.process_time()
    return (ended - began) / count


def _invented(length: int, seed: int) -> list[int]:
    """Fresh words, and runs copied from the last thousand."""
    choose = random.Random(seed)
    text = list[int]()
    while len(text) < length:
        start = choose.randrange(max(len(text) - 1000, 0), len(text) + 1)
        text += [choose.randrange(50_000) for _ in range(4)] + text[start : start + 12]
    return text[:length]


def _cached_shares(template: ChatTemplate, answered: Sequence[Conversation]) -> None:
    """By characters, as if each reply had been written as the template writes it back."""
    names = {call["function"]["name"] for message in answered[-1] for call in message.get("tool_calls") or ()}
    tools: list[dict[str, Any]] = [{"type": "function", "function": {"name": name}} for name in sorted(names)]
    held = ""
    shares = []
    for conversation in answered:
        prompt = template.render(conversation[:-1], {}, tools)
        shares.append((len(os.path.commonprefix([held, prompt])), len(prompt)))  # noqa: RUF071
        whole = template.render(conversation, {"add_generation_prompt": False}, tools)
        held = whole if whole.startswith(prompt) else prompt
    each = sorted(cached / length for cached, length in shares[1:] or shares)
    overall = sum(cached for cached, _ in shares) / sum(length for _, length in shares)
    print(json.dumps({"turns": len(shares), "overall": overall, "median": statistics.median(each), "least": each[0]}))


def _spread(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
