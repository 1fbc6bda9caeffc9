"""A setting is declared once, as a field. Its flag, with its type, choices, help and default, is made from that."""

from typing import Any

from pydantic import Field


def option(default: Any, metavar: str | None, text: str, **constraints: Any) -> Any:
    """Where the default is None or empty, `text` says what that means."""
    return Field(default=default, title=metavar, description=text, **constraints)
