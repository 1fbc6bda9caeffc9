"""Tiny checkpoints, written by transformers, with every parameter random."""

import json

import safetensors.torch
import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.modeling_layers import MtpLayer, MtpModel

FAMILIES = ("llama", "glm", "flash", "minimax")
WITH_MTP = ("glm", "flash", "glm-5")
SPARSE = ("glm-5", "minimax-3")
RECURRENT = ("qwen3.5", "qwen3.5-moe", "glm-5-next")
VOCAB, LAYERS, EOS = 300, 4, 257
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}<s>:"
# No size is a multiple of a vector or a panel, so that every kernel meets its ragged edge.
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 54,
    "intermediate_size": 44,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 512,
    "bos_token_id": 256,
    "eos_token_id": EOS,
}

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_HALF = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
_EXPERTS = {"n_routed_experts": 4, "moe_intermediate_size": 256}
ALIGNED = {
    "all": {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32},
    "glm": _HALF | _EXPERTS,
    "flash": _EXPERTS | {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32},
    "glm-5": _EXPERTS
    | {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "index_head_dim": 32},
    "minimax-3": _HALF | {"dense_intermediate_size": 256, "shared_intermediate_size": 256, "index_head_dim": 32},
    "qwen3.5": _HALF,
    "qwen3.5-moe": _HALF | {"num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128},
    "glm-5-next": _EXPERTS
    | {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "index_head_dim": 32},
    "qwen3-moe": {"num_experts": 4, "moe_intermediate_size": 128},
    "minimax": _HALF | {"num_local_experts": 4, "attn_type_list": [1] * LAYERS},
}


def config_of(family, **changes):
    half = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.4}
    if family == "glm":
        experts = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 28}
        own = {"attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
        return transformers.Glm4MoeConfig(**COMMON | experts | own | {"rope_parameters": half} | changes)
    if family in ("flash", "glm-5"):
        experts = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 28}
        latent = {
            "q_lora_rank": 18,
            "kv_lora_rank": 28,
            "qk_nope_head_dim": 10,
            "qk_rope_head_dim": 8,
            "v_head_dim": 14,
        }
        fields = COMMON | experts | latent | changes
        del fields["head_dim"]
        fields["num_key_value_heads"] = fields["num_attention_heads"]
        if family == "flash":
            return transformers.Glm4MoeLiteConfig(**fields)
        # With few index heads, many scores would be zero, and transformers breaks ties in no set order.
        index = {"index_n_heads": 22, "index_head_dim": 12, "index_topk": 24, "first_k_dense_replace": 1}
        return transformers.GlmMoeDsaConfig(**index | {"indexer_types": ["full", "full", "shared", "full"]} | fields)
    if family in RECURRENT:
        return _recurrent_config(family, {"rope_parameters": half} | changes)
    if family == "minimax-3":
        own = {"num_local_experts": 6, "num_experts_per_tok": 2, "rope_parameters": half, "swiglu_limit": 1.5}
        own |= {"dense_intermediate_size": 36, "shared_intermediate_size": 28, "moe_layer_freq": [0, 1, 1, 1]}
        index = {"sparse_num_index_heads": 2, "sparse_block_size": 16, "sparse_topk_blocks": 3, "sparse_local_block": 1}
        fields = COMMON | own | {"index_head_dim": 12} | changes
        index |= {"sparse_index_dim": fields["index_head_dim"], "sparse_attention_freq": [0, 1, 1, 1]}
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        text = fields | {"sparse_attention_config": index}
        return transformers.MiniMaxM3VLConfig(text_config=text, vision_config=vision, projector_hidden_size=16)
    if family == "minimax":
        own = {"num_local_experts": 6, "num_experts_per_tok": 2, "rope_parameters": half}
        return transformers.MiniMaxM2Config(**COMMON | own | changes)
    multipliers = {"embedding_multiplier": 3, "attention_multiplier": 0.3, "residual_multiplier": 0.263}
    multipliers |= {"logits_scaling": 1.5, "rms_norm_eps": 0.05}  # Large enough for a wrong epsilon to show.
    if family == "granite":
        own = {"layer_types": ["attention"] * LAYERS, "position_embedding_type": "rope", "mamba_n_heads": 2}
        own |= {"num_local_experts": 0, "shared_intermediate_size": 36, "tie_word_embeddings": True}
        return transformers.GraniteMoeHybridConfig(**COMMON | multipliers | own | changes)
    if family == "granite-moe":
        own = {"num_local_experts": 6, "num_experts_per_tok": 3, "tie_word_embeddings": True}
        return transformers.GraniteMoeConfig(**COMMON | multipliers | own | changes)
    if family == "qwen2":
        return transformers.Qwen2Config(**COMMON | {"rope_parameters": dict(YARN)} | changes)
    if family == "qwen3":
        return transformers.Qwen3Config(**COMMON | {"tie_word_embeddings": True} | changes)
    if family == "qwen3-moe":
        own = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 28, "norm_topk_prob": True}
        return transformers.Qwen3MoeConfig(**COMMON | own | changes)
    if family == "smollm3":
        return transformers.SmolLM3Config(**COMMON | {"no_rope_layer_interval": 2, "pad_token_id": None} | changes)
    if family == "granite-3":
        return transformers.GraniteConfig(**COMMON | multipliers | changes)
    return transformers.LlamaConfig(**COMMON | {"tie_word_embeddings": True} | changes)


def _recurrent_config(family, changes):
    """The third layer attends, so that a cut can leave a stage with only one kind of cache."""
    kinds = ["linear_attention", "linear_attention", "full_attention", "linear_attention"]
    text = COMMON | {"layer_types": kinds, "pad_token_id": None}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 16}
    if family == "glm-5-next":
        text |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 28, "swiglu_limit": 1.5}
        text |= {"q_lora_rank": 18, "kv_lora_rank": 28, "qk_nope_head_dim": 10, "v_head_dim": 14}
        text |= {"index_n_heads": 22, "index_head_dim": 12, "index_topk": 24, "index_kpool": 4}
        text |= {"first_k_dense_replace": 1, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
        text |= {"mla_use_nope": True} | {name: value for name, value in changes.items() if name != "rope_parameters"}
        heads = text["num_key_value_heads"] = text["num_attention_heads"]
        linear = {"num_heads": heads, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
        vision |= {"projection_intermediate_size": 16}
        return transformers.Glm5NextConfig(text_config={"linear_attn_config": linear} | text, vision_config=vision)
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
    text |= {"linear_value_head_dim": 80}
    if family == "qwen3.5":
        return transformers.Qwen3_5Config(text_config=text | changes, vision_config=vision)
    text |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 28}
    text |= {"shared_expert_intermediate_size": 36}
    return transformers.Qwen3_5MoeConfig(text_config=text | changes, vision_config=vision)


def randomise(module, seed, gain=1):
    """Values that bfloat16 holds exactly. Norms and router biases are random too, or a mistake in them would hide."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        value = (
            gain + 0.3 * noise if "norm" in name else noise * (0.2 if tensor.ndim == 1 else tensor.shape[-1] ** -0.5)
        )
        if "dt_bias" in name:  # A state then lasts for tens of tokens, and so a fault in it shows.
            value = noise - 4
        if "linear_attn.norm" in name or name.endswith("_hc.scale"):
            value = 1 + 0.3 * noise
        tensor.copy_(value.bfloat16().float())


def oracle(family, seed=0, **changes):
    has_vision = family in ("minimax-3", *RECURRENT)
    auto = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    model = auto.from_config(config_of(family, **changes), dtype=torch.float32).eval()
    model.set_experts_implementation("eager")  # The grouped one wants aligned sizes.
    randomise(
        model, seed, gain=0 if family.startswith(("minimax-3", "qwen3.5")) else 1
    )  # Their norms add the one themselves.
    return model


def mtp_oracle(model):
    if model.config.model_type != "glm4_moe":  # transformers has their layers and the MTP wrapper, but not together.
        layer = MtpLayer(model.config, type(model.model.layers[0]), type(model.model.norm), LAYERS - 1)
        mtp = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([layer])}).eval()
    else:
        mtp = MtpModel(model, 1).eval()
    randomise(mtp.layers, seed=7)
    return mtp


def mtp_tensors(mtp):
    """The layer under the names that GLM's checkpoints give it, with its experts one by one."""
    tensors = {}
    for name, tensor in mtp.layers[0].state_dict().items():
        name = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        if name == "mlp.experts.gate_up_proj":
            for index, both in enumerate(tensor):
                gate, up = both.chunk(2)
                tensors |= {f"mlp.experts.{index}.gate_proj.weight": gate, f"mlp.experts.{index}.up_proj.weight": up}
        elif name == "mlp.experts.down_proj":
            tensors |= {f"mlp.experts.{index}.down_proj.weight": down for index, down in enumerate(tensor)}
        else:
            tensors[name] = tensor
    return {f"model.layers.{LAYERS}.{name}": tensor.clone() for name, tensor in tensors.items()}


def add_tensors(folder, tensors):
    """In a file of their own that the index lists, as GLM-4.7 keeps its MTP layer."""
    safetensors.torch.save_file(tensors, folder / "mtp.safetensors")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(tensors, "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def save(model, folder, sharded=True):
    model.save_pretrained(folder, max_shard_size="100KB" if sharded else "1GB")
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder, extra=(), pieces=()):
    """One token for each byte, in the byte's own place. `pieces` follow the special tokens, and encode no prompt."""
    alphabet = bytes_to_unicode()
    spelled = ["".join(alphabet[byte] for byte in piece) for piece in pieces]
    names = [alphabet[byte] for byte in range(256)] + (["<s>", "</s>", *extra, *spelled] if pieces else [])
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({name: token for token, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *extra])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "</s>"}))


def logprobs_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


def successor_model(successors, family="llama", vocab=VOCAB, **changes):
    """A model whose reply is scripted: after token t it all but surely says successors[t], and otherwise ends."""
    model = oracle(
        family, vocab_size=vocab, hidden_size=vocab, num_attention_heads=2, tie_word_embeddings=False, **changes
    )
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if "o_proj" in name or "down_proj" in name:
                tensor.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(vocab))
        model.model.norm.weight.fill_(1)
        model.lm_head.weight.zero_()
        for token in range(vocab):
            model.lm_head.weight[successors.get(token, EOS), token] = 2
    return model


def echoing_mtp(model):
    """A head that passes its token's embedding through, and so is always right about a successor model."""
    mtp = mtp_oracle(model)
    with torch.no_grad():
        for name, tensor in mtp.layers[0].state_dict().items():
            if "o_proj" in name or "down_proj" in name:
                tensor.zero_()
            elif name in ("enorm.weight", "post_norm.weight"):
                tensor.fill_(1)
        mtp.layers[0].eh_proj.weight.copy_(torch.eye(VOCAB, 2 * VOCAB))
    return mtp
