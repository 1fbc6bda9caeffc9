"""Arguments that hold the very tags, quotes and line breaks in which calls are written."""

import json
import random
import re

import pytest

from tests.engine.chat.formats import ALL_TEMPLATES, JSON_TEMPLATES, TAGGED, tool, written
from tests.engine.chat.parsing import calls_of, cut_at_random, parser_of, parts_of

SEEDS = 150
STRING = {"type": "string"}
TOOLS = [tool("write", ["path", "content"], path=STRING, content=STRING, lines={"type": "array"}), tool("status")]
QUOTES = [*"\"'\\\n\n {}[],:<>x", '", "path": "', '"}}', "<think>", "</think>", "y" * 260]
TOOL_CALL = ["<tool_call>", "</tool_call>", "<tool_call>write", "<tool_call>status"]
GLM = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", *TOOL_CALL]
GLM += [f"<arg_key>{key}</arg_key>{more}" for key in ("path", "content", "city") for more in ("", "<arg_value>")]
MINIMAX = ["<parameter>", "</parameter>", '<invoke name="write">', "</invoke>", "<minimax:tool_call>"]
MINIMAX += ["</minimax:tool_call>", *(f'<parameter name="{key}">' for key in ("path", "content", "city"))]
QWEN = ["</parameter>", "\n</parameter>", "<function=write>", "</function>", *TOOL_CALL]
QWEN += [f"<parameter={key}>{more}" for key in ("path", "content", "city") for more in ("", "\n")]
TAGS = {"minimax": MINIMAX, "qwen3.5": QWEN, "glm-4.7": GLM, "glm-4.5": GLM}
# Only these can be taken for the end of a string: a closing tag and then a whole key, or one call's end and another's
# start.
CLOSER = r"</(arg_value|parameter)>\s*"
KEY = r"<arg_key>[^<>\"]+(</arg_key>\s*)?<arg_value>|<parameter[ =]"
ENDS_A_CALL = re.compile(rf"{CLOSER}</(tool_call|invoke|function|minimax)")
ENDS = r"(</(tool_call|invoke|function|minimax)[^<]*)"
START = r"<(tool_call|invoke|function|minimax)"
AMBIGUOUS = re.compile(rf"{CLOSER}({KEY}|{ENDS}*{START})|{ENDS}{START}[^<]*(<[if][^<]*)?({KEY})")


def read(family, text, choose=None):
    parts = parts_of(parser_of(family, TOOLS, "never"), [text])
    assert parts == parts_of(parser_of(family, TOOLS, "never"), cut_at_random(text, choose) if choose else text)
    return parts


def scraps(family, choose):
    return "".join(
        choose.choice(choose.choice([QUOTES, TAGS.get(family, TOOL_CALL)])) for _ in range(choose.randrange(7))
    )


def random_calls(choose, string, in_json):
    def arguments():
        values = [("path", string()), ("content", string()), ("lines", [in_json(), {in_json(): 1}])]
        values = values[: choose.randint(2, 3)]
        return dict(choose.sample(values, len(values)))

    return [("write", arguments()) if choose.random() < 0.8 else ("status", {}) for _ in range(choose.randint(1, 3))]


@pytest.mark.parametrize("family", [*TAGGED, *JSON_TEMPLATES])  # MiniMax-M3's is in test_elements.py.
def test_whatever_the_template_writes_without_ambiguity_comes_back_byte_for_byte(family):
    def unambiguous():
        while AMBIGUOUS.search(value := scraps(family, choose)) and family in TAGGED:
            pass
        return value

    for seed in range(SEEDS):
        choose = random.Random(seed)
        calls = random_calls(choose, unambiguous, unambiguous)
        if ENDS_A_CALL.search(" ".join(str(value) for _, each in calls[1:] for value in each.values())):
            calls = calls[-1:]  # With a call's start in an earlier value, it could all be one file that shows calls.
        parts = read(family, written(family, calls), choose)
        assert (calls_of(parts), "text" in dict(parts)) == (calls, False), seed


@pytest.mark.parametrize("family", TAGGED)
def test_a_file_whose_tags_pair_up_comes_back_whatever_its_keys(family):
    def document(depth=2):
        def call():
            keys = choose.sample(["path", "content", "city", "size"], choose.randint(1, 3))
            return "write", {key: document(depth - 1) for key in keys}

        if not depth or choose.random() < 0.3:
            return "".join(choose.choices(QUOTES, k=2))
        text = written(family, [call() for _ in range(choose.randint(1, 2))])
        if choose.random() < 0.5:  # Only the arguments, as siblings in any XML.
            text = re.sub(r"<tool_call>write|</?(tool_call|invoke|function|minimax)[^<>]*>", "", text)
        return choose.choice(["", "<job>"]) + text + choose.choice(["", "\n", "</job>"])

    for seed in range(SEEDS):
        choose = random.Random(seed)
        calls = random_calls(choose, document, document)
        assert calls_of(read(family, written(family, calls), choose)) == calls, seed


@pytest.mark.parametrize("family", TAGGED)
def test_any_other_call_loses_no_text_and_has_no_key_twice(family):
    def words(text):
        return re.sub(r"<[^<>]*>|\W", "", text).count("x")

    for seed in range(SEEDS):
        choose = random.Random(seed)
        text = written(family, [("write", {key: f"x{scraps(family, choose)}" for key in ("path", "content")})])
        parts = read(family, text, choose)
        if parts[-1][0] == "text":
            assert parts[-1][1] in text
        else:
            assert sum(value.count("x") for _, each in calls_of(parts) for value in each.values()) >= words(text), seed


EXAMPLE = "write", {"path": "b", "content": "c"}
XML = '<config>\n<parameter name="path">/etc/app.conf</parameter>\n</config>'
SIBLINGS = '<parameter name="a">1</parameter>\n<parameter name="b">2</parameter>'


@pytest.mark.parametrize("keys", [("path", "content"), ("content", "path")])
@pytest.mark.parametrize(
    ("family", "content"),
    [
        ("glm-4.7", "GLM writes <arg_key>city</arg_key> before a value"),
        ("glm-4.7", f"It ends with `</arg_value></tool_call>`. So:\n{written('glm-4.7', [EXAMPLE])}\nBye"),
        ("minimax", f"It ends with `</parameter>\n</invoke>`. So:{written('minimax', [EXAMPLE])}\nBye"),
        ("minimax", XML),
        ("minimax", SIBLINGS),
        ("minimax", SIBLINGS.replace('"b"', '"path"')),
        ("minimax", '1</parameter>\n<parameter name="b">2</parameter>\n</config>'),
        ("minimax", '<config>\n<parameter name="a">1</parameter>\n<parameter name="b">2'),
        ("qwen3.5", XML),
    ],
)
def test_every_byte_of_a_file_is_kept(family, content, keys):
    calls = [("write", {key: {"path": "a.xml", "content": content}[key] for key in keys})]
    assert calls_of(read(family, written(family, calls))) == calls


@pytest.mark.parametrize("family", ALL_TEMPLATES)
def test_a_call_that_repeats_a_key_is_text(family):
    text = written(family, [("write", {"path": "a", "content": "b", "other": "c"})]).replace("other", "path")
    assert read(family, text) == [("text", text)]


@pytest.mark.parametrize("family", TAGGED)
def test_a_call_that_is_found_unreadable_after_it_began_to_stream_is_never_closed(family):
    text = written(family, [("write", {"path": "a", "content": "b" * 300, "other": "c"})]).replace("other", "path")
    parser = parser_of(family, TOOLS, "never")
    _, (_, arguments), said = parts_of(parser, text)
    assert (arguments, said, parser.in_call) == ('{"path": "a", "content": "' + "b" * 300, ("text", text), True)


def in_json(family, arguments):
    return written(family, [("write", {"@": 0})]).replace('{"@": 0}', arguments)


@pytest.mark.parametrize("family", JSON_TEMPLATES)
@pytest.mark.parametrize(
    "arguments",
    [
        '{"path": "a.json", "content": "{"a": "b", "path": "/x"}"}',
        '{"content": "{"a": "b", "path": "/x"}"}',
        '{"content": "' + "long " * 200 + '{"a": "b", "path": "/x"}", "path": "a.json"}',
        '{"content": "a 5" disk", "path": "a"}',
        '{"path": "a", "content": "end = "}}" + more"}',
        '{"path": "a"}, "content": "b"',
        '{"path": "a", "content": }',
        '{"path": "a", "content" "b"}',
        '{"path": "a""content": "b"}',
        '{"path": "a", # It is new.\n"content": "b"}',
        '{"path": "a", "content": "git commit -m "fix"}',
        '{"path": "a", "content": "end = "}}\nmore"}',
        "{path: a, content: b < c}",
    ],
)
def test_json_that_would_take_a_guess_is_text(family, arguments):
    text = in_json(family, arguments)
    assert read(family, text) == [("text", text)]


@pytest.mark.parametrize("content", ['print("a", "b")', 's.split(", ")', 'say "hi"', 'x = ["a", "b"]\n'])
def test_quotes_that_were_not_escaped_stay_in_their_string(content):
    text = in_json("hermes", f'{{"path": "a", "content": "{content}"}}')
    assert calls_of(read("hermes", text)) == [("write", {"path": "a", "content": content})]


def test_a_file_of_json_that_was_not_escaped_is_read_whole_or_not_at_all():
    for seed in range(SEEDS):
        choose = random.Random(seed)
        values = ["b", 1, ["c", "d"], {"path": "/x"}, "", {}]
        document = {key: choose.choice(values) for key in choose.sample(["a", "path", "content"], choose.randint(1, 3))}
        meant = {"path": "a.json", "content": json.dumps(document, indent=choose.choice([None, 1]))}
        pairs = choose.sample([f'"{key}": "{value}"' for key, value in meant.items()], 2)
        text = in_json("hermes", "{" + ", ".join(pairs) + "}")
        parts = read("hermes", text, choose)
        assert parts == [("text", text)] or calls_of(parts) == [("write", meant)], text


@pytest.mark.parametrize("family", TAGGED)
def test_a_tag_in_the_text_after_a_call_is_not_taken_into_it(family):
    opener, closer = ("<arg_value>", "</arg_value>") if "glm" in family else ("<parameter>", "</parameter>")
    call = written(family, [EXAMPLE])
    for said in f"\nThe tag {closer} is odd.", f"\nIt was {closer}":
        parts = read(family, call + said)
        assert (calls_of(parts), parts[-1]) == ([EXAMPLE], ("text", said))
    text = f"{call}\nNote: {opener} opens.\n{call}"
    assert read(family, text) == [("text", text)]


def test_an_argument_of_the_wrong_type_may_have_been_a_files_text():
    text = written(
        "minimax", [("write", {"path": "a", "content": 'x</parameter>\n<parameter name="lines">3</parameter>y'})]
    )
    assert read("minimax", text) == [("text", text)]
