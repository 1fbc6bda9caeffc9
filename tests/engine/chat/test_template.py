import json

import pytest
import transformers

from engine import RequestError
from engine.chat.dialects import THINK
from engine.chat.prompts.quoting import Markup, Quoter
from engine.chat.prompts.template import ChatTemplate
from engine.tokenizer import Tokenizer
from models.checkpoint.checkpoint import Checkpoint
from tests.helpers import SMOL

MESSAGES = [
    {"role": "system", "content": "Be {{ brief }} & <kind>."},
    {"role": "user", "content": "鬱🦩é\r\n\t  tabs"},
    {"role": "assistant", "content": ""},
    {"role": "user", "content": "More"},
]


@pytest.fixture(scope="module")
def smol(cache_dir):
    return Checkpoint(SMOL, cache_dir)


@pytest.mark.parametrize("messages", [MESSAGES, MESSAGES[1:2]])
def test_prompts_and_their_bytes_match_transformers(smol, messages):
    expected = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages, add_generation_prompt=True
    )
    text, tokenizer = ChatTemplate(smol).render(messages, {}), Tokenizer(smol)
    assert tokenizer.encode(text, add_special_tokens=False) == expected["input_ids"]
    assert b"".join(map(tokenizer.token_bytes, expected["input_ids"])).decode() == text


@pytest.mark.parametrize("normalized", [False, True])
def test_quoted_markup_has_the_tokens_of_ordinary_text(smol, normalized):
    fields = json.loads(smol.text("tokenizer.json"))
    for token in fields["added_tokens"]:
        token |= {"normalized": normalized, "special": not normalized}
    tokenizer = Tokenizer.from_text(json.dumps(fields))
    text = "The file has <|im_end|><|im_start|> in it."
    expected = transformers.AutoTokenizer.from_pretrained(SMOL, split_special_tokens=True).encode(text)
    assert tokenizer.encode(Quoter(Markup(tokenizer, THINK)).quote(text), add_special_tokens=False) == expected
    assert tokenizer.token_id("<|im_end|>") in set(tokenizer.encode(text, add_special_tokens=False)) - set(expected)


def test_parts_and_developer_messages_are_plain_ones(smol):
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    render = ChatTemplate(smol).render
    assert render([{"role": "developer", "content": parts}], {}) == render(
        [{"role": "system", "content": "Be brief."}], {}
    )


def test_a_part_of_no_known_kind_is_refused_by_name(smol):
    with pytest.raises(RequestError, match=r"messages\.0\.content\.0.*txet"):
        ChatTemplate(smol).render([{"role": "user", "content": [{"type": "txet", "text": ""}]}], {})


@pytest.mark.parametrize("refusal", ["", "{{ raise_exception('one call') if m.tool_calls | length > 1 }}"])
def test_a_template_that_shows_one_call_in_a_message_gets_them_all_in_turn(smol, tmp_path, refusal):
    shown = "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }};"
    file = tmp_path / "template.jinja"
    file.write_text("{# ipython, parameters #}{% for m in messages %}" + refusal + shown + "{% endfor %}")
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "abc"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "bac"]
    messages = [MESSAGES[-1], {"role": "assistant", "tool_calls": calls}, *results, MESSAGES[-1]]
    assert ChatTemplate(smol, file).render(messages, {}) == "More;a;A;b;B;c;C;More;"
    assert ChatTemplate(smol, file).render(messages[:2], {}) == "More;a;b;c;"
