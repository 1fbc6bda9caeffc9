"""Replies as models really write them. Each is read whole and a letter at a time."""

import json
import random
import re

import pytest

from engine.chat.parsers.arguments import typed
from engine.chat.parsers.loose_json import read_all
from engine.chat.tools import UNKNOWN
from tests.engine.chat.formats import ALL_TEMPLATES, TAGGED, TEMPLATES, tool, written
from tests.engine.chat.parsing import calls_of, parser_of, parts_of

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
EDIT = {"type": "object", "properties": {"line": INTEGER, "new": STRING}}
SCHEMAS = {
    "cmd": STRING,
    "wait": INTEGER,
    "flag": {"type": "boolean"},
    "any": {},
    "either": {"type": ["integer", "string"]},
}
SCHEMAS |= {"names": {"type": "array", "items": STRING}, "edits": {"type": "array", "items": EDIT}}
TOOLS = [tool("run", **SCHEMAS), tool("status"), tool("write", ["path", "content"], path=STRING, content=STRING)]
LS, STATUS = ("run", {"cmd": "ls"}), ("status", {})
LONG = [f"file number {number}" for number in range(20)]


def read(family, text, thinking="closed", end="whole"):
    """Reasoning, text and calls."""
    parts = parts_of(parser_of(family, TOOLS, thinking), [text], end)
    assert parts == parts_of(parser_of(family, TOOLS, thinking), text, end)
    reasoning, said = ("".join(text for kind, text in parts if kind == wanted) for wanted in ("reasoning", "text"))
    return reasoning, said, calls_of(parts)


@pytest.mark.parametrize("family", [*TEMPLATES, "hermes"])
def test_a_call_in_the_reasoning_counts_only_if_that_is_never_closed(family):
    thought = f"I could write {written(family, [LS])}"
    assert read(family, thought, "open") == ("I could write", "", [LS])
    assert read(family, f"{thought} but no.</think>Done.", "open") == (f"{thought} but no.", "Done.", [])
    assert read(family, f"{thought}</think>{written(family, [STATUS])}", "open") == (thought, "", [STATUS])
    assert read(family, thought, "open", "cut") == (thought, "", [])


@pytest.mark.parametrize("family", TEMPLATES)
def test_reasoning_that_is_never_closed_is_the_answer(family):
    assert read(family, "Oslo.", "open") == read(family, "<think>Oslo.", "possible") == ("Oslo.", "Oslo.", [])
    assert read(family, "Oslo.", "open", "cut") == ("Oslo.", "", [])


def without_each(text, *tags):
    return [text[:at] + text[at + len(tag) :] for tag in tags for at in range(len(text)) if text.startswith(tag, at)]


@pytest.mark.parametrize("family", [*TAGGED, "hermes"])
def test_no_closing_tag_of_a_key_or_a_call_is_needed(family):
    calls = [("run", {"cmd": "ls", "wait": 5}), STATUS, LS, LS]
    tags = "</arg_key>", "</tool_call>", "</invoke>", "</minimax:tool_call>", "</function>"
    for text in without_each(written(family, calls), *tags):
        assert read(family, text) == ("", "", calls), text


@pytest.mark.parametrize("family", TAGGED)
def test_a_values_closing_tag_is_not_needed_where_the_schema_shows_its_place(family):
    closer = {"minimax": "</parameter>", "qwen3.5": "\n</parameter>"}.get(family, "</arg_value>")
    mixed = [{"names": ["a"], "cmd": "ls"}, {"cmd": "ls", "wait": 5}, {"flag": True, "cmd": "ls"}]
    for call in ("write", {"path": "a", "content": "b\n"}), *(("run", values) for values in mixed):
        for text in without_each(written(family, [call]), closer):
            assert read(family, text) == ("", "", [call]), text
    for calls in [("run", {"cmd": "ls", "either": "x"})], [LS, LS]:
        text = written(family, calls).replace(closer, "", 1).lstrip()
        assert read(family, text) == ("", text, []), "the first value might hold those tags"


@pytest.mark.parametrize("family", TAGGED)
def test_a_closing_tag_may_come_twice_after_what_is_no_string(family):
    calls = [("run", {"flag": False, "wait": 5}), ("run", {"names": ["a"]})]
    text = re.sub("</arg_value>|</parameter>", r"\g<0>\n\g<0>", written(family, calls))
    assert read(family, text) == ("", "", calls)


@pytest.mark.parametrize("family", TAGGED)
def test_space_between_tags_is_free(family):
    calls = [("run", {"cmd": "ls", "why": "to see", "wait": 5, "either": "x"}), LS]
    for tags in ("<parameter",), ("<arg_key>", "<arg_value>"), ("</invoke>", "</function>", "</tool_call>"):
        text = written(family, calls)
        for tag in tags:
            text = text.replace(tag, f"\n  {tag}")
        assert read(family, text) == ("", "", calls), text
    text = re.sub("</arg_value>|</parameter>", r"\g<0>\n", written(family, calls))
    assert read(family, text) == ("", "", calls), "even if the first key was spaced as the template does"


@pytest.mark.parametrize("family", ALL_TEMPLATES)
def test_an_argument_that_the_schema_lacks_is_passed_on(family):
    calls = [("run", {"cmd": "ls", "why": "to see", "wait": 5}), ("status", {"a": "x", "b": "y"})]
    assert read(family, written(family, calls)) == ("", "", calls)


def test_glm_may_lose_a_values_opening_tag():
    for call in ("write", {"path": "a", "content": "b"}), ("run", {"cmd": "ls", "wait": 5}):
        for text in without_each(written("glm-4.7", [call]), "<arg_value>"):
            assert read("glm-4.7", text) == ("", "", [call]), text


def test_qwen_may_leave_out_its_outer_tags():
    text = written("qwen3.5", [LS, STATUS]).replace("<tool_call>", "").replace("</tool_call>", "")
    assert read("qwen3.5", f"So.{text}") == ("", "So.", [LS, STATUS])
    assert read("qwen3.5", "<function=run><parameter=cmd>ls</parameter></function>") == ("", "", [LS])
    unknown = "Write <function=f>\n</function> for it."
    assert read("qwen3.5", unknown) == ("", unknown, [])


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("=run", '="run"'),
        ("=cmd", "='cmd'"),
        ("</function>", "</function>\n</function>"),
        ("status>\n", "status>\n</parameter>\n"),
        ("status>\n</function>", "status>\n</parameter>"),
        ("status>\n</function>\n</tool_call>", "status>"),
    ],
)
def test_qwens_slips_lose_no_call(right, wrong):
    calls = [STATUS, LS, STATUS]
    assert read("qwen3.5", written("qwen3.5", calls).replace(right, wrong)) == ("", "", calls)


@pytest.mark.parametrize(
    ("family", "schema", "value", "meant"),
    [
        ("qwen3.5", {"type": ["string", "null"]}, "None", None),
        ("qwen3.5", {"type": ["string", "null"]}, "null", None),
        ("qwen3.5", {"type": ["string", "null"]}, "None\n", "None\n"),
        ("qwen3.5", {"type": ["string", "integer"]}, "None", "None"),
        ("qwen3.5", {"enum": ["None", "Low", None]}, "None", "None"),
        ("qwen3.5", {}, "None", None),
        ("glm-4.7", {"type": ["string", "null"]}, "None", "None"),
        ("glm-4.7", {"enum": ["1", 2]}, "1", "1"),
    ],
)
def test_a_word_that_may_be_a_string_is_read_as_the_template_and_the_schema_mean_it(family, schema, value, meant):
    parser = parser_of(family, [tool("run", a=schema)], "closed")
    assert calls_of(parts_of(parser, call_with(family, "a", value))) == [("run", {"a": meant})]


@pytest.mark.parametrize(
    "text",
    [
        '{"name":"run","parameters":{"cmd":"ls"}}',
        '{"arguments": {"cmd": "ls"}, "name": "run"}',
        '{"name": "run", "arguments": "{\\"cmd\\": \\"ls\\"}"}',
        "{'name': 'run', 'arguments': {'cmd': 'ls'}}",
        '{name: "run", arguments: {cmd: "ls",},}',
        '{"name": "run", "arguments": {"cmd": "ls"}',
        '{"name": "run", "arguments": {"cmd": "ls"',
        '{"name": "run", "arguments": {"cmd": "ls"}}}',
        '{{"name": "run", "arguments": {"cmd": "ls"}}}',
        '{"name": "run", "arguments": {"cmd": "ls"}, "id": "call_1"}',
        '{"name": "run", "cmd": "ls"}',
        '[{"name": "run", "arguments": {"cmd": "ls"}}]',
        '{"type": "function", "function": {"name": "run", "arguments": {"cmd": "ls"}}}',
        '```json\n{"name": "run", "arguments": {"cmd": "ls"}}\n```',
    ],
)
def test_a_call_in_json_of_any_shape(text):
    assert read("hermes", f'So.<tool_call>\n{text}\n</tool_call><tool_call>{{"name": "status"}}') == (
        "",
        "So.",
        [LS, STATUS],
    )


@pytest.mark.parametrize("family", [*TAGGED, "hermes", "minimax-m3"])
def test_wherever_calls_are_cut_no_piece_of_a_tag_is_taken_for_text_or_a_value(family):
    text = written(family, [("run", {"cmd": "ls", "wait": 5}), STATUS, LS])
    for length in range(text.index("ls"), len(text)):
        parts = parts_of(parser_of(family, TOOLS, "closed"), [text[:length]], "cut")
        assert not [part for kind, part in parts if kind == "text" or "<" in part], text[:length]
    assert read(family, "1 <", end="cut") == ("", "1 <", [])


def test_glm_may_fall_back_on_json():
    assert read("glm-4.7", written("hermes", [LS, STATUS])) == ("", "", [LS, STATUS])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", '<tool_call>\n{"size": 3}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "run", "arguments": 7}'),
        ("hermes", '{"name": "run", "arguments": {}}'),
        ("llama-3", '{"name": "Ann", "parameters": {}} is JSON'),
        ("llama-3", '{"name": "run"}'),
        ("llama-3", 'Write {"name": "run", "parameters": {}}'),
    ],
)
def test_json_that_is_no_call_stays_text(family, text):
    assert read(family, text) == ("", text, [])


def test_llama_may_mark_its_call():
    assert read("llama-3", "So.<|python_tag|>" + written("llama-3", [LS])) == ("", "So.", [LS])
    assert read("llama-3", '{"type": "function", "name": "run", "parameters": {"cmd": "ls"}}') == ("", "", [LS])


def call_with(family, key, value):
    """A call whose one value is written just so."""
    placeholder = "@" if family in [*TAGGED, "minimax-m3"] else '"@"'
    return written(family, [("run", {key: "@"})]).replace(placeholder, value)


@pytest.mark.parametrize("family", ["glm-4.7", "hermes"])
@pytest.mark.parametrize(
    ("key", "value", "meant"),
    [
        ("names", json.dumps(LONG) + "]", LONG),
        ("names", repr(LONG), LONG),
        ("names", json.dumps(LONG)[:-1], LONG),
        ("names", json.dumps(json.dumps(LONG)), LONG),
        ("names", '[\'it\'s\', "a" "b", c,]', ["it's", "a", "b", "c"]),
        ("names", "('a', 'b')", ["a", "b"]),
        ("names", "[1, true]", ["1", "true"]),
        ("names", '"a.py"', ["a.py"]),
        ("names", '["\\d+\n", "say "hi" now", "\\ud83e\\udda9 \\ud83e"]', ["\\d+\n", 'say "hi" now', "🦩 \\ud83e"]),
        ("edits", '[{"line": "3", "new": 4}, {"line": 5.0 // Why.\n}]', [{"line": 3, "new": "4"}, {"line": 5}]),
        ("edits", '[{"new": {"a": ["b"]}}]', [{"new": '{"a": ["b"]}'}]),
        ("edits", '[{"line": 1}}, {"line": 2]', [{"line": 1}, {"line": 2}]),
        ("edits", '[{"x": [1]], "line": 2}]', [{"x": [1], "line": 2}]),
        ("edits", '{"line": 1}', [{"line": 1}]),
        ("wait", '"5"', 5),
        ("wait", "5.0", 5),
        ("wait", "05", 5),
        ("wait", "1e999", "1e999"),
        ("wait", "None", None),
        ("flag", '"False"', False),
        ("flag", "1", True),
        ("cmd", "12.50", "12.50"),
        ("either", "1.5", "1.5"),
        ("either", "2", 2),
        ("any", "True", True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_value_has_the_form_that_its_schema_asks_for(family, key, value, meant):
    ((_, arguments),) = read(family, call_with(family, key, value))[2]
    assert repr(arguments) == repr({key: meant})


def test_a_closer_in_the_middle_of_a_bare_array_loses_nothing():
    assert read("glm-4.7", call_with("glm-4.7", "names", '["a"], "b"]'))[2] == [("run", {"names": ["a", "b"]})]


@pytest.mark.parametrize("family", ALL_TEMPLATES)
def test_a_finished_call_is_always_json(family):
    scraps = [*"[]{}(),:'\"\\ \n<1", "null", "NaN", "a", "\\u", "//", '"line"', "x" * 260]
    for seed in range(150):
        choose = random.Random(seed)
        value = choose.choice("[{'") + "".join(choose.choices(scraps, k=choose.randrange(14)))
        text = call_with(family, choose.choice(list(SCHEMAS)), value)
        parser = parser_of(family, TOOLS, "closed")
        parts = parts_of(parser, [text])
        assert parts == parts_of(
            parser_of(family, TOOLS, "closed"), [text[at : at + 3] for at in range(0, len(text), 3)]
        )
        for kind, arguments in parts:
            if kind == "arguments" and not parser.in_call:
                assert isinstance(json.loads(arguments, parse_constant=pytest.fail), dict)


def test_well_formed_json_keeps_its_meaning():
    def invented(depth):
        text = "".join(choose.choices([*"\"'\\,:]}<\n é🦩", "//", "</tool_call>"], k=choose.randrange(5)))
        kinds = [text, choose.choice([None, True, -0.5, 10**30, 1e-7])]
        if depth:
            values = [invented(depth - 1) for _ in range(choose.randrange(3))]
            kinds += [values, {f"{text}{place}": value for place, value in enumerate(values)}] * 2
        return choose.choice(kinds)

    choose = random.Random(0)
    for _ in range(500):
        value = {"a": invented(3), "": invented(1)}
        text = json.dumps(value, ensure_ascii=choose.random() < 0.5, indent=choose.choice([None, 2]))
        assert typed(read_all(text), UNKNOWN) == json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize("said", ['\n\nThis runs "ls".', "\nSee [1].", '\nOr: {"name": "run", "parameters": {}}'])
def test_prose_may_follow_a_call_in_json(said):
    assert read("llama-3", written("llama-3", [LS]) + said) == ("", said, [LS])


def test_a_bare_call_in_a_code_fence_is_an_example():
    text = "Like so:\n```\n<function=run>\n<parameter=cmd>\nrm x\n</parameter>\n</function>\n```"
    assert read("qwen3.5", text) == ("", text, [])


@pytest.mark.parametrize("family", ALL_TEMPLATES)
@pytest.mark.parametrize("value", ["x", "x\n"])
def test_a_call_is_sent_before_the_next_is_whole(family, value):
    parser = parser_of(family, TOOLS, "closed")
    parser.add(written(family, [("run", {"cmd": value}), LS]).rpartition("ls")[0])
    assert (parser.calls, parser.in_call) == (1, False)
