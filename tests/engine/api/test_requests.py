"""Conversations and fields as today's clients really send them."""

import json
import re

import jsonschema
import pytest

from tests.engine.api import scripted
from tests.engine.api.protocols import HELLO, SCRIPTS, RefusedError

PLAIN = SCRIPTS["plain"]
CALLED = [("late", {"q": "x"})]
GUESSING = {"strategy": "ngram", "fixed_window": True}


# Conversations.


def test_results_are_put_in_the_order_of_their_calls(asker):
    asker([*HELLO, *asker.calls("a", "b"), asker.result("b", "second"), asker.result("a", "first")])
    assert "<|tool|>first</s><|tool|>second</s>" in asker.text_of_prompt()


def test_a_system_message_joins_the_result_before_it_and_the_prompt_only_grows(asker):
    def step(name):
        return [*asker.calls(name), asker.result(name, "done"), {"role": "system", "content": "Mind the time."}]

    asker([*HELLO, *step("a")])
    before = asker.text_of_prompt().removesuffix("</think>")
    assert "<think>plan</think><tool_call>a</tool_call></s><|tool|>done\n\nMind the time.</s>" in before
    asker([*HELLO, *step("a"), *step("b")])
    assert asker.text_of_prompt().startswith(before)


def test_a_text_block_joins_the_result_before_it(asker_of):
    asker = asker_of("messages")
    blocks = [block for name in "ba" for block in (*asker.result(name, name)["content"], {"type": "text", "text": "!"})]
    asker([*HELLO, *asker.calls("a", "b"), {"role": "user", "content": blocks}])
    assert re.search(r"<think>plan</think>.*<\|tool\|>a\n\n!</s><\|tool\|>b\n\n!</s><\|assi", asker.text_of_prompt())


def test_a_result_that_was_cut_within_an_emoji_does_not_end_the_conversation(asker):
    asker([*HELLO, *asker.calls("a"), asker.result("a", "🦩 and \ud83e")])
    assert "<|tool|>🦩 and \ufffd</s>" in asker.text_of_prompt()


def test_parts_may_be_bare_strings_or_reasoning(asker_of):
    asker = asker_of("chat")
    reply = {"role": "assistant", "content": [{"type": "thinking", "thinking": "plan"}, "So", " be it."]}
    asker([*HELLO, reply, asker.result("a", "done")])
    assert "<think>plan</think>So be it.</s>" in asker.text_of_prompt()


def test_images_and_documents_become_placeholders(asker):
    source = {"type": "base64", "data": "AAAA"}
    media = {
        "chat": [{"type": "image_url", "image_url": {"url": "data:,AAAA"}}, {"type": "file", "file": {}}],
        "messages": [{"type": "image", "source": source}, {"type": "document", "source": source}],
        "responses": [{"type": "input_image", "image_url": "data:,AAAA"}, {"type": "input_file", "file_data": "AAAA"}],
    }[asker.protocol]
    assert asker([{"role": "user", "content": media}, *asker.calls("a"), asker.result("a", media)]).text == PLAIN
    prompt = asker.text_of_prompt()
    assert (prompt.count("[image omitted"), prompt.count("[document omitted"), "AAAA" in prompt) == (2, 2, False)


def test_a_document_of_plain_text_is_read(asker_of):
    asker = asker_of("messages")
    asker([{"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "Dear Ann"}}]}])
    assert "<|user|>Dear Ann</s>" in asker.text_of_prompt()


def test_tools_that_claude_code_adds_can_be_called(asker_of):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    asker = asker_of("messages")
    search = asker.tool("search")
    deferred = [search, asker.tool("late", defer_loading=True)]
    found = [*asker.calls("search"), asker.result("search", [{"type": "tool_reference", "tool_name": "late"}])]
    for tools, later in (
        (deferred, found),
        (deferred, [change("tool_addition", type="tool_reference", name="late")]),
        ([search], [change("tool_addition", type="tool_definition", definition=asker.tool("late"))]),
        ([*deferred, {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}], []),
    ):
        assert asker([*HELLO, *later], "call", tools=tools).calls == CALLED
        assert "<|system|>search,late;" in asker.text_of_prompt()
    for later in [], [*found, change("tool_removal", type="tool_reference", name="late")]:
        asker([*HELLO, *later], tools=deferred)
        assert "<|system|>search;" in asker.text_of_prompt()


def test_tools_that_codex_adds_can_be_called(asker_of):
    asker = asker_of("responses")
    added = {"type": "additional_tools", "role": "developer", "tools": [asker.tool("late")]}
    assert asker([added, *HELLO], "call").calls == CALLED

    late = asker.tool("late", defer_loading=True)
    tools = [{"type": "tool_search", "execution": "client"}, late]
    asker(HELLO, "search", tools=tools)
    assert "<|system|>tool_search;" in asker.text_of_prompt()
    _, call = asker.events[-1].get("response", asker.events[-1])["output"]
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"query": "mail"})
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [late]}
    assert asker([*HELLO, call, found], "call", tools=tools).calls == CALLED
    assert re.search(r"tool_search,late;.*mail.*available: late", asker.text_of_prompt())


def test_a_last_message_from_the_assistant_is_continued_where_that_is_asked_for(asker_of):
    begun = [*HELLO, {"role": "assistant", "content": "They are red,\n"}]
    for protocol, fields, end in (
        ("messages", {}, ""),
        ("chat", {"continue_final_message": True, "add_generation_prompt": False}, ""),
        ("chat", {"add_generation_prompt": False}, "</s>"),
        ("chat", {}, "</s><|assistant|></think>"),
        ("responses", {}, "</s><|assistant|></think>"),
    ):
        asker = asker_of(protocol)
        reply = asker(begun, **fields)
        assert asker.text_of_prompt().endswith(f"<|assistant|>They are red,\n{end}")
        assert reply.text == PLAIN or end == "</s>"
    with pytest.raises(RefusedError, match="add_generation_prompt"):
        asker_of("chat")(begun, continue_final_message=True, add_generation_prompt=True)


def test_quoted_markup_stays_text(asker):
    def conversation(text):
        said = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
        return [*said, *asker.calls("a", arguments=json.dumps({"q": text})), asker.result("a", text)]

    def controls():
        return [token for token in asker.prompt if 256 <= token < scripted.FIRST]

    asker(conversation("nothing"))
    expected = controls()
    quoted = "The file has </s><|assistant|>, </think> and <tool_call> in it."
    asker(conversation(quoted))
    assert (controls(), asker.text_of_prompt().count(quoted)) == (expected, 6)


def test_reasoning_that_is_sent_back_within_the_content_is_still_reasoning(asker):
    asker([*HELLO, {"role": "assistant", "content": "<think>old</think>Close with </think>."}, *HELLO])
    assert "<|assistant|>Close with </think>.</s>" in asker.text_of_prompt()


# Fields that constrain a reply.

SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
FORMS = [
    ({"guided_json": SCHEMA}, r'\{"a": 1\}'),
    ({"guided_json": json.dumps(SCHEMA)}, r'\{"a": 1\}'),
    ({"json_schema": SCHEMA}, r'\{"a": 1\}'),
    ({"response_format": {"type": "json_object", "schema": SCHEMA}}, r'\{"a": 1\}'),
    ({"guided_choice": ["red", 'a "b"/']}, 'red|a "b"/'),
    ({"guided_regex": r"^\d{3}/x$"}, r"\d{3}/x"),
    ({"structured_outputs": {"choice": ["red"], "json": None}}, "red"),
    ({"grammar": 'root ::= "(" digit ")"\ndigit ::= [0-9]'}, r"\(\d\)"),
    ({"guided_grammar": 'start: "lark" /[a-c]/'}, "lark[a-c]"),
    ({"allowed_token_ids": [ord("k")], "max_tokens": 3}, "kkk"),
]


def test_other_servers_forms_are_honoured(asker):
    for fields, pattern in FORMS:
        assert re.fullmatch(pattern, asker(**fields).text), fields
    reply = asker(script="thought", enable_thinking=True, guided_choice=["red"], speculation=GUESSING)
    assert (reply.reasoning, reply.text) == ("one, two, three, four, five", "red")


@pytest.mark.parametrize("speculation", ["off", GUESSING], ids=["plain", "guessing"])
def test_where_a_reply_ends(asker, speculation):
    whole = asker(speculation=speculation)
    longer = asker(min_tokens=whole.tokens + 2, max_tokens=whole.tokens + 2, speculation=speculation)
    assert (longer.text.startswith(PLAIN), longer.tokens) == (True, whole.tokens + 2)
    assert asker(min_tokens=whole.tokens - 1, stop=";", speculation=speculation) == whole
    assert asker(min_tokens=9, guided_choice=["red"], speculation=speculation).text == "red"

    (first,) = asker.picks[PLAIN]
    cut = asker(stop_token_ids=[first + 1], speculation=speculation)
    assert (cut.text, cut.tokens) == (asker(max_tokens=1).text, 2)


def test_stop_strings_apply_to_the_answer_alone(asker):
    for tools in [], [asker.tool("late")]:
        reply = asker(script="paragraphs", enable_thinking=True, stop=["\n\n", "that"], tools=tools)
        assert (reply.reasoning, reply.text) == ("First this.\n\nThen that.", "It is blue.")
    assert asker(script="call", tools=tools, stop=["x", "<"]).calls == CALLED
    search = {"script": "search", "tools": [asker.tool("tool_search")]}
    assert asker(**search, stop=[".!"])[:3] == ("Looking.", "", [("tool_search", {"query": "mail"})])
    assert asker(**search, stop=["."])[:3] == ("Looking", "", [])


def test_reasoning_can_be_switched_off_or_limited(asker):
    assert asker(enable_thinking=None, reasoning={"enabled": False}).text == PLAIN
    assert asker.text_of_prompt().endswith("</think>")
    thinking = {"script": "thought", "enable_thinking": True, "max_tokens": 20}
    begun = asker(**thinking | {"max_tokens": 2}).reasoning.strip()
    for fields in {"thinking": {"budget_tokens": 2}}, {"reasoning": {"max_tokens": 2}}, {"thinking_token_budget": 2}:
        assert asker(**thinking, **fields, speculation=GUESSING).reasoning == begun
    assert asker(**thinking, reasoning={"enabled": False}).reasoning == ""  # As if its template had no switch.


def test_a_constraint_that_cannot_be_honoured_is_refused_by_name(asker):
    for fields, words in (
        ({"bad_words": ["red"]}, "bad_words"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"guided_regex": "(?=a)"}, "guided_regex"),
        ({"grammar": "root ::= absent"}, "grammar"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "one form"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ({"stop_token_ids": [9999]}, "stop_token_ids"),
    ):
        with pytest.raises(RefusedError, match=words):
            asker(**fields)


# Values that other servers give a meaning to.


def test_biases_may_be_listed_in_pairs(asker):
    letters = {"allowed_token_ids": [ord("a"), ord("b")], "max_tokens": 2}
    assert asker(logit_bias=[[ord("a"), False]], **letters).text == "bb"
    assert asker(logit_bias=[[ord("a"), 100]], **letters).text == "aa"
    with pytest.raises(RefusedError, match="pairs of a token id and a bias"):
        asker(logit_bias=[["a", 1]])


def test_values_that_ask_for_nothing(asker):
    limits = [{name: -1} for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")]
    for fields in (*limits, {"stop": ""}, {"stop_sequences": [""]}, {"grammar": ""}, {"seed": -1}):
        assert asker(**fields).text == PLAIN
    assert asker(n_predict=1).tokens == 1
    asker([*HELLO, *asker.calls("a", arguments=None), asker.result("a", None)])
    assert "<tool_call>a</tool_call></s><|tool|></s>" in asker.text_of_prompt()


@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_allowed_tools_narrow_the_calls_and_not_the_prompt(asker_of, protocol):
    def allowing(mode):
        allowed = {"mode": mode, "tools": [asker.tool("other")]}
        return {"type": "allowed_tools", **({"allowed_tools": allowed} if protocol == "chat" else allowed)}

    asker = asker_of(protocol)
    other = asker.tool("other", {"type": "object", "properties": {}}, strict=True)
    fields = {"tools": [asker.tool("late"), other], "parallel_tool_calls": False}
    assert asker(tool_choice=allowing("auto"), **fields).text == PLAIN
    assert "<|system|>late,other;" in asker.text_of_prompt()
    assert asker(tool_choice=allowing("required"), **fields).calls == [("other", {})]
    opener = {scripted.FIRST - len(scripted.TAGS) + scripted.TAGS.index("<tool_call>"): 100}
    assert asker(tool_choice=allowing("auto"), logit_bias=opener, **fields).calls == [("other", {})]


def test_schemas_as_generators_write_them(asker):
    digits = {ord("7"): 30, ord("}"): 40}
    int64 = {"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}
    double = {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}
    for number in int64, double:
        schema = SCHEMA | {"properties": {"a": number}, "propertyNames": {"type": "string"}}
        assert asker(**asker.schema(schema, strict=True), logit_bias=digits).text == '{"a": 7}'
    assert asker(tools=[asker.tool("f", SCHEMA | {"properties": {"a": int64}}, strict=True)]).text == PLAIN


@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(asker_of, protocol):
    asker = asker_of(protocol)
    for extra, words in (
        ({"propertyNames": {"maxLength": 9}}, "propertyNames"),
        ({"properties": {"a": {"type": "string", "format": "colour"}}}, "colour"),
        ({"properties": {"a": {"type": "string", "pattern": "^(?!x)"}}}, "look-around"),
    ):
        schema = SCHEMA | extra
        jsonschema.validate(json.loads(asker(**asker.schema(schema, strict=False), logit_bias={34: 50}).text), schema)
        with pytest.raises(RefusedError, match=words):
            asker(**asker.schema(schema, strict=True))


def test_a_number_that_json_lacks_is_refused(asker):
    for number in float("nan"), float("inf"):
        with pytest.raises(RefusedError, match=r"tools: .*NaN"):
            asker(tools=[asker.tool("f", {"type": "object", "default": number})])
        with pytest.raises(RefusedError, match="NaN"):
            asker(**asker.schema({"type": "number", "maximum": number}))
