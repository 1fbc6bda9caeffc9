"""A model being served: checks what it is given, and hands requests to the supervisor.

`Engine`, the routes and training know the engine only through this.
"""

import contextlib
import hashlib
import logging
import threading
from array import array
from collections.abc import Callable, Collection, Sequence

from pydantic import ValidationError

from engine.chat.grammars.budget import BudgetGuide
from engine.chat.grammars.masks import NarrowingGuide, both
from engine.chat.grammars.pool import GrammarPool
from engine.chat.prompts.prompter import Prompt, Prompter
from engine.chat.prompts.template import ChatTemplate
from engine.cluster.guests import InvitedGuests
from engine.cluster.local import LocalStages
from engine.config.policy import Policy, resolve
from engine.config.sampling import NEUTRAL, Sampling
from engine.config.settings import Settings
from engine.config.speculation import Speculation
from engine.core.draft_model import DraftModel
from engine.core.draft_vocabulary import have_same_tokens
from engine.core.replies import Replies
from engine.core.request_queue import Post
from engine.core.snapshot import Snapshot
from engine.core.supervisor import Supervisor
from engine.errors import ContextError, RequestError, SettingsError, first_fault
from engine.planner.boundaries import boundaries_for
from engine.planner.partition import Planner, check_split, check_workload
from engine.scheduler.guide import Guide
from engine.scheduler.request import Request
from engine.speculation.build import build_ahead
from engine.stage.host import Host
from engine.text.generation import Generation
from engine.text.turns import end_tokens
from engine.tokenizer import Tokenizer
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import NativeHead
from models.checkpoint.known_heads import known_head
from models.errors import ModelError
from models.limits import MAX_BIASES, PAGE_SIZE
from transport.joining import JoinServer
from transport.stream import LinkError

log = logging.getLogger(__name__)


class Service:
    """Returns once the settings are known to be good; the stages load in the background."""

    def __init__(self, settings: Settings, host: Host | None = None, recorded: Sequence[int] = ()) -> None:
        """For training a head, requests that want states also get those at the `recorded` boundaries."""
        self.settings = settings
        speculation = settings.speculation
        build_ahead(settings.cache_dir.expanduser())
        with contextlib.ExitStack() as undo:
            self.host = host or Host(settings, speculation.draft_head, stages=settings.local_stages or 1)
            undo.callback(self.host.close)
            self.checkpoint = checkpoint = self.host.checkpoint
            check_split(checkpoint.config, settings)
            check_workload(settings)
            self.tokenizer = Tokenizer(checkpoint)
            self.template = ChatTemplate(checkpoint, settings.chat_template)
            self._defaults = self._read_defaults()
            self._stop_tokens = end_tokens(checkpoint, self.tokenizer, self.template.special_tokens.get("eos_token"))
            self.prompter = Prompter(
                self.tokenizer, self.template, checkpoint.config.vocab_size, self._stop_tokens, lambda: self.max_context
            )
            self._head_identity = self._choose_head()
            draft_model = self._open_draft_model(speculation.draft_model) if speculation.draft_model else None
            try:
                self.policy = resolve(speculation, bool(self._head_identity))
            except ValueError as error:
                raise SettingsError(str(error)) from None
            head = self.host.head if self._head_identity else None
            boundaries = recorded or boundaries_for(head, speculation, checkpoint.config)
            planner = Planner(checkpoint, settings, head, draft_model, boundaries)
            self._guests = InvitedGuests(self.host, settings) if settings.invite else None
            self.join_server = self._open_join_server(settings.join_address) if settings.join_address else None
            if self.join_server:
                undo.callback(self.join_server.close)
            if self._guests:
                undo.callback(self._guests.close)
                self._guests.announce()
            self.local = LocalStages(settings)
            drafter = DraftModel(self.host, settings, draft_model) if draft_model else None
            self._supervisor = Supervisor(self.host, settings, self.local, self.join_server, planner, drafter)
            self._requests = self._supervisor.requests
            self._grammars = GrammarPool(
                self.prompter.spelling(),
                self.prompter.spell,
                self._requests.wake,
                is_alone=lambda: self.open_requests <= 1,
                free_lanes=lambda: settings.max_batch - self.open_requests,
            )
            undo.pop_all()

    def close(self) -> None:
        self._supervisor.close()
        if self._guests:
            self._guests.close()
        self._grammars.close()
        self.host.close()

    def wait_until_ready(self, timeout: float, interrupted: threading.Event | None = None) -> None:
        """Gives up once a stage has been out of reach for `timeout` seconds."""
        self._supervisor.wait_until_ready(timeout, interrupted)

    def drain(self, reason: str) -> None:
        """Refuses every new request with this reason, and lets the open ones finish."""
        self._requests.refuse_for_good(reason)

    @property
    def trouble(self) -> str | None:
        """Why the service is not healthy: no token can cross the stages, or it takes no more requests."""
        return self._supervisor.trouble or self._requests.final_refusal

    @property
    def fatal(self) -> Exception | None:
        """What kept the stages from ever joining."""
        return self._supervisor.fatal

    @property
    def open_requests(self) -> int:
        return len(self._requests)

    def snapshot(self) -> Snapshot:
        return self._supervisor.snapshot()

    def check_room(self, count: int) -> None:
        """Raises what `submit` would for so many requests, before any work is spent on them."""
        self._requests.check_room(count)

    def submit(self, generations: Sequence[Generation], post: Post) -> Replies:
        """Starts all of them or none. The engine's thread calls `post` with whatever it has for them."""
        return Replies(self._requests, generations, post)

    def summary(self) -> str:
        assignments = self._supervisor.cluster.assignments
        own = assignments[0]
        split = "+".join(str(len(assignment.layers)) for assignment in assignments)
        capacity = f"context {own.max_context:,}, KV for {own.pages * PAGE_SIZE:,} tokens"
        weights = "" if own.quantize == "none" else f" with {own.quantize} weights"
        summary = f"{split} layers in {own.dtype}{weights}, {capacity}, speculation {self.policy.strategy}"
        if self.host.head and own.head and own.boundaries:
            summary += f", {self.host.head.kind} head at boundaries {','.join(map(str, own.boundaries))}"
        return summary

    @property
    def max_context(self) -> int | None:
        """None until the stages have been planned."""
        return next((assignment.max_context for assignment in self._supervisor.cluster.assignments), None)

    def prepare(
        self,
        prompt: Prompt,
        sampling: Sampling,
        speculation: Speculation | None,
        *,
        choices: int = 1,
        wants_states: bool = False,
        tenant: tuple[str, str | None] = ("", None),
        prediction: str | None = None,
        reports_progress: bool = False,
    ) -> list[Generation]:
        """Checks a request, and makes each of its choices for `submit`. A `tenant` is an API key and a salt.

        Any grammar is checked in the background, and `submit` waits for that and raises its refusal.
        """
        self.check_room(choices)
        policy = self._policy_for(speculation)
        if sampling.ignore_eos and prompt.grammar:
            raise RequestError("ignore_eos", "it cannot go with a schema, which the end token completes")
        room = self._room_after(prompt)
        for field in "logit_bias", "stop_token_ids", "allowed_token_ids":
            self.check_ids(getattr(sampling, field), field)
        if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
            raise RequestError("min_tokens", f"it is above max_tokens, which is {sampling.max_tokens}")
        if prompt.banned and len(sampling.logit_bias) < MAX_BIASES:
            biases = {**sampling.logit_bias, **dict.fromkeys(prompt.banned, -100.0)}
            sampling = sampling.model_copy(update={"logit_bias": biases})
        max_tokens = room if sampling.max_tokens is None else min(sampling.max_tokens, room)
        predicted = self.prompter.encode(prediction, "prediction")[:max_tokens] if prediction else ()
        self.check_ids(predicted, "prediction")
        stop_tokens = frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else self._stop_tokens)
        narrowing = self._narrowing(sampling, stop_tokens)
        spell = _hiding(frozenset(sampling.stop_token_ids), self.prompter.spell)
        tokens = array("i", prompt.tokens)  # A tenth of a list's size, which counts in a full queue.
        generations = []
        api_key, salt = tenant
        owner = hashlib.sha256(ascii((api_key, salt or "")).encode()).digest()
        for choice in range(choices):
            grammar = self._grammars.guide(prompt.grammar, owner) if prompt.grammar else None
            guide = self._with_budget(grammar, prompt, sampling.thinking_token_budget, max_tokens)
            if narrowing:
                guide = NarrowingGuide(guide, sampling.min_tokens, *narrowing)
            request = Request(
                prompt=tokens,
                max_tokens=max_tokens,
                stop_tokens=stop_tokens,
                settings=sampling.lane_settings(self._defaults, len(prompt.tokens), choice),
                policy=policy,
                wants_states=wants_states,
                tenant=owner,
                prediction=array("i", predicted),
                guide=guide,
                lease=grammar,
                choices=choices,
                scoring=None if sampling.prompt_logprobs is None else self._grammars.masks.only,
                min_tokens=sampling.min_tokens,
                reports_progress=reports_progress,
            )
            parser = prompt.parser() if prompt.parser else None
            generations.append(Generation(request, sampling, spell, parser))
        return generations

    def check_ids(self, tokens: Collection[int], field: str) -> None:
        size = self.checkpoint.config.vocab_size
        for token in tokens:
            if type(token) is not int or not 0 <= token < size:
                raise RequestError(field, f"{token!r} is not a token id, which run from 0 to {size - 1}")

    def _with_budget(self, guide: Guide | None, prompt: Prompt, budget: int | None, max_tokens: int) -> Guide | None:
        if budget is None or budget >= max_tokens or not prompt.reasons:
            return guide
        marks = self.template.dialect.marks
        closing = self.tokenizer.encode(self.template.reasoning_end, add_special_tokens=False)
        masks = self._grammars.masks
        return BudgetGuide(guide, budget, prompt.opens_reasoning, marks, closing, masks, self.prompter.spell)

    def _narrowing(self, sampling: Sampling, stop_tokens: Collection[int]) -> tuple[bytes, bytes] | None:
        """The masks of the reply's first `min_tokens` and of the rest, if it needs any."""
        if not sampling.min_tokens and not sampling.allowed_token_ids:
            return None
        masks = self._grammars.masks
        late = masks.only(sampling.allowed_token_ids) if sampling.allowed_token_ids else b""
        early = both(late, masks.all_but(stop_tokens)) if sampling.min_tokens else late
        if early is None:
            raise RequestError("min_tokens", "every one of allowed_token_ids ends the reply")
        return early, late

    def _policy_for(self, speculation: Speculation | None) -> Policy:
        try:
            asked = None if speculation is None else Speculation.model_validate(speculation)  # A name will do.
            return resolve(self.settings.speculation, bool(self._head_identity), asked)
        except ValidationError as error:
            raise RequestError("speculation", first_fault(error)[1]) from None
        except ValueError as error:
            raise RequestError("speculation", str(error)) from None

    def _room_after(self, prompt: Prompt) -> int:
        """What the context has left for the reply."""
        assert self.max_context
        if not prompt.tokens:
            raise RequestError(prompt.field, "it has no tokens")
        if len(prompt.tokens) >= self.max_context:
            raise ContextError(prompt.field, len(prompt.tokens), self.max_context)
        self.check_ids(prompt.tokens, prompt.field)
        return self.max_context - len(prompt.tokens)

    def _read_defaults(self) -> Sampling:
        fields = self.checkpoint.json("generation_config.json")
        try:
            return Sampling(**{name: fields[name] for name in NEUTRAL if name in fields})
        except ValidationError as error:
            origin = self.checkpoint.origin("generation_config.json")
            raise ModelError(f"{origin}: {': '.join(first_fault(error))}") from None

    def _choose_head(self) -> str:
        """The identity of the draft head that the last stage should load, if any."""
        strategy = self.settings.speculation.strategy
        head = self.host.head
        known = None if head else known_head(self.checkpoint.name, self.checkpoint.config)
        if known and strategy == "auto" and not self.settings.speculation.draft_model:
            log.info("there is no draft head to speed up new text; %s", known)
        if strategy in ("mtp", "mtp-ngram") and not head:
            promised = self.checkpoint.fields.get("use_mtp") or NativeHead(self.checkpoint).is_declared()
            lacks = "declares MTP layers in its config but ships no MTP weights" if promised else "has no MTP layer"
            cure = "give --draft-head, or train one with `python -m engine.train_mtp`"
            cure += f". {known}" if known else ""
            raise SettingsError(f"--speculation {strategy}: {self.settings.model} {lacks}; {cure}")
        return head.identity if head and strategy in ("auto", "mtp", "mtp-ngram") else ""

    def _open_join_server(self, address: str) -> JoinServer:
        try:
            key = self._guests.key if self._guests else self.host.key
            return JoinServer(address, self.checkpoint.fingerprint, key, self._guests)
        except LinkError as error:
            raise SettingsError(f"{'--accept' if self.settings.accept else '--invite'}: {error}") from None

    def _open_draft_model(self, location: str) -> Checkpoint:
        drafter = Checkpoint(location, self.host.cache_dir)
        if not have_same_tokens(Tokenizer(drafter), self.tokenizer):
            raise SettingsError(f"--draft-model {location} has another vocabulary than {self.settings.model}")
        return drafter


def _hiding(tokens: frozenset[int], spell: Callable[[int], bytes]) -> Callable[[int], bytes]:
    return (lambda token: b"" if token in tokens else spell(token)) if tokens else spell
