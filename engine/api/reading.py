"""From a body's bytes to its fields. Parsing holds the GIL and takes much memory, so limits are checked first."""

import json
from collections.abc import Iterator
from typing import Any

from engine.api.json_response import Json
from engine.errors import RequestError

MAX_DEPTH = 64
MAX_VALUES = 1 << 20
MAX_STRUCTURES = 1 << 18  # Objects, arrays and keys, which cost several times what a number does.
STRETCH = 1 << 17  # Bytes that are looked at in one go.


def read_fields(data: bytes | bytearray) -> Json:
    """A field that is null is left out."""
    if b"\0" in data[:4]:  # JSON starts with ASCII, which UTF-16 and UTF-32 pad with zeros.
        raise RequestError(None, "the body is UTF-16 or UTF-32; send it as UTF-8")
    _check_counts(data)
    try:
        fields = json.loads(data.decode("utf-8-sig", "surrogatepass"))
    except UnicodeDecodeError as error:
        raise RequestError(None, f"the body is not UTF-8, at byte {error.start}") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError(None, "the body is not a JSON object")
    _check_depth(fields)
    return {name: value for name, value in fields.items() if value is not None}


def _check_counts(data: bytes | bytearray) -> None:
    if len(data) <= MAX_STRUCTURES:
        return
    values = 0
    structures = 0
    for bare in _outside_strings(data):
        values += bare.count(b",")
        structures += bare.count(b"{") + bare.count(b"[") + bare.count(b":")
        if values > MAX_VALUES:
            raise RequestError(None, f"the body has over {MAX_VALUES:,} values")
        if structures > MAX_STRUCTURES:
            raise RequestError(None, f"the body has over {MAX_STRUCTURES:,} objects, arrays and keys")


def _outside_strings(data: bytes | bytearray) -> Iterator[bytes]:
    is_inside = False
    open_escape = b""
    for start in range(0, len(data), STRETCH):
        stretch = (open_escape + data[start : start + STRETCH]).replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if stretch.endswith(b"\\") else b""
        parts = stretch.split(b'"')
        yield b"".join(parts[1 if is_inside else 0 :: 2])
        is_inside ^= len(parts) % 2 == 0


def _check_depth(fields: Json) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        members = (member for each in level for member in (each.values() if isinstance(each, dict) else each))
        level = [member for member in members if isinstance(member, dict | list)]
        if not level:
            return
    raise RequestError(None, f"the body is nested over {MAX_DEPTH} deep")
