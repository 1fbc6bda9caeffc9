"""The released models' dimensions, with random weights."""

import functools
import math
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np

from models.checkpoint.assumed import Assumed
from models.checkpoint.files import Progress
from models.checkpoint.holding import Shape, is_routed
from models.checkpoint.store import Store
from models.checkpoint.tensor import Tensor
from models.config import ModelConfig
from models.families import parse_config
from models.kernels.checks import random_planes
from models.kernels.formats import FORMATS, NUMBERS, Format

_GLM = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 202752, "moe_intermediate_size": 1536}
RELEASED: dict[str, dict[str, Any]] = {
    "glm-4.7": _GLM
    | {"model_type": "glm4_moe", "num_hidden_layers": 92, "hidden_size": 5120, "vocab_size": 151552}
    | {"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "partial_rotary_factor": 0.5}
    | {"attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 3, "intermediate_size": 12288}
    | {"n_routed_experts": 160, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1},
    "glm-4.7-flash": _GLM
    | {"model_type": "glm4_moe_lite", "num_hidden_layers": 47, "hidden_size": 2048, "vocab_size": 154880}
    | {"num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768, "kv_lora_rank": 512}
    | {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "intermediate_size": 10240}
    | {"n_routed_experts": 64, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8, "num_nextn_predict_layers": 1},
    "minimax-m2.7": {"model_type": "minimax_m2", "num_hidden_layers": 62, "hidden_size": 3072, "vocab_size": 200064}
    | {"num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "rotary_dim": 64, "rope_theta": 5e6}
    | {"num_local_experts": 256, "num_experts_per_tok": 8, "intermediate_size": 1536}
    | {"rms_norm_eps": 1e-6, "max_position_embeddings": 204800},
}


def fields_of(model: str, experts: int | None = None, **changes: Any) -> dict[str, Any]:
    fields = RELEASED[model] | changes
    return fields | {name: experts for name in ("n_routed_experts", "num_local_experts") if experts and name in fields}


def config_of(model: str, experts: int | None = None, **changes: Any) -> ModelConfig:
    return parse_config(fields_of(model, experts, **changes), model)


class RandomStore(Store):
    """Any tensor that is asked for, with layers' matrices in one format. Experts repeat, each in memory of its own."""

    def __init__(self, form: str) -> None:
        self._assumed, self._formats = Assumed(FORMATS[form]), dict[str, tuple[Format, Shape]]()
        self._drawn = functools.lru_cache(16)(_drawn)

    def has(self, name: str) -> bool:
        return False

    def format(self, name: str, shape: Shape) -> Format:
        routes = name.endswith(".gate.weight")
        self._formats[name] = self._assumed.floats if routes else self._assumed.format(name, shape), shape
        return self._formats[name][0]

    def describe(self, name: str) -> tuple[Format, Shape, str]:
        return *self._formats[name], "the random weights"

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        form, shape = self._formats[name]
        if len(shape) == 1:
            return Tensor.of(np.full(len(rows), "norm" in name, np.float32))
        seed = zlib.crc32(name.encode()) + rows.start if name.endswith(".gate.weight") else is_routed(name)
        return self._drawn(form, len(rows), shape[1], seed).columns(columns)

    def fetch(self, names: Collection[str], progress: Progress) -> None:
        """There is nothing to bring."""


def _drawn(form: Format, outputs: int, inputs: int, seed: int) -> Tensor:
    """Scaled so that a layer adds little to the residual stream, and rows that differ choose different experts."""
    planes = random_planes(form, outputs, inputs, np.random.default_rng(seed))
    sample = Tensor(form, inputs, {name: plane[:16] for name, plane in planes.items()}).values().astype(np.float32)
    factor = 0.5 / math.sqrt(inputs) / float(sample.std())
    number = NUMBERS.get(form.kind) or np.dtype(np.float32 if form.kind == "fp8" else np.float16)
    for name in planes.keys() & ({"scales", "minimums"} if form.quantised else {"codes"}):
        planes[name] = (planes[name].view(number).astype(np.float32) * factor).astype(number).view(planes[name].dtype)
    return Tensor(form, inputs, planes)
