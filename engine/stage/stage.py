"""Compiles every bucket for a run of loaded layers, and runs windows."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax
import ml_dtypes
import numpy as np

from engine.stage.assignment import Assignment
from engine.stage.batching import LaneBook, Row, pack
from engine.stage.devices import Devices
from engine.stage.machine import caching_on_every_host
from engine.stage.programs import Programs
from engine.stage.step import Model
from engine.window import BUCKETS, PREFILL_BUCKETS, Answer, Reply, Segment, Window
from models.checkpoint.files import Progress
from models.kernels.backend import Backend
from models.kernels.checks import checked
from models.kernels.matrix import Matrix
from models.kernels.sampling import Sampled
from models.sharding import Shard

Turn = Callable[[Window, np.ndarray | None], AbstractContextManager[None]]  # Surrounds each window.


class Stage:
    def __init__(
        self,
        models: Sequence[Model],
        devices: Devices,
        backend: Backend,
        assignment: Assignment,
        turn: Turn,
        progress: Progress,
    ) -> None:
        """`models` has one for each local device."""
        model, self.assignment, self._devices, self._turn = models[0], assignment, devices, turn
        self.config, self.first, self.last = model.trunk.config, model.trunk.first, model.trunk.last
        self._has_head, self._book = model.mtp is not None, LaneBook(assignment, self.config.vocab_size, devices.share)
        self._due: dict[int, tuple[int, int]] = {}  # The position and token that each lane must go on with.
        nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Matrix))
        formats, shape = (
            {node.format for node in nodes if isinstance(node, Matrix)},
            self.config.kv_shape(Shard(0, devices.count)),
        )
        with caching_on_every_host(), jax.default_device(devices.local[0][1]):
            heads = Shard(0, devices.count).heads(
                self.config.num_attention_heads, 1 if shape.latent else self.config.num_key_value_heads
            )[0]
            self.backend = checked(backend, formats, shape, assignment.pool_dtype, heads.length // shape.heads)
            programs = Programs(models, devices, self.backend, assignment)
            self._weights, self.cache = programs.weights, devices.zeros(programs.cache_shapes)
            self._compile(programs, progress)

    def forward(self, window: Window, x: np.ndarray | None) -> tuple[np.ndarray, float]:
        """Any stage but the last: the activations for the next, and the seconds that they took."""
        with self._turn(window, x):
            start = time.perf_counter()
            y, _ = self._run(window, self._book.read(window), x)
            return np.asarray(y)[: window.rows], time.perf_counter() - start

    def reply(self, window: Window, x: np.ndarray | None, seconds: Sequence[float] = ()) -> Reply:
        """The last stage. `seconds` is the compute of those before it."""
        with self._turn(window, x):
            start = time.perf_counter()
            rows = self._book.read(window)
            states, on_device = self._run(window, rows, x)
            sampled = jax.device_get(on_device)
            computed = time.perf_counter()
            spans = _spans([segment.sampled for segment in window.segments])
            chosen = [sampled.tokens[span].tolist() for span in spans]
            drafts = self._draft(window, rows, chosen) if self._has_head else {}
            draft_seconds = time.perf_counter() - computed
        answers = []
        for segment, tokens, span, own in zip(window.segments, chosen, spans, _spans([*map(len, rows)]), strict=True):
            top = span, slice(self._book.top_logprobs[segment.lane])
            tops = sampled.top_tokens[top].ravel().tolist(), sampled.top_logprobs[top].ravel().tolist()
            kept = np.asarray(states)[own].astype(ml_dtypes.bfloat16).tobytes() if segment.wants_states else b""
            scores = sampled.logprobs[span].tolist(), sampled.confidences[span].tolist()
            guesses, confidences = drafts.get(segment.lane, ([], []))
            answers.append(Answer(tokens, *scores, *tops, guesses, confidences, kept))
        return Reply(window.id, answers, [*seconds, computed - start], draft_seconds)

    def time_step(self, window: Window, x: np.ndarray) -> float:
        """The seconds of the compiled step alone, with its inputs already on the device."""
        batch, padded = self._inputs(window, self._book.read(window), x)
        shared = jax.block_until_ready((self._book.tables, *self._devices.share((batch, padded))))
        start = time.perf_counter()
        self.cache, _ = jax.block_until_ready(self._steps[len(batch) - 1](self._weights, self.cache, shared))
        return time.perf_counter() - start

    def _run(self, window: Window, rows: list[list[Row]], x: np.ndarray | None) -> tuple[jax.Array, Sampled]:
        for source, target in zip(window.move_sources, window.move_targets, strict=True):
            self.cache, _ = self._move((), self.cache, (np.int32(source), np.int32(target)))
        batch, x = self._inputs(window, rows, x)
        self.cache, (y, sampled) = self._steps[len(batch) - 1](self._weights, self.cache, (self._book.tables, batch, x))
        return y, sampled

    def _inputs(
        self, window: Window, rows: list[list[Row]], x: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        spans = zip(window.segments, _spans([*map(len, rows)]), strict=True)
        wanted = [row for segment, span in spans for row in range(span.stop - segment.sampled, span.stop)]
        batch = pack([row for segment in rows for row in segment], wanted)
        bucket = len(batch) - 1
        if x is not None and len(x) < bucket:
            x = np.concatenate([x, np.zeros((bucket - len(x), x.shape[1]), np.float32)])
        return batch, x

    def _draft(
        self, window: Window, rows: list[list[Row]], chosen: list[list[int]]
    ) -> dict[int, tuple[list[int], list[float]]]:
        """Each lane's MTP chain and its confidences, from the end of the path that the model accepted."""
        starts, depths, floors = [], [], []
        for segment, own, tokens in zip(window.segments, rows, chosen, strict=True):
            stale = segment.follows and self._due.get(segment.lane) != (segment.positions[0], segment.tokens[0])
            if stale or not tokens:
                continue
            end, token = _accepted_end(segment, tokens)
            self._due[segment.lane] = own[end].position + 1, token
            row, depth = self._book.draft_row(own[end], token, segment.draft_depth)
            if depth > 0 and not (segment.draft_on_reject_only and end == len(own) - 1):
                starts.append(row)
                depths.append(depth)
                floors.append(segment.draft_floor)
        if not starts:
            return {}
        batch = pack(starts, depths)
        padded = np.array(floors + [0] * (len(batch) - 1 - len(floors)), np.float32)
        self.cache, results = self._drafts[len(padded)](self._weights, self.cache, (self._book.tables, batch, padded))
        chains = zip(starts, *jax.device_get(results), strict=False)
        return {row.lane: (ids[sure > 0].tolist(), sure[sure > 0].tolist()) for row, ids, sure in chains}

    def _compile(self, programs: Programs, progress: Progress) -> None:
        """Ahead of time, so that a shape that was not compiled is an error and never a pause."""

        def start(traced: Any) -> Any:
            return threads.submit(self._devices.compile, traced.lower())

        steps, drafts = {}, {}
        buckets = [*BUCKETS, *(bucket for bucket in PREFILL_BUCKETS if bucket <= self.assignment.rows)]
        with ThreadPoolExecutor(2) as threads:
            for done, bucket in enumerate(buckets):
                progress("compiling", done, len(buckets) + 1)
                steps[bucket] = start(programs.step(bucket))
                if self._has_head and bucket in BUCKETS and (not done or BUCKETS[done - 1] < self.assignment.lanes):
                    drafts[bucket] = start(programs.draft(bucket))
            self._move = start(programs.move()).result()
        self._steps, self._drafts = ({bucket: job.result() for bucket, job in jobs.items()} for jobs in (steps, drafts))
        progress("compiling", 1, 1)


def _spans(lengths: Sequence[int]) -> list[slice]:
    spans, start = [], 0
    for length in lengths:
        spans.append(slice(start, start := start + length))
    return spans


def _accepted_end(segment: Segment, tokens: Sequence[int]) -> tuple[int, int]:
    """Walks down from the first sampled row while a child holds the model's token; returns that row and token."""
    first = end = len(segment.tokens) - segment.sampled
    for row in range(first + 1, len(segment.tokens)):
        if segment.parents[row] == end and segment.tokens[row] == tokens[end - first]:
            end = row
    return end, tokens[end - first]
