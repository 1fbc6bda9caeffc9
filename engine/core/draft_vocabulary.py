"""A draft model shares the target's tokenizer, but each pads its matrices to a vocabulary size of its own.

An id past the smaller size is padding. Only guesses depend on what the draft model reads or says in its place.
"""

import dataclasses
import re
from collections.abc import Sequence

from engine.tokenizer import Tokenizer
from engine.window import Segment, SegmentOutput

STAND_IN = 0
PADDING = re.compile(r"\[PAD\d+\]")  # How some GGUF files name the rows that have no token.


def have_same_tokens(first: Tokenizer, second: Tokenizer) -> bool:
    return _real_tokens(first) == _real_tokens(second)


def readable(segment: Segment, size: int) -> Segment:
    """With no id that a model of this vocabulary size lacks."""
    settings = segment.settings
    if settings:
        biases = dict(zip(settings.bias_tokens, settings.bias_values, strict=True))
        biases = {token: value for token, value in biases.items() if token < size}
        settings = dataclasses.replace(settings, bias_tokens=list(biases), bias_values=list(biases.values()))
    return dataclasses.replace(segment, tokens=_within(segment.tokens, size), settings=settings)


def sendable(answer: SegmentOutput, size: int) -> SegmentOutput:
    """A guess that a target of this vocabulary size lacks gets no confidence, and so no vote."""
    return dataclasses.replace(
        answer,
        tokens=_within(answer.tokens, size),
        confidences=_believed(answer.tokens, answer.confidences, size),
        alternatives=_within(answer.alternatives, size),
        alternative_confidences=_believed(answer.alternatives, answer.alternative_confidences, size),
    )


def _real_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    return {text: token for text, token in tokenizer.vocabulary().items() if not PADDING.fullmatch(text)}


def _within(tokens: Sequence[int], size: int) -> list[int]:
    return [token if token < size else STAND_IN for token in tokens]


def _believed(tokens: Sequence[int], confidences: Sequence[float], size: int) -> list[float]:
    return [confidence if token < size else 0.0 for token, confidence in zip(tokens, confidences, strict=True)]
