"""The heads that others have published for the models that we serve, to name to a user who has none."""

import re
from typing import NamedTuple

from models.config import ModelConfig

UNCHECKED = "see its card"
# A model's layers, hidden size and vocabulary.
GLM_FLASH = 47, 2048, 154880
GLM_4 = 92, 5120, 151552
GLM_5 = 78, 6144, 154880
GLM_5_FLASH = 45, 4096, 154880
MINIMAX_M2 = 62, 3072, 200064
MINIMAX_M3 = 60, 6144, 200064


class KnownHead(NamedTuple):
    model: str
    shape: tuple[int, int, int]
    location: str
    kind: str
    licence: str

    def __str__(self) -> str:
        return f"{self.model} has a published {self.kind} head: --draft-head {self.location} (licence: {self.licence})"


# Of models with one shape, the newest is first.
KNOWN_HEADS = (
    KnownHead("GLM-4.7-Flash", GLM_FLASH, "thoughtworks/GLM-4.7-Flash-Eagle3", "EAGLE-3", "Apache-2.0"),
    KnownHead("GLM-4.7", GLM_4, "thoughtworks/GLM-4.7-FP8-Eagle3", "EAGLE-3", UNCHECKED),
    KnownHead("GLM-5.3", GLM_5, "incoai/GLM-5.3-DFlash2", "DFlash 2", "CC BY-NC-ND 4.0"),
    KnownHead("GLM-5.3-Flash", GLM_5_FLASH, "canada-quant/GLM-5.3-Flash-DFlash2-G", "DFlash 2", "Apache-2.0"),
    KnownHead("MiniMax-M2.7", MINIMAX_M2, "nvidia/MiniMax-M2.7-DFlash", "DFlash", "for evaluation only"),
    KnownHead("MiniMax-M2.5", MINIMAX_M2, "thoughtworks/MiniMax-M2.5-Eagle3", "EAGLE-3", UNCHECKED),
    KnownHead("MiniMax-M2.1", MINIMAX_M2, "togethercomputer/Aurora-Spec-Minimax-M2.1", "EAGLE-3", UNCHECKED),
    KnownHead("MiniMax-M3.1", MINIMAX_M3, "incoai/MiniMax-M3.1-Flash-DFlash2", "DFlash 2", "Apache-2.0"),
    KnownHead("MiniMax-M3", MINIMAX_M3, "nvidia/MiniMax-M3-DSpark", "DSpark", UNCHECKED),
)
VERSION = re.compile(r"(?:glm-?|minimax-?m)(\d+(?:\.\d+)?)", re.IGNORECASE)


def known_head(name: str, config: ModelConfig) -> KnownHead | None:
    """Versions of a model share a shape, so only its name tells them apart. If that has none, the newest is meant."""
    shape = config.num_hidden_layers, config.hidden_size, config.vocab_size
    versions = VERSION.findall(name)[-1:]
    fitting = (head for head in KNOWN_HEADS if head.shape == shape and versions in ([], VERSION.findall(head.model)))
    return next(fitting, None)
