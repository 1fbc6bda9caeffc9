"""The Python API."""

import os
import queue
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

from engine.chat.prompts.prompter import Chat, Prompt
from engine.config.sampling import Sampling
from engine.config.settings import DEFAULT_MODEL, Settings
from engine.config.speculation import Speculation
from engine.core.request_queue import Delivery
from engine.core.service import Service
from engine.text.generation import Piece

Pieces = Generator[Piece, None, None]


class Engine:
    """Stage 0 in this process. The keywords are the flags of `engine.serve`; any thread may call it."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        self._service = Service(Settings.parse(model=model, **settings))
        try:
            self._service.wait_until_ready(self._service.settings.stage_timeout)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._service.close()

    def decode(self, tokens: Sequence[int]) -> str:
        return self._service.tokenizer.decode(tokens)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling: Sampling | None = None,
        speculation: Speculation | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        prediction: str | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        response_format: Mapping[str, Any] | None = None,
    ) -> Pieces:
        chat = Chat(
            messages=messages,
            variables=chat_template_kwargs or {},
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            response_format=response_format,
        )
        return self._generate(self._service.prompter.chat(chat), sampling, speculation, cache_salt, prediction)

    def complete(
        self,
        prompt: str | Sequence[int],
        sampling: Sampling | None = None,
        speculation: Speculation | None = None,
        *,
        cache_salt: str | None = None,
        prediction: str | None = None,
    ) -> Pieces:
        return self._generate(self._service.prompter.text(prompt), sampling, speculation, cache_salt, prediction)

    def _generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None,
        speculation: Speculation | None,
        cache_salt: str | None,
        prediction: str | None,
    ) -> Pieces:
        """Starts when first read. Closing it, or dropping it, cancels the request.

        The text is made as it is read, so a stop string ends the request when the caller reaches it.
        """
        generations = self._service.prepare(
            prompt, sampling or Sampling(), speculation, tenant=("", cache_salt), prediction=prediction
        )
        deliveries: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
        replies = self._service.submit(generations, deliveries.put)
        try:
            while not replies.finished:
                found = replies.read(deliveries.get())
                if found:
                    _, piece = found
                    yield piece
        finally:
            replies.cancel()
