"""What `quantization_config` in a `config.json` says. Activations are never quantised, whatever it asks."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from models.errors import ModelError
from models.quant.formats import WORD

SUPPORTED = "use FP8, GGUF, --quantize, or AWQ, GPTQ or compressed-tensors in four bits"


class Fp8(NamedTuple):
    """The outputs and inputs that share a scale."""

    outputs: int
    inputs: int  # Zero for a whole row.


class Int4(NamedTuple):
    packing: Literal["awq", "gptq", "gptq_v2", "compressed-tensors"]
    group: int  # The inputs that share a scale and a zero point; zero for a whole row.
    act_order: bool = False  # The inputs of a group are not neighbours, and a tensor says which they are.
    may_lack_zeros: bool = False  # A matrix without zero points has them all at 8.


def parse_quantisation(fields: Mapping[str, Any], origin: str) -> Fp8 | Int4 | None:
    given = fields.get("quantization_config") or fields.get("compression_config")  # As early llm-compressor wrote it.
    if not given:
        return None
    try:
        method = given.get("quant_method")
        if method not in PARSERS:
            raise _UnsupportedError(method)
        return PARSERS[method](given)
    except _UnsupportedError as error:
        raise ModelError(f"{origin}: the quantisation {error} is not supported; {SUPPORTED}") from None
    except (AttributeError, KeyError, TypeError, ValueError, IndexError, OverflowError):
        raise ModelError(f"{origin}: quantization_config is malformed") from None


class _UnsupportedError(Exception):
    """Its argument names the quantisation."""


def _fp8(block: Any) -> Fp8:
    outputs, inputs = map(int, block or (1, 0))
    if outputs < 1 or inputs < 0 or inputs % WORD:
        raise _UnsupportedError(f"FP8 in blocks of {outputs}x{inputs}")
    return Fp8(outputs, inputs)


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


def _compressed_tensors(given: Mapping[str, Any]) -> Fp8 | Int4:
    groups = [group for group in given["config_groups"].values() if group["weights"]]  # Others quantise activations.
    schemes = [group["weights"] for group in groups]
    kinds = {f"{scheme['type']}{scheme['num_bits']}" for scheme in schemes}
    if given.get("transform_config"):
        kinds.add("transform_config")
    if (given.get("sparsity_config") or {}).get("format", "dense") != "dense":
        kinds.add("sparsity_config")
    if kinds == {"float8"}:
        return _fp8(schemes[0].get("block_structure"))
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


PARSERS: dict[str, Callable[[Mapping[str, Any]], Fp8 | Int4]] = {
    "fp8": lambda given: _fp8(given.get("weight_block_size")),
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
}
