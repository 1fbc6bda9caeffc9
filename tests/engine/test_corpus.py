import json

import pytest

from engine import SettingsError
from engine.chat.prompts.corpus import read_corpus

RECORDS = [{"prompt": "Café?"}, {"turns": ["a\u2028b", "later"]}, {"messages": [{"role": "user", "content": "c"}]}]
FORMS = {
    "a.jsonl": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS) + "\n",
    "a.json": json.dumps(RECORDS, indent=2),
    "a.txt": "Café?\n\n a\u2028b \nc",
    "a.csv": 'id,Prompt,notes\n1,Café?,"x, ""y"""\n,,\n2,"a\u2028b"\n3, c ,\n',
    "titled.csv": "sep=;\nMy prompts, 2026;\n\nprompt;n\nCafé?;1,5\na\u2028b;2\nprompt;n\nc;3",
    "titled-prompt.csv": "Prompt,,\nid,prompt,notes\n1,Café?,\n2,a\u2028b,\n3,c,\n",
    "semicolons.csv": "prompt;tags\nCafé?;short, prompt, French\na\u2028b;\nc;\n",
    "padded.csv": "prompt,,\nCafé?,,\na\u2028b,,\nc,,\n",
    "a.tsv": "n\tprompt\n1\tCafé?\n2\ta\u2028b\n3\tc\n",
    "table": '"prompt"\nCafé?\na\u2028b\nc\n',
    "no-suffix": "\n".join(map(json.dumps, RECORDS)),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_every_form_reads_alike(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FORMS[name], encoding, newline=newline)
    assert read_corpus(tmp_path / name) == [[{"role": "user", "content": text}] for text in ("Café?", "a\u2028b", "c")]


def test_a_conversation_gives_a_prompt_for_each_answer(tmp_path):
    messages = [{"role": role, "content": "x"} for role in ("system", "user", "assistant", "user", "assistant")]
    (tmp_path / "a.json").write_text(json.dumps({"messages": messages}))
    assert read_corpus(tmp_path / "a.json") == [messages[:2], messages[:4]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": \n', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\n{"text": "b"}\n', "line 2: a record needs"),
        (b'[\n{"prompt": "a"},\n]', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\n{"prompt": "\xe9"}', "line 2: not UTF-8"),
        (b'{"prompt": "a"}\n{"messages": [{"role": "human", "content": "b"}]}', "line 2: messages.0.role"),
        (b"\n", "holds no prompts"),
    ],
)
def test_a_bad_record_is_named(tmp_path, data, message):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(SettingsError, match=message):
        read_corpus(tmp_path / "a.jsonl")


def test_a_cell_may_hold_lines_commas_and_a_whole_document(tmp_path):
    long = "word " * 40_000 + "end"
    (tmp_path / "a.csv").write_bytes(f'prompt\r\n"one,\r\n\r\n  ""two"""\r\nthree, four\r\n{long}'.encode())
    assert [messages[0]["content"] for messages in read_corpus(tmp_path / "a.csv")] == [
        'one,\n\n  "two"',
        "three, four",
        long,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,question\n1,a", 'no column named "prompt"'),
        ('id,prompt\n1,"a\nb"\n2,c, d', "line 4: more cells"),
        ('id,prompt\n1,a\n2,"b\n3,c', "line 3: not valid CSV"),
        ("id,prompt\n1,a\n2,", "line 3: its prompt is empty"),
        ("prompt,Prompt\na,b", "two columns"),
        ("id,prompt\n", "holds no prompts"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(SettingsError, match=message):
        read_corpus(tmp_path / "a.csv")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_another_encoding_is_refused_with_the_cure(tmp_path, name, encoding):
    text = FORMS[name].replace("\u2028", " ")
    (tmp_path / name).write_text(text if encoding == "cp1252" else text.replace("é", "e"), encoding)
    with pytest.raises(SettingsError, match="not UTF-8 text; save the file as UTF-8"):
        read_corpus(tmp_path / name)
