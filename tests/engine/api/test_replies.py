"""Replies as models really write them, and calls in JSON, through the official client."""

import contextlib
import functools
import json

import gguf
import httpx
import jsonschema
import pytest

from tests import tiny, writers
from tests.engine.api import scripted
from tests.engine.api.test_agents import GUESSING, HELLO, SCHEMA, STRICT, Server, gathered
from tests.engine.chat.formats import ALL_TEMPLATES, JSON_TEMPLATES, tool, written
from tests.helpers import served

TOOLS = [tool("run", cmd={"type": "string"}, wait={"type": "integer"}, names={"type": "array"})]
LS, WAIT = ("run", {"cmd": "ls"}), ("run", {"cmd": "鬱\n", "wait": 5})
NAMES = [f"file number {number}" for number in range(18)]
REMOVAL = "I could write " + written("minimax", [("run", {"cmd": "rm x"})]) + " but I will not."
LONG = "first\n\n" + " ".join(map(str, range(90)))
OPEN = "</think><tool_call>run<arg_key>"
SCRIPTS = {
    "unclosed": "The capital is Oslo.",
    "hasty": "I should list it." + written("glm-4.7", [LS]),
    "considered": f"{REMOVAL}</think>Nothing to do.",
    "lost value tag": f"a{OPEN}cmd</arg_key><arg_value>ls<arg_key>wait</arg_key><arg_value>5</arg_value></tool_call>",
    "lost call tag": "b</think>" + written("glm-4.7", [LS, WAIT]).replace("</tool_call>", "", 1),
    "lost invoke tag": "c</think>" + written("minimax", [LS, WAIT]).replace("</invoke>", "", 1),
    "extra bracket": f"d{OPEN}names</arg_key><arg_value>{json.dumps(NAMES)}]</arg_value></tool_call>",
    "single quotes": f"e{OPEN}names</arg_key><arg_value>{NAMES!r}</arg_value></tool_call>",
    "hermes": "Running.\n" + written("hermes", [LS, WAIT]),
    "llama-3": written("llama-3", [WAIT, LS]),
    "repeats": "f</think>" + written("glm-4.7", [("run", {"cmd": LONG, "x": "y"})]).replace(">x<", ">cmd<"),
    "opener": "Planning.<tool_call>",
    "head": '{"name": "plan", ',
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("scripted")
    picks = scripted.write(folder, SCRIPTS.values())
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(family):
            (template := folder / f"{family}.jinja").write_text(ALL_TEMPLATES[family])
            url = stack.enter_context(served(folder, cache_dir, {"served_model_name": "m"}, chat_template=template))
            return Server(url, picks)

        yield start


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request, server):
    """The reply, which must be the same with speculation off and on."""

    def run(family, script, **fields):
        own = server(family)
        replies = []
        for speculation in "off", GUESSING:
            extra = {"logit_bias": own.picks[SCRIPTS[script]], "speculation": speculation}
            fields = {"tools": TOOLS, "temperature": 0, "stream": request.param} | fields
            reply = own.openai.chat.completions.create(model="m", messages=HELLO, extra_body=extra, **fields)
            replies.append(gathered([chunk.choices[0] for chunk in (reply if request.param else [reply])]))
        assert replies[0] == replies[1]
        return replies[0]

    return run


@pytest.mark.parametrize("family", ["glm-4.7", "minimax"])
def test_reasoning_that_is_never_closed_is_also_the_answer(ask, family):
    expected = SCRIPTS["unclosed"], SCRIPTS["unclosed"], [], "stop"
    assert ask(family, "unclosed") == ask(family, "unclosed", tools=[]) == expected


def test_a_call_that_ends_the_reasoning_is_made(ask):
    assert ask("glm-4.7", "hasty") == ("I should list it.", "", [LS], "tool_calls")


@pytest.mark.parametrize("tools", [TOOLS, [*TOOLS, STRICT]], ids=["loose", "strict"])
def test_a_call_that_is_only_considered_is_not(ask, tools):
    assert ask("minimax", "considered", tools=tools) == (REMOVAL, "Nothing to do.", [], "stop")


def test_closing_tags_may_be_lost(ask):
    assert ask("glm-4.7", "lost value tag")[1:] == ("", [("run", {"cmd": "ls", "wait": 5})], "tool_calls")
    assert ask("glm-4.7", "lost call tag")[1:] == ("", [LS, WAIT], "tool_calls")
    assert ask("minimax", "lost invoke tag")[1:] == ("", [LS, WAIT], "tool_calls")


@pytest.mark.parametrize("script", ["extra bracket", "single quotes"])
def test_a_long_array_is_mended(ask, script):
    assert ask("glm-4.7", script)[2:] == ([("run", {"names": NAMES})], "tool_calls")


def test_calls_in_json(ask):
    assert ask("hermes", "hermes") == ("", "Running.", [LS, WAIT], "tool_calls")
    assert ask("hermes", "hermes", parallel_tool_calls=False)[2] == [LS]
    assert ask("llama-3", "llama-3") == ("", "", [WAIT, LS], "tool_calls")
    assert ask("llama-3", "llama-3", tool_choice="none") == ("", SCRIPTS["llama-3"], [], "stop")


@pytest.mark.parametrize("family", JSON_TEMPLATES)
def test_a_call_in_json_follows_its_schema(ask, family):
    planner = tool("plan", SCHEMA["required"], strict=family != "described", **SCHEMA["properties"])
    fields = {"tools": [planner], "parallel_tool_calls": False, "temperature": 1, "seed": 3}
    begun = ask(family, "head" if family == "llama-3" else "opener", **fields)
    for _, _, calls, finish in begun, ask(family, "unclosed", tool_choice="required", **fields):
        assert (len(calls), finish) == (1, "tool_calls")
        jsonschema.validate(calls[0][1], SCHEMA)
    assert ask(family, "unclosed", **fields) == ("", SCRIPTS["unclosed"], [], "stop")


def test_a_template_that_knows_no_tools_is_told_of_them(server):
    url = server("described").url
    call = {"id": "a", "function": {"name": "run", "arguments": '{"cmd": "ls"}'}}
    messages = [{"role": "system", "content": "Be brief."}, *HELLO, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": "a.py"})
    tokens = httpx.post(f"{url}/tokenize", json={"messages": messages, "tools": TOOLS}).json()["tokens"]
    system, _, called, result, _ = (
        httpx.post(f"{url}/detokenize", json={"tokens": tokens}).json()["prompt"].split("</s>")
    )
    assert system.startswith("<s>system:Be brief.") and json.dumps(TOOLS[0]["function"]) in system
    assert called == "assistant:" + written("hermes", [LS])
    assert result == "user:<tool_response>\na.py\n</tool_response>"


def test_an_end_of_turn_token_that_a_gguf_only_names_ends_the_turn(tmp_path, cache_dir):
    end_of_turn = tiny.EOS + 1
    successors = {ord(":"): ord("o"), ord("o"): ord("k"), ord("k"): end_of_turn, end_of_turn: ord("!")}
    source = tiny.save(tiny.successor_model(successors, num_hidden_layers=1), tmp_path / "source")
    tiny.write_tokenizer(source, ["<|eot_id|>"])
    path, _ = writers.write_gguf(source, tmp_path, "llama", lambda _: "F32")
    assert "tokenizer.ggml.eot_token_id" not in gguf.GGUFReader(path).fields
    with served(path, cache_dir, {"served_model_name": "m"}) as url:
        create = functools.partial(Server(url, {}).openai.chat.completions.create, model="m", messages=HELLO)
        for replies in [create(temperature=0)], create(temperature=0, stream=True):
            assert gathered([reply.choices[0] for reply in replies]) == ("", "ok", [], "stop")


def test_no_protocol_reports_a_call_as_whole_that_proved_unreadable_after_it_began(server):
    own = server("glm-4.7")
    extra = {"logit_bias": own.picks[SCRIPTS["repeats"]], "temperature": 0}
    function = TOOLS[0]["function"]
    for stop in [], ["\n\n"]:
        chat = own.openai.chat.completions.create(model="m", messages=HELLO, tools=TOOLS, stop=stop, extra_body=extra)
        assert chat.choices[0].finish_reason == "length"
        tools = [{"name": "run", "input_schema": function["parameters"]}]
        message = own.anthropic.messages.create(
            model="m", messages=HELLO, tools=tools, max_tokens=999, stop_sequences=stop, extra_body=extra
        )
        assert message.stop_reason == "max_tokens"
    tools = [{"type": "function", **function}]
    response = own.openai.responses.create(model="m", input="Hello", tools=tools, extra_body=extra)
    assert [item.status for item in response.output if item.type == "function_call"] == ["incomplete"]
