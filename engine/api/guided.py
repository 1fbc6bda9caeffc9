"""The fields with which vLLM, SGLang and llama-server hold a reply to a form. Every route takes them."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from engine.chat.grammars.forms import ChoiceForm, Form, GrammarForm, JsonForm, PatternForm, only_form
from engine.errors import RequestError

Reader = Callable[[str, Any], Form | None]


def guided_form(fields: Mapping[str, Any]) -> Form | None:
    forms = [read(name, fields[name]) for name, read in FIELDS.items() if name in fields]
    return only_form(*forms)


def _schema(field: str, schema: Any) -> Form:
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError):
            raise RequestError(field, "it is not valid JSON") from None
    if not isinstance(schema, Mapping):
        raise RequestError(field, "must be a JSON schema")
    return JsonForm(field, schema)


def _any_object(field: str, wanted: Any) -> Form | None:
    return JsonForm(field, {"type": "object"}) if wanted else None


def _pattern(field: str, pattern: Any) -> Form | None:
    return PatternForm(field, pattern) if _text(field, pattern) else None


def _grammar(field: str, grammar: Any) -> Form | None:
    """llama-server's clients send an empty one for none."""
    return GrammarForm(field, grammar) if _text(field, grammar).strip() else None


def _choice(field: str, choices: Any) -> Form:
    if not isinstance(choices, list) or not choices:
        raise RequestError(field, "must be a list of at least one string")
    return ChoiceForm(field, [_text(field, choice) for choice in choices])


def _structured(field: str, options: Any) -> Form | None:
    if not isinstance(options, Mapping):
        raise RequestError(field, "must be an object")
    forms = []
    for name, value in options.items():
        if name in STRUCTURED and value is not None:
            forms.append(STRUCTURED[name](f"{field}.{name}", value))
        elif value and name not in ALWAYS_SO:
            raise RequestError(f"{field}.{name[:40]}", "this server does not support it")
    return only_form(*forms)


def _text(field: str, text: Any) -> str:
    if not isinstance(text, str):
        raise RequestError(field, "it takes only strings")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(field, "it holds half of a surrogate pair, which is not text") from None
    return text


STRUCTURED: dict[str, Reader] = {
    "json": _schema,
    "json_object": _any_object,
    "regex": _pattern,
    "choice": _choice,
    "grammar": _grammar,
}
ALWAYS_SO = "disable_any_whitespace", "disable_fallback"
FIELDS: dict[str, Reader] = {
    "structured_outputs": _structured,
    "guided_json": _schema,
    "guided_regex": _pattern,
    "guided_choice": _choice,
    "guided_grammar": _grammar,
    "json_schema": _schema,
    "grammar": _grammar,
    "regex": _pattern,
    "ebnf": _grammar,
}
