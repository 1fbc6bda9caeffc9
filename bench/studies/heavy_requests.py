"""Requests that cost a server far more than their size suggests."""

import json
import random
from typing import NamedTuple

from engine.chat.grammars.schema_limits import MAX_OPTIONAL_PROPERTIES, MAX_REFERENCE_DEPTH
from engine.chat.prompts.messages import MAX_MESSAGES
from engine.cli.client import Json

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
WORDS = "the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "then", "sleeps"


class Heavy(NamedTuple):
    name: str
    route: str
    data: bytes
    leaves_after: float | None = None  # Seconds after which its client hangs up.


def prose(characters: int) -> str:
    return " ".join(random.Random(0).choices(WORDS, k=characters // 2))[:characters]


def chain_of_references(length: int) -> Json:
    """So many definitions, each an object that refers to the next."""
    definitions: Json = {f"d{length - 1}": {"type": "null"}}
    for place in range(length - 1):
        properties = {"a": {"$ref": f"#/$defs/d{place + 1}"}}
        definitions[f"d{place}"] = {"type": "object", "properties": properties, "required": ["a"]}
    return {"$ref": "#/$defs/d0", "$defs": definitions}


def optional_properties(count: int) -> Json:
    properties = {f"p{place}": {"type": "string"} for place in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def heavy_requests() -> list[Heavy]:
    """Past each limit, where a refusal must be cheap, and just within it, where the work must delay no one."""
    turns = [{"role": role, "content": "hi"} for role in ("user", "assistant")] * (MAX_MESSAGES // 2)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * (8 << 20)}}
    explosive = {"allOf": [{"anyOf": [{"required": [f"{side}{n}"]} for side in "ab"]} for n in range(40)]}
    return [
        _with_schema("1,000 chained $defs", chain_of_references(1000)),
        _with_schema(f"{MAX_REFERENCE_DEPTH} chained $defs", chain_of_references(MAX_REFERENCE_DEPTH)),
        _with_schema("a const of 50,000 characters", {"const": prose(50_000)}),
        _with_schema("3,000 optional properties, then leaves", optional_properties(3000))._replace(leaves_after=0.5),
        _with_schema(f"{MAX_OPTIONAL_PROPERTIES:,} optional properties", optional_properties(MAX_OPTIONAL_PROPERTIES)),
        _with_schema("40 anyOf in an allOf", explosive),
        _request("3 MB of {} as messages", "/v1/messages", messages=[{}] * 1_000_000),
        _request(f"{MAX_MESSAGES:,} messages", "/v1/messages", messages=turns),
        _request("an image of 8 MB", CHAT, messages=[{"role": "user", "content": [image]}]),
        _request("a prompt of 3 MB", CHAT, messages=[{"role": "user", "content": prose(3_000_000)}]),
    ]


def long_prompt(tokens: int) -> Heavy:
    prompt = random.Random(0).choices(range(100, 200), k=tokens)
    heavy = _request("a prompt that does not fit yet, then leaves", "/v1/completions", prompt=prompt)
    return heavy._replace(leaves_after=1.5)


def _with_schema(name: str, schema: Json) -> Heavy:
    form = {"type": "json_schema", "json_schema": {"name": "heavy", "schema": schema}}
    return _request(name, CHAT, messages=HI, response_format=form)


def _request(name: str, route: str, **fields: object) -> Heavy:
    return Heavy(name, route, json.dumps({"max_tokens": 8, **fields}, separators=(",", ":")).encode())
