"""One way to ask, and to read the answer, on every protocol, streamed or not."""

import json
from typing import NamedTuple

from tests.engine.chat.formats import written

ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
HELLO = [{"role": "user", "content": "Hello"}]
# Like GLM's and MiniMax's, it shows no ids, cuts content at `</think>`, and drops reasoning before a user's turn.
TEMPLATE = """<s>{% if tools %}<|system|>{{ tools | map(attribute='function.name') | join(',') }};{% endif %}
{%- set last = namespace(user=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages if m.role != 'system' or m == messages[0] %}
{%- set inline = m.role == 'assistant' and '</think>' in m.content %}
{%- set reasoning = m.content.split('</think>')[0].split('<think>')[-1] if inline else m.reasoning_content %}
<|{{ m.role }}|>{% if reasoning and loop.index0 > last.user %}<think>{{ reasoning }}</think>{% endif %}
{{- m.content.split('</think>')[-1] if inline else m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function.name }}
{%- for key, value in call.function.arguments.items() %}<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>
{%- endfor %}</tool_call>{% endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}"""
SCRIPTS = {
    "plain": "Yes; and green.",
    "thought": "one, two, three, four, five</think>",
    "paragraphs": "First this.\n\nThen that.</think>\n\nIt is blue.\n\nAnything else?",
    "call": written("glm-4.7", [("late", {"q": "x"})]),
    "search": "Looking." + written("glm-4.7", [("tool_search", {"query": "mail"})]),
}


class Reply(NamedTuple):
    text: str
    reasoning: str
    calls: list  # Of names and arguments.
    tokens: int


class RefusedError(Exception):
    """A 400."""


class Asker:
    """It does not reason unless told to, and `prompt` is the tokens of the last request."""

    def __init__(self, http, picks, protocol, stream):
        self.http = http
        self.picks = picks
        self.protocol = protocol
        self.stream = stream
        self.prompt = []
        self.events = []

    def __call__(self, conversation=HELLO, script="plain", **fields):
        body = {"input" if self.protocol == "responses" else "messages": conversation, "stream": self.stream}
        body |= {"logit_bias": self.picks[SCRIPTS[script]], "temperature": 0, "enable_thinking": False}
        response = self.http.post(ROUTES[self.protocol], content=json.dumps(body | fields))
        if response.status_code == 400:
            raise RefusedError(response.json()["error"]["message"])
        assert response.status_code == 200, response.text
        lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
        self.events = [json.loads(line, parse_constant=int) for line in (lines if self.stream else [response.text])]
        assert not self.events[-1].get("error"), self.events[-1]
        return READERS[self.protocol](self.events)

    def text_of_prompt(self):
        return self.http.post("/detokenize", json={"tokens": self.prompt}).json()["prompt"]

    def tool(self, name, parameters=None, **fields):
        parameters = parameters or {"type": "object", "properties": {"q": {"type": "string"}}}
        if self.protocol == "messages":
            return {"name": name, "input_schema": parameters, **fields}
        function = {"name": name, "parameters": parameters, **fields}
        return {"type": "function", **({"function": function} if self.protocol == "chat" else function)}

    def schema(self, schema, **fields):
        """The protocol's own way to ask for JSON."""
        form = {"type": "json_schema", "name": "x", "schema": schema, **fields}
        return {
            "chat": {"response_format": {"type": "json_schema", "json_schema": form}},
            "messages": {"output_config": {"format": form}},
            "responses": {"text": {"format": form}},
        }[self.protocol]

    def calls(self, *names, arguments="{}"):
        """A turn that reasons and calls these tools. Each call's id is its name."""
        if self.protocol == "chat":
            calls = [{"id": name, "function": {"name": name, "arguments": arguments}} for name in names]
            return [{"role": "assistant", "reasoning_content": "plan", "tool_calls": calls}]
        if self.protocol == "responses":
            calls = [{"type": "function_call", "call_id": name, "name": name, "arguments": arguments} for name in names]
            return [{"type": "reasoning", "content": [{"text": "plan"}]}, *calls]
        values = arguments and json.loads(arguments)
        uses = [{"type": "tool_use", "id": name, "name": name, "input": values} for name in names]
        return [{"role": "assistant", "content": [{"type": "thinking", "thinking": "plan"}, *uses]}]

    def result(self, name, content):
        return {
            "chat": {"role": "tool", "tool_call_id": name, "content": content},
            "messages": {"role": "user", "content": [{"type": "tool_result", "tool_use_id": name, "content": content}]},
            "responses": {"type": "function_call_output", "call_id": name, "output": content},
        }[self.protocol]


def _read_chat(events):
    messages = [event["choices"][0].get("delta") or event["choices"][0]["message"] for event in events]
    calls = []
    for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        if "name" in function:
            calls.append([function["name"], ""])
        calls[-1][1] += function["arguments"]
    return Reply(
        "".join(message["content"] or "" for message in messages),
        "".join(message.get("reasoning_content", "") for message in messages),
        [(name, json.loads(arguments)) for name, arguments in calls],
        events[-1]["timings"]["predicted_n"],
    )


def _read_messages(events):
    parts = events[0].get("content") or [event.get("content_block") or event.get("delta", {}) for event in events]
    calls = []
    for part in parts:
        if part.get("type") == "tool_use":
            calls.append([part["name"], json.dumps(part["input"]) if part["input"] else ""])
        elif "partial_json" in part:
            calls[-1][1] += part["partial_json"]
    return Reply(
        "".join(part.get("text", "") for part in parts),
        "".join(part.get("thinking", "") for part in parts),
        [(name, json.loads(arguments or "{}")) for name, arguments in calls],
        next(event["timings"]["predicted_n"] for event in events if "timings" in event),
    )


def _read_responses(events):
    response = events[-1].get("response", events[-1])
    assert not response["error"]
    items = response["output"]
    return Reply(
        "".join(item["content"][0]["text"] for item in items if item["type"] == "message"),
        "".join(item["content"][0]["text"] for item in items if item["type"] == "reasoning"),
        [(item["name"], json.loads(item["arguments"])) for item in items if item["type"] == "function_call"],
        response["usage"]["output_tokens"],
    )


READERS = {"chat": _read_chat, "messages": _read_messages, "responses": _read_responses}
