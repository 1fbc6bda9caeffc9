"""From a value as a model wrote it to JSON that parses, and that has the types which its schema asks for."""

import decimal
import json
import math

import regex

from engine.chat.parsers.loose_json import CONTAINERS, JsonNode, UnreadableError, read_all
from engine.chat.tools import ANY, TYPES, Shape

_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = regex.compile(r"[+-]?(?:[0-9]{1,400}\.?[0-9]{0,400}|\.[0-9]{1,400})(?:[eE][+-]?[0-9]{1,3})?")
_JSON_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")


def typed(node: JsonNode, shape: Shape) -> str:
    """A value from within JSON."""
    value = node.value
    if isinstance(value, str):
        if node.is_quoted:
            return quoted(value) if "string" in shape.types else as_json(value, shape)
        return "null" if value in ("null", "None") else as_json(value, shape)
    kind = TYPES[type(value)]
    if kind not in shape.types and "string" in shape.types:
        return quoted(node.written)
    if kind == "object" and _wraps(shape, kind):
        return f"[{typed(node, shape.item(0))}]"
    if isinstance(value, list):
        return "[" + ", ".join(typed(item, shape.item(index)) for index, item in enumerate(value)) + "]"
    return "{" + ", ".join(f"{quoted(key)}: {typed(each, shape.member(key))}" for key, each in value.items()) + "}"


def as_json(text: str, shape: Shape, python_constants: bool = False) -> str:
    """A value from between tags, where strings are bare. What can be read as none of the other types stays a string."""
    bare = text.strip()
    if "string" in shape.types:
        if shape.lists(text):
            return quoted(text)
        if python_constants and text == "None" and "null" in shape.types:
            return "null"
        may_be_other = bare == text or shape.types == ANY
        return (may_be_other and _as_other_type(bare, shape)) or quoted(text)
    if len(bare) > 1 and bare[0] == bare[-1] and bare[0] in "\"'":
        bare = _unquoted(bare).strip()
    if not bare:
        return "null" if "null" in shape.types else quoted(text)
    if bare[0] in CONTAINERS and (bare[-1] in "])}," or CONTAINERS[bare[0]] in shape.types):
        return _container(bare, shape) or quoted(text)
    scalar = _scalar(bare, shape)
    if scalar != "null" and _wraps(shape, _kind_of(scalar) if scalar else "string"):
        return f"[{as_json(bare, shape.item(0))}]"
    return scalar or quoted(text)


def _container(bare: str, shape: Shape) -> str | None:
    try:
        return typed(read_all(bare), shape)
    except (UnreadableError, RecursionError):
        return None


def _as_other_type(bare: str, shape: Shape) -> str | None:
    """Where it may be a string, it has another type only if it is well-formed JSON of that type."""
    try:
        kind = TYPES[type(json.loads(bare, strict=False, parse_constant=int))]  # `int` refuses NaN and Infinity.
    except (ValueError, RecursionError):
        return {"True": "true", "False": "false"}.get(bare) if "boolean" in shape.types else None
    if kind == "string" or kind not in shape.types:
        return None
    if bare[0] in CONTAINERS:
        return _container(bare, shape)
    scalar = _scalar(bare, shape)
    is_fraction = kind == "number" and scalar is not None and not scalar.lstrip("-").isdigit()
    return None if is_fraction and shape.whole_numbers else scalar


def _scalar(bare: str, shape: Shape) -> str | None:
    if bare.lower() in _CONSTANTS:
        return _CONSTANTS[bare.lower()]
    if not _NUMBER.fullmatch(bare) or not math.isfinite(float(bare)):
        return None
    number = decimal.Decimal(bare)
    if "number" not in shape.types and "boolean" in shape.types and number in (0, 1):
        return json.dumps(bool(number))
    if shape.whole_numbers and number == int(number):
        return str(int(number))
    return bare if _JSON_NUMBER.fullmatch(bare) else str(number)


def _kind_of(scalar: str) -> str:
    return TYPES[type(json.loads(scalar))]


def _wraps(shape: Shape, kind: str) -> bool:
    """Whether a value of this kind stands for an array that holds only it."""
    if "array" not in shape.types or kind in shape.types:
        return False
    items = shape.item(0).types
    is_text = kind != "object" and "string" in items
    return items != ANY and "array" not in items and (kind in items or is_text)


def _unquoted(text: str) -> str:
    try:
        value = json.loads(text, strict=False)
        value.encode()  # An escape may be half of a surrogate pair.
    except ValueError:
        return text[1:-1]
    return str(value)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    return quoted(text)[1:-1]
