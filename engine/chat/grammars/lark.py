"""Grammars, in llguidance's Lark, for a reply that must be JSON or well-formed calls."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence

import llguidance

from engine.chat.dialects import Dialect, TaggedArguments
from engine.chat.grammars.schemas import (
    SchemaError,
    check,
    check_size,
    is_enforceable,
    json_rule,
    lenient_rule,
    standing_alone,
)
from engine.chat.tools import ANY, Schema, Tool, types_of

ANYTHING = "/(?s:.*)/"
SOMETHING = "/(?s:.+)/"
BARE_CALL = r"""\s*\{\s*["'](name|type|arguments|parameters)["'](?s:.*)"""
NEWLINES = r"/\n{1,4}/?"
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
    "boolean": r"\s*(true|false)\s*",
    "null": r"\s*null\s*",
}
_UNSPELLED = "anyOf", "oneOf", "allOf", "not", "if", "$ref", "patternProperties", "dependentRequired", "minProperties"


def reply_grammar(
    form: str | None, dialect: Dialect | None, calls: Sequence[str], parallel: bool, gap: bool, or_text: bool = False
) -> str:
    """Text of this form, which is the right-hand side of a rule, or some of these calls.

    Each call is a `call_rules`, numbered by its place. A `gap` is any newlines after the reasoning. With `or_text`,
    any text may come before the calls, or in their place.
    """
    rules = list(calls)
    choices = []
    if form is not None:
        rules.append(f"form: {form}")
        choices.append("form")
    if dialect and calls:
        rules.append("call: " + " | ".join(f"call_{number}" for number in range(len(calls))))
        more = f"({_text(dialect.separator)} call)*" if parallel else ""
        opening = _text(dialect.opener)
        if or_text:
            rules += _text_rules(dialect)
            choices.append("TEXT?")
            opening = "TEXT_AND_OPENER" if dialect.opener else ""
        choices.append(f"{opening} call {more} {_text(dialect.closer)}")
    newlines = NEWLINES if gap else ""
    grammar = "\n".join([f"start: {newlines} ({' | '.join(choices)})", *rules])
    check_size(len(grammar))
    return grammar


def _text_rules(dialect: Dialect) -> list[str]:
    """Text is whatever the parser will not read as a call."""
    if opener := dialect.short_opener or dialect.opener:
        return [f"TEXT: {SOMETHING} & {_without(opener)}", f"TEXT_AND_OPENER: {_bare([ANYTHING], opener)}"]
    limits = [SOMETHING, f"~/{BARE_CALL}/", *map(_without, dialect.tags)]
    return [f"TEXT: {' & '.join(limits)}"]


def call_rules(number: int, tool: Tool, dialect: Dialect, typed: bool) -> str:
    """If `typed`, its arguments follow the schema, in the schema's order. Otherwise only its form is fixed.

    Unless the tool is strict, a keyword that cannot be enforced is left out.
    """
    if dialect.arguments:
        arguments, rules = _tagged_arguments(number, tool, dialect.arguments, typed)
    else:
        arguments = [f"arguments_{number}"]
        rules = [f"arguments_{number}: {_json(tool, _object_schema(tool) if typed else {'type': 'object'})}"]
    call = " ".join([_text(dialect.call[0].format(tool.name)), *arguments, _text(dialect.call[1])])
    text = "\n".join([f"call_{number}: {call}", *rules])
    check(f"start: call_{number}\n{text}")
    return text


def _json(tool: Tool, schema: Schema) -> str:
    return json_rule(schema) if tool.strict else lenient_rule(schema)


def _object_schema(tool: Tool) -> Schema:
    """As between tags, a tool has only the arguments that it names, unless its schema says otherwise."""
    schema = {**tool.parameters, "type": "object"}
    is_simple = not any(name in schema for name in _UNSPELLED)
    if is_simple and (schema.get("properties") or tool.strict):
        schema.setdefault("additionalProperties", False)
    return schema


def _tagged_arguments(number: int, tool: Tool, tagged: TaggedArguments, typed: bool) -> tuple[list[str], list[str]]:
    """The arguments, and the rules that they refer to."""
    before, tag, after = tagged.spelling
    rules = list[str]()
    arguments = []
    whole = list(itertools.islice(tool.branches(tool.parameters), 2))
    top = whole[0] if len(whole) == 1 else tool.parameters
    properties = top.get("properties") or {}
    required = top.get("required") or []
    if typed:
        keyword = next((name for name in _UNSPELLED if name in top), None)
        if keyword and (tool.strict or not (properties or len(whole) == 1)):
            raise SchemaError(f"{keyword} is not supported at the top of a tool's parameters")
        if not isinstance(properties, Mapping) or not isinstance(required, list):
            raise SchemaError("properties must be an object, and required a list")
        for place, (key, schema) in enumerate(properties.items()):
            value = _value(f"{number}_{place}", tool, schema, tag, rules)
            check_size(sum(map(len, rules)))
            argument = f"({_text(before.format(key))} {value} {_text(after)})"
            arguments.append(argument if key in required else f"{argument}?")
    if not typed or not (properties or tool.strict):
        start, end = before.split("{}")
        rules.append(f"ANY_{number}: {_bare([ANYTHING], tag)}")
        arguments = [f'({_text(start)} /[^<>"]{{1,256}}/ {_text(end)} ANY_{number} {_text(after)})*']
    return arguments, rules


def _value(name: str, tool: Tool, schema: object, tag: str, rules: list[str]) -> str:
    """Strings are written bare, and all else as JSON. The closing tag is part of it."""
    choices = []
    types = frozenset[str]().union(*map(types_of, tool.branches(schema)))
    # A bare string must not read as a value of another type that the argument may have.
    other_types = [] if types == ANY else sorted(types - {"string"})
    lookalikes = [f"~/{LOOKALIKES[kind]}/" for kind in other_types]
    for place, branch in enumerate(tool.branches(schema)):
        values = [branch["const"]] if "const" in branch else branch.get("enum")
        if "string" not in types_of(branch):
            rules.append(f"value_{name}_{place}: {_json(tool, standing_alone(branch, tool.parameters))}")
            choices.append(f"value_{name}_{place} {_text(tag)}")
        elif isinstance(values, list):
            choices += [_text((each if isinstance(each, str) else json.dumps(each)) + tag) for each in values]
        else:
            limits = _string_limits(branch if tool.strict else _spellable(branch))
            rules.append(f"VALUE_{name}_{place}: {_bare([ANYTHING, *limits, *lookalikes], tag)}")
            choices.append(f"VALUE_{name}_{place}")
    return f"({' | '.join(choices)})"


def _spellable(schema: Schema) -> Schema:
    """Of a bare string's keywords, those that can be enforced."""
    kept = {name: schema[name] for name in ("minLength", "maxLength") if type(schema.get(name)) is int}
    if "pattern" in schema and is_enforceable(schema["pattern"]):
        kept["pattern"] = schema["pattern"]
    if str(schema.get("format")) in FORMATS:
        kept["format"] = schema["format"]
    return kept


def _string_limits(schema: Schema) -> list[str]:
    if keyword := next((name for name in _UNSPELLED if name in schema), None):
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


def _bare(limits: Sequence[str], tag: str) -> str:
    return f"({' & '.join(limits)} & {_without(tag)}) {_text(tag)}"


def _without(tag: str) -> str:
    return f"~({ANYTHING} {_text(tag)} {ANYTHING})"


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
