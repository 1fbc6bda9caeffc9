"""Stands in for a desktop on the card, and checks that the engine leaves it alone and keeps within its own bound."""

import ctypes
from typing import Any

from engine.stage.hardware.card_memory import OUTSIDE_JAX
from models.kernels.cuda import driver

DESKTOP_BYTES = 2 << 30


class Desktop:
    def __init__(self) -> None:
        """Before JAX starts. It tops up what other programs use of the first card, until this process ends."""
        free, total = driver.card_memories()[0]
        self._held = max(DESKTOP_BYTES - (total - free), 0)
        self._context = driver.context(0)  # Its memory lasts as long as this.
        self._context.__enter__()
        if self._held:
            driver.ask("cuMemAlloc_v2", ctypes.c_uint64, ctypes.c_size_t(self._held))
        self._free_at_start = driver.card_memories()[0].free

    def entry(self, card: Any) -> dict[str, Any]:
        """While a stage is loaded."""
        free, total = driver.card_memories()[0]
        outside = self._free_at_start - free - card.memory_stats()["bytes_limit"]
        return {
            "total_gib": total / 2**30,
            "used_at_start_gib": (total - self._free_at_start) / 2**30,
            "outside_jax_gib": outside / 2**30,  # Besides the context, which was there at the start.
            "free_gib": free / 2**30,
            "passed": outside <= OUTSIDE_JAX / 2,
        }
