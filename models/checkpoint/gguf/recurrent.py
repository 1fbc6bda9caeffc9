"""What GGUFs of Qwen3.5 and GLM-5.3-Flash have beyond the others: their layers' names, settings and encodings."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from models.checkpoint.store import Entry
from models.errors import ModelError

QWEN = "qwen35", "qwen35moe"
GLM = "glm5-next"
ARCHITECTURES = {"qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe", GLM: "glm5_next"}
QWEN_SETTINGS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
GLM_SETTINGS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "kda.head_dim": "linear_head_dim",
    "kda.gate_lower_bound": "linear_lower_bound",
    "attention.indexer.top_k": "index_topk",
    "attention.indexer.kpool": "index_kpool",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
}
# Whole names within a layer, since not all of them end alike on both sides.
IN_QWEN = {
    "attn_qkv.weight": "linear_attn.in_proj_qkv.weight",
    "attn_gate.weight": "linear_attn.in_proj_z.weight",
    "ssm_alpha.weight": "linear_attn.in_proj_a.weight",
    "ssm_beta.weight": "linear_attn.in_proj_b.weight",
    "ssm_conv1d.weight": "linear_attn.conv1d.weight",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm.weight": "linear_attn.norm.weight",
    "ssm_out.weight": "linear_attn.out_proj.weight",
    "ffn_gate_inp_shexp.weight": "mlp.shared_expert_gate.weight",
    **{f"ffn_{name}_shexp.weight": f"mlp.shared_expert.{name}_proj.weight" for name in ("gate", "up", "down")},
}
IN_GLM = {
    "ssm_beta.weight": "self_attn.b_proj.weight",
    "ssm_a": "self_attn.A_log",
    "ssm_dt.bias": "self_attn.dt_bias",
    "ssm_norm.weight": "self_attn.o_norm.weight",
    "indexer_compressor_gate.weight": "self_attn.indexer.index_kpool_compress_gate.weight",
    "indexer_compressor_ape.weight": "self_attn.indexer.index_kpool_compress_ape",
    **{f"ssm_conv1d_{name}.weight": f"self_attn.{name}_conv1d.weight" for name in "qkv"},
    **{f"ssm_{name}.weight": f"self_attn.{name}_proj.weight" for name in ("f_a", "f_b", "g_a", "g_b")},
    **{f"hc_{half}_fn.weight": f"hc_{half}_fn.weight" for half in ("attn", "ffn")},
    **{f"hc_{half}_{part}.weight": f"hc_{half}_{part}" for half in ("attn", "ffn") for part in ("base", "scale")},
}
IN_LAYER = dict.fromkeys(QWEN, IN_QWEN) | {GLM: IN_GLM}
FUSED = re.compile(r"(blk\.\d+\.)(attn_qkv_gate|ssm_beta_alpha|attn_qkv)\.weight")


def qwen_fields(own: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Takes its settings out of `own`. A file from before the list of recurrent layers has only their period."""
    added = {theirs: own.pop(key) for key, theirs in QWEN_SETTINGS.items()}
    added["linear_value_head_dim"] = own.pop("ssm.inner_size") // added["linear_num_value_heads"]
    own.pop("rope.dimension_sections", None)  # M-RoPE's, which make no difference to text.
    if (listed := own.pop("attention.recurrent_layers", None)) is not None:
        added["layer_types"] = _layer_types(listed, fields)
    if "n_routed_experts" in fields:
        added["num_experts"] = fields.pop("n_routed_experts")
        added["shared_expert_intermediate_size"] = own.pop("expert_shared_feed_forward_length")
    return added | {"tiled_value_heads": True}


def glm_fields(own: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Takes its settings out of `own`. A layer with no KV heads is recurrent."""
    added = {theirs: own.pop(key) for key, theirs in GLM_SETTINGS.items()}
    own.pop("attention.layer_norm_epsilon", None)  # The index key's, which the converter does not take from a config.
    clamps = own.pop("swiglu_clamp_exp")
    limits = {*np.ravel(clamps), *np.ravel(own.pop("swiglu_clamp_shexp", clamps))}
    if len(limits) != 1:
        raise ValueError("its MLPs have different limits, which is not supported")
    layers = fields["num_hidden_layers"]
    kv_heads = fields.pop("num_key_value_heads")
    indexed = own.pop("attention.indexer.types", [True] * layers)[:layers]
    return added | {
        "layer_types": _layer_types([not count for count in np.ravel(kv_heads)], fields),
        "indexer_types": ["full" if each else "shared" for each in indexed],
        "linear_num_heads": fields["num_attention_heads"],
        "swiglu_limit": float(str(np.float32(limits.pop()))),  # The number that the config had.
        "index_kpool_always_select_tail": own.pop("attention.indexer.kpool_select_tail", True),
    }


def _layer_types(recurrent: list[bool], fields: dict[str, Any]) -> list[str]:
    """GGUF's lists go on to the MTP layer."""
    return ["linear_attention" if each else "full_attention" for each in recurrent[: fields["num_hidden_layers"]]]


def unfused(stored: Mapping[str, Entry], architecture: str, origin: str) -> dict[str, Entry]:
    """The file's tensors, still under GGUF's names, with each fused matrix as the runs of rows that it joins."""
    entries = {}
    for name, entry in stored.items():
        if name.endswith("ffn_gate_inp_shexp.weight"):  # The quantiser drops the axis of its one row.
            entries[name] = dataclasses.replace(entry, shape=(1, entry.shape[-1]))
        elif (found := FUSED.fullmatch(name)) and (parts := _rows_in(found[1], found[2], stored, architecture)):
            if len(entry.shape) != 2 or min(parts.values()) < 1 or sum(parts.values()) != entry.shape[0]:
                raise ModelError(f"{origin}: {name}, of shape {list(entry.shape)}, does not fit the rest of its layer")
            line = entry.size // entry.shape[0]
            start = entry.start
            for part, rows in parts.items():
                own = dataclasses.replace(entry, shape=(rows, entry.shape[1]), start=start, size=rows * line)
                entries[f"{found[1]}{part}.weight"] = own
                start += own.size
        else:
            entries[name] = entry
    return entries


def _rows_in(layer: str, stem: str, stored: Mapping[str, Entry], architecture: str) -> dict[str, int]:
    """Empty for `attn_qkv` in a recurrent layer of Qwen's, which is one matrix in the original too."""
    rows = stored[f"{layer}{stem}.weight"].shape[0]
    if stem == "ssm_beta_alpha":
        return {"ssm_beta": rows // 2, "ssm_alpha": rows // 2}
    if stem == "attn_qkv_gate" and (out := stored.get(f"{layer}ssm_out.weight")):
        return {"attn_qkv": rows - out.shape[-1], "attn_gate": out.shape[-1]}
    if stem == "attn_qkv" and (out := stored.get(f"{layer}attn_output.weight")):
        queries = out.shape[-1] * (2 if architecture in QWEN else 1)  # Qwen's come with their gates.
        return {"attn_q": queries} | dict.fromkeys(("attn_k", "attn_v"), (rows - queries) // 2)
    return {}


def log_rates(stored: np.ndarray, origin: str) -> np.ndarray:
    """`A_log`, from the `-exp(A_log)` that GGUF has."""
    if not (stored <= 0).all():
        raise ModelError(f"{origin} is damaged: an ssm_a is not negative")
    return np.log(np.maximum(-stored.astype(np.float64), np.finfo(np.float32).tiny)).astype(np.float32)
