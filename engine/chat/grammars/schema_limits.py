"""What a schema that is to be enforced may hold. The check takes one pass, and comes before any compiling."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from engine.chat.grammars.schemas import MAPS_OF_SCHEMAS, ONE_OR_MORE_SCHEMAS, SchemaError, check_size
from engine.chat.tools import Schema, follow

MAX_REFERENCE_DEPTH = 128
MAX_PROPERTIES = 10_000
MAX_OPTIONAL_PROPERTIES = 1_000  # Of one object. Any of them may come next, so each mask looks at them all.
MAX_LITERALS = 20_000  # Values of `enum` and `const`.
MAX_LITERAL_LENGTH = 65_536  # Characters: of one such value, a pattern, or a property's name.


def check_limits(schema: Schema) -> None:
    try:
        text = json.dumps(schema, allow_nan=False, default=str)
    except (ValueError, RecursionError):
        raise SchemaError("it holds NaN or an infinity, or is nested too deep") from None
    check_size(len(text))
    properties = 0
    literals = 0
    for part in _parts(schema, with_definitions=True):
        names = part["properties"] if isinstance(part.get("properties"), Mapping) else {}
        required = part["required"] if isinstance(part.get("required"), list) else []
        optional = names.keys() - {name for name in required if isinstance(name, str)}
        _check(len(optional), MAX_OPTIONAL_PROPERTIES, "optional properties in one object")
        values = list(part["enum"]) if isinstance(part.get("enum"), list) else []
        if "const" in part:
            values.append(part["const"])
        properties += len(names)
        literals += len(values)
        _check(properties, MAX_PROPERTIES, "properties")
        _check(literals, MAX_LITERALS, "values of enum and const")
        check_literals(values)
        check_literals([*names, part.get("pattern", "")])
    _check_references(schema, schema, 0, set())


def check_literals(literals: Sequence[object]) -> None:
    _check(len(literals), MAX_LITERALS, "literals")
    for literal in literals:
        _check(len(str(literal)), MAX_LITERAL_LENGTH, "characters in one literal")


def _check(count: int, most: int, what: str) -> None:
    if count > most:
        raise SchemaError(f"it has over {most:,} {what}")


def _parts(schema: Schema, with_definitions: bool) -> Iterator[Schema]:
    """The schema and every one within it. References are not followed."""
    stack: list[Any] = [schema]
    while stack:
        part = stack.pop()
        if not isinstance(part, Mapping):
            continue
        yield part
        for keyword, value in part.items():
            if keyword in ONE_OR_MORE_SCHEMAS:
                stack += value if isinstance(value, list) else [value]
            elif keyword in ("$defs", "definitions") and not with_definitions:
                continue
            elif keyword in MAPS_OF_SCHEMAS and isinstance(value, Mapping):
                stack += value.values()


def _check_references(root: Schema, schema: Schema, depth: int, seen: set[int]) -> None:
    """Follows them as the compiler does: depth first, and each target once. So a recursive schema has an end."""
    _check(depth, MAX_REFERENCE_DEPTH, "references in a chain")
    seen.add(id(schema))
    for part in _parts(schema, with_definitions=False):
        target = follow(root, part.get("$ref"))
        if target and id(target) not in seen:
            _check_references(root, target, depth + 1, seen)
