"""A tiny Qwen or GraniteMoE as a float32 GGUF, with the keys that llama.cpp's converter writes."""

import json

import gguf
import torch

from tests import tiny, writers

ARCHITECTURES = {"qwen2": "QWEN2", "qwen3": "QWEN3", "qwen3_moe": "QWEN3MOE", "granitemoe": "GRANITE_MOE"}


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
