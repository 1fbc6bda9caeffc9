"""What a tool's schema makes of its arguments, and of the grammar that holds its calls."""

import llguidance
import pytest

from engine.chat.dialects import dialect_of
from engine.chat.grammars.forms import JsonForm
from engine.chat.grammars.reply_grammar import chat_grammar, text_grammar
from engine.chat.tools import read_tools
from tests.engine.chat.formats import ALL_TEMPLATES, TAGGED, written
from tests.engine.chat.parsing import calls_of, parser_of, parts_of

BYTES = llguidance.LLTokenizer("byte")
FAMILIES = ["glm-4.7", "minimax", "qwen3.5", "hermes", "minimax-m3"]
CODE = {"type": "string", "pattern": "^[0-9]{3}$"}


def accepts(grammar, text):
    matcher = llguidance.LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def tools_of(parameters, strict=False):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}]


def call_check(family, parameters, strict=False):
    offered = read_tools(tools_of(parameters, strict))
    dialect = dialect_of(ALL_TEMPLATES[family])
    grammar = chat_grammar(None, dialect, ["f"], offered, required=True, parallel=True, gap=True)
    return lambda **arguments: accepts(grammar, written(family, [("f", arguments)] * 2))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("reference", "rest"),
    [
        ("#/$defs/either/anyOf/1", {"$defs": {"either": {"anyOf": [{"type": "null"}, CODE]}}}),
        ("#/$defs/a%20b%25", {"$defs": {"a b%": CODE}}),
        ("#/definitions/a~1b~0", {"definitions": {"a/b~": CODE}}),
        ("#/components/schemas/code", {"components": {"schemas": {"code": CODE}}}),
        ("#/$defs/pair/prefixItems/0", {"$defs": {"pair": {"prefixItems": [{"$ref": "#/$defs/code"}]}, "code": CODE}}),
        ("urn:tool#/$defs/code", {"$id": "urn:tool", "$defs": {"code": CODE}}),
    ],
)
def test_a_reference_is_any_json_pointer(family, reference, rest):
    inner = {"type": "object", "properties": {"definitions": {"$ref": reference}}, "required": ["definitions"]}
    parameters = {"type": "object", "properties": {"zip": {"$ref": reference}, "inner": inner}, **rest}
    text = written(family, [("f", {"zip": 123, "inner": {"definitions": 456}})])
    parts = parts_of(parser_of(family, tools_of(parameters), "never"), [text])
    assert calls_of(parts) == [("f", {"zip": "123", "inner": {"definitions": "456"}})]

    allows = call_check(family, parameters, strict=True)
    assert allows(zip="123", inner={"definitions": "456"})
    assert not allows(zip="1234")
    assert not allows(inner={"definitions": 45 if family == "minimax-m3" else 456})  # Its 456 is a string too.


@pytest.mark.parametrize("family", FAMILIES)
def test_a_strict_tools_whole_schema_may_be_a_reference(family):
    own = {"type": "object", "properties": {"zip": CODE}, "required": ["zip"]}
    allows = call_check(family, {"$ref": "#/$defs/own", "$defs": {"own": own}}, strict=True)
    assert (allows(zip="123"), allows(zip="12"), allows()) == (True, False, False)


UNENFORCEABLE = {
    "name": {"type": "string", "pattern": "^(?!x)", "maxLength": 3},
    "zip": CODE,
    "tags": {"type": "array", "uniqueItems": True, "items": {"type": "string", "pattern": "(?<=a)b"}, "maxItems": 1},
    "zips": {"type": "array", "items": CODE},
    "host": {"type": "string", "format": "unheard-of"},
    "id": {"type": "integer", "enum": [2**60 + 1]},
}
UNCOMPILABLE = {"count": {"type": "int"}, "far": {"$ref": "https://schemas.example/far.json"}}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("more", [{}, UNCOMPILABLE])
def test_a_forced_call_loses_only_what_cannot_be_enforced(family, more):
    allows = call_check(family, {"type": "object", "properties": UNENFORCEABLE | more, "required": ["zip"]})
    assert allows(name="x", zip="123", tags=["c"], zips=["456"], host="h", id=2**60 + 1)
    for wrong in {"name": "long", "zip": "123"}, {"zip": "1"}, {}, {"zip": "123", "tags": ["ab", "ab"]}:
        assert not allows(**wrong), wrong
    assert not allows(zip="123", zips=["1"])


@pytest.mark.parametrize("family", FAMILIES)
def test_an_anchor_holds_only_its_own_alternative(family):
    allows = call_check(family, {"properties": {"a": {"type": "string", "pattern": "^a|(b|[|])$"}}}, strict=True)
    assert [allows(a=text) for text in ("ax", "xb", "x|", "xa", "bx")] == [True, True, True, False, False]


@pytest.mark.parametrize("family", ["glm-4.7", "qwen3.5"])
@pytest.mark.parametrize(
    ("schema", "allowed"),
    [
        ({"type": "boolean"}, [True, False]),
        ({"type": ["integer", "null"]}, [None]),
        ({"anyOf": [CODE, {"type": "null"}]}, [None]),
        ({"anyOf": [{"type": "string"}, {"const": True}, {"type": "null"}]}, [True, None]),
        ({"enum": ["a", 1, False, None]}, [False, None]),
        ({"type": "integer", "nullable": True}, []),
    ],
)
def test_a_constant_is_allowed_as_the_template_writes_it_and_as_json(family, schema, allowed):
    allows = call_check(family, {"properties": {"a": schema}})
    for value, in_json in (True, "true"), (False, "false"), (None, "null"):
        assert allows(a=value) == allows(a=in_json) == (value in allowed), value


@pytest.mark.parametrize("family", TAGGED)
@pytest.mark.parametrize(
    ("other", "right", "wrong"),
    [
        ({"type": "null"}, [None, "null and void"], []),
        ({"type": "integer"}, [-5, "10px"], [1.5]),
        ({"type": "number"}, [1.5, 1e-07, "1.5.2"], []),
        ({"enum": [0, 2]}, [2, "2b"], [1]),
        ({"type": "integer", "maximum": 9}, [5, "-a"], [10]),
        ({"type": "array", "items": {"type": "integer"}}, [[1], "a[1]"], [["a"]]),
        ({"type": "object"}, [{"a": 1}, "[a]"], []),
    ],
)
def test_an_argument_that_may_be_any_string_may_have_its_other_type_too(family, other, right, wrong):
    allows = call_check(family, {"properties": {"a": {"anyOf": [{"type": "string"}, other]}}}, strict=True)
    assert [value for value in right + wrong if allows(a=value)] == right


def test_a_lenient_form_keeps_its_other_patterns():
    grammar = text_grammar(JsonForm("form", {"type": "object", "properties": UNENFORCEABLE}, lenient=True))
    assert (accepts(grammar, '{"name": "x", "zip": "123"}'), accepts(grammar, '{"zip": "1"}')) == (True, False)


def test_a_strict_tool_holds_qwens_call_without_its_outer_tag():
    offered = read_tools(tools_of({"properties": {"zip": CODE}}, strict=True))
    dialect = dialect_of(ALL_TEMPLATES["qwen3.5"])
    grammar = chat_grammar(None, dialect, ["f"], offered, required=False, parallel=True, gap=False, or_text=True)
    assert accepts(grammar, "#include <functional>")
    assert not accepts(grammar, written("hermes", [("f", {"zip": "1"})])), "the parser would take it for a call"
    for left_out in "", "<tool_call>\n":
        right, wrong = (written("qwen3.5", [("f", {"zip": code})]).replace(left_out, "") for code in ("123", "1"))
        assert (accepts(grammar, f"So.{right}"), accepts(grammar, f"So.{wrong}")) == (True, False)
