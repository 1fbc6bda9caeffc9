"""An output as the last stage's device writes it, and how stage 0 reads it against the window that it answers."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from engine.stage.packer import SentWindow
from engine.window import NO_HEAD, HeadCosts, Segment, SegmentOutput, WindowOutput
from models.limits import NUM_ALTERNATIVES

# The columns of a sampled row's answer. Real numbers are the bits of a float32.
LANE = 0
SLOT = 1
TOKEN = 2
LOGPROB = 3
CONFIDENCE = 4
ALTERNATIVES = slice(5, 5 + NUM_ALTERNATIVES)
ALTERNATIVE_CONFIDENCES = slice(ALTERNATIVES.stop, ALTERNATIVES.stop + NUM_ALTERNATIVES)
RANK = ALTERNATIVE_CONFIDENCES.stop  # An output has this column and the next only if some lane asks for top logprobs.
FIRST_TOP = RANK + 1  # Pairs of a token and its logprob follow, as many as any lane asks for.

# The columns of a node of a head's tree, after LANE. It has a first choice and its alternatives for the next token.
CHOICES = 1 + NUM_ALTERNATIVES
NO_LANE = -1  # Marks padding, which stays on the last stage.
DRAFT_DEPTH = 1
DRAFT_ORIGIN = 2  # As `SegmentOutput.draft_origins`.
DRAFT_TOKENS = slice(3, 3 + CHOICES)
DRAFT_CONFIDENCES = slice(DRAFT_TOKENS.stop, DRAFT_TOKENS.stop + CHOICES)
DRAFT_COLUMNS = DRAFT_CONFIDENCES.stop
TREE_FIELDS = ("drafts", "draft_origins", "draft_confidences", "draft_alternatives", "draft_alternative_confidences")
NO_DRAFTS = np.empty((0, DRAFT_COLUMNS), np.int32)


class MalformedOutputError(ValueError):
    def __init__(self, fault: str) -> None:
        super().__init__(f"malformed output: {fault}")


class PackedOutput(NamedTuple):
    id: int
    rows: np.ndarray  # An answer for each sampled row that no stage took out, in the window's order.
    drafts: np.ndarray  # A line for each node of each lane's tree, parents first.
    states: bytes  # bfloat16 [rows, state width], of the rows that want them.
    seconds: Sequence[float]
    draft_seconds: float = 0.0
    head_costs: HeadCosts = NO_HEAD


def answer_columns(top_logprobs: int) -> int:
    return FIRST_TOP + 2 * top_logprobs if top_logprobs else RANK


def unpack_output(output: PackedOutput, sent: SentWindow, state_width: int) -> WindowOutput:
    """Refuses an output whose shape does not fit the window. `check_values` looks at what it says."""
    _require(output.id == sent.window.id, "it answers another window than the oldest")
    integers = output.rows.T.tolist()
    reals = output.rows.view(np.float32).T.tolist()
    lanes = integers[LANE]
    trees = _trees(output.drafts)
    answers = []
    start = 0
    states_start = 0
    for segment, top_logprobs in zip(sent.window.segments, sent.top_logprobs, strict=True):
        stop = start
        while stop < len(lanes) and lanes[stop] == segment.lane:
            stop += 1
        rows = slice(start, stop)
        start = stop
        fields = trees.pop(segment.lane, {})
        slots = integers[SLOT][rows]
        if _is_pruned(segment, slots):
            fields["pruned"] = True
            fields["slots"] = slots
        if top_logprobs:
            end = answer_columns(top_logprobs)
            fields["ranks"] = integers[RANK][rows]
            fields["top_tokens"] = output.rows[rows, FIRST_TOP:end:2].ravel().tolist()
            fields["top_logprobs"] = output.rows[rows, FIRST_TOP + 1 : end : 2].view(np.float32).ravel().tolist()
        if segment.wants_alternatives:
            fields["alternatives"] = output.rows[rows, ALTERNATIVES].ravel().tolist()
            confidences = output.rows[rows, ALTERNATIVE_CONFIDENCES].view(np.float32)
            fields["alternative_confidences"] = confidences.ravel().tolist()
        if segment.wants_states:
            states_stop = states_start + 2 * state_width * len(segment.tokens)
            fields["states"] = output.states[states_start:states_stop]
            states_start = states_stop
        answer = SegmentOutput(
            tokens=integers[TOKEN][rows], logprobs=reals[LOGPROB][rows], confidences=reals[CONFIDENCE][rows], **fields
        )
        answers.append(answer)
    _require(start == len(lanes), "it answers rows that were not sent")
    _require(not trees, "it has drafts for a lane that is not in the window")
    _require(states_start == len(output.states), "its states do not match its rows")
    return WindowOutput(output.id, answers, output.seconds, output.draft_seconds, output.head_costs)


def check_values(
    output: WindowOutput, sent: SentWindow, vocabulary: int, stages: int, cancelled: Collection[int]
) -> None:
    """For an output from another host. Its tokens will be rows of later windows, and its times will set their sizes."""
    _require(len(output.seconds) == stages, "it does not time every stage")
    for seconds in (*output.seconds, output.draft_seconds, *output.head_costs):
        _require(0 <= seconds < math.inf, "a time is out of range")
    for segment, answer in zip(sent.window.segments, output.answers, strict=True):
        if answer.pruned:
            missing = set(_sampled_slots(segment)) - set(answer.slots)
            _require(missing.issubset(cancelled), "it leaves out rows that were not cancelled")
        tokens = [*answer.tokens, *answer.drafts, *answer.draft_alternatives]
        # Non-finite logits end their request, and have no order to rank tokens by.
        if not any(map(math.isnan, answer.logprobs)):
            tokens += answer.top_tokens
            tokens += answer.alternatives
        _require(not tokens or 0 <= min(tokens) <= max(tokens) < vocabulary, "a token is outside the vocabulary")
        most_nodes = segment.draft_depth * segment.draft_width
        _require(len(answer.drafts) <= most_nodes, "it has more drafts than were asked for")
        for number, origin in enumerate(answer.draft_origins[1:], 1):
            _require(0 <= origin < number * CHOICES, "a draft comes before its parent")
        for confidence in (*answer.draft_confidences, *answer.draft_alternative_confidences):
            _require(0 <= confidence < 1.01, "a draft's confidence is out of range")  # Rounding may pass 1.


def _sampled_slots(segment: Segment) -> list[int]:
    return list(segment.slots[len(segment.slots) - segment.sampled :])


def _is_pruned(segment: Segment, answered: list[int]) -> bool:
    sampled = _sampled_slots(segment)
    if answered == sampled:
        return False
    remaining = iter(sampled)
    _require(all(slot in remaining for slot in answered), "it answers rows that were not sent")
    return True


def _trees(drafts: np.ndarray) -> dict[int, dict[str, Any]]:
    """Each lane's nodes, as fields of its answer."""
    if not len(drafts):
        return {}
    trees: dict[int, dict[str, Any]] = {}
    for line, shares in zip(drafts.tolist(), drafts[:, DRAFT_CONFIDENCES].view(np.float32).tolist(), strict=True):
        if line[LANE] not in trees:
            trees[line[LANE]] = {name: [] for name in TREE_FIELDS}
        tree = trees[line[LANE]]
        first, *alternatives = line[DRAFT_TOKENS]
        tree["drafts"].append(first)
        tree["draft_origins"].append(line[DRAFT_ORIGIN])
        tree["draft_confidences"].append(shares[0])
        tree["draft_alternatives"] += alternatives
        tree["draft_alternative_confidences"] += shares[1:]
    return trees


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise MalformedOutputError(fault)
