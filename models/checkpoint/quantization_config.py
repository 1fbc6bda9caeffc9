"""How a checkpoint says that it is quantised. Activations and KV are never quantised, whatever it asks."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from models.checkpoint.files import Files, read_json
from models.checkpoint.modules import EVERY, Modules
from models.errors import ModelError
from models.quant.formats import FP8, MXFP8, NVFP4, WORD, Format

MODELOPT_CONFIG = "hf_quant_config.json"
SUPPORTED = "use FP8, MXFP8, NVFP4, GGUF, --quantize, or AWQ, GPTQ, AutoRound or compressed-tensors in four bits"
EXCLUSIONS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
FP8_BY_ROW = dataclasses.replace(FP8, block=0)
MODELOPT_FORMATS = {
    "FP8": FP8_BY_ROW,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_BY_ROW,
    "FP8_PB_WO": FP8,
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
Packing = Literal["awq", "gptq", "gptq_v2", "compressed-tensors"]
AUTO_ROUND_PACKINGS: dict[str, Packing] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto_round": "gptq_v2",  # These two store zero points as they are.
    "auto_round:gptqmodel": "gptq_v2",
}


class SmallFloats(NamedTuple):
    """FP8, MXFP8 and NVFP4, in any mix. A matrix's own tensors say which it is, and `formats` only foretells that."""

    formats: Sequence[tuple[Modules, Format]]  # The first that names a module holds. A block of 0 is a whole row.
    fp8_block: tuple[int, int] = (128, 128)  # The outputs and inputs that share a scale, where FP8 has blocks.
    unquantised: Modules = Modules()


class Int4(NamedTuple):
    packing: Packing
    group: int  # The inputs that share a scale and a zero point; zero for a whole row.
    act_order: bool = False  # The inputs of a group are not neighbours, and a tensor says which they are.
    may_lack_zeros: bool = False  # A matrix without zero points has them all at 8.
    unquantised: Modules = Modules()


Scheme = SmallFloats | Int4


def read_quantisation(files: Files, fields: Mapping[str, Any], origin: str) -> Scheme | None:
    """From the fields of `config.json`, or else from the file in which ModelOpt says it."""
    if scheme := parse_quantisation(fields, origin):
        return scheme
    given = read_json(files, MODELOPT_CONFIG)
    return _parse(_modelopt, given.get("quantization", given), files.origin(MODELOPT_CONFIG))


def parse_quantisation(fields: Mapping[str, Any], origin: str) -> Scheme | None:
    given = fields.get("quantization_config") or fields.get("compression_config")  # As early llm-compressor wrote it.
    return _parse(_by_method, given, origin)


class _UnsupportedError(Exception):
    """Its argument names the quantisation."""


def _parse(parser: Callable[[Mapping[str, Any]], Scheme | None], given: Any, origin: str) -> Scheme | None:
    try:
        if not given or not (scheme := parser(given)):
            return None
        excluded = [entry for key in EXCLUSIONS for entry in given.get(key) or ()]
        excluded += [f"re:{rule[2:]}" for rule in given.get("dynamic") or () if rule.startswith("-:")]  # GPTQModel's.
        return scheme._replace(unquantised=Modules.of(excluded)) if excluded else scheme
    except _UnsupportedError as error:
        raise ModelError(f"{origin}: the quantisation {error} is not supported; {SUPPORTED}") from None
    except (AttributeError, KeyError, TypeError, ValueError, IndexError, OverflowError):
        raise ModelError(f"{origin}: quantization_config is malformed") from None


def _by_method(given: Mapping[str, Any]) -> Scheme | None:
    method = given.get("quant_method") or ("modelopt" if "quant_algo" in given else None)
    if method not in PARSERS:
        raise _UnsupportedError(method)
    return PARSERS[method](given)


def _fp8_block(block: Any) -> tuple[int, int]:
    outputs, inputs = map(int, block)
    if outputs < 1 or inputs < 1 or inputs % WORD:
        raise _UnsupportedError(f"FP8 in blocks of {outputs}x{inputs}")
    return outputs, inputs


def _fp8(given: Mapping[str, Any]) -> SmallFloats:
    """MiniMax declares its NVFP4 experts here too."""
    formats = []
    if algorithm := given.get("moe_quant_algo"):
        if algorithm.upper() != "NVFP4":
            raise _UnsupportedError(f"{algorithm} in the experts")
        formats.append((Modules.of(["experts"]), _nvfp4(given.get("group_size"))))
    if given["quant_method"] == "mxfp8":
        return SmallFloats([*formats, (EVERY, MXFP8)])
    if not given.get("weight_block_size"):
        return SmallFloats([*formats, (EVERY, FP8_BY_ROW)])
    block = _fp8_block(given["weight_block_size"])
    return SmallFloats([*formats, (EVERY, dataclasses.replace(FP8, block=block[1]))], block)


def _nvfp4(group: Any) -> Format:
    if group not in (None, NVFP4.group):
        raise _UnsupportedError(f"four-bit floats in groups of {int(group)}, rather than NVFP4's {NVFP4.group},")
    return NVFP4


def _modelopt(given: Mapping[str, Any]) -> SmallFloats | None:
    """None where no algorithm is named: only the KV is quantised, or the algorithm is in ModelOpt's own file."""

    def format_of(settings: Mapping[str, Any]) -> Format:
        if (form := MODELOPT_FORMATS.get(settings["quant_algo"].upper())) is None:
            raise _UnsupportedError(f"{settings['quant_algo']}, from ModelOpt,")
        return _nvfp4(settings.get("group_size")) if form == NVFP4 else form

    if not given.get("quant_algo"):
        return None
    if given["quant_algo"] != "MIXED_PRECISION":
        return SmallFloats([(EVERY, format_of(given))])
    modules: dict[Format, list[str]] = {}
    for module, settings in given.get("quantized_layers", {}).items():
        modules.setdefault(format_of(settings), []).append(module)
    return SmallFloats([(Modules.of(names), form) for form, names in modules.items()]) if modules else None


def _check_bits(method: str, bits: Any) -> None:
    if bits != 4:
        raise _UnsupportedError(f"{method} in {int(bits)} bits")


def _group(method: str, size: Any) -> int:
    group = max(int(size or 0), 0)  # -1 stands for a whole row.
    if group % WORD:
        raise _UnsupportedError(f"{method} in groups of {group}, which is no multiple of {WORD},")
    return group


def _awq(given: Mapping[str, Any]) -> Int4:
    _check_bits("AWQ", given.get("bits", given.get("w_bit", 4)))
    layout = (given.get("version") or given.get("format") or "gemm").lower()
    if given.get("backend") == "llm-awq":
        layout = "llm-awq"
    if layout != "gemm":
        raise _UnsupportedError(f"AWQ in the {layout} layout, rather than gemm,")
    return Int4("awq", _group("AWQ", given.get("group_size", given.get("q_group_size", 128))))


def _gptq(given: Mapping[str, Any]) -> Int4:
    _check_bits("GPTQ", given["bits"])
    for overrides in (given.get("dynamic") or {}).values():
        _check_bits("GPTQ", (overrides or {}).get("bits", 4))
    layout = (given.get("checkpoint_format") or given.get("format") or "gptq").lower()
    if rotation := given.get("rotation"):  # The inputs of some matrices would have to be rotated too.
        raise _UnsupportedError(f"GPTQ with a {rotation} rotation")
    if given.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise _UnsupportedError(f"GPTQ in the {layout} layout")
    group = _group("GPTQ", given.get("group_size", 128))
    act_order = bool(group and given.get("desc_act") and not given.get("static_groups"))
    return Int4("gptq" if layout == "gptq" else "gptq_v2", group, act_order)


def _auto_round(given: Mapping[str, Any]) -> Int4:
    own = given.get("extra_config") or {}  # The modules that have settings of their own.
    unquantised = [module for module, settings in own.items() if settings.get("bits", 4) >= 16]
    for settings in given, *(own[module] for module in own.keys() - unquantised):
        if (kind := settings.get("data_type", "int")) not in ("int", "int_sym", "int_asym"):
            raise _UnsupportedError(f"AutoRound in {kind}")
        _check_bits("AutoRound", settings.get("bits", 4))
    layout = given.get("packing_format") or given.get("backend") or "auto"  # Early versions wrote the second.
    if (packing := AUTO_ROUND_PACKINGS.get(layout)) is None:
        raise _UnsupportedError(f"AutoRound in the {layout} layout")
    modules = Modules.of(f"re:{module}" if "*" in module else module for module in unquantised)
    return Int4(packing, _group("AutoRound", given.get("group_size", 128)), unquantised=modules)


def _compressed_floats(groups: Sequence[Mapping[str, Any]], layout: str | None) -> SmallFloats:
    formats = []
    block = 128, 128
    for group in groups:
        weights = group["weights"]
        if weights["num_bits"] == 4:
            form = _nvfp4(weights["group_size"])
            if (own := group.get("format") or layout) != "nvfp4-pack-quantized":
                raise _UnsupportedError(f"NVFP4 in the {own} layout, rather than nvfp4-pack-quantized,")
        elif weights.get("block_structure"):
            block = _fp8_block(weights["block_structure"])
            form = dataclasses.replace(FP8, block=block[1])
        else:
            form = MXFP8 if weights.get("group_size") == MXFP8.block else FP8_BY_ROW
        targets = group.get("targets") or ["Linear"]
        formats.append((EVERY if "Linear" in targets else Modules.of(targets), form))
    return SmallFloats(sorted(formats, key=lambda named: named[0] == EVERY), block)  # A name outranks a class.


def _compressed_tensors(given: Mapping[str, Any]) -> Scheme:
    groups = [group for group in given["config_groups"].values() if group["weights"]]  # Others quantise activations.
    schemes = [group["weights"] for group in groups]
    kinds = {f"{scheme['type']}{scheme['num_bits']}" for scheme in schemes}
    if given.get("transform_config"):
        kinds.add("transform_config")
    if (given.get("sparsity_config") or {}).get("format", "dense") != "dense":
        kinds.add("sparsity_config")
    if kinds and kinds <= {"float4", "float8"}:
        return _compressed_floats(groups, given.get("format"))
    if kinds != {"int4"}:
        raise _UnsupportedError(f"compressed-tensors with {', '.join(sorted(kinds)) or 'no quantised weights'}")
    for group in groups:
        if (layout := group.get("format") or given.get("format")) != "pack-quantized":
            raise _UnsupportedError(f"compressed-tensors in the {layout} layout, rather than pack-quantized,")
    sizes = [_group("compressed-tensors", scheme.get("group_size")) for scheme in schemes]
    return Int4(
        "compressed-tensors",
        sizes[0],
        act_order=any(scheme.get("actorder") in (True, "group", "dynamic") for scheme in schemes),
        may_lack_zeros=any(scheme.get("symmetric", True) for scheme in schemes),
    )


PARSERS: dict[str, Callable[[Mapping[str, Any]], Scheme | None]] = {
    "fp8": _fp8,
    "mxfp8": _fp8,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "modelopt_mixed": _modelopt,
    "awq": _awq,
    "awq_marlin": _awq,  # It names the kernel that vLLM should use, and not another layout.
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
}
