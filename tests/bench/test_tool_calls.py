import json

import pytest

from bench.studies.tool_calls import evenly_spaced, read_cases, written_calls
from engine.errors import SettingsError


def test_bfcls_records_become_requests(tmp_path):
    parameters = {"type": "dict", "properties": {"type": {"type": "float"}}}
    record = {"question": [[{"role": "user", "content": "Go"}]], "function": [{"name": "f", "parameters": parameters}]}
    (path := tmp_path / "bfcl.jsonl").write_text("\n".join(json.dumps(record | {"id": name}) for name in "abcd"))
    first, second = evenly_spaced(list(read_cases(path)), 2)
    assert (first.name, second.name, first.messages) == ("a", "c", record["question"][0])
    assert first.tools[0]["function"]["parameters"] == {"type": "object", "properties": {"type": {"type": "number"}}}
    path.write_text("{}")
    with pytest.raises(SettingsError, match="line 1"):
        list(read_cases(path))


def test_the_reference_is_read_strictly():
    text = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    assert written_calls(f"So. {text}\n{text}") == [("f", {"a": 1})] * 2
    assert written_calls(text.replace("}}", "}")) is None
