"""What people's uploads say of themselves, and what a plan makes of that before any weight is read."""

import json
import shutil

import numpy as np
import pytest

from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import NativeHead
from models.checkpoint.loader import tensors_of
from models.checkpoint.quantization_config import Int4, parse_quantisation
from models.errors import ModelError
from models.trunk import Trunk
from tests import small_float_writers
from tests.small_float_writers import MINIMAX, fp8, mxfp8, nvfp4

INDEX = "model.safetensors.index.json"
AWQ = {"quant_method": "awq_marlin", "bits": 4, "group_size": 128, "version": "gemm"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "data_type": "int", "group_size": 64}
# A matrix each of attention, a shared expert and a routed expert.
MODULES = [
    f"model.layers.1.{name}" for name in ("self_attn.o_proj", "mlp.shared_experts.up_proj", "mlp.experts.2.up_proj")
]


def float_group(bits, group, targets, layout):
    weights = {"type": "float", "num_bits": bits, "group_size": group}
    return {"weights": weights, "targets": targets, "format": layout}


def compressed(*groups):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {f"group_{n}": each for n, each in enumerate(groups)},
    }


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        (AWQ, Int4("awq", 128)),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, Int4("gptq", 64)),
        (AUTO_ROUND | {"packing_format": "auto_round"}, Int4("gptq_v2", 64)),
        (AUTO_ROUND | {"backend": "auto_round:awq"}, Int4("awq", 64)),
    ],
)
def test_other_names_for_the_four_bit_packings_are_read(config, scheme):
    assert parse_quantisation({"quantization_config": config}, "config.json") == scheme


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (AUTO_ROUND | {"data_type": "mx_fp"}, "AutoRound in mx_fp"),
        (AUTO_ROUND | {"extra_config": {"model.layers.0.mlp.up_proj": {"bits": 8}}}, "AutoRound in 8 bits"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "AutoRound in the auto_round:mlx layout"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ, from ModelOpt,"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        (MINIMAX | {"moe_quant_algo": "MXFP4"}, "MXFP4 in the experts"),
        (compressed(float_group(4, 32, ["Linear"], "mxfp4-pack-quantized")), "four-bit floats in groups of 32"),
        (AWQ | {"ignore": ["re:("]}, "malformed"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(config, message):
    with pytest.raises(ModelError, match=message):
        parse_quantisation({"quantization_config": config}, "config.json")


def planned(source, folder, config, files):
    """The formats of `MODULES`, from a config and these other files."""
    fields = json.loads((source / "config.json").read_text()) | {"dtype": "bfloat16", "quantization_config": config}
    for name, content in (files | {"config.json": fields}).items():
        (folder / name).write_text(json.dumps(content))
    expected = Checkpoint(str(folder), folder).expected
    return " ".join(expected.format(f"{module}.weight", (256, 256)).name for module in MODULES)


@pytest.mark.parametrize(
    ("config", "modelopt", "formats"),
    [
        (AWQ | {"modules_to_not_convert": ["shared_experts", "up"]}, None, "INT4_BF16 BF16 INT4_BF16"),
        (AUTO_ROUND | {"extra_config": {MODULES[0]: {"bits": 16}}}, None, "BF16 INT4_BF16 INT4_BF16"),
        (MINIMAX, None, "MXFP8 MXFP8 NVFP4"),
        (MINIMAX | {"ignored_layers": [f"language_model.{MODULES[0]}"]}, None, "BF16 MXFP8 NVFP4"),
        ({"quant_algo": "FP8", "ignore": ["lm_head"]}, None, "FP8 FP8 FP8"),
        (None, {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.1.self_attn*"]}, "BF16 NVFP4 NVFP4"),
        (None, {"quant_algo": None, "kv_cache_quant_algo": "FP8"}, "BF16 BF16 BF16"),
        (
            {"quant_method": "modelopt"},
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {MODULES[1]: {"quant_algo": "MXFP8"}}},
            "BF16 MXFP8 BF16",
        ),
        (
            compressed(
                float_group(8, 32, ["Linear"], "mxfp8-quantized"),
                float_group(4, 16, [r"re:.*\.experts\..*"], "nvfp4-pack-quantized"),
            )
            | {"ignore": ["re:.*self_attn"]},
            None,
            "BF16 MXFP8 NVFP4",
        ),
    ],
)
def test_with_only_configs_a_plan_goes_by_the_modules_that_they_name(checkpoint, tmp_path, config, modelopt, formats):
    files = {"hf_quant_config.json": {"quantization": modelopt}} if modelopt else {}
    assert planned(checkpoint("glm")[1], tmp_path, config, files) == formats


def test_the_index_shows_what_awq_left_in_floats(checkpoint, tmp_path):
    names = f"{MODULES[0]}.weight", f"{MODULES[1]}.weight", "model.layers.1.mlp.experts.0.up_proj.qweight"
    index = {"weight_map": dict.fromkeys(names, "absent.safetensors")}
    assert planned(checkpoint("glm")[1], tmp_path, AWQ, {INDEX: index}) == "BF16 BF16 INT4_BF16"


def test_the_index_foretells_each_format_of_a_mix(aligned, tmp_path):
    def rounding(name):
        return nvfp4 if "up_proj" in name else mxfp8 if "q_proj" in name else fp8 if "o_proj" in name else None

    algorithms = {"q_proj": "MXFP8", "o_proj": "FP8", "mlp": "NVFP4"}
    layers = {module: {"quant_algo": algorithm} for module, algorithm in algorithms.items()}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    path, _ = small_float_writers.write(aligned("qwen2"), tmp_path, rounding, quantization_config=config)
    model = Checkpoint(str(path), tmp_path)
    shapes = tensors_of(lambda weights: Trunk(weights, model.config, range(4)), model.tensors)
    stored = {name: model.tensors.format(name, shape) for name, shape in shapes.items()}
    assert {form.name for form in stored.values()} == {"BF16", "NVFP4", "MXFP8", "FP8"}
    assert {name: model.expected.format(name, shape) for name, shape in shapes.items()} == stored


def test_an_mtp_file_that_the_index_omits_is_read_and_only_for_its_own_layer(checkpoint, tmp_path):
    whole = Checkpoint(str(checkpoint("glm")[1]), tmp_path)
    folder = shutil.copytree(checkpoint("glm")[1], tmp_path / "model")
    listed = json.loads((folder / INDEX).read_text())["weight_map"]
    kept = {name: file for name, file in listed.items() if file != "mtp.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": kept}))
    head = NativeHead(Checkpoint(str(folder), tmp_path))
    assert head.exists()
    for name in tensors_of(head.build, head.store):
        np.testing.assert_array_equal(head.store.values(name), whole.tensors.values(name))

    (folder / "mtp.safetensors").write_bytes(bytes(16))
    model = Checkpoint(str(folder), tmp_path)
    model.tensors.fetch(tensors_of(lambda weights: Trunk(weights, model.config, range(4)), model.tensors), print)
    with pytest.raises(ModelError, match=r"mtp\.safetensors is not a safetensors file"):
        NativeHead(model).exists()
