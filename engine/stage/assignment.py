import dataclasses

from engine.window import MAX_ROWS


@dataclasses.dataclass(frozen=True)
class Assignment:
    """All that stage 0 decides about a stage."""

    layers: range
    dtype: str
    pages: int
    lanes: int
    max_context: int
    mtp: str = ""  # The identity of the head that the last stage loads, if any.
    quantize: str = "none"
    kv_dtype: str = "auto"
    devices: int = 1
    rows: int = MAX_ROWS  # Of the widest window.

    @property
    def pool_dtype(self) -> str:
        return self.dtype if self.kv_dtype == "auto" else self.kv_dtype
