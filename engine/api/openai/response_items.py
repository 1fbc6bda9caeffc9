"""A reply as the output items of /v1/responses, and the events that build them."""

import base64
import dataclasses
import itertools
import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from engine.api.bodies import Events, Json, Writer, event, new_id
from engine.api.errors import openai_error
from engine.api.openai.item_store import TenantItems
from engine.chat.parsers.loose_json import is_well_formed
from engine.chat.parsers.reply_parts import ReplyPart
from engine.chat.prompts.messages import read_arguments
from engine.text.generation import Piece

SEALED = "farstage-1:"  # Starts an `encrypted_content`, which is the reasoning in base64: the client has it anyway.
_STRING_START = '{"input": "'
_STRING = re.compile(r'(?:[^"\\]+|\\.)*+')


class ItemShape(NamedTuple):
    """How one kind of item holds its text."""

    item: str
    prefix: str  # Of its id.
    events: str  # What its `.delta` and `.done` events start with.
    field: str  # Of the item: its text, or a list of one part.
    part: str = ""  # That part's type.
    part_events: str = "content_part"


MESSAGE = ItemShape("message", "msg_", "output_text", "content", "output_text")
REASONING = ItemShape("reasoning", "rs_", "reasoning_text", "content", "reasoning_text")
SUMMARY = ItemShape("reasoning", "rs_", "reasoning_summary_text", "summary", "summary_text", "reasoning_summary_part")
FUNCTION = ItemShape("function_call", "fc_", "function_call_arguments", "arguments")
CUSTOM = ItemShape("custom_tool_call", "ctc_", "custom_tool_call_input", "input")
TOOL_SEARCH = ItemShape("tool_search_call", "tsc_", "", "arguments")  # It has no events of its own.


class Callee(NamedTuple):
    name: str
    namespace: str | None = None
    shape: ItemShape = FUNCTION


class ResponseWriter(Writer):
    def __init__(
        self, heading: Json, callees: Mapping[str, Callee], kept: TenantItems | None, summarised: bool, sealed: bool
    ) -> None:
        """If `summarised`, reasoning goes where a summary would, since the client shows only that."""
        self._response: Json = heading | {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self._response |= {"status": "in_progress", "error": None, "incomplete_details": None}
        self._callees = callees
        self._kept = kept
        self._reasoning = SUMMARY if summarised else REASONING
        self._sealed = sealed
        self._numbers = itertools.count()
        self._items = list[Json]()
        self._shape: ItemShape | None = None  # Of the last item, while it is open.
        self._texts: list[str] = []
        self._unread: str | None = ""  # What a custom tool's arguments must go on with; None after its string.

    def opening(self) -> Events:
        yield self._whole_event("created")
        yield from self.idle()

    def piece(self, index: int, piece: Piece) -> Events:
        for part in piece.parts:
            yield from self._add(part)
        if timings := piece.timings:
            cut = piece.finish_reason == "length"
            yield from self._close("incomplete" if cut else "completed")
            usage = {
                "input_tokens": timings.prompt_n,
                "input_tokens_details": {"cached_tokens": timings.cache_n},
                "output_tokens": timings.predicted_n,
                "output_tokens_details": {"reasoning_tokens": timings.reasoning_n},
                "total_tokens": timings.prompt_n + timings.predicted_n,
            }
            self._response |= {"status": "completed", "usage": usage, "timings": dataclasses.asdict(timings)}
            if cut:
                self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}

    def idle(self) -> Events:
        yield self._event("in_progress", response=self._response | {"output": []})

    def closing(self) -> Events:
        yield self._whole_event(self._response["status"])

    def failure(self, error: Exception) -> Events:
        described = {"code": "server_error", "message": openai_error(error)["error"]["message"]}
        self._response |= {"status": "failed", "error": described}
        yield self._whole_event("failed")

    def end(self) -> None:
        """A client that stops a reply has seen the open item's id, and may refer to it in its next turn."""
        if self._kept and self._shape and self._shape.part:
            list(self._close("incomplete"))

    def whole(self, replies: Sequence[Piece]) -> Json:
        list(self.piece(0, replies[0]))
        return self._response | {"output": self._items}

    def _add(self, part: ReplyPart) -> Events:
        if part.kind == "call":
            callee = self._callees.get(part.text, Callee(part.text))
            named = {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
            if callee.shape == TOOL_SEARCH:
                named = {"execution": "client"}
            yield from self._open(callee.shape, call_id=new_id("call_"), **named)
            return
        if part.kind == "text" and self._shape != MESSAGE:
            yield from self._open(MESSAGE, role="assistant")
        elif part.kind == "reasoning" and self._shape != self._reasoning:
            yield from self._open(self._reasoning, summary=[])
        self._texts.append(part.text)
        delta = self._free_text(part.text) if self._shape == CUSTOM else part.text
        if delta and self._shape != TOOL_SEARCH:
            yield self._text_event("delta", delta=delta)

    def _free_text(self, arguments: str) -> str:
        """What this much more of a custom tool's arguments adds to its one string. No escape is ever cut."""
        if self._unread is None or not arguments.startswith(self._unread[: len(arguments)]):
            self._unread = None
            return ""
        rest = arguments[len(self._unread) :]
        self._unread = self._unread[len(arguments) :]
        inside = _STRING.match(rest)
        assert inside
        if inside.end() < len(rest):
            self._unread = None
        return str(json.loads(f'"{inside[0]}"'))

    def _open(self, shape: ItemShape, **fields: Any) -> Events:
        is_call = self._shape in (FUNCTION, CUSTOM, TOOL_SEARCH)
        is_broken = is_call and not is_well_formed("".join(self._texts))  # It proved unreadable, and its text follows.
        yield from self._close("incomplete" if is_broken else "completed")
        item = {"id": new_id(shape.prefix), "type": shape.item, "status": "in_progress", **fields}
        self._items.append(item | {shape.field: [] if shape.part else _value(shape, "")})
        self._shape = shape
        self._texts = []
        self._unread = _STRING_START
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])
        if shape.part:
            yield self._event(f"{shape.part_events}.added", **self._place(), part=_part(shape, ""))

    def _close(self, status: str) -> Events:
        shape = self._shape
        if not shape:
            return
        item = self._items[-1]
        text = "".join(self._texts)
        if shape == CUSTOM:
            text = str(next(iter(read_arguments(text).values()), ""))
        item |= {"status": status, shape.field: [_part(shape, text)] if shape.part else _value(shape, text)}
        if shape.item == "reasoning" and self._sealed:
            item["encrypted_content"] = SEALED + base64.b64encode(text.encode()).decode()
        if self._kept:
            self._kept.remember(item)
        named = {"name": item["name"]} if shape == FUNCTION else {}
        if shape.events:
            yield self._text_event("done", **{"text" if shape.part else shape.field: text}, **named)
        if shape.part:
            yield self._event(f"{shape.part_events}.done", **self._place(), part=_part(shape, text))
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)
        self._shape = None

    def _place(self) -> Json:
        assert self._shape
        within = {f"{self._shape.field}_index": 0} if self._shape.part else {}
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1, **within}

    def _text_event(self, step: str, **fields: Any) -> str:
        assert self._shape
        logprobs: Json = {"logprobs": []} if self._shape == MESSAGE else {}
        return self._event(f"{self._shape.events}.{step}", **self._place(), **fields, **logprobs)

    def _whole_event(self, kind: str) -> str:
        return self._event(kind, response=self._response | {"output": self._items})

    def _event(self, kind: str, **fields: Any) -> str:
        return event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}, named=True)


def _value(shape: ItemShape, text: str) -> str | Json:
    return read_arguments(text) if shape == TOOL_SEARCH else text


def _part(shape: ItemShape, text: str) -> Json:
    return {"type": shape.part, "text": text} | ({"annotations": []} if shape == MESSAGE else {})
