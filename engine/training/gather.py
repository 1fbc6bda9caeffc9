"""Has the trunk answer prompts, or read recorded answers, through the engine however it is split. Stores its states."""

import dataclasses
import itertools
import logging
import queue
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from engine.chat.prompts.corpus import Conversation
from engine.chat.prompts.messages import plain_messages
from engine.chat.prompts.prompter import Chat, Prompt
from engine.config.sampling import Sampling
from engine.core.replies import Replies
from engine.core.request_queue import Delivery
from engine.core.service import Service
from engine.errors import RequestError, SettingsError
from engine.scheduler.request import Request
from engine.text.generation import Generation
from engine.training.store import StateStore

log = logging.getLogger(__name__)

REPLY_TOKENS = 128, 400  # The range of the limit on a reply.
TEMPERATURES = 0.3, 1.0
HELD_OUT = 24  # One prompt in this many is never trained on.


class OpenReply(NamedTuple):
    number: int  # Among all requests, in this run and earlier ones.
    generation: Generation
    reader: Replies
    tokens: list[int]  # The prompt, and the reply so far.
    reply_start: int  # Within the prompt, if the reply is a recorded one.


class Gatherer:
    """Keeps the batch full. `asked` counts the requests so far, in this run and earlier ones."""

    def __init__(
        self, service: Service, corpus: Sequence[Conversation], train: StateStore, held_out: StateStore, asked: int
    ) -> None:
        self._service = service
        self._corpus = corpus
        self._train = train
        self._held_out = held_out
        self.asked = asked
        self._order = random.Random(0).sample(range(len(corpus)), len(corpus))
        self._deliveries: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
        self._open: dict[Request, OpenReply] = {}
        self._skipped: dict[int, RequestError] = {}
        self.tokens = 0  # Of replies, in this run.

    def pieces(self) -> Iterator[None]:
        """Yields after each piece, for as long as it is read."""
        while True:
            while len(self._open) < self._service.settings.max_batch:
                self._ask()
            delivery = self._deliveries.get()
            reply = self._open[delivery.request]
            found = reply.reader.read(delivery)
            if not found:
                continue
            _, piece = found
            reply.tokens.extend(piece.token_ids)
            self.tokens += len(piece.token_ids)
            if piece.finish_reason:
                self.tokens += len(delivery.request.prompt) - reply.reply_start
                self._keep(delivery.request)
            yield

    def finish(self) -> None:
        """Keeps the unfinished replies too, as far as they have been read."""
        for request in list(self._open):
            self._keep(request)
        if self._skipped:
            first = next(iter(self._skipped.values()))
            log.warning("prompts left out: %d; the first because of %s", len(self._skipped), first)

    def _ask(self) -> None:
        for number in itertools.count(self.asked):
            index = self._order[number % len(self._order)]
            choose = random.Random(number)
            if index in self._skipped:
                continue
            temperature = choose.uniform(*TEMPERATURES)
            conversation = self._corpus[index]
            is_answered = conversation[-1].get("role") == "assistant"
            limit = 1 if is_answered else choose.randint(*REPLY_TOKENS)
            sampling = Sampling(temperature=temperature, top_p=1, top_k=0, min_p=0.02, seed=number, max_tokens=limit)
            try:
                prompt = self._prompt(conversation[:-1] if is_answered else conversation)
                reply_start = len(prompt.tokens)
                if is_answered:
                    prompt = self._with_answer(prompt, conversation[-1])
                (generation,) = self._service.prepare(prompt, sampling, None, wants_states=True)
            except RequestError as error:
                self._skipped[index] = error
                if len(self._skipped) == len(self._corpus):
                    raise SettingsError(f"the model can answer no prompt of the data: {error}") from None
                continue
            reader = self._service.submit([generation], self._deliveries.put)
            self._open[generation.request] = OpenReply(number, generation, reader, list(prompt.tokens), reply_start)
            self.asked = number + 1
            return

    def _prompt(self, conversation: Conversation) -> Prompt:
        if self._service.template.exists:
            return self._service.prompter.chat(Chat(conversation))
        return self._service.prompter.text("\n\n".join(str(message.get("content") or "") for message in conversation))

    def _with_answer(self, prompt: Prompt, answer: dict[str, Any]) -> Prompt:
        """The head learns what the trunk would say at each token, so it does not matter who wrote them."""
        (message,) = plain_messages([answer])
        text = "\n\n".join(part for part in (message.get("reasoning_content"), message["content"]) if part)
        return dataclasses.replace(prompt, tokens=[*prompt.tokens, *self._service.tokenizer.encode(text, False)])

    def _keep(self, request: Request) -> None:
        reply = self._open.pop(request)
        states = np.frombuffer(reply.generation.states, ml_dtypes.bfloat16).reshape(-1, self._train.width)
        length = min(len(reply.tokens) - 1, len(states))  # The newest token has had no row, so it has no state.
        if length <= reply.reply_start:
            return
        rank = reply.number % len(self._order) if len(self._order) > 1 else reply.number
        store = self._held_out if rank % HELD_OUT == 1 else self._train
        store.append(reply.tokens[:length], reply.reply_start, states[:length])
