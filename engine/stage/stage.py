"""Loads a run of layers, compiles every bucket, and runs windows."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from engine.stage import step
from engine.stage.assignment import Assignment
from engine.stage.batching import LaneBook, Row, pack
from engine.stage.host import Host
from engine.stage.step import Cache, Model
from engine.window import BUCKETS, Answer, Reply, Segment, Window
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Progress
from models.checkpoint.loader import load
from models.errors import ModelError
from models.kernels.attention import Pool
from models.kernels.sampling import Sampled
from models.kernels.storage import STORAGE
from models.limits import PAGE_SIZE
from models.trunk import Trunk


class Stage:
    def __init__(self, host: Host, checkpoint: Checkpoint, assignment: Assignment, progress: Progress) -> None:
        self._host, self.assignment, self.config = host, assignment, checkpoint.config
        model = _load_model(host, checkpoint, assignment, progress)
        self.first, self.last, self._has_head = model.trunk.first, model.trunk.last, model.mtp is not None
        # Walking the modules on every call would cost more than a small model's whole step.
        self._leaves, self._structure = jax.tree.flatten(model)
        self._book = LaneBook(assignment, self.config.vocab_size)
        self._cache = self._empty_cache()
        self._due: dict[int, tuple[int, int]] = {}  # The position and token that each lane must go on with.
        self._compile(progress)

    def forward(self, window: Window, x: np.ndarray | None) -> tuple[np.ndarray, float]:
        """Any stage but the last: the activations for the next, and the seconds that they took."""
        with self._host.turn():
            start = time.perf_counter()
            y, _ = self._run(window, self._book.read(window), x)
            return np.asarray(y)[: window.rows], time.perf_counter() - start

    def reply(self, window: Window, x: np.ndarray | None, seconds: Sequence[float] = ()) -> Reply:
        """The last stage. `seconds` is the compute of those before it."""
        with self._host.turn():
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

    def _run(self, window: Window, rows: list[list[Row]], x: np.ndarray | None) -> tuple[jax.Array, Sampled]:
        for source, target in zip(window.move_sources, window.move_targets, strict=True):
            self._cache = self._move(self._cache, np.int32(source), np.int32(target))
        spans = zip(window.segments, _spans([*map(len, rows)]), strict=True)
        wanted = [row for segment, span in spans for row in range(span.stop - segment.sampled, span.stop)]
        batch = pack([row for segment in rows for row in segment], wanted)
        bucket = len(batch) - 1
        if x is not None and len(x) < bucket:
            x = np.concatenate([x, np.zeros((bucket - len(x), x.shape[1]), np.float32)])
        self._cache, y, sampled = self._steps[bucket](self._leaves, self._cache, self._book.tables, batch, x)
        return y, sampled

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
        self._cache, *results = self._drafts[len(padded)](self._leaves, self._cache, self._book.tables, batch, padded)
        chains = zip(starts, *jax.device_get(results), strict=False)
        return {row.lane: (ids[sure > 0].tolist(), sure[sure > 0].tolist()) for row, ids, sure in chains}

    def _compile(self, progress: Progress) -> None:
        """Ahead of time, so that a shape that was not compiled is an error and never a pause."""

        def start(function: Callable[..., Any], bucket: int, operand: np.ndarray | None) -> Future[Any]:
            def flat(leaves: list[jax.Array], *arguments: Any) -> Any:
                return function(jax.tree.unflatten(self._structure, leaves), *arguments, self._host.library)

            arguments = self._leaves, self._cache, self._book.tables, pack([Row(0, 0, 0, 1, ())] * bucket, ()), operand
            return threads.submit(jax.jit(flat, donate_argnums=1).lower(*arguments).compile)

        steps, drafts = {}, {}
        with ThreadPoolExecutor(2) as threads:
            for done, bucket in enumerate(BUCKETS):
                progress("compiling", done, len(BUCKETS) + 1)
                x = None if self.first else np.zeros((bucket, self.config.hidden_size), np.float32)
                steps[bucket] = start(step.step, bucket, x)
                if self._has_head and (not done or BUCKETS[done - 1] < self.assignment.lanes):
                    drafts[bucket] = start(step.draft, bucket, np.zeros(bucket, np.float32))
            self._move = jax.jit(step.move, donate_argnums=0).lower(self._cache, np.int32(0), np.int32(0)).compile()
        self._steps, self._drafts = ({bucket: job.result() for bucket, job in jobs.items()} for jobs in (steps, drafts))
        progress("compiling", 1, 1)

    def _empty_cache(self) -> Cache:
        config, assignment, storage = self.config, self.assignment, STORAGE[self.assignment.dtype]
        heads = config.num_key_value_heads, config.head_dim, storage
        cache = Cache(Pool.empty(len(assignment.layers), assignment.pages, *heads))
        pages = assignment.pages + assignment.lanes * self._has_head
        if self.last:
            cache = cache._replace(history=jnp.zeros(pages * PAGE_SIZE, jnp.int32))
        if self._has_head:
            states = jnp.zeros((pages * PAGE_SIZE, config.hidden_size), storage)
            cache = cache._replace(mtp_pool=Pool.empty(1, pages, *heads), states=states)
        return cache


def _load_model(host: Host, checkpoint: Checkpoint, assignment: Assignment, progress: Progress) -> Model:
    head, wanted = host.head, bool(assignment.mtp)
    if wanted and (head is None or head.identity != assignment.mtp):
        raise ModelError("its MTP head is missing, or is not stage 0's; give every host the same --mtp-head")
    loading = assignment.dtype, host.library, progress
    trunk = load(lambda weights: Trunk(weights, checkpoint.config, assignment.layers, wanted), checkpoint, *loading)
    return Model(trunk, *head.load(*loading)) if head and wanted else Model(trunk)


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
