"""From a `config.json` to its family."""

import logging
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import ValidationError

from models.checkpoint.quantization_config import Int4, parse_quantisation
from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.errors import ModelError
from models.glm import hybrid as glm5_next
from models.glm import latent as flash
from models.glm import model as glm
from models.glm import sparse as glm5
from models.granite import model as granite
from models.layers.attention import Attention, GroupedAttention
from models.layers.stack import BuildLayer
from models.llama import model as llama
from models.llama import smollm3
from models.minimax import model as minimax
from models.minimax import sparse as minimax3
from models.qwen import hybrid as qwen35
from models.qwen import model as qwen

log = logging.getLogger(__name__)


class Family(NamedTuple):
    config: type[ModelConfig]
    build_layer: BuildLayer
    # For a head that `train_mtp` makes. It must fill the same kind of pool as the family's layers.
    build_head_attention: Callable[[Weights, Any], Attention] = GroupedAttention


FAMILIES = {
    "glm4_moe": Family(glm.GlmConfig, glm.build_layer),
    "glm4_moe_lite": Family(flash.FlashConfig, flash.build_layer, flash.LatentAttention),
    "glm_moe_dsa": Family(glm5.Glm5Config, glm5.build_layer, flash.LatentAttention),
    "glm5_next": Family(glm5_next.Glm5NextConfig, glm5_next.build_layer, flash.LatentAttention),
    "minimax_m2": Family(minimax.MiniMaxConfig, minimax.build_layer),
    "minimax_m3_vl": Family(minimax3.MiniMax3Config, minimax3.build_layer),
    "llama": Family(llama.LlamaConfig, llama.build_layer),
    "smollm3": Family(smollm3.SmolLm3Config, smollm3.build_layer),
    "granite": Family(granite.GraniteConfig, granite.build_layer),
    "granitemoe": Family(granite.MixtureConfig, granite.build_mixture_layer),
    "granitemoehybrid": Family(granite.HybridConfig, granite.build_hybrid_layer),
    "qwen2": Family(qwen.Qwen2Config, qwen.build_qwen2_layer),
    "qwen3": Family(qwen.Qwen3Config, qwen.build_qwen3_layer),
    "qwen3_moe": Family(qwen.Qwen3MoeConfig, qwen.build_qwen3_layer),
    "qwen3_5": Family(qwen35.Qwen35Config, qwen35.build_layer),
    "qwen3_5_moe": Family(qwen35.Qwen35MoeConfig, qwen35.build_layer),
}
INDEXED = "deepseek_sparse_attention", "minimax_m3_sparse"  # Earlier transformers' names for that type of layer.
# Fields that would change the maths, with the values that do not. Null never does.
SWITCHES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "clip_qkv", "swiglu_limit"), ()),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "n_routed_experts"), (0,)),
    **dict.fromkeys(("use_sliding_window", "attention_bias", "mlp_bias", "use_qk_norm", "rope_interleave"), (False,)),
    **dict.fromkeys(("topk_group", "n_group", "moe_layer_freq", "logit_scale", "routed_scaling_factor"), (1,)),
    **dict.fromkeys(("use_mrope", "qkv_bias"), (False,)),
    "shared_expert_intermediate_size": (0,),
    "dual_chunk_attention_config": (),
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
}
# Fields that are read elsewhere, or that matter only to training or to other programs.
INERT = re.compile(
    r"_.*|.*_token_ids?|.*_(dropout|version|noise|coef)|(output|return|is|unsloth|transformers\.js)_.*|.*mtp.*|architectures"
    r"|auto_map|torch_dtype|use_cache|initializer_range|pretraining_tp|quantization_config|num_nextn_predict_layers"
    r"|rope_(theta|scaling)|partial_rotary_factor|rotary_dim|qk_head_dim|(mlp_)?layer_types|id2label|label2id|ep_size"
    r"|num_experts|max_window_layers|compression_config|index_(topk_(freq|pattern)|skip_topk_offset)"
    r"|init_method|layers_block_type|mamba_.*|time_step_limit|full_attention_interval"  # Mamba is refused.
)


def family_of(config: ModelConfig) -> Family:
    return FAMILIES[config.model_type]


def text_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A model that also takes images has its language model's fields under `text_config`."""
    if not isinstance(text := fields.get("text_config"), dict):
        return fields
    dtype = fields.get("dtype") or fields.get("torch_dtype") or text.get("dtype")
    is_tied = bool(fields.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    return text | {"model_type": fields.get("model_type"), "dtype": dtype, "tie_word_embeddings": is_tied}


def parse_config(fields: dict[str, Any], origin: str) -> ModelConfig:
    model_type = fields.get("model_type")
    if isinstance(model_type, str):  # A language model that was saved without its vision tower has this suffix.
        model_type = model_type.removesuffix("_text")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ModelError(f"{origin}: model_type {model_type!r} is not supported; use one of {', '.join(FAMILIES)}")
    if isinstance(parse_quantisation(fields, origin), Int4):
        fields = fields | {"dtype": "bfloat16"}  # As for a quantised GGUF. Most say float16, which means float32 here.
    fields = text_fields(fields) | {"model_type": model_type}
    if isinstance(kinds := fields.get("layer_types"), list):
        fields = fields | {"layer_types": ["indexed_attention" if kind in INDEXED else kind for kind in kinds]}
    try:
        config = FAMILIES[model_type].config.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        found = "" if isinstance(fault["input"], dict | list) else f", not {fault['input']!r}"
        raise ModelError(f"{origin}: {field + ': ' if field else ''}{fault['msg']}{found}") from None
    except TypeError as error:
        raise ModelError(f"{origin}: malformed rope settings ({error})") from None
    _check_the_rest({name: value for name, value in fields.items() if value is not None}, config, origin)
    return config


def _check_the_rest(fields: dict[str, Any], config: ModelConfig, origin: str) -> None:
    """Refuses what we know would change the maths, and names what we do not know at all."""
    layers = range(config.num_hidden_layers)
    rest = fields.keys() - type(config).model_fields.keys()
    allowed = SWITCHES | {
        "layer_types": (config.attention_types(),),
        "mlp_layer_types": (["sparse" if config.has_experts(index) else "dense" for index in layers],),
    }
    if fields.get("use_sliding_window") is False:
        rest -= {"sliding_window"}
    for name in sorted(rest & allowed.keys()):
        if fields[name] not in allowed[name]:
            raise ModelError(
                f"{origin}: {name} is {str(fields[name])[:60]}, which {config.model_type} does not support"
            )
    if unknown := sorted(name for name in rest - allowed.keys() if not INERT.fullmatch(name)):
        log.warning("%s: unknown, and assumed not to change the maths: %s", origin, ", ".join(unknown))
