"""The form that a client demands of a reply's text: a JSON schema, a pattern, one of some strings, or a grammar."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import llguidance

from engine.chat.grammars.schema_limits import check_limits, check_literals
from engine.chat.grammars.schemas import SchemaError, check_size, json_rule, lenient_rule
from engine.chat.tools import Schema
from engine.errors import RequestError


class Form(Protocol):
    @property
    def field(self) -> str:
        """The request's field that asked for it."""

    def check_limits(self) -> None:
        """Cheap, and safe in the server's own process."""

    def rule(self) -> str:
        """The right-hand side of a rule in llguidance's Lark. Only a grammar's process may call this."""


@dataclasses.dataclass(frozen=True)
class JsonForm:
    field: str
    schema: Schema
    lenient: bool = False  # What cannot be enforced is left out, and not refused.

    def check_limits(self) -> None:
        check_limits(self.schema)

    def rule(self) -> str:
        return lenient_rule(self.schema) if self.lenient else json_rule(self.schema)


@dataclasses.dataclass(frozen=True)
class PatternForm:
    field: str
    pattern: str

    def check_limits(self) -> None:
        check_literals([self.pattern])

    def rule(self) -> str:
        return f"/{llguidance.regex_to_lark(self.pattern, 'dw')}/"


@dataclasses.dataclass(frozen=True)
class ChoiceForm:
    field: str
    choices: Sequence[str]

    def check_limits(self) -> None:
        check_literals(self.choices)
        check_size(sum(map(len, self.choices)))

    def rule(self) -> str:
        """As one terminal, which costs the same however many choices there are."""
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in self.choices)
        return f"CHOICE\nCHOICE: {choices}"


@dataclasses.dataclass(frozen=True)
class GrammarForm:
    field: str
    grammar: str  # GBNF or Lark.

    def check_limits(self) -> None:
        check_size(len(self.grammar))

    def rule(self) -> str:
        try:
            lark = llguidance.grammar_from("gbnf", self.grammar)
        except ValueError as error:
            raise SchemaError(str(error).splitlines()[0]) from None
        return f"%lark {{\n{lark}\n}}"


def form_of(response_format: Mapping[str, Any] | None, field: str = "response_format") -> Form | None:
    """From OpenAI's shape. llama-server also takes a `schema` beside the `type`."""
    if not response_format or response_format.get("type") == "text":
        return None
    kind = response_format.get("type")
    if kind not in ("json_object", "json_schema"):
        raise RequestError(f"{field}.type", "must be text, json_object or json_schema")
    described = response_format.get("json_schema") if kind == "json_schema" else None
    if not isinstance(described, Mapping):
        described = response_format
    schema = described.get("schema")
    if kind == "json_object" and not schema:
        schema = {"type": "object"}
    if schema is True:
        schema = {}
    if not isinstance(schema, Mapping):
        raise RequestError(f"{field}.json_schema.schema", "must be a JSON schema")
    return JsonForm(field, schema, lenient=described.get("strict") is False)


def only_form(*forms: Form | None) -> Form | None:
    given = [form for form in forms if form]
    if len(given) > 1:
        raise RequestError(given[1].field, f"it cannot go with {given[0].field}: a reply has one form")
    return given[0] if given else None
