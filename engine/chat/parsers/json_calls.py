"""Calls in JSON. One bad quote can change what all the text before it means, so a call is held until it is whole."""

import json
from collections.abc import Mapping

import regex

from engine.chat.dialects import AFTER_JSON, END, JSON_HEAD, JSON_TAIL
from engine.chat.parsers.arguments import typed
from engine.chat.parsers.loose_json import JsonNode, UnreadableError, is_well_formed, read_all, read_leading
from engine.chat.parsers.reply_parts import Parts, Unread, compiled
from engine.chat.tools import Tool, is_name, shape_of

ARGUMENT_FIELDS = "arguments", "parameters", "args", "input"
IDLE_FIELDS = {"id", "type", "index"}
# Before the next markup, these show that the JSON seemed to end only because of a bad quote or bracket.
_MORE = rf"(?:(?!{AFTER_JSON})"
_REMAINS = regex.compile(rf"""{JSON_TAIL}(?:{_MORE}[^\n])*?["\]}}]|{_MORE}(?s:.))*?"\s*+[:}}])""")
_TOKEN = regex.compile(r'\\.?|["\[\]{}]', regex.DOTALL)


class JsonCalls:
    """One call, or a list of them."""

    def __init__(self, unread: Unread, parts: Parts, tools: Mapping[str, Tool], markup: str, unmarked: bool) -> None:
        """After the `markup` that opened it. JSON that is `unmarked` is a call only if it names one of the tools."""
        self._unread = unread
        self._parts = parts
        self._tools = tools
        self._markup = markup
        self._unmarked = unmarked
        self._held = list[str]()
        self._depth = 0
        self._in_string = False
        self._is_well_formed: bool | None = None  # Once its brackets have closed.

    def read(self) -> bool:
        """Whether it is over. A well-formed call ends at the markup that follows it, and any other with the reply."""
        if self._is_well_formed is None:
            self._scan()
        after = self._unread.peek(f"{JSON_TAIL}(?={AFTER_JSON})") if self._is_well_formed else None
        if not self._unread.ending and (not after or after.partial):
            if self._is_well_formed is not None and not after:
                self._is_well_formed = False
                self._held.append(self._unread.take_all())
            return False
        self._settle("".join(self._held) + self._unread.take_all())
        return True

    def _scan(self) -> None:
        text = self._unread.text
        end = len(text)
        for token in _TOKEN.finditer(text):
            if token[0] == "\\":  # What it escapes has yet to come.
                end = token.start()
            elif token[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string and token[0] in "[]{}":
                self._depth += 1 if token[0] in "[{" else -1
                if not self._depth:
                    end = token.end()
                    self._is_well_formed = is_well_formed("".join(self._held) + text[:end])
                    break
        self._held.append(text[:end])
        self._unread.text = text[end:]

    def _settle(self, text: str) -> None:
        if self._unread.ending == "cut" and not self._is_well_formed:
            return self._abandon(text)
        try:
            node = read_leading(text.removesuffix(END) + END)
        except UnreadableError:
            return self._abandon(text) if self._in_string and _is_a_start(text) else self._give_as_text(text)
        rest = text[len(node.written) :]
        calls = self._calls_in(node)
        if not calls and self._is_well_formed:
            self._unread.text = rest
            return self._give_as_text(node.written)
        if not calls or _REMAINS.match(rest):
            return self._give_as_text(text)
        self._unread.text = compiled(JSON_TAIL).sub("", rest, count=1)
        for name, arguments in calls:
            if not self._parts.satisfied:
                self._parts.open_call(name)
                self._parts.add("arguments", arguments)
                self._parts.close_call()

    def _abandon(self, text: str) -> None:
        """The reply ended within the call, whose arguments go as far as they came and are left unclosed."""
        head = compiled(JSON_HEAD).match(text)
        if not head or (self._unmarked and head["name"] not in self._tools):
            if not self._parts.calls or not compiled(JSON_HEAD).match(text, partial=True):
                self._give_as_text(text)
            return
        self._parts.open_call(head["name"])
        self._parts.add("arguments", text[head.end() :].removesuffix(END))

    def _give_as_text(self, text: str) -> None:
        self._parts.add("text", self._markup + text.removesuffix(END))

    def _calls_in(self, node: JsonNode) -> list[tuple[str, str]]:
        """The name and arguments of each. Empty if any entry is no call."""
        calls = []
        for entry in node.value if isinstance(node.value, list) else [node]:
            fields = _fields_of(entry)
            name = fields.pop("name").value if "name" in fields else None
            field = next((field for field in ARGUMENT_FIELDS if field in fields), None)
            if not isinstance(name, str) or not is_name(name):
                return []
            if self._unmarked and (name not in self._tools or not field):
                return []
            if field and fields.keys() - {field} - IDLE_FIELDS:  # An argument has strayed, and would be lost.
                return []
            arguments = _as_object(fields[field]) if field else fields
            if arguments is None:
                return []
            calls.append((name, typed(JsonNode(arguments, "{}"), shape_of(self._tools, name))))
        return calls


def _is_a_start(text: str) -> bool:
    """Of well-formed JSON that breaks off inside a string, before any markup that would have ended the call."""
    try:
        json.loads(text, strict=False, parse_int=str)
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated string") and "</tool_call>" not in text[error.pos :]
    except RecursionError:
        pass
    return False


def _fields_of(entry: JsonNode) -> dict[str, JsonNode]:
    """Less what OpenAI's form puts around them."""
    if not isinstance(entry.value, dict):
        return {}
    function = entry.value.get("function")
    if function and isinstance(function.value, dict) and "name" not in entry.value:
        return dict(function.value)
    fields = {name: node for name, node in entry.value.items() if (name, node.value) != ("type", "function")}
    if function and "name" not in fields:
        fields["name"] = fields.pop("function")
    return fields


def _as_object(arguments: JsonNode) -> dict[str, JsonNode] | None:
    """They may be a string that holds the object."""
    value = arguments.value
    if value in ("null", "None", "", []):
        return {}
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = read_all(value.strip()).value
        except UnreadableError:
            return None
    return value if isinstance(value, dict) else None
