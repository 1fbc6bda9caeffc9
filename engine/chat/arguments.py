"""Arguments that cannot be passed on as they come: a bare value between tags, and a call in JSON of an odd shape."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from engine.chat.dialects import END
from engine.chat.mending import CONTAINERS, JsonMender, as_json, escaped
from engine.chat.tools import Shape, Tool, is_name, shape_of

LONG_VALUE = 256  # Characters, after which a value's type is settled by how it began, so that it can be streamed.
ARGUMENT_FIELDS = "arguments", "parameters", "args", "input"


class BareValue:
    """One argument's value, turned into JSON as soon as its type is known."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._held = list[str]()
        self._length = 0
        self._form: Literal["string", "json"] | None = None
        self._mender = JsonMender(shape, enclosed=True)

    def add(self, text: str) -> str:
        if self._form:
            return self._mender.add(text) if self._form == "json" else escaped(text)
        self._held.append(text)
        before = self._length
        self._length += len(text)
        if self._shape.types == {"string"}:
            self._form = "string"
        elif before <= LONG_VALUE < self._length:
            self._form = self._form_by_opening()
        if not self._form:
            return ""
        held = "".join(self._held)
        return '"' + self.add(held) if self._form == "string" else self.add(held.lstrip())

    def close(self) -> str:
        if not self._form:
            return as_json("".join(self._held), self._shape)
        return '"' if self._form == "string" else self._mender.add(END)

    def abandon(self) -> str:
        """What has been held back of a value that will never end."""
        return "" if self._form else "".join(self._held)

    def _form_by_opening(self) -> Literal["string", "json"] | None:
        """None if only its end can settle that."""
        opening = "".join(self._held)[:LONG_VALUE].lstrip()[:1]
        opens_its_type = CONTAINERS.get(opening) in self._shape.types
        if "string" in self._shape.types:
            return None if opens_its_type else "string"
        return "json" if opens_its_type else None


def calls_in(text: str, tools: Mapping[str, Tool], unmarked: bool) -> list[tuple[str, str]]:
    """The name and arguments of each call in well-formed JSON, which is one call or a list. Empty if any is no call.

    With no markup around it, JSON is a call only if it names one of the tools and has a field for the arguments.
    """
    value = json.loads(text)
    calls = []
    for entry in value if isinstance(value, list) else [value]:
        fields = _fields_of(entry)
        name = fields.pop("name", None)
        field = next((field for field in ARGUMENT_FIELDS if field in fields), None)
        if not isinstance(name, str) or not is_name(name) or (unmarked and (name not in tools or not field)):
            return []
        arguments = _as_object(fields[field] if field else fields, shape_of(tools, name))
        if arguments is None:
            return []
        calls.append((name, arguments))
    return calls


def _fields_of(entry: object) -> dict[str, Any]:
    """Less what OpenAI's form puts around them."""
    if not isinstance(entry, dict):
        return {}
    function = entry.get("function")
    if isinstance(function, dict):
        return function
    fields = {name: value for name, value in entry.items() if (name, value) != ("type", "function")}
    if isinstance(function, str) and "name" not in fields:
        fields["name"] = fields.pop("function")
    return fields


def _as_object(arguments: object, shape: Shape) -> str | None:
    """They may be a string that holds the object."""
    if arguments in (None, "", []):
        return "{}"
    text = arguments.strip() if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return JsonMender(shape, enclosed=True).add(text + END) if text.startswith("{") else None
