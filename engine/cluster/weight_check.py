"""Stage 0's check, at each joining, that every stage has loaded the same model, and no copy has holes."""

from collections.abc import Mapping

from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.comparing import (
    Report,
    compare,
    first_difference,
    refusal,
    report_weights,
    warn_of_unread,
    zeros_in,
)
from models.checkpoint.samples import Sample
from transport.stream import LinkError


def check_report(checkpoint: Checkpoint, report: Report) -> dict[str, str]:
    """Holds a worker's report against stage 0's copy. Returns the part that stage 0 cannot read."""
    difference, unread = compare(checkpoint, report)
    if difference:
        raise LinkError(refusal(difference), permanent=True)
    return unread


class Doubts:
    """What stage 0 cannot judge alone: the zeros in its own layers, and a worker's in files that it lacks."""

    def __init__(self, checkpoint: Checkpoint, layers: list[range], unread: Mapping[int, Report]) -> None:
        """`layers` has each stage's, and `unread` what `check_report` returned for each worker."""
        self._layers = layers
        self._unread = {stage: set(report) for stage, report in unread.items()}
        self._zeros = {0: zeros_in(report_weights(checkpoint, layers[0]))}
        self._zeros |= {stage: zeros_in(report) for stage, report in unread.items()}

    def questions_for(self, stage: int) -> list[str]:
        return [key for other, zeros in self._zeros.items() if other != stage for key in zeros]

    def damage_shown_by(self, stage: int, answer: Report) -> tuple[int, str] | None:
        """Takes in a worker's answer. Returns another stage whose zeros that worker lacks, and the cause in words."""
        for other, zeros in self._zeros.items():
            if other != stage:
                if key := first_difference(zeros, answer):
                    damage = f"its {Sample.of(key).name} has a long run of zeros, and stage {stage}'s copy has not"
                    return other, f"{damage}; copy its files again, and restart it"
                self._unread.get(other, set()).difference_update(answer)
        return None

    def warn_of_the_rest(self) -> None:
        for stage, keys in self._unread.items():
            warn_of_unread(keys, self._layers[stage])
