"""OpenAI's /v1/chat/completions and /v1/completions."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt, field_validator

from engine.api.bodies import Body, Events, Items, Json, Limit, compact_json, event, new_id, tool_call
from engine.api.errors import openai_error
from engine.chat.messages import MAX_MESSAGES
from engine.chat.prompts import Chat, Prompt, Prompter
from engine.config.sampling import Sampling
from engine.errors import RequestError
from engine.text.generation import Logprob, Piece, Timings
from engine.text.tokenizer import Tokenizer
from models.limits import MAX_TOP_LOGPROBS

MAX_CHOICES = 16
MAX_REPLIES = 128  # Of one request: its prompts times its choices.


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class CompletionBody(Body):
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_sources: bool = False

    @property
    def choices(self) -> int:
        return self.n


class ChatBody(CompletionBody):
    UNSUPPORTED = Body.UNSUPPORTED | {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "echo": (False,),
    }

    messages: Annotated[Items[Json], Field(max_length=MAX_MESSAGES)]
    tools: Items[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False  # A template writes its own.
    max_completion_tokens: Limit = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def prompts(self, prompter: Prompter) -> list[Prompt]:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("add_generation_prompt", "it cannot go with continue_final_message")
        chat = Chat(
            messages=self.messages,
            variables={"add_generation_prompt": self.add_generation_prompt is not False} | self.variables(),
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            form=self.form(),
            continues=self.continue_final_message,
        )
        prompt = prompter.chat(chat)
        return [prompter.with_special_tokens(prompt) if self.add_special_tokens else prompt]

    def writer(self, model: str, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> "ChatWriter":
        kind = "chat.completion.chunk" if self.stream else "chat.completion"
        options = self.model_copy(update={"messages": []})  # They may hold megabytes of images.
        return ChatWriter(options, {"id": new_id("chatcmpl-"), "object": kind, "model": model}, prompts, tokenizer)

    def sampling(self, **own: Any) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "it needs logprobs to be true")
        if self.max_completion_tokens:
            own["max_tokens"] = self.max_completion_tokens
        return super().sampling(logprobs=self.top_logprobs if self.logprobs else None, **own)


class TextBody(CompletionBody):
    UNSUPPORTED = Body.UNSUPPORTED | {"suffix": ("",), "best_of": (1,)}
    DEFAULT_SAMPLING = {"max_tokens": 16}  # OpenAI's, on this route.

    prompt: list[str | list[StrictInt]]
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _listed(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if several else [prompt]
        for each in prompts:
            if not isinstance(each, str) and not (isinstance(each, list) and all(type(item) is int for item in each)):
                raise ValueError("give a string or a list of token ids, or a list of those")
        return prompts

    def prompts(self, prompter: Prompter) -> list[Prompt]:
        if len(self.prompt) * self.n > MAX_REPLIES:
            raise RequestError("prompt", f"the prompts times n may be at most {MAX_REPLIES}")
        return prompter.texts(self.prompt, self.form(), self.add_special_tokens)

    def writer(self, model: str, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> "TextWriter":
        heading = {"id": new_id("cmpl-"), "object": "text_completion", "model": model}
        return TextWriter(self, heading, prompts, tokenizer)

    def sampling(self, **own: Any) -> Sampling:
        sampling = super().sampling(**own)
        if self.echo and sampling.logprobs is not None:
            raise RequestError("echo", "it cannot go with logprobs: this server computes none for a prompt")
        return sampling


class CompletionWriter:
    def __init__(self, body: CompletionBody, heading: Json, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> None:
        self._body = body
        self._prompts = prompts
        self._tokenizer = tokenizer
        self._heading = heading | {"created": int(time.time())}
        self._encoded_heading = compact_json(self._heading)[1:-1]  # Every chunk repeats these fields.
        self._started: set[int] = set()
        self._calls = [0] * body.n
        self._timings: dict[int, Timings] = {}

    def opening(self) -> Events:
        return iter(())

    def piece(self, index: int, piece: Piece) -> Events:
        choice = self._choice(index, piece)
        if piece.timings:
            yield event(self._heading | {"choices": [choice], "timings": dataclasses.asdict(piece.timings)})
        else:
            yield f'data: {{{self._encoded_heading},"choices":[{compact_json(choice)}]}}\n\n'

    def idle(self) -> Events:
        unfinished = next(index for index in range(len(self._prompts) * self._body.n) if index not in self._timings)
        return self.piece(unfinished, Piece("", []))

    def closing(self) -> Events:
        if self._body.stream_options.include_usage:
            yield event(self._heading | {"choices": [], **self._totals()})
        yield "data: [DONE]\n\n"

    def failure(self, error: Exception) -> Events:
        yield event(openai_error(error))
        yield "data: [DONE]\n\n"

    def whole(self, replies: Sequence[Piece]) -> Json:
        choices = [self._choice(index, reply) for index, reply in enumerate(replies)]
        return self._heading | {"choices": choices, **self._totals()}

    def _content(self, index: int, piece: Piece) -> Json:
        raise NotImplementedError

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        raise NotImplementedError

    def _choice(self, index: int, piece: Piece) -> Json:
        logprobs = self._logprobs(piece.logprobs) if piece.logprobs else None
        choice = {"index": index, **self._content(index, piece), "logprobs": logprobs}
        choice["finish_reason"] = piece.finish_reason
        if self._body.return_token_ids:
            choice["token_ids"] = piece.token_ids
        if self._body.return_sources:
            pairs = zip(piece.sources, piece.token_ids, strict=True)
            choice["sources"] = [{"source": source, "bytes": self._visible_bytes(token)} for source, token in pairs]
        self._started.add(index)
        if piece.timings:
            self._timings[index] = piece.timings
        return choice

    def _totals(self) -> Json:
        """Usage counts each prompt once and every choice. The timings are the first choice's."""
        every = self._timings.values()
        firsts = [timings for index, timings in self._timings.items() if index % self._body.n == 0]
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

    def _spelled(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="backslashreplace")


class ChatWriter(CompletionWriter):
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
        message["content"] = None if calls and not piece.text and not self._body.stream else piece.text
        if reasoning := piece.reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        if self._body.stream:
            return {"delta": message}
        for call in calls:
            del call["index"]
        return {"message": message}

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        def described(token: int, logprob: float) -> Json:
            data = list(self._tokenizer.token_bytes(token))
            return {"token": self._spelled(token), "logprob": logprob, "bytes": data}

        content = []
        for entry in entries:
            top = [described(token, logprob) for token, logprob in entry.top]
            content.append(described(entry.token_id, entry.logprob) | {"top_logprobs": top})
        return {"content": content}


class TextWriter(CompletionWriter):
    def _content(self, index: int, piece: Piece) -> Json:
        assert isinstance(self._body, TextBody)
        if not self._body.echo or index in self._started:
            return {"text": piece.text}
        prompt = self._body.prompt[index // self._body.n]
        echo = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)
        return {"text": echo + piece.text}

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        return {
            "tokens": [self._spelled(entry.token_id) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{self._spelled(token): logprob for token, logprob in entry.top} for entry in entries],
            "text_offset": [entry.offset for entry in entries],
        }
