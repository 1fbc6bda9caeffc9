"""What the switch, the effort and the history that a client sends become, for each kind of template."""

import re

import pytest

from engine.chat.prompts.template import ChatTemplate
from models.checkpoint.checkpoint import Checkpoint
from tests.engine.chat.formats import ALL_TEMPLATES, tool, written
from tests.engine.chat.parsing import parser_of, parts_of

HELLO = [{"role": "user", "content": "Hello"}]
OFF = {"enable_thinking": False}
DEGREES = "{{ (reasoning_effort if reasoning_effort in KNOWN else 'max') | capitalize }};"
QWEN = ALL_TEMPLATES["qwen3.5"]
GLM_52 = DEGREES.replace("KNOWN", "['high']") + ALL_TEMPLATES["glm-4.7"]
GLM_53 = DEGREES.replace("KNOWN", "['low', 'high']") + ALL_TEMPLATES["glm-4.7"].replace("enable_thinking", "never")


@pytest.fixture
def template_of(checkpoint, cache_dir, tmp_path):
    def make(source):
        (file := tmp_path / "template.jinja").write_text(source)
        return ChatTemplate(Checkpoint(str(checkpoint("llama")[1]), cache_dir), file)

    return make


def test_an_effort_that_a_template_lacks_becomes_the_next_that_it_has(template_of):
    def degrees(source):
        render = template_of(source).render
        given = [{}, OFF, *({"reasoning_effort": effort} for effort in ("low", "medium", "high", "xhigh"))]
        return [render(HELLO, variables).partition(";")[0] for variables in given]

    assert degrees(GLM_52) == ["Max", "Max", "High", "High", "High", "Max"]
    assert degrees(GLM_53) == ["Max", "Low", "Low", "High", "High", "Max"]
    echoing = "{{ reasoning_effort or 'medium' }};" + ALL_TEMPLATES["glm-4.7"]
    assert degrees(echoing) == ["medium", "medium", "low", "medium", "high", "xhigh"]


def test_the_switch_sets_minimax_m3s_mode_unless_that_is_given(template_of):
    render = template_of(ALL_TEMPLATES["minimax-m3"]).render
    given = {}, OFF, {"enable_thinking": True}, OFF | {"thinking_mode": "adaptive"}
    assert [render(HELLO, each).rpartition("assistant:")[2] for each in given] == [
        "\n",
        "</mm:think>",
        "<mm:think>",
        "\n",
    ]


def test_a_budget_ends_the_reasoning_as_the_template_does(template_of):
    spaced = ALL_TEMPLATES["minimax"].replace("</think>", "\n</think>")
    only_when_off = "{{ '<think>\n\n</think>\n' if enable_thinking is false }}"
    sources = ALL_TEMPLATES["glm-4.5"], ALL_TEMPLATES["minimax-m3"], spaced, only_when_off, QWEN
    ends = [template_of(source).reasoning_end for source in sources]
    assert ends == ["</think>", "</mm:think>", *["\n</think>"] * 3]


def test_a_template_that_lists_tools_and_drops_past_calls_gets_those_as_text(template_of):
    template = template_of(
        "<tool_call>{{ tools[0].function.name }};{% for m in messages %}{{ m.content }};{% endfor %}"
    )
    calls = [{"function": {"name": name, "arguments": '{"a": 1}'}} for name in "fg"]
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "2"}]
    _, _, called, result, _ = template.render(messages, {}, [{"function": {"name": "f"}}]).split(";")
    assert called == written("hermes", [("f", {"a": 1}), ("g", {"a": 1})])
    assert result == "<tool_response>\n2\n</tool_response>"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("system", "system:0 user:"),
        ("developer system assistant tool", "system:0 1 user: assistant:2 tool:3"),
        ("user developer", "user:0 user:1"),
        ("system user assistant system", "system:0 user:1 assistant:2 user:3"),
        ("user assistant tool system", "user:0 assistant:1 tool:2 3"),
    ],
)
def test_a_history_that_the_template_would_refuse_is_brought_to_its_form(template_of, given, shown):
    messages = [{"role": role, "content": str(place)} for place, role in enumerate(given.split())]
    turns = re.findall(r"<s>(\w+)\n(?:<think>\s+</think>)?([^<]*)</s>", template_of(QWEN).render(messages, {}))
    assert " ".join(f"{role}:{' '.join(text.split())}" for role, text in turns) == shown


@pytest.mark.parametrize("variables", [{}, OFF])
@pytest.mark.parametrize("said", ["", "So.\n\n"])
def test_qwens_reply_is_rendered_again_as_it_was_written(template_of, variables, said):
    types = {"a": "string", "b": "boolean", "c": ["string", "null"], "d": "number", "e": "array"}
    tools = [tool("f", **{key: {"type": kind} for key, kind in types.items()})]
    values = {"e": [None, {"é": True}], "a": "\n 1</parameter>\n", "b": False, "c": None, "d": 2.0}
    reply = "why\n</think>\n\n" * (not variables) + said + written("qwen3.5", [("f", values), ("f", {})]).lstrip()
    parts = parts_of(parser_of("qwen3.5", tools, "closed" if variables else "open"), reply)
    calls = [{"function": {"name": "f", "arguments": text}} for kind, text in parts if kind == "arguments"]
    texts = {"content": dict(parts).get("text"), "reasoning_content": dict(parts).get("reasoning")}
    answered = [*HELLO, {"role": "assistant", "tool_calls": calls, **texts}, {"role": "tool", "content": ""}]

    render = template_of(QWEN).render
    generated = render(HELLO, variables, tools) + reply + "</s>"
    assert render(answered, variables, tools).startswith(generated)
    assert not render(answered + HELLO, variables, tools).startswith(generated)
    assert render(answered + HELLO, variables | {"clear_thinking": False}, tools).startswith(generated)


def test_reasoning_within_the_content_counts_beside_an_empty_field(template_of):
    render = template_of(QWEN).render
    inline = {"role": "assistant", "content": "<think>why</think>So.", "reasoning_content": ""}
    apart = {"role": "assistant", "content": "So.", "reasoning_content": "why"}
    assert render([*HELLO, inline], {}) == render([*HELLO, apart], {})
