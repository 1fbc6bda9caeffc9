"""JSON schemas as rules of llguidance's Lark."""

import json

import llguidance

from engine.chat.tools import Schema

MAX_SCHEMA = 1 << 20  # Characters, over all that one request has enforced.
# Spaced as the templates write JSON. Free whitespace would let a model go on with it for ever.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class SchemaError(ValueError):
    pass


def json_rule(schema: Schema) -> str:
    """The right-hand side of a rule that matches JSON of this schema."""
    return "%json " + json.dumps({**schema, "x-guidance": SPACING})


def check(grammar: str) -> None:
    check_size(len(grammar))
    if fault := llguidance.LLMatcher.validate_grammar(grammar):
        raise SchemaError(explain(fault))


def check_size(characters: int) -> None:
    if characters > MAX_SCHEMA:
        raise SchemaError(f"it is over {MAX_SCHEMA >> 20} MiB")


def explain(fault: str) -> str:
    """llguidance's first line, less its place in a grammar that the user never saw."""
    first = fault.splitlines()[0]
    if first.startswith("at "):
        _, _, first = first.partition(": ")
    return first.removeprefix("failed to compile JSON schema: ")
