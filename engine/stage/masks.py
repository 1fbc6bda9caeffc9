"""The last stage's table of grammar masks, which stage 0 fills and rows refer to."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from engine.stage.packed_window import MASK, MalformedWindowError, PackedWindow, require
from engine.window import MAX_MASKS
from models.limits import mask_words


class StageMasks:
    def __init__(self, vocabulary: int, to_device: Callable[[Any], Any]) -> None:
        self._words = mask_words(vocabulary)
        self._to_device = to_device
        self._forbidden: dict[int, np.ndarray] = {}
        self._none: dict[int, Any] = {}  # By rows. Most windows forbid nothing, and should pay for no transfer.

    def read(self, window: PackedWindow) -> None:
        """Takes in the window's new entries."""
        if not window.masks:
            return
        size = 4 * self._words
        for place, deflated in zip(window.mask_places.tolist(), window.masks, strict=True):
            try:
                mask = zlib.decompressobj().decompress(deflated, size + 1)
            except zlib.error:
                raise MalformedWindowError("a mask cannot be inflated") from None
            require(0 < place <= MAX_MASKS, "a mask has no place")
            require(len(mask) == size, "a mask has the wrong size")
            self._forbidden[place] = ~np.frombuffer(mask, "<i4")

    def forbidden(self, window: PackedWindow, rows: int) -> Any:
        """For each sampled row, and as padding up to `rows`."""
        places = window.rows[:, MASK].tolist()
        if not any(places):
            if rows not in self._none:
                self._none[rows] = self._to_device(np.zeros((rows, self._words), np.int32))
            return self._none[rows]
        forbidden = np.zeros((rows, self._words), np.int32)
        for row, index in enumerate(window.sampled.tolist()):
            place = places[index]
            if place:
                require(place in self._forbidden, "a row's mask is unknown")
                forbidden[row] = self._forbidden[place]
        return forbidden
