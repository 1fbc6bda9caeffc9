"""A user's file of prompts or conversations: JSON Lines, JSON, CSV, or plain text with one prompt a line."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.chat.prompts.messages import plain_messages
from engine.errors import RequestError, SettingsError

Conversation = list[dict[str, Any]]
TableRow = tuple[int, list[str]]  # The line on which it starts, and its cells.

DELIMITERS = ",;\t|"
HEADER_ROWS = 10  # A table's header is among the first so many, since a spreadsheet may have a title.


def read_corpus(path: Path, keep_answers: bool = False) -> list[Conversation]:
    """Each conversation ends where the model is to answer, so a record with several answers gives several.

    With `keep_answers`, it goes on to the recorded answer, where there is one.
    """
    text = _read(path)
    lines = _lines(text)
    named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if not named_json and _is_table(path, lines):
        conversations = [[_user(prompt)] for prompt in _prompt_column(path, text)]
    elif not named_json and not re.match(r'\s*(\[\s*)?\{\s*"', text):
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


def _read(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise SettingsError(f"{path} has zero bytes, so it is not UTF-8 text; save the file as UTF-8")
    return text.replace("\n\ufeff", "\n")  # Files that have been joined have a byte-order mark at each seam.


def _is_table(path: Path, lines: list[tuple[int, str]]) -> bool:
    """By its name; or by a first line with a column `prompt`, unless the name says that it is text."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return True
    if not lines or lines[0][1].startswith(("{", "[")):
        return False
    delimiters = "\t" if suffix == ".txt" else DELIMITERS  # Excel saves a table as .txt with tabs.
    cells = re.split(f"[{delimiters}]", lines[0][1])
    return "prompt" in [cell.strip('" ').lower() for cell in cells]


def _prompt_column(path: Path, text: str) -> list[str]:
    """With the first delimiter that finds the earliest header, and rows that fit it."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    headers = {delimiter: header for delimiter in DELIMITERS if (header := _header(text, delimiter))}
    if not headers:
        raise SettingsError(f'{path} has no column named "prompt"; for one prompt a line, name the file .txt')
    first_line = min(line for line, _ in headers.values())
    faults = []
    for delimiter, (line, names) in headers.items():
        if line == first_line:
            try:
                return _prompts(names, (row for row in _rows(text, delimiter) if row[0] > first_line))
            except ValueError as error:
                faults.append(error)
    raise SettingsError(f"{path}, {faults[0]}")


def _header(text: str, delimiter: str) -> TableRow | None:
    """The first row with a cell `prompt`, in lower case. A title is alone in a wide row, and a header follows it."""
    candidates = []
    with contextlib.suppress(ValueError):
        for line, cells in itertools.islice(_rows(text, delimiter), HEADER_ROWS):
            names = [cell.strip().lower() for cell in cells]
            if "prompt" in names:
                candidates.append((line, names))
    for line, names in candidates:
        may_be_title = len(names) > 1 and names.count("") == len(names) - 1
        if not may_be_title:
            return line, names
    return candidates[0] if candidates else None


def _rows(text: str, delimiter: str) -> Iterator[TableRow]:
    """Those that are not blank."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: not valid CSV, so check its quotes: {error}") from None


def _prompts(header: list[str], rows: Iterator[TableRow]) -> list[str]:
    if header.count("prompt") > 1:
        raise ValueError('header: two columns are named "prompt"')
    column = header.index("prompt")
    prompts = []
    for line, cells in rows:
        if [cell.strip().lower() for cell in cells] == header:  # Files have been joined.
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(f"line {line}: more cells than the header has; put the prompt in double quotes")
        if column >= len(cells) or not cells[column].strip():
            raise ValueError(f"line {line}: its prompt is empty")
        prompts.append(cells[column].strip())
    return prompts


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
