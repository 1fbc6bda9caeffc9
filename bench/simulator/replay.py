"""Recorded turns, and how fast the real scheduler gives them on modelled hosts."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.simulator.scripts import Replay
from bench.simulator.simulator import Hosts, Simulator
from engine.chat.prompts.corpus import read_answers
from engine.chat.prompts.messages import plain_messages
from engine.chat.prompts.template import ChatTemplate
from engine.config.policy import resolve
from engine.config.speculation import Speculation
from engine.scheduler.request import Request, Update
from engine.tokenizer import Tokenizer
from engine.window import CPU_WINDOW_ROWS, LaneSettings, pages_for
from models.checkpoint.checkpoint import Checkpoint


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]


class Outcome(NamedTuple):
    speed: float  # Tokens per second of each request, after its first.
    per_trip: float
    # Of all requests, from the first token of any to the last. Holding back a prompt raises `speed`, but not this.
    together: float


def replay(
    place: Hosts,
    turns: Sequence[Turn],
    speculation: Speculation,
    crowd: int,
    one_tenant: bool,
    three_trip: bool = False,
    cache_dir: Path | None = None,
) -> Outcome:
    """`crowd` requests start together, as `bench.run` starts them; and the next when all have ended."""
    turns = [turns[n % len(turns)] for n in range(-(-len(turns) // crowd) * crowd)]
    pages = crowd * (pages_for(max(len(prompt) + len(reply) for prompt, reply in turns)) + 4 * CPU_WINDOW_ROWS)
    simulator = Simulator(
        place,
        Replay([[*prompt, *reply] for prompt, reply in turns]),
        crowd,
        pages,
        place.decode_rows,
        cache_dir=cache_dir,
    )
    policy = resolve(Speculation(draft_model="modelled"), True, speculation)
    firsts = dict[Request, float]()
    spans = []
    trips = []
    drafted: dict[Request, int] = {}
    ends: list[float] = []

    def note(update: Update) -> None:
        accepted = sum(token.source is not None for token in update.tokens)
        if three_trip and not update.finish and accepted < update.drafted - drafted.get(update.request, 0):
            costs = simulator.scheduler.costs  # One trip restores the stages, and one runs the accepted rows again.
            simulator.wait(costs.link + costs.latency(1 + accepted, (1 + accepted) * len(update.request.prompt)))
        drafted[update.request] = update.drafted
        if update.tokens:
            firsts.setdefault(update.request, simulator.now)
        if update.finish:
            spans.append(simulator.now - firsts[update.request])
            trips.append(update.trips)
            ends.append(simulator.now)

    simulator.on_update = note
    elapsed = 0.0
    for start in range(0, len(turns), crowd):
        for key, (prompt, reply) in enumerate(turns[start : start + crowd], start):
            tenant = key % crowd if one_tenant else key
            simulator.scheduler.submit(
                Request(prompt, len(reply), frozenset(), LaneSettings(key=key), policy, tenant=tenant)
            )
        while simulator.step():
            pass
        elapsed += ends[-1] - min(firsts.values())
        firsts.clear()
    tokens = sum(len(reply) - 1 for _, reply in turns)
    return Outcome(tokens / sum(spans), tokens / sum(trips), tokens / elapsed)


def result_turns(model: Checkpoint, result: Any) -> dict[str, list[Turn]]:
    tokenizer = Tokenizer(model)
    template = ChatTemplate(model)

    def turn(messages: Any, reply: str) -> Turn:
        return Turn(tokenizer.encode(template.render(messages, {}), False), [*tokenizer.encode(reply, False), 0])

    return {name: [turn(**entry) for entry in entries if entry["reply"]] for name, entries in result["replies"].items()}


def corpus_turns(model: Checkpoint, given: dict[str, Any]) -> list[Turn]:
    """Messages become plain text, with a call's string arguments raw, as GLM and MiniMax write them."""
    tokenizer = Tokenizer(model)
    answers = read_answers(given["corpus"])
    encode: Callable[[str], list[int]] = functools.cache(lambda text: tokenizer.encode(text, False))

    def text_of(message: dict[str, Any]) -> str:
        parts = [str(message.get("reasoning_content", "")), message["content"]]
        for call in message.get("tool_calls", ()):
            name = call["function"].get("name")
            arguments = call["function"]["arguments"]
            pairs = arguments.items() if isinstance(arguments, dict) else [("arguments", arguments)]
            values = (
                f"<{key}>{value if isinstance(value, str) else json.dumps(value)}</{key}>\n" for key, value in pairs
            )
            parts.append(f"\n<call>{name}\n{''.join(values)}</call>")
        return "".join(parts) + "\n"

    turns = []
    count = min(given["turns"], len(answers))
    for *before, answer in (plain_messages(answers[n * len(answers) // count]) for n in range(count)):
        prompt = [token for message in before for token in encode(f"{message['role']}:\n") + encode(text_of(message))]
        turns.append(Turn([*prompt, *encode("assistant:\n")][-given["context"] :], [*encode(text_of(answer)), 0]))
    return turns
