"""Reasoning, tools and schemas through the official clients, from a model that recites GLM, MiniMax or Qwen."""

import contextlib
import functools
import json
import threading
from typing import NamedTuple

import anthropic
import httpx
import jsonschema
import openai
import pytest

from engine.stage.model_runner import ModelRunner
from tests.engine.api import scripted
from tests.engine.chat.formats import ALL_TEMPLATES, TEMPLATES, tool, written
from tests.helpers import served

STRING, HELLO = {"type": "string"}, [{"role": "user", "content": "Hello"}]
NUMBER = {"anyOf": [{"type": "integer"}, {"type": "null"}]}
TOOLS = [tool("git_status"), tool("read", path=STRING, zip=STRING, lines=NUMBER), tool("patch", input=STRING)]
READ = "read", {"path": "\tpass  \n鬱🦩é", "lines": 12}
BOTH = [("read", {"path": "none", "zip": "01234", "lines": 3}), ("git_status", {})]
PATCH = '*** "a"\\\n+b'
SCRIPTS = {
    "bare": "<tool_call>git_status</tool_call>",
    "sloppy": "so</think><tool_call>read<arg_key>path</arg_key>a.py</arg_value></tool_call>",
    "sum": "add them</think>7",
    "seven": "7.",
    "think": "<think>hm</think>Yes",
    "thought": "hm</think>Yes",
    "ready": "plan</think>",
    "patch": "edit</think>" + written("glm-4.7", [("patch", {"input": PATCH})]),
    "glm-4.7": "look</think>Reading." + written("glm-4.7", [READ, *BOTH]),
    "glm-4.5": "\n<think>look</think>\nReading." + written("glm-4.5", [READ, *BOTH]),
    "minimax": "look\n</think>\n\nReading." + written("minimax", [READ, *BOTH]),
    "qwen3.5": "look\n</think>\n\nReading.\n" + written("qwen3.5", [READ, *BOTH]),
    "llama-3": written("llama-3", BOTH),
    "hasty": "look" + written("minimax", BOTH),
    "minimax-m3": "<mm:think>peek</mm:think>" + written("minimax-m3", [READ]),
    "direct": "</mm:think>No",
}
# It never reasons, and mentions the tag only to drop what other models thought in earlier turns.
STRIPS_THOUGHTS = ALL_TEMPLATES["hermes"].replace("m.content", "m.content.split('</think>')[-1]")
SERVED = ALL_TEMPLATES | {"strips-thoughts": STRIPS_THOUGHTS}
GUESSING = {"strategy": "ngram", "fixed_window": True}


class Server(NamedTuple):
    url: str
    picks: dict

    @property
    def openai(self):
        return _client(openai.OpenAI, f"{self.url}/v1")

    @property
    def anthropic(self):
        return _client(anthropic.Anthropic, self.url)

    def extra(self, script, **fields):
        return {"logit_bias": self.picks[SCRIPTS[script]], "temperature": 0, **fields}


@functools.cache
def _client(kind, url):
    return kind(base_url=url, api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("scripted")
    picks = scripted.write(folder, SCRIPTS.values())
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(family):
            (template := folder / f"{family}.jinja").write_text(SERVED[family], "utf-8-sig", newline="\r\n")
            endpoint = {"served_model_name": "m"}
            return Server(stack.enter_context(served(folder, cache_dir, endpoint, chat_template=template)), picks)

        yield start


def gathered(choices):
    """Reasoning, content, calls and the finish reason, from one choice or its chunks."""
    messages, calls = [getattr(choice, "delta", None) or choice.message for choice in choices], {}
    for message in messages:
        for place, call in enumerate(message.tool_calls or ()):
            found = calls.setdefault(getattr(call, "index", place), [call.id, call.function.name, ""])
            found[2] += call.function.arguments
    assert list(calls) == [*range(len({identity for identity, *_ in calls.values() if identity}))]
    finish = choices[-1].finish_reason
    return (
        "".join(getattr(message, "reasoning_content", "") for message in messages),
        "".join(message.content or "" for message in messages),
        [(name, text if finish == "length" else json.loads(text)) for _, name, text in calls.values()],
        finish,
    )


@pytest.fixture(params=[(s, stream) for s in ("off", GUESSING) for stream in (False, True)], ids=str)
def ask(request, server):
    speculation, stream = request.param

    def run(family, script, extra=None, **fields):
        own, replies = server(family), []
        for _ in range(2):  # The second time, whole windows are guessed from the first.
            body = own.extra(script, speculation=speculation, **extra or {})
            fields = {"tools": TOOLS, "stream": stream, "extra_body": body} | fields
            reply = own.openai.chat.completions.create(model="m", messages=HELLO, **fields)
            replies.append(gathered([chunk.choices[0] for chunk in (reply if stream else [reply])]))
        assert replies[0] == replies[1]
        return replies[0]

    return run


@pytest.mark.parametrize("family", TEMPLATES)
def test_parallel_calls_are_typed_and_keep_every_byte(ask, family):
    assert ask(family, family) == ("look", "Reading.", [READ, *BOTH], "tool_calls")
    assert ask(family, family, parallel_tool_calls=False) == ("look", "Reading.", [READ], "tool_calls")


def test_glm(ask):
    assert ask("glm-4.7", "bare", reasoning_effort="none") == ("", "", [("git_status", {})], "tool_calls")
    assert ask("glm-4.7", "sloppy")[2] == [("read", {"path": "a.py"})]
    assert ask("glm-4.7", "sum") == ("add them", "7", [], "stop")
    for off in {"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}:
        assert ask("glm-4.7", "seven", off) == ask("glm-4.5", "seven", off) == ("", "7.", [], "stop")


def test_minimax(ask):
    assert ask("minimax", "think") == ask("minimax", "thought", reasoning_effort="none") == ("hm", "Yes", [], "stop")
    assert ask("minimax", "hasty") == ("look", "", BOTH, "tool_calls")


def test_minimax_m3(server):
    def reply(script, **fields):
        body = own.extra(script, **fields)
        return gathered(own.openai.chat.completions.create(model="m", messages=HELLO, extra_body=body).choices)

    own = server("minimax-m3")
    assert reply("minimax-m3", tools=TOOLS) == ("peek", "", [READ], "tool_calls")
    assert (
        reply("direct") == reply("direct", thinking={"type": "adaptive"}, reasoning_budget=0) == ("", "No", [], "stop")
    )
    assert reply("seven", reasoning_effort="none") == ("", "7.", [], "stop")
    assert reply("seven", enable_thinking=True, reasoning_budget=0) == ("", "7.", [], "stop")
    forced = {"tools": [STRICT], "tool_choice": "required", "parallel_tool_calls": False, "temperature": 1, "seed": 3}
    _, _, ((_, arguments),), _ = reply("direct", **forced)
    jsonschema.validate(arguments, SCHEMA)


def test_qwens_reasoning_is_switched_off_or_cut_short(server):
    own = server("qwen3.5")
    for fields in {"reasoning_effort": "none"}, {"reasoning_budget": 0}:
        reply = own.openai.chat.completions.create(model="m", messages=HELLO, extra_body=own.extra("seven", **fields))
        assert gathered(reply.choices) == ("", "7.", [], "stop")


def test_llama_makes_several_calls(ask):
    assert ask("llama-3", "llama-3") == ("", "", BOTH, "tool_calls")
    assert ask("llama-3", "llama-3", parallel_tool_calls=False) == ("", "", BOTH[:1], "tool_calls")


def test_a_model_that_never_reasons_answers_at_once_under_a_grammar(server):
    create = functools.partial(server("strips-thoughts").openai.chat.completions.create, model="m", messages=HELLO)
    reasoning, content, _, finish = gathered(create(response_format=FORM, max_tokens=400, seed=0).choices)
    assert (reasoning, finish) == ("", "stop")
    jsonschema.validate(json.loads(content), SCHEMA)
    reply = create(tools=[STRICT], tool_choice="required", parallel_tool_calls=False, max_tokens=400, seed=0)
    assert (gathered(reply.choices)[0], reply.choices[0].finish_reason) == ("", "tool_calls")


def test_a_call_that_is_cut_short_is_not_finished(ask):
    *_, calls, finish = ask("glm-4.7", "glm-4.7", max_tokens=13)
    assert (finish, len(calls), json.dumps(READ[1], ensure_ascii=False).startswith(calls[0][1])) == ("length", 1, True)


def test_with_no_choice_of_tool_there_is_no_call(ask):
    assert ask("glm-4.7", "patch", tool_choice="none")[2:] == ([], "stop")


BOUNDED = {
    "mode": {"enum": ["fast", "slow"]},
    "code": {"type": "string", "pattern": "^[a-z]{2,5}$"},
    "day": {"type": "string", "format": "date"},
    "either": {
        "anyOf": [{"type": "string", "pattern": "^[0-9x]{2}$"}, {"type": "integer", "maximum": 9, "minimum": 0}]
    },
    "short": {"type": ["string", "null"], "maxLength": 4},
    "sizes": {"type": "array", "items": {"$ref": "#/properties/small"}, "minItems": 1, "maxItems": 2},
    "small": {"type": "integer", "minimum": 5, "maximum": 99},
}
STRICT = tool("plan", list(BOUNDED), strict=True, **BOUNDED)
SCHEMA = STRICT["function"]["parameters"] | {"additionalProperties": False}
FORM = {"type": "json_schema", "json_schema": {"name": "plan", "schema": SCHEMA}}


@pytest.mark.parametrize("family", TEMPLATES)
def test_schemas_hold_after_the_reasoning_whatever_is_guessed(server, family):
    def reply(speculation, **fields):
        extra = own.extra("ready", speculation=speculation, temperature=1, seed=3)
        return own.openai.chat.completions.create(model="m", messages=HELLO, extra_body=extra, **fields)

    own, named = server(family), {"type": "function", "function": {"name": "plan"}}
    for fields in (
        {"response_format": FORM},
        {"tools": [*TOOLS, STRICT], "tool_choice": named},
        {"tools": [STRICT], "tool_choice": "required", "parallel_tool_calls": False},
    ):
        plain, *others = [reply(speculation, **fields) for speculation in ("off", "ngram", GUESSING)]
        reasoning, content, calls, finish = gathered(plain.choices)
        assert (reasoning, finish, len(calls)) == (("plan", "tool_calls", 1) if calls else ("plan", "stop", 0))
        jsonschema.validate(calls[0][1] if "tools" in fields else json.loads(content), SCHEMA)
        assert all(gathered(other.choices) == gathered(plain.choices) for other in others)
        assert others[-1].timings["round_trips"] < plain.timings["round_trips"] / 4


def test_a_strict_tool_holds_a_call_that_the_model_began_freely(server):
    own = server("glm-4.7")
    extra = own.extra("seven", logit_bias={scripted.FIRST - 4: 100}, enable_thinking=False)  # Always `<tool_call>`.
    fields = {"tools": [tool("plan", ["mode"], strict=True, mode=BOUNDED["mode"])], "parallel_tool_calls": False}
    reply = own.openai.chat.completions.create(model="m", messages=HELLO, extra_body=extra, **fields)
    assert gathered(reply.choices)[2] == [("plan", {"mode": "fast"})]
    reply = own.openai.chat.completions.create(model="m", messages=HELLO, extra_body=own.extra("sum"), **fields)
    assert gathered(reply.choices) == ("add them", "7", [], "stop")


def test_what_cannot_be_honoured_is_refused_with_the_reason(server):
    create = functools.partial(server("glm-4.7").openai.chat.completions.create, model="m", messages=HELLO)
    unique = {"type": "array", "uniqueItems": True}
    with pytest.raises(openai.BadRequestError, match=r"response_format: .*uniqueItems"):
        create(response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": unique}})
    with pytest.raises(openai.BadRequestError, match=r"tools.1.function.parameters: .*uniqueItems"):
        create(tools=[TOOLS[0], tool("f", strict=True, x=unique)])
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        create(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "absent"}})
    assert create(tools=[tool("f", x=unique)], tool_choice="required", max_tokens=1).choices


def test_each_streamed_choice_has_its_own_calls_and_usage_comes_last(server):
    own, options = server("minimax"), {"stream": True, "stream_options": {"include_usage": True}, "n": 2}
    create = functools.partial(own.openai.chat.completions.create, model="m", messages=HELLO, tools=TOOLS)
    *chunks, last = create(extra_body=own.extra("minimax", speculation="off"), **options)
    for index in range(2):
        choices = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert gathered(choices) == ("look", "Reading.", [READ, *BOTH], "tool_calls")
        assert sum(bool(choice.delta.tool_calls) for choice in choices) > 1
    assert (last.choices, {chunk.usage for chunk in chunks}) == ([], {None})
    assert 2 <= last.usage.completion_tokens_details.reasoning_tokens <= 8


@pytest.mark.parametrize("family", TEMPLATES)
@pytest.mark.parametrize("limit", [13, 999])
def test_a_reply_can_be_sent_back_and_finds_its_own_tenants_prefix(server, family, limit):
    def create(messages, salt):
        extra = own.extra(family, cache_salt=f"{salt}{limit}")
        return own.openai.chat.completions.create(
            model="m", messages=messages, tools=TOOLS, max_tokens=limit, extra_body=extra
        )

    def system(line):
        return {"role": "system", "content": f"x-anthropic-billing-header: cch={line};\nBe brief."}

    own = server(family)
    first = create([system(1), *HELLO], "a")
    again = [system(2), *HELLO, first.choices[0].message.model_dump(), {"role": "tool", "content": "done"}]
    warm, cold = create(again, "a"), create(again, "b")
    assert gathered(warm.choices) == gathered(cold.choices)
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert warm.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 20


@pytest.mark.parametrize("family", TEMPLATES)
def test_parts_and_developers_reach_the_prompt(server, family):
    def prompt(messages):
        tokens = httpx.post(f"{url}/tokenize", json={"messages": messages}).json()["tokens"]
        return httpx.post(f"{url}/detokenize", json={"tokens": tokens}).json()["prompt"]

    url, roles = server(family).url, ["developer", "system", "user", "assistant", "tool", "developer", "user"]
    plain = prompt([{"role": role, "content": f"({n})"} for n, role in enumerate(roles)])
    assert all(f"({n})" in plain for n in range(len(roles)))
    parts = [[{"type": "text", "text": text} for text in ("(", f"{n})")] for n in range(len(roles))]
    assert prompt([{"role": role, "content": content} for role, content in zip(roles, parts, strict=True)]) == plain


FLAT = [{"type": "function", **each["function"]} for each in TOOLS[:2]]
NAMED = [{"name": each["name"], "input_schema": each["parameters"]} for each in FLAT]


def message_of(own, stream, script, **fields):
    fields = {"model": "any", "max_tokens": 999, "messages": HELLO, "extra_body": own.extra(script)} | fields
    if not stream:
        return own.anthropic.messages.create(**fields)
    with own.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def response_of(own, stream, script, **fields):
    fields = {"model": "any", "input": "Hello", "extra_body": own.extra(script)} | fields
    if not stream:
        return own.openai.responses.create(**fields)
    with own.openai.responses.stream(**fields) as stream:
        events = list(stream)
    response = events[-1].response
    for index, item in enumerate(response.output):
        deltas = "".join(e.delta for e in events if e.type.endswith(".delta") and e.output_index == index)
        whole = getattr(item, "arguments", None) or getattr(item, "input", None)
        assert deltas == (whole or (item.content or item.summary)[0].text)
    assert [event.sequence_number for event in events] == [*range(len(events))]
    return response


def chat_tokens(own):
    """Of the conversation that each protocol's follow-up should become."""
    calls = [{"function": {"name": name, "arguments": json.dumps(values)}} for name, values in [READ, *BOTH]]
    said = {"role": "assistant", "content": "Reading.", "reasoning_content": "look", "tool_calls": calls}
    messages = [{"role": "system", "content": "Be brief."}, *HELLO, said, *[{"role": "tool", "content": "done"}] * 3]
    return httpx.post(f"{own.url}/tokenize", json={"messages": messages, "tools": TOOLS[:2]}).json()["count"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("family", TEMPLATES)
def test_anthropics_messages(server, family, stream):
    own = server(family)
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    fields = {"tools": NAMED, "system": system, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    reply = message_of(own, stream, family, **fields)
    thought, text, *uses = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("look", "Reading.", "tool_use")
    assert [(use.name, use.input) for use in uses] == [READ, *BOTH]
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "done"} for use in uses]
    fields["messages"] = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    usage = message_of(own, stream, family, **fields).usage
    counted = own.anthropic.messages.count_tokens(model="any", **fields).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == counted == chat_tokens(own) > usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_how_anthropics_messages_end(server, stream):
    own = server("glm-4.7")
    reply = message_of(own, stream, "seven", stop_sequences=["."])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("7", "stop_sequence", ".")
    assert message_of(own, stream, "glm-4.7", tools=NAMED, max_tokens=13).stop_reason == "max_tokens"
    (use,) = message_of(own, stream, "seven", tools=NAMED, tool_choice={"type": "tool", "name": "git_status"}).content
    assert (use.name, use.input) == ("git_status", {})
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 3\d+ tokens > 2047 maximum"):
        message_of(own, stream, "seven", system="a" * 3000)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("family", TEMPLATES)
def test_responses(server, family, stream):
    own, fields = server(family), {"tools": [*FLAT, {"type": "web_search"}], "instructions": "Be brief."}
    reply = response_of(own, stream, family, **fields)
    thought, _, *calls = reply.output
    assert (thought.content[0].text, reply.output_text, reply.status) == ("look", "Reading.", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [READ, *BOTH]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "done"} for call in calls]
    items = [item.model_dump(warnings=False) for item in reply.output]
    usage = response_of(own, stream, family, input=[*HELLO, *items, *results], **fields).usage
    assert usage.input_tokens == chat_tokens(own) > usage.input_tokens_details.cached_tokens > 0


@pytest.mark.parametrize("stream", [False, True])
def test_responses_with_free_text_tools_summaries_and_limits(server, stream):
    own, sealed = server("glm-4.7"), {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    thought, call = response_of(own, stream, "patch", tools=[{"type": "custom", "name": "patch"}], **sealed).output
    assert (thought.summary[0].text, call.type, call.input) == ("edit", "custom_tool_call", PATCH)
    kept = [{"type": "reasoning", **each} for each in (thought.model_dump(include={"encrypted_content"}), {})]
    with_it, without = (response_of(own, stream, "sum", input=[*HELLO, item]).usage.input_tokens for item in kept)
    assert with_it == without + len("edit") + 2
    assert response_of(own, stream, "sum", max_output_tokens=1).incomplete_details.reason == "max_output_tokens"
    form = {"format": {"type": "json_schema", "name": "plan", "schema": SCHEMA}}
    jsonschema.validate(json.loads(response_of(own, stream, "ready", text=form).output_text), SCHEMA)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        response_of(own, stream, "sum", previous_response_id="resp_1")


def test_every_client_sees_events_while_a_prefill_goes_on(server, monkeypatch):
    def slow(*arguments):
        assert seen.wait(60)
        return reply(*arguments)

    own, reply, seen = server("glm-4.7"), ModelRunner.submit, threading.Event()
    monkeypatch.setattr(ModelRunner, "submit", slow)
    monkeypatch.setattr("engine.api.exchange.KEEP_ALIVE_SECONDS", 0.01)
    common = {"model": "m", "stream": True, "extra_body": own.extra("sum", enable_thinking=True)}
    thinking = {"thinking": {"type": "adaptive"}, "max_tokens": 99}
    for create, last in (
        (functools.partial(own.openai.chat.completions.create, messages=HELLO), "stop"),
        (functools.partial(own.openai.responses.create, input="Hello"), "response.completed"),
        (functools.partial(own.anthropic.messages.create, messages=HELLO, **thinking), "message_stop"),
    ):
        seen.clear()
        events = create(**common)
        assert len([next(events) for _ in range(6)]) == 6
        seen.set()
        assert last in list(events)[-1].model_dump_json(warnings=False)
