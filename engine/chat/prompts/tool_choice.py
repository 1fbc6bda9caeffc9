"""Which of a request's tools the model may call."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from engine.chat.tools import Tool
from engine.errors import RequestError


class Offer(NamedTuple):
    tools: dict[str, Tool]
    required: bool = False  # There must be a call.
    single: bool = False  # And only one.


def offer_of(tools: dict[str, Tool], choice: str | Mapping[str, Any]) -> Offer:
    if choice == "none":
        return Offer({})
    if choice == "auto":
        return Offer(tools)
    if choice in ("required", "any"):
        return Offer(_named(tools, list(tools)), required=True)
    if not isinstance(choice, Mapping):
        raise RequestError("tool_choice", "must be none, auto, required, or name a function")
    if choice.get("type") != "allowed_tools":
        return Offer(_named(tools, [_name_of(choice)]), required=True, single=True)

    allowed = choice.get("allowed_tools", choice)  # The chat route nests what /v1/responses does not.
    if not isinstance(allowed, Mapping) or not isinstance(allowed.get("tools"), list):
        raise RequestError("tool_choice.allowed_tools", "it needs a list of tools")
    mode = allowed.get("mode", "auto")
    if mode not in ("auto", "required"):
        raise RequestError("tool_choice.allowed_tools.mode", "must be auto or required")
    names = [_name_of(each) for each in allowed["tools"]]
    if mode == "auto" and not names:
        return Offer({})
    return Offer(_named(tools, names), required=mode == "required")


def _name_of(choice: object) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str):
        raise RequestError("tool_choice", "must be none, auto, required, or name a function")
    return name


def _named(tools: dict[str, Tool], names: list[str]) -> dict[str, Tool]:
    wanted = set(names)
    if not wanted or not wanted <= tools.keys():
        raise RequestError("tool_choice", "it asks for a tool that is not among the tools")
    return {name: tool for name, tool in tools.items() if name in wanted}
