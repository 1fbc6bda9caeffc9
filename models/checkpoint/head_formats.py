"""From the `config.json` of a published head to its settings: SpecForge's, speculators', z-lab's and MiniMax's.

The formats count the trunk's layers differently. A *boundary* k here is the residual stream that enters layer k.
"""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from models.errors import ModelError
from models.heads.config import DFlashConfig, Eagle3Config

Fields = Mapping[str, Any]

EAGLE3_ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM")
MINIMAX_ARCHITECTURE = "DSparkMiniMaxDraftModel"
BLOCK_ARCHITECTURES = re.compile(r"DFlash2?DraftModel|DSpark")
KINDS = "EAGLE-3, DFlash, DFlash 2 or DSpark"
# Designs whose configs and tensors pass for a kind that we run, by a word in their architecture or type.
OTHER_DESIGNS = {"domino": "Domino", "peagle": "P-EAGLE", "lilicorr": "LiLiCorr", "xpress": "XPress"}
PROJECTORS = None, "dflash", "dflash2", "dspark"
# Settings that we do not run. Without them a head's drafts would only be wrong.
UNSUPPORTED = ("attention_value_scale", "attention_sink_bias", "attention_output_gate", "dspark_hybrid_context_fusion")
# For these trunks SGLang takes SpecForge's ids as boundaries, unless the first is 1. For the rest it always adds one.
LATENT_TRUNKS = "glm4_moe_lite", "glm_moe_dsa"
SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": {},
    "dflash2": {"conv_kernel_size": 2, "selector_rank": 256, "sliding_window_non_causal": True},
    "dspark": {"markov_rank": 256},
}
MINIMAX_NAMES = {
    "dspark_ffn_hidden_size": "intermediate_size",
    "dspark_block_size": "block_size",
    "dspark_noise_token_id": "mask_token_id",
    "dspark_target_layer_ids": "target_layer_ids",
    "dspark_markov_rank": "markov_rank",
}
ROPE_FIELDS = ("rope_scaling", "rope_parameters")
LAYER_COUNT: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(gt=0, le=1024)])


def is_published_head(fields: Fields) -> bool:
    is_eagle3 = any(name in str(fields.get("architectures")) for name in EAGLE3_ARCHITECTURES)
    is_marked = "speculators_model_type" in fields or "draft_vocab_size" in fields
    return is_eagle3 or is_marked or _drafts_blocks(fields) or bool(_other_design(fields))


def flattened(fields: Fields) -> dict[str, Any]:
    """MiniMax's head has its fields under `text_config`, as its model does."""
    nested = fields.get("text_config")
    return (
        {**fields, **nested, "architectures": fields.get("architectures")} if isinstance(nested, dict) else {**fields}
    )


def default_boundaries(depth: int) -> tuple[int, ...]:
    """EAGLE-3's, for a trunk of so many layers."""
    return 2, depth // 2, depth - 3


def parse_head_config(fields: Fields, depth: int, origin: str, family: str) -> Eagle3Config | DFlashConfig:
    """`depth` is the trunk's number of layers, and `family` its `model_type`."""
    if design := _other_design(fields):
        raise ModelError(f"{origin} is of a {design} head, which is not supported; use an {KINDS} head")
    try:
        if "speculators_model_type" in fields:
            return _from_speculators(fields, depth)
        if MINIMAX_ARCHITECTURE in str(fields.get("architectures")):
            return _from_minimax(flattened(fields), depth)
        if _drafts_blocks(fields):
            return _from_z_lab(fields, depth)
        return _from_specforge(fields, depth, family)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise ModelError(f"{origin}: {field + ': ' if field else ''}{fault['msg']}") from None
    except KeyError as error:
        raise ModelError(f"{origin} has no {error.args[0]}") from None
    except (TypeError, AttributeError, ValueError) as error:
        raise ModelError(f"{origin}: {error}") from None


def _drafts_blocks(fields: Fields) -> bool:
    return "dflash_config" in fields or bool(BLOCK_ARCHITECTURES.search(str(fields.get("architectures"))))


def _other_design(fields: Fields) -> str | None:
    nested = fields.get("dflash_config")
    projector = (nested if isinstance(nested, dict) else fields).get("projector_type")
    words = f"{fields.get('architectures')} {fields.get('speculators_model_type')} {projector}".lower()
    return next((design for word, design in OTHER_DESIGNS.items() if word in words), None)


def _from_specforge(fields: Fields, depth: int, family: str) -> Eagle3Config:
    ids = (fields.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids")
    if not ids:
        boundaries = fields.get("eagle_aux_hidden_state_layer_ids") or default_boundaries(depth)
    elif ids[0] == 1 or family not in LATENT_TRUNKS:
        boundaries = [layer + 1 for layer in ids]
    else:
        boundaries = ids
    if fields.get("model_type") == "qwen2":  # The trunk's, left in a config whose layer is Llama's.
        fields = {**fields, "model_type": "llama"}
    return Eagle3Config.model_validate({**_layer_fields(fields), "boundaries": boundaries})


def _from_speculators(fields: Fields, depth: int) -> Eagle3Config | DFlashConfig:
    kind = fields["speculators_model_type"]
    if kind != "eagle3" and kind not in SPECULATORS_DEFAULTS:
        raise ValueError(f"speculators_model_type {kind!r} is not supported; use an {KINDS} head")
    own = {**fields, **_layer_fields({"model_type": "qwen3", **fields["transformer_layer_config"]})}
    if kind == "eagle3":
        own["boundaries"] = fields.get("eagle_aux_hidden_state_layer_ids") or default_boundaries(depth)
        return Eagle3Config.model_validate(own)
    own = SPECULATORS_DEFAULTS[kind] | own
    is_causal = not own.get("sliding_window_non_causal")
    own["boundaries"] = fields["aux_hidden_state_layer_ids"]
    own["causal_layers"] = [is_causal and window is not None for window in own["sliding_windows"]]
    return DFlashConfig.model_validate({"block_size": 8, **own, "qk_norm": True, "windows_end_at_anchor": True})


def _from_minimax(fields: Fields, depth: int) -> DFlashConfig:
    """Its layers are Qwen3's in shape. They slide, and yet a row sees its whole block."""
    if not fields.get("dspark_use_dense_ffn", True):
        raise ValueError("a DSpark head with experts is not supported")
    own = {ours: fields[theirs] for theirs, ours in MINIMAX_NAMES.items()}
    own["markov_head_type"] = fields.get("dspark_markov_head_type")
    return _from_z_lab({"causal": False, **fields, **own, "model_type": "qwen3"}, depth)


def _from_z_lab(fields: Fields, depth: int) -> DFlashConfig:
    """SpecForge's and DeepSeek's DSpark heads have this format too, with their settings nested or not."""
    own = {**fields, **(fields.get("dflash_config") or {})}
    _refuse_unsupported(own)
    if own.get("use_swa"):
        own["sliding_window"] = own.get("swa_window_size") or own["sliding_window"]
        own["layer_types"] = ["sliding_attention"] * _layer_count(own)
    if own.get("markov_rank") or "DSpark" in str(own.get("architectures")):
        own.setdefault("sample_from_anchor", own.get("shift_label", not own.get("dspark_bonus_anchor")))
    own = _layer_fields(own)
    ids = own.get("target_layer_ids") or _evenly_spaced(_layer_count(own), depth)
    is_causal = own.get("causal") if own.get("is_causal") is None else own["is_causal"]
    own["boundaries"] = [layer + 1 for layer in ids]
    own["causal_layers"] = [window is not None if is_causal is None else is_causal for window in own["sliding_windows"]]
    return DFlashConfig.model_validate({**own, "qk_norm": True})


def _refuse_unsupported(fields: Fields) -> None:
    found = [name for name in UNSUPPORTED if fields.get(name)]
    if fields.get("projector_type") not in PROJECTORS:
        found.append(f"projector_type {fields['projector_type']!r}")
    if fields.get("rope_is_neox_style") is False:
        found.append("interleaved RoPE")
    if found:
        raise ValueError(f"a head with {found[0]} is not supported")


def _evenly_spaced(count: int, depth: int) -> list[int]:
    """z-lab's default: one layer's output for each of the head's layers."""
    if count == 1:
        return [depth // 2]
    return [round(1 + place * (depth - 4) / (count - 1)) for place in range(count)]


def _layer_fields(fields: Fields) -> dict[str, Any]:
    model_type = fields.get("model_type", "llama")
    if model_type not in ("llama", "qwen3"):
        raise ValueError(f"a head's layers must be llama's or qwen3's, and these are {model_type}'s")
    layer_types = fields.get("layer_types") or ["full_attention"] * _layer_count(fields)
    windows = [fields.get("sliding_window") if kind == "sliding_attention" else None for kind in layer_types]
    derived = {"model_type": model_type, "qk_norm": model_type == "qwen3", "sliding_windows": windows}
    ropes = {name: _with_attention_factor(fields[name]) for name in ROPE_FIELDS if fields.get(name)}
    return {"rms_norm_eps": 1e-6, **fields, **derived, **ropes}


def _layer_count(fields: Fields) -> int:
    try:
        return LAYER_COUNT.validate_python(fields["num_hidden_layers"])
    except ValidationError as error:
        raise ValueError(f"num_hidden_layers: {error.errors()[0]['msg']}") from None


def _with_attention_factor(rope: Fields) -> dict[str, Any]:
    """YaRN's may be given as DeepSeek gives it, by two numbers. As in transformers, one alone means nothing."""
    rest = dict(rope)
    mscale = rest.pop("mscale", None)
    mscale_all_dim = rest.pop("mscale_all_dim", None)
    if mscale and mscale_all_dim and not rest.get("attention_factor"):
        growth = 0.1 * math.log(max(rest["factor"], 1))
        rest["attention_factor"] = (1 + mscale * growth) / (1 + mscale_all_dim * growth)
    return rest
