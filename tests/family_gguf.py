"""A tiny Qwen, GraniteMoE or GLM-5.3-Flash as a float32 GGUF, with the keys that llama.cpp's converter writes."""

import json
import re

import gguf
import torch

from bench.fixtures.random_gguf import add_settings
from tests import tiny, writers

ARCHITECTURES = {"qwen2": "QWEN2", "qwen3": "QWEN3", "qwen3_moe": "QWEN3MOE", "granitemoe": "GRANITE_MOE"}
RECURRENT = {"qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe", "glm5_next": "glm5-next"}
# From the released names to GGUF's, each in turn. The `gguf` package's own tables are older than these models.
RENAMES = {
    r"^model\.language_model\.layers\.": "blk.",
    r"^mtp\.layers\.0\.": f"blk.{tiny.LAYERS}.",
    r"^mtp\.fc": f"blk.{tiny.LAYERS}.eh_proj",
    r"^mtp\.pre_fc_norm_(.)\w+": rf"blk.{tiny.LAYERS}.\1norm",
    r"^mtp\.norm": f"blk.{tiny.LAYERS}.shared_head.norm",
    r"shared_head\.norm": "shared_head_norm",
    r"eh_proj|[eh]norm|shared_head_norm": r"nextn.\g<0>",
    r".*embed_tokens": "token_embd",
    r"^model\.language_model\.norm": "output_norm",
    r"lm_head": "output",
    r"input_layernorm": "attn_norm",
    r"hc_\w+": r"\g<0>.weight",
    r"\w+\.A_log": "ssm_a",
    r"\w+\.dt_bias": "ssm_dt.bias",
    r"linear_attn\.norm|self_attn\.o_norm": "ssm_norm",
    r"linear_attn\.in_proj_qkv": "attn_qkv",
    r"linear_attn\.in_proj_z": "attn_gate",
    r"linear_attn\.in_proj_a": "ssm_alpha",
    r"linear_attn\.in_proj_b|self_attn\.b_proj": "ssm_beta",
    r"linear_attn\.(conv1d|out)\w*": r"ssm_\1",
    r"self_attn\.(.)_conv1d": r"ssm_conv1d_\1",
    r"self_attn\.([fg]_.)_proj": r"ssm_\1",
    r"self_attn\.indexer\.index_kpool_compress_(\w+)": r"indexer_compressor_\1.weight",
    r"self_attn\.indexer\.weights_": "indexer.",
    r"self_attn\.indexer\.w": "indexer.attn_",
    r"self_attn\.indexer": "indexer",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(\w+)_proj(_with)?": r"attn_\1",
    r"self_attn\.(\w+)_(layer)?norm": r"attn_\1_norm",
    r"mlp\.gate\.e_score_correction_bias": "exp_probs_b.bias",
    r"mlp\.gate\.": "ffn_gate_inp.",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
    r"mlp\.shared_experts?\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.experts\.0\.(\w+)_proj": r"ffn_\1_exps",
    r"mlp\.(\w+)_proj": r"ffn_\1",
}
FUSIONS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def write(model, source, path, fused=False):
    """`source` has the model's tokenizer. `fused` keeps the experts' gates and up projections in one tensor."""
    config = model.config
    architecture = gguf.MODEL_ARCH[ARCHITECTURES[config.model_type]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _add_settings(writer, config)
    writers.add_tokenizer(writer, json.loads((source / "tokenizer.json").read_text()), config.vocab_size, "qwen2")
    writer.add_eos_token_id(tiny.EOS)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, x in model.state_dict().items():
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if name.endswith("experts.gate_up_proj"):
            halves = {"gate_up": x} if fused else dict(zip(("gate", "up"), x.chunk(2, dim=1), strict=True))
            tensors = {f"{block}.ffn_{half}_exps.weight": part for half, part in halves.items()}
        elif name.endswith("experts.down_proj"):
            tensors = {f"{block}.ffn_down_exps.weight": x}
        elif name.endswith("router.weight"):
            tensors = {f"{block}.ffn_gate_inp.weight": x}
        elif config.model_type == "granitemoe" and name.endswith(("q_proj.weight", "k_proj.weight")):
            order = torch.arange(len(x)).reshape(-1, 2, config.head_dim // 2).transpose(1, 2).ravel()
            tensors = {names.get_name(name, [".weight"]): x[order]}
        else:
            tensors = {names.get_name(name, [".weight", ".bias"]): x}
        for theirs, values in tensors.items():
            writer.add_tensor(theirs, values.contiguous().numpy())
    for step in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        step()
    return path


def _add_settings(writer, config):
    rope = config.rope_parameters
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if "moe" in config.model_type:
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if config.model_type == "qwen3_moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if config.model_type == "granitemoe":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)


def write_recurrent(source, path, fused=False, settings=None):
    """From a checkpoint with an MTP layer. `settings` replace the file's own, and None leaves one out."""
    config = json.loads((source / "config.json").read_text())
    text, is_qwen = config["text_config"], config["model_type"] != "glm5_next"
    writer = gguf.GGUFWriter(path, RECURRENT[config["model_type"]])
    own = _common_settings(text) | (_qwen_settings if is_qwen else _glm_settings)(text) | (settings or {})
    add_settings(writer, {key: value for key, value in own.items() if value is not None})
    writers.add_tokenizer(writer, json.loads((source / "tokenizer.json").read_text()), tiny.VOCAB, "qwen2")
    writer.add_eos_token_id(tiny.EOS)

    stored, tensors = writers.tensors_in(source), {}
    for name, x in stored.items():
        if "visual" in name or re.search(r"experts\.[1-9]", name):
            continue
        if ".experts." in name:
            x = torch.stack([stored[name.replace("experts.0", f"experts.{n}")] for n in range(own["expert_count"])])
        theirs = name.replace("post_attention_layernorm", "post_attention_norm" if is_qwen else "ffn_norm")
        for pattern, replacement in RENAMES.items():
            theirs = re.sub(pattern, replacement, theirs)
        tensors |= _as_converted(theirs, tiled(name, x, text), text, is_qwen)
    for layer in range(own["block_count"] if fused else 0):
        for joined, parts in FUSIONS.items():
            if tensors.keys() >= set(names := [f"blk.{layer}.{part}.weight" for part in parts]):
                tensors[f"blk.{layer}.{joined}.weight"] = torch.cat([tensors.pop(name) for name in names], -2)
    for name, x in tensors.items():
        writer.add_tensor(name, x.contiguous().numpy())
    for step in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        step()
    return path


def tiled(name, x, text):
    """A tensor of Qwen's with its value heads in GGUF's order: the first of each key head's, then the second."""
    if ".linear_attn." not in name or ".norm." in name:
        return x
    heads, key_heads = text["linear_num_value_heads"], text["linear_num_key_heads"]
    size = 1 if re.search(r"A_log|dt_bias|in_proj_[ab]", name) else text["linear_value_head_dim"]
    order = torch.arange(heads * size).reshape(key_heads, -1, size).transpose(0, 1).ravel()
    if "out_proj" in name:
        return x[:, order]
    return torch.cat([x[: -len(order)], x[-len(order) :][order]])


def _as_converted(name, x, text, is_qwen):
    if "attn_kv_b" in name:
        by_head = x.reshape(text["num_attention_heads"], -1, x.shape[1])
        keys, values = by_head.tensor_split([text["qk_nope_head_dim"]], 1)
        return {name.replace("kv_b", "k_b"): keys.transpose(1, 2), name.replace("kv_b", "v_b"): values}
    if name.endswith("ssm_a"):
        return {name: -x.exp()}
    if "conv1d" in name:
        return {name: x[:, 0] if is_qwen else x[None]}
    return {name: x + 1 if is_qwen and name.endswith("norm.weight") and "ssm" not in name else x}


def _common_settings(text):
    return {
        "block_count": tiny.LAYERS + 1,
        "nextn_predict_layers": 1,
        "context_length": text["max_position_embeddings"],
        "embedding_length": text["hidden_size"],
        "feed_forward_length": text["intermediate_size"],
        "attention.head_count": text["num_attention_heads"],
        "attention.layer_norm_rms_epsilon": text["rms_norm_eps"],
        "expert_count": text.get("num_experts", text.get("n_routed_experts")),
        "expert_used_count": text.get("num_experts_per_tok"),
        "expert_feed_forward_length": text.get("moe_intermediate_size"),
        "ssm.conv_kernel": text["linear_conv_kernel_dim"],
    }


def _qwen_settings(text):
    rope = text["rope_parameters"]
    return {
        "attention.head_count_kv": text["num_key_value_heads"],
        **dict.fromkeys(["attention.key_length", "attention.value_length"], text["head_dim"]),
        "attention.recurrent_layers": [kind == "linear_attention" for kind in [*text["layer_types"], "MTP"]],
        "full_attention_interval": 4,
        "expert_shared_feed_forward_length": text.get("shared_expert_intermediate_size"),
        "ssm.state_size": text["linear_key_head_dim"],
        "ssm.group_count": text["linear_num_key_heads"],
        "ssm.time_step_rank": text["linear_num_value_heads"],
        "ssm.inner_size": text["linear_num_value_heads"] * text["linear_value_head_dim"],
        "rope.freq_base": rope["rope_theta"],
        "rope.dimension_count": round(text["head_dim"] * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [11, 11, 10, 0],
    }


def _glm_settings(text):
    return {
        "vocab_size": text["vocab_size"],
        "attention.head_count_kv": [int(kind != "linear_attention") for kind in [*text["layer_types"], "MTP"]],
        "attention.layer_norm_epsilon": 1e-6,
        "attention.q_lora_rank": text["q_lora_rank"],
        **{f"attention.{key}": text["kv_lora_rank"] for key in ("kv_lora_rank", "key_length", "value_length")},
        "attention.key_length_mla": text["qk_nope_head_dim"],
        "attention.value_length_mla": text["v_head_dim"],
        "attention.indexer.head_count": text["index_n_heads"],
        "attention.indexer.key_length": text["index_head_dim"],
        "attention.indexer.top_k": text["index_topk"],
        "attention.indexer.kpool": text["index_kpool"],
        "attention.indexer.kpool_select_tail": True,
        "attention.indexer.types": [True] * tiny.LAYERS,
        "rope.dimension_count": 0,
        "kda.head_dim": text["linear_head_dim"],
        "kda.gate_lower_bound": text["linear_lower_bound"],
        "hyper_connection.count": text["hc_mult"],
        "hyper_connection.sinkhorn_iterations": text["hc_sinkhorn_iters"],
        "hyper_connection.epsilon": text["hc_eps"],
        "leading_dense_block_count": text["first_k_dense_replace"],
        **dict.fromkeys(["expert_group_count", "expert_group_used_count", "expert_shared_count"], 1),
        "expert_weights_scale": text["routed_scaling_factor"],
        "expert_weights_norm": text["norm_topk_prob"],
        **{f"swiglu_clamp_{owner}": [text["swiglu_limit"]] * (tiny.LAYERS + 1) for owner in ("exp", "shexp")},
    }
