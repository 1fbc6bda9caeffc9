"""Writes a trained EAGLE-3 head in the speculators format, which vLLM serves too."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors.numpy

from engine.training.teacher import Teacher
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import replacing

FORMAT = 1  # Of the `farstage` entry in its config.
SPECULATIVE_TOKENS = 3
SELF_SCORE = 32.0  # For each rotated pair of a self head. The nearest other row scores about twenty less.


class ExportLayout(NamedTuple):
    boundaries: tuple[int, ...]
    head_size: int
    self_heads: int
    context_heads: int
    rope_theta: float
    epsilon: float


def save_speculators(
    out: Path,
    trunk: Checkpoint,
    layout: ExportLayout,
    trained: Mapping[str, np.ndarray],
    teacher: Teacher,
    drafted: np.ndarray,
    agreement: list[float],
) -> None:
    """`trained` has the tensors of `eagle3.py`."""
    tokens = np.sort(drafted).astype(np.int64)  # The format's `t2d` can only say which tokens, and not in what order.
    floats = {
        "fc.weight": trained["fc"] * trained["input_scale"],
        **{f"layers.0.{name}": tensor for name, tensor in _layer_tensors(layout, trained).items()},
        "norm.weight": trained["final_norm"],
        "lm_head.weight": teacher.head[tokens],
        "embed_tokens.weight": teacher.embedding,  # Left out, speculators would sometimes leave it uninitialised.
    }
    tensors = {name: np.ascontiguousarray(tensor, ml_dtypes.bfloat16) for name, tensor in floats.items()}
    if len(tokens) < trunk.config.vocab_size:
        tensors["d2t"] = tokens - np.arange(len(tokens))
        tensors["t2d"] = np.isin(np.arange(trunk.config.vocab_size), tokens)
    with replacing(out / "model.safetensors") as write:
        write(safetensors.numpy.save(tensors, metadata={"format": "pt"}))
    config = _config(trunk, layout, width=trained["down"].shape[1], draft_size=len(tokens))
    config["farstage"] = {"format": FORMAT, "agreement": agreement}
    with replacing(out / "config.json") as write:
        write(json.dumps(config, indent=2).encode() + b"\n")


def _layer_tensors(layout: ExportLayout, trained: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A self head's query and key are one constant vector. After RoPE, they line up only within one row."""
    hidden = len(trained["join"])
    size = layout.head_size
    self_width = layout.self_heads * size
    q, k, v = np.split(trained["qkv"], 3)
    gate, up = np.split(trained["gate_up"], 2)
    constant = np.zeros(size)
    constant[: size // 4] = np.sqrt(SELF_SCORE * size**0.5)  # In the pairs that turn fastest.
    constants = np.concatenate([np.tile(constant, layout.self_heads), np.zeros(len(q))])
    no_weights = np.zeros((self_width, 2 * hidden))
    return {
        "input_layernorm.weight": trained["token_norm"],
        "hidden_norm.weight": trained["state_norm"],
        "self_attn.q_proj.weight": np.vstack([no_weights, q]),
        "self_attn.k_proj.weight": np.vstack([no_weights, k]),
        "self_attn.v_proj.weight": np.vstack([trained["join"], no_weights[hidden:], v]),
        "self_attn.o_proj.weight": np.hstack([np.eye(hidden, self_width), trained["out"]]),
        "self_attn.q_proj.bias": constants,
        "self_attn.k_proj.bias": constants,
        "self_attn.v_proj.bias": np.zeros_like(constants),
        "self_attn.o_proj.bias": np.zeros(hidden),
        "post_attention_layernorm.weight": trained["mlp_norm"],
        "mlp.gate_proj.weight": gate,
        "mlp.up_proj.weight": up,
        "mlp.down_proj.weight": trained["down"],
    }


def _config(trunk: Checkpoint, layout: ExportLayout, width: int, draft_size: int) -> dict[str, Any]:
    own = trunk.config
    heads = layout.self_heads + layout.context_heads
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "dtype": "bfloat16",
        "draft_vocab_size": draft_size,
        "eagle_aux_hidden_state_layer_ids": list(layout.boundaries),
        "norm_before_residual": True,
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": own.vocab_size,
            "hidden_size": own.hidden_size,
            "intermediate_size": width,
            "num_hidden_layers": 1,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": layout.head_size,
            "attention_bias": True,
            "hidden_act": "silu",
            "max_position_embeddings": own.max_position_embeddings,
            "rms_norm_eps": layout.epsilon,
            "rope_theta": layout.rope_theta,
        },
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": SPECULATIVE_TOKENS}],
            "verifier": {"name_or_path": trunk.name, "architectures": trunk.fields.get("architectures") or []},
        },
    }
