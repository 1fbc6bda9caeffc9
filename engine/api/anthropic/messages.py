"""Anthropic's /v1/messages."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from engine.api.anthropic.blocks import AnyTool, Message, current_tools
from engine.api.bodies import Body, Events, Items, Json, Texts, Writer, event, new_id, text_of
from engine.api.errors import anthropic_error
from engine.chat.grammars.forms import JsonForm, only_form
from engine.chat.parsers.reply_parts import Kind, ReplyPart
from engine.chat.prompts.messages import BILLING_LINE, MAX_MESSAGES, read_arguments
from engine.chat.prompts.prompter import Chat, Prompt, Prompter
from engine.config.sampling import Sampling, Stops
from engine.text.generation import Piece
from engine.tokenizer import Tokenizer

SIGNATURE = "unsigned"  # Clients keep a thinking block, and send it back, only if it has one.
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    described: Json = Field(alias="schema")


class OutputConfig(BaseModel):
    format: OutputFormat | None = None


class CountBody(Body):
    UNSUPPORTED = Body.UNSUPPORTED | {"mcp_servers": ([],), "container": (), "prompt_logprobs": ()}

    messages: Annotated[Items[Message], Field(max_length=MAX_MESSAGES)]
    system: Texts = []
    tools: Items[AnyTool] = []
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None

    def prompts(self, prompter: Prompter) -> list[Prompt]:
        choice = self.tool_choice
        output = self.output_config.format or self.output_format
        system = BILLING_LINE.sub("", text_of(self.system, "\n\n"))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for message in self.messages:
            messages += message.translated()
        continues = bool(messages) and messages[-1]["role"] == "assistant"
        if continues and not messages[-1]["content"] and not messages[-1]["tool_calls"]:
            messages.pop()  # There is nothing to go on with.
            continues = False
        chat = Chat(
            messages=messages,
            variables={"enable_thinking": False} | self.variables(),
            tools=current_tools(self.tools, self.messages, choice.name),
            tool_choice={"function": {"name": choice.name}} if choice.type == "tool" else choice.type,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            form=only_form(JsonForm("output_config.format", output.described) if output else None, self.form()),
            continues=continues,
        )
        return [prompter.chat(chat)]


class MessagesBody(CountBody):
    stop_sequences: Stops = ()

    def writer(self, model: str, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> "MessageWriter":
        return MessageWriter(model, prompts[0])

    def sampling(self, **own: Any) -> Sampling:
        if self.stop_sequences:
            own["stop"] = self.stop_sequences
        return super().sampling(**own)


class MessageWriter(Writer):
    def __init__(self, model: str, prompt: Prompt) -> None:
        self._heading = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._prompt_length = len(prompt.tokens)
        self._reasons = prompt.reasons
        self._index = -1
        self._open: Kind | None = None  # The kind of part that the open block takes.

    def opening(self) -> Events:
        usage = {"input_tokens": self._prompt_length, "output_tokens": 0}
        message: Json = self._heading | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield _event("message_start", message=message)

    def piece(self, index: int, piece: Piece) -> Events:
        for part in piece.parts:
            yield from self._add(part)
        if piece.timings:
            yield from self._close()
            timings = dataclasses.asdict(piece.timings)
            yield _event("message_delta", delta=_ending(piece), usage=_usage(piece), timings=timings)

    def idle(self) -> Events:
        """Anthropic's own clients drop a ping before their users' timers see it."""
        yield _event("ping")
        first: Kind = "reasoning" if self._reasons else "text"
        yield from self._add(ReplyPart(self._open or first, ""))

    def closing(self) -> Events:
        yield _event("message_stop")

    def failure(self, error: Exception) -> Events:
        yield event(anthropic_error(error), named=True)

    def whole(self, replies: Sequence[Piece]) -> Json:
        (reply,) = replies
        blocks = list[Json]()
        for part in reply.parts:
            if part.kind == "arguments":
                blocks[-1]["input"] = read_arguments(part.text)
            else:
                blocks.append(_block(part) | ({"signature": SIGNATURE} if part.kind == "reasoning" else {}))
        assert reply.timings
        timings = dataclasses.asdict(reply.timings)
        return self._heading | {"content": blocks, **_ending(reply), "usage": _usage(reply), "timings": timings}

    def _add(self, part: ReplyPart) -> Events:
        if part.kind != self._open:
            yield from self._close()
            self._index += 1
            self._open = "arguments" if part.kind == "call" else part.kind
            block = _block(part if part.kind == "call" else part._replace(text=""))
            yield _event("content_block_start", index=self._index, content_block=block)
        if part.kind != "call":
            kind, field = DELTAS[part.kind]
            yield _event("content_block_delta", index=self._index, delta={"type": kind, field: part.text})

    def _close(self) -> Events:
        if self._open == "reasoning":
            signature = {"type": "signature_delta", "signature": SIGNATURE}
            yield _event("content_block_delta", index=self._index, delta=signature)
        if self._open:
            yield _event("content_block_stop", index=self._index)


def _block(part: ReplyPart) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": new_id("toolu_"), "name": part.text, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    return {"type": "text", "text": part.text}


def _ending(last: Piece) -> Json:
    assert last.finish_reason
    reason = "stop_sequence" if last.stop and last.finish_reason == "stop" else STOP_REASONS[last.finish_reason]
    return {"stop_reason": reason, "stop_sequence": last.stop}


def _usage(last: Piece) -> Json:
    assert last.timings
    return {
        "input_tokens": last.timings.prompt_n - last.timings.cache_n,
        "cache_read_input_tokens": last.timings.cache_n,
        "cache_creation_input_tokens": 0,
        "output_tokens": last.timings.predicted_n,
    }


def _event(kind: str, **fields: Any) -> str:
    return event({"type": kind, **fields}, named=True)
