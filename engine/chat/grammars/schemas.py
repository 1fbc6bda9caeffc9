"""JSON schemas as rules of llguidance's Lark."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import llguidance

from engine.chat.tools import Schema, follow

MAX_SCHEMA = 1 << 20  # Characters, over all that one request has enforced.
# Spaced as the templates write JSON. Free whitespace would let a model go on with it for ever.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
WIDEST_BOUND = 9 * 10**18  # llguidance fails at the ends of int64, which generators write for any 64-bit field.
EXACT_INTEGERS = 2**53  # It keeps numbers as doubles.
# Keywords that llguidance lacks, each with the values at which it asks for nothing.
IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
    "dependentRequired": ({},),
    "unevaluatedProperties": (True,),
    "unevaluatedItems": (True,),
}
# Keywords whose values hold schemas.
MAPS_OF_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
ONE_OR_MORE_SCHEMAS = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "contains"}
ONE_OR_MORE_SCHEMAS |= {"additionalItems", "additionalProperties", "propertyNames"}
ONE_OR_MORE_SCHEMAS |= {"unevaluatedItems", "unevaluatedProperties"}


class SchemaError(ValueError):
    pass


def json_rule(schema: Schema, lenient: bool = False) -> str:
    """The right-hand side of a rule that matches JSON of this schema. A `lenient` one skips keywords that it lacks."""
    enforced = _rewritten(schema, _loosened if lenient else _enforceable)
    return "%json " + json.dumps({**enforced, "x-guidance": SPACING | {"lenient": lenient}})


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """A part of the `root`, with whatever other parts it refers to as its own definitions."""
    names: dict[int, str] = {}
    targets: list[Schema] = []

    def moved(part: Schema) -> Schema:
        own = {name: value for name, value in part.items() if name not in ("$defs", "definitions", "$id")}
        reference = part.get("$ref")
        if not isinstance(reference, str):
            return own
        target = follow(root, reference)
        if target is None:
            raise SchemaError(f"the $ref {reference[:80]} is no JSON pointer into the schema")
        if id(target) not in names:
            names[id(target)] = str(len(targets))
            targets.append(target)
        return own | {"$ref": f"#/$defs/{names[id(target)]}"}

    result = _rewritten(schema, moved)
    # `moved` appends the targets that these refer to in turn.
    return {**result, "$defs": {str(number): _rewritten(target, moved) for number, target in enumerate(targets)}}


def lenient_rule(schema: Schema) -> str:
    """It leaves out what cannot be enforced, and nothing else."""
    rule = json_rule(schema, lenient=True)
    try:
        check(f"start: json\njson: {rule}")
    except SchemaError:  # Even leniently, llguidance refuses a pattern that looks ahead or behind.
        return json_rule(_rewritten(standing_alone(schema, schema), _without_bad_patterns), lenient=True)
    return rule


def is_enforceable(pattern: object) -> bool:
    try:
        check(f"start: {json_rule({'type': 'string', 'pattern': pattern})}")
    except SchemaError:
        return False
    return True


def _without_bad_patterns(part: Schema) -> Schema:
    dropped = set()
    if "pattern" in part and not is_enforceable(part["pattern"]):
        dropped.add("pattern")
    by_pattern = part.get("patternProperties")
    if isinstance(by_pattern, Mapping) and not all(map(is_enforceable, by_pattern)):
        part = {**part, "patternProperties": {key: each for key, each in by_pattern.items() if is_enforceable(key)}}
        dropped.add("additionalProperties")  # It would now cover the members that the pattern did.
    return {name: value for name, value in part.items() if name not in dropped}


def _rewritten(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """With a change made to it, and to every schema within it."""

    def inner(value: Any) -> Any:
        return _rewritten(value, change) if isinstance(value, Mapping) else value

    result = dict(change(schema))
    for keyword, value in result.items():
        if keyword in ONE_OR_MORE_SCHEMAS:
            result[keyword] = [inner(each) for each in value] if isinstance(value, list) else inner(value)
        elif keyword in MAPS_OF_SCHEMAS and isinstance(value, Mapping):
            result[keyword] = {name: inner(each) for name, each in value.items()}
    return result


def _enforceable(part: Schema) -> Schema:
    if _has_inexact_literal(part):
        raise SchemaError("an integer in enum or const is past 2**53, and could not be written exactly")
    return _tidied(part)


def _loosened(part: Schema) -> Schema:
    dropped = ("enum", "const") if _has_inexact_literal(part) else ()
    return _tidied({name: value for name, value in part.items() if name not in dropped})


def _has_inexact_literal(part: Schema) -> bool:
    values = part["enum"] if isinstance(part.get("enum"), list) else []
    return any(type(value) is int and abs(value) > EXACT_INTEGERS for value in (*values, part.get("const")))


def _tidied(part: Schema) -> Schema:
    """One that llguidance is likelier to take, and that allows no value which this one does not."""
    result = {name: value for name, value in part.items() if value not in IDLE_VALUES.get(name, ())}
    for keywords, sign in (("maximum", "exclusiveMaximum"), 1), (("minimum", "exclusiveMinimum"), -1):
        for keyword in keywords:
            bound = result.get(keyword)
            if isinstance(bound, int | float) and sign * bound > WIDEST_BOUND:
                result[keyword] = sign * WIDEST_BOUND
    return result


def check(grammar: str) -> None:
    check_size(len(grammar))
    if fault := llguidance.LLMatcher.validate_grammar(grammar):
        raise SchemaError(explain(fault))


def check_size(characters: int) -> None:
    if characters > MAX_SCHEMA:
        raise SchemaError(f"it is over {MAX_SCHEMA >> 20} MiB")


def explain(fault: str) -> str:
    """llguidance's first line, less its place in a grammar that the user never saw."""
    first, *rest = fault.splitlines()
    if first.endswith("regex parse error:"):  # The pattern comes next, and then what is wrong with it.
        first += next((line.removeprefix("error:") for line in rest if line.startswith("error:")), "")
    if first.startswith("at "):
        _, _, first = first.partition(": ")
    return first.removeprefix("failed to compile JSON schema: ")
