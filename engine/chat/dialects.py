"""How each family writes its reasoning and its tool calls: as patterns to read them, and as text to spell them.

The patterns forgive stray whitespace and lost tags. Every repeat in them is bounded, so a stream holds back only so
much. None ends in an optional part, so a match is the same whatever comes after it.
"""

import dataclasses

THINK = "<think>"
THOUGHT = "</think>"
END = "\ud800"  # Stands for the end of a reply. No decoded text holds half of a surrogate pair.
GAP = r"\s{0,64}"
_A_NAME = r'[^\s<>"{}\ud800]{1,256}'
_A_KEY = r'[^<>"\ud800]{1,256}'
_NAME = f"(?P<name>{_A_NAME})"
_KEY = f"(?P<key>{_A_KEY})"
_JSON = r"(?P<json>)(?=[{\[])"
_FENCED_JSON = rf"(?:```(?:json)?{GAP})?{_JSON}"
_ARGUMENTS = "(?:arguments|parameters)"
_BARE_JSON = rf"""(?P<json>)(?P<unmarked>)(?=\{{{GAP}["'](?:name|type|{_ARGUMENTS})["'])"""
# The usual start of a call in JSON, up to its arguments. A call that starts in any other way is not streamed.
JSON_HEAD = rf'\{{{GAP}"name"{GAP}:{GAP}"{_NAME}"{GAP},{GAP}"{_ARGUMENTS}"{GAP}:{GAP}(?=\{{)'
# One piece of what may follow the arguments, and is no part of the text.
JSON_TAIL = rf'{GAP}(?:,{GAP}"(?:id|type)"{GAP}:{GAP}"{_A_NAME}"|[}}\];]|,(?={GAP}[{{}}<])|```(?={GAP}</))'


@dataclasses.dataclass(frozen=True)
class TaggedArguments:
    """Each argument has tags of its own, between which a string is bare and any other value is JSON."""

    value_start: str  # A pattern, which is skipped if it is there.
    # A pattern. A closing tag counts only before what must follow it: a value may hold one too. A `doubtful` match
    # counts only if the tool has its `key`.
    value_end: str
    spelling: tuple[str, str, str]  # Before a value, its closing tag, and what follows that.


@dataclasses.dataclass(frozen=True)
class Dialect:
    # Patterns. A match has the `name` of a call, and its first `key` unless the call ends there. Or it has `json`,
    # and a call in JSON is next; if it has `unmarked` too, that is a call only where it names one of the tools.
    first_call: str
    next_call: str  # Once there has been a call. A match that has none of those groups is only markup.
    # The text of calls is: opener, call, then (separator, call) for each other, and closer.
    opener: str
    call: tuple[str, str]  # Before and after its arguments.
    separator: str
    closer: str
    tags: tuple[str, ...]  # That a tokenizer may have as special tokens.
    arguments: TaggedArguments | None = None  # With none, they are one JSON object.
    leading_call: str = ""  # A pattern for a call that counts only at the start of the text.
    parallel: bool = True  # Whether its template can show several calls in one message.
    described: bool = False  # The template knows no tools, so we describe them, and a grammar holds every call.

    @property
    def text_in_grammar(self) -> bool:
        """No token of its own opens a call, so only a grammar that reads the text too can tell where one starts."""
        return self.described or not self.opener


def _glm(newline: str) -> Dialect:
    key = rf"<arg_key>{_KEY}(?:</arg_key>|(?=<arg_value>))"
    key_or_end = rf"{GAP}(?:{key}|</tool_call>)"
    unclosed = rf"{GAP}(?=<tool_call>|{END})"
    call = rf"<tool_call>(?:{GAP}{_NAME}{key_or_end}|{_NAME}{unclosed}|{GAP}{_JSON})"
    another_call = rf"<tool_call>{_A_NAME}{GAP}<arg_key>{_A_KEY}</arg_key>"
    after_call = rf"{GAP}(?={END}|{another_call}|<tool_call>{_A_NAME}{GAP}</tool_call>)"
    # What ends a value whose closing tag was left out.
    lost_end = rf"\n?(?:<arg_key>{_KEY}</arg_key>|</tool_call>{after_call}|(?={another_call}))"
    return Dialect(
        first_call=call,
        next_call=call + "|</tool_call>",
        opener="<tool_call>",
        call=("{}" + newline, "</tool_call>"),
        separator=newline + "<tool_call>",
        closer="",
        tags=tuple(f"<{slash}{name}>" for name in ("tool_call", "arg_key", "arg_value") for slash in ("", "/")),
        arguments=TaggedArguments(
            value_start=rf"{GAP}<arg_value>",
            value_end=rf"</arg_value>(?:{key_or_end}|{unclosed})|{lost_end}",
            spelling=("<arg_key>{}</arg_key>" + newline + "<arg_value>", "</arg_value>", newline),
        ),
    )


def _minimax() -> Dialect:
    opener = "<minimax:tool_call>"
    closer = "</minimax:tool_call>"
    key = rf"""<parameter name=(?:'{_KEY}'|"?{_KEY}"?)>"""
    another_call = rf"(?=(?:{opener}{GAP})?<invoke name=)"
    key_or_end = rf"{GAP}(?:{key}|</invoke>|{closer}|{another_call})"
    call = rf"""<invoke name=(?:'{_NAME}'|"?{GAP}{_NAME}{GAP}"?)>{key_or_end}"""
    after_call = rf"{GAP}(?:(?:{closer}{GAP})?{END}|{another_call})"
    lost_end = rf"\n?(?:(?P<doubtful>{key})|</invoke>{after_call}|{closer}{GAP}{END})"  # Any XML may hold such a key.
    return Dialect(
        first_call=rf"{opener}{GAP}{call}",
        next_call=rf"(?:{opener}{GAP})?{call}|{closer}",
        opener=opener,
        call=('\n<invoke name="{}">\n', "</invoke>"),
        separator="",
        closer="\n" + closer,
        tags=(opener, closer),
        arguments=TaggedArguments(
            value_start="",
            value_end=rf"</parameter>(?:{key_or_end}|{GAP}{END})|{lost_end}",
            spelling=('<parameter name="{}">', "</parameter>", "\n"),
        ),
    )


GLM_47 = _glm("")
GLM_45 = _glm("\n")
MINIMAX = _minimax()
HERMES = Dialect(  # Granite and Qwen write the same.
    first_call=rf"<tool_call>{GAP}{_FENCED_JSON}",
    next_call=rf"<tool_call>{GAP}{_FENCED_JSON}|{_BARE_JSON}|</tool_call>",
    opener="<tool_call>",
    call=('\n{{"name": "{}", "arguments": ', "}\n</tool_call>"),
    separator="\n<tool_call>",
    closer="",
    tags=("<tool_call>", "</tool_call>"),
)
LLAMA_3 = Dialect(
    first_call=rf"<\|python_tag\|>{GAP}{_JSON}",
    next_call=rf"<\|python_tag\|>{GAP}{_JSON}|{_BARE_JSON}",
    leading_call=_BARE_JSON,
    opener="",
    call=('{{"name": "{}", "parameters": ', "}"),
    separator="; ",
    closer="",
    tags=("<|python_tag|>",),
    parallel=False,
)
DESCRIBED = dataclasses.replace(HERMES, described=True)


def dialect_of(template: str) -> Dialect:
    """A chat template shows the model how to write a call, and so shows us too."""
    if MINIMAX.opener in template:
        return MINIMAX
    if "<arg_key>" in template:
        return GLM_47 if "</arg_key><arg_value>" in template else GLM_45
    if HERMES.opener in template and "<function=" not in template:
        return HERMES
    if "ipython" in template and "parameters" in template:
        return LLAMA_3
    return DESCRIBED
