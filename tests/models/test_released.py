"""The loader asks for exactly the tensors of the released checkpoints."""

import pytest

from bench.fixtures.released import RELEASED
from bench.fixtures.synthetic import config_of
from models.checkpoint.assumed import Assumed
from models.checkpoint.loader import tensors_of
from models.heads.mtp import MtpHead
from models.quant.formats import BF16, FP8
from models.trunk import Trunk


def mlp(prefix, hidden, width, names=("gate_proj", "up_proj", "down_proj")):
    return {
        f"{prefix}.{name}": shape for name, shape in zip(names, [(width, hidden)] * 2 + [(hidden, width)], strict=True)
    }


def released(model):
    """Names and shapes, written out from the checkpoints' own lists."""
    depth, hidden, vocab, experts, dense, width = {
        "glm-4.7": (92, 5120, 151552, 160, 3, 12288),
        "glm-4.7-flash": (47, 2048, 154880, 64, 1, 10240),
        "minimax-m2.7": (62, 3072, 200064, 256, 0, 0),
    }[model]
    attention = {
        "glm-4.7": {"q_proj": (12288, 5120), "k_proj": (1024, 5120), "v_proj": (1024, 5120), "o_proj": (5120, 12288)}
        | {"q_proj.bias": (12288,), "k_proj.bias": (1024,), "v_proj.bias": (1024,), "q_norm": (128,), "k_norm": (128,)},
        "glm-4.7-flash": {
            "q_a_proj": (768, 2048),
            "q_a_layernorm": (768,),
            "q_b_proj": (5120, 768),
            "o_proj": (2048, 5120),
        }
        | {"kv_a_proj_with_mqa": (576, 2048), "kv_a_layernorm": (512,), "kv_b_proj": (8960, 512)},
        "minimax-m2.7": {"q_proj": (6144, 3072), "k_proj": (1024, 3072), "v_proj": (1024, 3072), "o_proj": (3072, 6144)}
        | {"q_norm": (6144,), "k_norm": (1024,)},
    }[model]
    tensors = {"lm_head": (vocab, hidden), "model.embed_tokens": (vocab, hidden), "model.norm": (hidden,)}
    for index in range(depth + bool(dense)):
        own = {f"self_attn.{name}": shape for name, shape in attention.items()}
        own |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (hidden,))
        if index < dense:
            own |= mlp("mlp", hidden, width)
        elif dense:
            own |= {"mlp.gate": (experts, hidden), "mlp.gate.e_score_correction_bias": (experts,)}
            for expert in "shared_experts", *(f"experts.{n}" for n in range(experts)):
                own |= mlp(f"mlp.{expert}", hidden, 1536)
        else:
            own |= {"block_sparse_moe.gate": (256, hidden), "block_sparse_moe.e_score_correction_bias": (256,)}
            for expert in range(experts):
                own |= mlp(f"block_sparse_moe.experts.{expert}", hidden, 1536, ("w1", "w3", "w2"))
        if index == depth:
            own |= {"eh_proj": (hidden, 2 * hidden)} | dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], (hidden,))
        tensors |= {f"model.layers.{index}.{name}": shape for name, shape in own.items()}
    return {name if name.endswith("bias") else f"{name}.weight": shape for name, shape in tensors.items()}


# The releases' own counts include what is not asked for by name: GLM's second copies of the embedding and the
# head in its MTP layer, and a scale for each of MiniMax's FP8 matrices.
@pytest.mark.parametrize(("model", "count"), [("glm-4.7", 44691), ("glm-4.7-flash", 9703), ("minimax-m2.7", 96103)])
def test_the_stages_together_ask_for_the_real_list(model, count):
    config, asked = config_of(model), {}
    depth = config.num_hidden_layers
    for layers in range(2), range(2, 30), range(30, depth):
        asked |= tensors_of(lambda weights, layers=layers: Trunk(weights, config, layers), Assumed(BF16))
    if has_head := "num_nextn_predict_layers" in RELEASED[model]:
        asked |= tensors_of(lambda weights: MtpHead(weights / f"model.layers.{depth}", config), Assumed(BF16))
    assert asked == released(model)
    fp8 = Assumed(FP8)
    scales = sum(fp8.format(name, shape).quantised for name, shape in asked.items() if ".gate." not in name)
    assert len(asked) + (2 if has_head else scales) == count
