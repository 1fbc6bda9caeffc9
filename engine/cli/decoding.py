"""Turns a user's file, or a pipe, into text."""

import json
import re

from engine.errors import SettingsError


def decode_text(data: bytes, origin: str) -> str:
    """UTF-8, or the UTF-16 that Windows often writes. Every line end becomes `\\n`."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{origin}, line {line}: not {encoding.upper()} text; save the file as UTF-8") from None
    if "\0" in text:
        raise SettingsError(f"{origin} is not a text file")
    text = re.sub("\r\n?", "\n", text)
    return re.sub("(?m)^\ufeff+", "", text).rstrip("\x1a")  # Joined files have a byte-order mark at each seam.
