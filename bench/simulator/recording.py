"""Records a model's replies, what a draft model would have guessed at each of their tokens, and what both cost."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from bench.simulator.replay import Turn
from bench.simulator.scripts import Distribution
from engine.config.settings import Settings
from engine.planner.load import storage_dtype
from engine.speculation.cost_model import CostModel
from engine.speculation.probes import measure
from engine.stage.assignment import Assignment
from engine.stage.host import Host
from engine.stage.model_runner import ModelRunner
from engine.window import CPU_DECODE_ROWS, LaneSettings, Segment, SegmentOutput, Window, pages_for
from models.checkpoint.checkpoint import Checkpoint
from models.limits import NUM_ALTERNATIVES


class Recording(NamedTuple):
    turns: list[Turn]
    distributions: list[dict[int, Distribution]]  # For each turn, by the length of the context.
    target_costs: CostModel
    draft_costs: CostModel


class _Model:
    """A whole model with no scheduler. Each lane has its own run of pages."""

    def __init__(self, host: Host, checkpoint: Checkpoint, settings: Settings, lanes: int, context: int) -> None:
        config = checkpoint.config
        self._lane_pages = pages_for(context)
        assignment = Assignment(
            layers=range(config.num_hidden_layers),
            dtype=storage_dtype(config, settings),
            pages=lanes * self._lane_pages,
            lanes=lanes,
            max_context=context,
            quantize=settings.quantize,
        )
        self._runner: ModelRunner = host.load(assignment, lambda *_: None, checkpoint)
        self.costs = measure(
            lambda window: (self._runner.run(window, None), 0.0), ["0"], config.vocab_size, context, CPU_DECODE_ROWS
        )

    def segment(self, lane: int, tokens: Sequence[int], start: int, temperature: float) -> Segment:
        """A lane's noise is the same in both models."""
        table = range(lane * self._lane_pages, (lane + 1) * self._lane_pages)
        settings = LaneSettings(temperature=temperature, key=lane) if start == 0 else None
        pages = table if start == 0 else ()
        fields = {"sampled": len(tokens), "pages": pages, "settings": settings, "wants_alternatives": True}
        return Segment.chain(lane, tokens, start, table, **fields)

    def run(self, segments: Sequence[Segment]) -> Sequence[SegmentOutput]:
        return self._runner.run(Window(0, segments), None).answers

    def read(self, lane: int, text: Sequence[int], temperature: float) -> list[Distribution]:
        """What it expects after each token."""
        found = []
        for start in range(0, len(text), CPU_DECODE_ROWS):
            (answer,) = self.run([self.segment(lane, text[start : start + CPU_DECODE_ROWS], start, temperature)])
            for row, (token, confidence) in enumerate(zip(answer.tokens, answer.confidences, strict=True)):
                own = slice(row * NUM_ALTERNATIVES, (row + 1) * NUM_ALTERNATIVES)
                tokens = [token, *answer.alternatives[own]]
                found.append(Distribution(tokens, [confidence, *answer.alternative_confidences[own]]))
        return found


def record(
    settings: Settings, prompts: Sequence[list[int]], max_tokens: int, temperature: float, stop_token: int | None
) -> Recording:
    assert settings.speculation.draft_model
    context = max(map(len, prompts)) + max_tokens
    with contextlib.closing(Host(settings, None)) as host:
        draft_model = Checkpoint(settings.speculation.draft_model, host.cache_dir)
        target = _Model(host, host.checkpoint, settings, len(prompts), context)
        drafter = _Model(host, draft_model, settings, len(prompts), context)
        turns = [
            Turn(prompt, [target.read(lane, prompt, temperature)[-1].tokens[0]]) for lane, prompt in enumerate(prompts)
        ]
        for _ in range(max_tokens - 1):
            segments = [
                target.segment(lane, reply[-1:], len(prompt) + len(reply) - 1, temperature)
                for lane, (prompt, reply) in enumerate(turns)
                if reply[-1] != stop_token
            ]
            for segment, answer in zip(segments, target.run(segments) if segments else (), strict=True):
                turns[segment.lane].reply.append(answer.tokens[0])

        distributions = []
        for lane, (prompt, reply) in enumerate(turns):
            by_length = enumerate(drafter.read(lane, [*prompt, *reply[:-1]], temperature), 1)
            distributions.append({length: each for length, each in by_length if length >= len(prompt)})
    return Recording(turns, distributions, target.costs, drafter.costs)
