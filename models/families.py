"""From a `config.json` to its family."""

from typing import Any

from pydantic import ValidationError

from models.config import ModelConfig
from models.errors import ModelError
from models.glm.model import GlmConfig
from models.llama.model import LlamaConfig
from models.minimax.model import MiniMaxConfig

FAMILIES: dict[str, type[ModelConfig]] = {"glm4_moe": GlmConfig, "minimax_m2": MiniMaxConfig, "llama": LlamaConfig}


def parse_config(fields: dict[str, Any], origin: str) -> ModelConfig:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ModelError(f"{origin}: model_type {model_type!r} is not supported; use one of {', '.join(FAMILIES)}")
    if fields.get("quantization_config"):
        raise ModelError(f"{origin}: quantised checkpoints are not supported; use a bfloat16 copy")
    try:
        return FAMILIES[model_type].model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        found = "" if isinstance(fault["input"], dict) else f", not {fault['input']!r}"
        raise ModelError(f"{origin}: {field + ': ' if field else ''}{fault['msg']}{found}") from None
    except TypeError as error:
        raise ModelError(f"{origin}: malformed rope settings ({error})") from None
