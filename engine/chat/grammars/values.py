"""The values of a call's arguments in llguidance's Lark: bare strings, JSON, and the text around them."""

import json
import re
from collections.abc import Iterable, Sequence

import llguidance

from engine.chat.grammars.schemas import SchemaError, is_enforceable, json_rule, lenient_rule, standing_alone
from engine.chat.tools import ANY, TYPES, Schema, Tool, listed_values, types_of

ANYTHING = "/(?s:.*)/"
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3])(:[0-5]\d){2}(\.\d{1,9})?(Z|[+-]\d\d:\d\d)"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[\w.+-]+@[\w-]+(\.[\w-]+)+",
    "uri": r"[a-zA-Z][\w+.-]*:[!-;=?-~]+",
}
LOOKALIKES = {
    "number": r"\s*-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*",
    "array": r"\s*\[(?s:.*)\]\s*",
    "object": r"\s*\{(?s:.*)\}\s*",
    "boolean": r"\s*(true|false|True|False)\s*",
    "null": r"\s*null\s*",
}
_INTEGER = "-?(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?"
_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
_STARTS = {"number": "-?[0-9]", "array": r"\[", "object": r"\{"}
UNSPELLED = "anyOf", "oneOf", "allOf", "not", "if", "$ref", "patternProperties", "dependentRequired", "minProperties"


def json_of(tool: Tool, schema: Schema) -> str:
    return json_rule(schema) if tool.strict else lenient_rule(schema)


def json_part(tool: Tool, branch: Schema) -> str:
    """Of a part of the tool's schema, which may refer to others."""
    return json_of(tool, standing_alone(branch, tool.parameters))


def bare_values(branch: Schema) -> list[str] | None:
    """The text of each value of its `enum` or `const`, if it has one."""
    values = listed_values(branch)
    return None if values is None else [each if isinstance(each, str) else json.dumps(each) for each in values]


def scalars(branch: Schema, python_constants: bool = False) -> list[str]:
    """Terminals for its constants and numbers, or none if only a rule of JSON can keep to it.

    The lexer never goes back. Where a bare string may stand too, it reads on past the end of such a rule, so only a
    terminal that holds the closing tag can end the value.
    """
    types = types_of({**branch, "nullable": False})  # JSON Schema has no such keyword, so a client may refuse null.
    values = listed_values(branch)
    if types == ANY or branch.keys() & {*UNSPELLED, *(_BOUNDS if "number" in types else ())}:
        return []
    if values is None and "number" in types:
        return [f"/{_INTEGER}{_FRACTION if branch['type'] == 'number' else ''}/"]
    candidates = [True, False, None] if values is None else values
    allowed = [each for each in candidates if TYPES.get(type(each)) in types & {"boolean", "null", "number"}]
    texts = {*map(json.dumps, allowed), *map(str, allowed if python_constants else ())}
    return [literal(text) for text in sorted(texts)]


def unlike_json(branch: Schema, rivals: Iterable[Schema]) -> list[str]:
    """A free string must not begin like any of its `rivals` that has no terminal. That rival could then never end."""
    if types_of(branch) == ANY or branch.keys() & {"pattern", "format"}:
        return []
    kinds = {kind for each in rivals if "string" not in types_of(each) and not scalars(each) for kind in types_of(each)}
    return [f"~/{start}(?s:.*)/" for kind, start in _STARTS.items() if kind in kinds]


def bare_limits(tool: Tool, branch: Schema, types: frozenset[str]) -> list[str]:
    """A bare string must not read as a value of another of the `types` that its place allows."""
    others = [] if types == ANY else sorted(types - {"string"})
    limits = _string_limits(branch if tool.strict else _spellable(branch))
    return [ANYTHING, *limits, *(f"~/{LOOKALIKES[kind]}/" for kind in others)]


def _spellable(schema: Schema) -> Schema:
    """Of a bare string's keywords, those that can be enforced."""
    kept = {name: schema[name] for name in ("minLength", "maxLength") if type(schema.get(name)) is int}
    if "pattern" in schema and is_enforceable(schema["pattern"]):
        kept["pattern"] = schema["pattern"]
    if str(schema.get("format")) in FORMATS:
        kept["format"] = schema["format"]
    return kept


def _string_limits(schema: Schema) -> list[str]:
    if keyword := next((name for name in UNSPELLED if name in schema), None):
        raise SchemaError(f"this {keyword} is not supported for an argument that may be a string")
    limits = []
    if "minLength" in schema or "maxLength" in schema:
        bounds = schema.get("minLength", 0), schema.get("maxLength", 0)
        if any(type(bound) is not int for bound in bounds):
            raise SchemaError("minLength and maxLength must be integers")
        limits.append(f"(?s:.{{{bounds[0]},{schema.get('maxLength', '')}}})")
    if "pattern" in schema:
        limits.append(_whole_match(str(schema["pattern"])))
    if "format" in schema:
        if str(schema["format"]) not in FORMATS:
            raise SchemaError(f"a string argument's format must be one of {', '.join(FORMATS)}")
        limits.append(FORMATS[schema["format"]])
    return [f"/{llguidance.regex_to_lark(limit, 'dw')}/" for limit in limits]


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored, and a grammar's must match the whole text."""
    wholes = []
    for branch in _alternatives(pattern):
        before = "" if branch.startswith("^") else "(?s:.*)"
        is_anchored = branch.endswith("$") and not branch.endswith(r"\$")
        inner = branch.removeprefix("^").removesuffix("$" if is_anchored else "")
        wholes.append(f"{before}(?:{inner}){'' if is_anchored else '(?s:.*)'}")
    return f"(?:{'|'.join(wholes)})"


def _alternatives(pattern: str) -> list[str]:
    """Those outside any group."""
    branches = [""]
    depth = 0
    for token in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append("")
        else:
            branches[-1] += token
    return branches


def bare(limits: Sequence[str], tag: str) -> str:
    return f"({' & '.join(limits)} & {without(tag)}) {literal(tag)}"


def without(tag: str) -> str:
    return f"~({ANYTHING} {literal(tag)} {ANYTHING})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
