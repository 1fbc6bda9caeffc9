"""Writes the grammar of one reply. It calls llguidance on what a client sent, so it runs in that grammar's process."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from engine.chat.dialects import Dialect
from engine.chat.grammars import lark as grammars
from engine.chat.grammars.forms import Form
from engine.chat.grammars.schema_limits import check_limits
from engine.chat.grammars.schemas import MAX_SCHEMA, SchemaError
from engine.chat.tools import Tool
from engine.errors import RequestError

MOST_TRIED_PROPERTIES = 64  # Of a tool whose schema cannot be compiled whole.


def text_grammar(form: Form) -> str:
    return grammars.reply_grammar(form.rule(), dialect=None, calls=[], parallel=False, gap=False)


def chat_grammar(
    form: Form | None,
    dialect: Dialect | None,
    names: Sequence[str],
    offered: Mapping[str, Tool],
    *,
    required: bool,
    parallel: bool,
    gap: bool,
    or_text: bool = False,
) -> str:
    """`names` are of all the request's tools, in order."""
    calls = _calls(names, offered, dialect, required or dialect.described) if dialect else []
    return grammars.reply_grammar(form.rule() if form else None, dialect, calls, parallel, gap, or_text)


def tool_refusal(names: Sequence[str], tool: Tool, error: SchemaError) -> RequestError:
    field = f"tools.{names.index(tool.name)}.function.parameters"
    return RequestError(field, f"the schema cannot be enforced: {error}")


def _calls(names: Sequence[str], offered: Mapping[str, Tool], dialect: Dialect, required: bool) -> list[str]:
    """A strict tool keeps to its schema. So does a call that is required, as far as we can enforce the schema."""
    rules = []
    for number, tool in enumerate(offered.values()):
        try:
            if required:
                check_limits(tool.parameters)
            rules.append(grammars.call_rules(number, tool, dialect, typed=tool.strict or required))
        except SchemaError as error:
            if tool.strict:
                raise tool_refusal(names, tool, error) from None
            rules.append(_loosely_typed(number, tool, dialect))
        if sum(map(len, rules)) > MAX_SCHEMA:
            break  # The whole will be refused for its size.
    return rules


def _loosely_typed(number: int, tool: Tool, dialect: Dialect) -> str:
    """Any argument whose schema cannot be compiled may be anything. If that does not help, all of them may."""

    def rules(own: Mapping[str, object]) -> str:
        parameters = {**tool.parameters, "properties": own}
        return grammars.call_rules(number, dataclasses.replace(tool, parameters=parameters), dialect, typed=True)

    def compiles(own: Mapping[str, object], key: str) -> bool:
        try:
            rules({name: schema if name == key else {} for name, schema in own.items()})
        except SchemaError:
            return False
        return True

    properties = tool.parameters.get("properties")
    if isinstance(properties, Mapping) and len(properties) <= MOST_TRIED_PROPERTIES:
        with contextlib.suppress(SchemaError):
            check_limits(tool.parameters)
            return rules({key: schema if compiles(properties, key) else {} for key, schema in properties.items()})
    return grammars.call_rules(number, tool, dialect, typed=False)
