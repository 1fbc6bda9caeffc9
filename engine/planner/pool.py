"""How big the KV pool is once the layers are placed, and how many rows a window may sample."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from engine.config.settings import Settings
from engine.errors import SettingsError
from engine.planner.load import (
    LEAST_STATES,
    MOST_STATES_FOR_EACH_LANE,
    STATES_FOR_EACH_LANE,
    StageLoad,
    gib,
    storage_dtype,
)
from engine.window import ACCELERATOR_DECODE_ROWS, CPU_DECODE_ROWS, pages_for
from models.config import ModelConfig
from models.kernels.select import EMULATOR
from models.limits import PAGE_SIZE

FULL_CONTEXTS = 4  # On a CPU the pool holds by default this many sequences of the longest length,
MEMORY_SHARE = 1 / 8  # within this share of the memory. On an accelerator it takes all that is left.
USEFUL_CONTEXT = 32768  # The pool takes more than its share to hold this.
STATES_SHARE = 1 / 2  # Of the memory that a useful context leaves, the most that further states take.
# The floats that sampling takes for each row and token of the vocabulary. RESERVE covers them for CPU_DECODE_ROWS.
CUDA_SAMPLER_FLOATS = 3
REFERENCE_SAMPLER_FLOATS = 8


class PoolSize(NamedTuple):
    pages: int
    max_context: int
    decode_rows: int
    lanes: int
    states: int


def size_pool(config: ModelConfig, settings: Settings, loads: Sequence[StageLoad], context: int, rows: int) -> PoolSize:
    """`context` is the longest that is wanted, and `rows` the widest window."""
    on_cuda = loads[-1].capabilities.platform in ("gpu", EMULATOR) and storage_dtype(config, settings) == "bfloat16"
    sampler_row = 4 * config.vocab_size * (CUDA_SAMPLER_FLOATS if on_cuda else REFERENCE_SAMPLER_FLOATS)
    page = max(*(load.stage_slot for load in loads), 1) * PAGE_SIZE  # Where it is largest.
    asked = int(settings.kv_cache_gib * 2**30 / page) if settings.kv_cache_gib else None
    useful = max(settings.max_context or min(USEFUL_CONTEXT, context), (asked or 0) * PAGE_SIZE)
    states = _states(loads, pages_for(useful) * PAGE_SIZE, settings.max_batch)
    lanes = min(settings.max_batch, states // STATES_FOR_EACH_LANE) if states else settings.max_batch
    loads = [dataclasses.replace(own, scratch=own.scratch + (states - LEAST_STATES) * own.state) for own in loads]

    decode_rows = CPU_DECODE_ROWS
    pages = _most_pages(loads, sampler=0)
    # The sampler's scratch for more rows may shrink the pool, but not below the context or a size asked for.
    fewer = _most_pages(loads, sampler=(ACCELERATOR_DECODE_ROWS - CPU_DECODE_ROWS) * sampler_row)
    needed = pages_for(context) if asked is None else asked
    on_accelerators = all(load.capabilities.platform != "cpu" for load in loads)
    if on_accelerators and rows >= ACCELERATOR_DECODE_ROWS and fewer >= min(needed, pages):
        decode_rows = ACCELERATOR_DECODE_ROWS
        pages = fewer

    on_cpu = [load for load in loads if load.capabilities.platform in ("cpu", EMULATOR) and load.slot]
    if asked is not None:
        if asked > pages:
            raise SettingsError(f"--kv-cache-gib is more than the {gib(pages * page)} that the weights leave")
        pages = asked
    elif on_cpu:
        share = min(int(load.capabilities.memory * MEMORY_SHARE / (load.slot * PAGE_SIZE)) for load in on_cpu)
        share = max(share, pages_for(settings.max_context or min(USEFUL_CONTEXT, context)))
        pages = min(pages, share, FULL_CONTEXTS * pages_for(context))
    if pages < pages_for(settings.max_context or 1):
        held = f"the KV pool holds {pages * PAGE_SIZE} tokens"
        raise SettingsError(f"{held}, too few for a context of {context}; raise --kv-cache-gib or lower --max-context")
    context = min(context, pages * PAGE_SIZE)
    pages = min(pages, lanes * pages_for(context))  # More could never be used.
    return PoolSize(pages, context, decode_rows, lanes, states)


def _states(loads: Sequence[StageLoad], tokens: int, max_batch: int) -> int:
    """For recurrent layers. Where there is no room for every lane's, fewer requests run at once."""
    counts = []
    for load in loads:
        room = STATES_SHARE * max(load.spare - tokens * load.slot, 0)
        if load.capabilities.platform in ("cpu", EMULATOR):
            room = min(room, MEMORY_SHARE * load.capabilities.memory)
        if load.state:
            counts.append(LEAST_STATES + min(int(room / load.state), MOST_STATES_FOR_EACH_LANE * max_batch))
    return min(counts, default=0)


def _most_pages(loads: Sequence[StageLoad], sampler: int) -> int:
    spares = [load.spare for load in loads]
    spares[-1] -= sampler
    return min(spare // max(load.slot * PAGE_SIZE, 1) for spare, load in zip(spares, loads, strict=True))
