"""The bodies of OpenAI's /v1/chat/completions and /v1/completions."""

from array import array
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt, field_validator

from engine.api.bodies import Body, Items, Json, Limit
from engine.api.openai.completion_writers import ChatWriter, Options, TextWriter
from engine.api.openai.logprobs import Echo
from engine.chat.prompts.messages import MAX_MESSAGES
from engine.chat.prompts.prompter import Chat, Prompt, Prompter
from engine.config.sampling import Sampling
from engine.errors import RequestError
from engine.tokenizer import Tokenizer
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
    return_progress: bool = False
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)

    @property
    def choices(self) -> int:
        return self.n

    @property
    def reports_progress(self) -> bool:
        """As in llama-server, a reply that is not streamed has nowhere to report it."""
        return self.return_progress and self.stream

    def _options(self, prompts: int) -> Options:
        return Options(
            prompts=prompts,
            n=self.n,
            stream=self.stream,
            include_usage=bool(self.stream_options.include_usage),
            return_token_ids=self.return_token_ids,
            return_sources=self.return_sources,
            logprobs=self.sampling().logprobs,
            prompt_logprobs=self.prompt_logprobs,
        )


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

    def writer(self, model: str, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> ChatWriter:
        return ChatWriter(self._options(prompts=1), model, tokenizer)

    def sampling(self, **own: Any) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "it needs logprobs to be true")
        if self.max_completion_tokens:
            own["max_tokens"] = self.max_completion_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        return super().sampling(logprobs=logprobs, prompt_logprobs=self.prompt_logprobs, **own)


class TextBody(CompletionBody):
    UNSUPPORTED = Body.UNSUPPORTED | {"suffix": ("",), "best_of": (1,)}
    DEFAULT_SAMPLING = {"max_tokens": 16}  # OpenAI's, on this route.
    LEAST_MAX_TOKENS = 0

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

    def writer(self, model: str, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> TextWriter:
        pairs = zip(self.prompt, prompts, strict=True)
        echoes = [self._echo(given, prompt, tokenizer) for given, prompt in pairs] if self.echo else []
        return TextWriter(self._options(len(prompts)), model, tokenizer, echoes)

    def sampling(self, **own: Any) -> Sampling:
        sampling = super().sampling(prompt_logprobs=self.prompt_logprobs, **own)
        if not self.echo or sampling.logprobs is None:
            return sampling
        return sampling.model_copy(update={"prompt_logprobs": max(sampling.logprobs, self.prompt_logprobs or 0)})

    def _echo(self, given: str | list[int], prompt: Prompt, tokenizer: Tokenizer) -> Echo:
        tokens = array("i", prompt.tokens)
        if not isinstance(given, str):
            return Echo(tokenizer.decode(tokens), tokens, added=0)
        return Echo(given, tokens, added=len(tokenizer.around_text[0]) if self.add_special_tokens else 0)
