"""An answer in JSON. It imports nothing of the engine, so a server can give one before JAX has loaded."""

import itertools
import json
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]
MEMBERS_AT_ONCE = 32  # Of an iterator.

# All ASCII, so no client splits an event at U+2028. `json.dumps` would make a new encoder for each.
compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def json_parts(body: Json) -> Iterator[str]:
    """They join to its JSON. An iterator in the body is written as a list, a few members at a time."""
    marker = uuid.uuid4().hex  # It stands in for each iterator. No text holds it by chance.
    iterators: list[Iterator[Any]] = []

    def set_aside(members: Iterable[Any]) -> str:
        iterators.append(iter(members))
        return marker

    first, *others = json.dumps(body, separators=(",", ":"), default=set_aside).split(f'"{marker}"')
    yield first
    for iterator, after in zip(iterators, others, strict=True):
        yield "["
        comma = ""
        while members := list(itertools.islice(iterator, MEMBERS_AT_ONCE)):
            yield comma + compact_json(members)[1:-1]
            comma = ","
        yield f"]{after}"
