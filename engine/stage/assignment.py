import dataclasses

from engine.window import CPU_DECODE_ROWS, CPU_WINDOW_ROWS, records_for


@dataclasses.dataclass(frozen=True)
class Assignment:
    """All that stage 0 decides about a stage."""

    layers: range
    dtype: str
    pages: int
    lanes: int
    max_context: int
    head: str = ""  # The identity of the draft head, on each stage that loads any of it.
    boundaries: tuple[int, ...] = ()  # Whose states go to the head; or, with no head, back to stage 0 for training one.
    quantize: str = "none"
    kv_dtype: str = "auto"
    devices: int = 1
    rows: int = CPU_WINDOW_ROWS  # Of the widest window.
    decode_rows: int = CPU_DECODE_ROWS  # The most rows that one window may sample.
    cpu_experts: int = 0  # The layers whose experts stay in RAM, on a host that leaves that to stage 0.
    streamed_prompt: int = 0  # If not 0, a prompt of so many new tokens has those experts brought to the card.
    residual_dtype: str = "float32"
    states: int = 0  # Of recurrent layers, if the model has any: at least two for each lane.

    @property
    def records(self) -> int:
        return records_for(self.decode_rows) if self.states else 0

    @property
    def pool_dtype(self) -> str:
        return self.dtype if self.kv_dtype == "auto" else self.kv_dtype
