"""For a chat template that cannot show them: tools, calls and results as ordinary messages."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from engine.chat.dialects import DESCRIBED

Message = dict[str, Any]
# A small model is particular about these words: with milder ones, SmolLM2-360M makes up the tool's answer.
INSTRUCTIONS = """You are an assistant that can call functions. You have access to the following tools:
<tools>
{tools}
</tools>

When a tool can help with the request, your reply MUST be a call in this format, with no other text:
{example}"""


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """The messages are those of `plain_messages`."""
    told = list[Message]()
    role_before = None
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if role_before == "tool":  # Many templates want the user and the assistant to take turns.
                result = f"{told.pop()['content']}\n{result}"
            told.append({"role": "user", "content": result})
        else:
            told.append(_with_calls_written(message))
        role_before = message["role"]
    return told


def with_tools_described(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    told = list(messages)
    if not tools:
        return told
    instructions = INSTRUCTIONS.format(
        tools="\n".join(_json(tool.get("function")) for tool in tools),
        example=_written("function_name", {"argument": "value"}),
    )
    if told[0]["role"] == "system":
        instructions = f"{told.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *told]


def _with_calls_written(message: Message) -> Message:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    if not functions:
        return message
    calls = [_written(function.get("name"), function["arguments"]) for function in functions]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _written(name: object, arguments: object) -> str:
    before, after = DESCRIBED.call
    return DESCRIBED.opener + before.format(name) + _json(arguments) + after


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
