import json
import random

import pytest

from engine.chat.dialects import dialect_of
from engine.chat.parsers.parser import ReplyParser
from engine.chat.tools import Tool, read_tools
from tests.engine.chat.formats import ALL_TEMPLATES, TAGGED, tool, written
from tests.engine.chat.parsing import cut_at_random, parts_of

SCHEMAS = {
    "text": {"type": "string"},
    "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "flag": {"type": "boolean"},
    "list": {"type": "array", "items": {"properties": {"a": {"type": "string"}}}},
    "note": {"type": ["string", "null"]},
    "linked": {"$ref": "#/properties/text"},
}
TOOLS = read_tools([tool("write", **SCHEMAS), tool("a.b-c", **SCHEMAS)])
SCRAPS = ["null", "007", " ", "\n", "\t", '"', "\\", "鬱🦩", "<", "[1]", "x" * 300, "<think>", "</think>"]
SCRAPS += ["</arg_value>.", "</parameter>.", "</tool_call>.", "</invoke>.", "<arg_key>", "<tool_call>"]


def parse(family, chunks, thinking="open", end="whole"):
    return parts_of(ReplyParser(thinking, dialect_of(ALL_TEMPLATES[family]), TOOLS), chunks, end)


def random_arguments(choose):
    def text():
        return "".join(choose.choices(SCRAPS, k=choose.randrange(5)))

    values = {"text": text(), "count": choose.choice([3, None]), "flag": False, "linked": text()}
    values |= {"list": [{"a": text()}] * choose.randrange(3), "note": choose.choice([None, text() + "."])}
    return dict(choose.sample(list(values.items()), choose.randrange(len(values) + 1)))


@pytest.mark.parametrize("family", ALL_TEMPLATES)
def test_calls_cut_anywhere_come_back_the_same(family):
    for seed in range(100):
        choose = random.Random(seed)
        calls = [(choose.choice(list(TOOLS)), random_arguments(choose)) for _ in range(choose.randint(1, 3))]
        said = choose.choice(["", "I will <b>look</b>.", "  a <tool_call> is markup"])
        said = "" if family == "llama-3" else said
        text = choose.choice(["", "<think>", "\n<think>\n"]) + f"a < b\n</think>\n\n{said}{written(family, calls)}\n"
        if family == "minimax-m3":
            text = text.replace("<think>", "<mm:think>", text.lstrip().startswith("<think>"))
            text = text.replace("</think>", "</mm:think>", 1)
        parts = parse(family, cut_at_random(text, choose))
        assert parts == parse(family, [text])
        expected = [("reasoning", "a < b"), *[("text", said)] * bool(said)]
        expected += [part for name, values in calls for part in [("call", name), ("arguments", values)]]
        assert [(kind, json.loads(text) if kind == "arguments" else text) for kind, text in parts] == expected


@pytest.mark.parametrize("family", ALL_TEMPLATES)
def test_damaged_calls_do_not_depend_on_their_cuts_either(family):
    for seed in range(100):
        choose = random.Random(seed)
        text = written(family, [("write", random_arguments(choose)) for _ in range(2)])
        hole = choose.randrange(len(text))
        text, end = text[:hole] + text[hole + choose.choice([1, 12, 9999]) :], choose.choice(["whole", "cut"])
        assert parse(family, text, "closed", end) == parse(family, [text], "closed", end)


@pytest.mark.parametrize("family", [*TAGGED, "minimax-m3"])
def test_a_long_string_is_streamed(family):
    parser = ReplyParser("closed", dialect_of(ALL_TEMPLATES[family]), TOOLS)
    text = written(family, [("write", {"count": 1, "text": "<li>line</li>\n" * 200, "linked": "a" * 400})] * 2)
    assert max(len(part.text) for letter in text for part in parser.add(letter)) < 300


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("<arg_key>text</arg_key>a.py</arg_value></tool_call>", '{"text": "a.py"}'),
        ("<arg_key>text</arg_key><arg_value>a.py</tool_call>", '{"text": "a.py"}'),
        ("<arg_key>text</arg_key><arg_value>a.py</arg_value>", '{"text": "a.py"}'),
        ("<arg_key>text</arg_key><arg_value>half a fi", '{"text": "half a fi'),
        ("<arg_key>count</arg_key><arg_value>NaN</arg_value></tool_call>", '{"count": "NaN"}'),
        ("<arg_key>flag</arg_key><arg_value>True</arg_value></tool_call>", '{"flag": true}'),
        ("<arg_key>unknown</arg_key><arg_value> [1] </arg_value></tool_call>", '{"unknown": [1]}'),
    ],
)
def test_a_sloppy_call_loses_nothing(text, arguments):
    assert parse("glm-4.7", f"<tool_call>write{text}", "closed") == [("call", "write"), ("arguments", arguments)]


def test_a_call_that_glm_only_thinks_of_is_not_made():
    thought = f"not {written('glm-4.7', [('write', {})])} yet"
    assert parse("glm-4.7", f"{thought}</think>Ask.") == [("reasoning", thought), ("text", "Ask.")]


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"zip": {"allOf": [{"type": "string"}, {"minLength": 1}]}}},
        {"properties": {"zip": {"type": "string"}}, "anyOf": [{"properties": {"zip": {"minLength": 1}}}]},
        {"additionalProperties": {"type": "string"}},
        {"$ref": "#/$defs/own", "$defs": {"own": {"properties": {"zip": {"enum": ["1"]}}}}},
    ],
)
def test_a_string_is_known_in_any_shape_of_schema(parameters):
    assert Tool("f", parameters, False).shape.member("zip").types == {"string"}


def test_a_long_json_value_with_raw_newlines_is_mended():
    text = f'<tool_call>write<arg_key>list</arg_key><arg_value>[\n"{"a" * 300}\\"\n"\n]</arg_value></tool_call>'
    for value in text, text.replace("a" * 300, "a"):
        assert json.loads(parse("glm-4.7", value, "closed")[1][1])["list"][0].endswith('a"\n')


def test_what_is_no_call_stays_text():
    text = "<tool_call>write<arg_key>text</tool_call> \n"
    assert parse("glm-4.7", text, "closed") == [("text", text)]


def test_reasoning_is_optional_where_the_model_opens_it():
    assert parse("glm-4.5", "\n<think>a</think>\nb", "possible") == [("reasoning", "a"), ("text", "b")]
    assert parse("glm-4.5", "<thin>", "possible") == [("text", "<thin>")]
