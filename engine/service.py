"""A model being served: checks what it is given, and hands requests to the loop. `Engine` and the routes share it."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from engine.cluster.local import LocalStages
from engine.cluster.plan import Planner, check_split
from engine.errors import RequestError, SettingsError, StageError, first_fault
from engine.generation import Generation, Piece
from engine.loop import Loop
from engine.sampling import NEUTRAL, Sampling
from engine.scheduler.sequence import Request
from engine.settings import Settings
from engine.speculation.config import Speculation
from engine.speculation.policy import resolve
from engine.stage.host import Host
from engine.text.template import ChatTemplate
from engine.text.tokenizer import Tokenizer
from models.checkpoint.checkpoint import Checkpoint
from models.errors import ModelError
from models.limits import PAGE_SIZE

Deliver = Callable[[Piece | Exception], None]


class Service:
    """Returns once the settings are known to be good; the stages load in the background."""

    def __init__(self, settings: Settings, host: Host | None = None) -> None:
        self.settings, speculation = settings, settings.speculation
        with contextlib.ExitStack() as undo:
            self.host = host or Host(settings, speculation.mtp_head, alone=(settings.local_stages or 1) < 2)
            undo.callback(self.host.close)
            self.checkpoint = checkpoint = self.host.checkpoint
            check_split(checkpoint.config, settings)
            self.tokenizer, self.template = Tokenizer(checkpoint), ChatTemplate(checkpoint)
            self._defaults, self._stop_tokens = self._read_generation_config()
            self._mtp = self._choose_head()
            draft_model = self._open_draft_model(speculation.draft_model) if speculation.draft_model else None
            try:
                self.policy = resolve(speculation, bool(self._mtp))
            except ValueError as error:
                raise SettingsError(str(error)) from None
            planner = Planner(checkpoint, settings, self.host.head if self._mtp else None, draft_model)
            self.local = LocalStages(settings)
            self.loop = Loop(self.host, settings, self.local, planner, draft_model)
            undo.pop_all()

    def close(self) -> None:
        self.loop.close()
        self.host.close()

    def wait_until_ready(self, patience: float, interrupted: threading.Event | None = None) -> None:
        """Gives up once a stage has been out of reach for `patience` seconds."""
        loop = self.loop
        with loop.changed:
            while loop.trouble and not loop.downloaded:
                if loop.fatal:
                    raise loop.fatal
                if interrupted and interrupted.is_set():
                    raise KeyboardInterrupt
                since = loop.unreachable_since
                if since and time.monotonic() - since > patience:
                    raise StageError(loop.trouble)
                loop.changed.wait(0.5)

    def summary(self) -> str:
        assignments = self.loop.pipeline.assignments
        own, split = assignments[0], "+".join(str(len(assignment.layers)) for assignment in assignments)
        capacity = f"context {own.max_context:,}, KV for {own.pages * PAGE_SIZE:,} tokens"
        weights = "" if own.quantize == "none" else f" with {own.quantize} weights"
        return f"{split} layers in {own.dtype}{weights}, {capacity}, speculation {self.policy.strategy}"

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        return self._encode(self.template.render(messages, variables), "messages", add_special_tokens=False)

    def text_prompt(self, prompt: str | Sequence[int]) -> list[int]:
        return self._encode(prompt, "prompt", add_special_tokens=True) if isinstance(prompt, str) else list(prompt)

    def predicted(self, text: str | None) -> list[int]:
        return self._encode(text, "prediction", add_special_tokens=False) if text else []

    def submit(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        speculation: Speculation | None,
        readers: Sequence[Deliver],
        *,
        field: str = "prompt",
        wants_states: bool = False,
        cache_salt: str | None = None,
        prediction: Sequence[int] = (),
    ) -> list[Generation]:
        """Starts one choice for each reader. `field` is what an error should call the prompt."""
        if trouble := self.loop.trouble:
            raise StageError(trouble)
        try:
            asked = None if speculation is None else Speculation.model_validate(speculation)  # A name will do.
            policy = resolve(self.settings.speculation, bool(self._mtp), asked)
        except ValidationError as error:
            raise RequestError("speculation", first_fault(error)[1]) from None
        except ValueError as error:
            raise RequestError("speculation", str(error)) from None
        room = self._check_tokens(prompt, sampling, field)
        max_tokens = min(sampling.max_tokens or room, room)
        stop_tokens = frozenset() if sampling.ignore_eos else self._stop_tokens
        generations, tenant = [], cache_salt and hashlib.sha256(cache_salt.encode(errors="replace")).digest()
        for choice, deliver in enumerate(readers):
            lane_settings = sampling.lane_settings(self._defaults, len(prompt), choice)
            request = Request(
                prompt, max_tokens, stop_tokens, lane_settings, policy, wants_states, tenant, prediction[:max_tokens]
            )
            generations.append(Generation(request, sampling.stop, self.tokenizer, deliver))
        self.loop.submit(generations)
        return generations

    def _check_tokens(self, prompt: Sequence[int], sampling: Sampling, field: str) -> int:
        """Returns the room that the context has left for the reply."""
        context, size = self.loop.pipeline.assignments[0].max_context, self.checkpoint.config.vocab_size
        if not prompt:
            raise RequestError(field, "it has no tokens")
        if len(prompt) >= context:
            message = (
                f"this model's maximum context length is {context} tokens, and the prompt has {len(prompt)} tokens"
            )
            raise RequestError(field, f"{message}, which leaves none for a reply", "context_length_exceeded")
        for name, tokens in (field, prompt), ("logit_bias", sampling.logit_bias):
            for token in tokens:
                if type(token) is not int or not 0 <= token < size:
                    raise RequestError(name, f"{token!r} is not a token id, which run from 0 to {size - 1}")
        return context - len(prompt)

    def _encode(self, text: str, field: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(field, "it holds half of a surrogate pair, which is not text") from None
        return self.tokenizer.encode(text, add_special_tokens)

    def _read_generation_config(self) -> tuple[Sampling, frozenset[int]]:
        fields, origin = self.checkpoint.json("generation_config.json"), self.checkpoint.origin
        try:
            defaults = Sampling(**{name: fields[name] for name in NEUTRAL if name in fields})
        except ValidationError as error:
            raise ModelError(f"{origin('generation_config.json')}: {': '.join(first_fault(error))}") from None
        stops = fields.get("eos_token_id", self.checkpoint.fields.get("eos_token_id"))
        listed = stops if isinstance(stops, list) else [stops]
        if name := self.template.special_tokens.get("eos_token"):
            listed.append(self.tokenizer.token_id(name))
        return defaults, frozenset(token for token in listed if isinstance(token, int))

    def _choose_head(self) -> str:
        """The identity of the MTP head that the last stage should load, if any."""
        strategy, head = self.settings.speculation.strategy, self.host.head
        if strategy in ("mtp", "mtp-ngram") and not head:
            promised = self.checkpoint.fields.get("use_mtp") or self.checkpoint.fields.get("num_nextn_predict_layers")
            lacks = "declares MTP layers in its config but ships no MTP weights" if promised else "has no MTP layer"
            cure = "give --mtp-head, or train one with `python -m engine.train_mtp`"
            raise SettingsError(f"--speculation {strategy}: {self.settings.model} {lacks}; {cure}")
        return head.identity if head and strategy in ("auto", "mtp", "mtp-ngram") else ""

    def _open_draft_model(self, location: str) -> Checkpoint:
        drafter = Checkpoint(location, self.host.cache_dir)
        same_size = drafter.config.vocab_size == self.checkpoint.config.vocab_size
        if not same_size or Tokenizer(drafter).vocabulary() != self.tokenizer.vocabulary():
            raise SettingsError(f"--draft-model {location} has another vocabulary than {self.settings.model}")
        return drafter
