"""A prompt's own logprobs. Each row but the last is sampled under a mask that allows only the prompt's next token.

So they come from the sampler that gives a reply's, bit for bit, and need nothing new of a stage or a link.
"""

import dataclasses

from engine.scheduler.sequence import Sequence
from engine.window import SegmentOutput, Token

# The fields of an `SegmentOutput` that have the same number of entries for each sampled row.
BY_ROW = (
    "tokens",
    "logprobs",
    "ranks",
    "confidences",
    "top_tokens",
    "top_logprobs",
    "alternatives",
    "alternative_confidences",
    "slots",
)


def scored_among(sequence: Sequence, count: int) -> range:
    """The positions, of its next `count` rows, whose answers it still needs."""
    sent = sequence.sent
    return range(max(sent, sequence.unscored.start), min(sent + count, sequence.unscored.stop))


def masks_of(sequence: Sequence, positions: range) -> list[bytes]:
    mask_of = sequence.request.scoring
    assert mask_of
    return [mask_of([sequence.tokens[position + 1]]) for position in positions]


def split(answer: SegmentOutput, count: int) -> tuple[list[Token], SegmentOutput]:
    """What its first `count` rows scored, and the answer to the other rows."""
    rows = len(answer.tokens)
    width = len(answer.top_tokens) // rows
    pairs = list(zip(answer.top_tokens, answer.top_logprobs, strict=True))
    scores = [
        Token(answer.tokens[row], None, answer.logprobs[row], pairs[row * width : (row + 1) * width], rank)
        for row, rank in enumerate(answer.ranks[:count])
    ]
    columns = {name: getattr(answer, name) for name in BY_ROW}
    rest = {name: column[count * len(column) // rows :] for name, column in columns.items()}
    return scores, dataclasses.replace(answer, **rest)


def take_new(sequence: Sequence, positions: range, scores: list[Token]) -> list[Token]:
    """After a pre-emption, some of these positions may have been scored already."""
    known = sequence.unscored.start - positions.start
    assert known >= 0, "rows are answered in the order of their positions"
    new = scores[known:]
    sequence.unscored = sequence.unscored[len(new) :]
    return new
