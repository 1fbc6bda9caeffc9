"""Guesses what followed the text's suffix before: in this request, in the tenant's replies, and in a prediction."""

from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from engine.speculation.guesses import GuessTree
from engine.speculation.memory import SuffixIndex, TenantMemory
from engine.speculation.proposers.protocol import Proposer
from engine.window import SegmentOutput, Source

LEAD_IN = 8  # Tokens of the prompt that go before a prediction, so that its first token has a match.


class Texts(NamedTuple):
    """What a sequence has when it is admitted."""

    prompt: Sequence[int]
    reply: Sequence[int] = ()  # So far, if it has been pre-empted.
    prediction: Sequence[int] = ()
    choices: int = 1  # The sequences that have this same `prompt` object.


class SuffixProposer(Proposer):
    """An index votes as soon as it has been built, which for a long prompt happens while the stages read it."""

    def __init__(self, guesses: GuessTree, memory: TenantMemory, texts: Texts, longest: int) -> None:
        self._guesses = guesses
        self._memory = memory
        self._prompt = texts.prompt
        self._indexed = array("i", [*texts.prompt, *texts.reply]) if texts.reply else texts.prompt
        if texts.choices > 1 and not texts.reply:
            self._common = memory.common_index(texts.prompt, longest)  # It lasts as long as some choice holds it.
            self._own = memory.copy_of(self._common)
        else:
            self._own = memory.index(self._indexed, longest, resumes=True)
        self._awaited: dict[Source, Future[SuffixIndex]] = {"ngram": self._own}
        if history := memory.history():
            self._awaited["history"] = history
        if texts.prediction:
            self._awaited["prediction"] = memory.index([*texts.prompt[-LEAD_IN:], *texts.prediction], longest)
        self._attach_finished(self._indexed)

    def on_output(self, answer: SegmentOutput, rows: Sequence[int], text: Sequence[int], advanced: bool) -> None:
        if self._awaited:
            self._attach_finished(text)

    def leave(self, text: Sequence[int], is_over: bool) -> None:
        if is_over:
            self._memory.add_reply(text[len(self._prompt) :])
        self._memory.keep_idle(self._indexed if "ngram" in self._awaited else text[:], self._own)

    def _attach_finished(self, text: Sequence[int]) -> None:
        for source in [source for source, future in self._awaited.items() if future.done()]:
            index = self._awaited.pop(source).result()
            if source == "ngram":
                index.extend(text[len(self._indexed) :])
            self._guesses.attach(source, index, text)
