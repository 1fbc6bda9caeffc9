"""GGUF's names for architectures, settings and tensors, as transformers has them."""

import re
from collections.abc import Mapping
from typing import Any

from models.checkpoint.gguf import recurrent
from models.checkpoint.store import Entry

ARCHITECTURES = {"llama": "llama", "glm4moe": "glm4_moe", "deepseek2": "glm4_moe_lite", "minimax-m2": "minimax_m2"}
ARCHITECTURES |= {"glm4moelite": "glm4_moe_lite"}  # Ollama's name.
ARCHITECTURES |= {"glm-dsa": "glm_moe_dsa", "minimax-m3": "minimax_m3_vl"}
ARCHITECTURES |= {"granite": "granite", "granitemoe": "granitemoe"}
ARCHITECTURES |= {"qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe", "smollm3": "smollm3"}
ARCHITECTURES |= recurrent.ARCHITECTURES
LATENT = "deepseek2", "glm4moelite", "glm-dsa", recurrent.GLM
GAINS_WITH_OFFSET = "minimax-m3", *recurrent.QWEN  # The converter adds one to their norms' weights.
SOFTMAX_ROUTED = "granitemoe", "qwen3moe", "qwen35moe"
GATING = {1: "softmax", 2: "sigmoid"}
# Those whose query and key heads the converter rearranges.
INTERLEAVED = "llama", "smollm3", "granite", "granitemoe"
SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.block_size": "index_block_size",
    "attention.indexer.local_blocks": "index_local_blocks",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "rotary_dim",
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "leading_dense_block_count": "first_k_dense_replace",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
}
YARN = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
GLOBALS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "rope_freqs": "rope_freqs",
}
IN_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "nextn.shared_head_head": "shared_head.head",
    "nextn.shared_head_norm": "shared_head.norm",
    "ffn_gate_inp": "mlp.gate",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"attn_{name}_b": f"self_attn.{name}_b_proj.{{}}" for name in "kv"},
    **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{
        f"ffn_{name}{suffix}": f"mlp.{owner}{name}_proj"
        for name in ("gate", "up", "down")
        for suffix, owner in (("", ""), ("_shexp", "shared_experts."), ("_exps", "experts.{}."))
    },
}
IN_MINIMAX = IN_LAYER | {
    "ffn_gate_inp": "block_sparse_moe.gate",
    **{f"ffn_{name}_exps": f"block_sparse_moe.experts.{{}}.w{n}" for n, name in enumerate(("gate", "down", "up"), 1)},
    **{f"ffn_{name}_shexp": f"block_sparse_moe.shared_experts.{name}_proj" for name in ("gate", "up", "down")},
    **{f"indexer.{name}_{part}": f"self_attn.index_{name}_{part}" for name in "qk" for part in ("proj", "norm")},
}
BIASED = "attn_q", "attn_k", "attn_v", "attn_output", "indexer.k_norm"
IN_GRANITE_MIXTURE = {name: ours for name, ours in IN_LAYER.items() if not ours.startswith("mlp.")} | {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    **{f"ffn_{name}_exps": f"block_sparse_moe.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")},
}


def tensor_name(name: str, architecture: str) -> str | None:
    """None for a tensor that we do not know. `{}` stands for the index of an expert or a head."""
    stem, _, suffix = name.rpartition(".")
    if stem in GLOBALS and suffix == "weight":
        return f"{GLOBALS[stem]}.weight"
    if not (found := re.fullmatch(r"blk\.(\d+)\.(.+)", name)):
        return None
    prefix = f"model.layers.{found[1]}"
    if ours := recurrent.IN_LAYER.get(architecture, {}).get(found[2]):
        return f"{prefix}.{ours}"
    own = found[2].rpartition(".")[0]
    minimax = architecture.startswith("minimax")
    if own == "exp_probs_b":
        return f"{prefix}.{'block_sparse_moe' if minimax else 'mlp.gate'}.e_score_correction_bias"
    known = suffix == "weight" or (suffix == "bias" and own in BIASED)
    table = IN_MINIMAX if minimax else IN_GRANITE_MIXTURE if architecture == "granitemoe" else IN_LAYER
    return f"{prefix}.{table[own]}.{suffix}" if known and own in table else None


def has_gain_offset(name: str, architecture: str) -> bool:
    """The norm after Qwen's delta rule scales by its weights alone."""
    return architecture in GAINS_WITH_OFFSET and name.endswith("norm.weight") and ".linear_attn." not in name


def config_of(metadata: Mapping[str, Any], entries: Mapping[str, Entry]) -> dict[str, Any]:
    """The fields of `config.json`. Settings that we have no name for keep GGUF's, and are reported with the unknown."""
    architecture = metadata["general.architecture"]
    own = {key.partition(".")[2]: value for key, value in metadata.items() if key.startswith(f"{architecture}.")}

    def any_layer_has(suffix: str) -> bool:
        return any(name.endswith(suffix) for name in entries)

    fields = {theirs: own.pop(key) for key, theirs in SETTINGS.items() if key in own}
    gating = own.pop("expert_gating_func", 1 if architecture in SOFTMAX_ROUTED else 2)
    fields |= {
        "model_type": ARCHITECTURES[architecture],
        "num_hidden_layers": own.pop("block_count") - fields.get("num_nextn_predict_layers", 0),
        "vocab_size": entries["model.embed_tokens.weight"].shape[0],
        "tie_word_embeddings": "lm_head.weight" not in entries,
        "attention_bias": any_layer_has("q_proj.bias"),
        "scoring_func": GATING.get(gating, f"function {gating}"),
    }
    types = {entry.dtype for entry in entries.values()}
    fields["dtype"] = "float32" if types == {"F32"} else "float16" if types == {"F32", "F16"} else "bfloat16"
    if own.get("rope.scaling.type") == "none":
        del own["rope.scaling.type"]
    if "rope.scaling.type" in own:  # A key that we have no name for stays among these, and is refused.
        scaling = [key for key in own if key.startswith("rope.scaling.") and key != "rope.scaling.finetuned"]
        fields["rope_scaling"] = rope_scaling({key: own.pop(key) for key in scaling})
    if architecture == "glm4moe":
        fields["use_qk_norm"] = any_layer_has("q_norm.weight")
    if architecture == "glm4moelite":  # Ollama gives a head's sizes and the latent's under each other's keys.
        own["attention.key_length_mla"] = fields["head_dim"]
        fields["v_head_dim"] = own["attention.value_length"]
    if architecture in LATENT:
        rotated = fields["qk_rope_head_dim"] = fields.pop("rotary_dim")
        fields["qk_nope_head_dim"] = own.pop("attention.key_length_mla") - rotated
    if architecture in ("glm4moe", *LATENT):
        fields.setdefault("norm_topk_prob", False)  # As llama.cpp reads its absence.
    if architecture == "minimax-m2":
        fields["attn_type_list"] = [1] * fields["num_hidden_layers"]  # As released, and so in the fingerprint.
    if architecture.startswith("minimax"):
        fields["num_local_experts"] = fields.pop("n_routed_experts")
        fields["intermediate_size"] = fields.pop("moe_intermediate_size")
    if architecture == "glm-dsa":
        fields |= _glm5_fields(own, fields)
    if architecture == "minimax-m3":
        fields |= _minimax3_fields(own, fields, entries)
    if architecture in ("granite", "granitemoe"):
        fields |= _granite_fields(own, fields["num_key_value_heads"])
    if architecture == "granite":
        fields["num_experts_per_tok"] = None
    if architecture in recurrent.QWEN:
        fields |= recurrent.qwen_fields(own, fields)
    if architecture == recurrent.GLM:
        fields |= recurrent.glm_fields(own, fields)
    if architecture in ("granitemoe", "qwen3moe"):
        fields["num_local_experts"] = fields.pop("n_routed_experts")
    if architecture == "qwen3moe":
        fields.setdefault("norm_topk_prob", True)  # As llama.cpp always has it for this architecture.
        layers = range(fields["num_hidden_layers"])
        fields["mlp_only_layers"] = [n for n in layers if f"model.layers.{n}.mlp.up_proj.weight" in entries]
    return fields | {key: value for key, value in own.items() if key not in ("vocab_size", "attention.value_length")}


def _glm5_fields(own: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Files from before the list of indexers are read as llama.cpp reads them: a long context means GLM-5.2."""
    added = {"index_topk": own.pop("attention.indexer.top_k")}
    if (indexed := own.pop("attention.indexer.types", None)) is not None:
        return added | {"indexer_types": ["full" if each else "shared" for each in indexed]}
    if fields["max_position_embeddings"] >= 1 << 20:
        return added | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    return added


def _minimax3_fields(own: dict[str, Any], fields: dict[str, Any], entries: Mapping[str, Entry]) -> dict[str, Any]:
    """The widths of the dense layers and of the shared expert are known only from their tensors."""
    dense = fields.pop("first_k_dense_replace", 0)
    if not fields.pop("norm_topk_prob", True):
        raise ValueError("its experts' weights are not normalised, which is not supported")
    routed = [int(index >= dense) for index in range(fields["num_hidden_layers"])]
    added = {
        "moe_layer_freq": routed,
        "sparse_attention_config": {"sparse_attention_freq": own.pop("attention.indexer.types", routed)},
        "index_topk_blocks": own.pop("attention.indexer.top_k"),
    }
    for name, module in ("dense", "0.mlp"), ("shared", f"{dense}.block_sparse_moe.shared_experts"):
        if entry := entries.get(f"model.layers.{module}.up_proj.weight"):
            added[f"{name}_intermediate_size"] = entry.shape[0]
    return added


def _granite_fields(own: dict[str, Any], kv_heads: int | list[int]) -> dict[str, Any]:
    """Takes its settings out of `own`. Version 4 has those of recurrent layers even where it has no such layer."""
    if not own.pop("rope.scaling.finetuned", True):
        raise ValueError("its layers have no rotary positions, which is not supported")
    counts = set(kv_heads) if isinstance(kv_heads, list) else {kv_heads}
    if len(counts) != 1 or 0 in counts:
        raise ValueError("it has recurrent layers, which are not supported")
    for key in [key for key in own if key.startswith(("ssm.", "expert_shared_"))]:
        del own[key]
    return {"logits_scaling": own.pop("logit_scale"), "num_key_value_heads": counts.pop()}


def rope_scaling(keys: Mapping[str, Any]) -> dict[str, Any]:
    """llama.cpp writes both `attention_factor` and `attn_factor` to one key. YaRN's own scale is above 1."""
    scaling = {YARN.get(key, key): value for key, value in keys.items()}
    factor = scaling.get("attention_factor")
    if isinstance(factor, float) and factor <= 1:
        scaling["attn_factor"] = scaling.pop("attention_factor")
    return scaling
