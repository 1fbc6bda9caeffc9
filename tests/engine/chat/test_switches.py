"""What the switch and the effort that a client sends become, for each kind of template."""

import pytest

from engine.chat.prompts.template import ChatTemplate
from models.checkpoint.checkpoint import Checkpoint
from tests.engine.chat.formats import ALL_TEMPLATES, written

HELLO = [{"role": "user", "content": "Hello"}]
OFF = {"enable_thinking": False}
DEGREES = "{{ (reasoning_effort if reasoning_effort in KNOWN else 'max') | capitalize }};"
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
    sources = ALL_TEMPLATES["glm-4.5"], ALL_TEMPLATES["minimax-m3"], spaced, only_when_off
    ends = [template_of(source).reasoning_end for source in sources]
    assert ends == ["</think>", "</mm:think>", "\n</think>", "\n</think>"]


def test_a_template_that_lists_tools_and_drops_past_calls_gets_those_as_text(template_of):
    template = template_of(
        "<tool_call>{{ tools[0].function.name }};{% for m in messages %}{{ m.content }};{% endfor %}"
    )
    calls = [{"function": {"name": name, "arguments": '{"a": 1}'}} for name in "fg"]
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "2"}]
    _, _, called, result, _ = template.render(messages, {}, [{"function": {"name": "f"}}]).split(";")
    assert called == written("hermes", [("f", {"a": 1}), ("g", {"a": 1})])
    assert result == "<tool_response>\n2\n</tool_response>"
