"""The replies of OpenAI's /v1/chat/completions and /v1/completions."""

import dataclasses
import time
from collections.abc import Sequence
from typing import NamedTuple

from engine.api.bodies import Events, Json, Writer, compact_json, event, new_id, tool_call
from engine.api.errors import openai_error
from engine.api.json_response import json_parts
from engine.api.openai.logprobs import Echo, LogprobShapes
from engine.text.generation import Piece, Timings
from engine.tokenizer import Tokenizer


class Options(NamedTuple):
    """All that a writer keeps of a body, which may hold megabytes that no one reads."""

    prompts: int
    n: int
    stream: bool
    include_usage: bool
    return_token_ids: bool
    return_sources: bool
    logprobs: int | None
    prompt_logprobs: int | None  # As the request names it, and not as `echo` implies it.


class CompletionWriter(Writer):
    def __init__(self, options: Options, heading: Json, tokenizer: Tokenizer) -> None:
        self._options = options
        self._tokenizer = tokenizer
        self._shapes = LogprobShapes(tokenizer)
        self._heading = heading | {"created": int(time.time())}
        self._encoded_heading = compact_json(self._heading)[1:-1]  # Every chunk repeats these fields.
        self._started: set[int] = set()
        self._timings: dict[int, Timings] = {}

    def opening(self) -> Events:
        return iter(())

    def piece(self, index: int, piece: Piece) -> Events:
        choice = self._choice(index, piece)
        if piece.progress:
            progress = dataclasses.asdict(piece.progress)
            yield "".join(
                ["data: ", *json_parts(self._heading | {"choices": [choice], "prompt_progress": progress}), "\n\n"]
            )
            return
        if not piece.timings and piece.prompt_logprobs is None:
            yield f'data: {{{self._encoded_heading},"choices":[{compact_json(choice)}]}}\n\n'
            return
        timings = {"timings": dataclasses.asdict(piece.timings)} if piece.timings else {}
        yield "data: "
        yield from json_parts(self._heading | {"choices": [choice], **self._beside_choices(index, piece), **timings})
        yield "\n\n"

    def idle(self) -> Events:
        count = self._options.prompts * self._options.n
        unfinished = next(index for index in range(count) if index not in self._timings)
        return self.piece(unfinished, Piece("", []))

    def closing(self) -> Events:
        if self._options.include_usage:
            yield event(self._heading | {"choices": [], **self._totals()})
        yield "data: [DONE]\n\n"

    def failure(self, error: Exception) -> Events:
        yield event(openai_error(error))
        yield "data: [DONE]\n\n"

    def whole(self, replies: Sequence[Piece]) -> Json:
        choices = [self._choice(index, reply) for index, reply in enumerate(replies)]
        return self._heading | {"choices": choices, **self._beside_choices(0, replies[0]), **self._totals()}

    def _content(self, index: int, piece: Piece) -> Json:
        """A choice's text and its logprobs."""
        raise NotImplementedError

    def _beside_choices(self, index: int, piece: Piece) -> Json:
        return {}

    def _prompt_logprobs(self, piece: Piece) -> Json:
        top = self._options.prompt_logprobs
        if top is None or piece.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": self._shapes.of_prompt(piece.prompt_logprobs, top)}

    def _choice(self, index: int, piece: Piece) -> Json:
        choice = {"index": index, **self._content(index, piece), "finish_reason": piece.finish_reason}
        if self._options.return_token_ids:
            choice["token_ids"] = piece.token_ids
        if self._options.return_sources:
            pairs = zip(piece.sources, piece.token_ids, strict=True)
            choice["sources"] = ({"source": source, "bytes": self._visible_bytes(token)} for source, token in pairs)
        if piece.timings:
            self._timings[index] = piece.timings
        return choice

    def _totals(self) -> Json:
        """Usage counts each prompt once and every choice. The timings are the first choice's."""
        every = self._timings.values()
        firsts = [timings for index, timings in self._timings.items() if index % self._options.n == 0]
        prompt = sum(each.prompt_n for each in firsts)
        output = sum(each.predicted_n for each in every)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(each.cache_n for each in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_n for each in every)},
        }
        return {"usage": usage, "timings": dataclasses.asdict(self._timings[0])}

    def _visible_bytes(self, token: int) -> list[int]:
        return [] if self._tokenizer.is_special(token) else list(self._tokenizer.token_bytes(token))


class ChatWriter(CompletionWriter):
    def __init__(self, options: Options, model: str, tokenizer: Tokenizer) -> None:
        kind = "chat.completion.chunk" if options.stream else "chat.completion"
        super().__init__(options, {"id": new_id("chatcmpl-"), "object": kind, "model": model}, tokenizer)
        self._calls = [0] * options.n

    def _content(self, index: int, piece: Piece) -> Json:
        calls: list[Json] = []
        for kind, text in piece.parts:
            if kind == "call":
                calls.append({"index": self._calls[index], **tool_call(new_id("call_"), text, "")})
                self._calls[index] += 1
            elif kind == "arguments":
                calls = calls or [{"index": self._calls[index] - 1, "function": {}}]
                calls[-1]["function"]["arguments"] = text
        message: Json = {} if index in self._started else {"role": "assistant"}
        self._started.add(index)
        message["content"] = None if calls and not piece.text and not self._options.stream else piece.text
        if reasoning := piece.reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        logprobs = self._shapes.of_chat(piece.logprobs) if piece.logprobs else None
        if self._options.stream:
            return {"delta": message, "logprobs": logprobs}
        for call in calls:
            del call["index"]
        return {"message": message, "logprobs": logprobs}

    def _beside_choices(self, index: int, piece: Piece) -> Json:
        return self._prompt_logprobs(piece) if index == 0 else {}


class TextWriter(CompletionWriter):
    def __init__(self, options: Options, model: str, tokenizer: Tokenizer, echoes: Sequence[Echo]) -> None:
        """`echoes` has one for each prompt, or none at all."""
        super().__init__(options, {"id": new_id("cmpl-"), "object": "text_completion", "model": model}, tokenizer)
        self._echoes = echoes

    def _content(self, index: int, piece: Piece) -> Json:
        echo = self._echoes[index // self._options.n] if self._echoes else None
        text = piece.text
        logprobs = self._shapes.of_text(piece.logprobs, len(echo.text) if echo else 0) if piece.logprobs else None
        is_idle = not piece.token_ids and not piece.finish_reason
        if echo and index not in self._started and not is_idle:
            self._started.add(index)
            text = echo.text + text
            if self._options.logprobs is not None:
                scores = piece.prompt_logprobs or ()
                logprobs = self._shapes.with_echo(echo, scores, piece.logprobs, self._options.logprobs)
        return {"text": text, "logprobs": logprobs, **self._prompt_logprobs(piece)}
