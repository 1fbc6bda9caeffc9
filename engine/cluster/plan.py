"""Which layers each stage gets, and how big the KV pool is."""

import itertools
from collections.abc import Sequence

from engine.errors import SettingsError
from engine.settings import Settings
from engine.stage.assignment import Assignment
from engine.window import pages_for
from models.config import ModelConfig
from models.kernels.storage import STORAGE
from models.limits import PAGE_SIZE

FULL_CONTEXTS = 4  # By default the pool holds this many sequences of the longest length,
MEMORY_SHARE = 1 / 8  # within this share of each stage's memory.


def split_layers(config: ModelConfig, settings: Settings) -> list[range]:
    layers, stages = config.num_hidden_layers, settings.stages
    if stages > layers:
        raise SettingsError(f"{settings.model} has {layers} layers, too few for {stages} stages")
    # The last stage also has the head, so the odd layers go to the first ones.
    counts = settings.split or [layers // stages + (stage < layers % stages) for stage in range(stages)]
    if sum(counts) != layers:
        raise SettingsError(f"--split adds up to {sum(counts)} layers, and {settings.model} has {layers}")
    return [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(counts)])]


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


def plan(
    config: ModelConfig, settings: Settings, memories: Sequence[int], mtp: str, drafter: ModelConfig | None
) -> list[Assignment]:
    """`memories` has each stage's bytes, and `mtp` the identity of the head to load."""
    split, dtype, context = (
        split_layers(config, settings),
        storage_dtype(config, settings),
        longest_context(config, settings),
    )
    values = [len(layers) * _kv_values(config) for layers in split]  # Kept for each slot.
    if mtp:
        values[-1] += _kv_values(config) + config.hidden_size
    sizes = [count * STORAGE[dtype].itemsize for count in values]
    if drafter:
        sizes[0] += drafter.num_hidden_layers * _kv_values(drafter) * STORAGE[storage_dtype(drafter, settings)].itemsize
    if settings.kv_cache_gib:
        if settings.kv_cache_gib * 2**30 > min(memories):
            raise SettingsError(f"--kv-cache-gib is more than the {min(memories) / 2**30:.1f} GiB that a stage has")
        pages = int(settings.kv_cache_gib * 2**30 / (max(sizes) * PAGE_SIZE))
    else:
        pages = min(
            int(memory * MEMORY_SHARE / (size * PAGE_SIZE)) for memory, size in zip(memories, sizes, strict=True)
        )
        pages = min(pages, min(FULL_CONTEXTS, settings.max_batch) * pages_for(context))
    if pages < pages_for(settings.max_context or 1):
        held = f"the KV pool holds {pages * PAGE_SIZE} tokens"
        raise SettingsError(f"{held}, too few for a context of {context}; raise --kv-cache-gib or lower --max-context")
    context = min(context, pages * PAGE_SIZE)
    pages = min(pages, settings.max_batch * pages_for(context))  # More could never be used.
    return [
        Assignment(layers, dtype, pages, settings.max_batch, context, mtp if layers is split[-1] else "")
        for layers in split
    ]


def _kv_values(config: ModelConfig) -> int:
    return 2 * config.num_key_value_heads * config.head_dim
