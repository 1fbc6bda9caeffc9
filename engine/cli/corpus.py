"""A user's file of prompts or conversations: JSON Lines, JSON, or plain text with one prompt a line."""

import json
import re
from pathlib import Path
from typing import Any

from engine.chat.messages import plain_messages
from engine.cli.decoding import decode_text
from engine.errors import RequestError, SettingsError

Conversation = list[dict[str, Any]]


def read_corpus(path: Path, keep_answers: bool = False) -> list[Conversation]:
    """Each conversation ends where the model is to answer, so a record with several answers gives several.

    With `keep_answers`, it goes on to the recorded answer, where there is one.
    """
    text = _decoded(path)
    lines = _lines(text)
    named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if not named_json and not re.match(r'\s*(\[\s*)?\{\s*"', text):
        conversations = [[_user(line)] for _, line in lines]
    else:
        records = _records(path, text, lines)
        conversations = [
            found for place, record in records for found in _conversations(record, f"{path}, {place}", keep_answers)
        ]
    if not conversations:
        raise SettingsError(f"{path} holds no prompts")
    return conversations


def read_answers(path: Path) -> list[Conversation]:
    """Each conversation ends with one of the recorded answers."""
    conversations = read_corpus(path, keep_answers=True)
    answered = [messages for messages in conversations if messages[-1].get("role") == "assistant"]
    if not answered:
        raise SettingsError(f'{path} holds no answers: a record needs "messages" with an assistant\'s among them')
    return answered


def _lines(text: str) -> list[tuple[int, str]]:
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _decoded(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None
    return decode_text(data, str(path))


def _records(path: Path, text: str, lines: list[tuple[int, str]]) -> list[tuple[str, Any]]:
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if lines and not lines[0][1].endswith(("}", '"')):  # One document over many lines.
            raise SettingsError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    else:
        return [(f"record {n}", record) for n, record in enumerate(whole if isinstance(whole, list) else [whole], 1)]
    records = []
    for number, line in lines:
        try:
            records.append((f"line {number}", json.loads(line)))
        except json.JSONDecodeError as error:
            raise SettingsError(f"{path}, line {number}: not valid JSON: {error.msg}") from None
    return records


def _conversations(record: Any, place: str, keep_answers: bool) -> list[Conversation]:
    match record:
        case str(prompt) | {"prompt": str(prompt)} | {"turns": [str(prompt), *_]} if prompt.strip():
            return [[_user(prompt)]]  # Later turns follow answers that the file does not have.
        case {"messages": [_, *_] as messages} if all(isinstance(message, dict) for message in messages):
            try:
                plain_messages(messages)
            except RequestError as error:
                raise SettingsError(f"{place}: {error}") from None
            answers = [end for end, message in enumerate(messages) if message.get("role") == "assistant" and end]
            if keep_answers:
                answers = [end + 1 for end in answers]
            if messages[-1].get("role") != "assistant":
                answers.append(len(messages))
            if answers:
                return [list(messages[:end]) for end in answers]
    raise SettingsError(f'{place}: a record needs "prompt" (text), "turns" (a list of texts) or "messages"')


def _user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}
