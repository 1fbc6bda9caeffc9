"""What a run of layers asks of a stage's memory. Only the config is read, and the headers of a GGUF."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence

from engine.config.settings import Settings
from engine.planner.attention import AttentionCost, attended_features
from engine.planner.sizes import Size, Sizes
from engine.stage.caches import bytes_per_line, bytes_per_slot
from engine.stage.hardware.capabilities import Capabilities
from engine.window import (
    ACCELERATOR_DECODE_ROWS,
    CPU_DECODE_ROWS,
    CPU_PREFILL_BUCKETS,
    CPU_WINDOW_ROWS,
    DRAFT_MODEL_ROWS,
    HEAD_SCRATCH_SLOTS,
    PREFILL_BUCKETS,
    records_for,
)
from models.cache import KV, CacheSpec
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import Head
from models.checkpoint.load_config import LoadConfig
from models.config import ModelConfig
from models.kernels.select import EMULATOR, layouts_for
from models.sharding import Shard

# Of each device: the runtime, and a step's temporaries. A card's has `card_memory.OUTSIDE_JAX` in it.
RESERVE = {"cpu": 400 << 20, EMULATOR: 400 << 20, "gpu": 2 << 30, "tpu": 2 << 30}
RAM_RESERVE = 2 << 30  # Beside experts in RAM, which are pinned and so cannot be swapped out.
NOTHING = Size()
ROWS_FOR_EACH_EXPERT = 24
SMALL_MIXTURE = 1 << 14  # Experts times their inputs. Fewer stay in a CPU's cache from one window to the next.
ATTENDED_BYTES = 8  # That a card keeps within a step for each feature of a query, or of what it attends to.
RESERVED_FOR_ATTENTION = 512 << 20  # Of `RESERVE`. Only GLM-5's 64 latent heads take more.
PICK_FLOATS = 4  # Times the hidden size: what a CPU keeps for each of a row's experts within a step.
DELTA_PASSES = 4  # The products for each value of a state: to recall, to read, to decay and to update.
STATES_FOR_EACH_LANE = 3  # Its own, and its two newest.
MOST_STATES_FOR_EACH_LANE = 4  # With the one at its prompt's end.
LEAST_STATES = 2 * STATES_FOR_EACH_LANE  # A model fits only with room for these.


def storage_dtype(config: ModelConfig, settings: Settings) -> str:
    """`auto` never rounds: float16 weights do not fit in bfloat16."""
    if settings.dtype != "auto":
        return settings.dtype
    return "bfloat16" if config.dtype == "bfloat16" else "float32"


def residual_dtype(config: ModelConfig, settings: Settings) -> str:
    return storage_dtype(config, settings) if settings.residual_dtype == "auto" else settings.residual_dtype


def draft_model_states(config: ModelConfig, lanes: int) -> int:
    return LEAST_STATES + 2 * lanes if config.delta_shape(Shard()) else 0


def cpu_window_rows(config: ModelConfig) -> int:
    """An expert is read and unpacked once for all its rows, and so should have a good many."""
    top_k, experts = config.routing
    if experts * config.hidden_size < SMALL_MIXTURE:
        return CPU_WINDOW_ROWS
    widths = CPU_WINDOW_ROWS, *CPU_PREFILL_BUCKETS
    return next((rows for rows in widths if rows * top_k >= ROWS_FOR_EACH_EXPERT * experts), widths[-1])


@dataclasses.dataclass(frozen=True)
class StageLoad:
    """What a run of layers asks of each of a stage's devices."""

    size: Size
    slot: int  # Bytes kept for each token of context.
    attention: AttentionCost
    capabilities: Capabilities
    layers: int = 0
    output: Size = NOTHING  # The part of `size` that only sampled rows need.
    head: Size = NOTHING  # The draft head, which `size` counts as idle.
    scratch: int = 0  # Bytes for the KV of a head's own drafts, and for the temporaries of a wide window.
    cpu_experts: int = 0  # The layers whose experts are in RAM,
    in_ram: int = 0  # and those experts' bytes.
    fetched: int = 0  # The room for one layer of them on the device, if prompts stream them.
    state: int = 0  # Bytes of one recurrent state. `scratch` has `LEAST_STATES` of them, and the records.
    delta_products: int = 0  # That the recurrent layers take for one row.

    @property
    def weights(self) -> int:
        return self.size.held - self.in_ram

    @property
    def stage_slot(self) -> int:
        """Bytes for each token of context, on all of the stage's devices."""
        return self.slot * self.capabilities.devices

    @property
    def spare(self) -> int:
        """Bytes left for the pool."""
        taken = self.weights + self.scratch + self.fetched
        return self.capabilities.memory - RESERVE[self.capabilities.platform] - taken

    def shortfall(self, tokens: int) -> int:
        """Bytes that it lacks for a context of so many tokens, on the device and in RAM."""
        return max(tokens * self.slot - self.spare, 0) + self.ram_shortfall

    @property
    def ram_shortfall(self) -> int:
        usable_ram = max(self.capabilities.ram - RAM_RESERVE, 0)
        return max(self.in_ram - usable_ram, 0)


class ModelParts:
    """A model's parts, as one kind of stage holds them."""

    def __init__(self, sizes: Sizes, slots: Sequence[int], kv_slot: int, head_slot: int, draft_model_slot: int) -> None:
        """`slots` has each layer's bytes for a token, of which attention's KV takes `kv_slot`."""
        self.sizes = sizes
        self.slots_before = list(itertools.accumulate(slots, initial=0))
        self.head_slot = head_slot
        self.draft_model_slot = draft_model_slot
        self.before = list(itertools.accumulate(sizes.layers, initial=Size()))  # The sum of the layers before each.
        self.experts_before = [size.experts for size in self.before]
        self.largest_experts = max(size.experts for size in sizes.layers)
        shard = sizes.load_config.shard
        self.recurrent_before = list(itertools.accumulate(map(sizes.config.is_recurrent, range(len(slots))), initial=0))
        shape = sizes.config.delta_shape(shard)
        caches = shape.caches(range(1)) if shape else []
        kernels = sizes.load_config.kernels
        # Of one recurrent layer.
        self.state = bytes_per_line(caches, kernels, "state")
        self.record = bytes_per_line(caches, kernels, "record")
        self.delta_products = DELTA_PASSES * shape.heads * shape.key_size * shape.value_size if shape else 0
        self.attended_features = attended_features(sizes.config, shard)
        self.attention = functools.cache(lambda layers: AttentionCost.of(sizes.config, shard, layers, kv_slot))


class Loads:
    def __init__(
        self,
        model: Checkpoint,
        settings: Settings,
        head: Head | None,
        draft_model: Checkpoint | None,
        boundaries: Sequence[int],
    ) -> None:
        self._model = model
        self._config = model.config
        self._settings = settings
        self._head = head
        self._draft_model = draft_model
        self._boundaries = boundaries
        self._dtype = storage_dtype(model.config, settings)
        self._routed = [index for index in range(self._config.num_hidden_layers) if self._config.has_experts(index)]
        self._parts = functools.cache(self._measure)

    def of(self, capabilities: Capabilities, layers: range, tokens: int) -> StageLoad:
        """A stage with `--cpu-experts auto` leaves room for a context of so many tokens, if it can."""
        parts = self._parts(capabilities.platform, capabilities.devices)
        load = self._on_device(parts, capabilities, layers)
        routed = self._routed[bisect.bisect_left(self._routed, layers.start) :]
        routed = routed[: bisect.bisect_left(routed, layers.stop)]

        def in_ram(count: int) -> int:
            return parts.experts_before[routed[count - 1] + 1] - parts.experts_before[layers.start] if count else 0

        def fetched(count: int) -> int:
            return parts.largest_experts if count and capabilities.copy_bandwidth else 0

        count = min(capabilities.cpu_experts, len(routed))
        if capabilities.auto_experts:
            asked = (self._settings.kv_cache_gib or 0) * 2**30 / capabilities.devices
            others = min(self._settings.typical_concurrency, self._settings.max_batch) - 1
            lacking = max(tokens * load.slot, asked) + others * MOST_STATES_FOR_EACH_LANE * load.state - load.spare
            if lacking > 0:
                count = bisect.bisect_left(range(len(routed)), lacking + fetched(1), key=in_ram)
        if not count:
            return load
        return dataclasses.replace(load, cpu_experts=count, in_ram=in_ram(count), fetched=fetched(count))

    def _on_device(self, parts: ModelParts, capabilities: Capabilities, layers: range) -> StageLoad:
        first = layers.start == 0
        last = layers.stop == self._config.num_hidden_layers
        size = parts.before[layers.stop] - parts.before[layers.start]
        if first or last:
            size += parts.sizes.ends(first, last)
        slot = parts.slots_before[layers.stop] - parts.slots_before[layers.start]
        if first and self._draft_model:
            size += self._draft_model_size
            slot += parts.draft_model_slot
        load = StageLoad(size, slot, parts.attention(layers), capabilities, len(layers))
        if capabilities.platform == "cpu":
            picks = (cpu_window_rows(self._config) - CPU_WINDOW_ROWS) * self._config.routing[0]
            load = dataclasses.replace(load, scratch=picks * PICK_FLOATS * 4 * self._config.hidden_size)
        if capabilities.platform == "gpu":
            attending = PREFILL_BUCKETS[-1] * parts.attended_features * ATTENDED_BYTES
            load = dataclasses.replace(load, scratch=max(attending - RESERVED_FOR_ATTENTION, 0))
        if recurrent := parts.recurrent_before[layers.stop] - parts.recurrent_before[layers.start]:
            records = records_for(CPU_DECODE_ROWS if capabilities.platform == "cpu" else ACCELERATOR_DECODE_ROWS)
            load = dataclasses.replace(
                load,
                scratch=load.scratch + recurrent * (LEAST_STATES * parts.state + records * parts.record),
                state=recurrent * parts.state,
                delta_products=recurrent * parts.delta_products,
            )
        if first and self._draft_model:
            load = dataclasses.replace(load, scratch=load.scratch + self._draft_model_recurrent)
        if not last:
            return load
        return dataclasses.replace(
            load,
            slot=slot + parts.head_slot,
            output=parts.sizes.output,
            head=parts.sizes.draft_head,
            scratch=load.scratch + self._settings.max_batch * HEAD_SCRATCH_SLOTS * parts.head_slot,
        )

    def _measure(self, platform: str, devices: int) -> ModelParts:
        shard = Shard(0, devices)
        load_config = LoadConfig(layouts_for(platform, self._dtype), self._settings.quantize, shard)
        draft_model_slot = 0
        if self._draft_model:
            config = self._draft_model.config
            caches = config.caches(range(config.num_hidden_layers), Shard())
            draft_model_slot = self._slot(platform, storage_dtype(config, self._settings), caches)
        by_layer = [self._config.caches(range(n, n + 1), shard) for n in range(self._config.num_hidden_layers)]
        return ModelParts(
            Sizes(self._config, self._model.expected, load_config, self._head, self._boundaries),
            slots=[self._slot(platform, self._dtype, own) for own in by_layer],
            kv_slot=self._slot(platform, self._dtype, [CacheSpec(KV, self._config.kv_shape(shard))]),
            head_slot=self._slot(platform, self._dtype, self._head.caches(shard)) if self._head else 0,
            draft_model_slot=draft_model_slot,
        )

    def _slot(self, platform: str, dtype: str, caches: Sequence[CacheSpec]) -> int:
        return bytes_per_slot(caches, layouts_for(platform, dtype), self._settings.kv_dtype)

    @functools.cached_property
    def _draft_model_recurrent(self) -> int:
        """The bytes of its states and records."""
        assert self._draft_model
        config = self._draft_model.config
        caches = config.caches(range(config.num_hidden_layers), Shard())
        kernels = layouts_for("cpu", storage_dtype(config, self._settings))
        counts = {
            "state": draft_model_states(config, self._settings.max_batch),
            "record": records_for(DRAFT_MODEL_ROWS),
        }
        return sum(count * bytes_per_line(caches, kernels, kind) for kind, count in counts.items())

    @functools.cached_property
    def _draft_model_size(self) -> Size:
        assert self._draft_model
        config = self._draft_model.config
        load_config = LoadConfig(layouts_for("cpu", storage_dtype(config, self._settings)), self._settings.quantize)
        sizes = Sizes(config, self._draft_model.expected, load_config)
        return sum(sizes.layers, sizes.ends(first=True, last=True)).resting()


def gib(size: float) -> str:
    decimals = 1 if size >= 10 << 30 else 2
    return f"{size / 2**30:.{decimals}f} GiB"
