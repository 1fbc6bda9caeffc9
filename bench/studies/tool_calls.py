"""Tool calls through the official OpenAI client, greedy in float32 over two stages, against transformers' own.

It needs the `dev` extra, and a model that writes its calls as Granite does. Exits non-zero if a call differs.
"""

import importlib
import json
import re
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bench.serving.server import Server
from engine.cli import flags
from engine.errors import SettingsError

if TYPE_CHECKING:
    import openai

MODEL = "ibm-granite/granite-4.0-350m"
BFCL_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
WRITTEN_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
Call = tuple[str, Any]  # A name and its arguments.


class Case(NamedTuple):
    name: str
    messages: list[Any]
    tools: list[Any]


class Received(NamedTuple):
    calls: list[Call]
    tokens: list[int]
    timings: dict[str, Any]
    seconds: float


def main() -> None:
    parser = flags.Parser("bench.tool_calls", __doc__)
    add = parser.add_argument
    add("--corpus", type=flags.path, nargs="+", required=True, metavar="FILE", help="BFCL's JSON Lines")
    add("--limit", type=flags.positive, metavar="N", help="take so many prompts, evenly spaced (default: all)")
    add("--model", default=MODEL, help=f"default: {MODEL}")
    add("--cache-dir", type=Path, default=Path("~/.cache/farstage"), metavar="DIR")
    add("--rtt-ms", default="25", metavar="MS", help="between the two stages (default: 25)")
    add("--max-tokens", type=flags.positive, default=256, metavar="N", help="default: 256")
    add("--speed", action="store_true", help="instead, measure the gain from speculation")
    given = vars(parser.parse_args())
    with flags.command():
        cases = evenly_spaced([case for path in given["corpus"] for case in read_cases(path)], given.get("limit"))
        strategies = ["off", "auto"] if given.get("speed") else ["auto"]
        replies = _serve(cases, strategies, given)
        if given.get("speed"):
            return _report_speed(replies["off"], replies["auto"], given["rtt_ms"])
        if differing := _compare(cases, replies["auto"], given["model"], given["max_tokens"]):
            sys.exit(f"error: {differing} prompts gave other calls than in transformers")


def read_cases(path: Path) -> Iterator[Case]:
    try:
        lines = path.read_text(encoding="utf-8").splitlines()
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"{path}: {getattr(error, 'strerror', None) or 'it is not text'}") from None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, object_hook=_with_json_type)
            tools = [{"type": "function", "function": function} for function in record["function"]]
            yield Case(record["id"], record["question"][0], tools)
        except (ValueError, LookupError, TypeError):
            raise SettingsError(f'{path}, line {number}: a record needs "id", "question" and "function"') from None


def _with_json_type(fields: dict[str, Any]) -> dict[str, Any]:
    """BFCL's schemas have Python's names for types."""
    kind = fields.get("type")
    return fields | {"type": BFCL_TYPES.get(kind, kind)} if isinstance(kind, str) else fields


def evenly_spaced(cases: Sequence[Case], limit: int | None) -> list[Case]:
    if not cases:
        raise SettingsError("--corpus holds no prompts")
    count = min(limit or len(cases), len(cases))
    return [cases[place * len(cases) // count] for place in range(count)]


def written_calls(text: str) -> list[Call] | None:
    """Read strictly, and without the server's parser. None if one is not well formed."""
    try:
        objects = [json.loads(found) for found in WRITTEN_CALL.findall(text)]
        calls = [(each["name"], each["arguments"]) for each in objects]
        # Granite sometimes writes the arguments as OpenAI's protocol does: as a string that holds the object.
        return [(name, json.loads(values) if isinstance(values, str) else values) for name, values in calls]
    except (ValueError, LookupError, TypeError):
        return None


def _serve(cases: Sequence[Case], strategies: Sequence[str], given: dict[str, Any]) -> dict[str, list[Received]]:
    import openai

    arguments = [f"--model={given['model']}", f"--cache-dir={given['cache_dir']}", "--dtype=float32"]
    arguments += ["--local-stages=2", f"--link-rtt-ms={given['rtt_ms']}", "--max-context=4096"]
    replies: dict[str, list[Received]] = {strategy: [] for strategy in strategies}
    with Server(arguments) as server, openai.OpenAI(base_url=server.url, api_key="none") as client:
        print(f"{given['model']}: {server.summary}", flush=True)
        for case in cases:
            for strategy in strategies:
                replies[strategy].append(_ask(client, case, strategy, given["model"], given["max_tokens"]))
    return replies


def _ask(client: "openai.OpenAI", case: Case, strategy: str, model: str, max_tokens: int) -> Received:
    # A fresh salt, or the proposers could copy an earlier reply.
    extra = {"speculation": strategy, "cache_salt": uuid.uuid4().hex, "return_token_ids": True}
    start = time.perf_counter()
    chunks = client.chat.completions.create(
        model=model,
        messages=case.messages,
        tools=case.tools,
        temperature=0,
        max_tokens=max_tokens,
        stream=True,
        extra_body=extra,
    )
    names: dict[int, str] = {}
    arguments: dict[int, str] = {}
    tokens = list[int]()
    timings: dict[str, Any] = {}
    for chunk in chunks:
        timings = getattr(chunk, "timings", None) or timings
        for choice in chunk.choices:
            tokens += getattr(choice, "token_ids", None) or ()
            for call in choice.delta.tool_calls or ():
                assert call.function
                names.setdefault(call.index, call.function.name or "")
                arguments[call.index] = arguments.get(call.index, "") + (call.function.arguments or "")
    calls = [(name, _parsed(arguments[index])) for index, name in names.items()]
    return Received(calls, tokens, timings, time.perf_counter() - start)


def _parsed(arguments: str) -> Any:
    """The text itself, for a call that `max_tokens` cut short."""
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def _compare(cases: Sequence[Case], replies: Sequence[Received], name: str, max_tokens: int) -> int:
    """Prints each difference and the score, and returns the number of prompts whose calls differ."""
    torch = importlib.import_module("torch")  # Only this judge needs them, and they are not ours to require.
    transformers = importlib.import_module("transformers")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    same_tokens = 0
    same_calls = 0
    for case, reply in zip(cases, replies, strict=True):
        prompt = tokenizer.apply_chat_template(
            case.messages, tools=case.tools, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**prompt, do_sample=False, max_new_tokens=max_tokens)
        tokens = output[0, prompt["input_ids"].shape[1] :].tolist()
        text = tokenizer.decode(tokens)
        same_tokens += tokens == reply.tokens
        if written_calls(text) == reply.calls:
            same_calls += 1
        else:
            print(f"{case.name}: transformers wrote {text!r}, and the client received {reply.calls}", flush=True)
    calls = sum(len(reply.calls) for reply in replies)
    accepted = _total(replies, "draft_n_accepted")
    print(f"{len(cases)} prompts, {calls} calls, {_total(replies, 'predicted_n'):.0f} tokens, {accepted:.0f} guessed")
    print(f"the same tokens as transformers: {same_tokens} of {len(cases)}")
    print(f"the same calls as transformers: {same_calls} of {len(cases)}")
    return len(cases) - same_calls


def _report_speed(plain: Sequence[Received], guessed: Sequence[Received], rtt_ms: str) -> None:
    speeds = []
    waits = []
    for strategy, replies in ("off", plain), ("auto", guessed):
        decoded = _total(replies, "predicted_n") - len(replies)  # The first token belongs to the prefill.
        speeds.append(1000 * decoded / _total(replies, "predicted_ms"))
        waits.append(sum(reply.seconds for reply in replies) / len(replies))
        per_trip = decoded / _total(replies, "round_trips")
        print(
            f"speculation {strategy}: {speeds[-1]:.1f} tok/s, {per_trip:.2f} tokens a trip, {waits[-1]:.2f} s a reply"
        )
    same = sum(first.tokens == second.tokens for first, second in zip(plain, guessed, strict=True))
    print(f"gain at {rtt_ms} ms: {speeds[1] / speeds[0]:.2f}x decoding, {waits[0] / waits[1]:.2f}x with the prefill")
    print(f"the same tokens: {same} of {len(plain)}")


def _total(replies: Sequence[Received], timing: str) -> float:
    return float(sum(reply.timings[timing] for reply in replies))
