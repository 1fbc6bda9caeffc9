import dataclasses


@dataclasses.dataclass(frozen=True)
class Assignment:
    """All that stage 0 decides about a stage."""

    layers: range
    dtype: str
    pages: int
    lanes: int
    max_context: int
    mtp: str = ""  # The identity of the head that the last stage loads, if any.
