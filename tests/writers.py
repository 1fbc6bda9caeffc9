"""Tiny checkpoints in the forms that people have, made with other people's tools, beside their dequantised values."""

import collections
import json
import re
import shutil

import gguf
import numpy as np
import safetensors.torch
import torch
import transformers

from tests import tiny

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {"llama": "llama", "glm": "glm4moe", "flash": "deepseek2", "minimax": "minimax-m2"}
ARCHITECTURES |= {"granite-3": "granite", "glm-5": "glm-dsa"}
# Where a block has float16 factors, and their sizes in proportion. IQ1_M's is spread over its last eight bytes.
HALVES = {"Q2_K": {80: 1, 82: 1.5}, "Q3_K": {108: 1}, "Q4_K": {0: 1, 2: 8}, "Q5_K": {0: 1, 2: 16}, "Q6_K": {208: 1}}
HALVES |= {f"IQ{name}": {0: 1} for name in ["1_S", "2_XXS", "2_XS", "2_S", "3_XXS", "3_S", "4_NL", "4_XS"]}
HALVES["IQ1_M"] = {}


def tensors_in(folder):
    return {
        name: x
        for file in sorted(folder.glob("*.safetensors"))
        for name, x in safetensors.torch.load_file(file).items()
    }


def rewritten(source, folder, tensors, **config):
    folder.mkdir()
    for file in source.glob("*.json"):
        if "index" not in file.name:
            shutil.copy(file, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    safetensors.torch.save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def oracle_of(folder):
    has_vision = "vision_config" in json.loads((folder / "config.json").read_text())
    auto = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def write_fp8(source, folder, by_channel):
    """Returns the FP8 checkpoint, and one of its values."""
    torch.manual_seed(0)
    stored, values = {}, tensors_in(source)
    for name, x in list(values.items()):
        stored[name] = x
        if x.ndim == 2 and re.search(r"_proj\w*\.weight|\.w\d\.", name) and "eh_proj" not in name:
            height, width = (1, x.shape[1]) if by_channel else (128, 128)
            scale = torch.rand(-(-len(x) // height), -(-x.shape[1] // width)).add(1).mul(x.abs().max() / 448).bfloat16()
            spread = scale.float().repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(x), : x.shape[1]]
            stored[name] = (x / spread).to(torch.float8_e4m3fn)
            values[name] = stored[name].float() * spread
            stored |= (
                {f"{name}_scale": scale[:, 0] if "q_" in name else scale}
                if by_channel
                else {f"{name}_scale_inv": scale.float()}
            )
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    if by_channel:
        weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
        scheme = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}
    return rewritten(source, folder / "fp8", stored, quantization_config=scheme), rewritten(
        source, folder / "values", values
    )


def quantised(values, name):
    """Blocks by the `gguf` package; for the types that it can only read, random blocks of about the same size."""
    if name == "NVFP4":  # Under any bytes as subscales, the few that GGML reads in its own way among them.
        return np.random.default_rng(values.size).integers(
            0, 256, (*values.shape[:-1], values.shape[-1] // 64 * 36), np.uint8
        )
    if name not in HALVES:
        return gguf.quantize(values, Type[name])
    (block, size), choose = gguf.GGML_QUANT_SIZES[Type[name]], np.random.default_rng(values.size)
    blocks = choose.integers(0, 256, (values.size // block, size), np.uint8)
    draws = choose.uniform(0.5, 1, (len(blocks), 1))
    for scale in 1e-3, None:
        scale = scale or 1e-3 * values.std() / gguf.dequantize(blocks, Type[name]).std()
        for place, share in HALVES[name].items():
            blocks[:, place : place + 2] = (draws * scale * share).astype(np.float16).view(np.uint8)
        if name == "IQ1_M":
            nibbles = (draws * scale).astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    return blocks.reshape(*values.shape[:-1], -1)


def write_gguf(source, folder, family, types, shards=1, quantised_by=None):
    """Matrices take their types from `types(name)`, or come from the file `quantised_by`.

    Returns the first file, and a checkpoint of the values.
    """
    given = {tensor.name: tensor for tensor in gguf.GGUFReader(quantised_by).tensors} if quantised_by else {}
    config, tensors = json.loads((source / "config.json").read_text()), tensors_in(source)
    depth = 1 + max(int(name.split(".")[2]) for name in tensors if name.startswith("model.layers."))
    arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == ARCHITECTURES[family])
    split = {"split_max_tensors": len(tensors) // shards, "small_first_shard": True} if shards > 1 else {}
    writer, names = (
        gguf.GGUFWriter(folder / "tiny-Q4_K_XL.gguf", ARCHITECTURES[family], **split),
        gguf.get_tensor_name_map(arch, depth),
    )
    _add_metadata(writer, config, family, depth, json.loads((source / "tokenizer.json").read_text()))

    def add(name, x):
        stem, _, suffix = name.replace("correction_bias", "correction.bias").rpartition(".")
        nextn = re.fullmatch(r"model\.layers\.(\d+)\.(eh_proj|enorm|hnorm|shared_head\.norm)", stem)
        theirs = f"blk.{nextn[1]}.nextn.{nextn[2].replace('.', '_')}" if nextn else names.get_name(stem)
        kind = "F32" if x.ndim == 1 or "gate_inp" in theirs else types(theirs)
        kind = "Q5_0" if x.shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0] else kind
        if made := given.get(f"{theirs}.{suffix}"):
            kind, data = made.tensor_type.name, np.array(made.data)
        else:
            data = quantised(x.numpy(), kind)
        writer.add_tensor(f"{theirs}.{suffix}", data, raw_dtype=Type[kind])
        values = torch.from_numpy(np.array(gguf.dequantize(data, Type[kind]), np.float32)).reshape(x.shape)
        if kind == "NVFP4":  # As the converter writes them: one scale for each matrix.
            scales = x.std((-2, -1), keepdim=True) / values.std((-2, -1), keepdim=True)
            for own in "scale", "input_scale":
                writer.add_tensor(f"{theirs}.{own}", scales.ravel().numpy())
            values *= scales
        return values

    values, experts = {}, collections.defaultdict(dict)
    for name, x in tensors.items():
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts[found[1] + found[3]][int(found[2])] = name
        elif "kv_b_proj" in name:
            keys, rest = x.reshape(config["num_attention_heads"], -1, x.shape[1]).tensor_split(
                [config["qk_nope_head_dim"]], 1
            )
            keys = add(name.replace("kv_b", "k_b"), keys.transpose(1, 2).contiguous()).transpose(1, 2)
            values[name] = torch.cat([keys, add(name.replace("kv_b", "v_b"), rest.contiguous())], 1).reshape(x.shape)
        elif family in ("llama", "granite-3") and re.search(r"[qk]_proj", name):
            order = torch.arange(len(x)).reshape(-1, 2, config["head_dim"] // 2).transpose(1, 2).ravel()
            values[name] = add(name, x[order])[order.argsort()]
        else:
            values[name] = add(name, x)
    for joined, members in experts.items():
        ordered = [members[index] for index in sorted(members)]
        values |= dict(
            zip(ordered, map(torch.clone, add(joined, torch.stack([tensors[name] for name in ordered]))), strict=True)
        )
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        write()
    return min(folder.glob("*.gguf")), rewritten(source, folder / "values", values)


def _add_metadata(writer, config, family, depth, tokenizer):
    """The keys that llama.cpp's converter writes."""
    rope = config["rope_parameters"]
    writer.add_block_count(depth)
    writer.add_rope_freq_base(rope["rope_theta"])
    if family == "granite-3":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    for add, name in [
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_expert_count, "num_local_experts" if family == "minimax" else "n_routed_experts"),
        (
            writer.add_expert_feed_forward_length,
            "intermediate_size" if family == "minimax" else "moe_intermediate_size",
        ),
        (writer.add_expert_used_count, "num_experts_per_tok"),
        (writer.add_expert_shared_count, "n_shared_experts"),
        (writer.add_expert_weights_scale, "routed_scaling_factor"),
        (writer.add_expert_weights_norm, "norm_topk_prob"),
        (writer.add_q_lora_rank, "q_lora_rank"),
        (writer.add_kv_lora_rank, "kv_lora_rank"),
        (writer.add_value_length_mla, "v_head_dim"),
    ]:
        if name in config:
            add(config[name])
    if family == "glm-5":
        family = "flash"
        writer.add_indexer_head_count(config["index_n_heads"])
        writer.add_indexer_key_length(config["index_head_dim"])
        writer.add_indexer_top_k(config["index_topk"])
        writer.add_array("glm-dsa.attention.indexer.types", [own == "full" for own in config["indexer_types"]])
    if family in ("glm", "flash"):
        writer.add_leading_dense_block_count(1)
        writer.add_nextn_predict_layers(depth - tiny.LAYERS)
    rotated = config.get("qk_rope_head_dim") or round(config["head_dim"] * rope.get("partial_rotary_factor", 1))
    writer.add_rope_dimension_count(rotated)
    writer.add_head_count_kv(1 if family == "flash" else config["num_key_value_heads"])
    writer.add_key_length(config["kv_lora_rank"] + rotated if family == "flash" else config["head_dim"])
    if family == "flash":
        writer.add_key_length_mla(config["qk_nope_head_dim"] + rotated)
    add_tokenizer(
        writer, tokenizer, config["vocab_size"], {"llama": "smollm", "minimax": "minimax-m2"}.get(family, "glm4")
    )
    writer.add_eos_token_id(tiny.EOS)
    writer.add_chat_template(tiny.TEMPLATE)


def add_tokenizer(writer, tokenizer, size, splitter):
    known = {number: (token, 1) for token, number in tokenizer["model"]["vocab"].items()}
    known |= {token["id"]: (token["content"], 3 if token["special"] else 4) for token in tokenizer["added_tokens"]}
    tokens, kinds = zip(*(known.get(number, (f"[PAD{number}]", 5)) for number in range(size)), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(
        [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    )
