"""How much of each NVIDIA card a stage takes. JAX claims one block at its start, as a fraction of the card's total."""

import logging
import math
import os
from collections.abc import Sequence

from engine.errors import SettingsError
from engine.stage.hardware import cards
from models.kernels.cuda import driver

log = logging.getLogger(__name__)

FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
USERS_FRACTIONS = {FRACTION, "XLA_CLIENT_MEM_FRACTION"}
OUTSIDE_JAX = 1 << 30  # Of a stage's memory on each card: its context, the kernels' code, graphs and NCCL.
LEFT_FREE = 0.02  # Of a card, for a desktop that opens another window.
LEAST_INSIDE_JAX = 1 << 29  # Enough to time the card, after which the plan can say what it lacks.
WORTH_SAYING = 1 << 30


def claim(memory_gib: float | None, stages: int, gpus: Sequence[int] | None = None, used: int | None = None) -> None:
    """Must come before JAX first looks for devices. So many `stages` share the cards, and inherit the setting.

    JAX will see only `gpus`, of which the stage uses the first so many. None is all.
    """
    if USERS_FRACTIONS & os.environ.keys() or cards.are_hidden() or not cards.has_plugin():
        return
    try:
        memories = driver.card_memories()
    except (OSError, driver.DriverError):  # There is no card to be had, and `find_devices` says why if one is wanted.
        return
    seen = [ordinal for ordinal in range(len(memories)) if gpus is None or ordinal in gpus]
    least = stages * (OUTSIDE_JAX + LEAST_INSIDE_JAX)
    bound = memory_gib * 2**30 / len(seen) if memory_gib and seen else math.inf
    if bound < least:
        needs = f"{len(seen) * least / 2**30:g} GiB"
        raise SettingsError(f"--memory-gib {memory_gib:g}: before any weight, the runtime needs {needs} of the cards")
    fractions = []
    for ordinal in seen[:used]:
        free, total = memories[ordinal]
        state = f"card {ordinal} has {free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
        usable = min(free - LEFT_FREE * total, bound)
        if usable < least:
            other = "leave it out of CUDA_VISIBLE_DEVICES" if len(seen) > 1 else "give --device cpu"
            raise SettingsError(f"{state}; close the programs that use it, or {other}")
        if total - free > OUTSIDE_JAX + WORTH_SAYING:
            log.info("%s", state)
        fractions.append((usable / stages - OUTSIDE_JAX) / total)
    if fractions:
        os.environ[FRACTION] = f"{min(fractions):.6f}"
