"""Grammars, in llguidance's Lark, for a reply that must be JSON or well-formed calls."""

import itertools
import re
from collections.abc import Mapping, Sequence

from engine.chat.dialects import Dialect, TaggedArguments
from engine.chat.grammars.elements import ElementRules
from engine.chat.grammars.schemas import SchemaError, check, check_size
from engine.chat.grammars.values import (
    ANYTHING,
    UNSPELLED,
    bare,
    bare_limits,
    bare_values,
    json_of,
    json_part,
    literal,
    scalars,
    unlike_json,
    without,
)
from engine.chat.tools import Schema, Tool, types_of

SOMETHING = "/(?s:.+)/"
BARE_CALL = r"""\s*\{\s*["'](name|type|arguments|parameters)["'](?s:.*)"""
NEWLINES = r"/\n{1,4}/?"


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
        more = f"({literal(dialect.separator)} call)*" if parallel else ""
        opening = literal(dialect.opener)
        if or_text:
            rules += _text_rules(dialect)
            choices.append("TEXT?")
            opening = "TEXT_AND_OPENER" if dialect.opener else ""
        choices.append(f"{opening} call {more} {literal(dialect.closer)}")
    newlines = NEWLINES if gap else ""
    grammar = "\n".join([f"start: {newlines} ({' | '.join(choices)})", *rules])
    check_size(len(grammar))
    return grammar


def _text_rules(dialect: Dialect) -> list[str]:
    """Text is whatever the parser will not read as a call."""
    if opener := dialect.short_opener or dialect.opener:
        # The parser takes JSON after the outer tag for a call too, which would escape its schema.
        no_json = rf"~/(?s:.*){re.escape(dialect.tags[0])}\s*[{{\[](?s:.*)/"
        limits = [no_json] if dialect.short_opener else []
        text = " & ".join([SOMETHING, *limits, without(opener)])
        return [f"TEXT: {text}", f"TEXT_AND_OPENER: {bare([ANYTHING, *limits], opener)}"]
    limits = [SOMETHING, f"~/{BARE_CALL}/", *map(without, dialect.tags)]
    return [f"TEXT: {' & '.join(limits)}"]


def call_rules(number: int, tool: Tool, dialect: Dialect, typed: bool) -> str:
    """If `typed`, its arguments follow the schema, in the schema's order. Otherwise only its form is fixed.

    Unless the tool is strict, a keyword that cannot be enforced is left out.
    """
    end = literal(dialect.call[1])
    if dialect.in_elements:
        arguments, rules = _element_arguments(number, tool, dialect.call[1], typed)
        end = ""
    elif dialect.arguments:
        arguments, rules = _tagged_arguments(number, tool, dialect.arguments, typed)
    else:
        arguments = [f"arguments_{number}"]
        rules = [f"arguments_{number}: {json_of(tool, _object_schema(tool) if typed else {'type': 'object'})}"]
    call = " ".join([literal(dialect.call[0].format(tool.name)), *arguments, end])
    text = "\n".join([f"call_{number}: {call}", *rules])
    check(f"start: call_{number}\n{text}")
    return text


def _object_schema(tool: Tool) -> Schema:
    """As between tags, a tool has only the arguments that it names, unless its schema says otherwise."""
    schema = {**tool.parameters, "type": "object"}
    is_simple = not any(name in schema for name in UNSPELLED)
    if is_simple and (schema.get("properties") or tool.strict):
        schema.setdefault("additionalProperties", False)
    return schema


def _declared(tool: Tool) -> tuple[Mapping[str, object], list[object]]:
    """The schemas of its arguments, and the keys of those that are required."""
    whole = list(itertools.islice(tool.branches(tool.parameters), 2))
    top = whole[0] if len(whole) == 1 else tool.parameters
    properties = top.get("properties") or {}
    required = top.get("required") or []
    keyword = next((name for name in UNSPELLED if name in top), None)
    if keyword and (tool.strict or not (properties or len(whole) == 1)):
        raise SchemaError(f"{keyword} is not supported at the top of a tool's parameters")
    if not isinstance(properties, Mapping) or not isinstance(required, list):
        raise SchemaError("properties must be an object, and required a list")
    return properties, required


def _element_arguments(number: int, tool: Tool, end: str, typed: bool) -> tuple[list[str], list[str]]:
    """The arguments with the call's `end`, and the rules that they refer to."""
    elements = ElementRules(number, tool)
    properties, required = _declared(tool) if typed else ({}, [])
    if not typed or not (properties or tool.strict):
        return [elements.any_arguments(end)], elements.rules
    return [elements.members(properties, required, tool.shape), literal(end)], elements.rules


def _tagged_arguments(number: int, tool: Tool, tagged: TaggedArguments, typed: bool) -> tuple[list[str], list[str]]:
    """The arguments, and the rules that they refer to."""
    before, tag, after = tagged.spelling
    rules = list[str]()
    arguments = []
    properties, required = _declared(tool) if typed else ({}, [])
    for place, (key, schema) in enumerate(properties.items()):
        value = _value(f"{number}_{place}", tool, schema, tagged, rules)
        check_size(sum(map(len, rules)))
        argument = f"({literal(before.format(key))} {value} {literal(after)})"
        arguments.append(argument if key in required else f"{argument}?")
    if not typed or not (properties or tool.strict):
        start, end = before.split("{}")
        rules.append(f"ANY_{number}: {bare([ANYTHING], tag)}")
        arguments = [f'({literal(start)} /[^<>"]{{1,256}}/ {literal(end)} ANY_{number} {literal(after)})*']
    return arguments, rules


def _value(name: str, tool: Tool, schema: object, tagged: TaggedArguments, rules: list[str]) -> str:
    """Strings are written bare, and all else as JSON. The closing tag is part of it."""
    tag = tagged.spelling[1]
    choices = []
    branches = list(tool.branches(schema))
    types = frozenset[str]().union(*map(types_of, branches))
    for place, branch in enumerate(branches):
        values = bare_values(branch)
        if spelled := scalars(branch, tagged.python_constants):
            rules.append(f"SCALAR_{name}_{place}: ({' | '.join(spelled)}) {literal(tag)}")
            choices.append(f"SCALAR_{name}_{place}")
        if "string" not in types_of(branch):
            rules.append(f"value_{name}_{place}: {json_part(tool, branch)}")
            choices.append(f"value_{name}_{place} {literal(tag)}")
        elif values is not None:
            choices += [literal(each + tag) for each in values]
        else:
            limits = [*bare_limits(tool, branch, types), *unlike_json(branch, branches)]
            rules.append(f"VALUE_{name}_{place}: {bare(limits, tag)}")
            choices.append(f"VALUE_{name}_{place}")
    return f"({' | '.join(choices)})"
