"""From the `config.json` of a published head to its settings: SpecForge's, speculators' and z-lab's.

The formats count the trunk's layers differently. A *boundary* k here is the residual stream that enters layer k.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from models.errors import ModelError
from models.heads.config import DFlashConfig, Eagle3Config

Fields = Mapping[str, Any]

EAGLE3_ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM")
DFLASH_ARCHITECTURE = "DFlashDraftModel"
# Settings of later designs that build on DFlash. Without them their drafts would only be wrong.
UNSUPPORTED = ("conv_kernel_size", "selector_rank", "markov_rank", "attention_value_scale", "use_swa")
ROPE_FIELDS = ("rope_scaling", "rope_parameters")
LAYER_COUNT: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(gt=0, le=1024)])


def is_published_head(fields: Fields) -> bool:
    return any(name in fields for name in ("speculators_model_type", "dflash_config", "draft_vocab_size")) or any(
        name in str(fields.get("architectures")) for name in (*EAGLE3_ARCHITECTURES, DFLASH_ARCHITECTURE)
    )


def default_boundaries(depth: int) -> tuple[int, ...]:
    """EAGLE-3's, for a trunk of so many layers."""
    return 2, depth // 2, depth - 3


def parse_head_config(fields: Fields, depth: int, origin: str) -> Eagle3Config | DFlashConfig:
    """`depth` is the trunk's number of layers."""
    try:
        if "speculators_model_type" in fields:
            return _from_speculators(fields, depth)
        if "dflash_config" in fields or DFLASH_ARCHITECTURE in str(fields.get("architectures")):
            return _from_z_lab(fields, depth)
        return _from_specforge(fields, depth)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise ModelError(f"{origin}: {field + ': ' if field else ''}{fault['msg']}") from None
    except KeyError as error:
        raise ModelError(f"{origin} has no {error.args[0]}") from None
    except (TypeError, AttributeError, ValueError) as error:
        raise ModelError(f"{origin}: {error}") from None


def _from_specforge(fields: Fields, depth: int) -> Eagle3Config:
    ids = (fields.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids")
    if not ids:
        boundaries = fields.get("eagle_aux_hidden_state_layer_ids") or default_boundaries(depth)
    elif ids[0] == 1:  # These configs count in both ways. As in SGLang, a first id of 1 means the layers' outputs.
        boundaries = [layer + 1 for layer in ids]
    else:
        boundaries = ids
    return Eagle3Config.model_validate({**_layer_fields(fields), "boundaries": boundaries})


def _from_speculators(fields: Fields, depth: int) -> Eagle3Config | DFlashConfig:
    kind = fields["speculators_model_type"]
    if kind not in ("eagle3", "dflash"):
        raise ValueError(f"speculators_model_type {kind!r} is not supported; use an eagle3 or dflash head")
    own = {**fields, **_layer_fields({"model_type": "qwen3", **fields["transformer_layer_config"]})}
    if kind == "eagle3":
        own["boundaries"] = fields.get("eagle_aux_hidden_state_layer_ids") or default_boundaries(depth)
        return Eagle3Config.model_validate(own)
    is_causal = not fields.get("sliding_window_non_causal")
    own["boundaries"] = fields["aux_hidden_state_layer_ids"]
    own["causal_layers"] = [is_causal and window is not None for window in own["sliding_windows"]]
    return DFlashConfig.model_validate({"block_size": 8, **own, "qk_norm": True, "windows_end_at_anchor": True})


def _from_z_lab(fields: Fields, depth: int) -> DFlashConfig:
    own = _layer_fields({**fields, **(fields.get("dflash_config") or {})})
    for name in UNSUPPORTED:
        if own.get(name):
            raise ValueError(f"a DFlash head with {name} is not supported")
    ids = own.get("target_layer_ids") or _evenly_spaced(_layer_count(own), depth)
    is_causal = own.get("causal") if own.get("is_causal") is None else own["is_causal"]
    own["boundaries"] = [layer + 1 for layer in ids]
    own["causal_layers"] = [window is not None if is_causal is None else is_causal for window in own["sliding_windows"]]
    return DFlashConfig.model_validate({**own, "qk_norm": True})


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
