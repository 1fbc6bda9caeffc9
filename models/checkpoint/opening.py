"""Chooses the store that reads a checkpoint's safetensors."""

from collections.abc import Mapping
from typing import Any

from models.checkpoint.files import Files
from models.checkpoint.int4 import Int4Safetensors
from models.checkpoint.nvfp4 import Nvfp4Safetensors
from models.checkpoint.quantization_config import Int4, Scheme, read_quantisation
from models.checkpoint.safetensors import Safetensors


def open_safetensors(files: Files, fields: Mapping[str, Any], origin: str) -> Safetensors:
    """`fields` are those of its `config.json`."""
    return store_for(files, read_quantisation(files, fields, origin))


def store_for(files: Files, scheme: Scheme | None) -> Safetensors:
    if scheme is None:
        return Safetensors(files)
    return Int4Safetensors(files, scheme) if isinstance(scheme, Int4) else Nvfp4Safetensors(files, scheme.fp8_block)
