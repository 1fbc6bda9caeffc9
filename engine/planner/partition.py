"""Which layers each stage gets, and how big the KV pool is: the fastest split that fits."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from engine.config.settings import Settings
from engine.errors import SettingsError
from engine.planner.sizes import Size, Sizes
from engine.stage.assignment import Assignment
from engine.stage.hardware.capabilities import Capabilities
from engine.window import (
    ACCELERATOR_DECODE_ROWS,
    CPU_DECODE_ROWS,
    CPU_WINDOW_ROWS,
    HEAD_SCRATCH_SLOTS,
    PREFILL_BUCKETS,
    pages_for,
)
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import Head
from models.checkpoint.load_config import LoadConfig
from models.config import KvShape, ModelConfig
from models.kernels.interface import slot_bytes
from models.kernels.select import EMULATOR, layouts_for
from models.limits import PAGE_SIZE
from models.sharding import Shard

FULL_CONTEXTS = 4  # On a CPU the pool holds by default this many sequences of the longest length,
MEMORY_SHARE = 1 / 8  # within this share of the memory. On an accelerator it takes all that is left.
USEFUL_CONTEXT = 32768  # The pool takes more than its share to hold this,
SHORTEST_CONTEXT = 4096  # and a model fits only with room for this.
# Of each device: the runtime, and a step's temporaries.
RESERVE = {"cpu": 400 << 20, EMULATOR: 400 << 20, "gpu": 2 << 30, "tpu": 2 << 30}
LARGEST_FRAME = 48 << 20
# The floats that sampling takes for each row and token of the vocabulary. RESERVE covers them for CPU_DECODE_ROWS.
CUDA_SAMPLER_FLOATS = 3
REFERENCE_SAMPLER_FLOATS = 8


def check_split(config: ModelConfig, settings: Settings) -> None:
    layers = config.num_hidden_layers
    stages = settings.stages
    if stages > layers:
        raise SettingsError(f"{settings.model} has {layers} layers, too few for {stages} stages")
    if settings.split and sum(settings.split) != layers:
        raise SettingsError(f"--split adds up to {sum(settings.split)} layers, and {settings.model} has {layers}")


def longest_context(config: ModelConfig, settings: Settings) -> int:
    most = config.max_position_embeddings
    if settings.max_context and settings.max_context > most:
        raise SettingsError(f"--max-context {settings.max_context} is past the {most} positions of {settings.model}")
    return settings.max_context or most


def storage_dtype(config: ModelConfig, settings: Settings) -> str:
    """`auto` never rounds: float16 weights do not fit in bfloat16."""
    if settings.dtype != "auto":
        return settings.dtype
    return "bfloat16" if config.dtype == "bfloat16" else "float32"


@dataclasses.dataclass(frozen=True)
class Load:
    """What a run of layers asks of each of a stage's devices."""

    size: Size
    in_ram: int  # Of its experts' bytes.
    slot: int  # Bytes kept for each token of context.
    capabilities: Capabilities
    scratch: int = 0  # Bytes for the KV of a head's own drafts.

    @property
    def weights(self) -> int:
        return self.size.held - self.in_ram

    @property
    def spare(self) -> int:
        """Bytes left for the pool."""
        return self.capabilities.memory - RESERVE[self.capabilities.platform] - self.weights - self.scratch

    def shortfall(self, tokens: int) -> int:
        """Bytes that it lacks for a context of so many tokens, on the device and in RAM."""
        on_device = max(tokens * self.slot - self.spare, 0)
        usable_ram = max(self.capabilities.ram - RESERVE["cpu"], 0)
        return on_device + max(self.in_ram - usable_ram, 0)

    def seconds(self, touched: float, context: int = 0) -> float:
        """To read what a window needs: this share of the experts, and the KV of so many tokens."""
        on_device = self.size.dense + touched * (self.size.experts - self.in_ram) + context * self.slot
        seconds = on_device / self.capabilities.bandwidth
        if self.in_ram:
            seconds += touched * self.in_ram / self.capabilities.ram_bandwidth
        return seconds


@dataclasses.dataclass(frozen=True)
class Plan:
    assignments: list[Assignment]
    loads: list[Load]

    @property
    def split(self) -> list[int]:
        return [len(assignment.layers) for assignment in self.assignments]

    def lines(self) -> list[str]:
        """One for each stage."""
        lines = []
        for stage, (own, load) in enumerate(zip(self.assignments, self.loads, strict=True)):
            weights = gib(own.devices * load.weights)
            kv = gib(own.devices * own.pages * PAGE_SIZE * load.slot)
            memory = f"weights {weights} + KV {kv} of {gib(own.devices * load.capabilities.memory)}"
            in_ram = f", experts in RAM {gib(own.devices * load.in_ram)}" if load.in_ram else ""
            place = f"layers {own.layers[0]}-{own.layers[-1]} on {own.devices} {load.capabilities.platform.upper()}"
            lines.append(f"stage {stage}: {place}, download {load.size.download / 1e9:.2f} GB, {memory}{in_ram}")
        return lines


def gib(size: float) -> str:
    decimals = 1 if size >= 10 << 30 else 2
    return f"{size / 2**30:.{decimals}f} GiB"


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
        self._model = model
        self._config = model.config
        self._settings = settings
        self._head = head
        self._boundaries = tuple(boundaries or (head.boundaries if head else ()))
        self._draft_model = draft_model
        self._dtype = storage_dtype(model.config, settings)
        self._context = longest_context(model.config, settings)
        self._sums: dict[tuple[str, int], tuple[Sizes, list[Size]]] = {}

    def plan(self, stages: Sequence[Capabilities], preferred: Sequence[int] = ()) -> Plan:
        """`preferred` is a split to keep if it still fits."""
        stages = [self._usable(stage, capabilities) for stage, capabilities in enumerate(stages)]
        least = self._settings.max_context or min(SHORTEST_CONTEXT, self._context)
        split = self._choose_split(stages, preferred, least)
        loads = self._loads(stages, split)
        self._require_fit(loads, least)
        return Plan(self._assignments(loads, split), loads)

    def _choose_split(self, stages: Sequence[Capabilities], preferred: Sequence[int], least: int) -> list[int]:
        depth = self._config.num_hidden_layers
        if self._settings.split:
            return list(self._settings.split)
        if len(stages) == 1:
            return [depth]
        applies = len(preferred) == len(stages) and sum(preferred) == depth
        if applies and not any(load.shortfall(least) for load in self._loads(stages, preferred)):
            return list(preferred)
        return self._fastest(stages, least)

    def _require_fit(self, loads: Sequence[Load], least: int) -> None:
        shortfalls = [load.shortfall(least) * load.capabilities.devices for load in loads]
        if not any(shortfalls):
            return
        needs = sum((load.size.held + least * load.slot) * load.capabilities.devices for load in loads)
        where = ", ".join(f"stage {stage} by {gib(lack)}" for stage, lack in enumerate(shortfalls) if lack)
        which = "--split" if self._settings.split else "the best split"
        raise SettingsError(
            f"{self._settings.model} does not fit: with a context of {least} it takes {gib(needs)}, and "
            f"{which} is short on {where}; "
            "add memory or a stage, or use --quantize, --cpu-experts or --kv-dtype int8"
        )

    def _usable(self, stage: int, capabilities: Capabilities) -> Capabilities:
        devices = self._settings.tensor_parallel or capabilities.devices
        if devices > capabilities.devices or devices % capabilities.hosts:
            has = f"{capabilities.devices}"
            if capabilities.hosts > 1:
                has += f" devices on {capabilities.hosts} hosts"
            raise SettingsError(f"--tensor-parallel {devices} cannot be made from stage {stage}, which has {has}")
        if capabilities.cpu_experts and not self._config.has_experts(self._config.num_hidden_layers - 1):
            raise SettingsError(f"stage {stage} has --cpu-experts, and {self._settings.model} has no experts")
        return dataclasses.replace(capabilities, devices=devices)

    def _loads(self, stages: Sequence[Capabilities], split: Sequence[int]) -> list[Load]:
        return [self._load(capabilities, layers) for capabilities, layers in zip(stages, _ranges(split), strict=True)]

    def _load(self, capabilities: Capabilities, layers: range) -> Load:
        config = self._config
        first = layers.start == 0
        last = layers.stop == self._config.num_hidden_layers
        shard = Shard(0, capabilities.devices)
        kind = (capabilities.platform, capabilities.devices)
        if kind not in self._sums:
            load_config = LoadConfig(layouts_for(capabilities.platform, self._dtype), self._settings.quantize, shard)
            sizes = Sizes(config, self._model.expected, load_config, self._head, self._boundaries)
            self._sums[kind] = sizes, list(itertools.accumulate(sizes.layers, initial=Size()))
        sizes, sums = self._sums[kind]
        size = sums[layers.stop] - sums[layers.start] + sizes.ends(first, last)
        routed = next((index for index in layers if config.has_experts(index)), layers.stop)
        in_ram = sums[min(routed + capabilities.cpu_experts, layers.stop)].experts - sums[routed].experts
        slot = len(layers) * self._slot_bytes(config, shard, capabilities)
        scratch = 0
        if last and self._head:
            head = self._head
            kv_dtype = self._dtype if self._settings.kv_dtype == "auto" else self._settings.kv_dtype
            layer_slot = _slot_bytes(capabilities.platform, self._dtype, head.config.kv_shape(shard), kv_dtype)
            head_slot = head.layer_count * layer_slot + head.state_size * (2 if self._dtype == "bfloat16" else 4)
            slot += head_slot
            scratch = self._settings.max_batch * HEAD_SCRATCH_SLOTS * head_slot
        if first and self._draft_model:
            size += self._draft_model_size
            slot += self._draft_model.config.num_hidden_layers * self._slot_bytes(
                self._draft_model.config, Shard(), capabilities
            )
        return Load(size, in_ram, slot, capabilities, scratch)

    @functools.cached_property
    def _draft_model_size(self) -> Size:
        assert self._draft_model
        config = self._draft_model.config
        load_config = LoadConfig(layouts_for("cpu", storage_dtype(config, self._settings)), self._settings.quantize)
        sizes = Sizes(config, self._draft_model.expected, load_config)
        return sum(sizes.layers, sizes.ends(first=True, last=True)).resting()

    def _slot_bytes(self, config: ModelConfig, shard: Shard, capabilities: Capabilities) -> int:
        dtype = storage_dtype(config, self._settings) if self._settings.kv_dtype == "auto" else self._settings.kv_dtype
        return _slot_bytes(capabilities.platform, storage_dtype(config, self._settings), config.kv_shape(shard), dtype)

    def _fastest(self, stages: Sequence[Capabilities], least: int) -> list[int]:
        """Minimises a trip's compute plus its slowest stage's, which sets the pace when windows overlap.

        It looks for room for a useful context, then for less. If nothing fits, it gives the split that is least short.
        """
        depth = self._config.num_hidden_layers
        top_k, experts = self._config.routing
        seconds, room, short = np.full((3, len(stages), depth + 1, depth + 1), np.inf)  # By stage, start and end.
        for stage, capabilities in enumerate(stages):
            for layers in _possible_runs(stage, len(stages), depth):
                load = self._load(capabilities, layers)
                at = (stage, layers.start, layers.stop)
                seconds[at] = load.seconds(top_k / experts)
                short[at] = load.shortfall(least) * capabilities.devices
                room[at] = -1 if short[at] else load.spare / load.slot
        tokens = max(min(USEFUL_CONTEXT, self._context), least)
        while tokens > least and np.isinf(_cheapest(np.where(room >= tokens, seconds, np.inf))[0]):
            tokens = max(tokens // 2, least)
        seconds = np.where(room >= tokens, seconds, np.inf)
        best = np.inf
        best_split = _cheapest(short**2)[1]
        bound = np.inf
        costs = seconds * (
            1 + 1e-6 * seconds
        )  # Squares, too small to outweigh anything, make like stages share evenly.
        while True:
            total, split = _cheapest(np.where(seconds < bound, costs, np.inf))
            if np.isinf(total):
                return best_split
            slowest = max(seconds[stage, run.start, run.stop] for stage, run in enumerate(_ranges(split)))
            if total + slowest < best:
                best = total + slowest
                best_split = split
            bound = slowest

    def _assignments(self, loads: Sequence[Load], split: Sequence[int]) -> list[Assignment]:
        settings = self._settings
        context = self._context
        rows = self._window_rows(loads)
        decode_rows = self._decode_rows(loads, rows)
        pages = self._most_pages(loads, decode_rows)
        on_cpu = [load for load in loads if load.capabilities.platform in ("cpu", EMULATOR)]
        if settings.kv_cache_gib:
            page = _page_bytes(loads)
            asked = int(settings.kv_cache_gib * 2**30 / page)
            if asked > pages:
                raise SettingsError(f"--kv-cache-gib is more than the {gib(pages * page)} that the weights leave")
            pages = asked
        elif on_cpu:
            share = min(int(load.capabilities.memory * MEMORY_SHARE / (load.slot * PAGE_SIZE)) for load in on_cpu)
            share = max(share, pages_for(settings.max_context or min(USEFUL_CONTEXT, context)))
            pages = min(pages, share, FULL_CONTEXTS * pages_for(context))
        if pages < pages_for(settings.max_context or 1):
            held = f"the KV pool holds {pages * PAGE_SIZE} tokens"
            raise SettingsError(
                f"{held}, too few for a context of {context}; raise --kv-cache-gib or lower --max-context"
            )
        context = min(context, pages * PAGE_SIZE)
        pages = min(pages, settings.max_batch * pages_for(context))  # More could never be used.
        return [
            Assignment(
                layers=layers,
                dtype=self._dtype,
                pages=pages,
                lanes=settings.max_batch,
                max_context=context,
                head=self._head.identity if self._head and (self._boundaries or load is loads[-1]) else "",
                boundaries=self._boundaries,
                quantize=settings.quantize,
                kv_dtype=settings.kv_dtype,
                residual_dtype=settings.residual_dtype,
                devices=load.capabilities.devices,
                rows=rows,
                decode_rows=decode_rows,
            )
            for layers, load in zip(_ranges(split), loads, strict=True)
        ]

    def _window_rows(self, loads: Sequence[Load]) -> int:
        """Only matrix units gain from a wider window, and the activations must fit in a frame."""
        if any(load.capabilities.platform == "cpu" for load in loads):
            return CPU_WINDOW_ROWS
        fitting = [rows for rows in PREFILL_BUCKETS if rows * self._row_bytes <= LARGEST_FRAME]
        return max(fitting, default=CPU_WINDOW_ROWS)

    @property
    def _row_bytes(self) -> int:
        """At most: the residual stream in float32, and any running sum as `codec.RowFormat` writes it."""
        hidden = self._config.hidden_size
        if not self._boundaries:
            return 4 * hidden
        width = self._head.config.hidden_size if self._head else len(self._boundaries) * hidden
        return 4 * hidden + width * (4 if self._dtype == "float32" else 1 if self._head else 2)

    def _decode_rows(self, loads: Sequence[Load], rows: int) -> int:
        """The sampler's scratch for more rows may shrink the pool, but not below the context or a size asked for."""
        if rows < ACCELERATOR_DECODE_ROWS:
            return CPU_DECODE_ROWS
        needed = pages_for(self._context)
        if self._settings.kv_cache_gib:
            needed = int(self._settings.kv_cache_gib * 2**30 / _page_bytes(loads))
        needed = min(needed, self._most_pages(loads, CPU_DECODE_ROWS))
        if self._most_pages(loads, ACCELERATOR_DECODE_ROWS) < needed:
            return CPU_DECODE_ROWS
        return ACCELERATOR_DECODE_ROWS

    def _most_pages(self, loads: Sequence[Load], decode_rows: int) -> int:
        on_cuda = loads[-1].capabilities.platform in ("gpu", EMULATOR) and self._dtype == "bfloat16"
        floats = CUDA_SAMPLER_FLOATS if on_cuda else REFERENCE_SAMPLER_FLOATS
        spares = [load.spare for load in loads]
        spares[-1] -= (decode_rows - CPU_DECODE_ROWS) * self._config.vocab_size * floats * 4
        return min(spare // (load.slot * PAGE_SIZE) for spare, load in zip(spares, loads, strict=True))


def _page_bytes(loads: Sequence[Load]) -> int:
    """On the stage where a page is largest, over all its devices."""
    return max(load.slot * load.capabilities.devices for load in loads) * PAGE_SIZE


@functools.cache
def _slot_bytes(platform: str, dtype: str, shape: KvShape, kv_dtype: str) -> int:
    return slot_bytes(layouts_for(platform, dtype), shape, kv_dtype)


def _possible_runs(stage: int, stages: int, depth: int) -> Iterator[range]:
    starts = range(stage, depth) if stage else [0]
    for start in starts:
        ends = [depth] if stage == stages - 1 else range(start + 1, depth)
        for end in ends:
            yield range(start, end)


def _ranges(split: Sequence[int]) -> list[range]:
    return [range(start, end) for start, end in itertools.pairwise([0, *itertools.accumulate(split)])]


def _cheapest(costs: np.ndarray) -> tuple[float, list[int]]:
    """The split with the least sum of costs[stage, start, end], and that sum."""
    totals = costs[0, 0]
    choices = []
    for stage in costs[1:]:
        choices.append((totals[:, None] + stage).argmin(axis=0))
        totals = (totals[:, None] + stage).min(axis=0)
    ends = [len(totals) - 1]
    for starts in reversed(choices):
        ends.insert(0, int(starts[ends[0]]))
    return float(totals[-1]), np.diff([0, *ends]).tolist()
