"""Qwen3.5 and GLM-5.3-Flash from GGUF, FP8, four bits and packages."""

import functools
import json
import re
from unittest import mock

import gguf
import numpy as np
import pytest
import torch

from bench.fixtures import random_gguf
from bench.fixtures.released import fields_of
from engine.errors import SettingsError
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import NativeHead
from models.checkpoint.loader import tensors_of
from models.checkpoint.packing import write_package
from models.checkpoint.stacked import parts_of
from models.errors import ModelError
from models.families import parse_config
from models.fingerprint import fingerprint_of
from models.trunk import Trunk
from tests import family_gguf, int4_writers, tiny, writers
from tests.helpers import Stages, assert_matches, quiet, random_tokens

LAYER = "model.language_model.layers."
MIXTURES = "qwen3.5-moe", "glm-5-next"
# What the releases keep in FP8. GLM's recurrent layers, its indexers and its `kv_b_proj` stay in floats.
IN_FP8 = {
    "qwen3.5-moe": r"(_proj|in_proj_qkv|in_proj_z)\.weight",
    "glm-5-next": r"(mlp\..*_proj|q_[ab]_proj|with_mqa|[24]\.self_attn\.o_proj)\.weight",
}


@pytest.fixture(scope="module")
def original(aligned, tmp_path_factory):
    """A family's folder, with an MTP layer under its released names that is the attending layer upside down."""

    @functools.cache
    def make(family):
        tensors, is_qwen = writers.tensors_in(aligned(family)), family != "glm-5-next"
        layer = "mtp.layers.0." if is_qwen else f"{LAYER}{tiny.LAYERS}."
        attending = [name for name in tensors if name.startswith(f"{LAYER}2.") and ".hc_" not in name]
        tensors |= {name.replace(f"{LAYER}2.", layer): tensors[name].flip(0) for name in attending}
        join, *norms = (
            [f"mtp.{name}" for name in ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")]
            if is_qwen
            else [layer + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        )
        rows = tensors["lm_head.weight"]
        tensors[f"{join}.weight"] = rows[:256].repeat(1, 2)
        tensors |= {f"{name}.weight": row.clone() for name, row in zip(norms, rows, strict=False)}
        return writers.rewritten(aligned(family), tmp_path_factory.mktemp(family) / "original", tensors)

    return make


def opened(path):
    return Checkpoint(str(path), path.parent)


def asked_of(checkpoint):
    config = checkpoint.config
    trunk = tensors_of(lambda weights: Trunk(weights, config, range(config.num_hidden_layers)), checkpoint.tensors)
    head = NativeHead(checkpoint)
    return trunk | (tensors_of(head.build, checkpoint.tensors) if head.exists() else {})


def assert_has_values(ours, tensors, atol=0.0):
    """`tensors` are under the released names. All but the vision tower's are read, and nothing else."""
    expected = {parts_of(name, tiny.LAYERS)[0]: x for name, x in tensors.items() if "visual" not in name}
    asked = asked_of(ours)
    if any("k_b_proj" in name for name in asked):
        for name in [name for name in expected if "kv_b_proj" in name]:
            for head, both in enumerate(expected.pop(name).chunk(ours.config.num_attention_heads)):
                keys, values = both.chunk(2)
                expected[name.replace("kv_b_proj", f"k_b_proj.{head}")] = keys.T
                expected[name.replace("kv_b_proj", f"v_b_proj.{head}")] = values
    assert asked.keys() == expected.keys()
    for name, shape in asked.items():
        np.testing.assert_allclose(
            ours.tensors.values(name), expected[name].reshape(shape), rtol=1e-6, atol=atol, err_msg=name
        )


def tiled_tensors(folder):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    return {name: family_gguf.tiled(name, x, text) for name, x in writers.tensors_in(folder).items()}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("family", tiny.RECURRENT)
def test_a_gguf_has_its_originals_fingerprint_and_values(original, tmp_path, caplog, family, fused):
    ours = opened(family_gguf.write_recurrent(original(family), tmp_path / "model.gguf", fused))
    assert ours.fingerprint == opened(original(family)).fingerprint
    assert_has_values(ours, tiled_tensors(original(family)), atol=2e-7)
    assert not caplog.records


def test_a_package_of_a_gguf_keeps_its_mtp_layer_and_its_order_of_heads(original, cache_dir, tmp_path):
    source = opened(family_gguf.write_recurrent(original("qwen3.5"), tmp_path / "model.gguf", fused=True))
    write_package(source, tmp_path / "package", "none", quiet)
    assert NativeHead(opened(tmp_path / "package")).exists()
    tokens = random_tokens(40)
    top = Stages(tmp_path / "package", cache_dir).top(tokens, [30, 10])
    assert_matches(writers.oracle_of(original("qwen3.5")), tokens, *top, 2e-4)


def test_an_older_gguf_gives_only_the_period_of_its_layers(original, tmp_path):
    settings = {"attention.recurrent_layers": None, "full_attention_interval": 3}
    ours = opened(family_gguf.write_recurrent(original("qwen3.5"), tmp_path / "model.gguf", settings=settings))
    assert ours.fingerprint == opened(original("qwen3.5")).fingerprint


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kda.gate_lower_bound": None}, "has no kda.gate_lower_bound"),
        ({"swiglu_clamp_shexp": [7.0] * 5}, "different limits"),
        ({"attention.indexer.kpool_select_tail": False}, "index_kpool_always_select_tail"),
        ({"attention.indexer.types": [True, True, False, True]}, "shares a selection"),
    ],
)
def test_a_gguf_with_other_maths_is_refused(original, tmp_path, settings, message):
    with pytest.raises(ModelError, match=message):
        opened(family_gguf.write_recurrent(original("glm-5-next"), tmp_path / "model.gguf", settings=settings))


def test_a_gguf_of_rotated_matrices_is_refused(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "qwen35")
    writer.add_uint32("prism.hadamard.version", 1)
    for step in writer.write_header_to_file, writer.write_kv_data_to_file, writer.close:
        step()
    with pytest.raises(ModelError, match="Hadamard"):
        opened(tmp_path / "model.gguf")


@pytest.mark.parametrize("model", ["qwen3.6-35b", "glm-5.3-flash"])
def test_a_random_gguf_has_its_config_and_every_tensor(tmp_path, caplog, model):
    small = {"hidden_size": 256, "moe_intermediate_size": 256, "vocab_size": 300, "num_nextn_predict_layers": None}
    if model == "glm-5.3-flash":
        small |= {"num_attention_heads": 2, "linear_num_heads": 2, "q_lora_rank": 256, "first_k_dense_replace": 1}
    fields = fields_of(model, experts=8, num_hidden_layers=4, **small)
    with mock.patch.object(random_gguf, "DRAWN", 101):
        random_gguf.write_fields(tmp_path / "model.gguf", fields)
    ours = opened(tmp_path / "model.gguf")
    assert ours.fingerprint == fingerprint_of(parse_config(fields, "config.json"))
    assert all(np.isfinite(ours.tensors.values(name)).all() for name in asked_of(ours))
    assert not caplog.records
    with pytest.raises(SettingsError, match="no layer attends"):
        random_gguf.write(tmp_path / "short.gguf", model, 3)


def fused_experts(tensors):
    """As transformers holds them: a layer's gates and up projections in one tensor, and their scales in another."""
    fused = {name: x for name, x in tensors.items() if ".experts." not in name}
    for name in tensors:
        if found := re.fullmatch(r"(.*\.experts\.)0\.down_proj\.weight(.*)", name):
            for joined, parts in ("gate_up", ["gate", "up"]), ("down", ["down"]):
                members = [[tensors[f"{found[1]}{n}.{part}_proj.weight{found[2]}"] for part in parts] for n in range(4)]
                fused[f"{found[1]}{joined}_proj{found[2]}"] = torch.stack(list(map(torch.cat, members)))
    return fused


def write_fp8(source, folder, family, fused):
    """Returns the checkpoint and its values. As released, Qwen's list of modules has the wrapper, and GLM's has not."""
    values = writers.tensors_in(source)
    stored, kept = {}, []
    for name, x in values.items():
        if "visual" in name or not re.search(IN_FP8[family], name):
            stored[name] = x.bfloat16()
            kept.append(name.removesuffix(".weight").replace("language_model." * (family == "glm-5-next"), ""))
            continue
        scales = torch.rand(-(-len(x) // 128), -(-x.shape[1] // 128)).add(1).div(448).bfloat16()
        spread = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(x), : x.shape[1]]
        stored |= {name: (x / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        values[name] = stored[name].float() * spread
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": kept}
    return write_indexed(source, folder, fused_experts(stored) if fused else stored, scheme), values


def write_indexed(source, folder, tensors, scheme):
    writers.rewritten(source, folder, tensors, dtype="bfloat16", quantization_config=scheme)
    index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def assert_formats_are_foretold(folder):
    """From the index with no tensors, and then from the config alone."""
    ours = opened(folder)
    formats = {(name, shape): ours.tensors.format(name, shape) for name, shape in asked_of(ours).items()}
    for gone in "model.safetensors", "model.safetensors.index.json":
        (folder / gone).unlink()
        expected = opened(folder).expected
        assert {tensor: expected.format(*tensor) for tensor in formats} == formats


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("family", MIXTURES)
def test_fp8_as_released_has_its_values_and_foreseen_formats(original, tmp_path, family, fused):
    folder, values = write_fp8(original(family), tmp_path / "fp8", family, fused)
    assert_has_values(opened(folder), values)
    assert_formats_are_foretold(folder)


def test_a_block_of_fp8_across_a_gate_and_its_up_projection_is_refused(original, tmp_path):
    name = f"{LAYER}0.mlp.experts.gate_up_proj"
    tensors = {name: torch.ones(4, 192, 256).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(4, 2, 2)}
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    ours = opened(write_indexed(original("qwen3.5-moe"), tmp_path / "fp8", tensors, scheme))
    with pytest.raises(ModelError, match="not whole blocks of 128 rows"):
        ours.tensors.values("model.layers.0.mlp.experts.0.up_proj.weight")


def test_qwens_gptq_has_only_its_trunks_experts_in_four_bits(original, tmp_path):
    recipe = int4_writers.Recipe("gptq", scales=torch.bfloat16, symmetric=True)
    values = writers.tensors_in(original("qwen3.5-moe"))
    stored = {name: x.bfloat16() for name, x in values.items()}
    for name in [name for name in values if name.startswith(LAYER) and ".experts." in name]:
        matrix = int4_writers.rounded(stored.pop(name).float(), recipe)
        values[name] = matrix.values()
        stored |= {name.removesuffix("weight") + own: x for own, x in int4_writers.packed(matrix, recipe).items()}
    rules = ".*attn.*", ".*shared_expert.*", ".*mtp.*", r"model\.language_model\..*\.gate$"
    scheme = recipe.config() | {"dynamic": {"lm_head": {}} | {f"-:{rule}": {} for rule in rules}}
    folder = write_indexed(original("qwen3.5-moe"), tmp_path / "gptq", stored, scheme)
    assert_has_values(opened(folder), values)
    assert_formats_are_foretold(folder)


def test_a_dense_qwens_released_fields_are_all_known(caplog):
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default", "rope_theta": 10**7}
    text = {"vocab_size": 248320, "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64}
    text |= {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48, "rms_norm_eps": 1e-6}
    text |= {"max_position_embeddings": 262144, "rope_parameters": rope, "partial_rotary_factor": 0.25}
    text |= {"attention_bias": False, "attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}
    text |= {"full_attention_interval": 4, "mamba_ssm_dtype": "float32", "mtp_use_dedicated_embeddings": False}
    config = parse_config({"model_type": "qwen3_5", "language_model_only": False, "text_config": text}, "config.json")
    assert sum(map(config.is_recurrent, range(64))) == 48
    assert not caplog.records
