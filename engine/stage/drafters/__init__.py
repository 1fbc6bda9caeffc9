"""The kinds of head that draft on the last stage. A new kind is one file here, and one entry of `KINDS`."""

from collections.abc import Callable
from typing import Any

from engine.stage.drafters.autoregressive import AutoregressiveDrafter
from engine.stage.drafters.block import BlockDrafter
from engine.stage.drafters.interface import Drafter
from engine.stage.drafters.scoring import ScoringDrafter
from models.heads.dflash import DFlashHead
from models.heads.eagle3 import Eagle3Head
from models.heads.mtp import MtpHead
from models.heads.scoring import ScoringHead

KINDS: dict[type, Callable[[Any], Drafter]] = {
    MtpHead: AutoregressiveDrafter,
    Eagle3Head: AutoregressiveDrafter,
    DFlashHead: BlockDrafter,
    ScoringHead: ScoringDrafter,
}


def drafter_for(head: object) -> Drafter:
    """`head` is what a source of heads builds."""
    return KINDS[type(head)](head)
