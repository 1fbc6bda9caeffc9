"""How much of each NVIDIA card a stage takes. JAX claims one block at its start, as a fraction of the card's total."""

import logging
import os

from engine.stage.hardware import cards
from models.kernels.cuda import driver

log = logging.getLogger(__name__)

FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
USERS_FRACTIONS = {FRACTION, "XLA_CLIENT_MEM_FRACTION"}
OUTSIDE_JAX = 1 << 30  # Of a stage's memory on each card: its context, the kernels' code, graphs and NCCL.
LEFT_FREE = 0.02  # Of a card, for a desktop that opens another window.
LEAST_FRACTION = 0.001  # The plan then says what the card lacks.
WORTH_SAYING = 1 << 30


def claim(memory_gib: float | None, stages: int) -> None:
    """Must come before JAX first looks for devices. So many `stages` share the cards, and inherit the setting."""
    if USERS_FRACTIONS & os.environ.keys() or cards.are_hidden():
        return
    try:
        memories = driver.card_memories()
    except (OSError, driver.DriverError):  # There is no card to be had, and `find_devices` says why if one is wanted.
        return
    fractions = []
    for ordinal, (free, total) in enumerate(memories):
        usable = free - LEFT_FREE * total
        if memory_gib:
            usable = min(usable, memory_gib * 2**30 / len(memories))
        if total - free > OUTSIDE_JAX + WORTH_SAYING:
            log.info("card %d has %.1f of %.1f GiB free", ordinal, free / 2**30, total / 2**30)
        fractions.append((usable / stages - OUTSIDE_JAX) / total)
    os.environ[FRACTION] = f"{max(min(fractions, default=0), LEAST_FRACTION):.6f}"
