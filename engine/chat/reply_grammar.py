"""Writes the grammar of one reply. It calls llguidance on what a client sent, so it runs in that grammar's process."""

from collections.abc import Mapping, Sequence

from engine.chat import grammars
from engine.chat.dialects import Dialect
from engine.chat.forms import Form
from engine.chat.schema_limits import check_limits
from engine.chat.schemas import MAX_SCHEMA, SchemaError
from engine.chat.tools import Tool
from engine.errors import RequestError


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
            rules.append(grammars.call_rules(number, tool, dialect, typed=False))
        if sum(map(len, rules)) > MAX_SCHEMA:
            break  # The whole will be refused for its size.
    return rules
