"""Which layers each stage gets: of the splits that fit, the one that serves a typical request soonest."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np

from engine.activations import encoded_size, is_worth_compressing, link_dtype, sum_dtype_of, typical_row_bytes
from engine.config.settings import Settings, flag
from engine.errors import SettingsError
from engine.planner import streaming
from engine.planner.estimate import Estimate, Speed, Workload
from engine.planner.load import LEAST_STATES, Loads, StageLoad, cpu_window_rows, gib, residual_dtype, storage_dtype
from engine.planner.pool import USEFUL_CONTEXT, size_pool
from engine.planner.search import Table, best_split, least_sum, nearest_split, possible_runs
from engine.stage.assignment import Assignment
from engine.stage.hardware.capabilities import Capabilities
from engine.stage.packed_window import ROW_COLUMNS
from engine.window import ACCELERATOR_DECODE_ROWS, CPU_DECODE_ROWS, CPU_WINDOW_ROWS, PREFILL_BUCKETS, STREAMING_BUCKET
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import Head
from models.config import ModelConfig
from models.limits import PAGE_SIZE
from transport.emulator import Link

log = logging.getLogger(__name__)

SHORTEST_CONTEXT = 4096  # A model fits only with room for this.
LARGEST_FRAME = 48 << 20
EVENNESS = 1e-3  # The weight of the stages' unevenness: enough to decide between splits that are as fast.
WORTH_MOVING = 1.25  # A kept split is reported when it is so many times slower than the best.
WORTH_ROUNDING = 1.25  # `compact` is suggested when a first token would come so many times as soon,
NOTICED_SECONDS = 1.0  # and takes longer than this.

Runs = dict[tuple[int, int, int], StageLoad]  # By stage, first layer and end.


def check_split(config: ModelConfig, settings: Settings) -> None:
    layers = config.num_hidden_layers
    stages = settings.stages
    if stages > layers:
        raise SettingsError(f"{settings.model} has {layers} layers, too few for {stages} stages")
    if settings.split and sum(settings.split) != layers:
        raise SettingsError(f"--split adds up to {sum(settings.split)} layers, and {settings.model} has {layers}")
    cuts = config.cuts()
    if stages >= len(cuts):
        raise SettingsError(
            f"a stage of {settings.model} must start with one of its {len(cuts) - 1} indexing layers, "
            f"which are too few for {stages} stages"
        )
    for start in itertools.accumulate(settings.split or ()):
        if start not in cuts:
            nearest = ",".join(map(str, nearest_split(settings.split or (), cuts)))
            raise SettingsError(
                f"--split starts a stage with layer {start}, which attends to the positions that an earlier layer "
                f"selects; the nearest that does not is --split {nearest}"
            )


def check_workload(settings: Settings) -> None:
    given = sorted(name for name in settings.model_fields_set if name.startswith("typical_"))
    if given and settings.stages == 1 and (settings.device == "cpu" or settings.cpu_experts != "auto"):
        raise SettingsError(f"{flag(given[0])} is for choosing a split, and there is only one stage")


def longest_context(config: ModelConfig, settings: Settings) -> int:
    most = config.max_position_embeddings
    if settings.max_context and settings.max_context > most:
        raise SettingsError(f"--max-context {settings.max_context} is past the {most} positions of {settings.model}")
    return settings.max_context or most


@dataclasses.dataclass(frozen=True)
class Plan:
    assignments: list[Assignment]
    loads: list[StageLoad]
    estimate: Estimate
    compact_row_bytes: int  # On a link, with `--wire-dtype compact`.

    @property
    def split(self) -> list[int]:
        return [len(assignment.layers) for assignment in self.assignments]

    @functools.cached_property
    def speed(self) -> Speed:
        return self.estimate.speed(self.loads)

    @property
    def seconds(self) -> float:
        """Predicted for a typical request. One planner's plans compare by it, whatever their stages."""
        return self.speed.request

    def lines(self) -> list[str]:
        """One for each stage."""
        lines = []
        for stage, (own, load) in enumerate(zip(self.assignments, self.loads, strict=True)):
            weights = gib(own.devices * load.weights)
            kv = gib(own.devices * own.pages * PAGE_SIZE * load.slot)
            memory = f"weights {weights} + KV {kv} of {gib(own.devices * load.capabilities.memory)}"
            if load.state:
                states = gib(own.devices * own.states * load.state)
                memory += f", {own.states} states {states} for {own.lanes} requests at once"
            if load.in_ram:
                memory += f", experts in RAM {gib(own.devices * load.in_ram)} from {load.cpu_experts} layers"
            if own.streamed_prompt:
                memory += f", streamed for prompts of {own.streamed_prompt:,} tokens or more"
            place = f"layers {own.layers[0]}-{own.layers[-1]} on {own.devices} {load.capabilities.platform.upper()}"
            lines.append(f"stage {stage}: {place}, download {load.size.download / 1e9:.2f} GB, {memory}")
        return lines

    def link_cost(self) -> str:
        row_bytes = self.estimate.row_bytes
        cost = (
            f"links: a row takes about {row_bytes / 1000:.1f} kB, or {self.compact_row_bytes / 1000:.1f} kB as compact"
        )
        if rates := [link.mbps for link in self.estimate.links[:-1] if link.mbps]:
            cost += f"; the slowest carries {min(rates) * 1e6 / 8 / row_bytes:,.0f} tokens of a prompt a second"
        return cost

    def link_advice(self) -> Iterator[str]:
        """A line, where a link is the limit and fewer bytes would help."""
        compact = dataclasses.replace(self.estimate, row_bytes=self.compact_row_bytes).speed(self.loads)
        if self.speed.first_token > WORTH_ROUNDING * compact.first_token and self.speed.first_token > NOTICED_SECONDS:
            yield (
                "the link limits prompts: --wire-dtype compact would bring the first token after a prompt of "
                f"{self.estimate.workload.prompt:,} tokens from {self.speed.first_token:.1f} s to "
                f"{compact.first_token:.1f} s; it rounds activations, which changes about 1 token in 100"
            )


class Planner:
    """Reads only the config, and the headers of a GGUF, so a model that cannot fit costs no download."""

    def __init__(
        self,
        model: Checkpoint,
        settings: Settings,
        head: Head | None,
        draft_model: Checkpoint | None = None,
        boundaries: Sequence[int] = (),
    ) -> None:
        """`boundaries` override the head's. With no head, their states go back to stage 0, for training one."""
        self._config = model.config
        self._depth = model.config.num_hidden_layers
        self._settings = settings
        self._head = head
        self._boundaries = tuple(boundaries or (head.boundaries if head else ()))
        self._loads = Loads(model, settings, head, draft_model, self._boundaries)
        self._dtype = storage_dtype(model.config, settings)
        self._residual_dtype = residual_dtype(model.config, settings)
        self._context = longest_context(model.config, settings)
        self._workload = Workload(
            prompt=min(settings.typical_context, self._context),
            reply=min(settings.typical_reply, self._context),
            concurrency=settings.typical_concurrency,
        )
        self._rooms = self._rooms_to_try()
        self._reviewed: set[tuple[int, ...]] = set()

    def plan(self, stages: Sequence[Capabilities], preferred: Sequence[int] = (), links: Sequence[Link] = ()) -> Plan:
        """`preferred` is a split to keep if it still fits.

        `links` has one for each stage: to the next, and from the last back to stage 0. By default they cost nothing.
        """
        stages = [self._usable(stage, capabilities) for stage, capabilities in enumerate(stages)]
        estimate = self._estimate(stages, links)
        streamed_rows = self._window_rows(stages, widths=(*PREFILL_BUCKETS, STREAMING_BUCKET))
        may_stream = _decodes_widely(stages, streamed_rows)
        stages = [self._streaming_if_it_pays(stage, streamed_rows if may_stream else 0) for stage in stages]
        split = self._choose_split(stages, preferred, estimate)
        loads = self._placed(stages, split)
        if any(load.shortfall(self._rooms[-1]) for load in loads) and any(load.fetched for load in loads):
            # Slow prompts are better than no model.
            stages = [dataclasses.replace(stage, copy_bandwidth=0.0) for stage in stages]
            split = self._choose_split(stages, preferred, estimate)
            loads = self._placed(stages, split)
        self._require_fit(loads)
        if any(load.fetched for load in loads):
            estimate = dataclasses.replace(estimate, rows=streamed_rows, streams=True)
        return Plan(self._assignments(loads, split, estimate.rows), loads, estimate, self._row_bytes("compact", links))

    def _streaming_if_it_pays(self, stage: Capabilities, rows: int) -> Capabilities:
        """It takes the CUDA kernels, and a window that is wider than any of decoding."""
        if stage.copy_bandwidth and self._dtype == "bfloat16" and rows > ACCELERATOR_DECODE_ROWS:
            all_in_ram = dataclasses.replace(stage, cpu_experts=self._depth, auto_experts=False)
            if streaming.pays([self._loads.of(all_in_ram, range(self._depth), 0)], rows, self._config.routing):
                return stage
        return dataclasses.replace(stage, copy_bandwidth=0.0)

    def _rooms_to_try(self) -> list[int]:
        """The tokens that the pool should hold, best first. A model fits if there is room for the last."""
        least = self._settings.max_context or min(SHORTEST_CONTEXT, self._context)
        rooms = [max(min(USEFUL_CONTEXT, self._context), least)]
        while rooms[-1] > least:
            rooms.append(max(rooms[-1] // 2, least))
        prompt, reply, concurrency = self._workload
        requests = min(concurrency, self._settings.max_batch)
        while requests:
            rooms.append(max(requests * min(prompt + reply, self._context), least))
            requests = requests * 3 // 4
        return sorted(set(rooms), reverse=True)

    def _usable(self, stage: int, capabilities: Capabilities) -> Capabilities:
        devices = self._settings.tensor_parallel or capabilities.devices
        if devices > capabilities.devices or devices % capabilities.hosts:
            has = f"{capabilities.devices}"
            if capabilities.hosts > 1:
                has += f" devices on {capabilities.hosts} hosts"
            raise SettingsError(f"--tensor-parallel {devices} cannot be made from stage {stage}, which has {has}")
        if not any(map(self._config.has_experts, range(self._depth))):
            if capabilities.cpu_experts:
                raise SettingsError(f"stage {stage} has --cpu-experts, and {self._settings.model} has no experts")
            capabilities = dataclasses.replace(capabilities, auto_experts=False)
        return dataclasses.replace(capabilities, devices=devices)

    def _estimate(self, stages: Sequence[Capabilities], links: Sequence[Link]) -> Estimate:
        if links and len(stages) > 1 and len(links) != len(stages):
            raise ValueError(f"{len(stages)} stages have as many links, and not {len(links)}")
        cores = [stage.cores for stage in stages]
        rows = self._window_rows(stages)
        return Estimate(
            routing=self._config.routing,
            workload=self._workload,
            links=(links or [Link()] * len(stages)) if len(stages) > 1 else [],
            stages_on_cores=[cores.count(own) if own else 1 for own in cores],
            row_bytes=self._row_bytes(link_dtype(self._settings.wire_dtype, self._residual_dtype), links),
            rows=rows,
            decode_rows=ACCELERATOR_DECODE_ROWS if _decodes_widely(stages, rows) else CPU_DECODE_ROWS,
        )

    def _choose_split(self, stages: Sequence[Capabilities], preferred: Sequence[int], estimate: Estimate) -> list[int]:
        if self._settings.split:
            return list(self._settings.split)
        if len(stages) == 1:
            return [self._depth]
        applies = len(preferred) == len(stages) and sum(preferred) == self._depth
        applies = applies and set(itertools.accumulate(preferred)) <= set(self._config.cuts())
        if applies and not any(load.shortfall(self._rooms[-1]) for load in self._placed(stages, preferred)):
            self._review(stages, preferred, estimate)
            return list(preferred)
        return self._fastest(stages, estimate)

    def _review(self, stages: Sequence[Capabilities], kept: Sequence[int], estimate: Estimate) -> None:
        """Moving a layer is a download, so it is for the user to ask for. Each split is reviewed once."""
        if tuple(kept) in self._reviewed:
            return
        self._reviewed.add(tuple(kept))
        best = self._fastest(stages, estimate)
        ratio = estimate.speed(self._placed(stages, kept)).request / estimate.speed(self._placed(stages, best)).request
        if ratio > WORTH_MOVING:
            faster = ",".join(map(str, best))
            log.warning("keeping the last split, though --split %s should be %.1f times as fast", faster, ratio)

    def _placed(self, stages: Sequence[Capabilities], split: Sequence[int]) -> list[StageLoad]:
        """With as much room for the pool as `--cpu-experts auto` can make."""
        for tokens in self._rooms:
            loads = [self._loads.of(own, layers, tokens) for own, layers in zip(stages, _ranges(split), strict=True)]
            if not any(load.shortfall(tokens) for load in loads):
                break
        return loads

    def _require_fit(self, loads: Sequence[StageLoad]) -> None:
        least = self._rooms[-1]
        shortfalls = []
        for stage, load in enumerate(loads):
            devices = load.capabilities.devices
            if on_device := load.shortfall(least) - load.ram_shortfall:
                shortfalls.append(f"stage {stage} by {gib(on_device * devices)}")
            if load.ram_shortfall:
                shortfalls.append(f"stage {stage}'s RAM by {gib(load.ram_shortfall * devices)}")
        if not shortfalls:
            return
        needs = sum(
            (load.size.held + least * load.slot + LEAST_STATES * load.state) * load.capabilities.devices
            for load in loads
        )
        which = "--split" if self._settings.split else "the best split"
        raise SettingsError(
            f"{self._settings.model} does not fit: with a context of {least} it takes {gib(needs)}, and "
            f"{which} is short on {', '.join(shortfalls)}; "
            f"add memory or a stage{''.join(f', or use {saving}' for saving in self._unused_savings(loads))}"
        )

    def _unused_savings(self, loads: Sequence[StageLoad]) -> Iterator[str]:
        if self._settings.quantize != "int4":
            yield "--quantize" if self._settings.quantize == "none" else "--quantize int4"
        accelerators = [load.capabilities for load in loads if load.capabilities.platform != "cpu"]
        has_experts = any(map(self._config.has_experts, range(self._depth)))
        if has_experts and not all(own.auto_experts for own in accelerators):
            yield "--cpu-experts auto"
        if self._settings.kv_dtype != "int8":
            yield "--kv-dtype int8"

    def _fastest(self, stages: Sequence[Capabilities], estimate: Estimate) -> list[int]:
        """Among the splits with the best of `_rooms` that any has. If none fits, the one that is least short."""
        if self._settings.kv_cache_gib and (split := self._fastest_with_pool(stages, estimate)):
            return split
        runs: Runs = {}
        for tokens in self._rooms:
            if not runs or any(stage.auto_experts for stage in stages):
                runs = self._runs(stages, tokens)
            short = self._table(len(stages), columns=1)
            for place, load in runs.items():
                short[place] = float(load.shortfall(tokens) * load.capabilities.devices) ** 2
            if least_sum(short) == 0:
                return self._search({place: load for place, load in runs.items() if not short[place]}, estimate)
        return best_split(short, short, lambda sums, _: sums[:, 0])

    def _fastest_with_pool(self, stages: Sequence[Capabilities], estimate: Estimate) -> list[int] | None:
        """`--kv-cache-gib` is the pool of the stage with the most KV, so the split decides how many tokens it holds.

        The search supposes that this stage has an even share of the KV, and then ever larger ones.
        """
        asked = (self._settings.kv_cache_gib or 0) * 2**30
        least = self._rooms[-1]
        runs = self._runs(stages, least)

        def holds(load: StageLoad, largest_slot: float) -> bool:
            tokens = int(asked / max(largest_slot, load.stage_slot, 1))
            return not load.shortfall(max(tokens, least))

        layer_slot = min(self._loads.of(own, range(self._depth), least).stage_slot for own in stages) / self._depth
        for most_layers in range(math.ceil(self._depth / len(stages)), self._depth):
            fitting = {place: load for place, load in runs.items() if holds(load, most_layers * layer_slot)}
            possible = self._table(len(stages), columns=1)
            for place in fitting:
                possible[place] = 0
            if least_sum(possible) == 0:
                split = self._search(fitting, estimate)
                loads = [runs[stage, layers.start, layers.stop] for stage, layers in enumerate(_ranges(split))]
                largest_slot = max(load.stage_slot for load in loads)
                if all(holds(load, largest_slot) for load in loads):
                    return split
        return None

    def _search(self, runs: Runs, estimate: Estimate) -> list[int]:
        steps = functools.cache(estimate.steps)  # Most runs of one length are alike.
        seconds = self._table(len(estimate.stages_on_cores), columns=len(estimate.windows))
        for place, load in runs.items():
            seconds[place] = steps(load)

        def cost(sums: np.ndarray, slowest: np.ndarray) -> np.ndarray:
            unevenness: np.ndarray = np.sqrt(sums[:, -1])
            return estimate.request_seconds(sums[:, :-1], slowest) + EVENNESS * unevenness

        with_squares = np.concatenate([seconds, seconds[..., -1:] ** 2], axis=-1)
        return best_split(with_squares, seconds * np.reshape(estimate.stages_on_cores, (-1, 1, 1, 1)), cost)

    def _runs(self, stages: Sequence[Capabilities], tokens: int) -> Runs:
        return {
            (stage, layers.start, layers.stop): self._loads.of(capabilities, layers, tokens)
            for stage, capabilities in enumerate(stages)
            for layers in possible_runs(stage, len(stages), self._config.cuts())
        }

    def _table(self, stages: int, columns: int) -> Table:
        return np.full((stages, self._depth + 1, self._depth + 1, columns), np.inf)

    def _assignments(self, loads: Sequence[StageLoad], split: Sequence[int], rows: int) -> list[Assignment]:
        settings = self._settings
        pool = size_pool(self._config, settings, loads, self._context, rows)
        streamed_prompt = streaming.shortest_streamed(loads, rows, self._config.routing)
        return [
            Assignment(
                layers=layers,
                dtype=self._dtype,
                pages=pool.pages,
                lanes=pool.lanes,
                states=pool.states,
                max_context=pool.max_context,
                head=self._head.identity if self._head and (self._boundaries or load is loads[-1]) else "",
                boundaries=self._boundaries,
                quantize=settings.quantize,
                kv_dtype=settings.kv_dtype,
                residual_dtype=self._residual_dtype,
                devices=load.capabilities.devices,
                rows=rows,
                decode_rows=pool.decode_rows,
                cpu_experts=load.cpu_experts,
                streamed_prompt=streamed_prompt if load.fetched else 0,
            )
            for layers, load in zip(_ranges(split), loads, strict=True)
        ]

    def _window_rows(self, stages: Sequence[Capabilities], widths: Sequence[int] = PREFILL_BUCKETS) -> int:
        """As many as pay, so long as the activations fit in a frame."""
        if any(stage.platform == "cpu" for stage in stages):
            widths = [rows for rows in widths if rows <= cpu_window_rows(self._config)]
        sum_dtype = sum_dtype_of(self._dtype, has_head=self._head is not None, link_dtype="lossless")
        row_bytes = 4 * max(self._config.residual_size, self._settings.link_row_width or 0)
        if self._config.streams > 1 and link_dtype(self._settings.wire_dtype, self._residual_dtype) != "lossless":
            row_bytes //= 2  # As floats, so few of its rows would fit that each expert would get only a handful.
        row_bytes += encoded_size(1, self._running_sum_width, sum_dtype)
        return max((rows for rows in widths if rows * row_bytes <= LARGEST_FRAME), default=CPU_WINDOW_ROWS)

    def _row_bytes(self, dtype: str, links: Sequence[Link]) -> int:
        """Typical of a row on a link, as `WorkCoder` writes it."""
        compressed = is_worth_compressing(links)
        sum_dtype = sum_dtype_of(self._dtype, has_head=self._head is not None, link_dtype=dtype)
        residual = typical_row_bytes(self._settings.link_row_width or self._config.residual_size, dtype, compressed)
        return 4 * ROW_COLUMNS + residual + typical_row_bytes(self._running_sum_width, sum_dtype, compressed)

    @property
    def _running_sum_width(self) -> int:
        if not self._boundaries:
            return 0
        return self._head.config.hidden_size if self._head else len(self._boundaries) * self._config.hidden_size


def _decodes_widely(stages: Sequence[Capabilities], rows: int) -> bool:
    return rows >= ACCELERATOR_DECODE_ROWS and all(stage.platform != "cpu" for stage in stages)


def _ranges(split: Sequence[int]) -> list[range]:
    return [range(start, end) for start, end in itertools.pairwise([0, *itertools.accumulate(split)])]
