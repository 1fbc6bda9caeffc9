"""MiniMax-M3's calls, whose arguments are nested elements: how they are read, and the grammar that holds them."""

import random
import re

import jsonschema
import llguidance
import numpy as np
import pytest

from engine.chat.dialects import MINIMAX_M3, PREFIX
from engine.chat.grammars.reply_grammar import chat_grammar
from engine.chat.tools import read_tools
from engine.errors import RequestError
from tests.engine.chat.formats import NS, elements, tool, written
from tests.engine.chat.parsing import calls_of, cut_at_random, parser_of, parts_of
from tests.engine.chat.test_schemas import BYTES, accepts

M3 = "minimax-m3"
SEEDS = 100
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
EDIT = {"type": "object", "properties": {"line": INTEGER, "content": STRING}}
SCHEMAS = {"path": STRING, "content": STRING, "wait": INTEGER, "note": STRING, "any": {}}
SCHEMAS |= {"edits": {"type": "array", "items": EDIT}, "names": {"type": "array", "items": STRING}}
SCHEMAS |= {"files": {"type": "object", "additionalProperties": STRING}}
TOOLS = [tool("write", ["path", "content"], **SCHEMAS), tool("status")]
WRITE, STATUS = ("write", {"path": "a", "content": "b\n", "wait": 5}), ("status", {})
QUOTES = [*"\"'\\\n {}[]<>x", "12", "null", "</content>", "<item>", "</mm:think>", "y" * 90]
NAMES = "path", "content", "item", "city", "tool_call"
TAGS = [NS, f'{NS}<invoke name="write">', f"{NS}</invoke>"]
TAGS += [f"{NS}<{slash}{name}>" for name in NAMES for slash in ("", "/")]


def read(text, choose=None, thinking="never", end="whole", tools=TOOLS):
    parts = parts_of(parser_of(M3, tools, thinking), [text], end)
    assert parts == parts_of(parser_of(M3, tools, thinking), cut_at_random(text, choose) if choose else text, end)
    return parts


def scraps(choose):
    return "".join(choose.choice(choose.choice([QUOTES, TAGS])) for _ in range(choose.randrange(7)))


def random_calls(choose, string):
    """`string` gets the names of the elements that it will stand in."""

    def arguments():
        values = {"path": string("path"), "content": string("content"), "wait": choose.randint(-9, 9)}
        values["edits"] = [
            {"content": string("edits", "item", "content"), "line": 1} for _ in range(choose.randrange(3))
        ]
        values["names"] = [string("item") for _ in range(choose.randrange(3))]
        values["files"] = {key: string(key) for key in choose.sample(["item", "/etc/a b", "12"], choose.randrange(3))}
        return dict(choose.sample(list(values.items()), choose.randint(1, 4)))

    return [("write", arguments()) if choose.random() < 0.8 else STATUS for _ in range(choose.randint(1, 3))]


def test_whatever_the_template_writes_without_ambiguity_comes_back_byte_for_byte():
    def unambiguous(*names):
        """It has no tag of its own name that lacks a pair, and no call's start that could follow its own call's end."""
        ambiguous = rf"{PREFIX}(</?({'|'.join(names)})>|</[^<>]*>\s*({PREFIX}<tool_call>\s*)?{PREFIX}<invoke)"
        while re.search(ambiguous, value := scraps(choose)):
            pass
        return value

    for seed in range(SEEDS):
        choose = random.Random(seed)
        calls = random_calls(choose, unambiguous)
        parts = read(written(M3, calls), choose)
        assert (calls_of(parts), "text" in dict(parts)) == (calls, False), seed


def test_a_file_whose_tags_pair_up_comes_back_whatever_its_keys():
    def document(*_, depth=2):
        def members():
            return {key: document(depth=depth - 1) for key in choose.sample(NAMES[:4], choose.randint(1, 2))}

        if not depth or choose.random() < 0.3:
            return "".join(choose.choices(QUOTES[:-1], k=2))
        shown = written(M3, [("write", members()) for _ in range(choose.randint(1, 2))])
        return choose.choice(["", "So:\n"]) + choose.choice([shown, elements(members())]) + choose.choice(["", "\n."])

    for seed in range(SEEDS // 4):
        choose = random.Random(seed)
        calls = random_calls(choose, lambda *_: "." + document())
        assert calls_of(read(written(M3, calls), choose)) == calls, seed


def test_any_other_call_loses_no_text_and_has_no_key_twice():
    for seed in range(3 * SEEDS):
        choose = random.Random(seed)
        values = {key: f"@{scraps(choose)}@" for key in ("path", "content")}
        text = written(M3, [("write", values)])
        parts = read(text, choose)
        if parts[-1][0] == "text":
            assert parts[-1][1] == text, seed
        elif f"{NS}</path>{NS}<content>" in values["path"]:  # It has two strict readings.
            assert str(calls_of(parts)).count("@") == 4, seed
        else:
            assert calls_of(parts) == [("write", values)], seed


@pytest.mark.parametrize(
    "content",
    [
        f"It ends with {NS}</content>",
        f"It opens with {NS}<content>",
        f"It ends with `{NS}</content>{NS}</invoke>`. So:\n{written(M3, [WRITE])}\nBye",
        f"1{NS}</content>{NS}<city>2",
    ],
)
def test_a_tag_with_no_pair_is_kept_where_the_call_has_no_other_reading(content):
    calls = [("write", {"content": content, "path": "a"}), WRITE]
    assert calls_of(read(written(M3, calls))) == calls


@pytest.mark.parametrize(
    ("key", "text", "meant"),
    [
        ("names", "", []),
        ("files", "\n", {}),
        ("names", elements(["1", "", " a "]), ["1", "", " a "]),
        ("names", '["a", "b"]', ["a", "b"]),
        ("names", "a.py", ["a.py"]),
        ("names", f"\n  {elements(['a'])}\n  {elements(['b'])}\n", ["a", "b"]),
        ("names", f"{NS}a{NS}</item>{elements(['b'])}", ["a", "b"]),
        ("edits", elements({"line": "3"}), [{"line": 3}]),
        ("any", elements([[1, True], {"a": "b"}]), [[1, True], {"a": "b"}]),
        ("any", f"see {NS}<a>.", f"see {NS}<a>."),
        ("content", elements(["a"]), elements(["a"])),
    ],
)
def test_a_value_has_the_form_that_its_schema_asks_for(key, text, meant):
    assert repr(calls_of(read(written(M3, [("write", {key: text})])))) == repr([("write", {key: meant})])


def test_a_null_that_the_template_leaves_out_comes_back_where_it_is_required():
    maybe = {"type": ["string", "null"]}
    inner = {"type": "object", "properties": {"a": maybe, "b": maybe}, "required": ["a"]}
    plan = tool("plan", ["note", "inner"], strict=True, note=maybe, other=maybe, inner=inner)
    text = written(M3, [("plan", {"inner": {}})])
    assert calls_of(read(text, tools=[plan])) == [("plan", {"note": None, "inner": {"a": None}})]
    assert accepts(grammar_of(plan), text)


def test_a_lost_tag_is_mended_where_that_takes_no_guess():
    for calls, lost in ([WRITE, STATUS, WRITE], ["</invoke>", "</tool_call>"]), ([WRITE], ["</path>", "</wait>"]):
        for tag in lost:
            assert calls_of(read(written(M3, calls).replace(NS + tag, ""))) == calls, tag
    for key in WRITE[1]:
        assert calls_of(read(written(M3, [WRITE] * 2).replace(f"<{key}>", ""))) == [WRITE] * 2, key


def test_no_lost_tag_or_half_of_one_changes_an_argument():
    values = {"path": "a", "edits": [{"content": "p"}, {"content": "q"}], "names": ["x", "y"], "any": {"k": 1, "j": 2}}
    call = "write", values | {"content": "b", "wait": 3}
    for text in written(M3, [call]), written(M3, [call, call]):
        for lost in (
            each for form in ("{}<.*?>", "{}", "(?<={})<.*?>") for each in re.finditer(form.format(PREFIX), text)
        ):
            damaged = text[: lost.start()] + text[lost.end() :]
            calls = calls_of(parts_of(parser_of(M3, TOOLS, "never"), [damaged]))
            assert calls == [call] * len(calls), damaged


@pytest.mark.parametrize(
    "text",
    [
        written(M3, [WRITE, WRITE]).replace(f"{NS}</path>", "", 1),
        written(M3, [WRITE, WRITE]).replace("<path>", "").replace(f"{NS}</path>", "", 1),
        written(M3, [("write", {"path": "a", "note": "b"})]).replace(f"{NS}</path>", ""),
        written(M3, [WRITE]).replace("</path>", "</file>"),
        written(M3, [WRITE]).replace(f"{NS}<wait>", f"and {NS}<wait>"),
        written(M3, [("write", {"files": elements({"a": "1"}) * 2})]),
        written(M3, [("write", {"names": elements(["a"]) + "b"})]),
        written(M3, [("write", {"edits": f"{NS}<item>" * 500 + f"{NS}</item>" * 499 + "."})]),
    ],
    ids=range(8),
)
def test_a_call_that_would_take_a_guess_is_text(text):
    assert read(text, random.Random(0)) == [("text", text)]


def test_the_model_decides_whether_to_reason():
    call = written(M3, [STATUS])
    assert read("</mm:think>Yes", thinking="possible") == read("Yes", thinking="possible") == [("text", "Yes")]
    parts = read(f"<mm:think></think> or {call}</mm:think>No", thinking="possible")
    assert parts == [("reasoning", f"</think> or {call}"), ("text", "No")]
    assert calls_of(read(f"<mm:think>so{call}", thinking="possible")) == [STATUS]


SHORT = {"type": "string", "maxLength": 2}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
PAIR = {"type": "object", "properties": {"item": SHORT, "n": DIGIT}, "required": ["n"], "additionalProperties": False}
HELD = {
    "pairs": {"type": "array", "items": PAIR, "minItems": 1, "maxItems": 2},
    "grid": {"type": "array", "items": {"type": "array", "items": DIGIT, "maxItems": 2}, "maxItems": 2},
    "either": {"anyOf": [{**SHORT, "minLength": 1}, {"type": "array", "items": SHORT, "maxItems": 1}]},
    "maybe": {"anyOf": [PAIR, {"type": "null"}]},
    "mode": {"enum": ["a", "ab", 3]},
    "tree": {"type": "object", "properties": {"next": {"$ref": "#/properties/tree"}}},
    "tuple": {"type": "array", "prefixItems": [DIGIT], "items": False, "minItems": 1},
}


def grammar_of(*tools, required=True):
    offered = read_tools(tools)
    return chat_grammar(None, MINIMAX_M3, list(offered), offered, required=required, parallel=False, gap=False)


def test_whatever_a_strict_grammar_allows_is_read_as_a_call_that_fits_the_schema():
    plan = tool("plan", list(HELD), strict=True, **HELD)
    start = llguidance.LLMatcher(BYTES, grammar_of(plan))
    for seed in range(25):
        choose, matcher, text = random.Random(seed), start.deep_copy(), b""
        while not matcher.is_accepting():
            allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            tokens = allowed[:128].nonzero()[0].tolist()
            token = choose.choice([token for token in tokens if token in b"]<1a[ "] * 20 + tokens)
            assert matcher.consume_token(token)
            text += bytes([token])
        ((_, arguments),) = calls_of(read(text.decode(), choose, tools=[plan]))
        jsonschema.validate(arguments, plan["function"]["parameters"])


def test_a_grammar_allows_what_the_template_writes():
    def allows(grammar, name, **arguments):
        return accepts(grammar, written(M3, [(name, arguments)]))

    strict = tool("plan", strict=True, **HELD, any={})
    grammar = grammar_of(strict, tool("free", files={"type": "object"}), tool("status"))
    assert allows(grammar, "plan", pairs=[{"item": "<", "n": 1}], grid=[[], [1, 2]], either=["a"], tree={"next": {}})
    assert allows(grammar, "plan", maybe=None, mode=3, any=[[{"any": "a"}]])
    assert allows(grammar, "free", files={"a": ["b"]}) and allows(grammar, "status")
    for wrong in {"pairs": []}, {"pairs": [{"item": "a"}]}, {"grid": [[10]]}, {"either": "abc"}, {"other": 1}:
        assert not allows(grammar, "plan", **wrong), wrong
    assert allows(grammar_of(strict, TOOLS[0], required=False), "write", edits=[{"other": 1}])


@pytest.mark.parametrize(
    ("properties", "cause"), [({"a": {"type": "array", "uniqueItems": True}}, "uniqueItems"), ({"a>": STRING}, "a>")]
)
def test_a_strict_tool_that_elements_cannot_hold_is_refused_with_the_reason(properties, cause):
    with pytest.raises(RequestError, match=cause):
        grammar_of(tool("f", strict=True, **properties))
