"""How each family writes its reasoning and its tool calls: as patterns to read them, and as text to spell them.

The patterns forgive stray whitespace and lost tags. Every repeat in them is bounded, so a stream holds back only so
much. None ends in an optional part, so a match is the same whatever comes after it.
"""

import dataclasses
import re
from typing import NamedTuple

END = "\ud800"  # Stands for the end of a reply. No decoded text holds half of a surrogate pair.
GAP = r"\s{0,64}"
_NAME = r'(?P<name>[^\s<>"{}\ud800]{1,256})'
_KEY = r'(?P<key>[^<>"\ud800]{1,256})'
# As an attribute's value, in either kind of quotes or in none.
_QUOTED_NAME = f"""(?:'{_NAME}'|"?{GAP}{_NAME}{GAP}"?)"""
_QUOTED_KEY = f"""(?:'{_KEY}'|"?{_KEY}"?)"""
_JSON = r"(?P<json>)(?=[{\[])"
_FENCED_JSON = rf"(?:```(?:json)?{GAP})?{_JSON}"
_ARGUMENTS = "(?:arguments|parameters)"
_BARE_JSON = rf"""(?P<json>)(?P<unmarked>)(?=\{{{GAP}["'](?:name|type|{_ARGUMENTS})["'])"""
# The usual start of a call in JSON, up to its arguments.
JSON_HEAD = rf'\{{{GAP}"name"{GAP}:{GAP}"{_NAME}"{GAP},{GAP}"{_ARGUMENTS}"{GAP}:{GAP}(?=\{{)'
# What may follow a call in JSON, and is no part of the text; and the markup that shows the call to be over.
JSON_TAIL = rf"(?:{GAP}(?:[}}\];]|,(?={GAP}[{{}}<])|```)){{0,16}}+"
AFTER_JSON = rf"{GAP}(?:</?tool_call>|<\|python_tag\|>|{_BARE_JSON}|{END})"
_XML_PARAMETER = r"<parameter(?:\s[^<>\ud800]{0,256}(?<!/))?>"
_NEVER = "(?!)"

M3_PREFIX = "]<]minimax[>["  # One token, which MiniMax-M3 writes before every tag of a call.
ITEM = "item"  # Its name for each element of an array.
# Patterns.
PREFIX = re.escape(M3_PREFIX)
M3_KEY = rf"(?!/){_KEY}"
M3_INVOKE = rf"{PREFIX}<invoke name={_QUOTED_NAME}>"
M3_START = rf"(?:{PREFIX}<tool_call>{GAP})?{M3_INVOKE}"
M3_END = rf"{PREFIX}</(?:invoke|tool_call)>"


class Marks(NamedTuple):
    """Around reasoning."""

    opener: str
    closer: str


THINK = Marks("<think>", "</think>")


@dataclasses.dataclass(frozen=True)
class TaggedArguments:
    """Each argument has tags of its own, between which a string is bare and any other value is JSON."""

    # Patterns.
    start: str  # Of a call, as far as its name. It has no group.
    header: str  # All that comes before a value, with its `key`.
    opener: str  # Any tag that pairs with the closer.
    closer: str
    end: str  # Of a call.
    spelling: tuple[str, str, str]  # Before a value, its closing tag, and what follows that.
    key_alone: str = _NEVER  # A header that lacks its last tag.
    python_constants: bool = False  # A whole value may also be `True`, `False` or `None`, as the template writes it.

    @property
    def any_tag(self) -> str:
        """With the newline that would be the template's if a closing tag had been lost before it."""
        return rf"{self.closer}|{self.opener}|{self.start}|\n?(?:{self.header}|{self.end})"

    def spelt(self, key: str) -> str:
        """As the template writes a header, after a closing tag or the call's name."""
        return self.spelling[2] + self.spelling[0].format(key)


@dataclasses.dataclass(frozen=True)
class Dialect:
    # Patterns. A match has the `name` of a call. Or it has `json`, and a call in JSON is next. If it has `unmarked`
    # too, that is a call only where it names one of the tools.
    first_call: str
    next_call: str  # Once there has been a call. A match that has none of those groups is only markup.
    # The text of calls is: opener, call, then (separator, call) for each other, and closer.
    opener: str
    call: tuple[str, str]  # Before and after its arguments.
    separator: str
    closer: str
    tags: tuple[str, ...]  # That a tokenizer may have as special tokens.
    arguments: TaggedArguments | None = None  # With none, they are one JSON object,
    in_elements: bool = False  # or else elements that are named by their keys, and nest as the values do.
    marks: Marks = THINK
    leading_call: str = ""  # A pattern for a call that counts only at the start of the text.
    short_opener: str = ""  # The end of the opener, if models leave out the rest.
    described: bool = False  # The template knows no tools, so we describe them, and a grammar holds every call.

    @property
    def text_in_grammar(self) -> bool:
        """No token of its own opens a call, so only a grammar that reads the text too can tell where one starts."""
        return self.described or not self.opener or bool(self.short_opener)


def _unnamed(pattern: str) -> str:
    return re.sub(r"\(\?P<\w+>", "(?:", pattern)


def _glm(newline: str) -> Dialect:
    key = rf"<arg_key>{_KEY}"
    key_or_end = _unnamed(rf"{GAP}(?:{key}(?:</arg_key>|<arg_value>)|</tool_call>)")
    call = rf"<tool_call>(?:{GAP}{_NAME}(?={key_or_end})|{_NAME}(?={GAP}(?:<tool_call>|{END})))"
    return Dialect(
        first_call=rf"{call}|<tool_call>{GAP}{_JSON}",
        next_call=rf"{call}|<tool_call>{GAP}{_JSON}|</tool_call>",
        opener="<tool_call>",
        call=("{}" + newline, "</tool_call>"),
        separator=newline + "<tool_call>",
        closer="",
        tags=tuple(f"<{slash}{name}>" for name in ("tool_call", "arg_key", "arg_value") for slash in ("", "/")),
        arguments=TaggedArguments(
            start=_unnamed(call),
            header=rf"{key}(?:</arg_key>{GAP})?<arg_value>",
            key_alone=rf"{key}</arg_key>",
            opener="<arg_value>",
            closer="</arg_value>",
            end="</tool_call>",
            spelling=("<arg_key>{}</arg_key>" + newline + "<arg_value>", "</arg_value>", newline),
        ),
    )


def _minimax() -> Dialect:
    opener = "<minimax:tool_call>"
    closer = "</minimax:tool_call>"
    header = rf"<parameter name={_QUOTED_KEY}>"
    end = f"</invoke>|{closer}"
    key_or_end = _unnamed(rf"{GAP}(?:{header}|{end}|(?:{opener}{GAP})?<invoke name=)")
    call = rf"<invoke name={_QUOTED_NAME}>(?={key_or_end})"
    return Dialect(
        first_call=rf"{opener}{GAP}{call}",
        next_call=rf"(?:{opener}{GAP})?{call}|{closer}",
        opener=opener,
        call=('\n<invoke name="{}">\n', "</invoke>"),
        separator="",
        closer="\n" + closer,
        tags=(opener, closer),
        arguments=TaggedArguments(
            start=_unnamed(rf"(?:{opener}{GAP})?{call}"),
            header=header,
            opener=_XML_PARAMETER,
            closer="</parameter>",
            end=end,
            spelling=('<parameter name="{}">', "</parameter>", "\n"),
        ),
    )


def _qwen3_coder() -> Dialect:
    """Qwen3.5 and 3.6 write the same."""
    key = rf"<parameter={_QUOTED_KEY}>"
    end = "</function>|</tool_call>"
    function = rf"<function={_QUOTED_NAME}>"
    key_or_end = _unnamed(rf"{GAP}(?:{key}|(?:</parameter>{GAP})?(?:{end}))")
    lost_end = rf"{GAP}(?:(?:<tool_call>{GAP})?<function=|{END})"
    call = rf"<tool_call>{GAP}{function}(?={key_or_end}|{lost_end})|(?P<unmarked>){function}(?={key_or_end})"
    return Dialect(
        first_call=rf"{call}|<tool_call>{GAP}{_JSON}",
        next_call=rf"{call}|<tool_call>{GAP}{_JSON}|{end}",
        opener="<tool_call>\n<function=",
        short_opener="<function=",
        call=("{}>\n", "</function>\n</tool_call>"),
        separator="\n<tool_call>\n<function=",
        closer="",
        tags=("<tool_call>", "</tool_call>"),
        arguments=TaggedArguments(
            start=_unnamed(f"(?:{call})"),
            header=rf"{key}(?:\n|(?=[^\n]))",
            opener=_XML_PARAMETER,
            closer=r"\n?</parameter>",
            end=end,
            spelling=("<parameter={}>\n", "\n</parameter>", "\n"),
            python_constants=True,
        ),
    )


GLM_47 = _glm("")
GLM_45 = _glm("\n")
MINIMAX = _minimax()
QWEN3_CODER = _qwen3_coder()
MINIMAX_M3 = Dialect(
    first_call=rf"{PREFIX}<tool_call>{GAP}{M3_INVOKE}",
    next_call=rf"{M3_START}|{PREFIX}</tool_call>",
    opener=f"{M3_PREFIX}<tool_call>",
    call=(f'\n{M3_PREFIX}<invoke name="{{}}">', f"{M3_PREFIX}</invoke>"),
    separator="",
    closer=f"\n{M3_PREFIX}</tool_call>",
    tags=(M3_PREFIX, "<tool_call>", "</tool_call>"),
    in_elements=True,
    marks=Marks("<mm:think>", "</mm:think>"),
)
HERMES = Dialect(  # Granite, Qwen and SmolLM3 write the same.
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
)
DESCRIBED = dataclasses.replace(HERMES, described=True)


def dialect_of(template: str) -> Dialect:
    """A chat template shows the model how to write a call, and so shows us too."""
    if M3_PREFIX in template:
        return MINIMAX_M3
    if MINIMAX.opener in template:
        return MINIMAX
    if "<arg_key>" in template:
        return GLM_47 if "</arg_key><arg_value>" in template else GLM_45
    if all(tag in template for tag in ("<tool_call>", "<function=", "<parameter=")):
        return QWEN3_CODER
    if HERMES.opener in template and "<function=" not in template:
        return HERMES
    if "ipython" in template and "parameters" in template:
        return LLAMA_3
    return DESCRIBED
